"""Adam along a schedule, with a way back from a step that fails."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..draws import redraw

FAILURES = (NotPSDError, NanError, FloatingPointError, torch.linalg.LinAlgError)  # type: ignore[attr-defined]
MAX_FAILURES = 8
PERIOD = 20  # steps between two checks. Only a check makes the host wait for the device
ADVICE = (
    "Lower learning_rate; check that your kernel, mean and extractor give finite values and that the kernel is "
    "positive definite; if you gave noise=, raise it."
)


class Schedule(NamedTuple):
    """The rate rises for ``warmup`` steps, and falls to zero over the second half."""

    num_steps: int
    learning_rate: float
    warmup: int = 1

    def factor(self, step: int) -> float:
        return min(1, (step + 1) / self.warmup, 2 * (1 - step / self.num_steps))


def count_failure(error: Exception, failures: int, has_stepped: bool) -> int:
    """One more than ``failures``, if smaller steps may mend the ``error``. Otherwise raise."""
    if not isinstance(error, FAILURES) and not has_stepped:
        raise error  # it is about the model, and not about a NaN in it
    if failures >= MAX_FAILURES:
        message = f"Training failed {failures + 1} times, though the step was halved each time ({error}). {ADVICE}"
        raise RuntimeError(message) from error
    return failures + 1


def state_of(module: nn.Module) -> dict[str, Any]:
    """A ``state_dict`` that training does not change."""
    state = module.state_dict()
    state.update({name: v.clone() if isinstance(v, Tensor) else copy.deepcopy(v) for name, v in state.items()})
    return state


def descend(
    model: nn.Module,
    loss_of: Callable[[], Tensor],
    groups: list[dict[str, Any]],
    schedule: Schedule,
    verbose: bool,
    callback: Callable[[int, Tensor], None] | None,
) -> None:
    """Minimize the loss. After a failure, go back to the last good state, and on with half the step.

    :param groups: The parameters, each group with its ``share`` of the learning rate.
    """
    good, step, failures, has_stepped = (state_of(model), 0), 0, 0, False
    optimizer = None
    with tqdm(total=schedule.num_steps, unit=" steps", disable=not verbose) as bar:
        while step < schedule.num_steps:
            optimizer = optimizer or torch.optim.Adam([dict(group) for group in groups], betas=(0.8, 0.95), fused=True)
            first, losses = (state_of(model), step) if step else good, []
            try:
                for step in range(first[1], min(first[1] + PERIOD, schedule.num_steps)):
                    for group in optimizer.param_groups:
                        group["lr"] = schedule.learning_rate * group["share"] * schedule.factor(step) / 2**failures
                        for parameter in group["params"]:
                            parameter.grad = None
                    (loss := loss_of()).backward()
                    optimizer.step()
                    losses.append(loss.detach())
                    has_stepped = True
                    if callback is not None:
                        callback(step, losses[-1])
                mean = torch.stack(losses).mean()
                if not torch.stack([mean, *(p.detach().sum().to(mean) for p in model.parameters())]).isfinite().all():
                    raise FloatingPointError("the loss or its gradient is not finite")
            except (*FAILURES, ValueError) as error:
                failures = count_failure(error, failures, has_stepped)
                state, step = first if losses else good  # or the state at the start of this period may be the bad one
                model.load_state_dict(state)
                redraw(model)
                optimizer = None
                continue
            good, step = first, step + 1
            bar.set_postfix(loss=mean.item(), refresh=False)
            bar.update(step - bar.n if verbose else 0)
