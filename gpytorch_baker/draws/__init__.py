"""Draws: samples of a model's random weights, and the rules for when they change."""

from .module import STATE_FORMAT, Draw, RandomModule, check_format, random_modules, redraw
from .sets import DrawSet, count_draws, held_copy, stored_draws

__all__ = [
    "STATE_FORMAT",
    "Draw",
    "DrawSet",
    "RandomModule",
    "check_format",
    "count_draws",
    "held_copy",
    "random_modules",
    "redraw",
    "stored_draws",
]
