"""How sure a model may be, judged on rows that it was not trained on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..prediction import Prediction
from ..prediction.posteriors import Moments
from .learner import MIN_NOISE
from .rows import Rows

PRIOR_SPREAD = 0.5  # of a correction's logarithm: without it, a few rows that are all right would ask for certainty
NUM_CHOICES = 4  # that the held-out rows make: the KL weight, the step, the spread and the noise
TOLERANCE = 0.003  # nats per row: less is no progress


class Correction(NamedTuple):
    """What held-out rows say should be changed in a model's predictions.

    :param sharpness: For classes, a factor on the latent means.
    :param spread: For regression, a factor on each target's latent standard deviation.
    :param noise: For regression, the variance of each target that is then left unexplained.
    """

    sharpness: float = 1.0
    spread: Tensor | float = 1.0
    noise: Tensor | float = 0.0


class Verdict(NamedTuple):
    """A model's weighted negative log likelihood on each held-out row, after the correction that suits them best."""

    losses: Tensor
    correction: Correction

    @property
    def loss(self) -> float:
        return self.losses.mean().item()

    def beats(self, other: "Verdict") -> bool:
        """Whether the gain is more than its standard error, and large enough to matter."""
        gains = other.losses - self.losses
        return len(gains) > 1 and bool(gains.mean() > TOLERANCE + gains.std() / len(gains) ** 0.5)


def moments_of(prediction: Prediction, is_batched: bool) -> Moments:
    """The latent moments under each draw, ``K x n x T``, in float64 on the CPU."""
    parts = (part.double().cpu() for part in (prediction.draw_means, prediction.draw_variances))
    return Moments(*(part.unsqueeze(-1) if part.dim() == 2 else part.mT if is_batched else part for part in parts))


def judge(latent: Moments, held: Rows, is_probit: bool) -> Verdict:
    """Search a grid for the best correction. A regression's mixture is taken as one Normal here."""
    held = held.to(torch.device("cpu"), torch.float64)
    weight = held.weight / held.weight.mean()
    logs = torch.linspace(*((-2.5, 1.5, 21) if held.num_classes else (-1, 1, 9)), dtype=torch.float64)
    prior = 0.5 * (logs / PRIOR_SPREAD).square().unsqueeze(-1) / held.size
    if held.num_classes:
        losses = torch.stack([-_log_probs(latent, held.y, factor, is_probit) for factor in logs.exp()]) * weight + prior
        best = losses.sum(-1).argmin()
        return Verdict(losses[best], Correction(sharpness=logs[best].exp().item()))

    mean = latent.mean.mean(0)
    variance = (latent.variance + (latent.mean - mean).square()).mean(0)
    known = torch.zeros_like(mean) if held.noise is None else held.noise
    noises = MIN_NOISE * torch.logspace(0, 7, 141, dtype=torch.float64)
    found = []
    for error, own, given in zip((held.y - mean).mT, variance.mT, known.mT, strict=True):
        total = (2 * logs).exp().unsqueeze(-1) * own + given + noises[:, None, None]  # noises x spreads x rows
        losses = (0.5 * (error.square() / total + (2 * torch.pi * total).log()) * weight + prior).flatten(0, 1)
        best = losses.sum(-1).argmin()
        found.append((losses[best], logs[best % len(logs)].exp(), noises[best // len(logs)]))
    losses, spread, noise = map(torch.stack, zip(*found, strict=True))
    optimism = 1 + 2 * NUM_CHOICES / held.size  # as in Akaike's final prediction error
    return Verdict(losses.sum(0), Correction(spread=spread * optimism**0.5, noise=noise * optimism))


def _log_probs(latent: Moments, labels: Tensor, factor: Tensor, is_probit: bool) -> Tensor:
    """A softmax is integrated by MacKay's approximation. As in Platt's scaling, four labels count as shuffled."""
    mean, variance = factor * latent.mean, latent.variance
    logits = mean / (1 + (1 if is_probit else torch.pi / 8) * variance).sqrt()
    if is_probit:
        logits = torch.special.log_ndtr(torch.cat([-logits, logits], -1) if mean.size(-1) == 1 else logits)
    mixed = logits.log_softmax(-1).logsumexp(0) - math.log(len(logits))
    targets = one_hot(labels, mixed.size(-1)).to(mixed)
    return (mixed * targets.lerp(targets.mean(0), 4 / (len(labels) + 4))).sum(-1)
