"""The training of models with a network in them. They can overfit, so they stop early on held-out rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._utils.host import LAZY_EVALUATION, replicate
from .._utils.rows import embedder_of
from .._utils.seeds import private_generator
from ..bridge import kl_divergence
from ..bridge.kl_term import log_prior
from ..nn import collect_statistics, parameter_groups
from ..nn.backbone import BACKBONE_FACTOR, is_untrained
from ..training.descent import Descent, state_of
from .calibration import TOLERANCE
from .outputs import WeightedLikelihood
from .recipes import Parts
from .rows import Rows
from .training import Checkpoint, Options, Training, negative_elbo, warn_of_max_steps

FIRST_PERIOD, PERIOD = 8, 50  # steps between two checks of the progress. Noisy data overfits early
PATIENCE = 4  # so many checks without progress mean convergence
MAX_STEPS, STEPS_WITHOUT_VALIDATION = 4000, 300  # the second is for rows that are too few to hold any out
SEQUENCE_BURN_IN = 200
HEAD_RATE = 0.02  # for the parameters of a likelihood and of a GP, which start far from their optimum
WEIGHT_DECAY = 0.01


class NetworkTraining(Training):
    """For each KL weight, Adam runs at a constant rate until the held-out loss stalls. Then the rate falls to zero.

    Progress is read from parameters that are averaged over a period, which removes most of the noise of the steps.

    :cvar final_share: The length of the last stage, as a share of the steps so far.
    :cvar final_rate: The share of the learning rate from which it falls.
    :cvar burn_in: The steps before the progress is first checked.
    """

    final_share = final_rate = 1.0
    burn_in, patience = 0, PATIENCE

    def __init__(self, parts: Parts, rows: Rows, options: Options, learning_rate: float, batch_size: int) -> None:
        super().__init__(parts, rows, options)
        self.learning_rate, self.batch_size = options.learning_rate or learning_rate, options.batch_size or batch_size
        self.max_steps = options.max_steps or MAX_STEPS
        self.best = self.validated = self.best._replace(state=state_of(parts))
        self.descent = Descent(parts, self._next_loss, self.optimizers, self.check)

    def loss(self, batch: Rows, rows: Rows) -> Tensor:
        """For each unit of weight, estimated from a batch of the ``rows``."""
        raise NotImplementedError

    def optimizers(self) -> list[Optimizer]:
        raise NotImplementedError

    def check(self) -> None:
        """Raise ``FloatingPointError`` if the last steps must be taken again at a lower rate."""

    def warmup_factor(self, step: int) -> float:
        return 1.0

    def needs_calibration(self, kl_weight: float) -> bool:
        return True

    def _begin(self, rows: Rows, kl_weight: float) -> None:
        self.parts.train().set_kl_weight(kl_weight)
        self.descent.restart(self.best.state)
        self._stage, self._batches = rows, rows.batches(self.batch_size)

    def _next_loss(self) -> Tensor:
        self.batch = next(self._batches).to(self.options.device)
        return self.loss(self.batch, self._stage)

    def _averaged(self, factors: Sequence[float]) -> dict[str, Any]:
        """Take steps, and return the state with its parameters averaged over them."""
        named = {name: p for name, p in self.parts.named_parameters(remove_duplicate=False) if p.requires_grad}
        sums: dict[Tensor, Tensor] = {}

        def add(place: int, loss: Tensor) -> None:
            self.note(place, loss)
            for parameter in set(named.values()):
                sums[parameter] = sums[parameter].add_(parameter.detach()) if place else parameter.detach().clone()

        self.bar.set_postfix(loss=self.descent.take(factors, add))
        state = state_of(self.parts)
        state.update({name: sums[parameter] / len(factors) for name, parameter in named.items()})
        return state

    def attempt(self, kl_weight: float) -> Checkpoint:
        is_first, rows = not self.kl_scores, self.rest
        self._begin(rows, kl_weight)
        period = min(max(PERIOD, rows.size // self.batch_size // 2), 4 * PERIOD)
        best, steps, last_progress, threshold = Checkpoint(self.best.state, kl_weight), 0, 0, math.inf
        if is_first and (steps := min(self.burn_in, self.max_steps // 2)):
            self.descent.take([self.warmup_factor(step) for step in range(steps)], self.note)
            last_progress = steps
        while steps - last_progress < max(self.patience * period, 0.5 * (last_progress - self.burn_in)):
            if self.held is None and steps >= STEPS_WITHOUT_VALIDATION:
                break
            if steps >= self.max_steps:
                warn_of_max_steps(steps)
                break
            count = min(period, max(steps // 2, FIRST_PERIOD), self.max_steps - steps)
            factors = [self.warmup_factor(steps + step) if is_first else 1.0 for step in range(count)]
            current = Checkpoint(self._averaged(factors), kl_weight, steps := steps + count)
            if self.held is None:
                current = current._replace(score=torch.stack(self.losses[-count:]).mean().item())
            else:
                current = current._replace(score=(found := self.validate(current, rows)).loss, validation=found)
            if current.score < threshold:
                last_progress, threshold = steps, current.score - TOLERANCE * rows.num_outputs**0.5
            if current.score < best.score or self.held is None:
                best = current
                self.best = best if is_first else self.best
        return best

    def finish(self) -> None:
        if self.held is None:
            self.attempt(self.best.kl_weight)
        best = self.validated = self.best
        self._begin(self.rows, best.kl_weight)
        count = min(max(int(self.final_share * best.steps), self.rows.size // self.batch_size, 1), self.max_steps)
        falling = torch.linspace(self.warmup_factor(best.steps) * self.final_rate, 0, count + 1)[:-1]
        for factors in falling.split(PERIOD):
            self.descent.take(factors.tolist(), self.note)
        final = best._replace(state=state_of(self.parts))
        with private_generator(0):  # it has trained on the held-out rows, and may yet do worse on them
            if best.validation is None or not best.validation.beats(self.validate(final, self.rows)):
                self.best = final

    def ready(self, checkpoint: Checkpoint, rows: Rows) -> Parts:
        parts = replicate(self.parts)
        parts.load_state_dict(checkpoint.state)
        parts.set_kl_weight(checkpoint.kl_weight)
        return parts.eval()


class BaKerNetTraining(NetworkTraining):
    """A BaKer-Net's ELBO, under one draw for each step."""

    def loss(self, batch: Rows, rows: Rows) -> Tensor:
        parts = self.parts
        fit = WeightedLikelihood(parts.likelihood).expected_log_prob(batch, parts.model(batch.x)).mean()
        return -(fit + (log_prior(parts) - kl_divergence(parts.model)) / rows.size) / rows.weight.mean().item()

    def optimizers(self) -> list[Optimizer]:
        model, likelihood = self.parts.model, self.parts.likelihood
        groups = [{"params": model.parameters()}, {"params": likelihood.parameters(), "lr": HEAD_RATE}]
        return [torch.optim.Adam(groups, self.learning_rate, betas=(0.9, 0.99), fused=True)]


class DeepKernelTraining(NetworkTraining):
    """DKL-BN's ELBO, with the factor ``beta`` on the KL of q(u)."""

    final_share = final_rate = 0.5  # low, since only early stopping keeps it from overfitting

    def __init__(
        self, parts: Parts, rows: Rows, options: Options, learning_rate: float, beta: float, has_sequences: bool
    ) -> None:
        is_table = rows.x.dim() == 2
        backbone = getattr(parts.model.extractor, "backbone", None)
        self.factor = 1.0 if backbone is not None and is_untrained(backbone) else BACKBONE_FACTOR
        super().__init__(parts, rows, options, learning_rate, min(256 if is_table else 64, max(rows.size // 4, 32)))
        self.beta, self.validation_draws = beta, 24 if is_table else 8
        if has_sequences:  # their sets are small, and a few held-out rows would stop it long before it has learned
            self.burn_in, self.patience = SEQUENCE_BURN_IN, PATIENCE // 2

    def loss(self, batch: Rows, rows: Rows) -> Tensor:
        return negative_elbo(self.parts, batch, rows, self.beta)

    def warmup_factor(self, step: int) -> float:
        """Small steps at first: on noisy targets the best state comes early, and large steps would pass it."""
        return min(1.0, 0.2 + step / 300)

    def optimizers(self) -> list[Optimizer]:
        extractor = self.parts.model.extractor
        head, backbone = parameter_groups(extractor, self.learning_rate, self.factor)
        known = set(extractor.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [p for p in head["params"] if p.dim() > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in head["params"] if p.dim() <= 1]},
            {"params": [p for p in self.parts.parameters() if p not in known], "lr": 2 * HEAD_RATE},
            backbone,
        ]
        return [torch.optim.AdamW(groups, self.learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True)]

    @torch.no_grad()
    def check(self) -> None:
        features = replicate(self.parts.model.extractor)(self.batch.x)
        with LAZY_EVALUATION:
            if self.parts.model.has_collapsed(features):
                raise FloatingPointError("the features have moved far from all inducing points")

    @torch.no_grad()
    def ready(self, checkpoint: Checkpoint, rows: Rows) -> Parts:
        """The draws' batches are of equal size, and at least two."""
        parts = super().ready(checkpoint, rows)
        extractor = parts.model.extractor
        if (embed := embedder_of(extractor)) is not None:  # so that it runs once on a row
            rows = rows.subset(extractor.num_draws * self.batch_size).embedded(embed)
        size = max(rows.size // max(math.ceil(rows.size / self.batch_size), 2), 2)
        x = rows.x if rows.size > 2 else rows.x.repeat_interleave(3, 0)
        inputs = x.to(parts.like.device) if rows.source is None else rows.source.take(x).loader(size, shuffle=True)
        collect_statistics(extractor, inputs, batch_size=size)
        return parts
