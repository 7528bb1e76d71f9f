"""Random kernels for GPyTorch: BaKer-Nets' copula kernels and batch-normalized deep kernels (DKL-BN)."""

from . import copulas, distributed, kernels, likelihoods, mlls, models, nn, posteriors, settings, variational
from ._utils.moved import add_former_modules
from .bridge import kl_divergence
from .draws import redraw
from .initialization import initialize_from_data
from .prediction import Frozen, NoveltyScore, Prediction, freeze, predict

__version__ = "0.2.1"

add_former_modules()

__all__ = [
    "Frozen",
    "NoveltyScore",
    "Prediction",
    "copulas",
    "distributed",
    "freeze",
    "initialize_from_data",
    "kernels",
    "kl_divergence",
    "likelihoods",
    "mlls",
    "models",
    "nn",
    "posteriors",
    "predict",
    "redraw",
    "settings",
    "variational",
]
