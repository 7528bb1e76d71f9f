"""How a bridge's KL enters GPyTorch's objectives exactly once.

A registered prior is the only hook that every stock objective adds with the same sign and scale, but GPyTorch reads a
prior once for each path to its module. An objective reads the added loss terms first, and each only once. So an added
term of value zero marks the start of an evaluation, and only the first read of the prior after it gives the KL.

The record of an evaluation belongs to its thread, and the next evaluation starts a new one. No module holds any of it.
"""

import math
import threading
from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from gpytorch.mlls import AddedLossTerm
from gpytorch.priors import NormalPrior, Prior
from torch import Tensor, nn

from .._utils.host import distinct_priors, is_plain_normal, is_under_pyro
from .distribution import PairDistribution


class _Evaluation(threading.local):
    """The objective that this thread is evaluating: the ``id`` of each term that it has read, and of each bridge."""

    def __init__(self) -> None:
        self.terms: set[int] = set()
        self.counted: set[int] = set()
        self.has_read_priors = self.is_pyro = False

    def note_pyro(self) -> None:
        """Pyro reads the priors first, so there the first of them marks the start."""
        if not self.is_pyro:
            excluded = set() if self.has_read_priors else self.counted  # by an ELBO that runs under Pyro
            self.__init__()  # type: ignore[misc]
            self.is_pyro, self.counted = True, excluded

    def note(self, term: AddedLossTerm | None) -> None:
        if self.has_read_priors or id(term) in self.terms:
            self.__init__()  # type: ignore[misc]
        if term is not None:
            self.terms.add(id(term))


_evaluation = _Evaluation()


class KLMarker(AddedLossTerm):
    """An added loss term of value zero, by which a module learns that an objective is being evaluated."""

    holds_no_graph = True

    def loss(self, *params: Any) -> float:
        _evaluation.note(self)
        return 0.0


class KLPrior(Prior):
    """A prior whose log density is minus its argument. Samplers of priors, such as BoTorch's, get zeros."""

    arg_constraints: dict[str, Any] = {}

    def __init__(self) -> None:
        super().__init__(validate_args=False)

    def log_prob(self, x: Tensor) -> Tensor:
        return -x

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.zeros(tuple(sample_shape))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Prior:
        """For ``pyro_sample_from_prior``, whose samplers need a proper density. Its sample is ignored."""
        return NormalPrior(0.0, 1.0)

    def __repr__(self) -> str:
        return "KLPrior()"


def log_prior(owner: gpytorch.Module) -> Tensor | float:
    """The log density of the hyperparameters in ``owner``, without the bridges' KL."""
    terms = (p.log_prob(read(module)) for module, p, read in distinct_priors(owner) if not isinstance(p, KLPrior))
    return sum(term.sum() for term in terms)


class Penalty:
    """The KL of a model's bridges minus the log density of its hyperparameters, with each counted once.

    It has ``batch_shape``. The members of the batch share evenly what is not their own.
    """

    def __init__(self, model: nn.Module, batch_shape: torch.Size) -> None:
        priors = [each for each in distinct_priors(model) if not isinstance(each[1], KLPrior)]
        self.normals = [each for each in priors if not batch_shape and is_plain_normal(each[1])]
        self.priors = [each for each in priors if each not in self.normals]
        self.bridges: list[Any] = [part for part in model.modules() if isinstance(part, PairDistribution)]
        self.batch_shape = batch_shape

    def _of_normals(self) -> Tensor:
        """All at once, since each small operation on a parameter costs as much as a large one."""
        parts = [torch.broadcast_tensors(prior.loc, prior.scale) for _, prior, _ in self.normals]
        gaps = [read(module) - loc for (module, _, read), (loc, _) in zip(self.normals, parts, strict=True)]
        scale = torch.cat([scale.expand_as(gap).flatten() for gap, (_, scale) in zip(gaps, parts, strict=True)])
        scores = torch.cat([gap.flatten() for gap in gaps]) / scale
        return torch.addcmul(scale.log() + math.log(2 * math.pi) / 2, scores, scores, value=0.5)

    def __call__(self) -> Tensor:
        values = ((prior, read(module)) for module, prior, read in self.priors)
        terms = [-prior.log_prob(value).to(value.device) for prior, value in values]  # some priors stay on the CPU
        terms += [bridge.kl_weight * bridge.kl_divergence() for bridge in self.bridges]
        terms += [self._of_normals()] if self.normals else []
        shape = self.batch_shape
        if not terms:
            return torch.zeros(())
        if not shape:
            return torch.cat([term.flatten() for term in terms]).sum()
        own = (
            t.reshape(*shape, -1).sum(-1) if t.shape[: len(shape)] == shape else t.sum() / shape.numel() for t in terms
        )
        return torch.stack([term.expand(shape) for term in own]).sum(0)


def add_to_objectives(module: Any, marker: KLMarker | None = None) -> None:
    """Make GPyTorch's objectives count the KL of a bridge; or, for a strategy, make them read its ``marker``."""
    module.register_added_loss_term("kl_marker")
    module.update_added_loss_term("kl_marker", marker or KLMarker())
    module.register_prior("kl_prior", KLPrior(), uncounted_kl if marker is None else no_kl, ignore_sample)


def add_likelihood_to_objectives(likelihood: Any) -> None:
    """Make the objectives count the bridges in a likelihood too, which calls :func:`start_evaluation` when it runs.

    An ELBO reads the priors of its likelihood, but the added loss terms of its model only.
    """
    likelihood.register_prior("kl_prior", KLPrior(), kl_outside_model, ignore_sample)


def start_evaluation() -> None:
    """Forget an objective whose priors have been read."""
    _evaluation.note(None)


def exclude_from_objective(bridge: nn.Module) -> None:
    """Note that the objective which is being evaluated has the KL of ``bridge`` already."""
    start_evaluation()
    _evaluation.counted.add(id(bridge))


def uncounted_kl(bridge: Any) -> Tensor:
    if is_under_pyro():
        _evaluation.note_pyro()
    _evaluation.has_read_priors = True
    if not _is_evaluated(bridge) or id(bridge) in _evaluation.counted:
        return bridge.noise.new_zeros(bridge.batch_shape)
    _evaluation.counted.add(id(bridge))
    return bridge.kl_weight * bridge.kl_divergence()


def kl_outside_model(likelihood: nn.Module) -> Tensor:
    if is_under_pyro():
        _evaluation.note_pyro()
    _evaluation.has_read_priors = True
    held: list[Any] = [module for module in likelihood.modules() if isinstance(module, PairDistribution)]
    terms = [bridge.kl_weight * bridge.kl_divergence() for bridge in held if not _is_evaluated(bridge)]
    return sum(terms, held[0].noise.new_zeros(held[0].batch_shape))


def _is_evaluated(bridge: Any) -> bool:
    return _evaluation.is_pyro or any(id(marker) in _evaluation.terms for marker in bridge.added_loss_terms())


def no_kl(module: nn.Module) -> Tensor:
    _evaluation.has_read_priors = True
    return next(module.parameters()).new_zeros(())


def ignore_sample(module: nn.Module, value: Any) -> None:
    """BoTorch restarts a fit by setting each prior's target to a sample, and raises if it cannot."""
