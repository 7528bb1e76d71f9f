"""What stored batch-norm statistics were made from, so that a change to any of it is seen."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from .._utils.checks import warn
from ..draws import RandomModule

MOMENTUM = 0.1
MIN_BATCHES, MIN_ROWS = 10, 32  # fewer say too little about the inputs
MAX_SPREAD_RATIO = 2.2


def sources(modules: Iterable[nn.Module], drawn_layers: Iterable[nn.Module]) -> Iterator[Tensor]:
    """All parameters and buffers, but for the draws themselves and the running statistics that they replace."""
    replaced = set(drawn_layers)
    for module in modules:
        yield from module.parameters()
        for part in module.modules():
            if not (isinstance(part, RandomModule) or part in replaced):
                yield from part.buffers(recurse=False)


class InputScale(NamedTuple):
    """The mean and the mean absolute deviation of some batches of inputs. A table has a mean for each column."""

    mean: Tensor
    spread: Tensor
    num_batches: int
    num_rows: int

    @classmethod
    def of(cls, rows: Tensor) -> "InputScale":
        values = (rows if rows.dim() == 2 else rows.reshape(-1, 1)).detach().float()
        mean = values.mean(0)
        return cls(mean, (values - mean).abs().mean(), 1, len(rows))

    def after(self, earlier: "InputScale | None", least_weight: float = MOMENTUM) -> "InputScale":
        """The running mean, with this batch as its latest."""
        if earlier is None or earlier.mean.shape != self.mean.shape:
            return self
        weight, pairs = max(least_weight, 1 / (earlier.num_batches + 1)), zip(earlier[:2], self[:2], strict=True)
        mean, spread = (torch.lerp(old.to(new), new, weight) for old, new in pairs)  # type: ignore[attr-defined]
        return InputScale(mean, spread, earlier.num_batches + 1, earlier.num_rows + self.num_rows)


def is_enough(trained: InputScale | None) -> TypeGuard[InputScale]:
    """Whether a network has been trained on enough batches for the warnings that rest on them."""
    return trained is not None and trained.num_batches >= MIN_BATCHES


def warn_of_other_inputs(trained: InputScale | None, given: InputScale | None) -> None:
    if not is_enough(trained) or given is None or given.num_rows < MIN_ROWS:
        return
    shift = (given.mean.cpu() - trained.mean.cpu()).abs().mean().item()
    low, high = sorted([trained.spread.item(), given.spread.item()])
    if high > MAX_SPREAD_RATIO * low or shift > high:
        warn(
            f"These inputs differ from the latest that the network was trained on: their spread is {given.spread:.3g} "
            f"against {trained.spread:.3g}, and their mean is {shift:.3g} away. Preprocess them as in training."
        )


def record_finished(modules: dict[int, nn.Module]) -> list[int]:
    """A list that gains the key of each of these private copies when its ``forward`` returns."""
    finished: list[int] = []
    for index, module in modules.items():

        def forward(*args: Any, index: int = index, own: Any = module.forward, **kwargs: Any) -> Any:
            output = own(*args, **kwargs)
            finished.append(index)
            return output

        vars(module)["forward"] = forward  # GPyTorch's modules skip hooks
    return finished
