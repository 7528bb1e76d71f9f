"""The posterior of a list of independent models."""

from collections.abc import Sequence
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import BlockInterleavedLinearOperator, DenseLinearOperator
from torch import Tensor, nn

from .._utils.rows import as_inputs
from ..linalg.moments import Moments
from .posterior import Posterior


class ListPosterior(Posterior):
    """Each member of an ``IndependentModelList`` gives one output, at the same rows."""

    def __init__(self, model: nn.Module, members: Sequence[Posterior]) -> None:
        super().__init__(model)
        self.members: Any = nn.ModuleList(members)
        self.num_bytes = sum(member.num_bytes for member in members)

    def forward(self, *inputs: Tensor) -> Moments:
        means, variances, _ = zip(*(each(*as_inputs(each.model, inputs, "x")) for each in self.members), strict=True)
        if any(mean.size(-1) > 1 for mean in means):
            raise ValueError("Each member of a model list must have one output. Pass these members one at a time.")
        return Moments(*(torch.cat(torch.broadcast_tensors(*parts), -1) for parts in (means, variances)))

    def covariance(self, *inputs: Tensor) -> LinearOperator:
        matrices = [each.covariance(*as_inputs(each.model, inputs, "x")).to_dense() for each in self.members]
        return BlockInterleavedLinearOperator(DenseLinearOperator(torch.stack(matrices, -3)))

    def updated(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> "ListPosterior":
        members = [
            each.updated(as_inputs(each.model, inputs, "x"), y[..., t, None], noise[..., t, t, None, None])
            for t, each in enumerate(self.members)
        ]
        return ListPosterior(self.model, members)
