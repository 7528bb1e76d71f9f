"""The two posteriors of an exact GP: over the weights of its features, and through a Cholesky factor."""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import GridKernel, InducingPointKernel
from gpytorch.models import ExactGP
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, RootLinearOperator
from torch import Tensor, nn

from .._utils.checks import check_tensor
from .._utils.host import LAZY_EVALUATION, is_traced
from .._utils.memory import MATRIX_BYTES, require_memory
from .._utils.upgrades import Upgradable
from ..likelihoods.gaussian import noise_covariance
from ..likelihoods.sites import regression_targets
from ..linalg.dense import Conditional, join
from ..linalg.kernel_matrices import dense_float64, features_of
from ..linalg.lazy_priors import lazy_prior
from ..linalg.missing import allows_missing
from ..linalg.moments import Moments, symmetric_root
from ..linalg.operators import FeatureOperator
from ..linalg.weight_space import Weights, condition
from .model import ModelPosterior
from .paths import MatheronPaths, Paths, WeightPaths, standard_normal
from .posterior import Posterior, noise_operator
from .prior import JointPrior, KernelCovariance, PriorCovariance, PriorPosterior, covariance_of, joint_prior

MAX_DENSE_SIZE = 8192


def exact_posterior(model: ExactGP) -> Posterior:
    """The posterior of an exact GP whose ``forward`` is its prior."""
    has_structure = any(isinstance(module, (GridKernel, InducingPointKernel)) for module in model.modules())
    if model.train_inputs is None or model.train_targets is None or has_structure:
        return ModelPosterior(model)
    with LAZY_EVALUATION:  # nothing tells in advance whether forward computes with kernel matrices
        prior, residual, noise = _training_terms(model)
    covariance = covariance_of(prior)
    takes_turns = not isinstance(covariance, KernelCovariance)
    with LAZY_EVALUATION if takes_turns else nullcontext():
        posterior: PriorPosterior
        if covariance.num_outputs == 1 and isinstance(covariance.matrix(slice(1), slice(1)), FeatureOperator):
            posterior = WeightPosterior(model, condition(features_of(covariance.matrix()), residual, noise))  # type: ignore[arg-type]
        elif residual.size(-1) <= MAX_DENSE_SIZE:
            require_dense_memory(residual.shape, residual.device)
            total = dense_float64(covariance.matrix()) + noise.to_dense().double()
            posterior = DensePosterior(model, Conditional.given(total, residual))
            posterior.num_bytes = total.nbytes
        else:
            iterative = ModelPosterior(model)
            if _is_dense(covariance):  # and not, say, a KeOps kernel
                require_dense_memory(residual.shape, residual.device, MATRIX_BYTES * residual.element_size() // 8)
                iterative.num_bytes = residual.nbytes * residual.size(-1)
            return iterative
    posterior.takes_turns = takes_turns
    return posterior


def require_dense_memory(shape: Sequence[int], device: torch.device, entry_bytes: int = MATRIX_BYTES) -> None:
    """Raise unless the kernel matrices of ``batch_shape x n`` targets fit in memory."""
    require_memory(
        entry_bytes * math.prod(shape) * shape[-1],
        device,
        f"An exact GP on {shape[-1]:,} rows",
        'Use a NearestNeighborGP or a variational GP; in an estimator, route="auto".',
    )


def _is_dense(covariance: PriorCovariance) -> bool:
    return covariance.num_outputs == 1 and isinstance(
        covariance.matrix(slice(2), slice(2)), (Tensor, DenseLinearOperator)
    )


def _training_terms(model: Any) -> tuple[MultivariateNormal, Tensor, LinearOperator]:
    """The prior at the training rows, their residuals from its mean, and the covariance of their noise."""
    for x in model.train_inputs:
        check_tensor("The model's train_inputs", x)
    targets = regression_targets(model)
    may_miss = allows_missing(model.likelihood) or getattr(model, "has_checked_targets", False)
    present = targets.nan_to_num(0, math.inf, -math.inf) if may_miss else targets
    check_tensor("The model's train_targets", present)
    prior = lazy_prior(model, *model.train_inputs)
    if targets.shape[-len(prior.event_shape) :] != prior.event_shape:
        raise ValueError(
            f"The model's train_targets have shape {tuple(targets.shape)}, but its prior at train_inputs has shape "
            f"{tuple(prior.event_shape)}. Give one output as a vector, and flatten images into rows."
        )
    residual = (targets - prior.mean).flatten(-len(prior.event_shape))
    return prior, residual, noise_covariance(model.likelihood, prior.mean, model.train_inputs)


class WeightPosterior(Upgradable, PriorPosterior):
    """A GP with a feature kernel. A prediction costs the same for any number of training rows."""

    mean: Tensor
    root: Tensor

    def __init__(self, model: nn.Module, weights: Weights) -> None:
        super().__init__(model)
        self.takes_turns = False
        self.register_buffer("mean", weights.mean)
        self.register_buffer("root", weights.root)

    def _prior(self, *inputs: Tensor) -> tuple[Tensor, Any]:
        with self.turn():
            prior = lazy_prior(self.model, *inputs)
            return prior.mean, features_of(prior.lazy_covariance_matrix)

    def forward(self, *inputs: Tensor) -> Moments:
        prior_mean, features = self._prior(*inputs)
        mean, root = Weights(self.mean, self.root).project(features)
        mean, variance = torch.broadcast_tensors(prior_mean + mean, root.square().sum(-1))
        return Moments(mean.unsqueeze(-1), variance.unsqueeze(-1))

    def covariance(self, *inputs: Tensor) -> LinearOperator:
        return RootLinearOperator(Weights(self.mean, self.root).project(self._prior(*inputs)[1])[1])

    def updated(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> "WeightPosterior":
        mean, features = self._prior(*inputs)
        prior = Weights(self.mean.double(), self.root.double())
        posterior = WeightPosterior(self.model, condition(features, y.squeeze(-1) - mean, noise_operator(noise), prior))
        posterior.takes_turns = self.takes_turns
        return posterior

    def sample_paths(self, count: int, generator: torch.Generator) -> Paths:
        noise = standard_normal((*self.mean.shape[:-1], count), self.root, generator)
        return WeightPaths(self._prior, self.mean + self.root @ noise)


class DensePosterior(Upgradable, PriorPosterior):
    """An exact GP with any other kernel."""

    factor: Tensor
    white: Tensor
    observed: Tensor
    tail: Tensor | None

    def __init__(self, model: nn.Module, conditional: Conditional) -> None:
        super().__init__(model)
        for name in ("observed", "factor", "white", "tail"):
            self.register_buffer(name, getattr(conditional, name))

    @property
    def conditional(self) -> Conditional:
        return Conditional(self.factor, self.white, self.observed, self.tail)

    def forward(self, *inputs: Tensor) -> Moments:
        with self.turn():
            prior = joint_prior(self.model, self.model.train_inputs, inputs)
            size, diagonal = prior.covariance.num_outputs, prior.covariance.diagonal()
            blocks = None if size == 1 or is_traced(diagonal) else prior.covariance.blocks()
        whitened, dtype = self.conditional.whiten(prior.cross), prior.cross.dtype
        mean = prior.mean.double() + self.conditional.mean_shift(whitened)
        variance = (diagonal.double() - (whitened * whitened).sum(-2)).clamp_min(0)
        shape = (inputs[0].size(-2), size)
        mean, variance = (part.to(dtype).unflatten(-1, shape) for part in torch.broadcast_tensors(mean, variance))
        if blocks is None:
            return Moments(mean, variance)
        whitened = whitened.unflatten(-1, shape)
        blocks = blocks - torch.einsum("...kna,...knb->...nab", whitened, whitened)
        return Moments(mean, variance, blocks.expand(*mean.shape, size).to(dtype))

    def leave_one_out(self, rows: Tensor) -> tuple[Tensor, ...]:
        """As ``NeighborPosterior.leave_one_out``, for a model with ``training_noise`` that has had no update."""
        (error, variance), noise = self.conditional.left_out(rows), self.model.training_noise()[..., rows]
        parts = torch.broadcast_tensors(error, (variance - noise).clamp_min(0), noise)
        return tuple(part.reshape(-1, len(rows)).mT for part in parts)

    def _joint(self, inputs: tuple[Tensor, ...]) -> tuple[JointPrior, Tensor]:
        with self.turn():
            prior = joint_prior(self.model, self.model.train_inputs, inputs)
            return prior, dense_float64(prior.covariance.matrix())

    def covariance(self, *inputs: Tensor) -> LinearOperator:
        prior, covariance = self._joint(inputs)
        whitened = self.conditional.whiten(prior.cross)
        return DenseLinearOperator((covariance - whitened.mT @ whitened).to(prior.cross.dtype))

    def updated(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> "DensePosterior":
        prior, covariance = self._joint(inputs)
        total = covariance + noise_operator(noise).to_dense()
        model = copy.copy(self.model)  # its modules never change, and the conditional has all that is needed of y
        model.train_inputs = tuple(map(join, zip(model.train_inputs, inputs, strict=True)))
        posterior = DensePosterior(model, self.conditional.extended(prior.cross, total, y.flatten(-2) - prior.mean))
        posterior.takes_turns = self.takes_turns
        return posterior

    def sample_paths(self, count: int, generator: torch.Generator) -> Paths:
        with self.turn():
            known = covariance_of(lazy_prior(self.model, *self.model.train_inputs))
            size = known.num_outputs
            prior = known.diagonal()[..., None, None] if size == 1 else known.blocks()
        root = symmetric_root(self.conditional.blocks(size) - prior)  # of the noise in each row
        noise = root @ standard_normal((*self.white.shape[:-2], *root.shape[-3:-1], count), root, generator)
        return MatheronPaths(self._joint_prior, self.conditional, known, noise.flatten(-3, -2), generator)

    def _joint_prior(self, *inputs: Tensor) -> JointPrior:
        with self.turn():
            return joint_prior(self.model, self.model.train_inputs, inputs)
