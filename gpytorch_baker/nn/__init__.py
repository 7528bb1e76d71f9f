"""Networks whose weights, or whose batch-norm statistics, are random."""

from .extractor import BatchNormExtractor
from .statistics import collect_statistics

__all__ = ["BatchNormExtractor", "collect_statistics"]
