"""Variational strategies that add the KL divergence of the frequencies to the ELBO."""

from .strategies import (
    CopulaIndependentMultitaskVariationalStrategy,
    CopulaLMCVariationalStrategy,
    CopulaUnwhitenedVariationalStrategy,
    CopulaVariationalStrategy,
)
from .weight_space import CopulaWeightSpaceVariationalStrategy

__all__ = [
    "CopulaIndependentMultitaskVariationalStrategy",
    "CopulaLMCVariationalStrategy",
    "CopulaUnwhitenedVariationalStrategy",
    "CopulaVariationalStrategy",
    "CopulaWeightSpaceVariationalStrategy",
]
