"""Variational strategies that add the KL divergence of the frequencies to the ELBO."""

from .strategies import CopulaIndependentMultitaskVariationalStrategy, CopulaVariationalStrategy

__all__ = ["CopulaIndependentMultitaskVariationalStrategy", "CopulaVariationalStrategy"]
