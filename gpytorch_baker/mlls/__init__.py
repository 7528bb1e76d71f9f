"""Objectives. Like GPyTorch's, they are per data point and are maximized."""

from .monte_carlo import MonteCarloObjective
from .network_elbo import NetworkELBO
from .streaming import StreamingMarginalLogLikelihood
from .vecchia import VecchiaMarginalLogLikelihood

__all__ = ["MonteCarloObjective", "NetworkELBO", "StreamingMarginalLogLikelihood", "VecchiaMarginalLogLikelihood"]
