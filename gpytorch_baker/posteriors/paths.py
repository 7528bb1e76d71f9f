r"""Sample paths of a posterior, by Matheron's rule (Wilson et al., 2020).

.. math:: f(x) = \mu(x) + g(x) + k(x, X) (K + \Sigma)^{-1} (y - \mu(X) - g(X) - \epsilon), \qquad g = \Phi w

The prior :math:`g` has 1,024 random features, and the correction for the data is exact.
Values here are ``... x nT x S``, for ``S`` paths.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._utils.seeds import new_seed
from ..kernels.random_features import NoFeaturesError, RandomFeatures
from ..linalg.dense import Conditional
from .prior import KernelCovariance, PriorCovariance

GROUP_SIZE = 16

Paths = Callable[..., Tensor]


def standard_normal(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(*shape, dtype=torch.float64, device="cpu", generator=generator).to(like)


class PriorPaths:
    """The :math:`g` of ``count`` paths. Each ``GROUP_SIZE`` have their own features, whose error thus averages out.

    :param batch_shape: That of the posterior, whose members get independent paths.
    """

    def __init__(
        self, covariance: PriorCovariance, batch_shape: Sequence[int], count: int, generator: torch.Generator
    ) -> None:
        if not isinstance(covariance, KernelCovariance):
            raise NoFeaturesError("Sample paths need a GP whose forward returns kernel(x) of one kernel.")
        batch_shape = (*batch_shape, *[covariance.num_outputs] * covariance.is_batch)
        self.groups = []
        for group in range(math.ceil(count / GROUP_SIZE)):
            features = RandomFeatures(covariance.kernel, new_seed(generator))
            example = features(covariance.points[..., :1, :])
            shape = (*batch_shape, example.size(-1), min(GROUP_SIZE, count - group * GROUP_SIZE))
            self.groups.append((features, standard_normal(shape, example, generator)))

    def __call__(self, covariance: Any) -> Tensor:
        """At the points of this ``KernelCovariance``."""
        values = torch.cat([features(covariance.points) @ weights for features, weights in self.groups], -1)
        return values.transpose(-3, -2).flatten(-3, -2) if covariance.is_batch else values


class MatheronPaths:
    """:param prior: Maps inputs to their ``JointPrior`` with the known points.

    :param conditional: Its ``white`` may have a column for each path.
    :param known: The prior at the known points.
    :param noise: Samples of their noise.
    """

    def __init__(
        self,
        prior: Callable[..., Any],
        conditional: Conditional,
        known: PriorCovariance,
        noise: Tensor,
        generator: torch.Generator,
    ) -> None:
        self.prior, self.paths = prior, PriorPaths(known, noise.shape[:-2], noise.size(-1), generator)
        self.weights = conditional.path_weights(self.paths(known) + noise)

    def __call__(self, *inputs: Tensor) -> Tensor:
        mean, cross, covariance = self.prior(*inputs)
        return mean.unsqueeze(-1) + self.paths(covariance) + (cross.mT.double() @ self.weights).to(mean)


class WeightPaths:
    """Of a GP with finitely many features, which are exact.

    :param prior: Maps inputs to the prior's mean and features.
    :param weights: Samples of the features' weights, ``... x F x S``.
    """

    def __init__(self, prior: Callable[..., tuple[Tensor, Tensor]], weights: Tensor) -> None:
        self.prior, self.weights = prior, weights

    def __call__(self, *inputs: Tensor) -> Tensor:
        mean, features = self.prior(*inputs)
        return mean.unsqueeze(-1) + (features.to(self.weights) @ self.weights).to(mean)
