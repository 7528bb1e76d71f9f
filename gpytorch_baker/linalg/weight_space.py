"""The posterior of a GP with a feature kernel, as a distribution over the weights of the features."""

from typing import NamedTuple

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator, SumLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._utils.checks import can_read
from .normal_equations import Solution, solve, sums_of


class Weights(NamedTuple):
    r""":math:`w \sim N(m, R R^T)` for :math:`f(x) = \Phi(x) w`, in float64.

    :param mean: ``... x F x 1``
    :param root: ``... x F x F``
    """

    mean: Tensor
    root: Tensor

    @classmethod
    def of(cls, solution: Solution) -> "Weights":
        """The posterior under a standard Normal prior."""
        return cls(solution.alpha, solution.system.inverse_root())

    def project(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (``... x n``) and a root of the covariance (``... x n x F``) of ``f``, in the features' dtype."""
        precise = features.double()
        mean, root = (precise @ self.mean.double()).squeeze(-1), precise @ self.root.double()
        return mean.to(features.dtype), root.to(features.dtype)


def condition(features: Tensor, residual: Tensor, noise: LinearOperator, prior: Weights | None = None) -> Weights:
    r"""The weights given ``residual`` :math:`= \Phi w + \epsilon`, where :math:`\epsilon` has covariance ``noise``.

    :param features: ``... x n x F``
    :param residual: ``... x n``: the targets minus the prior mean. NaN marks a missing one.
    :param prior: Standard Normal by default.

    >>> weights = condition(torch.ones(3, 1), torch.ones(3), DiagLinearOperator(torch.ones(3)))
    >>> weights.mean.item(), weights.root.square().item()
    (0.75, 0.25)
    """
    psi, target = features.double(), residual.double().unsqueeze(-1)
    if prior is not None:
        psi, target = psi @ prior.root, target - psi @ prior.mean
    if isinstance(noise, DiagLinearOperator):
        variances = noise.diagonal().double()
    else:
        factor = psd_safe_cholesky(noise.to_dense().double())
        psi, target = (torch.linalg.solve_triangular(factor, side, upper=False) for side in (psi, target))
        variances = target.new_ones(target.size(-2))
    target = target.squeeze(-1)
    if can_read(target) and target.isnan().any():
        variances, target = variances.where(~target.isnan(), torch.inf), target.nan_to_num()
    mean, root = Weights.of(solve(lambda dtype: sums_of(psi, target, variances, dtype), torch.float64))
    return Weights(mean, root) if prior is None else Weights(prior.mean + prior.root @ mean, prior.root @ root)


def noise_of(observed_covariance: LinearOperator) -> LinearOperator:
    """The term that a Gaussian likelihood has added to a prior covariance."""
    if not isinstance(observed_covariance, SumLinearOperator):
        raise ValueError("The likelihood added no noise. A fixed-noise likelihood needs one value per training row.")
    return observed_covariance.linear_ops[-1]
