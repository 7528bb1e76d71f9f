r"""The part of a neighbour model's kernel that is solved from all rows, in weight space.

.. math:: f(x) = \Phi(x) w + g(x), \qquad w \sim N(0, I)

:math:`\Phi` holds the features of the kernel's global terms. It also holds the projection of the local terms on a few
inducing rows, since a season that drifts, or a slow level, is no better known from near rows than a fixed one. The
covariance of :math:`g` is what that leaves of the local terms. So the model stays the same, and only :math:`g` is
approximated from neighbours: the full-scale Vecchia approximation.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.terms import Term, covariance_of_terms
from ..linalg.dense import join
from ..linalg.vecchia import noisy_factor
from .neighborhoods import RowPrior

NUM_INDUCING, MAX_INDUCED_DIMS = 128, 3  # so few rows cannot span a term of more dimensions
JITTER = 1e-7  # of the variance at an inducing row. It only moves a little of the kernel from one part to the other


class Split(NamedTuple):
    """Takes the terms at some rows apart.

    :param inducing: The local terms that are projected, at the inducing rows, by their places among all terms.
    :param factor: The Cholesky factor of their covariance there.
    """

    inducing: dict[int, Term]
    factor: Tensor | None = None

    @classmethod
    def of(cls, terms_at: Callable[[int], list[Term]], num_inducing: int | None) -> "Split | None":
        """None if nothing is global.

        :param terms_at: The terms at so many random rows.
        :param num_inducing: By default a kernel with a global term has some for its terms of few dimensions.
        """
        terms = terms_at(num_inducing or NUM_INDUCING)
        has_global = any(term.is_global for term in terms)
        if not all(term.is_pairwise for term in terms):  # a forward of the user's
            return None
        max_dims = math.inf if num_inducing else MAX_INDUCED_DIMS * (has_global and num_inducing is None)
        shared = {j: term for j, term in enumerate(terms) if term.base is not None and term.codes is None}
        inducing = {j: term for j, term in shared.items() if term.points.size(-1) <= max_dims}
        if not inducing:
            return cls({}) if has_global else None
        covariance = covariance_of_terms(list(inducing.values()))
        variance = covariance.diagonal(dim1=-1, dim2=-2)
        return cls(inducing, noisy_factor(covariance, JITTER * variance + torch.finfo(variance.dtype).tiny))

    def __call__(self, prior: RowPrior) -> RowPrior:
        """With the local terms first, and last one term that has all the features."""
        parts = [term.scaled_features() for term in prior.terms if term.is_global]
        if self.factor is not None:
            cross = covariance_of_terms([prior.terms[j] for j in self.inducing], list(self.inducing.values()))
            parts.append(torch.linalg.solve_triangular(self.factor.mT, cross, upper=True, left=False))
        local = [term for term in prior.terms if not term.is_global]
        return RowPrior(prior.mean, [*local, Term.of_features(join(parts, -1))])

    def local_covariance(self, terms: list[Term]) -> Tensor:
        """That of :math:`g`, from terms that have been taken apart."""
        local, features = terms[:-1], terms[-1].features
        assert features is not None
        if not local:
            return features.new_zeros(*features.shape[:-1], features.size(-2))
        covariance = covariance_of_terms(local)
        if self.factor is None:
            return covariance
        projection = features[..., -self.factor.size(-1) :]
        return covariance - projection @ projection.mT
