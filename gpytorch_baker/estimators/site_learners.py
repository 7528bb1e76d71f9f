"""GPs with a likelihood that is not Gaussian, by expectation propagation. The fitted model is a regression on sites."""

from collections.abc import Sequence

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from gpytorch.means import ConstantMean, Mean
from torch import Tensor

from ..kernels.terms import Term, covariance_of_terms, terms_of
from ..nn.field import sharing_field_values
from ..posteriors.neighborhoods import Neighborhoods, distinct
from .gp_learners import NUM_NEIGHBORS, Dense, DenseGP, OnNeighbors, fixed_noise, neighbor_gp
from .learner import Learner
from .likelihoods import batch_of
from .propagation import Evidence, Normal, Sites, assimilate, evidence_of, propagate
from .rows import Rows

DAMPING = 0.6
FIRST_VARIANCE, FIRST_UPDATES = 9.0, 8  # the first sites are those of rows that are independent, with this variance
FINAL_SWEEPS, MAX_SWEEPS = 3, 40  # over all rows, and on neighbours over those that have not settled
SETTLED = 0.1  # a site has converged if its row's posterior mean moves by fewer standard deviations than this
NUM_NEAREST = 4
CHUNK_ROWS = 512
MAX_FLOAT32_CONDITION = 1e5


@torch.no_grad()
def first_sites(rows: Rows, likelihood: Likelihood) -> tuple[Sites, Tensor]:
    """Sites to start from, and the latent values that they imply, ``n x T``."""
    parts = []
    for index in torch.arange(rows.size).split(16 * CHUNK_ROWS):
        zeros, chunk = rows.x.new_zeros(rows.num_outputs, len(index)), rows.take(index)
        prior, sites = Normal(zeros, zeros + FIRST_VARIANCE), Sites(zeros + 1 / FIRST_VARIANCE, zeros)
        for _ in range(FIRST_UPDATES):
            sites = assimilate(prior, evidence_of(likelihood, chunk.y.flatten()), zeros[0] + 1, sites)[1]
        parts.append([*(part * chunk.weight for part in sites), prior.times(*sites).mean])
    precision, shift, values = (torch.cat(part, -1) for part in zip(*parts, strict=True))
    return Sites(precision, shift), values.mT


class SiteLearner(Learner):
    """Keeps a site for each training row, and improves those of a batch whenever it scores that batch."""

    precision: Tensor
    shift: Tensor

    def __init__(self, model: torch.nn.Module, likelihood: Likelihood, sites: Sites) -> None:
        super().__init__(model, likelihood)
        self.register_buffer("precision", sites.precision)
        self.register_buffer("shift", sites.shift)

    def kl_weights(self, num_rows: int) -> Sequence[float]:
        return super().kl_weights(num_rows)[:1]

    def model_targets(self, y: Tensor) -> Tensor:
        return y.mT.squeeze(0)

    def propagate(self, batch: Rows, evidence: Evidence, sites: Sites) -> tuple[Tensor, Sites]:
        """The log likelihood of the batch, and better sites for it."""
        raise NotImplementedError

    def log_likelihood(self, batch: Rows) -> Tensor:
        evidence = evidence_of(self.likelihood, batch.y.flatten())
        with sharing_field_values():
            value, better = self.propagate(batch, evidence, self._sites(batch.position))
        self._move(batch.position, better)
        return value.sum()

    def _move(self, positions: Tensor, better: Sites) -> None:
        moved = map(torch.lerp, self._sites(positions), better, [DAMPING] * 2)
        self.precision[:, positions], self.shift[:, positions] = moved

    def _sites(self, positions: Tensor) -> Sites:
        return Sites(self.precision[:, positions], self.shift[:, positions])

    def _regress_on_sites(self, rows: Rows) -> None:
        precision, shift = (part.squeeze(0) for part in self._sites(rows.position))
        self.model.set_train_data(rows.x, shift / precision, strict=False)
        self.model.likelihood = fixed_noise(1 / precision)


class DenseSites(SiteLearner, Dense):
    """One sweep of expectation propagation for each step."""

    learning_rate = 0.15

    def __init__(self, rows: Rows, kernel: Kernel, mean: Mean | None, likelihood: Likelihood, sites: Sites) -> None:
        super().__init__(DenseGP(rows.x, sites.shift, GaussianLikelihood(), kernel, mean), likelihood, sites)

    def propagate(self, batch: Rows, evidence: Evidence, sites: Sites) -> tuple[Tensor, Sites]:
        terms = terms_of(self.model.covar_module, batch.x)
        if torch.is_grad_enabled() and batch.num_classes and _suits_float32(terms, sites):
            terms = [term.map(Tensor.float) for term in terms]
        return propagate(covariance_of_terms(terms), self.model.mean_module(batch.x), evidence, batch.weight, sites)

    def condition(self, rows: Rows) -> None:
        rows = rows.to(self.device)
        for _ in range(FINAL_SWEEPS):  # so far the sites were fitted to other parameters, and maybe to subsets
            self.log_likelihood(rows)
        self._regress_on_sites(rows)


@torch.no_grad()
def _suits_float32(terms: list[Term], sites: Sites) -> bool:
    """Whether the kernel is smooth, and the matrix so well conditioned that float32 gives a good gradient."""
    if not all(isinstance(term.base, float) and term.base > 1 for term in terms):
        return False
    spread = sum(term.variance() * (1 + term.points.var(-2).sum(-1, keepdim=True)) for term in terms)
    return bool((spread * sites.precision).sum(-1).max() < MAX_FLOAT32_CONDITION)


class NeighborSites(SiteLearner, OnNeighbors):
    """In training a row's prior comes from its earlier neighbours, as in assumed density filtering."""

    def __init__(self, rows: Rows, kernel: Kernel, mean: Mean | None, likelihood: Likelihood, sites: Sites) -> None:
        mean = ConstantMean(batch_shape=batch_of(rows.num_outputs)) if mean is None else mean
        model = neighbor_gp(rows.x, sites.shift.squeeze(0), GaussianLikelihood(), kernel, mean)
        super().__init__(model, likelihood, sites)
        self.register_buffer("index", rows.position.clone(), persistent=False)  # of each row in the model
        self.register_buffer("positions", rows.position.clone(), persistent=False)  # and the reverse

    def begin_stage(self, rows: Rows, is_final: bool = False) -> None:
        rows = rows.to(self.device)
        self.index[rows.position], self.positions = torch.arange(rows.size, device=self.device), rows.position
        self.model.set_train_data(rows.x, strict=False)

    @property
    def _members(self) -> torch.Size:
        """Classes that share their kernel share their neighbours and their covariances too."""
        return self.model.covar_module.batch_shape or torch.Size([1])

    def _prior(self, index: Tensor, neighbors: Tensor) -> Normal:
        """Of the model's rows ``index``, given the sites of their ``neighbors``."""
        rows = torch.cat([neighbors, index.view(-1, 1, 1).expand(-1, *self._members, 1)], -1)
        used, places = distinct(rows.clamp_min(0))
        prior = self.model.row_prior(self.model.train_inputs[0][used]).take(places)
        outputs, positions = torch.arange(len(self.shift), device=self.device).unsqueeze(-1), self.positions[neighbors]
        noise = 1 / self.precision[outputs, positions]
        mean, variance = prior.of_last(self.shift[outputs, positions] * noise, noise, neighbors >= 0)
        return Normal(mean.mT, variance.mT.clamp_min(1e-12))

    def propagate(self, batch: Rows, evidence: Evidence, sites: Sites) -> tuple[Tensor, Sites]:
        model, index, inputs = self.model, self.index[batch.position], self.model.train_inputs[0]
        neighbors = model.training_neighbors(model.covar_module, inputs, self._members, index, NUM_NEIGHBORS)
        return assimilate(self._prior(index, neighbors), evidence, batch.weight, sites)

    def condition(self, rows: Rows) -> None:
        self.begin_stage(rows := rows.to(self.device))
        search = Neighborhoods(self.model.covar_module, rows.x, self._members)
        unsettled = torch.arange(rows.size, device=self.device)
        for _ in range(MAX_SWEEPS):
            chunks = unsettled[torch.randperm(len(unsettled))].split(CHUNK_ROWS)
            unsettled = torch.cat([self._settle(rows.take(index), index, search) for index in chunks]).unique()
            if not len(unsettled):
                break
        self._regress_on_sites(rows)

    def _settle(self, batch: Rows, index: Tensor, search: Neighborhoods) -> Tensor:
        """Update sites given earlier and later neighbours. Returns the rows that moved, and the nearest few of each."""
        sites, evidence = self._sites(batch.position), evidence_of(self.likelihood, batch.y.flatten())
        neighbors = search.of_points(self.model.covar_module, batch.x, NUM_NEIGHBORS)
        with sharing_field_values():
            prior = self._prior(index, neighbors.where(neighbors != index.view(-1, 1, 1), -1))
        self._move(batch.position, better := assimilate(prior, evidence, batch.weight, sites, are_coupled=True)[1])
        old, new = prior.times(*sites), prior.times(*better)
        has_moved = ((new.mean - old.mean).square() > SETTLED**2 * new.variance).any(0)
        return torch.cat([index[has_moved], neighbors[has_moved][..., :NUM_NEAREST].flatten().clamp_min(0)])
