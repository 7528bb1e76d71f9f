"""Ready-made GPs."""

from .dklbn import DKLBN

__all__ = ["DKLBN"]
