"""Means, variances and noise from the targets."""

import gpytorch
from gpytorch import kernels
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.models import ApproximateGP, ExactGP
from torch import Tensor, nn

from .._utils.host import GaussianLikelihoodBase
from .._utils.parameters import location_and_spread, set_constrained
from ..likelihoods.gaussian import known_noise
from ..likelihoods.sites import GaussianSites


def is_regression(y: Tensor, likelihood: nn.Module | None) -> bool:
    if likelihood is not None:
        location_scale = (gpytorch.likelihoods.StudentTLikelihood, gpytorch.likelihoods.LaplaceLikelihood)
        if isinstance(likelihood, gpytorch.likelihoods.DirichletClassificationLikelihood):
            return y.is_floating_point()  # its transformed targets
        return isinstance(likelihood, (GaussianLikelihoodBase, *location_scale))
    return y.is_floating_point() and not ((y == 0) | (y.abs() == 1)).all()


def starting_targets(y: Tensor, likelihood: nn.Module | None) -> Tensor:
    """The values that an exact GP on the targets ``y``, ``... x n``, starts from.

    A target with a large known noise may be huge. So those are clipped to four standard deviations, in which a row of
    over 100 times the median noise has less weight.
    """
    if isinstance(likelihood, GaussianSites):
        return likelihood.first_values
    if (noise := known_noise(likelihood)) is None or noise.shape[-1:] != y.shape[-1:]:
        return y
    weight = (100 * noise.median(-1, keepdim=True).values / noise).nan_to_num(1).clamp_max(1)
    weight = weight / weight.sum(-1, keepdim=True)
    center = (weight * y).sum(-1, keepdim=True)
    reach = 4 * (weight * (y - center).square()).sum(-1, keepdim=True).sqrt()
    return y.clamp(center - reach, center + reach).to(y)


def initialize_from_targets(model: nn.Module, likelihood: nn.Module | None, y: Tensor) -> None:
    location, spread = (value.squeeze(-2) for value in location_and_spread(y))  # ... x T
    variance = spread.square()
    noise_models = set(likelihood.modules()) if likelihood is not None else set()
    gps = [module for module in set(model.modules()) - noise_models if isinstance(module, (ExactGP, ApproximateGP))]
    noise = variance * (0.1 if gps else 0.5)  # a network's small learning rate would leave a low start overconfident
    if isinstance(likelihood, GaussianLikelihood):
        set_constrained(likelihood.noise_covar, "noise", noise)
    elif isinstance(likelihood, MultitaskGaussianLikelihood):
        if likelihood.has_global_noise:
            set_constrained(likelihood, "noise", 0.5 * noise.amin(-1, keepdim=True))
        if likelihood.has_task_noise and likelihood.rank == 0:
            set_constrained(likelihood, "task_noises", 0.5 * noise)

    if len(gps) != 1:
        return  # in a deep GP the targets say nothing of the hidden layers
    if y.size(-1) == 1:
        location, variance = location.squeeze(-1), variance.squeeze(-1)
    if isinstance(getattr(gps[0], "variational_strategy", None), gpytorch.variational.LMCVariationalStrategy):
        return  # its latent functions are not the targets
    for child in gps[0].children():
        if isinstance(child, gpytorch.means.ConstantMean):
            set_constrained(child, "constant", location)
        elif isinstance(child, gpytorch.means.MultitaskMean):
            for task, mean in enumerate(child.base_means):
                if isinstance(mean, gpytorch.means.ConstantMean):
                    set_constrained(mean, "constant", location[..., task])
        elif isinstance(child, kernels.Kernel):
            set_variance(child, variance)


def set_variance(kernel: nn.Module, variance: Tensor) -> bool:
    """Share ``variance`` among the outermost ``ScaleKernel``s of a composite kernel. Return whether there was one."""
    if isinstance(kernel, kernels.ScaleKernel):
        set_constrained(kernel, "outputscale", variance)
        return True
    if isinstance(kernel, kernels.AdditiveKernel):
        return sum(set_variance(term, variance / len(kernel.kernels)) for term in kernel.kernels) > 0
    parts = kernel.kernels if isinstance(kernel, kernels.ProductKernel) else kernel.children()
    return any(set_variance(part, variance) for part in parts if isinstance(part, kernels.Kernel))
