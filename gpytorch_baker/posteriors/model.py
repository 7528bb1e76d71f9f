"""The posterior of any model: what a call of it returns."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import InducingPointKernel, Kernel
from gpytorch.models import GP, ExactGP
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy, InterpolatedPredictionStrategy
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import BlockInterleavedLinearOperator, DenseLinearOperator, DiagLinearOperator
from torch import Tensor

from .._utils.host import LAZY_EVALUATION, clear_caches, for_any_gpytorch, is_interleaved, replicate, solve_to_tolerance
from ..linalg.missing import MissingTargetsStrategy
from ..linalg.moments import Moments, operator_blocks
from .conditioned import ConditionedPosterior
from .posterior import Posterior

CG_TOLERANCE = 1e-4  # at GPyTorch's default, a prediction depends visibly on the other test rows


class ModelPosterior(Posterior):
    """Calls the model as it is: a plain network, or a GP whose structure only GPyTorch can use.

    GPyTorch fills caches and switches its settings as it predicts, so threads take turns on such a GP.
    """

    def forward(self, *inputs: Tensor) -> Moments:
        with self._output(inputs) as (output, rows):
            mean, variance, covariance = moments_of(output)
        return Moments(
            mean[..., rows, :], variance[..., rows, :], None if covariance is None else covariance[..., rows, :, :]
        )

    def covariance(self, *inputs: Tensor) -> LinearOperator:
        with self._output(inputs) as (output, rows):
            if isinstance(output, Tensor):
                return DiagLinearOperator(moments_of(output).variance.flatten(-2))
            entries = slice(rows.stop and rows.stop * output.event_shape[1:].numel())
            return DenseLinearOperator(_interleaved_covariance(output).to_dense()[..., entries, entries])

    def updated(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> Posterior:
        return (
            ConditionedPosterior(self, inputs, y, noise)
            if isinstance(self.model, GP)
            else super().updated(inputs, y, noise)
        )

    @contextmanager
    def _output(self, inputs: tuple[Tensor, ...]) -> Iterator[tuple[Any, slice]]:
        """Yields the model's output, and which of its rows are those of ``inputs``."""
        gps = [module for module in self.model.modules() if isinstance(module, (GP, Kernel))]
        if not gps:
            yield self.model(*inputs), slice(None)
            return
        train_inputs, rows = getattr(self.model, "train_inputs", None), slice(None)
        if train_inputs and torch.equal(train_inputs[0], inputs[0]):
            # InducingPointKernel would mistake the cross-covariance for a covariance, so make the two differ.
            inputs, rows = tuple(torch.cat([x, x[..., :1, :]], -2) for x in inputs), slice(-1)
        with LAZY_EVALUATION:
            try:
                output = self.model(*inputs)
                if sum(map(_make_precise, gps)):
                    output = self.model(*inputs)
                yield output, rows
            finally:
                if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
                    clear_caches(self.model)  # they hold this call's graph

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelPosterior":
        if any(isinstance(module, InducingPointKernel) for module in self.model.modules()):
            memo[id(self.model)] = replicate(self.model)  # that kernel's own copy is in training mode
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        clear_caches(self.model)
        return super()._apply(*args, **kwargs)


class PreciseStrategy(DefaultPredictionStrategy):
    """An exact GP's prediction by conjugate gradients that run to ``CG_TOLERANCE``, whatever the settings are."""

    @functools.cached_property
    def _alpha(self) -> Tensor:
        residual = (self.train_labels - self.train_prior_dist.loc).unsqueeze(-1)
        return solve_to_tolerance(self.lik_train_train_covar.evaluate_kernel(), residual, CG_TOLERANCE)

    @for_any_gpytorch
    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        cross = to_dense(test_train_covar)
        solved = solve_to_tolerance(self.lik_train_train_covar.evaluate_kernel(), cross.mT, CG_TOLERANCE)
        covariance = to_dense(test_test_covar) - cross @ solved
        return test_mean + (cross @ self._alpha).squeeze(-1), DenseLinearOperator(covariance)


def _make_precise(gp: Any) -> bool:
    """Replace a prediction strategy of GPyTorch's that would solve roughly, or count missing targets.

    Return whether there was one.
    """
    old = gp.prediction_strategy if isinstance(gp, ExactGP) else None
    if old is None or type(old) not in (DefaultPredictionStrategy, InterpolatedPredictionStrategy):
        return False
    has_gaps = old.train_labels.isnan().any()
    if old.num_train <= gpytorch.settings.max_cholesky_size.value() and not has_gaps:
        return False
    strategy = MissingTargetsStrategy if has_gaps else PreciseStrategy
    gp.prediction_strategy = strategy(old.train_inputs, old.train_prior_dist, gp.train_targets, old.likelihood)
    return True


def moments_of(output: Any) -> Moments:
    """The moments of what a model has returned."""
    if isinstance(output, Tensor):
        mean = output.unsqueeze(-1) if output.dim() == 1 else output
        return Moments(mean, torch.zeros_like(mean))
    if not isinstance(output, MultivariateNormal):
        raise TypeError(
            f"The model must return a tensor or a MultivariateNormal, but returned {type(output).__name__}. "
            "Leave the likelihood out of its forward."
        )
    if not isinstance(output, MultitaskMultivariateNormal):
        return Moments(*(moment.unsqueeze(-1) for moment in torch.broadcast_tensors(output.mean, output.variance)))
    if isinstance(output.lazy_covariance_matrix, BlockInterleavedLinearOperator):
        return Moments(output.mean, output.variance)
    return Moments(output.mean, output.variance, operator_blocks(_interleaved_covariance(output), output.num_tasks))


def _interleaved_covariance(output: MultivariateNormal) -> LinearOperator:
    covariance = output.lazy_covariance_matrix
    if not isinstance(output, MultitaskMultivariateNormal) or is_interleaved(output):
        return covariance
    order = torch.arange(covariance.size(-1), device=covariance.device).view(output.num_tasks, -1).T.flatten()
    return covariance[..., order, :][..., :, order]
