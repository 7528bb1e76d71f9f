"""Expectation propagation over all rows, with the parameters as they are."""

from typing import Any

import torch
from torch import Tensor

from .._utils.seeds import permutation
from ..bridge.bridge import at_medians
from ..likelihoods.propagation import Normal, assimilate, propagate
from ..mlls.training_rows import TrainingRows
from ..models import NearestNeighborGP
from ..nn.field import sharing_field_values
from ..posteriors.exact import require_dense_memory
from ..posteriors.neighborhoods import Neighborhoods, distinct, gather

DENSE_SWEEPS, MAX_SWEEPS = 1, 40  # over all rows, and on neighbours over those that have not settled
SETTLED = 0.1  # a site has converged if its row's posterior mean moves by fewer standard deviations than this
NUM_NEAREST = 4
CHUNK_ROWS = 512


@torch.no_grad()
def settle_sites(model: Any) -> None:
    """In training the sites were fitted to other parameters, and maybe to blocks. Fit them to the model's posterior."""
    with at_medians(model):
        (_on_neighbors if isinstance(model, NearestNeighborGP) and not model.is_exact else _on_all_rows)(model)
    model.set_train_data(targets=model.likelihood.targets)


def _on_all_rows(model: Any) -> None:
    likelihood, device = model.likelihood, model.train_targets.device
    require_dense_memory(model.train_targets.shape, device)
    rows = torch.arange(model.train_targets.size(-1), device=device)
    mean, covariance, *_ = TrainingRows(model).blocks(rows[None])
    for _ in range(DENSE_SWEEPS):
        evidence, weights, sites = likelihood.at(rows)
        likelihood.move(rows, sites, propagate(covariance[0], mean[0].double(), evidence, weights, sites)[1])


def _on_neighbors(model: NearestNeighborGP) -> None:
    x, kernel = model.train_inputs[0], model.covar_module
    members = kernel.batch_shape or torch.Size([1] * (model.train_targets.dim() - 1))  # a shared kernel has one search
    search, unsettled = Neighborhoods(kernel, x, members, may_scan=True), torch.arange(len(x), device=x.device)
    for _ in range(MAX_SWEEPS):
        chunks = unsettled[permutation(len(unsettled))].split(CHUNK_ROWS)
        unsettled = torch.cat([_settle(model, rows, search) for rows in chunks]).unique()
        if not len(unsettled):
            break


def _settle(model: Any, rows: Tensor, search: Neighborhoods) -> Tensor:
    """Update sites given earlier and later neighbours. Returns the rows that moved, and the nearest few of each."""
    x, likelihood = model.train_inputs[0], model.likelihood
    near = search.of_points(model.covar_module, x[rows], model.num_neighbors)
    own = rows.view(-1, *[1] * (near.dim() - 1))
    used, places = distinct(torch.cat([near.clamp_min(0), own.expand(*near.shape[:-1], 1)], -1))
    with sharing_field_values():
        blocks = model.row_prior(x[used]).take(places)
    values = gather(likelihood.targets, near), gather(likelihood.noise, near)
    mean, variance = (part.view(len(rows), -1).mT for part in blocks.of_last(*values, (near >= 0) & (near != own)))
    prior, (evidence, weights, sites) = Normal(mean, variance.clamp_min(1e-12)), likelihood.at(rows)
    likelihood.move(rows, sites, better := assimilate(prior, evidence, weights, sites, are_coupled=True)[1])
    old, new = prior.times(*sites), prior.times(*better)
    has_moved = ((new.mean - old.mean).square() > SETTLED**2 * new.variance).any(0)
    return torch.cat([rows[has_moved], near[has_moved][..., :NUM_NEAREST].flatten().clamp_min(0)])
