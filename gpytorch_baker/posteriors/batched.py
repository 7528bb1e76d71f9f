"""An exact GP under K draws at once. It serves ``freeze``, and so the estimators, and the BoTorch models.

Tensors here have the batch shape ``... x K x batch_shape``: the draws stand just left of the hyperparameters' batch
dimensions, so that the model's own modules broadcast over them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._utils.host import replicate
from ..bridge import Bridge, bridges
from ..draws import DrawSet, held_copy, random_modules
from ..kernels.bridged_kernel import BridgedKernel
from ..kernels.terms import Term, covariance_of_terms, terms_of
from ..likelihoods import HeteroskedasticLikelihood
from ..likelihoods.gaussian import noise_covariance
from ..linalg.dense import Conditional, join
from ..linalg.moments import Moments, combine
from ..nn.field import sharing_field_values

CHUNK_ENTRIES = 2**21  # of the covariances of some test rows with the training rows, under all draws
MAX_EAGER_SIZE = 256  # the covariance of more points than this is computed only if it is read


class Prior:
    """A private copy of a model in eval mode, under K draws. Later changes to the model do not reach it.

    BaKer kernels and batch-norm statistics take all draws at once. A part with any other random module runs on a copy
    for each draw.

    :param batch_shape: ``K x batch_shape``
    :param copies: Held copies of the model under each draw. Default: those of its own draws.
    """

    def __init__(self, model: Any, batch_shape: torch.Size, copies: Sequence[Any] = ()) -> None:
        self.model = replicate(model, share_tensors=True) if copies else held_copy(model)
        self.batch_shape, batched = batch_shape, batched_bridges(self.model)
        self.in_turn = {
            name
            for name in ("mean_module", "covar_module")
            if set(random_modules(getattr(self.model, name))) - set(batched)
        }
        if hasattr(self.model, "extractor") and not self.model.extractor.has_first_draws:
            self.in_turn.add("extractor")
        if copies:
            each: Any = zip(*map(random_modules, copies), strict=True)
            draws = [torch.stack([m.noise for m in same]) if isinstance(same[0], Bridge) else None for same in each]
        else:
            own = DrawSet(self.model, batch_shape[0])
            copies, draws = list(own.copies()) if self.in_turn else (), own.draws
        self.copies = copies
        for module, noise in zip(random_modules(self.model), draws, strict=True):
            if isinstance(module, Bridge) and module in batched and noise is not None:
                module.set_draw(noise[(slice(None), *[None] * (len(batch_shape) - 1 - len(module.batch_shape)))])

    def _run(self, name: str, *rows: Tensor, **options: Any) -> Tensor:
        """The model's part ``name`` on ``rows``, under each draw."""
        if name not in self.in_turn:
            return to_dense(getattr(self.model, name)(*rows, **options))
        batch_shape = torch.broadcast_shapes(self.batch_shape, *(part.shape[:-2] for part in rows))
        dim = len(batch_shape) - len(self.batch_shape)
        each = zip(self.copies, *(expand(part, batch_shape).unbind(dim) for part in rows), strict=True)
        return torch.stack([to_dense(getattr(model, name)(*own, **options)) for model, *own in each], dim)

    def embed(self, x: Tensor) -> Tensor:
        """What the mean and the kernel see of the transformed inputs ``x``, under each draw."""
        if not hasattr(self.model, "extractor"):
            return expand(x, self.batch_shape)
        if "extractor" in self.in_turn:
            return self._run("extractor", x)
        num_draws, dim = self.batch_shape[0], -len(self.batch_shape) - 2
        features = self.model.extractor.first_draws(expand(x, (1,) * len(self.batch_shape)), num_draws)
        # The inputs have a dimension for the draws too, usually of size 1: draw k takes the k-th.
        return expand(features, self.batch_shape).diagonal(dim1=0, dim2=dim).movedim(-1, dim)

    def mean(self, z: Tensor) -> Tensor:
        return self._run("mean_module", z)

    @sharing_field_values()
    def terms(self, z: Tensor) -> list[Term]:
        return terms_of(_InTurn(self._run) if "covar_module" in self.in_turn else self.model.covar_module, z)

    def covariance(self, z: Tensor) -> Tensor:
        return covariance_of_terms(self.terms(z))

    def variance(self, z: Tensor) -> Tensor:
        return functools.reduce(torch.add, (term.variance() for term in self.terms(z)))

    def noise(self, x: Tensor, known: Tensor | None = None) -> Tensor:
        """The noise variance at the rows of ``x``: ``known`` and what is learned on top, or else the likelihood's."""
        if known is not None:
            return known + getattr(self.model.likelihood, "second_noise", 0.0)
        if isinstance(self.model.likelihood, HeteroskedasticLikelihood):
            return self.model.likelihood.noise_at(expand(x, self.batch_shape))
        return noise_covariance(self.model.likelihood, x.new_zeros(x.shape[:-1]), [x]).diagonal(dim1=-1, dim2=-2)


def batched_bridges(model: Any) -> list[Bridge]:
    """Those of a model's BaKer kernels and noise field. Their draws broadcast as a batch of the inputs does."""
    parts = [*model.covar_module.modules(), model.likelihood]
    return bridges(*(part for part in parts if isinstance(part, (BridgedKernel, HeteroskedasticLikelihood))))


class _InTurn(Kernel):
    def __init__(self, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self.run = run

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return self.run("covar_module", x1, x2, diag=diag)


class _EachDraw:
    """The conditionals of the draws as one batch, without a copy of their factors."""

    def __init__(self, conditionals: Sequence[Conditional]) -> None:
        self.conditionals, self.white = conditionals, torch.stack([each.white for each in conditionals])

    def whiten(self, cross: Tensor) -> Tensor:
        return torch.stack(list(map(Conditional.whiten, self.conditionals, cross)))

    def path_weights(self, values: Tensor) -> Tensor:
        return torch.stack(list(map(Conditional.path_weights, self.conditionals, values)))


class Mixture:
    r"""A :class:`Prior` given its values at some ``points``, as a batch of dense posteriors.

    The work for each of those rows, such as running a field, is done once.
    """

    noise: Tensor
    residual: Tensor
    dense: Any

    def __init__(self, prior: Prior, points: Tensor) -> None:
        self.prior, self.points, self.known = prior, points, prior.terms(points)

    @classmethod
    def given(cls, prior: Prior, x: Tensor, y: Tensor, noise: Tensor) -> "Mixture":
        """The targets ``y`` at ``x``."""
        self = cls(prior, expand(prior.embed(x), noise.shape[:-1]))
        self.noise, self.residual = noise, y - prior.mean(self.points)
        total = covariance_of_terms(self.known) + noise.diag_embed()
        self.dense = Conditional.given(total, self.residual)._replace(observed=None)
        return self

    @classmethod
    def of(cls, posteriors: Sequence[Any]) -> "Mixture":
        """Of a ``DensePosterior`` for each draw, whose factors it shares."""
        models, num_batch_dims = [each.model for each in posteriors], posteriors[0].white.dim() - 2
        prior = Prior(models[0], torch.Size([len(models), *[1] * num_batch_dims]), models)
        self = cls(prior, prior.embed(models[0].train_inputs[0]))
        self.dense = _EachDraw([each.conditional for each in posteriors])
        return self

    @functools.cached_property
    def _weights(self) -> Tensor:
        return self.dense.path_weights(torch.zeros_like(self.dense.white))

    def marginals(self, x: Tensor, with_variances: bool = True) -> Moments:
        """At ``n x d`` points, ``K x batch_shape x n x 1``. The means alone need no solve, and get variances of 0."""
        pieces = []
        for rows in x.split(max(CHUNK_ENTRIES // self._weights.numel(), 32)):
            terms = self.prior.terms(z := self.prior.embed(rows))
            cross = covariance_of_terms(terms, self.known)
            mean = self.prior.mean(z).unsqueeze(-1) + cross @ self._weights
            variance = torch.zeros_like(mean)
            if with_variances:
                explained = self.dense.whiten(cross.expand(*mean.shape[:-1], -1).mT).square().sum(-2)
                variance = (sum(term.variance() for term in terms) - explained).clamp_min(0).unsqueeze(-1)
            pieces.append(Moments(mean.to(x.dtype), variance.to(x.dtype)))
        return combine(pieces)

    def whiten(self, rows: Tensor) -> Tensor:
        """:math:`L^{-1}` times each row of ``... x q x n``."""
        return self._row_by_row(self._solve, rows)

    def project(self, z: Tensor) -> Tensor:
        """:math:`L^{-1} k(X, z)` for each row of ``z``: ``... x q x n``."""
        return self._row_by_row(lambda rows: self._solve(covariance_of_terms(self.prior.terms(rows), self.known)), z)

    def moments(self, x: Tensor, source: int, destination: int) -> tuple[Tensor, LinearOperator]:
        """The mean and the covariance at ``x``, with one batch dimension moved. Both indices count from the last."""
        z = expand(self.prior.embed(x), self.dense.white.shape[:-2])
        whitened = self.project(z)
        mean = self.prior.mean(z) + self.dense.mean_shift(whitened.mT).to(z)
        covariance = DeferredCovariance(z, whitened, prior=self.prior, move=(source, destination))
        mean = mean.movedim(source - 1, destination - 1)
        return mean, covariance if z.size(-2) > MAX_EAGER_SIZE else covariance.dense()

    def left_out(self) -> tuple[Tensor, Tensor]:
        """The mean error and the variance of each training target, given the others: ``... x n``."""
        error, variance = self.dense.left_out(torch.arange(self.points.size(-2), device=self.points.device))
        return error.to(self.residual), variance.to(self.residual)

    def _solve(self, rows: Tensor) -> Tensor:
        return self.dense.whiten(rows.mT).mT

    def _row_by_row(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """Apply ``function`` with leading batch dimensions folded into the rows, or each would copy the factor."""
        leading = rows.shape[: max(rows.dim() - self.dense.factor.dim(), 0)]
        folded = rows.reshape(leading.numel(), *rows.shape[len(leading) :]).movedim(0, -3).flatten(-3, -2)
        result = function(folded).unflatten(-2, (leading.numel(), rows.size(-2))).movedim(-3, 0)
        return result.reshape(*leading, *result.shape[1:])


class DeferredCovariance(LinearOperator):
    """:math:`k(z, z) - H H^T`, whose diagonal comes without the rest: K matrices for a plot's grid would fill memory.

    GPyTorch's own lazy kernel matrix would not do, as indexing its batch would not reach the draws.
    """

    def __init__(self, z: Tensor, whitened: Tensor, *, prior: Prior, move: tuple[int, int]) -> None:
        super().__init__(z, whitened, prior=prior, move=move)
        self.z, self.projected, self.prior, self.move = z, whitened, prior, move

    def _moved(self, matrices: Tensor) -> Tensor:
        return matrices.movedim(self.move[0] - 2, self.move[1] - 2)

    def to_dense(self) -> Tensor:
        return self._moved(self.prior.covariance(self.z) - self.projected @ self.projected.mT).to(self.z)

    def dense(self) -> DenseLinearOperator:
        return DenseLinearOperator(self.to_dense())

    def _diagonal(self) -> Tensor:
        variance = self.prior.variance(self.z) - self.projected.square().sum(-1)
        return self._moved(variance.unsqueeze(-1)).squeeze(-1).to(self.z)

    def _size(self) -> torch.Size:
        return self._moved(self.z).shape[:-1] + self.z.shape[-2:-1]

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.to_dense() @ rhs

    def _transpose_nonbatch(self) -> LinearOperator:
        return self

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        return DenseLinearOperator(self._get_indices(row_index, col_index, *batch_indices))

    def _get_indices(self, row_index: Any, col_index: Any, *batch_indices: Any) -> Tensor:
        return self.to_dense()[(*batch_indices, row_index, col_index)]

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        return self.dense().expand(*batch_shape, -1, -1)

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return self.dense().permute(*dims, -2, -1)

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return self.dense().unsqueeze(dim)


def expand(rows: Tensor, batch_shape: tuple[int, ...]) -> Tensor:
    """Broadcast ``... x n x d`` against ``batch_shape``."""
    return rows.expand(*torch.broadcast_shapes(rows.shape[:-2], batch_shape), -1, -1)


def join_values(first: Tensor, second: Tensor) -> Tensor:
    """Concatenate two of ``... x n``, broadcasting their batches."""
    return join([first.unsqueeze(-1), second.unsqueeze(-1)]).squeeze(-1)
