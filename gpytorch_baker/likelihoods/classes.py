"""Class labels: the probit, and the softmax."""

import math
from typing import Any

import torch
from gpytorch import likelihoods
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor, distributions
from torch.nn.functional import one_hot

from .._utils.host import is_traced
from .._utils.precision import full_precision
from .._utils.protocols import inherits
from .._utils.seeds import normal_like
from ..linalg.moments import Moments
from .observations import ObservationModel, check_targets, register_observation_model
from .softmax import check_labels, softmax_logits

NUM_SOFTMAX_SAMPLES, NUM_TRAINING_SAMPLES = 512, 16


class Classes(ObservationModel):
    """A subclass gives the log probabilities of the classes, at latent values and integrated over them."""

    _log_probs: Tensor | None = None
    takes_options = False
    export_obstacle: str | None = None

    @classmethod
    def reads_inputs(cls, likelihood: Any) -> bool:
        return False

    def log_probs_at(self, f: Tensor) -> Tensor:
        """``... x n x C``, for latent values ``... x n x T``."""
        raise NotImplementedError

    def integrate(self) -> Tensor:
        """:meth:`log_probs`, which calls this once."""
        raise NotImplementedError

    def conditional(self, f: Tensor) -> Any:
        return distributions.Categorical(logits=self.log_probs_at(f))

    def log_likelihood(self, f: Tensor, y: Tensor) -> Tensor:
        log_probs = self.log_probs_at(f)
        return self._picked(log_probs, check_targets("target", y, log_probs.shape[:-1], 1), "target")

    def _picked(self, log_probs: Tensor, y: Tensor, name: str) -> Tensor:
        return label_log_probs(log_probs, self.checked_values(self.likelihood, y, name), name)

    @classmethod
    def checked_values(cls, likelihood: Any, y: Tensor, name: str) -> Tensor:
        return y

    def log_probs(self) -> Tensor:
        if self._log_probs is None:
            self._log_probs = self.integrate()
        return self._log_probs

    def log_prob(self, y: Tensor) -> Tensor:
        log_probs = self.log_probs()
        return self._picked(log_probs, check_targets("y", y, log_probs.shape[1:-1], 1), "y")

    def _scalar_latent(self) -> tuple[Tensor, Tensor]:
        raise ValueError("Class labels have no mean, variance or quantiles. Use probs, or observed=False.")


@register_observation_model(likelihoods.BernoulliLikelihood)
class Probit(Classes):
    r""":math:`p(y = 1) = E \, \Phi(f) = \Phi(\mu / \sqrt{1 + \sigma^2})`."""

    @classmethod
    def serves(cls, likelihood: Any) -> bool:
        return inherits(likelihood, likelihoods.BernoulliLikelihood, "forward")

    @classmethod
    def checked_values(cls, likelihood: Any, y: Tensor, name: str) -> Tensor:
        """0 and 1, or -1 and 1 as GPyTorch allows in training."""
        return check_labels(torch.where((y.double().abs() == 1).all(), y > 0, y), 2, name)

    def log_probs_at(self, f: Tensor) -> Tensor:
        return torch.special.log_ndtr(torch.cat([-f, f], -1))

    def integrate(self) -> Tensor:
        return self.log_probs_at(self.latent.mean / (1 + self.latent.variance).sqrt())

    def moments(self) -> tuple[Tensor, Tensor]:
        zero, one = self.log_probs().exp().split(1, -1)
        return one, zero * one

    def quantile(self, probability: float) -> Tensor:
        return (self.log_probs()[..., :1].exp().mean(0) < probability).to(self.latent.mean)

    def sample(self, f: Tensor) -> Tensor:
        return super().sample(f).to(f)

    _scalar_latent = ObservationModel._scalar_latent


class MultiLabelLikelihood(likelihoods.BernoulliLikelihood):
    """Several labels that are each there or not, with a probit for each. Its ``probs`` are ``n x L x 2``."""


@register_observation_model(MultiLabelLikelihood)
class Labels(Probit):
    def check(self) -> None:
        """Any number of latent values will do."""

    def log_probs_at(self, f: Tensor) -> Tensor:
        return super().log_probs_at(f.unsqueeze(-1))

    def log_prob(self, y: Tensor) -> Tensor:
        return label_log_probs(self.log_probs(), check_targets("y", y, self.latent.mean.shape[1:], 2), "y").sum(-1)

    def moments(self) -> tuple[Tensor, Tensor]:
        zero, one = self.log_probs().exp().unbind(-1)
        return one, zero * one

    def quantile(self, probability: float) -> Tensor:
        return super().quantile(probability).squeeze(-1)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        each = Moments(*(part.mT.unsqueeze(-1) for part in self.latent[:2]))
        return Probit(self.likelihood, each).expected_log_prob(y.mT).sum(-2)


class OneAgainstRest(Classes):
    """A probit GP for each class. They train apart, and their probabilities are scaled to sum to 1."""

    def check(self) -> None:
        """Any number of latent values will do."""

    def log_probs_at(self, f: Tensor) -> Tensor:
        return torch.special.log_ndtr(f).log_softmax(-1)

    def integrate(self) -> Tensor:
        return self.log_probs_at(self.latent.mean / (1 + self.latent.variance).sqrt())

    def expected_log_prob(self, y: Tensor) -> Tensor:
        return Labels(self.likelihood, self.latent).expected_log_prob(one_hot(y, self.latent.mean.size(-1)))


@register_observation_model(likelihoods.SoftmaxLikelihood)
class Softmax(Classes):
    """Integrates with one set of quasi-random points for all rows, so that a row does not depend on the others."""

    is_network = False  # whether the variances are known to be 0, where they cannot be read

    def check(self) -> None:
        self._logits(self.latent.mean[:0])

    @classmethod
    def checked_values(cls, likelihood: Any, y: Tensor, name: str) -> Tensor:
        return check_labels(y, likelihood.num_classes, name)

    def _logits(self, f: Tensor) -> Tensor:
        return softmax_logits(self.likelihood, f)

    def _by_row(self, part: Tensor) -> Tensor:
        """Latent values with the outputs last."""
        return part

    def log_probs_at(self, f: Tensor) -> Tensor:
        return self._logits(self._by_row(f)).log_softmax(-1)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        """By antithetic samples. Correlations between the outputs are left out."""
        mean, variance, _ = self.latent
        noise = normal_like(mean.expand(NUM_TRAINING_SAMPLES // 2, *mean.shape))
        return self.log_likelihood(mean + variance.sqrt() * torch.cat([noise, -noise]), y).mean(0)

    def approximate_log_probs(self) -> Tensor:
        """MacKay's approximation, for each latent value by itself."""
        return self.log_probs_at(self.latent.mean / (1 + torch.pi / 8 * self.latent.variance).sqrt())

    @full_precision()
    def integrate(self) -> Tensor:
        mean, variance, covariance = *map(self._by_row, self.latent[:2]), self.latent.covariance
        if self.is_network or not (is_traced(variance) or variance.any()):  # a plain network
            return self._logits(mean).log_softmax(-1)
        num_sets = len(mean) if getattr(self.likelihood, "shares_samples", False) else 1
        count = math.ceil(NUM_SOFTMAX_SAMPLES / 2 / num_sets)
        engine = torch.quasirandom.SobolEngine(mean.size(-1), scramble=True, seed=0)
        half = torch.special.ndtri(engine.draw(num_sets * count, dtype=torch.float64).clamp(1e-9, 1 - 1e-9))
        sets = [torch.cat([part, -part]).to(mean) for part in half.split(count)]
        roots = variance.sqrt() if covariance is None else psd_safe_cholesky(covariance)

        def average(centre: Tensor, root: Tensor, points: Tensor) -> Tensor:
            f = centre.unsqueeze(-2) + (points * root.unsqueeze(-2) if covariance is None else points @ root.mT)
            return self._logits(f).log_softmax(-1).logsumexp(-2) - math.log(2 * count)

        if is_traced(mean):  # a graph cannot loop over the rows, and is smaller without a loop over the draws
            return average(mean, roots, torch.stack(sets)[(slice(None), *[None] * (mean.dim() - 2))])
        rows = (part.flatten(1, mean.dim() - 2) for part in (mean, roots))
        pieces = [
            average(chunk[0], chunk[1], sets[draw % num_sets])
            for draw, own in enumerate(zip(*rows, strict=True))
            for chunk in zip(*(part.split(256) for part in own), strict=True)
        ]
        return torch.cat(pieces).unflatten(0, mean.shape[:-1])


@register_observation_model(likelihoods.DirichletClassificationLikelihood)
class Dirichlet(Softmax):
    """A batch of GPs, one for each class, whose latent values are the logits (Milios et al., 2018)."""

    @classmethod
    def checked_values(cls, likelihood: Any, y: Tensor, name: str) -> Tensor:
        return y  # in training they are its transformed targets

    def _logits(self, f: Tensor) -> Tensor:
        return f

    def _by_row(self, part: Tensor) -> Tensor:
        num_classes = self.likelihood.num_classes
        if part.dim() < 4 or part.size(-3) != num_classes:
            raise ValueError(f"A Dirichlet likelihood needs a model with batch shape [{num_classes}], a GP per class.")
        return part.squeeze(-1).mT


def label_log_probs(log_probs: Tensor, y: Tensor, name: str) -> Tensor:
    """The entries of ``log_probs`` (``... x n x C``) that the labels ``y`` pick. ``name`` is for the error."""
    labels = check_labels(y, log_probs.size(-1), name).to(log_probs.device, torch.long)
    return log_probs.gather(-1, labels.expand(log_probs.shape[:-1]).unsqueeze(-1)).squeeze(-1)
