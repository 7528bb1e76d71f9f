"""The posteriors as they are exported: products of dense tensors, with no solve and no branch on the rows.

GPyTorch's lazy algebra reads values and fixes the number of rows, and ONNX has no triangular solve. So each factor is
inverted once, in float64. The eager posteriors are the oracle of these formulas.
"""

import functools
from typing import Any, NoReturn

import torch
from gpytorch import kernels, settings, variational
from gpytorch.distributions import Delta
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models import GP, ApproximateGP, ExactGP
from linear_operator import to_dense
from linear_operator.operators import BlockInterleavedLinearOperator
from torch import Tensor, nn

from .. import variational as ours
from .._data import seeded
from .._host import (
    GaussianLikelihoodBase,
    clear_caches,
    inducing_factor,
    reset_variational_distribution,
    traced_multitask_normals,
    untraced,
)
from ..kernels import WarpedBaKerKernel
from ..models import DKLBN
from ..models.strategies import HeadStrategy, MultitaskHeadStrategy
from ..operators import features_of
from .observations import INPUT_FREE_LIKELIHOODS, Observations, Quadrature, Softmax, observations_of
from .posteriors import MAX_DENSE_SIZE, DensePosterior, Moments, Posterior, WeightPosterior
from .tracing import KernelOperations

# By exact type, since a subclass may do anything.
WHITENED = (variational.VariationalStrategy, ours.CopulaVariationalStrategy, HeadStrategy)
UNWHITENED = (variational.UnwhitenedVariationalStrategy, ours.CopulaUnwhitenedVariationalStrategy)
LMC = (variational.LMCVariationalStrategy, ours.CopulaLMCVariationalStrategy)
INDEPENDENT = (
    variational.IndependentMultitaskVariationalStrategy,
    ours.CopulaIndependentMultitaskVariationalStrategy,
    MultitaskHeadStrategy,
)
REFUSED_KERNELS = (kernels.GridKernel, kernels.InducingPointKernel, kernels.RFFKernel)


def _refuse(what: str, fix: str) -> NoReturn:
    raise TypeError(f"{what} cannot be exported. {fix}")


def exported_moments(posterior: Posterior, *inputs: Tensor) -> Moments:
    """``posterior(*inputs)`` for traced inputs, without the covariance between the outputs."""
    modules = list(posterior.model.modules())
    for module in modules:
        if isinstance(module, REFUSED_KERNELS):
            _refuse(f"A GP with a {type(module).__name__}", "Use a BaKerKernel, or a variational GP.")
    with settings.lazily_evaluate_kernels(True), settings.debug(False):
        if isinstance(posterior, WeightPosterior):
            with KernelOperations(is_symmetric=True):
                return posterior(*inputs)
        if isinstance(posterior, DensePosterior):
            return _dense(posterior, inputs)
        if any(isinstance(module, ExactGP) for module in modules):
            _refuse(
                f"An exact GP inside another module, with a __call__ of its own, or with no or over {MAX_DENSE_SIZE} "
                "targets",
                "Freeze the GP itself. For many rows use a feature kernel, or a variational GP.",
            )
        gps = [module for module in modules if isinstance(module, ApproximateGP)]
        try:
            for gp in gps:
                vars(gp)["variational_strategy"] = _Strategy(gp)  # this hides the submodule
            output = posterior.model(*inputs)
        finally:
            for gp in gps:
                vars(gp).pop("variational_strategy", None)
                clear_caches(gp)
    if isinstance(output, _Marginals):
        return output.moments
    if not isinstance(output, Tensor):
        _refuse(f"A network that returns a {type(output).__name__}", "Return a tensor, or the output of a GP.")
    mean = output.unsqueeze(-1) if output.dim() == 1 else output
    return Moments(mean, torch.zeros_like(mean))


def exported_observations(model: nn.Module, likelihood: nn.Module | None, latent: Moments) -> Observations:
    """``observations_of`` for traced moments."""
    name, fix = type(likelihood).__name__, "Export draw_means and draw_variances, and apply the likelihood to those."
    if isinstance(likelihood, GaussianLikelihoodBase) and not isinstance(likelihood, INPUT_FREE_LIKELIHOODS):
        _refuse(f"The noise of a {name}", fix)
    observations = observations_of(likelihood, latent, None, None)
    if isinstance(observations, Quadrature):
        _refuse(f"The quadrature of a {name}", fix)
    if isinstance(observations, Softmax):
        if latent.mean.size(-1) > 1 and any(isinstance(module, (ExactGP, *LMC)) for module in model.modules()):
            _refuse("A softmax of correlated outputs", "Use an IndependentMultitaskVariationalStrategy.")
        observations.is_network = not any(isinstance(module, GP) for module in model.modules())
    return observations


def _dense(posterior: DensePosterior, inputs: tuple[Tensor, ...]) -> Moments:
    model = posterior.model
    with untraced():
        train = _lazy(model.forward(*model.train_inputs).lazy_covariance_matrix)  # type: ignore[misc]
        inverse = _inverse(posterior.factor) * posterior.observed.mT
    with traced_multitask_normals():
        prior = model.forward(*inputs)
    test = _lazy(prior.lazy_covariance_matrix)
    cross, variance = _cross(train, test), _diagonal(test)
    if test is not prior.lazy_covariance_matrix:  # a batch of kernels, one for each output
        identity = torch.eye(cross.size(-3), dtype=cross.dtype, device=cross.device)
        cross, variance = _interleaved(cross.movedim(-3, -1).unsqueeze(-1) * identity), variance.mT.flatten(-2)
    half = inverse @ cross.double()
    mean = prior.loc.double() + (posterior.white.double().mT @ half).squeeze(-2)
    variance = (variance.double() - (half * half).sum(-2)).clamp_min(0)
    shape = (prior.event_shape[0], prior.event_shape[1:].numel())
    return Moments(*(part.to(cross.dtype).unflatten(-1, shape) for part in torch.broadcast_tensors(mean, variance)))


class _Marginals(torch.distributions.Distribution):
    """What a variational GP returns during an export. A module around the GP may pass it on, and nothing else."""

    def __init__(self, moments: Moments) -> None:
        super().__init__(validate_args=False)
        self.moments = moments

    def __getattribute__(self, name: str) -> Any:
        if name != "moments" and not name.startswith("_"):
            _refuse(f"A module that reads the {name} of its GP's output", "Return that output as it is.")
        return super().__getattribute__(name)


class _Strategy:
    """Stands in for the variational strategy of ``gp``."""

    def __init__(self, gp: ApproximateGP) -> None:
        self.gp, self.outer = gp, gp.variational_strategy
        self.base = self.outer.base_variational_strategy if type(self.outer) in LMC + INDEPENDENT else self.outer
        if type(self.base) not in (*WHITENED, *UNWHITENED, ours.CopulaWeightSpaceVariationalStrategy):
            _refuse(f"A GP with a {type(self.base).__name__}", "Use a CopulaVariationalStrategy.")
        with untraced(), torch.no_grad(), seeded(0):
            if not self.base.variational_params_initialized:
                reset_variational_distribution(self.base)
            if not getattr(self.base, "updated_strategy", True):  # a state from before GPyTorch whitened
                self.base(self.base.inducing_points)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.outer, name)

    def __call__(self, x: Tensor, prior: bool = False, inducing_features: Any = None, **options: Any) -> _Marginals:
        if prior or options:
            _refuse(f"A call of a variational GP with {', '.join(options) or 'prior'}", "Call it on the inputs alone.")
        is_weight_space = type(self.base) is ours.CopulaWeightSpaceVariationalStrategy
        mean, variance = torch.broadcast_tensors(*(self._by_weights(x) if is_weight_space else self._by_points(x)))
        mean, variance = self._by_output(mean, variance)
        return _Marginals(Moments(mean, variance.clamp_min(settings.min_variance.value(variance.dtype))))

    def _by_weights(self, x: Tensor) -> tuple[Tensor, Tensor]:
        prior, q = self.gp.forward(x), self.base.variational_distribution
        with KernelOperations(is_symmetric=True):
            features: Any = features_of(prior.lazy_covariance_matrix)
        mean = prior.mean + (features @ q.mean.unsqueeze(-1)).squeeze(-1)
        if isinstance(q, Delta):
            return mean, torch.full_like(mean, 1e-6)
        with untraced():
            root = q.lazy_covariance_matrix.root_decomposition().root.to_dense()
        return mean, (features @ root).square().sum(-1)

    def _by_points(self, x: Tensor) -> tuple[Tensor, Tensor]:
        r"""With :math:`a = L^{-1} k(Z, x)` and q(u) whitened: :math:`m(x) + a^T m`, :math:`k + a^T (S - I) a`."""
        with untraced():
            points, q = self.base.inducing_points, self.base.variational_distribution
            if isinstance(self.gp, DKLBN) and self.gp.inducing_space == "input":
                points = self.gp.extractor(points)
            inducing = self.gp.forward(points)
            inverse = _inverse(inducing_factor(self.base, inducing.lazy_covariance_matrix))
            identity = torch.eye(inverse.size(-1), dtype=inverse.dtype, device=inverse.device)
            location = q.mean.double().unsqueeze(-1)
            spread = 0 * identity if isinstance(q, Delta) else q.covariance_matrix.double()
            if type(self.base) in UNWHITENED:
                location, spread = inverse @ (location - inducing.mean.unsqueeze(-1)), inverse @ spread @ inverse.mT
        prior = self.gp.forward(x.expand(*torch.broadcast_shapes(points.shape[:-2], x.shape[:-2]), -1, -1))
        test = _lazy(prior.lazy_covariance_matrix)
        half = (inverse @ _cross(_lazy(inducing.lazy_covariance_matrix), test).double()).to(points.dtype)
        mean = prior.mean + (location.to(half.dtype).mT @ half).squeeze(-2)
        variance = _diagonal(test) + (self.base.jitter_val if type(self.base) in WHITENED else 0)
        return mean, variance + (half * ((spread - identity).to(half.dtype) @ half)).sum(-2)

    def _by_output(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """From the latent GPs' ``batch_shape x n`` to ``... x n x T``."""
        if self.outer is self.base:
            return mean.unsqueeze(-1), variance.unsqueeze(-1)
        dim = self.outer.latent_dim if type(self.outer) in LMC else self.outer.task_dim
        if not -mean.dim() < dim < mean.dim() - 1:  # the tasks share one GP
            return tuple(part.unsqueeze(-1).expand(*part.shape, self.outer.num_tasks) for part in (mean, variance))  # type: ignore[return-value]
        mean, variance = (part.movedim(dim - (dim < 0), -1) for part in (mean, variance))
        if type(self.outer) in INDEPENDENT:
            return mean, variance
        mixing = self.outer.lmc_coefficients.movedim(dim - 1, -2)
        return mean @ mixing, variance @ mixing.square() + self.outer.jitter_val


def _inverse(factor: Tensor) -> Tensor:
    identity = torch.eye(factor.size(-1), dtype=torch.float64, device=factor.device)
    return torch.linalg.solve_triangular(factor.double(), identity, upper=False)


def _lazy(covariance: Any) -> LazyEvaluatedKernelTensor:
    """The kernel and the inputs behind a prior's covariance."""
    if type(covariance) is BlockInterleavedLinearOperator:
        covariance = covariance.base_linear_op
    if not isinstance(covariance, LazyEvaluatedKernelTensor) or covariance.last_dim_is_batch or covariance.params:
        _refuse(
            "A GP whose forward computes with kernel matrices",
            "Let it return kernel(x) of one kernel, which may be a sum or a product with active_dims.",
        )
    return covariance


def _cross(known: LazyEvaluatedKernelTensor, test: LazyEvaluatedKernelTensor) -> Tensor:
    with KernelOperations(is_symmetric=False), settings.trace_mode(True):
        return _evaluate(test.kernel, known.x1, test.x2, diag=False)


def _diagonal(test: LazyEvaluatedKernelTensor) -> Tensor:
    with KernelOperations(is_symmetric=True), settings.trace_mode(True):
        return _evaluate(test.kernel, test.x1, test.x1, diag=True)


def _evaluate(kernel: kernels.Kernel, a: Tensor, b: Tensor, diag: bool) -> Tensor:
    """``kernel.forward(a, b, diag)``, with the kernels that are made of others combined as dense tensors."""

    def called(part: kernels.Kernel, a: Tensor, b: Tensor) -> Tensor:
        if part.active_dims is not None:
            a, b = (x.index_select(-1, part.active_dims) for x in (a, b))
        return _evaluate(part, a, b, diag)

    if type(kernel) is kernels.ScaleKernel:
        scale = kernel.outputscale.unsqueeze(-1)
        return _evaluate(kernel.base_kernel, a, b, diag) * (scale if diag else scale.unsqueeze(-1))
    if type(kernel) in (kernels.AdditiveKernel, kernels.ProductKernel):
        combine = torch.add if type(kernel) is kernels.AdditiveKernel else torch.mul
        return functools.reduce(combine, (called(part, a, b) for part in kernel.kernels))
    if type(kernel) is WarpedBaKerKernel:
        first = kernel._warp(a)
        return called(kernel.base_kernel, first, first if diag else kernel._warp(b))
    if type(kernel) is kernels.LinearKernel:
        a = a * kernel.variance
        return (a * b).sum(-1) if diag else a @ b.mT
    if type(kernel) is kernels.MultitaskKernel:
        data = _evaluate(kernel.data_covar_module, a, b, diag)
        with untraced():
            tasks = kernel.task_covar_module.covar_matrix.to_dense()
        if diag:
            return (data.unsqueeze(-1) * tasks.diagonal(dim1=-1, dim2=-2).unsqueeze(-2)).flatten(-2)
        return _interleaved(data[..., None, None] * tasks[..., None, None, :, :])
    return to_dense(kernel.forward(a, b, diag=diag))


def _interleaved(blocks: Tensor) -> Tensor:
    """From ``... x m x n x T x T`` to ``... x mT x nT``."""
    return blocks.transpose(-3, -2).flatten(-2).flatten(-3, -2)
