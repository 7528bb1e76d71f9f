"""The training loop that all estimators share."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from tqdm.auto import tqdm

from .._utils.checks import warn
from .._utils.host import replicate
from .._utils.seeds import seeded
from ..bridge import bridges
from ..draws import redraw, stored_draws
from ..prediction import predict
from ..training.descent import ADVICE, FAILURES, count_failure, state_of
from .calibration import TOLERANCE, ValidationResult, validate
from .learner import Learner
from .likelihoods import noise_of, outputs_last
from .rows import Rows

FIRST_PERIOD = 8
STEPS_WITHOUT_VALIDATION = 300  # for a network, when there are too few rows to hold any out


class Checkpoint(NamedTuple):
    state: Any
    kl_weight: float
    steps: int = 0
    score: float = math.inf
    validation: ValidationResult | None = None


class Training:
    """Trains a learner in two stages.

    1. For each KL weight in turn, Adam runs at a constant rate until progress stops. If there is a weight to choose, or
       the learner can overfit, some rows are held out, and the next weight must beat the last on them.
    2. From the best state, the rate falls to zero on all rows.

    Progress is read from parameters that are averaged over a period, which removes most of the noise of the steps.

    :param kl_weights: The candidates, the largest first.
    """

    def __init__(self, learner: Learner, rows: Rows, kl_weights: Sequence[float], verbose: bool = False) -> None:
        self.learner, self.rows, self.kl_weights = learner, rows, kl_weights
        self.steps = self.failures = 0
        self.losses: list[float] = []
        self.kl_scores: dict[float, float] = {}
        self.best = Checkpoint(self._state(), kl_weights[0])
        self._good = self.best.state
        self._verbose = verbose
        self._held: Rows | None = None
        self._rest, self._validated = rows, self.best

    def run(self, can_end_early: bool = True) -> None:
        """Train. Ctrl-C ends it early, or else is raised."""
        if self.learner.has_closed_form:
            return
        for bridge in bridges(self.learner) if len(self.kl_weights) > 1 else ():
            bridge.silence("collapse")  # the search deals with a weight that is too high
        with tqdm(unit=" steps", disable=not self._verbose) as self._bar:
            try:
                self._search()
                self._validated = self.best
                self._anneal()
            except FAILURES as error:
                raise RuntimeError(f"The model could not predict its held-out rows ({error}). {ADVICE}") from error
            except KeyboardInterrupt:
                if not can_end_early:
                    raise
                if not self.best.steps:
                    self.best = self.best._replace(state=self._state())
                warn(f"Training was interrupted after {self.steps} steps. The estimator holds the best model so far.")
            self._bar.set_description(f"kl_weight {self.best.kl_weight:.3g}")

    def result(self) -> Learner:
        """A copy of the learner in its best state, ready to predict."""
        return self._ready(self.best, self.rows)

    def split(self) -> tuple[Rows, Rows | None]:
        """The rows of the first stage, and those that it held out."""
        return self._rest, self._held if self._validated.validation is not None else None

    def validated(self) -> Learner:
        """A copy of the learner in the best state of the first stage, which has not seen the held-out rows."""
        return self._ready(self._validated, self._rest)

    @property
    def needs_calibration(self) -> bool:
        """Whether the best state's own uncertainty cannot be trusted."""
        return self._is_not_bayesian(self.best.kl_weight)

    def _is_not_bayesian(self, kl_weight: float) -> bool:
        """Whether the fit stops early, tempers the KL or most rows' likelihood, or sets each class against the rest."""
        if self.rows.likelihood is not None:  # there is no correction for a regression whose noise is not Gaussian
            return False
        if self.learner.has_closed_form:  # it has calibrated itself
            return False
        is_tempered = kl_weight < 1 or bool(self.rows.weight.median() < 0.5)
        return self.learner.overfits or is_tempered or self.learner.is_one_against_rest

    def _search(self) -> None:
        rows, held = self.rows.hold_out() if self._is_not_bayesian(min(self.kl_weights)) else (self.rows, None)
        self._rest, self._held = rows, held
        price = 0.0 if self.learner.overfits else 1.0  # in nats: the AIC's penalty for tuning a GP's KL weight
        for weight in self.kl_weights if held is not None else self.kl_weights[:1]:
            is_first = not self.kl_scores
            self._bar.set_description(f"trying kl_weight {weight:.3g}")
            found = self._converge(rows, held, weight, is_first)
            if held is None:
                return
            validation = found.validation or self._validate(found, rows, held)
            self.kl_scores[weight] = validation.loss
            if not is_first and not validation.beats(self.best.validation, price):  # type: ignore[arg-type]
                return
            self.best = found._replace(validation=validation, steps=found.steps + (0 if is_first else self.best.steps))

    def _converge(self, rows: Rows, held: Rows | None, weight: float, is_first: bool) -> Checkpoint:
        learner = self.learner
        batches = self._begin(rows, weight)
        period = min(max(learner.period, rows.size // learner.batch_size // 2), 4 * learner.period)
        best, steps, last_progress, threshold = Checkpoint(self._good, weight), 0, 0, math.inf
        while steps - last_progress < max(learner.patience * period, 0.5 * last_progress):
            if not is_first and not learner.overfits and steps >= self.best.steps:
                break  # at a low weight a GP's objective goes on rising slowly, by overfitting
            if held is None and learner.overfits and steps >= STEPS_WITHOUT_VALIDATION:
                break
            if steps >= learner.max_steps:
                message = f"Training was still making progress after {steps} steps. Raise max_steps for a better fit."
                warnings.warn(message, ConvergenceWarning, stacklevel=2)
                break
            early = max(steps // 2, FIRST_PERIOD) if learner.overfits else period  # noisy data overfits early
            count = min(period, early, learner.max_steps - steps)
            rates = [learner.warmup_factor(step) if is_first else 1.0 for step in range(steps, steps + count)]
            steps += len(rates)
            state, loss = self._period(rows, batches, rates)
            current = Checkpoint(state, weight, steps, loss)
            if held is not None and learner.overfits:
                validation = self._validate(current, rows, held)
                current = current._replace(score=validation.loss, validation=validation)
            if current.score < threshold:
                last_progress, threshold = steps, current.score - TOLERANCE * rows.num_outputs**0.5
            if current.score < best.score or current.validation is None:
                best = current
                self.best = best if is_first else self.best
        return best

    def _anneal(self) -> None:
        learner = self.learner
        self._bar.set_description("finishing")
        batches = self._begin(self.rows, self.best.kl_weight, is_final=True)
        count = max(
            int(learner.final_share * self.best.steps),
            1 if learner.overfits else 2 * learner.period,
            self.rows.size // learner.batch_size,
        )
        count = min(count, learner.max_steps, learner.max_final_steps)
        rates = torch.linspace(learner.warmup_factor(self.best.steps) * learner.final_rate, 0, count + 1)[:-1]
        for part in rates.split(learner.period):
            self._period(self.rows, batches, part.tolist())
        final = self.best._replace(state=self._state())
        if learner.overfits and self._held is not None and self.best.validation is not None:
            with seeded(0):
                if self.best.validation.beats(self._validate(final, self.rows, self._held)):
                    return  # it has trained on those rows, and yet does worse on them
        self.best = final

    def _begin(self, rows: Rows, weight: float, is_final: bool = False) -> Iterator[Rows]:
        self.learner.set_kl_weight(weight)
        self.learner.begin_stage(rows, is_final)
        self._good = self.best.state
        self._restart(rows)
        return rows.batches(self.learner.batch_size)

    def _restart(self, rows: Rows) -> None:
        self.learner.load_state_dict(self._good)
        self.learner.train()
        redraw(self.learner)
        self._num_data = rows.weight.sum().item()
        self._optimizers = self.learner.optimizers(self._num_data)
        self._groups = [(group, group["lr"]) for each in self._optimizers for group in each.param_groups]

    def _period(self, rows: Rows, batches: Iterator[Rows], rates: list[float]) -> tuple[dict[str, Any], float]:
        """Take a step at each relative rate. After a failure, go back and take them again at half the size."""
        while True:
            try:
                return self._steps(rows, batches, rates)
            except (*FAILURES, ValueError) as error:
                self.failures = count_failure(error, self.failures, self.steps > 0)
                self._restart(rows)

    def _steps(self, rows: Rows, batches: Iterator[Rows], rates: list[float]) -> tuple[dict[str, Any], float]:
        """The state with its parameters averaged over the steps, and the mean loss."""
        start, total = self._state(), 0.0
        named = dict(self.learner.named_parameters(remove_duplicate=False))
        sums = {parameter: torch.zeros_like(parameter) for parameter in named.values()}
        for rate in rates:
            for parameter in sums:
                parameter.grad = None
            objective = self.learner.objective(batch := next(batches).to(self.learner.device), rows.size)
            loss = -objective * rows.size / self._num_data  # per unit of weight
            loss.backward()
            if not torch.stack([loss, *(p.grad.sum() for p in sums if p.grad is not None)]).isfinite().all():
                raise FloatingPointError("the loss or its gradient is not finite")
            self._good = start
            for group, initial in self._groups:
                group["lr"] = initial * rate / 2**self.failures
            for optimizer in self._optimizers:
                optimizer.step()
            for parameter, each in sums.items():
                each += parameter.detach()
            total += loss.item()
            self.steps += 1
            self._bar.update()
        self.learner.check_period(batch)
        self.losses.append(total / len(rates))
        self._bar.set_postfix(loss=self.losses[-1])
        averages = {name: sums[p] / len(rates) for name, p in named.items() if p.requires_grad}
        return self._state(averages), self.losses[-1]

    def _state(self, changes: dict[str, Tensor] | None = None) -> dict[str, Any]:
        state = state_of(self.learner)
        state.update(changes or {})
        return state

    def _ready(self, checkpoint: Checkpoint, rows: Rows) -> Learner:
        learner = replicate(self.learner)
        learner.load_state_dict(checkpoint.state)
        learner.set_kl_weight(checkpoint.kl_weight)
        with torch.no_grad():
            learner.condition(rows)
        return learner.eval()

    def _validate(self, checkpoint: Checkpoint, rows: Rows, held: Rows) -> ValidationResult:
        learner = self._ready(checkpoint, rows)
        count = min(learner.validation_draws, stored_draws(learner) or learner.validation_draws)
        prediction = predict(learner.model, held.inputs(learner.device), learner.noise_model, num_draws=count)
        if learner.noise_model is not None:
            held = held._replace(noise=noise_of(prediction).mean(0))
        return validate(outputs_last(prediction), held, learner.likelihood.cpu())
