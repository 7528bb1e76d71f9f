"""Networks whose weights, or whose batch-norm statistics, are random."""

from .backbone import parameter_groups
from .extractor import BatchNormExtractor
from .field import BaKerField
from .layers import BaKerConv2d, BaKerLinear
from .networks import BaKerNet
from .sequences import pad_sequences
from .statistics import collect_statistics
from .tempering import temper

__all__ = [
    "BaKerConv2d",
    "BaKerField",
    "BaKerLinear",
    "BaKerNet",
    "BatchNormExtractor",
    "collect_statistics",
    "pad_sequences",
    "parameter_groups",
    "temper",
]
