"""The posterior of a variational GP, from the same algebra as an exact GP's."""

import functools
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import Delta
from gpytorch.models import ApproximateGP
from gpytorch.variational import LMCVariationalStrategy, UnwhitenedVariationalStrategy, VariationalStrategy
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import BlockInterleavedLinearOperator, DenseLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor, nn

from .._utils.host import LAZY_EVALUATION, is_traced, variational_module
from .._utils.precision import full_precision
from ..kernels.random_features import NoFeaturesError
from ..linalg.dense import Conditional
from ..linalg.kernel_matrices import dense_float64, interleave
from ..linalg.lazy_priors import lazy_prior
from ..linalg.moments import Moments, symmetric_root
from ..linalg.weight_space import Weights
from ..variational.mixin import MULTITASK
from ..variational.weight_space import POINT_MASS_VARIANCE, WeightSpaceStrategy
from .conditioned import ConditionedPosterior
from .model import ModelPosterior
from .paths import MatheronPaths, Paths, WeightPaths, standard_normal
from .posterior import Posterior
from .prior import JointPrior, KernelCovariance, PriorPosterior, covariance_of, joint_prior


def prediction_rule(strategy: nn.Module) -> type:
    """The class whose prediction ``strategy`` makes. One that sets ``keeps_base_prediction`` is passed over."""
    own = (cls for cls in type(strategy).__mro__ if not vars(cls).get("keeps_base_prediction"))
    return next(cls for cls in own if {"forward", "__call__"} & vars(cls).keys())


def latent_strategy(model: Any) -> Any:
    """The strategy that holds q(u), inside any multitask wrapper."""
    outer = model.variational_strategy
    return outer.base_variational_strategy if prediction_rule(outer) in MULTITASK else outer


def variational_posterior(model: ApproximateGP) -> Posterior:
    """The posterior of a variational GP whose ``forward`` is its prior."""
    rule = prediction_rule(latent_strategy(model))
    if rule in (VariationalStrategy, UnwhitenedVariationalStrategy):
        return InducingPosterior(model)
    return VariationalWeightPosterior(model) if rule is WeightSpaceStrategy else ModelPosterior(model)


class VariationalPosterior(PriorPosterior):
    """Turns a batch of latent GPs into the model's outputs. What :meth:`factorize` makes is in no ``state_dict``."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        _factorize(self)
        self.register_load_state_dict_post_hook(_factorize)

    def factorize(self) -> dict[str, Tensor]:
        """The buffers that :meth:`latent` needs."""
        raise NotImplementedError

    def latent(self, x: Tensor, is_joint: bool) -> tuple[Tensor, Tensor]:
        """The latent GPs' means, ``batch_shape x n``, and their variances or, if ``is_joint``, covariances."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Moments:  # type: ignore[override]
        outer = self.model.variational_strategy
        with self.turn():
            mean, variance = (self._outputs_last(part, 1) for part in torch.broadcast_tensors(*self.latent(x, False)))
        covariance = None
        if prediction_rule(outer) is LMCVariationalStrategy:
            mixing = outer.lmc_coefficients.movedim(outer.latent_dim - 1, -2)
            covariance = (
                None if is_traced(x) else self._mixed(variance, 1) + outer.jitter_val * _identity(mixing.size(-1), x)
            )
            mean, variance = mean @ mixing, variance @ mixing.square() + outer.jitter_val
        return Moments(mean, variance.clamp_min(gpytorch.settings.min_variance.value(variance.dtype)), covariance)

    def covariance(self, x: Tensor) -> LinearOperator:  # type: ignore[override]
        outer = self.model.variational_strategy
        with self.turn():
            mean, covariance = self.latent(x, True)
        covariance = self._outputs_last(
            covariance.expand(*torch.broadcast_shapes(mean.shape, covariance.shape[:-1]), -1), 2
        )
        if prediction_rule(outer) is LMCVariationalStrategy:
            return DenseLinearOperator(interleave(self._mixed(covariance, 2))).add_jitter(outer.jitter_val)
        return BlockInterleavedLinearOperator(DenseLinearOperator(covariance.movedim(-1, -3)))

    def updated(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> Posterior:
        return ConditionedPosterior(self, inputs, y, noise)

    def latent_paths(self, count: int, generator: torch.Generator) -> Paths:
        """Those of the latent GPs: ``batch_shape x n x count``."""
        raise NotImplementedError

    def sample_paths(self, count: int, generator: torch.Generator) -> Paths:
        return functools.partial(self._output_paths, self.latent_paths(count, generator))

    def _output_paths(self, paths: Paths, x: Tensor) -> Tensor:
        outer, latent = self.model.variational_strategy, paths(x)
        values = self._outputs_last(latent, 2)
        if values.numel() > latent.numel():
            raise NoFeaturesError(
                "The tasks share one q(u). For sample paths, give it a batch_shape with one for each."
            )
        if prediction_rule(outer) is LMCVariationalStrategy:
            values = values @ outer.lmc_coefficients.movedim(outer.latent_dim - 1, -2).unsqueeze(-3)
        return values.mT.flatten(-3, -2)

    def _outputs_last(self, part: Tensor, num_row_dims: int) -> Tensor:
        """Move the batch dimension that counts the latent GPs to the end, or add one."""
        outer = self.model.variational_strategy
        if prediction_rule(outer) not in MULTITASK:
            return part.unsqueeze(-1)
        dim = outer.latent_dim if prediction_rule(outer) is LMCVariationalStrategy else outer.task_dim
        num_batch_dims = part.dim() - num_row_dims
        if not -num_batch_dims <= dim < num_batch_dims:  # the tasks are independent copies of one GP
            return part.unsqueeze(-1).expand(*part.shape, outer.num_tasks)
        return part.movedim(dim % num_batch_dims, -1)

    def _mixed(self, spread: Tensor, num_row_dims: int) -> Tensor:
        """The ``... x T x T`` covariance of the tasks, from the ``... x Q`` of independent latent GPs."""
        outer = self.model.variational_strategy
        mixing = outer.lmc_coefficients.movedim(outer.latent_dim - 1, -2)[
            (..., *[None] * num_row_dims, slice(None), slice(None))
        ]
        return (mixing * spread.unsqueeze(-1)).mT @ mixing


def _factorize(posterior: VariationalPosterior, *_: Any) -> None:
    with torch.inference_mode(False), torch.no_grad(), full_precision(), LAZY_EVALUATION:
        for name, value in posterior.factorize().items():
            posterior.register_buffer(name, value, persistent=False)


def _identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


class InducingPosterior(VariationalPosterior):
    r"""With q(u) whitened to :math:`N(m, S)`, the dense posterior given :math:`L m`, plus :math:`H^T S H`."""

    points: Tensor
    factor: Tensor
    white: Tensor
    excess: Tensor

    def inducing_points(self) -> Tensor:
        """As the model's ``forward`` takes them."""
        return latent_strategy(self.model).inducing_points

    def factorize(self) -> dict[str, Tensor]:
        strategy, points = latent_strategy(self.model), self.inducing_points()
        prior, q = lazy_prior(self.model, points), variational_module(strategy)()
        covariance = covariance_of(prior)
        matrix = dense_float64(covariance.matrix())
        identity = _identity(matrix.size(-1), matrix)
        conditional = Conditional(
            psd_safe_cholesky(matrix + strategy.jitter_val * identity), q.mean.double().unsqueeze(-1)
        )
        white, spread = (
            conditional.white,
            0 * identity if isinstance(q, Delta) else dense_float64(q.lazy_covariance_matrix),
        )
        is_whitened = prediction_rule(strategy) is VariationalStrategy
        if not is_whitened:
            white, spread = (
                conditional.whiten(white - prior.mean.unsqueeze(-1)),
                conditional.whiten(conditional.whiten(spread).mT),
            )
        self.jitter = strategy.jitter_val if is_whitened else 0.0
        self.takes_turns = not isinstance(covariance, KernelCovariance)
        return {"points": points.detach(), "factor": conditional.factor, "white": white, "excess": spread - identity}

    def joint_prior(self, x: Tensor) -> JointPrior:
        """With the inducing points."""
        with self.turn():
            return joint_prior(self.model, [self.points], [x])

    def latent_paths(self, count: int, generator: torch.Generator) -> Paths:
        with self.turn():
            known = covariance_of(lazy_prior(self.model, self.points))
        shape = (*torch.broadcast_shapes(self.white.shape[:-1], self.factor.shape[:-1]), count)
        spread, jitter = (standard_normal(shape, self.white, generator) for _ in range(2))
        white = self.white + symmetric_root(self.excess + _identity(self.excess.size(-1), self.excess)) @ spread
        noise = latent_strategy(self.model).jitter_val ** 0.5 * jitter
        return MatheronPaths(self.joint_prior, Conditional(self.factor, white), known, noise, generator)

    def latent(self, x: Tensor, is_joint: bool) -> tuple[Tensor, Tensor]:
        prior, conditional = self.joint_prior(x), Conditional(self.factor, self.white)
        whitened = conditional.whiten(prior.cross).to(x.dtype)
        mean = prior.mean + (self.white.to(x.dtype).mT @ whitened).squeeze(-2)
        excess = self.excess.to(x.dtype) @ whitened
        if not is_joint:
            return mean, prior.covariance.diagonal() + self.jitter + (whitened * excess).sum(-2)
        return mean, to_dense(prior.covariance.matrix()) + self.jitter * _identity(x.size(-2), x) + whitened.mT @ excess


class VariationalWeightPosterior(VariationalPosterior):
    """q is a distribution over the weights of a feature kernel."""

    mean: Tensor
    root: Tensor

    def factorize(self) -> dict[str, Tensor]:
        q = variational_module(latent_strategy(self.model))()
        self.floor, self.takes_turns = POINT_MASS_VARIANCE * isinstance(q, Delta), False
        mean = q.mean.detach().unsqueeze(-1)
        root = 0 * mean if isinstance(q, Delta) else q.lazy_covariance_matrix.root_decomposition().root.to_dense()
        return {"mean": mean, "root": root}

    def latent(self, x: Tensor, is_joint: bool) -> tuple[Tensor, Tensor]:
        prior_mean, features = self._prior(x)
        mean, root = Weights(self.mean, self.root).project(features)
        spread = (
            root @ root.mT + self.floor * _identity(x.size(-2), x) if is_joint else root.square().sum(-1) + self.floor
        )
        return prior_mean + mean, spread

    def _prior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        prior = lazy_prior(self.model, x)
        return prior.mean, latent_strategy(self.model).features(prior)

    def latent_paths(self, count: int, generator: torch.Generator) -> Paths:
        noise = standard_normal((*self.root.shape[:-2], self.root.size(-1), count), self.root, generator)
        return WeightPaths(self._prior, self.mean + self.root @ noise)
