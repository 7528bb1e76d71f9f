"""Both papers' experiments, and a study of novelty: ``python -m benchmarks.papers --help``."""
