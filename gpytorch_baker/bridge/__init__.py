"""The prior-posterior bridge of BaKer-Nets: a variational distribution over pairs of frequencies."""

from .bridge import Bridge, bridges, kl_divergence
from .distribution import POSTERIORS, KLTerms

__all__ = ["POSTERIORS", "Bridge", "KLTerms", "bridges", "kl_divergence"]
