"""The posterior of a list of independent models."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import BlockInterleavedLinearOperator, DenseLinearOperator
from torch import Tensor, nn

from .._utils.rows import as_inputs
from ..linalg.moments import Moments
from .paths import Paths
from .posterior import Posterior


class ListPosterior(Posterior):
    """Each member of an ``IndependentModelList`` gives one output. They share the inputs, or each has its own."""

    def __init__(self, model: nn.Module, members: Sequence[Posterior]) -> None:
        super().__init__(model)
        self.members: Any = nn.ModuleList(members)
        self.num_bytes = sum(member.num_bytes for member in members)

    def _with_inputs(self, inputs: tuple[Tensor, ...]) -> list[tuple[Any, tuple[Tensor, ...]]]:
        parts: Any = inputs if len(inputs) == len(self.members) else [inputs] * len(self.members)
        return [(each, as_inputs(each.model, x, "x")) for each, x in zip(self.members, parts, strict=True)]

    def forward(self, *inputs: Tensor) -> Moments:
        means, variances, _ = zip(*(each(*x) for each, x in self._with_inputs(inputs)), strict=True)
        if any(mean.shape[-2:] != (means[0].size(-2), 1) for mean in means):
            raise ValueError(
                "The members of a model list must have one output, at as many rows. Pass these one at a time."
            )
        return Moments(*(torch.cat(torch.broadcast_tensors(*parts), -1) for parts in (means, variances)))

    def covariance(self, *inputs: Tensor) -> LinearOperator:
        matrices = [each.covariance(*x).to_dense() for each, x in self._with_inputs(inputs)]
        return BlockInterleavedLinearOperator(DenseLinearOperator(torch.stack(matrices, -3)))

    def sample_paths(self, count: int, generator: torch.Generator) -> Paths:
        return functools.partial(self._path_values, [member.sample_paths(count, generator) for member in self.members])

    def _path_values(self, paths: list[Paths], *inputs: Tensor) -> Tensor:
        pairs = zip(paths, self._with_inputs(inputs), strict=True)
        return torch.stack([each(*x) for each, (_, x) in pairs], -2).flatten(-3, -2)

    def updated(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> "ListPosterior":
        members = [
            each.updated(x, y[..., t, None], noise[..., t, t, None, None])
            for t, (each, x) in enumerate(self._with_inputs(inputs))
        ]
        return ListPosterior(self.model, members)
