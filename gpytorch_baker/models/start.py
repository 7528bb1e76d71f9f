"""The start of a DKL-BN model's GP: q(u) is fitted to the targets.

Adam moves each parameter by about its learning rate per step. From the prior, it is long before the variational mean
can follow the targets, and until then the network gets little gradient.
"""

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import BernoulliLikelihood, SoftmaxLikelihood
from linear_operator.operators import DiagLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor, nn
from torch.nn.functional import normalize

from .._utils.parameters import set_constrained
from ..initialization.inputs import DISTANCE_KERNELS
from ..initialization.targets import set_variance
from ..kernels.bridged_kernel import BridgedKernel
from ..likelihoods.classes import MultiLabelLikelihood
from ..linalg.kernel_matrices import dense_float64
from ..linalg.weight_space import condition
from .strategies import HeadStrategy

OUTPUTSCALE = 100.0  # the prior variance of a logit
LENGTHSCALE_FACTOR = 4.0  # so that few inducing points still explain most of that variance
MARGIN = 5.0  # how far the right class's logit should lead
NOISE = 10.0  # the noise variance of such a target


def latent_targets(y: Tensor, num_outputs: int, likelihood: nn.Module | None) -> Tensor | None:
    """Latent values (``n x num_outputs``) that would give the labels ``y`` (``n x 1``), or None if it holds none."""
    if isinstance(likelihood, MultiLabelLikelihood):
        return MARGIN * (y.double() - 0.5)
    if y.dim() != 2 or y.size(-1) != 1:
        return None
    y = y.squeeze(-1).double()
    if num_outputs == 1:
        is_binary = isinstance(likelihood, BernoulliLikelihood | None) and ((y == 0) | (y.abs() == 1)).all()
        return MARGIN * ((y > 0).double() - 0.5).unsqueeze(-1) if is_binary else None
    if not isinstance(likelihood, SoftmaxLikelihood | None) or (y != y.round()).any() or (y < 0).any():
        return None
    codes = getattr(likelihood, "mixing_weights", None)
    if likelihood is None and y.max() >= num_outputs:  # so there are mixing weights, but not here
        return None
    codes = torch.eye(num_outputs) if codes is None else codes
    if y.max() >= len(codes) or codes.size(-1) != num_outputs:
        raise ValueError(
            f"The likelihood maps {codes.size(-1)} latent functions to {len(codes)} classes, but the model has "
            f"{num_outputs} outputs and the labels go up to {int(y.max())}. Make them agree; labels start at 0."
        )
    return MARGIN * normalize(codes - codes.mean(0), dim=-1).to(y)[y.long()]


def fitted_distribution(
    strategy: HeadStrategy, points: Tensor, features: Tensor, targets: Tensor, noise: Tensor
) -> MultivariateNormal:
    r"""The whitened q(u) that is optimal for regression on ``targets`` (``n x T``) with noise variance :math:`s^2`.

    .. math:: S = (I + A A^T / s^2)^{-1}, \quad m = S A (t - \mu) / s^2, \quad A = K_{zz}^{-1/2} K_{zx}

    :param points: The inducing points in feature space.
    :param noise: :math:`s^2`, a number or one for each output.
    """
    size, prior = len(points), strategy.model.forward(torch.cat([points, features]))
    covariance = prior.lazy_covariance_matrix
    factor = psd_safe_cholesky(dense_float64(covariance[..., :size, :size].add_jitter(strategy.jitter_val)))
    whitened = torch.linalg.solve_triangular(factor, dense_float64(covariance[..., :size, size:]), upper=False)
    residual = targets.mT.squeeze(0) - prior.mean[..., size:]
    mean, root = condition(whitened.mT, residual, DiagLinearOperator(noise.unsqueeze(-1).expand(residual.shape)))
    return MultivariateNormal(mean.squeeze(-1), (root @ root.mT).expand(*mean.shape[:-1], size))


def widen_for_logits(kernel: Kernel) -> None:
    """Give ``kernel`` the variance that confident logits need, and a lengthscale to match."""
    if set_variance(kernel, torch.tensor(OUTPUTSCALE, dtype=torch.float64)):
        for part in kernel.modules():
            if isinstance(part, (*DISTANCE_KERNELS, BridgedKernel)) and part.has_lengthscale:
                set_constrained(part, "lengthscale", LENGTHSCALE_FACTOR * part.lengthscale)
