"""Predictions that average over draws."""

from .freezing import freeze, predict
from .frozen import Frozen
from .novelty import NoveltyScore
from .prediction import Prediction

__all__ = ["Frozen", "NoveltyScore", "Prediction", "freeze", "predict"]
