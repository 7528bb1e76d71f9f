"""Likelihoods that mend a fault of their stock namesakes."""

from typing import Any

import gpytorch
from gpytorch.distributions import MultitaskMultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor
from torch.distributions import Categorical

from ._data import full_precision


class SoftmaxLikelihood(gpytorch.likelihoods.SoftmaxLikelihood):
    r"""GPyTorch's softmax likelihood, :math:`p(y \mid f) = \mathrm{softmax}(W f)`, for batches of any size.

    The stock class transposes its input whenever a batch has as many rows as there are latent functions, which
    silently mixes up the rows. This one takes the same arguments and always reads ``... x n x num_features``.

    >>> import torch
    >>> likelihood = SoftmaxLikelihood(num_classes=2, mixing_weights=False)
    >>> likelihood(torch.tensor([[0.0, 9.0], [0.0, 9.0]])).probs.argmax(-1)
    tensor([1, 1])
    """

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> Categorical:
        return Categorical(logits=softmax_logits(self, function_samples))

    def expected_log_prob(self, observations: Tensor, function_dist: Any, *args: Any, **kwargs: Any) -> Tensor:
        getattr(function_dist, "safe_readers", []).append(self)  # tells DKLBN that it need not warn
        return super().expected_log_prob(observations, function_dist, *args, **kwargs)

    def log_marginal(self, observations: Tensor, function_dist: Any, *args: Any, **kwargs: Any) -> Tensor:
        getattr(function_dist, "safe_readers", []).append(self)
        return super().log_marginal(observations, function_dist, *args, **kwargs)


def softmax_logits(likelihood: gpytorch.likelihoods.SoftmaxLikelihood, f: Tensor) -> Tensor:
    """The logits of the classes for latent values ``... x num_features``."""
    if f.size(-1) != likelihood.num_features:
        raise ValueError(
            f"The likelihood expects {likelihood.num_features} latent functions, but got {f.size(-1)}. "
            f"Build the model with num_outputs={likelihood.num_features}."
        )
    with full_precision():
        return f if likelihood.mixing_weights is None else f @ likelihood.mixing_weights.mT


def label_log_probs(log_probs: Tensor, y: Tensor, name: str) -> Tensor:
    """The entries of ``log_probs`` (``... x n x C``) that the labels ``y`` pick. ``name`` is for the error."""
    y = y.to(log_probs.device)
    labels, num_classes = y.long(), log_probs.size(-1)
    if ((y != labels) | (labels < 0) | (labels >= num_classes)).any():
        raise ValueError(f"{name} must hold class labels from 0 to {num_classes - 1}. Recode them.")
    return log_probs.gather(-1, labels.expand(log_probs.shape[:-1]).unsqueeze(-1)).squeeze(-1)


def task_noise(likelihood: gpytorch.likelihoods.MultitaskGaussianLikelihood, f: Tensor) -> Tensor:
    """The covariance of the noise within a row, ``... x 1 x T x T``, for latent values ``... x n x T``."""
    zeros = f.new_zeros(*f.shape[:-2], 1, f.size(-1))
    marginal = likelihood(MultitaskMultivariateNormal(zeros, DiagLinearOperator(zeros[..., 0, :])))
    return marginal.covariance_matrix.unsqueeze(-3)
