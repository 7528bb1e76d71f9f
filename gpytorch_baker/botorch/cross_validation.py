"""Leave-one-out cross-validation of a mixture."""

from typing import Any

import botorch.cross_validation
import torch
from botorch.cross_validation import CVResults
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from linear_operator.operators import DiagLinearOperator

from .mixture import MixtureGP, MixturePosterior


def loo_cv(model: Any, observation_noise: bool = True, untransform: bool = True) -> CVResults:
    """BoTorch's ``loo_cv``, for this package's models too: each row given the others, with no new fit.

    BoTorch's own needs an ensemble to hold a copy of its data for each member. As there, the posterior and
    ``observed_Y`` are ``n x K x 1 x m``.

    >>> from gpytorch_baker.botorch import BaKerGP
    >>> X = torch.rand(10, 2, dtype=torch.float64)
    >>> loo_cv(BaKerGP(X, X.sum(-1, keepdim=True))).posterior.mixture_mean.shape
    torch.Size([10, 1, 1])
    """
    if not isinstance(model, MixtureGP):
        return botorch.cross_validation.loo_cv(model, observation_noise, untransform)
    if len(model.batch_shape) > 1:
        raise ValueError("loo_cv takes one data set, but the model has a batch of them. Build a model for each.")
    mixture = model.conditional()
    error, variance = mixture.left_out()
    variance = variance if observation_noise else (variance - mixture.noise).clamp_min(torch.finfo(error.dtype).tiny)

    def arranged(values: torch.Tensor) -> torch.Tensor:
        return values.expand_as(error).reshape(model.num_draws, model.num_outputs, -1).permute(2, 0, 1).unsqueeze(-2)

    Y, mean, variance = map(arranged, (model.train_targets, model.train_targets - error, variance))
    Yvar = arranged(mixture.noise) if isinstance(model.likelihood, FixedNoiseGaussianLikelihood) else None
    covariance = DiagLinearOperator(variance.squeeze(-2))
    posterior = GPyTorchPosterior(
        MultitaskMultivariateNormal(mean, covariance)
        if model.num_outputs > 1
        else MultivariateNormal(mean.squeeze(-2), covariance)
    )
    if untransform and (transform := getattr(model, "outcome_transform", None)) is not None:
        posterior = transform.untransform_posterior(posterior)
        Y, Yvar = transform.untransform(Y, Yvar)
    posterior = MixturePosterior(posterior.distribution) if type(posterior) is GPyTorchPosterior else posterior
    return CVResults(model, posterior, Y, Yvar)
