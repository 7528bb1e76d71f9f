"""Distributions whose lazy algebra stays in full precision when an objective reads them under ``torch.autocast``."""

from typing import Any

from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor
from torch.distributions.utils import lazy_property

from .._utils.precision import full_precision, is_autocast_on


class FullPrecisionNormal(MultivariateNormal):
    @property
    @full_precision()
    def variance(self) -> Tensor:
        return super().variance

    @lazy_property
    @full_precision()
    def covariance_matrix(self) -> Tensor:
        return self.lazy_covariance_matrix.to_dense()

    @full_precision()
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value)

    @full_precision()
    def rsample(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().rsample(*args, **kwargs)


class FullPrecisionMultitaskNormal(FullPrecisionNormal, MultitaskMultivariateNormal):
    pass


def in_full_precision(output: MultivariateNormal) -> MultivariateNormal:
    """``output`` (interleaved, if it has several outputs) as one of these, if autocast is on. Else as it is."""
    if not is_autocast_on():
        return output
    is_multitask = isinstance(output, MultitaskMultivariateNormal)
    family = FullPrecisionMultitaskNormal if is_multitask else FullPrecisionNormal
    return family(output.mean, output.lazy_covariance_matrix)
