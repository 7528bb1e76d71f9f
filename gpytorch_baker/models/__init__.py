"""Ready-made GPs."""

from .dklbn import DKLBN
from .exact_dklbn import ExactDKLBN
from .low_rank_gp import LowRankGP
from .nearest_neighbor_gp import NearestNeighborGP

__all__ = ["DKLBN", "ExactDKLBN", "LowRankGP", "NearestNeighborGP"]
