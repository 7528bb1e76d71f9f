"""Predictions that average over draws."""

from .frozen import Frozen, freeze, predict
from .prediction import Prediction

__all__ = ["Frozen", "Prediction", "freeze", "predict"]
