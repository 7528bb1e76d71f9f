"""The posterior of a GP that conditions each point on its nearest rows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from linear_operator import LinearOperator
from linear_operator.operators import BlockInterleavedLinearOperator, DenseLinearOperator
from torch import Tensor, nn

from .._utils.host import is_traced, is_transformed, untraced
from ..kernels.terms import covariance_of_terms
from ..linalg.dense import Conditional, join
from ..linalg.moments import Moments
from ..linalg.pooling import Pools
from ..linalg.vecchia import UNOBSERVED, kriging_weights, noisy_factor
from ..linalg.weight_space import Weights
from ..nn.field import sharing_field_values
from .global_terms import Split
from .neighborhoods import CHUNK_ROWS, Neighborhoods, RowPrior, Transient, distinct, gather
from .posterior import Posterior

CHUNK_ENTRIES = 2**18  # of the small covariance matrices together, so that they stay in the processor's cache
MAX_JOINT_ROWS = 3072

ResultT = TypeVar("ResultT")


class Known(NamedTuple):
    """The training rows, with equal inputs pooled, and the search among them.

    :param group: For each row of the model, its place here; or None if that is its own.
    """

    x: Tensor
    y: Tensor
    noise: Tensor
    group: Tensor | None
    search: Neighborhoods


class NeighborPosterior(Posterior):
    """A ``NearestNeighborGP`` under one draw. A prediction costs one search and one small factorization for each point.

    If the kernel has global terms, the first prediction also passes over all rows: see ``global_terms``.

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

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cache.clear()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._cache.clear()
        return super()._apply(*args, **kwargs)

    def _cached(self, build: Callable[[], ResultT]) -> ResultT:
        """Threads that get here together build equal ones."""
        if build.__name__ not in self._cache:
            with torch.inference_mode(False), torch.no_grad():
                self._cache[build.__name__] = build()
        return self._cache[build.__name__]

    def _known(self) -> Known:
        x, y, noise, group, model = self.x.detach(), self.y, self.noise, None, self.model
        if model.uses_all_rows and (pools := Pools.of(x)) is not None:
            y, precision = pools.pooled(y.double(), 1 / noise.double().clamp_min(1 / UNOBSERVED))
            x, noise, group = x[pools.rows], 1 / precision, pools.group
        members = model.covar_module.batch_shape if model.uses_all_rows else y.shape[:-1]
        members = torch.Size([1] * (y.dim() - 1 - len(members))) + members
        return Known(x, y, noise, group, Neighborhoods(model.covar_module, x, members, model.uses_all_rows))

    def _split(self) -> Split | None:
        known, model = self._cached(self._known), self.model
        if not model.uses_all_rows:
            return None
        return Split.of(lambda count: self._row_prior(known.x[known.search.order[:count]]).terms, model.num_inducing)

    @sharing_field_values()
    def _row_prior(self, x: Tensor) -> RowPrior:
        return self.model.row_prior(x)

    def _prior(self, x: Tensor) -> RowPrior:
        split, prior = self._cached(self._split), self._row_prior(x)
        return prior if split is None else split(prior)

    def _prior_of_all(self) -> RowPrior:
        """Each chunk is copied into place. Keeping all for ``torch.cat`` fragments the heap, to twice the peak."""
        x = self._cached(self._known).x
        whole = self._prior(x[:1]).map(lambda part: part.new_empty(*part.shape[:-2], len(x), part.size(-1)))
        for start in range(0, len(x), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            whole.map(lambda into, part, rows=rows: into[..., rows, :].copy_(part), self._prior(x[rows]))
        return whole

    def _local_parts(self, own: RowPrior, index: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Of the points of ``own``, given the neighbours ``index`` and with the global weights at zero, in chunks.

        :return: The means and the variances, ``m x batch_shape``, and how the means change with those weights.
        """
        known, split, places = self._cached(self._known), self._cached(self._split), index.clamp_min(0)
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.model.parameters()):
            rows, places = distinct(places)
            others = self._prior(known.x[rows])
        else:
            others = self._cached(self._prior_of_all)
        y, noise = gather(known.y, index), gather(known.noise, index)
        size = max(CHUNK_ENTRIES // (index.shape[1:].numel() * index.size(-1)), 1)
        rows = torch.arange(index.size(0), device=index.device)
        for chunk in [rows] if is_traced(rows) else rows.split(size):
            last = own.take(chunk.view(-1, *[1] * known.y.dim()))
            prior = others.take(places[chunk]).map(lambda *parts: join(parts), last)
            covariance = covariance_of_terms(prior.terms) if split is None else split.local_covariance(prior.terms)
            weights, variance = kriging_weights(covariance, noise[chunk].double().where(index[chunk] >= 0, UNOBSERVED))
            mean, slopes = prior.mean[..., 0], None
            if split is not None:
                features: Any = prior.terms[-1].features
                slopes = features[..., -1, :] - (weights.unsqueeze(-2) @ features[..., :-1, :])[..., 0, :]
            yield mean[..., -1] + (weights * (y[chunk] - mean[..., :-1])).sum(-1), variance, slopes

    def _weights(self) -> Weights:
        """Given its earlier neighbours, each row is an independent linear observation of the global weights."""
        known = self._cached(self._known)
        gram: Any = 0
        projection: Any = 0
        for rows in torch.arange(len(known.x), device=known.x.device).split(CHUNK_ROWS):
            own = self._cached(self._prior_of_all).map(lambda part, rows=rows: part[..., rows, :])
            parts: Any = zip(*self._local_parts(own, known.search.of_rows(rows, self.model.num_neighbors)), strict=True)
            mean, variance, slopes = (torch.cat(part) for part in parts)
            scale = (variance.movedim(0, -1) + known.noise[..., rows]).rsqrt().unsqueeze(-1)
            design, error = slopes.movedim(0, -2) * scale, (known.y[..., rows] - mean.movedim(0, -1)).unsqueeze(-1)
            gram, projection = gram + design.mT @ design, projection + design.mT @ (error * scale)
        factor = noisy_factor(gram, torch.ones_like(gram[..., 0]))
        root = torch.linalg.solve_triangular(factor.mT, torch.eye(gram.size(-1)).to(gram), upper=True)
        return Weights(root @ (root.mT @ projection), root)

    def _neighbors(self, x: Tensor) -> Tensor:
        return self._cached(self._known).search.of_points(self.model.covar_module, x, self.model.num_test_neighbors)

    def _parts(self, x: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """At ``m x d`` points: the means and local variances, ``m x batch_shape``, and a root of the global part."""
        means, variances, slopes = zip(*self._local_parts(self._prior(x), index), strict=True)
        mean, variance = torch.cat(means), torch.cat(variances)
        if slopes[0] is None:
            return mean, variance, mean.new_zeros(*mean.shape, 0)
        shift, root = self._cached(self._weights).project(torch.cat(slopes).movedim(0, -2))
        return mean + shift.movedim(-1, 0), variance, root.movedim(-2, 0)

    def _marginals(self, x: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance, root = self._parts(x, index)
        return mean, variance + root.square().sum(-1)

    def forward(self, *inputs: Tensor) -> Moments:
        (x,) = inputs
        if is_traced(x):
            if torch.onnx.is_in_onnx_export():
                raise TypeError(
                    "A GP that predicts from neighbours cannot be exported to ONNX, which has no Cholesky factor. Use "
                    'torch.export, or a variational GP: in an estimator, route="variational".'
                )
            with untraced():  # this fills the caches
                self(self.x[:2])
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
        """At ``m`` training rows, each given the others: the errors, the latent variances and the noises, ``m x T``.

        The global weights stay those of all rows.
        """
        x, known = self.x[rows], self._cached(self._known)
        index, own = self._neighbors(x), rows if known.group is None else known.group[rows]
        mean, variance = self._marginals(x, index.where(index != own.view(-1, *[1] * self.y.dim()), -1))
        y, noise = (part[..., rows].movedim(-1, 0) for part in (self.y, self.noise))
        if known.group is not None:  # the other rows at the same input
            pooled_y, pooled_noise = (part[..., own].movedim(-1, 0) for part in (known.y, known.noise))
            precision = (1 / pooled_noise - 1 / noise).clamp_min(0)
            variance = variance / (1 + precision * variance)
            mean = mean + variance * ((pooled_y - mean) / pooled_noise - (y - mean) / noise)
        return tuple(part.reshape(len(rows), -1) for part in (y - mean, variance, noise))

    def covariance(self, *inputs: Tensor) -> LinearOperator:
        """The local part has the correlations of an exact GP on up to ``MAX_JOINT_ROWS`` of the nearest rows."""
        (x,) = inputs
        if x.dim() != 2:
            raise ValueError(f"A NearestNeighborGP's joint covariance is for n x d inputs, but got {tuple(x.shape)}.")
        known, split, index = self._cached(self._known), self._cached(self._split), self._neighbors(x)
        by_rank = index.movedim(-1, 0).flatten().tolist()
        rows = index.new_tensor([row for row in dict.fromkeys(by_rank) if row >= 0][:MAX_JOINT_ROWS])
        terms, size = self._prior(join([known.x[rows], x])).terms, len(rows)
        prior = covariance_of_terms(terms) if split is None else split.local_covariance(terms)
        given = Conditional.given(prior[..., :size, :size] + known.noise[..., rows].diag_embed(), known.y[..., rows])
        whitened = given.whiten(prior[..., :size, size:])
        joint = prior[..., size:, size:] - whitened.mT @ whitened
        own = joint.diagonal(dim1=-1, dim2=-2).clamp_min(torch.finfo(joint.dtype).tiny)
        _, variance, root = self._parts(x.contiguous(), index)
        scale, root = (variance.movedim(0, -1) / own).sqrt().unsqueeze(-1), root.movedim(0, -2)
        operator = DenseLinearOperator((scale * joint * scale.mT + root @ root.mT).to(x.dtype))
        return BlockInterleavedLinearOperator(operator) if self.model.is_multitask else operator

    def updated(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> "NeighborPosterior":
        new = [part.mT if self.model.is_multitask else part[..., 0] for part in (y, noise.diagonal(dim1=-1, dim2=-2))]
        y, noise = (
            torch.cat([old, part.expand(*old.shape[:-1], -1)], -1)
            for old, part in zip((self.y, self.noise), new, strict=True)
        )
        return NeighborPosterior(self.model, torch.cat([self.x, *inputs]), y, noise)
