"""Calibrates an exact or a neighbour GP by its predictions of training rows that are each left out in turn."""

import math
from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq
from sklearn.covariance import ledoit_wolf
from torch import Tensor

from .._utils.precision import full_precision
from ..likelihoods import NoiseShape
from ..likelihoods.named import DampedCounts
from .calibration import LOG_FACTORS, Correction, validate
from .outputs import Outputs, is_long
from .predictor import Predictor
from .recipes import has_counts
from .routes import as_modelled
from .rows import Rows

MAX_ROWS = 1024  # unless all are cheap, as in an exact regression
HIDDEN_ERRORS = 1.0  # so many wrong labels the kernel may have absorbed, since it was fitted to all rows
MAX_TILT = 3.0


@torch.no_grad()
@full_precision()
def calibrate(predictor: Predictor, rows: Rows) -> None:
    """A classifier gets a temperature, counts get their total, and a noise field gets its shape."""
    if rows.num_classes:
        sample, outputs = predictions(predictor, rows)
        doubt = HIDDEN_ERRORS / (rows.weight.sum().item() + 2 * HIDDEN_ERRORS)
        predictor.correction = _temperature(validate(outputs, sample, predictor.parts.likelihood, doubt).log_posterior)
    elif has_counts(rows.likelihood):
        predictor.correction = Correction(tilt=_tilt(predictor, *predictions(predictor, rows)))
    elif rows.likelihood == "gaussian" and predictor.parts.noise_field is not None and not rows.units.takes_log:  # type: ignore[union-attr]
        rows = as_modelled(rows, is_long(predictor.parts))
        sample, (mean, variance, noise) = predictions(predictor, rows._replace(position=torch.arange(rows.size)))
        parts = sample.y - mean[0], variance[0], noise[0], sample.weight
        if is_long(predictor.parts):  # an output that has no row in the sample takes the shape of all
            masks = (sample.x[:, -1] == t for t in range(predictor.parts.recipe["num_outputs"]))
            shapes = (NoiseShape.of(*(part[mask | ~mask.any()] for part in parts)) for mask in masks)
            predictor.shape = NoiseShape(*map(torch.cat, zip(*shapes, strict=True)))
        else:
            predictor.shape = NoiseShape.of(*parts)
            predictor.correlation = _correlation(parts[0] / (variance[0] + noise[0]).sqrt())


@torch.no_grad()
@full_precision()
def log_densities(predictor: Predictor, rows: Rows) -> Tensor:
    """Of some rows of a regression on one target, each given the others, in the units of ``y``."""
    sample, (mean, variance, noise) = predictions(predictor, rows)
    (center, scale), takes_log = map(float, np.ravel(rows.units[:2])), rows.units.takes_log  # type: ignore[index,union-attr]
    densities = torch.distributions.Normal(mean[0], (variance[0] + noise[0]).sqrt()).log_prob(sample.y)
    return (densities - math.log(scale) - takes_log * (center + scale * sample.y))[:, 0]


def predictions(predictor: Predictor, rows: Rows) -> tuple[Rows, Outputs]:
    """Some of the rows, and the outputs at each of them given the others, with the draws merged into one."""
    model, posteriors = predictor.parts.model, list(predictor.frozen.posteriors.children())
    takes_all = rows.size <= MAX_ROWS or (model.is_exact and not rows.num_classes)
    sample = rows if takes_all else rows.take(_spread_over_targets(rows))
    index, weight = sample.position.to(predictor.parts.like.device), sample.weight.unsqueeze(-1)
    each: Any = (posterior.leave_one_out(index) for posterior in posteriors)  # type: ignore[operator]
    error, variance, noise = (torch.stack(part).double().cpu() for part in zip(*each, strict=True))
    if (rows.weight == rows.weight.round()).all():  # of a row that was observed several times, leave out only one
        kept = 1 / (1 + variance / noise * (weight - 1) / weight)
        error, variance = kept * error, kept * variance
    mean = torch.atleast_2d(model.train_targets)[:, index].mT.cpu() - error.mean(0)
    parts = mean, variance.mean(0) + error.var(0, correction=0), noise.mean(0) * weight
    return sample, Outputs(*(part.unsqueeze(0) for part in parts))


def _temperature(log_posterior: Tensor) -> Correction:
    """The model is a posterior already, so a correction within its own standard error is shrunk towards none."""
    posterior = log_posterior.softmax(0)
    mean, square = posterior @ LOG_FACTORS, posterior @ LOG_FACTORS.square()
    return Correction(inverse_temperature=(mean**3 / square.clamp_min(1e-12)).exp().item())


def _correlation(scores: Tensor) -> Tensor | None:
    """Of the normal scores of ``n x T`` errors, shrunk by Ledoit and Wolf's rule. None if nothing is left of it."""
    count, num_targets = scores.shape
    if num_targets == 1 or count < 3:
        return None
    normal = torch.special.ndtri((scores.argsort(0).argsort(0).double() + 0.5) / count)
    shrunk = torch.from_numpy(ledoit_wolf(normal.numpy() / normal.std(0, correction=0).numpy())[0])
    return shrunk if shrunk.tril(-1).any() else None


def _spread_over_targets(rows: Rows) -> Tensor:
    """Rows at even steps through the sorted targets, so that rare ones have their share."""
    places = (torch.arange(MAX_ROWS) + 0.5) * rows.size / MAX_ROWS
    return rows.y.reshape(rows.size, -1)[:, 0].argsort(stable=True)[places.long()]


def _tilt(predictor: Predictor, rows: Rows, outputs: Outputs) -> float:
    """The least that brings the expected total of the counts down to the observed one, plus its standard error.

    Where zeros are mixed with large counts, the latent function mimics that by a large variance, which inflates it.
    """
    offset: Any = 0 if rows.offset is None else rows.offset.unsqueeze(-1)
    latent, weight = outputs.latent._replace(mean=outputs.mean + offset), rows.weight.unsqueeze(-1)

    def excess(tilt: float) -> float:
        counts = DampedCounts(
            predictor.parts.likelihood, Correction(tilt=tilt).apply(latent), predictor.log_max_rate + offset
        )
        errors = counts.moments()[0][0] - rows.y
        return ((weight * errors).sum() - (weight * errors.square()).sum().sqrt()).item()

    return 0.0 if excess(0) <= 0 else MAX_TILT if excess(MAX_TILT) >= 0 else brentq(excess, 0, MAX_TILT, xtol=1e-3)
