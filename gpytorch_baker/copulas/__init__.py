"""Bivariate copulas, as torch distributions on the unit square."""

from .ali_mikhail_haq import AliMikhailHaqCopula
from .clayton import ClaytonCopula
from .copula import Copula
from .frank import FrankCopula
from .gaussian import GaussianCopula
from .gumbel import GumbelCopula
from .independence import IndependenceCopula

__all__ = [
    "AliMikhailHaqCopula",
    "ClaytonCopula",
    "Copula",
    "FrankCopula",
    "GaussianCopula",
    "GumbelCopula",
    "IndependenceCopula",
]

FAMILIES: dict[str, type[Copula]] = {
    "gaussian": GaussianCopula,
    "clayton": ClaytonCopula,
    "frank": FrankCopula,
    "gumbel": GumbelCopula,
    "amh": AliMikhailHaqCopula,
    "independence": IndependenceCopula,
}
