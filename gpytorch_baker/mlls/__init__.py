"""Objectives. Like GPyTorch's, they are per data point and are maximized."""

from .block_likelihood import BlockMarginalLogLikelihood
from .monte_carlo import MonteCarloObjective
from .network_elbo import NetworkELBO
from .streaming import StreamingMarginalLogLikelihood
from .vecchia import VecchiaMarginalLogLikelihood

__all__ = [
    "BlockMarginalLogLikelihood",
    "MonteCarloObjective",
    "NetworkELBO",
    "StreamingMarginalLogLikelihood",
    "VecchiaMarginalLogLikelihood",
]
