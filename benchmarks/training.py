"""The training loop of every benchmark."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def ascend(
    objective: Callable[[], Tensor], parameters: Iterable[Any], lr: float, steps: int | None = None, warmup: float = 0.0
) -> Iterator[Tensor]:
    """Maximize by Adam, one step for each value that is asked for.

    :param steps: The rate falls to 0 on a cosine over this many steps. None keeps it constant, without an end.
    :param warmup: The share of those steps over which it first rises from 0.
    """
    optimizer = torch.optim.Adam(parameters, lr=lr, fused=True)
    rates = [group["lr"] for group in optimizer.param_groups]
    for step in itertools.count() if steps is None else range(steps):
        if steps is not None:
            factor = min(1, (step + 1) / max(warmup * steps, 1)) * (1 + math.cos(math.pi * step / steps)) / 2
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * factor
        optimizer.zero_grad()
        value = objective()
        (-value).backward()
        optimizer.step()
        yield value.detach()


def maximize(
    objective: Callable[[], Tensor], module: torch.nn.Module, steps: int, lr: float, cosine: bool = False
) -> None:
    """Take all the steps, at a constant rate or down a cosine."""
    list(itertools.islice(ascend(objective, module.parameters(), lr, steps if cosine else None), steps))


def batches(num_rows: int, batch_size: int, seed: int) -> Iterator[Tensor]:
    """The rows of full batches, epoch after epoch, in an order that only the seed decides."""
    generator, size = torch.Generator().manual_seed(seed), min(batch_size, num_rows)
    while True:
        yield from torch.randperm(num_rows, generator=generator)[: num_rows // size * size].view(-1, size)


def on_batches(objective: Callable[..., Tensor], x: Tensor, y: Tensor, rows: Iterable[Tensor]) -> Callable[[], Tensor]:
    """An objective without arguments, which takes the next batch of rows at each call."""
    values = (objective(x[each], y[each]) for each in rows)
    return lambda: next(values)
