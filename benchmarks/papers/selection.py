"""Choose a network's settings and its length of training on held-out training rows."""

import contextlib
from typing import Any

from linear_operator.utils.errors import NanError, NotPSDError

from .. import data
from . import methods, metrics

Candidate = dict[str, Any]  # a learning rate, and options of `methods.build`


def search(
    method: str, split: data.Split, candidates: list[Candidate], checkpoints: list[int], seed: int, **model: Any
) -> tuple[Candidate, int]:
    """The candidate and the checkpoint with the least loss on the split's second part. A run may fail and drop out."""
    x, y, held_x, held_y = split
    steps, best, least = max(checkpoints), None, float("inf")
    for candidate in candidates:
        with contextlib.suppress(NotPSDError, NanError):
            elbo = methods.build(method, x, y, steps=steps, seed=seed, **candidate, **model)
            for step, _ in methods.descend(elbo, x, y, steps, candidate["lr"], seed):
                if step in checkpoints and (loss := metrics.loss(methods.guesses(elbo, x, held_x, 8), held_y)) < least:
                    best, least = (candidate, step), loss
    if best is None:
        raise RuntimeError(f"{method} diverged with each of {candidates}. Give it a lower learning rate.")
    return best
