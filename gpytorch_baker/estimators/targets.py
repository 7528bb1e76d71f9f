"""A regressor's ``likelihood=``: what the targets may be, and the likelihood to train."""

from typing import Any

import numpy as np
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, Likelihood, SoftmaxLikelihood

from .._utils.checks import check_option
from ..draws import random_modules
from ..likelihoods import observation_model
from ..likelihoods.named import NegativeBinomial, Poisson, StudentT
from ..linalg.moments import Moments
from .own_parts import own_copy
from .rows import MIN_NOISE

NAMES = ("gaussian", "student_t", "lognormal", "poisson", "negative_binomial")


def is_lognormal(option: Any) -> bool:
    return isinstance(option, str) and option == "lognormal"


def read_targets(option: Any, y: np.ndarray, has_noise: bool) -> tuple[np.ndarray, Likelihood | None]:
    """The targets ``n x T`` as the model sees them, and a new likelihood, or None if the noise on those is Gaussian."""
    name = None if isinstance(option, Likelihood) else check_option("likelihood", option, NAMES)
    if name == "gaussian":
        return y, None
    if has_noise:
        raise ValueError('noise= is for likelihood="gaussian". Leave it out, or use sample_weight.')
    if name == "lognormal":
        _require(y > 0, y, name, "positive targets", 'For counts with zeros use "negative_binomial".')
        return np.log(y), None
    if y.shape[1] > 1:
        raise ValueError(
            f'Only the likelihoods "gaussian" and "lognormal" take several targets, and y has {y.shape[1]}. Wrap the '
            "estimator in scikit-learn's MultiOutputRegressor."
        )
    if name is None:
        return y, _checked(own_copy("likelihood", option, Likelihood).double(), torch.from_numpy(y[:, 0].copy()))
    if name == "student_t":
        return y, StudentT(MIN_NOISE)
    _require((y >= 0) & (y == y.round()), y, name, "counts: 0, 1, 2 and so on", 'For positive amounts use "lognormal".')
    return y, Poisson() if name == "poisson" else NegativeBinomial()


def _require(is_valid: np.ndarray, y: np.ndarray, name: str, what: str, fix: str) -> None:
    if not is_valid.all():
        raise ValueError(
            f'likelihood="{name}" is for {what}, but y has {np.count_nonzero(~is_valid)} values outside that support, '
            f"such as {y[~is_valid][0]:g}. {fix}"
        )


@torch.no_grad()
def _checked(likelihood: Likelihood, y: torch.Tensor) -> Likelihood:
    if isinstance(likelihood, (FixedNoiseGaussianLikelihood, SoftmaxLikelihood)) or random_modules(likelihood):
        raise TypeError(
            f"A {type(likelihood).__name__} cannot be an estimator's likelihood, which must depend on one latent value "
            'alone. likelihood="gaussian" learns a noise that varies, and takes a known one as fit(X, y, noise=...).'
        )
    zeros = y.new_zeros(1, len(y), 1)
    observation_model(likelihood, Moments(zeros, zeros)).log_likelihood(zeros, y)  # raises outside the support
    return likelihood
