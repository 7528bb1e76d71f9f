"""Adaptive importance sampling under a standard Normal prior."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._utils.seeds import normal_like

MIN_EFFECTIVE_SHARE = 1 / 8  # of a round's points. The weights that set the next proposal are tempered to keep so many
MIN_VARIANCE, MAX_VARIANCE, INFLATION = 0.01, 1.2, 1.2


def importance_rounds(
    log_likelihood: Callable[[Tensor], Tensor], like: Tensor, count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """After each round of ``count`` points: all points so far, and their log weights, which sum to the evidence.

    The first round samples the prior, and each further one a Normal with the moments of the weighted points. A weight
    divides by the mixture of all those proposals.

    :param log_likelihood: Maps ``count x d`` points to ``count`` values.
    :param like: A vector of ``d`` entries.

    >>> rounds = importance_rounds(lambda z: -(z[:, 0] - 2).square() / 2, torch.zeros(1), 4000)
    >>> points, log_weights = [next(rounds) for _ in range(2)][-1]
    >>> (log_weights.exp() @ points / log_weights.exp().sum()).round(decimals=1)
    tensor([1.])
    """
    proposals, points, values = [(torch.zeros_like(like), torch.ones_like(like))], [], []
    while True:
        points.append(proposals[-1][0] + proposals[-1][1] * normal_like(like.expand(count, -1)))
        values.append(log_likelihood(points[-1]))
        z = torch.cat(points)
        each = torch.stack([(-((z - mean) / scale).square() / 2 - scale.log()).sum(1) for mean, scale in proposals])
        log_weights = torch.cat(values) - z.square().sum(1) / 2 - each.logsumexp(0) - math.log(count)
        yield z, log_weights
        while 1 / (weights := log_weights.softmax(0)).square().sum() < MIN_EFFECTIVE_SHARE * count:
            log_weights = 0.8 * log_weights
        variance = INFLATION * weights @ (z - weights @ z).square() + MIN_VARIANCE
        proposals.append((weights @ z, variance.clamp_max(MAX_VARIANCE).sqrt()))


def resample(log_weights: Tensor, count: int) -> Tensor:
    """The indices of ``count`` points at even steps through the weights, the heaviest first."""
    weights, order = log_weights.softmax(0).sort(descending=True)
    places = (torch.arange(count, dtype=weights.dtype, device=weights.device) + 0.5) / count
    return order[torch.searchsorted(weights.cumsum(0), places).clamp_max(len(order) - 1)]
