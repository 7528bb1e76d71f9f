"""What the training loop needs to know of a model."""

from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from gpytorch.likelihoods import Likelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import VariationalELBO
from torch import Tensor, nn
from torch.optim import Optimizer

from ..bridge import bridges, kl_divergence
from ..bridge.kl_term import log_prior
from ..likelihoods import HeteroskedasticLikelihood
from ..nn.tempering import default_kl_weight
from .likelihoods import WeightedLikelihood
from .rows import Rows


class Learner(gpytorch.Module):
    """A model and its likelihood, with their objective and their training schedule.

    :cvar learning_rate: Adam's, before annealing.
    :cvar period: The least number of steps between two checks of the progress.
    :cvar patience: How many such checks without progress mean convergence.
    :cvar max_steps: The most steps for one KL weight.
    :cvar max_final_steps: The most steps for the annealing.
    :cvar final_share: Its length, as a share of the steps so far.
    :cvar final_rate: The share of the learning rate from which it falls.
    :cvar num_draws: How many draws a prediction averages. None leaves it to :func:`~gpytorch_baker.freeze`.
    :cvar validation_draws: How many it averages to check the progress on validation rows.
    :cvar uses_medians: Whether to predict with the medians of the random weights, in one pass.
    :cvar overfits: Whether the objective can go on rising while predictions get worse, so that validation must stop it.
    :cvar needs_support: Whether the model's variance stays small far from the training rows.
    :cvar has_closed_form: Whether it is fitted already, and takes no steps.
    :cvar is_one_against_rest: Whether several classes are trained apart, so that their probabilities need calibration.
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
    validation_draws = 6
    uses_medians = overfits = needs_support = is_one_against_rest = has_closed_form = False

    def __init__(self, model: nn.Module, likelihood: Likelihood) -> None:
        super().__init__()
        self.model, self.likelihood = model, likelihood

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def kl_weights(self, num_rows: int) -> Sequence[float]:
        """The candidates for ``kl_weight="auto"``, the largest first. Only BaKer layers make that less than 1."""
        largest = default_kl_weight(self.model, num_rows)
        return [largest * factor for factor in (1.0, 0.1, 0.01)] if self.has_frequency_kl else [largest]

    @property
    def has_frequency_kl(self) -> bool:
        """Whether the objective has the term that ``kl_weight`` multiplies."""
        return any(bridge.posterior in ("full", "copula") for bridge in bridges(self))

    def warmup_factor(self, step: int) -> float:
        """The share of the learning rate that this step takes."""
        return 1.0

    def set_kl_weight(self, weight: float) -> None:
        for bridge in bridges(self):
            bridge.kl_weight = weight

    def optimizers(self, num_data: float) -> list[Optimizer]:
        return [torch.optim.Adam(self.parameters(), self.learning_rate, betas=(0.8, 0.95), fused=True)]

    def begin_stage(self, rows: Rows, is_final: bool = False) -> None:
        """Called with the rows that the next steps will be drawn from."""

    def check_period(self, batch: Rows) -> None:
        """Raise ``FloatingPointError`` if the last steps must be taken again at a lower rate."""

    def condition(self, rows: Rows) -> None:
        """Make a private copy ready to predict from ``rows``."""

    def log_likelihood(self, batch: Rows) -> Tensor:
        """Of the batch, with its weights."""
        raise NotImplementedError

    def objective(self, batch: Rows, num_rows: int) -> Tensor:
        """The lower bound for each of ``num_rows`` rows, estimated from a batch of them."""
        return self.log_likelihood(batch) / batch.size + (log_prior(self) - kl_divergence(self.model)) / num_rows

    @property
    def noise_model(self) -> Likelihood | None:
        """The likelihood, if its noise differs from place to place."""
        return self.likelihood if isinstance(self.likelihood, HeteroskedasticLikelihood) else None

    @property
    def noise(self) -> Tensor:
        """The learned noise variance of each target."""
        is_multitask = isinstance(self.likelihood, MultitaskGaussianLikelihood)
        return self.likelihood.task_noises if is_multitask else self.likelihood.noise.flatten()


class VariationalLearner(Learner):
    """A variational GP under GPyTorch's ELBO.

    :cvar beta: The factor on the KL of q(u). That of the frequencies has ``kl_weight`` alone.
    """

    beta = 1.0

    def objective(self, batch: Rows, num_rows: int) -> Tensor:
        elbo = VariationalELBO(WeightedLikelihood(self.likelihood), self.model, num_rows)(self.model(batch.x), batch)
        if self.beta == 1:
            return elbo
        return elbo + (1 - self.beta) * self.model.variational_strategy.kl_terms().inducing / num_rows
