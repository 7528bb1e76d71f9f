"""Random kernels for GPyTorch: BaKer-Nets' copula kernels and batch-normalized deep kernels (DKL-BN)."""

import warnings

import torch  # noqa: F401  # outside the block, which would drop the warning filters that it sets

with warnings.catch_warnings():  # linear_operator uses a deprecated part of torch, which a user cannot change
    warnings.filterwarnings("ignore", ".*torch.jit.script.* is deprecated")
    import linear_operator  # noqa: F401

from . import (
    _upgrade,  # noqa: F401  # so that what earlier releases stored opens
    copulas,
    distributed,
    kernels,
    likelihoods,
    mlls,
    models,
    nn,
    posteriors,
    settings,
    variational,
)
from .bridge import kl_divergence
from .draws import redraw
from .initialization import initialize_from_data
from .prediction import Frozen, NoveltyScore, Prediction, freeze, predict
from .training import fit

__version__ = "0.4.0"

__all__ = [
    "Frozen",
    "NoveltyScore",
    "Prediction",
    "copulas",
    "distributed",
    "fit",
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
