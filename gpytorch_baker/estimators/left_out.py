"""Calibrates an exact or a neighbour GP by its predictions of training rows that are each left out in turn."""

from typing import Any

import torch
from scipy.optimize import brentq
from torch import Tensor

from .._utils.precision import full_precision
from ..likelihoods import NoiseShape
from ..likelihoods.named import DampedCounts
from .calibration import Correction, calibrate_classes, validate
from .outputs import Outputs
from .predictor import Predictor
from .recipes import has_counts
from .rows import Rows

MAX_ROWS = 1024  # unless all are cheap, as in an exact regression
HIDDEN_ERRORS = 1.0  # so many wrong labels the kernel may have absorbed, since it was fitted to all rows
MAX_TILT = 3.0


@torch.no_grad()
@full_precision()
def calibrate(predictor: Predictor, rows: Rows) -> None:
    """A classifier gets a temperature, counts get their total, and a noise field gets its shape."""
    if rows.num_classes:
        sample, outputs = _left_out(predictor, rows)
        doubt = HIDDEN_ERRORS / (rows.weight.sum().item() + 2 * HIDDEN_ERRORS)
        predictor.correction = calibrate_classes(validate(outputs, sample, predictor.parts.likelihood, doubt))
    elif has_counts(rows.likelihood):
        predictor.correction = Correction(tilt=_tilt(predictor, *_left_out(predictor, rows)))
    elif rows.likelihood == "gaussian" and predictor.parts.noise_field is not None:
        sample, (mean, variance, noise) = _left_out(predictor, rows)
        predictor.shape = NoiseShape.of(sample.y - mean[0], variance[0], noise[0], sample.weight)


def _left_out(predictor: Predictor, rows: Rows) -> tuple[Rows, Outputs]:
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
