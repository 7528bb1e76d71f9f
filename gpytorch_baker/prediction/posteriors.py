"""The posterior of a model under one fixed draw."""

import copy
import math
from typing import Any, NamedTuple

import torch
from gpytorch import settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import GridKernel, InducingPointKernel
from gpytorch.models import ExactGP
from linear_operator.operators import BlockInterleavedLinearOperator, DiagLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor, nn

from .._checks import check_tensor
from .._data import is_stock_gp
from .._host import clear_caches, is_interleaved, replicate
from ..models import LowRankGP
from ..operators import FeatureOperator, dense_float64, features_of
from ..weight_space import Weights, condition, noise_of

MAX_DENSE_SIZE = 8192


class Moments(NamedTuple):
    """The latent moments at each test point, always with a dimension for the outputs.

    :param mean: ``... x n x T``
    :param variance: ``... x n x T``
    :param covariance: ``... x n x T x T``, or None if the outputs are independent.
    """

    mean: Tensor
    variance: Tensor
    covariance: Tensor | None = None


def posterior_of(model: nn.Module) -> "Posterior":
    """The posterior of a private copy of a model, in eval mode, with its current draw."""
    if isinstance(model, LowRankGP):
        posterior = WeightPosterior(model, model.weights())
        model.stream = model.train_inputs = model.train_targets = model._weights = None
        return posterior
    if (
        not isinstance(model, ExactGP)
        or not is_stock_gp(model)
        or model.train_inputs is None
        or model.train_targets is None
        or any(isinstance(module, (GridKernel, InducingPointKernel)) for module in model.modules())
    ):
        return Posterior(model)

    for x in model.train_inputs:
        check_tensor("The model's train_inputs", x)
    allows_missing = settings.observation_nan_policy.value() != "ignore"
    targets = model.train_targets
    check_tensor("The model's train_targets", targets.nan_to_num(0, math.inf, -math.inf) if allows_missing else targets)
    prior = model.forward(*model.train_inputs)
    if targets.shape[-len(prior.event_shape) :] != prior.event_shape:
        raise ValueError(
            f"The model's train_targets have shape {tuple(targets.shape)}, but its prior at train_inputs has shape "
            f"{tuple(prior.event_shape)}. Give one output as a vector, and flatten images into rows."
        )
    residual = (targets - prior.mean).flatten(-len(prior.event_shape))
    noise = _training_noise(model, prior)
    covariance = prior.lazy_covariance_matrix.evaluate_kernel()
    if isinstance(covariance, FeatureOperator) and covariance.is_symmetric:
        return WeightPosterior(model, condition(covariance.left, residual, noise))
    if covariance.size(-1) > MAX_DENSE_SIZE:
        return Posterior(model)
    return DensePosterior(model, dense_float64(covariance) + noise.to_dense().double(), residual)


def _training_noise(model: ExactGP, prior: MultivariateNormal) -> Any:
    # On a prior of zero covariance, the likelihood's sum cannot be folded into some other structure.
    zero = FeatureOperator(prior.loc.new_zeros(*prior.loc.shape, 1)).root_decomposition()
    return noise_of(model.likelihood(type(prior)(prior.mean, zero), list(model.train_inputs)).lazy_covariance_matrix)


class Posterior(nn.Module):
    """Calls the model as it is: a variational GP, a plain network, or an exact GP with a structure of its own."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Moments:
        train_inputs = getattr(self.model, "train_inputs", None)
        if train_inputs and torch.equal(train_inputs[0], inputs[0]):
            # InducingPointKernel would mistake the cross-covariance for a covariance, so make the two differ.
            mean, variance, covariance = self(*(torch.cat([x, x[..., :1, :]], -2) for x in inputs))
            return Moments(
                mean[..., :-1, :], variance[..., :-1, :], None if covariance is None else covariance[..., :-1, :, :]
            )
        try:
            # A rough solve would make a prediction depend on the other test points.
            with settings.debug(False), settings.fast_pred_var(False), settings.eval_cg_tolerance(1e-4):
                return _moments(self.model(*inputs))
        finally:
            if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
                clear_caches(self.model)  # they hang on this call's graph

    def __deepcopy__(self, memo: dict[int, Any]) -> "Posterior":
        if any(isinstance(module, InducingPointKernel) for module in self.model.modules()):
            memo[id(self.model)] = replicate(self.model)  # that kernel's own copy is in training mode
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        clear_caches(self.model)
        return super()._apply(*args, **kwargs)


class WeightPosterior(Posterior):
    """An exact GP with a feature kernel. A prediction costs the same for any number of training points."""

    mean: Tensor
    root: Tensor

    def __init__(self, model: ExactGP, weights: Weights) -> None:
        super().__init__(model)
        self.register_buffer("mean", weights.mean)
        self.register_buffer("root", weights.root)

    def forward(self, *inputs: Tensor) -> Moments:
        prior = self.model.forward(*inputs)
        mean, root = Weights(self.mean, self.root).project(features_of(prior.lazy_covariance_matrix))  # type: ignore[arg-type]
        mean, variance = torch.broadcast_tensors(prior.mean + mean, root.square().sum(-1))
        return Moments(mean.unsqueeze(-1), variance.unsqueeze(-1))

    def given(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> Weights:
        """The weights after these further rows."""
        prior = self.model.forward(*inputs)
        features = features_of(prior.lazy_covariance_matrix)
        return condition(
            features,  # type: ignore[arg-type]
            y - prior.mean,
            DiagLinearOperator(noise),
            Weights(self.mean.double(), self.root.double()),
        )


class DensePosterior(Posterior):
    """An exact GP with any other kernel, through a float64 Cholesky factor."""

    factor: Tensor
    white: Tensor
    observed: Tensor

    def __init__(self, model: ExactGP, covariance: Tensor, residual: Tensor) -> None:
        super().__init__(model)
        observed = ~residual.isnan().unsqueeze(-1)
        if not observed.all():  # a missing target is cut off from everything else
            covariance = (
                covariance * observed * observed.mT + DiagLinearOperator((~observed[..., 0]).double()).to_dense()
            )
        self.register_buffer("observed", observed)
        self.register_buffer("factor", psd_safe_cholesky(covariance))
        self.register_buffer("white", self._whiten(residual.nan_to_num().unsqueeze(-1)))

    def _whiten(self, right: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor.double(), right.double() * self.observed, upper=False)

    def forward(self, *inputs: Tensor) -> Moments:
        joined = []
        for pair in zip(self.model.train_inputs, inputs, strict=True):  # type: ignore[arg-type]
            batch_shape = torch.broadcast_shapes(*(x.shape[:-2] for x in pair))
            joined.append(torch.cat([x.expand(*batch_shape, -1, -1) for x in pair], -2))
        joint = self.model.forward(*joined)
        size, covariance = self.factor.size(-1), joint.lazy_covariance_matrix
        num_outputs = joint.event_shape[1:].numel()
        half = self._whiten(covariance[..., :size, size:].to_dense())
        mean = joint.loc[..., size:] + (half * self.white).sum(-2)
        mean, dtype = mean.unflatten(-1, (-1, num_outputs)), joint.loc.dtype
        half = half.unflatten(-1, (-1, num_outputs))
        blocks = _blocks(covariance[..., size:, size:], num_outputs) - torch.einsum("...kna,...knb->...nab", half, half)
        blocks = blocks.expand(*mean.shape, num_outputs).to(dtype)
        variance = blocks.diagonal(dim1=-1, dim2=-2).clamp_min(0)
        return Moments(mean.to(dtype), variance, blocks if num_outputs > 1 else None)


def _blocks(covariance: Any, num_outputs: int) -> Tensor:
    """The ``... x n x T x T`` blocks on the diagonal of an interleaved ``... x nT x nT`` covariance."""
    if num_outputs == 1:
        return covariance.diagonal(dim1=-1, dim2=-2)[..., None, None]
    covariance = covariance.evaluate_kernel()
    index = torch.arange(covariance.size(-1), device=covariance.device).view(-1, num_outputs)
    rows, columns = torch.broadcast_tensors(index.unsqueeze(-1), index.unsqueeze(-2))
    return covariance[..., rows.flatten(), columns.flatten()].unflatten(-1, rows.shape)


def _moments(output: Any) -> Moments:
    if isinstance(output, Tensor):
        mean = output.unsqueeze(-1) if output.dim() == 1 else output
        return Moments(mean, torch.zeros_like(mean))
    if not isinstance(output, MultivariateNormal):
        raise TypeError(
            f"The model must return a tensor or a MultivariateNormal, but returned {type(output).__name__}. "
            "Leave the likelihood out of its forward, and pass the members of a model list one at a time."
        )
    if not isinstance(output, MultitaskMultivariateNormal):
        return Moments(*(moment.unsqueeze(-1) for moment in torch.broadcast_tensors(output.mean, output.variance)))
    covariance = output.lazy_covariance_matrix
    if isinstance(covariance, BlockInterleavedLinearOperator):
        return Moments(output.mean, output.variance)
    if not is_interleaved(output):
        order = torch.arange(covariance.size(-1), device=covariance.device).view(output.num_tasks, -1).T.flatten()
        covariance = covariance[..., order, :][..., :, order]
    return Moments(output.mean, output.variance, _blocks(covariance, output.num_tasks))
