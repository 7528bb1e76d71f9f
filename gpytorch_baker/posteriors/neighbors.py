"""The posterior of a GP that conditions each point on its nearest rows."""

from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import BlockInterleavedLinearOperator, DenseLinearOperator
from torch import Tensor, nn

from .._utils.host import is_traced, is_transformed
from ..linalg.dense import Conditional, join
from ..linalg.kernel_matrices import dense_float64
from ..linalg.moments import Moments
from ..nn.field import sharing_field_values
from .neighborhoods import CHUNK_ROWS, Neighborhoods, RowPrior, Transient, distinct, gather
from .posterior import Posterior

CHUNK_ENTRIES = 2**17  # of the small covariance matrices together, so that they stay in the processor's cache
MAX_JOINT_ROWS = 3072


class NeighborPosterior(Posterior):
    """A ``NearestNeighborGP`` under one draw. A prediction costs one search and one small factorization for each point.

    :param x: The training inputs, ``n x d``.
    :param y: Their targets, with several outputs as a batch: ``batch_shape x n``. ``noise`` has that shape too.
    """

    x: Tensor
    y: Tensor
    noise: Tensor

    def __init__(self, model: nn.Module, x: Tensor, y: Tensor, noise: Tensor) -> None:
        super().__init__(model)
        for name, value in (("x", x), ("y", y), ("noise", noise)):
            self.register_buffer(name, value)
        self._cache = Transient()

    def _neighbors(self, x: Tensor) -> Tensor:
        kernel = self.model.covar_module
        if "search" not in self._cache:  # threads that get here together build equal ones
            self._cache["search"] = Neighborhoods(kernel, self.x, self.y.shape[:-1])
        return self._cache["search"].of_points(kernel, x, self.model.num_test_neighbors)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cache.clear()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._cache.pop("prior", None)
        return super()._apply(*args, **kwargs)

    @sharing_field_values()
    def _prior(self, x: Tensor) -> RowPrior:
        return self.model.row_prior(x)

    def _known_prior(self, index: Tensor) -> tuple[RowPrior, Tensor]:
        """The prior at training rows that include those of ``index``, and the places of those among them."""
        index = index.clamp_min(0)
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.model.parameters()):
            rows, places = distinct(index)
            return self._prior(self.x[rows]), places
        if "prior" not in self._cache:
            first, *rest = map(self._prior, self.x.detach().split(CHUNK_ROWS))
            self._cache["prior"] = first.map(lambda *parts: torch.cat(parts, -2).detach(), *rest)
        return self._cache["prior"], index

    def _marginals(self, x: Tensor, index: Tensor) -> tuple[Tensor, ...]:
        """The mean and the variance of ``m x d`` points with these neighbours: ``m x batch_shape``."""
        (known, places), own = self._known_prior(index), self._prior(x)
        y, noise = gather(self.y, index), gather(self.noise, index)
        size, results = max(CHUNK_ENTRIES // (index[0].numel() * index.size(-1)), 1), []
        for chunk in torch.arange(len(x), device=x.device).split(size):
            last = own.take(chunk.view(-1, *[1] * self.y.dim()))
            prior = known.take(places[chunk]).map(lambda *parts: join(parts), last)
            results.append(prior.of_last(y[chunk], noise[chunk], index[chunk] >= 0))
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))

    def forward(self, *inputs: Tensor) -> Moments:
        (x,) = inputs
        if is_traced(x):
            raise TypeError("A NearestNeighborGP cannot be exported, since no graph can search. Use a variational GP.")
        if is_transformed():
            raise RuntimeError("The search for neighbours cannot run under torch.func. Use torch.autograd instead.")
        if x.dim() > 2 and self.y.dim() > 1 and not self.model.is_multitask:
            raise ValueError(f"A batch of NearestNeighborGPs takes n x d inputs, but got {tuple(x.shape)}.")
        rows = x.flatten(0, -2).contiguous()
        parts = [part.to(x.dtype).unflatten(0, x.shape[:-1]) for part in self._marginals(rows, self._neighbors(rows))]
        if self.model.is_multitask:
            return Moments(*parts)
        return Moments(*(part.movedim(x.dim() - 2, -1).unsqueeze(-1) for part in parts))

    def leave_one_out(self, rows: Tensor) -> tuple[Tensor, ...]:
        """At ``m`` training rows, each without itself: the errors, the latent variances and the noises, ``m x T``."""
        x = self.x[rows]
        index = self._neighbors(x)
        mean, variance = self._marginals(x, index.where(index != rows.view(-1, *[1] * self.y.dim()), -1))
        y, noise = (part[..., rows].movedim(-1, 0) for part in (self.y, self.noise))
        return tuple(part.reshape(len(rows), -1) for part in (y - mean, variance, noise))

    def covariance(self, *inputs: Tensor) -> LinearOperator:
        """The correlations are those of an exact GP on the points' nearest rows, up to ``MAX_JOINT_ROWS`` in all."""
        (x,) = inputs
        if x.dim() != 2:
            raise ValueError(f"A NearestNeighborGP's joint covariance is for n x d inputs, but got {tuple(x.shape)}.")
        index = self._neighbors(x)
        by_rank = index.movedim(-1, 0).flatten().tolist()
        rows = index.new_tensor([row for row in dict.fromkeys(by_rank) if row >= 0][:MAX_JOINT_ROWS])
        prior, size = dense_float64(self.model.forward(join([self.x[rows], x])).lazy_covariance_matrix), len(rows)
        known = Conditional.given(prior[..., :size, :size] + self.noise[..., rows].diag_embed(), self.y[..., rows])
        whitened = known.whiten(prior[..., :size, size:])
        joint = prior[..., size:, size:] - whitened.mT @ whitened
        own = joint.diagonal(dim1=-1, dim2=-2).clamp_min(torch.finfo(joint.dtype).tiny)
        scale = (self._marginals(x.contiguous(), index)[1].movedim(0, -1) / own).sqrt().unsqueeze(-1)
        operator = DenseLinearOperator((scale * joint * scale.mT).to(x.dtype))
        return BlockInterleavedLinearOperator(operator) if self.model.is_multitask else operator

    def updated(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> "NeighborPosterior":
        new = [part.mT if self.model.is_multitask else part[..., 0] for part in (y, noise.diagonal(dim1=-1, dim2=-2))]
        y, noise = (
            torch.cat([old, part.expand(*old.shape[:-1], -1)], -1)
            for old, part in zip((self.y, self.noise), new, strict=True)
        )
        return NeighborPosterior(self.model, torch.cat([self.x, *inputs]), y, noise)
