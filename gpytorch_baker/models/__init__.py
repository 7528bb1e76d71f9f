"""Ready-made GPs."""

from .dklbn import DKLBN
from .exact_dklbn import ExactDKLBN
from .field_gp import FieldGP
from .low_rank_gp import LowRankGP
from .nearest_neighbor_gp import NearestNeighborGP

__all__ = ["DKLBN", "ExactDKLBN", "FieldGP", "LowRankGP", "NearestNeighborGP"]
