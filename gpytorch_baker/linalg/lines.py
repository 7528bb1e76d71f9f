"""Spectral lines and a lengthscale for regression data, so that a start depends little on the seed."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.parameters import location_and_spread
from .._utils.seeds import permutation
from .periodogram import Periodogram, evenly_spaced

MIN_CYCLES = 2.0  # anything slower is trend
MAX_CYCLES = 1024, 64  # along a single column, and along one of several
FINE_STEPS = torch.linspace(-0.25, 0.25, 65, dtype=torch.float64, device="cpu")  # in cycles, around a peak
MAX_BROAD_PEAKS = 4
MIN_PROMINENCE = 20.0  # a line's power over its background; by chance, white noise reaches about half of this
MAX_COLUMNS = 16


class Lines(NamedTuple):
    """The trend and the sharp peaks of a spectrum, trend first, then by falling power.

    :param frequencies: ``J x d``, in radians per unit of the inputs.
    :param shares: ``J``: the share of the targets' variance that each explains.
    """

    frequencies: Tensor
    shares: Tensor


def regression_pair(x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """Inputs ``n x d`` and standardized targets ``n x T`` on the CPU in float64, if one set of rows serves them all."""
    if y is None or x.size(-2) != y.size(-2) or x.size(-2) < 8:
        return None
    members = x.reshape(-1, *x.shape[-2:])
    if not (members == members[0]).all():
        return None
    y = y.movedim(-2, 0).flatten(1).double().cpu()
    location, spread = location_and_spread(y)
    y = (y - location) / spread
    return (members[0].double().cpu(), y) if y.any() else None


def find_lines(x: Tensor, y: Tensor, max_lines: int) -> Lines | None:
    """Periodic components along the axes, by least squares, so that the rows may be spaced unevenly.

    The strongest peak of the periodogram is fitted and removed until one no longer stands out from its neighbourhood.
    So a chirp or a step, whose spectra are broad, gives none.

    >>> x = torch.rand(200, 1, dtype=torch.float64)
    >>> round(find_lines(x, torch.sin(40 * x), 4).frequencies[1].item())
    40
    """
    location, spread = location_and_spread(x)
    z = (x - location) / spread
    if x.size(-1) > MAX_COLUMNS or max_lines < 2:
        return None
    passed: dict[int, list[float]] = {j: [] for j in range(x.size(-1)) if len(z[:, j].unique()) >= 16}  # broad peaks
    design = torch.cat([torch.ones_like(z[:, :1]), z, z**2], -1)
    residual, total = _residual(design, y), y.square().sum()
    frequencies, shares = [torch.zeros_like(z[0])], [1 - residual.square().sum() / total]
    while passed and len(frequencies) < max_lines and len(x) > 2 * design.size(-1) + 8:
        peaks = {j: _peak(z[:, j], residual, skipped, MAX_CYCLES[x.size(-1) > 1]) for j, skipped in passed.items()}
        _, cycles, length = peaks[column := max(peaks, key=peaks.__getitem__)]
        frequency = _refined(2 * math.pi / length * (cycles + FINE_STEPS), z[:, column], design, residual)
        wider = torch.cat([design, _waves(frequency * z[:, column])], -1)
        left = _residual(wider, y)
        gain, rest = residual.square().sum() - left.square().sum(), _periodogram(z[:, column], left)[0]
        around = y.numel() * np.quantile(rest.power[abs(rest.cycles - cycles) < 8], 0.75)
        background = max(around, 2 * left.square().sum().item() / len(x))
        if cycles <= MIN_CYCLES or gain < 1e-4 * total or gain < MIN_PROMINENCE * background:
            passed[column].append(cycles)  # it may hide a line
            if len(passed[column]) == MAX_BROAD_PEAKS:
                del passed[column]
            continue
        design, residual = wider, left
        frequencies.append(frequency * torch.eye(x.size(-1), dtype=x.dtype)[column])
        shares.append(gain / total)
    return Lines(torch.stack(frequencies) / spread, torch.stack(shares)) if len(shares) > 1 else None


def _waves(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin()], -1)


def _residual(design: Tensor, y: Tensor) -> Tensor:
    return y - design @ torch.linalg.lstsq(design, y, driver="gelsd").solution


def _periodogram(z: Tensor, y: Tensor) -> tuple[Periodogram, float]:
    values, length = evenly_spaced(z.numpy(force=True), y.numpy(force=True))
    return Periodogram(values), length


def _peak(z: Tensor, y: Tensor, skipped: list[float], max_cycles: int) -> tuple[float, float, float]:
    """The power and the cycles of the highest peak along a column, and the length that those cycles span."""
    periodogram, length = _periodogram(z, y)
    cycles = periodogram.cycles
    is_open = (cycles >= MIN_CYCLES) & (cycles <= max_cycles) & (abs(cycles[:, None] - skipped) > 2).all(1)
    power = periodogram.power * is_open
    return power.max(), cycles[power.argmax()], length


def _refined(candidates: Tensor, z: Tensor, design: Tensor, y: Tensor) -> Tensor:
    """The frequency that fits best beside the columns of ``design``."""
    waves = _residual(design, _waves(candidates * z.unsqueeze(-1)).flatten(1)).unflatten(1, (-1, 2)).permute(1, 2, 0)
    overlap = waves @ y
    power = (overlap * (torch.linalg.pinv(waves @ waves.mT, hermitian=True) @ overlap)).sum((-1, -2))
    return candidates[power.argmax()]


def starting_lengthscale(x: Tensor, y: Tensor | None, unit: Tensor) -> Tensor:
    r"""A lengthscale in proportion to ``unit``: :math:`\sqrt{d} / 2` of it, or less if the targets ask for that.

    The candidates are halved in turn and scored by an RBF GP's marginal likelihood on at most 256 rows, or 512 of
    one column.
    """
    default = unit * 0.5 * x.size(-1) ** 0.5
    pair = regression_pair(x, y)
    if pair is None:
        return default
    rows = permutation(len(pair[0]))[: 512 if x.size(-1) == 1 else 256]
    z, y = pair[0][rows] / default.reshape(-1, default.size(-1))[0].double().cpu(), pair[1][rows]
    squared_distance = torch.cdist(z - z.mean(0), z - z.mean(0)).square()
    ratios = torch.logspace(-4, 1, 11, dtype=z.dtype).unsqueeze(-1)  # of the noise to the signal
    losses = []
    for halvings in range(7 if x.size(-1) == 1 else 3):
        values, vectors = torch.linalg.eigh(torch.exp(-0.5 * squared_distance * 4**halvings))
        spectrum = values.clamp_min(0) + ratios
        signal = ((vectors.mT @ y).square().mean(-1) / spectrum).mean(-1)
        loss = 0.5 * (len(z) * signal.log() + spectrum.log().sum(-1)).min()
        losses.append(loss + 2.0 * halvings)  # a shorter one must win clearly
    return default / 2 ** int(torch.stack(losses).argmin())
