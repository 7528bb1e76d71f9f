import math
from typing import Any

import torch
from gpytorch.kernels import GridKernel, InducingPointKernel
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from torch import Tensor, nn

from .._utils.checks import check_count
from .._utils.precision import full_precision
from ..bridge.kl_term import Penalty
from ..likelihoods.gaussian import power_term
from ..likelihoods.propagation import Normal, Sites, assimilate, propagate
from ..likelihoods.sites import GaussianSites
from ..linalg.log_density import log_density
from ..linalg.vecchia import conditionals
from .blocks import RandomBlocks
from .training_rows import Blocks, TrainingRows

BLOCKS, CLASS_BLOCKS = (64, 640), (128, 512)  # the rows in a block, and in all blocks of a step
CROSSED_BLOCKS = (160, 640)  # one grouping's variance shows only in pairs of rows whose other groups are known too
MAX_ONE_BLOCK = 400  # of up to this many rows, the exact likelihood is quicker, since it takes fewer steps


def has_own_solver(model: nn.Module) -> bool:
    """Whether the model's kernel approximates the matrix of all rows, so that a block of them would mean another."""
    return any(isinstance(module, (GridKernel, InducingPointKernel)) for module in model.modules())


class BlockMarginalLogLikelihood(ExactMarginalLogLikelihood):
    r"""The log likelihood of an exact or a neighbour GP, per data point, from random blocks of near rows.

    .. math:: \frac{1}{|I|} \sum_{i \in I} \log p\big(y_i \mid y_{B(i)}\big) + \frac{\log p(\theta) - KL}{n}

    The inner half of a block is a cell of a random partition of the rows, and the outer half lies around it.
    :math:`I` holds the inner rows, and :math:`B(i)` the rows of its block that come before :math:`i`. As in Vecchia's
    approximation each term is a conditional density of the model, and here one factorization gives many. With one block
    of all rows it is the exact marginal likelihood. With smaller ones its optimum estimates the same parameters, but
    its value is lower, so compare models by it only on the same rows and block size.

    Call it with no arguments; each call takes fresh blocks. The result has the batch shape of the targets, and in its
    sum a prior or a KL that the members share counts once. There are no second derivatives.

    With :class:`~gpytorch_baker.likelihoods.GaussianSites` it is the scalar evidence of expectation propagation, and
    each call for a gradient in training mode improves the sites of its rows.

    :param block_size: Default: all rows if they are at most 400, and else 64; 128 for classes, and 160 for several
        groupings. A kernel with only finitely many features has no near rows, and takes 400 random ones.
    :param num_blocks: For each call. Default: up to 10, or 4 of the larger ones, but never more than all rows.
    :param variance_power: Weigh each row's gradient by this power of its predictive variance (the beta-NLL of Seitzer
        et al., 2022). Where that variance is learned, the rows that are predicted best would outweigh the others, whose
        mean would suffer. It leaves the value as it is, and does not apply to one block or to sites.

    >>> from gpytorch.kernels import MaternKernel
    >>> from gpytorch.likelihoods import GaussianLikelihood
    >>> from gpytorch_baker.models import NearestNeighborGP
    >>> x = torch.randn(5000, 2)
    >>> model = NearestNeighborGP(x, x[:, 0].sin(), GaussianLikelihood(), MaternKernel())
    >>> (-BlockMarginalLogLikelihood(model.likelihood, model)()).backward()
    """

    def __init__(
        self,
        likelihood: Likelihood,
        model: ExactGP,
        *,
        block_size: int | None = None,
        num_blocks: int | None = None,
        variance_power: float = 0.0,
    ) -> None:
        if not isinstance(model, ExactGP) or likelihood is not model.likelihood:
            raise TypeError("Pass an exact or a neighbour GP and its own likelihood: (model.likelihood, model).")
        if has_own_solver(model):
            raise TypeError("A grid or an inducing-point kernel needs all rows. Use ExactMarginalLogLikelihood.")
        super().__init__(likelihood, model)
        self.block_size = None if block_size is None else check_count("block_size", block_size, 2)
        self.num_blocks = None if num_blocks is None else check_count("num_blocks", num_blocks)
        self.variance_power = variance_power
        self._read_rows()

    def _read_rows(self) -> None:
        self.rows = rows = TrainingRows(self.model)
        self.penalty = Penalty(self.model, rows.batch_shape)
        is_local = rows.has_local_terms()
        usual, step_rows = CLASS_BLOCKS if self.has_classes else BLOCKS
        if not is_local or rows.size <= MAX_ONE_BLOCK:
            usual = MAX_ONE_BLOCK
        elif rows.num_groupings() > 1:
            usual, step_rows = CROSSED_BLOCKS
        size = min(self.block_size or usual, rows.size)
        count = self.num_blocks or max(min(rows.size, step_rows) // size, 1)
        self.sampler = RandomBlocks(rows.size, count, size, size // 2 if is_local else size)

    @property
    def has_classes(self) -> bool:
        return isinstance(self.likelihood, GaussianSites) and self.likelihood.has_classes

    @property
    def is_exact(self) -> bool:
        """Whether there is one block of all rows."""
        return self.sampler.size == self.rows.size

    def next_blocks(self) -> Tensor:
        """The rows of a step, ``B x k``."""
        if any(new is not old for new, old in zip(self.rows.source_of(self.model), self.rows.source, strict=True)):
            self._read_rows()
        device = self.rows.targets.device
        return (
            torch.arange(self.rows.size, device=device)[None]
            if self.is_exact
            else self.sampler.take(self.rows.embed, device)
        )

    def forward(self, *extra: object) -> Tensor:  # type: ignore[override]
        if extra:
            raise TypeError("Call it with no arguments: mll(), not mll(model(x), y).")
        total, rows = self.log_likelihood(self.next_blocks()), self.rows
        penalty = self.penalty()
        total = total - (penalty if total.dim() else penalty.sum())
        if rows.is_own and self.model.is_multitask:
            total = total.mean()
        return (total / (rows.num_observations * rows.num_tasks)).to(rows.inputs[0].dtype)

    @full_precision()
    def log_likelihood(self, index: Tensor) -> Tensor:
        """That of all rows, estimated from these blocks."""
        blocks = self.rows.blocks(index)
        count = index.size(1) if self.is_exact else self.sampler.num_inner
        score = self._of_gaussian
        if isinstance(self.likelihood, GaussianSites):
            score = self._by_propagation if self.has_classes or count == index.size(1) else self._by_filtering
        return score(blocks, index, count) * (self.rows.size / (len(index) * count))

    def _of_gaussian(self, blocks: Blocks, index: Tensor, count: int) -> Tensor:
        rows, (mean, covariance, own, targets) = self.rows, blocks
        residual, noise, further = targets - mean, own, None
        if rows.weights is not None:
            weights = rows.weights[index].view(len(index), *[1] * len(rows.batch_shape), -1)
            noise, further = own / weights, power_term(own, weights)
            if rows.scatter is not None:
                further = further - rows.scatter[..., index].movedim(-2, 0) / (2 * own)
        if own.dtype != torch.float64:  # so that the kernel's rounding cannot make the matrix indefinite
            noise = noise + 4 * torch.finfo(own.dtype).eps * covariance.detach().diagonal(dim1=-1, dim2=-2)
        if count == index.size(1):
            density = log_density(covariance, noise, residual)[0]
            return (density if further is None else density + further.sum(-1)).sum(0)
        inner = (..., slice(-count * rows.num_tasks, None))
        shift, latent = conditionals(covariance, noise, residual, count * rows.num_tasks)
        variance = latent + noise[inner]
        densities = -0.5 * ((residual[inner] - shift).square() / variance + (2 * math.pi * variance).log())
        densities = densities if further is None else densities + further[inner]
        if self.variance_power and densities.requires_grad:
            shares = (latent.detach() + own.detach()[inner]) ** self.variance_power
            shares = shares / shares.mean((0, -1), keepdim=True)
            densities = torch.lerp(densities.detach(), densities, shares)
        return densities.sum((0, -1))

    def _by_filtering(self, blocks: Blocks, index: Tensor, count: int) -> Tensor:
        """An inner row's prior comes from the sites of the earlier rows, as in assumed density filtering."""
        likelihood: Any = self.likelihood
        (mean, covariance, noise, targets), rows = blocks, index[:, -count:].flatten()
        shift, variance = conditionals(covariance, noise, targets - mean, count)
        prior = Normal((mean[:, -count:] + shift).view(1, -1), variance.clamp_min(1e-12).view(1, -1))
        evidence, weights, sites = likelihood.at(rows)
        value, better = assimilate(prior, evidence, weights, sites)
        self._improve(rows, sites, better)
        return value.sum()

    def _by_propagation(self, blocks: Blocks, index: Tensor, count: int) -> Tensor:
        """The evidence of each block over that of its outer rows.

        Filtering would overfit labels: unlike a count's site, a label's holds much of what its neighbours observed.
        """
        likelihood: Any = self.likelihood
        size, outer = index.size(1), index.size(1) - count
        covariance, mean = blocks.covariance.view(len(index), -1, size, size), blocks.mean.view(len(index), -1, size)
        evidence, weights, sites = likelihood.at(index.flatten())
        value, better = propagate(covariance, mean.double(), evidence, weights, sites)
        if outer:
            prior = covariance[..., :outer, :outer], mean[..., :outer].double()
            value = value - propagate(*prior, *likelihood.at(index[:, :outer].flatten()))[0]
        self._improve(index.flatten(), sites, better)
        return value

    def _improve(self, rows: Tensor, sites: Sites, better: Sites) -> None:
        if self.model.training and torch.is_grad_enabled():
            self.likelihood.move(rows, sites, better)
