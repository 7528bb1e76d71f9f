"""A softmax likelihood that, unlike GPyTorch's, never transposes a square batch."""

from typing import Any

import gpytorch
from torch import Tensor
from torch.distributions import Categorical

from .._utils.checks import can_read
from .._utils.precision import full_precision


class SoftmaxLikelihood(gpytorch.likelihoods.SoftmaxLikelihood):
    r"""GPyTorch's softmax likelihood, :math:`p(y \mid f) = \mathrm{softmax}(W f)`, for batches of any size.

    The stock class transposes its input whenever a batch has as many rows as there are latent functions, which
    silently mixes up the rows. This one takes the same arguments and always reads ``... x n x num_features``.

    :ivar shares_samples: Whether the draws of a prediction divide the 512 points of the integral among them, rather
        than each take all. ``probs`` is then about as exact and far quicker, and ``draw_probs`` is rougher.

    >>> import torch
    >>> likelihood = SoftmaxLikelihood(num_classes=2, mixing_weights=False)
    >>> likelihood(torch.tensor([[0.0, 9.0], [0.0, 9.0]])).probs.argmax(-1)
    tensor([1, 1])
    """

    shares_samples = False

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> Categorical:
        return Categorical(logits=softmax_logits(self, function_samples))

    def expected_log_prob(self, observations: Tensor, function_dist: Any, *args: Any, **kwargs: Any) -> Tensor:
        self._check(observations, function_dist)
        return super().expected_log_prob(observations, function_dist, *args, **kwargs)

    def log_marginal(self, observations: Tensor, function_dist: Any, *args: Any, **kwargs: Any) -> Tensor:
        self._check(observations, function_dist)
        return super().log_marginal(observations, function_dist, *args, **kwargs)

    def _check(self, labels: Tensor, latent: Any) -> None:
        getattr(latent, "safe_readers", []).append(self)  # tells DKLBN that it need not warn
        rows = latent.mean.shape[:-1] if len(latent.event_shape) > 1 else latent.event_shape
        if labels.shape[-1:] != rows[-1:] or labels.dim() > max(len(rows), latent.mean.dim() - 1):
            raise ValueError(
                f"target must have shape {tuple(rows[-1:])}, one for each row, but got {tuple(labels.shape)}. Give "
                "class labels as a vector; for one-hot rows, that is y.argmax(-1)."
            )
        check_labels(labels, self.num_classes, "target")


def check_labels(y: Tensor, num_classes: int, name: str) -> Tensor:
    if can_read(y, in_step=True) and ((y != y.long()) | (y < 0) | (y >= num_classes)).any():
        raise ValueError(f"{name} must hold class labels from 0 to {num_classes - 1}. Recode them.")
    return y


def softmax_logits(likelihood: gpytorch.likelihoods.SoftmaxLikelihood, f: Tensor) -> Tensor:
    """The logits of the classes for latent values ``... x num_features``."""
    if f.size(-1) != likelihood.num_features:
        raise ValueError(
            f"The likelihood expects {likelihood.num_features} latent functions, but got {f.size(-1)}. "
            f"Build the model with num_outputs={likelihood.num_features}."
        )
    with full_precision():
        return f if likelihood.mixing_weights is None else f @ likelihood.mixing_weights.mT
