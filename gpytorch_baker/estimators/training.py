"""What the training of every estimator shares: the choice of the KL weight, the record of its steps, and Ctrl-C."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from gpytorch.mlls import VariationalELBO
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from tqdm.auto import tqdm

from .._utils.checks import check_kl_weight
from .._utils.host import LAZY_EVALUATION
from ..bridge import bridges
from ..bridge.kl_term import KLMarker
from ..draws import stored_draws
from ..nn.tempering import default_kl_weight
from ..prediction import predict
from ..training.descent import ADVICE, FAILURES, PERIOD
from .calibration import ValidationResult, validate
from .outputs import WeightedLikelihood, outputs_of
from .recipes import Parts
from .rows import Rows


class Options(NamedTuple):
    """The estimator's parameters of training, checked. None leaves one to the model."""

    kl_weight: Any
    learning_rate: float | None
    batch_size: int | None
    max_steps: int | None
    num_draws: int | None
    device: torch.device
    verbose: bool


class Checkpoint(NamedTuple):
    state: Any
    kl_weight: float
    steps: int = 0
    score: float = math.inf
    validation: ValidationResult | None = None


class Training:
    """Trains in two stages.

    1. If there is a KL weight to choose, or the model needs calibration, some rows are held out. Each weight is trained
       on the others, from the largest down, for as long as it beats the last on the held-out rows.
    2. From the best state, training is finished on all rows.

    :cvar price: What a lower weight must gain in all, in nats.
    :cvar validation_draws: How many draws a prediction of the held-out rows averages.
    """

    route = "variational"
    price, validation_draws = 0.0, 6

    def __init__(self, parts: Parts, rows: Rows, options: Options, may_lower_kl: bool = True) -> None:
        if not all(isinstance(term, KLMarker) for term in parts.added_loss_terms()):
            raise ValueError("A kernel that adds a term to the loss is not supported. Pass its base kernel.")
        self.parts, self.rows, self.options = parts.to(options.device), rows, options
        if isinstance(options.kl_weight, str) and options.kl_weight == "auto":
            has_kl = any(bridge.posterior in ("full", "copula") for bridge in bridges(parts))
            factors = (1.0, 0.1, 0.01) if may_lower_kl and has_kl else (1.0,)
            self.kl_weights = [factor * default_kl_weight(parts.model, rows.size) for factor in factors]
        else:
            self.kl_weights = [check_kl_weight(options.kl_weight)]
        self.best = Checkpoint(None, self.kl_weights[0])
        self.kl_scores: dict[float, float] = {}
        self.losses: list[Tensor] = []
        self.rest, self.was_interrupted = rows, False
        self.held: Rows | None = None

    def needs_calibration(self, kl_weight: float) -> bool:
        """Whether the model's own uncertainty cannot be trusted under this weight."""
        raise NotImplementedError

    def attempt(self, kl_weight: float) -> Checkpoint:
        """Train on ``rest``, from the ``best`` state."""
        raise NotImplementedError

    def finish(self) -> None:
        """Train the ``best`` state on all rows."""
        raise NotImplementedError

    def ready(self, checkpoint: Checkpoint, rows: Rows) -> Parts:
        """The model in this state, ready to predict from ``rows``."""
        raise NotImplementedError

    def run(self) -> "Training":
        """After Ctrl-C, ``best`` is the best state so far."""
        for bridge in bridges(self.parts) if len(self.kl_weights) > 1 else ():
            bridge.silence("collapse")  # the search deals with a weight that is too high
        if self.needs_calibration(min(self.kl_weights)):
            self.rest, self.held = self.rows.hold_out()
        with tqdm(unit=" steps", disable=not self.options.verbose) as self.bar:
            try:
                self._choose_kl_weight(self.kl_weights if self.held is not None else ())
                self.bar.set_description(f"kl_weight {self.best.kl_weight:.3g}", refresh=False)
                self.finish()
            except FAILURES as error:
                raise RuntimeError(f"The model could not predict its held-out rows ({error}). {ADVICE}") from error
            except KeyboardInterrupt:
                self.was_interrupted = True
        return self

    def _choose_kl_weight(self, weights: Sequence[float]) -> None:
        last = None
        for weight in weights:
            self.bar.set_description(f"trying kl_weight {weight:.3g}")
            found = self.attempt(weight)
            validation = found.validation or self.validate(found, self.rest)
            self.kl_scores[weight] = validation.loss
            if last is not None and not validation.beats(last, self.price):
                return
            steps = found.steps + (0 if last is None else self.best.steps)
            self.best, last = found._replace(validation=validation, steps=steps), validation

    def validate(self, checkpoint: Checkpoint, rows: Rows) -> ValidationResult:
        """On the held-out rows, given ``rows``."""
        assert self.held is not None
        parts = self.ready(checkpoint, rows)
        count = min(self.validation_draws, stored_draws(parts) or self.validation_draws)
        prediction = predict(parts.model, self.held.inputs(parts.like.device), parts.noise_field, num_draws=count)
        return validate(outputs_of(prediction, parts), self.held, parts.likelihood.cpu())

    def result(self) -> Parts:
        return self.ready(self.best, self.rows)

    def note(self, _: int, loss: Tensor) -> None:
        """Called after each step."""
        self.losses.append(loss)
        self.bar.update()

    @property
    def loss_curve(self) -> list[float]:
        return [torch.stack(self.losses[i : i + PERIOD]).mean().item() for i in range(0, len(self.losses), PERIOD)]


def negative_elbo(parts: Parts, batch: Rows, rows: Rows, beta: float = 1.0) -> Tensor:
    """That of a variational GP for each unit of weight, estimated from a batch of the ``rows``.

    :param beta: The factor on the KL of q(u). That of the frequencies has ``kl_weight`` alone.
    """
    model, batch = parts.model, batch.to(parts.like.device)
    with LAZY_EVALUATION:
        elbo = VariationalELBO(WeightedLikelihood(parts.likelihood), model, rows.size)(model(batch.x), batch)
        if beta != 1:
            elbo = elbo + (1 - beta) * model.variational_strategy.kl_terms().inducing / rows.size
    return -elbo / rows.weight.mean().item()


def warn_of_max_steps(steps: int) -> None:
    message = f"Training was cut short after {steps} steps. Raise max_steps for a better fit."
    warnings.warn(message, ConvergenceWarning, stacklevel=2)
