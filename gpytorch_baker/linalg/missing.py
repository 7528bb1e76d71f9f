"""An exact GP some of whose targets are missing."""

from typing import Any

import gpytorch
from gpytorch.likelihoods import GaussianLikelihoodWithMissingObs
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._utils.host import for_any_gpytorch
from .dense import Conditional


def allows_missing(likelihood: Any) -> bool:
    """Whether a target of NaN means a missing one, by GPyTorch's setting or by the likelihood."""
    is_allowed = gpytorch.settings.observation_nan_policy.value() != "ignore"
    return is_allowed or isinstance(likelihood, GaussianLikelihoodWithMissingObs)


def check_missing(likelihood: Any, targets: Tensor) -> None:
    if not allows_missing(likelihood) and targets.isnan().any():
        raise ValueError(
            "The model's train_targets have NaN values. Drop those rows, or mark them as missing with "
            'gpytorch.settings.observation_nan_policy("mask").'
        )


class MissingTargetsStrategy(DefaultPredictionStrategy):
    """Leaves the rows whose target is NaN out of the variance too. GPyTorch's own leaves them out of the mean only."""

    @for_any_gpytorch
    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        check_missing(self.likelihood, self.train_labels)
        known = Conditional.given(self.lik_train_train_covar.to_dense(), self.train_labels - self.train_prior_dist.loc)
        whitened = known.whiten(to_dense(test_train_covar).mT)
        covariance = to_dense(test_test_covar) - whitened.mT @ whitened
        return test_mean + known.mean_shift(whitened).to(test_mean), DenseLinearOperator(covariance.to(test_mean))
