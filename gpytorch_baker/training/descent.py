"""The steps that every model here is trained by, with a way back from one that fails."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm.auto import tqdm

from ..draws import redraw

FAILURES = (NotPSDError, NanError, FloatingPointError, torch.linalg.LinAlgError)  # type: ignore[attr-defined]
MAX_FAILURES = 8
PERIOD = 20  # steps between two checks. Only a check makes the host wait for the device
ADVICE = (
    "Lower learning_rate; check that your kernel, mean and extractor give finite values and that the kernel is "
    "positive definite; if you gave noise=, raise it."
)

Callback = Callable[[int, Tensor], None]


class Schedule(NamedTuple):
    """The rate rises for ``warmup`` steps, and falls to zero over the second half."""

    num_steps: int
    learning_rate: float
    warmup: int = 1

    def factor(self, step: int) -> float:
        return min(1, (step + 1) / self.warmup, 2 * (1 - step / self.num_steps))


def state_of(module: nn.Module) -> dict[str, Any]:
    """A ``state_dict`` that training does not change."""
    state = module.state_dict()
    state.update({name: v.clone() if isinstance(v, Tensor) else copy.deepcopy(v) for name, v in state.items()})
    return state


class Descent:
    """Minimizes a loss, a period of steps at a time. One that fails is taken again, with steps of half the size.

    :param optimizers: Makes new ones, at their full learning rates.
    :param check: Is called after each period, and may raise one of the ``FAILURES``.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_of: Callable[[], Tensor],
        optimizers: Callable[[], list[Optimizer]],
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.model, self.loss_of, self.new_optimizers, self.check = model, loss_of, optimizers, check
        self.failures, self.has_stepped = 0, False
        self._begin(state_of(model))

    def _begin(self, state: dict[str, Any]) -> None:
        self.good, self.optimizers = state, self.new_optimizers()
        self.groups = [(group, group["lr"]) for each in self.optimizers for group in each.param_groups]

    def restart(self, state: dict[str, Any]) -> None:
        """Go on from this state of the model, with new optimizers."""
        self.model.load_state_dict(state)
        redraw(self.model)
        self._begin(state)

    def take(self, factors: Sequence[float], callback: Callback) -> float:
        """Take a step at each factor on the learning rates, and return the mean loss.

        :param callback: Gets the place of each step in this period, and its loss.
        """
        while True:
            start, losses = state_of(self.model), []
            try:
                for place, factor in enumerate(factors):
                    losses.append(self._step(factor / 2**self.failures))
                    callback(place, losses[-1])
                mean = torch.stack(losses).mean()
                sums = (parameter.detach().sum().to(mean) for parameter in self.model.parameters())
                if not torch.stack([mean, *sums]).isfinite().all():
                    raise FloatingPointError("the loss or its gradient is not finite")
                self.check()
            except (*FAILURES, ValueError) as error:
                self._count(error)
                self.restart(start if losses and losses[0].isfinite() else self.good)  # or `start` is the bad state
            else:
                self.good = start
                return mean.item()

    def _step(self, factor: float) -> Tensor:
        for group, rate in self.groups:
            group["lr"] = rate * factor
            for parameter in group["params"]:
                parameter.grad = None
        (loss := self.loss_of()).backward()
        for optimizer in self.optimizers:
            optimizer.step()
        self.has_stepped = True
        return loss.detach()

    def _count(self, error: Exception) -> None:
        """Raise, unless smaller steps may mend the ``error``."""
        if not isinstance(error, FAILURES) and not self.has_stepped:
            raise error  # it is about the model, and not about a NaN in it
        self.failures += 1
        if self.failures > MAX_FAILURES:
            message = f"Training failed {self.failures} times, though the step was halved each time ({error}). {ADVICE}"
            raise RuntimeError(message) from error

    def follow(self, schedule: Schedule, verbose: bool = False, callback: Callback | None = None) -> None:
        """Take all steps of a schedule. ``callback`` gets the number and the loss of each."""
        with tqdm(total=schedule.num_steps, unit=" steps", disable=not verbose) as bar:
            for first in range(0, schedule.num_steps, PERIOD):
                steps = range(first, min(first + PERIOD, schedule.num_steps))

                def note(place: int, loss: Tensor, first: int = first) -> None:
                    if callback is not None:
                        callback(first + place, loss)

                bar.set_postfix(loss=self.take(list(map(schedule.factor, steps)), note), refresh=False)
                bar.update(len(steps))
