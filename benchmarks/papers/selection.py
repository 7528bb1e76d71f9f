"""Judge a network's settings and its length of training on held-out training rows."""

from typing import Any

from .. import data
from . import methods, metrics

Candidate = dict[str, Any]  # a learning rate, and options of `methods.build`


def describe(candidate: Candidate) -> str:
    return ", ".join(f"{key}={value}" for key, value in candidate.items()) or "start"


def losses(method: str, split: data.Split, checkpoints: list[int], seed: int, lr: float, **model: Any) -> list[float]:
    """The loss on the split's second part at each checkpoint of one run on its first."""
    x, y, held_x, held_y = split
    elbo, found = methods.build(method, x, y, seed=seed, **model), {}
    for step, _ in methods.descend(elbo, x, y, max(checkpoints), lr, seed):
        if step in checkpoints:
            found[step] = metrics.loss(methods.guesses(elbo, x, held_x, 8), held_y)
    return [found[step] for step in checkpoints]
