from typing import Any

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._utils.checks import can_read
from .._utils.host import for_any_gpytorch, is_same_view
from .._utils.precision import full_precision
from ..bridge import bridges
from ..linalg.fourier import fourier_features as fourier_features  # for kernels of your own
from ..linalg.missing import check_missing
from ..linalg.operators import FeatureOperator, PosteriorOperator
from ..linalg.weight_space import Weights, condition, noise_of
from .bridged_kernel import BridgedKernel


class FeatureKernel(BridgedKernel):
    r"""A kernel :math:`k(x, y) = \Phi(x)^T \Phi(y)` that keeps its matrices in factored form."""

    def _features(self, x: Tensor) -> Tensor:
        """The features of centred inputs."""
        raise NotImplementedError

    def _variances(self, x: Tensor) -> Tensor:
        """:math:`k(x, x)` for centred inputs."""
        return self._features(x).square().sum(-1)

    def features(self, x: Tensor) -> Tensor:
        """The features of the current draw, ``... x n x F``: ``features @ features.mT`` equals ``kernel(x)``."""
        with full_precision():
            return self._features(self._centered(self._active(x) if isinstance(x, Tensor) else x))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor | FeatureOperator:
        inputs = [self._centered(x) for x in ((x1,) if is_same_input(x1, x2) else (x1, x2))]
        with full_precision():
            if diag and len(inputs) == 1:
                return self._variances(inputs[0])
            covariance = FeatureOperator(*map(self._features, inputs))
        if diag:
            return covariance.diagonal()
        if (
            self.training
            and covariance.is_symmetric
            and x1.size(-2) > 4096
            and settings.fast_computations.log_prob.off()
        ):
            bridges(self)[0].warn_once(
                "dense",
                "fast_computations.log_prob is off (importing BoTorch does that), so GPyTorch will build an n x n "
                "matrix. Train inside `with gpytorch.settings.fast_computations():`, which is exact for this kernel.",
            )
        return covariance

    def prediction_strategy(self, *args: Any, **kwargs: Any) -> "FeaturePredictionStrategy":
        return FeaturePredictionStrategy(*args, **kwargs)


def is_same_input(x1: Tensor, x2: Tensor) -> bool:
    """Whether one tensor can stand for both. Equal values are not enough if each needs a gradient of its own."""
    if x1 is x2:
        return True
    if x1.requires_grad or x2.requires_grad:
        return is_same_view(x1, x2)
    return x1.dtype == x2.dtype and can_read(x1) and torch.equal(x1, x2)


class FeaturePredictionStrategy(DefaultPredictionStrategy):
    """Predictions of an ``ExactGP`` from the posterior over the weights of its features."""

    _weights: Weights | None = None

    @property
    def weights(self) -> Weights:
        if self._weights is not None:
            return self._weights
        check_missing(self.likelihood, self.train_labels)
        prior = self.train_prior_dist
        features = prior.lazy_covariance_matrix.evaluate_kernel().left
        return self._keep(condition(features, self.train_labels - prior.mean, noise_of(self.lik_train_train_covar)))

    def _keep(self, weights: Weights, needs_graph: bool = False) -> Weights:
        detach = settings.detach_test_caches.on() and not needs_graph
        self._weights = Weights(*map(Tensor.detach, weights)) if detach else weights
        return self._weights

    @property
    def _memoize_cache(self) -> dict[Any, Any]:
        return self.__dict__.setdefault("_cache", {})

    @_memoize_cache.setter
    def _memoize_cache(self, cache: dict[Any, Any]) -> None:
        # A variational model's fantasy resets this after its first prediction, then swaps in its own noise.
        self._cache, self._weights = cache, None

    @for_any_gpytorch
    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, PosteriorOperator]:
        mean, root = self.weights.project(test_test_covar.evaluate_kernel().left)
        return test_mean + mean, PosteriorOperator(root)

    def get_fantasy_strategy(
        self,
        inputs: list[Tensor],
        targets: Tensor,
        full_inputs: list[Tensor],
        full_targets: Tensor,
        full_output: MultivariateNormal,
        **kwargs: Any,
    ) -> "FeaturePredictionStrategy":
        likelihood = self.likelihood.get_fantasy_likelihood(**kwargs)
        strategy = FeaturePredictionStrategy(full_inputs, full_output, full_targets, likelihood)
        new = slice(self.num_train, None)
        covariance = full_output.lazy_covariance_matrix[..., new, new].evaluate_kernel()
        noise = noise_of(strategy.lik_train_train_covar).diagonal()[..., new]
        residual = targets - full_output.mean[..., new]
        weights = condition(covariance.left, residual, DiagLinearOperator(noise), self.weights)
        strategy._keep(weights, needs_graph=any(tensor.requires_grad for tensor in (*inputs, targets)))
        return strategy


class ExplicitKernel(Kernel):
    """:math:`k(x, y) = \\Phi(x)^T \\Phi(y)`, for a few features that have no frequencies."""

    def features(self, x: Tensor) -> Tensor:
        """Of the active columns, ``... x n x F``."""
        raise NotImplementedError

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor | FeatureOperator:
        factors = [self.features(x) for x in ((x1,) if x1 is x2 else (x1, x2))]
        return (factors[0] * factors[-1]).sum(-1) if diag else FeatureOperator(*factors)
