"""Function samples of a frozen model."""

from typing import Any

import torch
from torch import Tensor

from .._utils.checks import check_count
from .._utils.precision import full_precision
from .._utils.rows import as_inputs, row_dim
from .._utils.seeds import generator_for

BATCH_SIZE = 1024


class SamplePaths:
    """Maps inputs to the values of ``S`` fixed functions: ``S x n``, or ``S x n x T`` for several outputs.

    :meth:`Frozen.sample_paths` makes these. A later update of the frozen model does not reach them.

    :ivar draws: The draw of each path.
    """

    @torch.no_grad()
    @full_precision()
    def __init__(self, frozen: Any, num_paths: int, seed: int) -> None:
        generator, count = generator_for(seed), check_count("num_paths", num_paths)
        self.frozen = frozen.snapshot()
        order = torch.randperm(frozen.num_draws, generator=generator, device="cpu")
        self.draws = order[torch.randperm(count, generator=generator, device="cpu") % len(order)]  # in equal shares
        draws, counts = (part.tolist() for part in self.draws.unique(return_counts=True))
        with torch.inference_mode(False), torch.no_grad():
            self.parts = {
                k: frozen.posteriors[k].sample_paths(n, generator) for k, n in zip(draws, counts, strict=True)
            }

    @full_precision()
    def __call__(self, *x: Tensor) -> Tensor:
        frozen, pieces = self.frozen, []
        for chunk in frozen._chunks(as_inputs(frozen._model, x[0] if len(x) == 1 else x, "x"), BATCH_SIZE):
            inputs, count = frozen._posterior_inputs(chunk), chunk[0].size(row_dim(frozen._model, chunk[0]))
            pieces.append(
                torch.cat([paths(*inputs[k]) for k, paths in self.parts.items()], -1).unflatten(-2, (count, -1))
            )
        return torch.cat(pieces, -3).movedim(-1, 0)[self.draws.argsort(stable=True).argsort()].squeeze(-1)
