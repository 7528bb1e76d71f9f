"""Experiments behind the figures in the docs. Run them from the repository's root: ``python -m benchmarks NAME``."""
