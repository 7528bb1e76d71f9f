"""Likelihoods, and the observation models through which this package reads any likelihood."""

from . import classes, gaussian, lists
from .heteroskedastic import HeteroskedasticLikelihood
from .observations import ObservationModel, observation_model, register_observation_model
from .softmax import SoftmaxLikelihood

__all__ = [
    "HeteroskedasticLikelihood",
    "ObservationModel",
    "SoftmaxLikelihood",
    "classes",
    "gaussian",
    "lists",
    "observation_model",
    "register_observation_model",
]
