"""Posteriors: a model under one draw, conditioned on its data."""

from ..linalg.moments import Moments
from .choice import posterior_of
from .exact import DensePosterior, WeightPosterior
from .model import ModelPosterior
from .neighbors import NeighborPosterior
from .posterior import Posterior
from .variational import InducingPosterior

__all__ = [
    "DensePosterior",
    "InducingPosterior",
    "ModelPosterior",
    "Moments",
    "NeighborPosterior",
    "Posterior",
    "WeightPosterior",
    "posterior_of",
]
