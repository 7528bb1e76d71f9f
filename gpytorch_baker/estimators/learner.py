"""What the training loop needs to know of a model."""

import math
from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood, Likelihood, MultitaskGaussianLikelihood
from torch import Tensor, nn
from torch.optim import Optimizer

from .._ledger import log_prior
from ..bridge import bridges, kl_divergence
from ..likelihoods import SoftmaxLikelihood
from .rows import Rows

MIN_NOISE = 1e-6  # as a share of the targets' variance


class Learner(gpytorch.Module):
    """A model and its likelihood, with their objective and the pace at which they train.

    :cvar learning_rate: Adam's, before annealing.
    :cvar period: The least number of steps between two looks at the progress.
    :cvar patience: How many such looks without progress mean convergence.
    :cvar max_steps: The most steps for one KL weight.
    :cvar max_final_steps: The most steps for the annealing.
    :cvar final_share: Its length, as a share of the steps so far.
    :cvar final_rate: The share of the learning rate from which it falls.
    :cvar num_draws: How many draws a prediction averages. None leaves it to :func:`~gpytorch_baker.freeze`.
    :cvar judging_draws: How many it averages on held-out rows.
    :cvar overfits: Whether held-out rows must say when to stop and how sure to be, because the objective does not.
    """

    model: Any
    route = "variational"
    learning_rate = 0.1
    batch_size = 512
    period = 15
    patience = 2
    max_steps = max_final_steps = 2000
    final_share, final_rate = 0.5, 1.0
    num_draws: int | None = None
    judging_draws = 6
    overfits = False

    def __init__(self, model: nn.Module, likelihood: Likelihood) -> None:
        super().__init__()
        self.model, self.likelihood = model, likelihood

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def kl_weights(self) -> Sequence[float]:
        """The candidates for ``kl_weight="auto"``, the most cautious first."""
        return (1.0, 0.1, 0.01) if any(bridge.posterior in ("full", "copula") for bridge in bridges(self)) else (1.0,)

    def warmed(self, step: int) -> float:
        """The share of the learning rate that this step takes."""
        return 1.0

    def set_kl_weight(self, weight: float) -> None:
        for bridge in bridges(self):
            bridge.kl_weight = weight

    def optimizers(self, num_data: float) -> list[Optimizer]:
        return [torch.optim.Adam(self.parameters(), self.learning_rate, betas=(0.8, 0.95))]

    def use(self, rows: Rows, is_final: bool = False) -> None:
        """Learn which rows the next steps will be drawn from."""

    def condition(self, rows: Rows) -> None:
        """Make a private copy ready to predict from ``rows``."""

    def fit_term(self, batch: Rows) -> Tensor:
        """The batch's weighted log likelihood, or its expectation."""
        output = self.model(batch.x)
        return batch.weight @ self._log_probs(output, batch)

    def penalty(self) -> Tensor:
        return kl_divergence(self.model) - log_prior(self)

    def loss(self, batch: Rows, num_rows: int, num_data: float) -> Tensor:
        """Minus the objective per observation, for a batch out of ``num_rows`` rows of total weight ``num_data``."""
        fit = self.fit_term(batch)  # first: it clears the cached q(u) that the penalty reads
        return (self.penalty() - fit * num_rows / batch.size) / num_data

    @property
    def noise(self) -> Tensor:
        """The learned noise variance of each target."""
        is_multitask = isinstance(self.likelihood, MultitaskGaussianLikelihood)
        return self.likelihood.task_noises if is_multitask else self.likelihood.noise.flatten()

    def _log_probs(self, output: Tensor | MultivariateNormal, batch: Rows) -> Tensor:
        mean, variance = (output, 0 * output) if isinstance(output, Tensor) else (output.mean, output.variance)
        mean, variance = mean.reshape(batch.size, -1), variance.reshape(batch.size, -1)
        if batch.y.is_floating_point():
            noise = self.noise if batch.noise is None else batch.noise
            return -0.5 * (((batch.y - mean).square() + variance) / noise + (2 * math.pi * noise).log()).sum(-1)
        if not isinstance(output, Tensor):
            getattr(output, "safe_readers", []).append(self)  # tells DKLBN that it need not warn of a square batch
            noise = torch.randn_like(mean.expand(8, -1, -1))
            mean = mean + variance.sqrt() * torch.cat([noise, -noise])
        return mean.log_softmax(-1)[..., torch.arange(batch.size), batch.y].reshape(-1, batch.size).mean(0)


def likelihood_for(rows: Rows, noise: float, is_batched: bool = False) -> tuple[Likelihood, int]:
    """The likelihood for these targets, and the number of latent functions that it takes.

    :param noise: Where a regression's noise variance starts. It is learned as a logarithm.
    :param is_batched: Treat several targets as a batch, rather than as tasks.
    """
    if rows.num_classes:
        return SoftmaxLikelihood(num_classes=rows.num_classes, mixing_weights=False), rows.num_classes
    count, constraint = rows.y.size(-1), GreaterThan(MIN_NOISE, torch.exp, torch.log, initial_value=noise)
    if count == 1 or is_batched:
        return GaussianLikelihood(noise_constraint=constraint, batch_shape=batch_of(count)), count
    return MultitaskGaussianLikelihood(count, noise_constraint=constraint, has_global_noise=False), count


def batch_of(count: int) -> torch.Size:
    return torch.Size([count] if count > 1 else [])
