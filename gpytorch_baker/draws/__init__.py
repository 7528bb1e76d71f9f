"""Draws: samples of a model's random weights, and the rules for when they change."""

from .module import Draw, RandomModule, random_modules, redraw
from .sets import DrawSet, count_draws, held_copy, stored_draws

__all__ = [
    "Draw",
    "DrawSet",
    "RandomModule",
    "count_draws",
    "held_copy",
    "random_modules",
    "redraw",
    "stored_draws",
]
