"""The CDF of any torch distribution of one number. torch has none for Student's t, the Beta or the counts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from scipy import special
from torch import Tensor, distributions
from torch.distributions import constraints


def cdf(distribution: Any, y: Tensor) -> Tensor:
    """:math:`P(Y \\le y)`, for any ``y``: 0 below the support, and 1 above it.

    >>> cdf(distributions.Poisson(1.0), torch.tensor([-1.0, 0.0])).round(decimals=3)
    tensor([0.0000, 0.3680])
    """
    support = getattr(distribution.support, "base_constraint", distribution.support)
    is_boolean = support is constraints.boolean
    lower = 0 if is_boolean else getattr(support, "lower_bound", -math.inf)
    upper = 1 if is_boolean else getattr(support, "upper_bound", math.inf)
    is_below, is_above = y < lower if support.is_discrete else y <= lower, y >= upper
    inner = lower if support.is_discrete else distributions.transform_to(support)(torch.zeros_like(y))
    inside = _cdf(distribution, torch.where(is_below | is_above, inner, y))
    return torch.where(is_below, 0.0, torch.where(is_above, 1.0, inside))


@functools.singledispatch
def _cdf(distribution: Any, y: Tensor) -> Tensor:
    try:
        return distribution.cdf(y)
    except NotImplementedError as error:
        if not distribution.support.is_discrete:
            raise ValueError(
                f"Quantiles need the CDF of the likelihood's {type(distribution).__name__}. Give that class a cdf "
                "method, or take the quantiles of prediction.sample(n, observed=True)."
            ) from error
    counts = range(int(getattr(distribution.support, "lower_bound", 0)), int(y.max()) + 1)
    return sum(distribution.log_prob(y.clamp_max(count)).exp() * (count <= y) for count in counts)  # type: ignore[return-value]


def _scipy(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    return torch.as_tensor(function(*(part.double().numpy(force=True) for part in arguments))).to(arguments[-1])


@_cdf.register
def _student(distribution: distributions.StudentT, y: Tensor) -> Tensor:
    return _scipy(special.stdtr, distribution.df, (y - distribution.loc) / distribution.scale)


@_cdf.register
def _beta(distribution: distributions.Beta, y: Tensor) -> Tensor:
    return _scipy(special.betainc, distribution.concentration1, distribution.concentration0, y)


@_cdf.register
def _poisson(distribution: distributions.Poisson, y: Tensor) -> Tensor:
    return _scipy(special.pdtr, y, distribution.rate)


@_cdf.register
def _negative_binomial(distribution: distributions.NegativeBinomial, y: Tensor) -> Tensor:
    return _scipy(special.betainc, distribution.total_count.clamp_min(1e-300), y + 1, 1 - distribution.probs)
