"""Ready-made GPs."""

from .dklbn import DKLBN
from .embedding_fit import EmbeddingFit
from .embedding_gp import EmbeddingGP
from .exact_dklbn import ExactDKLBN
from .field_gp import FieldGP
from .low_rank_gp import LowRankGP
from .nearest_neighbor_gp import NearestNeighborGP
from .sparse_gp import SparseGP
from .structural_gp import StructuralGP

__all__ = [
    "DKLBN",
    "EmbeddingFit",
    "EmbeddingGP",
    "ExactDKLBN",
    "FieldGP",
    "LowRankGP",
    "NearestNeighborGP",
    "SparseGP",
    "StructuralGP",
]
