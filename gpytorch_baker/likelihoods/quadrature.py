"""Integrals over a Gaussian latent value, and quantiles of their mixtures."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

NUM_GRID_CELLS = 256
GRID_STDDEVS = 6.0


@functools.cache
def hermite_rule(num_nodes: int) -> tuple[list[float], list[float]]:
    """Gauss-Hermite nodes and weights for a standard Normal, without those whose weight is below rounding."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(num_nodes)
    weights = weights / weights.sum()
    return nodes[weights > 1e-16].tolist(), weights[weights > 1e-16].tolist()


def log_normal_mean(log_f: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """log E f(z) for a standard Normal z shaped as ``like``, where f has one peak, which may be very narrow.

    The peak is found on ever finer grids. Gauss-Legendre rules then run between the integers, and between knots that
    crowd in on the peak.
    """

    def column(values: Any) -> Tensor:
        return like.new_tensor(np.asarray(values, dtype=float)).view(-1, *[1] * like.dim())

    def safe_log_f(z: Tensor) -> Tensor:
        return log_f(z).nan_to_num(-math.inf, -math.inf, -math.inf)

    peak = torch.zeros_like(like).unsqueeze(0)
    for level in range(8):
        grid = peak + column(np.linspace(-32, 32, 17) / 8**level)
        peak = grid.gather(0, safe_log_f(grid).argmax(0, keepdim=True))
    offsets = column(2.0 ** np.arange(-16, 1))
    knots = torch.cat([column(range(-32, 33)).expand(-1, *like.shape), peak, peak - offsets, peak + offsets]).sort(0)[0]
    half_widths, terms = knots.diff(dim=0) / 2, []
    for node, weight in zip(*np.polynomial.legendre.leggauss(5), strict=True):
        z = knots[:-1] + half_widths * (1 + node)
        terms.append((safe_log_f(z) - z.square() / 2 + (weight * half_widths).log()).logsumexp(0))
    return torch.stack(terms).logsumexp(0) - 0.5 * math.log(2 * math.pi)


def mixture_grid(means: Tensor, stddevs: Tensor) -> tuple[Tensor, Tensor]:
    """Evenly spaced values, and the mass around each, of the equal mixtures of Normals along the first dimension.

    Unlike Gauss-Hermite nodes they serve all components at once, and place a step within half a cell.
    """
    low, high = (means - GRID_STDDEVS * stddevs).amin(0), (means + GRID_STDDEVS * stddevs).amax(0)
    steps = torch.linspace(0, 1, NUM_GRID_CELLS, dtype=means.dtype, device=means.device)
    values = torch.lerp(low, high, steps.view(-1, *[1] * low.dim()))
    edges = (values[1:] + values[:-1]) / 2
    below = sum(torch.special.ndtr((edges - m) / s.clamp_min(1e-300)) for m, s in zip(means, stddevs, strict=True))
    ends = torch.zeros_like(values[:1])
    return values, torch.cat([ends, below / len(means), ends + 1]).diff(dim=0)  # type: ignore[list-item]


@torch.no_grad()
def normal_mixture_quantile(
    means: Tensor, variances: Tensor, probability: Tensor | float, weights: Tensor | None = None
) -> Tensor:
    """A quantile of the mixtures along the first dimension, by default of equal weights."""
    if not isinstance(probability, Tensor) and probability > 0.5:  # the lower tail of the CDF is the accurate one
        return -normal_mixture_quantile(-means, variances, 1 - probability, weights)
    centres, stddevs = means.double(), variances.double().sqrt().clamp_min(1e-300)
    own = centres + stddevs * torch.special.ndtri(
        torch.as_tensor(probability, dtype=torch.float64, device=means.device)
    )

    def is_below(y: Tensor) -> Tensor:
        each = torch.special.ndtr((y - centres) / stddevs)
        return (each.mean(0) if weights is None else (weights * each).sum(0)) < probability

    return _bisect(is_below, own.amin(0), own.amax(0), 50).to(means.dtype)


def invert_cdf(cdf: Callable[[Tensor], Tensor], probability: float, like: Tensor, is_discrete: bool) -> Tensor:
    """The least y, shaped as ``like``, with ``cdf(y) >= probability``; if ``is_discrete``, the least integer.

    >>> invert_cdf(torch.distributions.Exponential(1.0, False).cdf, 0.99, torch.zeros(1), is_discrete=True)
    tensor([5.])
    """
    low, high = torch.full_like(like, -1.0), torch.ones_like(like)
    for _ in range(400):  # float64 ends there
        goes_up, goes_down = cdf(high) < probability, cdf(low) >= probability
        if not (goes_up | goes_down).any():
            break
        low, high = (
            torch.where(goes_up, high, torch.where(goes_down, 4 * low, low)),
            torch.where(goes_up, 4 * high, torch.where(goes_down, low, high)),
        )
    if not is_discrete:
        return _bisect(lambda y: cdf(y) < probability, low, high, 36)
    steps = math.ceil(math.log2((high - low).amax().item())) + 1 if like.numel() else 0
    return _bisect(lambda y: cdf(y.floor()) < probability, low, high, steps).floor()


def _bisect(is_below: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        middle = (low + high) / 2
        goes_up = is_below(middle)
        low, high = torch.where(goes_up, middle, low), torch.where(goes_up, high, middle)
    return high
