"""Starting and training an exact or a neighbour GP."""

from .fitting import fit

__all__ = ["fit"]
