"""All draws of a frozen dense GP in one pass, with the fields at the training rows computed once."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.host import replicate
from .._utils.precision import full_precision
from ..bridge import Bridge
from ..draws import random_modules
from ..kernels.terms import Term, covariance_of_terms, terms_of
from ..likelihoods import HeteroskedasticLikelihood
from ..models import FieldGP, NearestNeighborGP
from ..models.field_gp import StandardizedMean
from ..models.field_mean import FieldMean
from ..nn.field import BaKerField, sharing_field_values
from ..posteriors.exact import DensePosterior
from ..prediction import Frozen
from .gp_learners import DenseGP
from .missing import Outputs

CHUNK_ENTRIES = 2**21  # of the covariances of some test rows with the training rows, under all draws


class StackedDraws:
    """Gives what ``frozen.predict`` does. Its tensors begin with the dimensions of the draws and of the outputs."""

    def __init__(self, frozen: Frozen) -> None:
        self.conditionals: list[Any] = [posterior.conditional for posterior in frozen.posteriors]
        copies = _copies(frozen)
        both = replicate(copies[-1], share_tensors=True)
        self.model, self.has_noise_field = both[0], isinstance(both[1], HeteroskedasticLikelihood)
        self.likelihood = both[1]
        for name, bridge in both.named_modules():
            if isinstance(bridge, Bridge) and bridge.is_random:
                noise = torch.stack([copy.get_submodule(name).noise for copy in copies])
                bridge.set_draw(noise if bridge.batch_shape else noise.unsqueeze(1))
        with sharing_field_values():
            self.known = terms_of(self.model.covar_module, self.model.train_inputs[0])

    @classmethod
    @torch.no_grad()
    @full_precision()
    def of(cls, frozen: Frozen) -> "StackedDraws | None":
        """None unless the model is a dense GP in which only fields are random, and those act on each row alone."""
        first = frozen.posteriors[0]
        if not (isinstance(first, DensePosterior) and type(first.model) in (DenseGP, FieldGP, NearestNeighborGP)):
            return None
        model, both = first.model, _copies(frozen)[0]
        fields = nn.ModuleList(part for part in both.modules() if isinstance(part, BaKerField))
        others = [term.base for term in terms_of(model.covar_module, model.train_inputs[0][:1])]
        others += [] if type(model.mean_module) in (FieldMean, StandardizedMean) else [model.mean_module]
        is_any_random = any(random_modules(part) for part in others if isinstance(part, nn.Module))
        if is_any_random or set(random_modules(both)) != set(random_modules(fields)):
            return None
        stacked = cls(frozen)  # a kernel of the user's, behind a warp, might not take a batch of inputs
        return (
            stacked
            if all(not isinstance(term.base, nn.Module) or term.points.dim() == 2 for term in stacked.known)
            else None
        )

    @functools.cached_property
    def _weights(self) -> Tensor:
        """The solution of each draw's linear system: ``K x T x 1 x n``."""
        weights = torch.stack([each.path_weights(torch.zeros_like(each.white)) for each in self.conditionals])
        return weights.view(len(weights), -1, 1, weights.size(-2))

    def _chunks(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.to(self._weights.device).split(max(CHUNK_ENTRIES // self._weights.numel(), 32))

    def _mean(self, x: Tensor) -> tuple[Tensor, Tensor, list[Term]]:
        """Also the covariance with the training rows, and the terms of ``x``."""
        terms = terms_of(self.model.covar_module, x)
        cross = covariance_of_terms(terms, self.known)
        return self.model.mean_module(x) + (cross @ self._weights.mT)[..., 0], cross, terms

    @full_precision()
    def mean(self, x: Tensor) -> Tensor:
        """That of the mixture, ``n x T``, with no solve."""
        means = []
        for rows in self._chunks(x):
            with sharing_field_values():
                means.append(self._mean(rows)[0].mean(0).mT)
        return torch.cat(means).cpu()

    @full_precision()
    def __call__(self, x: Tensor) -> Outputs:
        return Outputs(*(torch.cat(parts, -1).mT.cpu() for parts in zip(*map(self._run, self._chunks(x)), strict=True)))

    @sharing_field_values()
    def _run(self, x: Tensor) -> tuple[Tensor, ...]:
        mean, cross, terms = self._mean(x)
        pairs = zip(self.conditionals, cross.expand(*mean.shape, -1), strict=True)
        explained = torch.stack([conditional.whiten(own.mT).square().sum(-2) for conditional, own in pairs])
        variance = sum(term.variance() for term in terms) - explained
        noise = self.likelihood.noise_at(x) if self.has_noise_field else mean.new_zeros(())
        return mean, variance.clamp_min(0), noise.expand_as(mean)


def _copies(frozen: Frozen) -> list[Any]:
    """The model and its noise field under each draw."""
    noises: Any = (
        frozen.likelihood if isinstance(frozen.likelihood, nn.ModuleList) else [frozen.likelihood] * frozen.num_draws
    )
    models: list[Any] = [posterior.model for posterior in frozen.posteriors]
    return [nn.ModuleList(pair) for pair in zip(models, noises, strict=True)]
