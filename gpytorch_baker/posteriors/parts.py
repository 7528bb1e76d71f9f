"""The posteriors of the parts of a GP whose kernel is a sum."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from ..kernels.terms import covariance_of_terms, terms_of
from ..linalg.dense import Conditional
from ..linalg.kernel_matrices import call_kernel
from .exact import DensePosterior

NEAR_ROWS, SPREAD_ROWS = 2048, 512


class Summand(NamedTuple):
    """The function of a term of the kernel, or the model's mean, at the rows ``x``, less that at the rows ``minus``."""

    term: Kernel | Mean
    x: Tensor
    minus: Tensor | None = None

    @property
    def signed(self) -> list[tuple[int, Tensor]]:
        return [(1, self.x)] + ([] if self.minus is None else [(-1, self.minus)])


def moments_of_parts(
    posterior: Any, parts: Mapping[Any, Sequence[Summand]], column: int
) -> dict[Any, tuple[Tensor, Tensor]]:
    """For each part, the mean and the variance of the sum of its summands, ``n x T``. No term may be in it twice.

    A neighbour posterior is replaced by an exact one on the rows nearest along ``column``, and a spread of the others.
    """
    known, conditional = _conditioned(posterior, next(iter(parts.values()))[0].x, column)
    moments = {}
    for name, summands in parts.items():
        mean = variance = cross = cast(Any, 0)
        for summand in summands:
            term, signed = summand.term, summand.signed
            if isinstance(term, Mean):
                mean = mean + sum(sign * term(x) for sign, x in signed)
                continue
            cross = cross + sum(
                sign * covariance_of_terms(terms_of(term, known), terms_of(term, x)) for sign, x in signed
            )
            variance = variance + sum(s * t * call_kernel(term, a, b, diag=True) for s, a in signed for t, b in signed)
        whitened = conditional.whiten(cross)  # type: ignore[arg-type]
        both = mean + conditional.mean_shift(whitened), (variance - whitened.square().sum(-2)).clamp_min(0)
        moments[name] = tuple(torch.atleast_2d(part).mT for part in torch.broadcast_tensors(*both))
    return moments  # type: ignore[return-value]


def _conditioned(posterior: Any, x: Tensor, column: int) -> tuple[Tensor, Conditional]:
    model = posterior.model
    if isinstance(posterior, DensePosterior):
        return model.train_inputs[0], posterior.conditional
    times, wanted = posterior.x[:, column].contiguous(), x[:, column].sort().values
    after = torch.searchsorted(wanted, times)
    distances = torch.minimum(*((wanted[i.clamp(0, len(wanted) - 1)] - times).abs() for i in (after, after - 1)))
    shuffled = torch.randperm(len(times), generator=torch.Generator().manual_seed(0)).to(times.device)
    rows = torch.cat([shuffled[distances[shuffled].argsort(stable=True)[:NEAR_ROWS]], shuffled[:SPREAD_ROWS]]).unique()
    mean, terms = model.row_prior(posterior.x[rows])
    covariance = covariance_of_terms(terms) + posterior.noise[..., rows].diag_embed()
    return posterior.x[rows], Conditional.given(covariance, posterior.y[..., rows] - mean[..., 0])
