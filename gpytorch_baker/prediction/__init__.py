"""Predictions that average over draws."""

from .frozen import Frozen, freeze, predict
from .novelty import NoveltyScore
from .prediction import Prediction

__all__ = ["Frozen", "NoveltyScore", "Prediction", "freeze", "predict"]
