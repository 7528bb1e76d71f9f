"""An exact GP's training data and its prior, read a few rows at a time."""

import math
from typing import Any, NamedTuple

import torch
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from torch import Tensor

from .._utils.checks import can_read, check_tensor
from .._utils.host import is_interleaved
from .._utils.parameters import location_and_spread
from .._utils.protocols import SumsOverRows, declares
from ..bridge.bridge import at_medians
from ..kernels.metric import stationary_inputs
from ..kernels.terms import Term, covariance_of_terms, terms_of
from ..likelihoods.gaussian import known_noise, noise_covariance, row_noise
from ..likelihoods.sites import regression_targets
from ..linalg.kernel_matrices import dense_float64, is_lazy_kernel
from ..linalg.lazy_priors import lazy_prior
from ..linalg.pooling import Pools
from ..nn.field import sharing_field_values


class Blocks(NamedTuple):
    """The prior at blocks of ``k`` rows: ``B x batch_shape x k``, and ``x k`` again for the covariance.

    Where a row has ``T`` correlated outputs, there are ``k T`` entries.

    :param noise: The variance of one observation.
    """

    mean: Tensor
    covariance: Tensor
    noise: Tensor
    targets: Tensor


class TrainingRows:
    """Equal inputs become one row, unless the likelihood holds a noise for each.

    :ivar weights: The power of each row's likelihood, or None.
    :ivar scatter: For pooled rows, the weighted sum of squares of their targets around their mean; or None.
    :ivar num_tasks: The number of correlated outputs of a row. Independent ones are a batch.
    :ivar has_terms: Whether the covariance is one kernel with one output, which can then be split into its terms.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.source = model, self.source_of(model)
        self.inputs, targets, self.weights = self.source
        self.is_own, self.scatter = declares(model, SumsOverRows), None
        has_tasks = isinstance(model.likelihood, MultitaskGaussianLikelihood)
        self.num_tasks = model.likelihood.num_tasks if has_tasks and not self.is_own else 1
        self.targets = check_tensor("train_y", targets.mT if has_tasks else targets)
        self.batch_shape = self.targets.shape[: -1 - (has_tasks and not self.is_own)]
        self.num_observations = self.size = self.targets.size(-1)
        known = known_noise(model.likelihood)
        if any(x.size(-2) != self.size for x in self.inputs) or (known is not None and known.size(-1) != self.size):
            raise ValueError(
                f"The model's train_inputs have shape {tuple(self.inputs[0].shape)} and its train_targets "
                f"{tuple(targets.shape)}. Give each row one target, and one value of any known noise."
            )
        with torch.no_grad():
            self.has_terms = self.is_own or (not has_tasks and self._kernel_at(self._at(slice(2))) is not None)
        x, *others = self.inputs
        may_pool = known is None and self.num_tasks == 1 and not others and x.dim() == 2 and can_read(x)
        if may_pool and (pools := Pools.of(x)) is not None:
            y = self.targets.double()
            weights = y.new_ones(self.size) if self.weights is None else self.weights.double()
            self.targets, self.weights = pools.pooled(y, weights)
            self.scatter = pools.sums(weights * (y - self.targets[..., pools.group]).square())
            self.inputs, self.size = (x[pools.rows],), len(pools.rows)

    @staticmethod
    def source_of(model: Any) -> tuple[Any, Tensor, Tensor | None]:
        """The tensors that these rows are made from."""
        if model.train_inputs is None or model.train_targets is None:
            raise ValueError("The model has no training data. Give it some with set_train_data.")
        weights = getattr(model, "weights", None) if declares(model, SumsOverRows) else None
        return model.train_inputs, regression_targets(model), weights

    def _at(self, rows: Tensor | slice) -> list[Tensor]:
        return [x[..., rows, :] for x in self.inputs]

    def _kernel_at(self, inputs: list[Tensor]) -> tuple[Any, Tensor, Tensor] | None:
        """The model's kernel, the points at which it is evaluated, and the mean; if its prior is of that form."""
        prior = lazy_prior(self.model, *inputs)
        matrix = prior.lazy_covariance_matrix
        return (matrix.kernel, matrix.x1, prior.loc) if is_lazy_kernel(matrix) and not matrix.params else None

    def _terms(self, inputs: list[Tensor]) -> tuple[Tensor, list[Term]]:
        if self.is_own:
            return self.model.row_prior(*inputs)
        kernel, points, mean = self._kernel_at(inputs)  # type: ignore[misc]
        return mean.unsqueeze(-1), terms_of(kernel, points, are_active=True)

    @torch.no_grad()
    def has_local_terms(self) -> bool:
        return not self.has_terms or any(not term.is_global for term in self._terms(self._at(slice(2)))[1])

    def num_groupings(self) -> int:
        return len(self.embed(torch.arange(2))[1])

    @torch.no_grad()
    def embed(self, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The rows in the space where the kernel is stationary, ``m x e``, and their codes in each of its groupings.

        The members of a batch lie side by side.
        """
        codes: dict[Any, Tensor] = {}
        inputs = self._at(rows.to(self.targets.device))
        with at_medians(self.model), sharing_field_values():
            if (found := self._kernel_at(inputs)) is not None:
                parts = [stationary_inputs(*found[:2], are_active=True, codes=codes)]
            else:
                spreads = (location_and_spread(whole.double())[1] for whole in self.inputs)  # some may be task numbers
                parts = [x / spread for x, spread in zip(inputs, spreads, strict=True)]
        points = torch.cat([part.movedim(-2, 0).flatten(1) for part in parts], 1)
        return check_tensor("The kernel", points), list(codes.values())

    def blocks(self, index: Tensor) -> Blocks:
        """At the rows ``index``, ``B x k``."""
        if not self.has_terms:
            return Blocks(*map(torch.stack, zip(*map(self._whole_block, index), strict=True)))
        rows, num_batch_dims = index.flatten(), len(self.batch_shape)

        def split(values: Tensor, num_last: int = 1) -> Tensor:
            """Put the blocks first. The rows lie before the ``num_last`` last dimensions."""
            dim = values.dim() - 1 - num_last
            if not dim:
                return values.reshape(len(index), *[1] * num_batch_dims, index.size(1), *values.shape[1:])
            return values.unflatten(dim, index.shape).movedim(dim, 0)[(slice(None), *[None] * (num_batch_dims - dim))]

        with sharing_field_values():
            mean, terms = self._terms(inputs := self._at(rows))
            noise = self._noise(inputs, rows)
        covariance = covariance_of_terms([term.map(split) for term in terms])
        mean, noise, targets = (split(v, 0) for v in (mean.squeeze(-1), noise, self.targets[..., rows]))
        return Blocks(mean, covariance, noise, targets)

    def _noise(self, inputs: list[Tensor], rows: Tensor) -> Tensor:
        known = known_noise(self.model.likelihood)
        shape = (*self.batch_shape, len(rows))
        return row_noise(self.model.likelihood, inputs, shape, None if known is None else known[..., rows])

    def _whole_block(self, rows: Tensor) -> Blocks:
        """Of a model whose ``forward`` must be run as it is."""
        prior = self.model.forward(*(inputs := self._at(rows)))
        covariance = dense_float64(prior.lazy_covariance_matrix)
        covariance = covariance.expand(*self.batch_shape, -1, -1)
        if len(prior.event_shape) == 1:
            targets = self.targets[..., rows]
            return Blocks(prior.mean.expand_as(targets), covariance, self._noise(inputs, rows), targets)
        if not is_interleaved(prior):
            order = torch.arange(math.prod(prior.event_shape), device=rows.device).view(self.num_tasks, -1).mT.flatten()
            covariance = covariance[..., order, :][..., order]
        noise = noise_covariance(self.model.likelihood, prior.mean, inputs).to_dense()
        own = noise.diagonal(dim1=-1, dim2=-2)
        targets = self.targets[..., rows].mT.flatten(-2)
        return Blocks(prior.mean.flatten(-2), covariance + noise - own.diag_embed(), own, targets)
