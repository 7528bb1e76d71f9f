"""Likelihoods, and the observation models through which this package reads any likelihood."""

from . import classes, gaussian, lists
from .heteroskedastic import HeteroskedasticLikelihood
from .multinomial_probit import MultinomialProbitLikelihood
from .named import NegativeBinomial, Poisson
from .noise_shape import NoiseShape, ShapedNoise
from .observations import ObservationModel, observation_model, register_observation_model
from .sites import GaussianSites
from .softmax import SoftmaxLikelihood

__all__ = [
    "GaussianSites",
    "HeteroskedasticLikelihood",
    "MultinomialProbitLikelihood",
    "NegativeBinomial",
    "NoiseShape",
    "ObservationModel",
    "Poisson",
    "ShapedNoise",
    "SoftmaxLikelihood",
    "classes",
    "gaussian",
    "lists",
    "observation_model",
    "register_observation_model",
]
