"""Posteriors that are too large to keep for every draw."""

from collections.abc import Iterable
from typing import Any

import torch
from gpytorch.models import ExactGP
from linear_operator import LinearOperator
from torch import Tensor, nn

from .._utils.host import replicate
from .._utils.memory import fits_in_memory
from .._utils.rows import row_dim
from ..linalg.moments import Moments, combine
from .choice import posterior_of
from .paths import Paths
from .posterior import Posterior

BATCH_SIZE = 512


class RecomputedPosterior(Posterior):
    """Factorizes at each call and keeps nothing, so a model needs the memory of one draw. Give it all rows at once."""

    further: tuple[Any, ...] = ()  # the arguments of each update

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        for part in model.modules():
            if isinstance(part, ExactGP):  # its targets were checked under the settings of this moment
                part.has_checked_targets = True

    def _build(self) -> Posterior:
        posterior = posterior_of(replicate(self.model, share_tensors=True))
        for rows in self.further:
            posterior = posterior.updated(*rows)
        return posterior

    def forward(self, *inputs: Tensor) -> Moments:
        posterior = self._build()
        chunks = zip(*(x.split(BATCH_SIZE, row_dim(self.model, inputs[0])) for x in inputs), strict=True)
        return combine([posterior(*chunk) for chunk in chunks])

    def covariance(self, *inputs: Tensor) -> LinearOperator:
        return self._build().covariance(*inputs)

    def leave_one_out(self, rows: Tensor) -> tuple[Tensor, ...]:
        return self._build().leave_one_out(rows)  # type: ignore[operator]

    def updated(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> Posterior:
        posterior = RecomputedPosterior(self.model)
        posterior.further = (*self.further, (inputs, y, noise))
        return posterior

    def sample_paths(self, count: int, generator: torch.Generator) -> Paths:
        return self._build().sample_paths(count, generator)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        for name in ("factor", "white", "observed"):  # of a model that was frozen with more memory
            state.pop(prefix + name, None)
        super()._load_from_state_dict(state, prefix, *args, **kwargs)


def posteriors_within(max_bytes: float, models: Iterable[nn.Module], count: int) -> list[Posterior]:
    """A posterior for each of ``count`` copies of a model. They keep their factorizations if all of those fit."""
    models = iter(models)
    first = posterior_of(replicate(model := next(models), share_tensors=True))  # since it may change its model
    total, device = count * first.num_bytes, next(first.buffers(), next(first.parameters(), Tensor())).device
    if count == 1 or (total <= max_bytes and fits_in_memory(2 * total, device)):
        return [first, *map(posterior_of, models)]
    return [RecomputedPosterior(each) for each in (model, *models)]
