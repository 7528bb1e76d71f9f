"""The likelihoods of a list of independent models."""

import functools
from typing import Any

import torch
from gpytorch.likelihoods import LikelihoodList
from torch import Tensor

from .._utils.host import GaussianLikelihoodBase
from ..linalg.moments import Moments
from .gaussian import Gaussian
from .observations import observation_model, observation_model_type, register_observation_model


@register_observation_model(LikelihoodList)
class GaussianList(Gaussian):
    """Each output has a Gaussian likelihood of its own. The option ``noise`` has a column for each."""

    def check(self) -> None:
        members, (mean, variance, _) = self.likelihood.likelihoods, self.latent
        if not all(isinstance(member, GaussianLikelihoodBase) for member in members):
            raise TypeError("A model list needs Gaussian likelihoods. Pass the members of this one one at a time.")
        self.require_outputs(len(members))
        known = self._known_noise(self.options["noise"]) if "noise" in self.options else None
        self.parts: list[Any] = [
            observation_model(
                member,
                Moments(mean[..., t, None], variance[..., t, None]),
                self.inputs[t : t + 1] if len(self.inputs) == len(members) else self.inputs,
                **({} if known is None else {"noise": known[..., t, t]}),
            )
            for t, member in enumerate(members)
        ]

    @classmethod
    def reads_inputs(cls, likelihood: Any) -> bool:
        return any(observation_model_type(member).reads_inputs(member) for member in likelihood.likelihoods)

    @functools.cached_property
    def noise(self) -> Tensor:
        return torch.cat(torch.broadcast_tensors(*(part.noise[..., 0] for part in self.parts)), -1).diag_embed()
