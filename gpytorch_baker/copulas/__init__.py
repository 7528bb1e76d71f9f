"""Bivariate copulas, as torch distributions on the unit square."""

from .copula import Copula
from .gaussian import GaussianCopula
from .independence import IndependenceCopula

__all__ = ["Copula", "GaussianCopula", "IndependenceCopula"]

FAMILIES: dict[str, type[Copula]] = {"gaussian": GaussianCopula, "independence": IndependenceCopula}
