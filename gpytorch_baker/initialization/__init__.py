"""A start for any model that fits the scale of its data."""

from .initialize import initialize_from_data

__all__ = ["initialize_from_data"]
