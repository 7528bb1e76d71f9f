"""Which model a series gets that has no other column."""

import math
from collections.abc import Callable

import numpy as np
import torch

from ..models.series import Series
from ..models.structural_gp import default_draws
from . import left_out
from .calibration import ValidationResult
from .predictor import Predictor
from .recipes import Recipe
from .rows import Rows
from .training import Training
from .units import Units

MIN_TIMES = 8
FIELD_PRICE = 6.0  # in nats: about the number of parameters that a FieldGP fits to the rows that it is scored on


def suits_structure(recipe: Recipe, rows: Rows) -> bool:
    """Whether the rows are one series, with all defaults."""
    is_default = recipe["kind"] == "neighbor_gp" and recipe["series"] is not None and recipe["mean"] is None
    is_plain = rows.likelihood == "gaussian" and rows.noise is None and rows.num_outputs == 1
    return bool(is_default and is_plain and rows.time and rows.time.is_series and rows.group.max() >= MIN_TIMES - 1)


def best_series_model(
    recipe: Recipe,
    rows: Rows,
    num_draws: int | None,
    train: Callable[[Recipe, Rows], Training],
    predictor_of: Callable[[Training], Predictor],
) -> Training:
    """A ``StructuralGP`` of the targets or of their logarithms, whichever has the higher evidence.

    Evenly spaced numbers need not be times. So there a ``FieldGP`` wins if it is clearly better on left-out rows.
    """
    structural = recipe | {"num_structural_draws": num_draws or default_draws(rows.size)}
    best = train(structural, rows)
    if not best.was_interrupted and (logs := _in_logs(rows)) is not None:
        series = Series.of(logs.x, logs.y[:, 0], recipe["series"].column, dates=recipe["series"].dates)
        other = train(structural | {"series": series}, logs)
        best = other if other.was_interrupted else max(best, other, key=_log_evidence)
    if best.was_interrupted or recipe["series"].dates is not None:
        return best

    def losses(training: Training) -> ValidationResult:
        return ValidationResult(-left_out.log_densities(predictor_of(training), training.rows), torch.empty(0))

    field = train(recipe, rows)
    return field if field.was_interrupted or losses(field).beats(losses(best), FIELD_PRICE) else best


def _in_logs(rows: Rows) -> Rows | None:
    assert rows.units is not None
    y = rows.y.numpy() * rows.units.scale + rows.units.center
    if y.min() <= 1e-12 * y.max() or not np.ptp(y):  # rounding may have moved a zero
        return None
    units = Units.of_targets(np.log(y), rows.weight.numpy(), None)._replace(takes_log=True)
    return rows._replace(y=torch.from_numpy((np.log(y) - units.center) / units.scale), units=units)


def _log_evidence(training: Training) -> float:
    """In the units of the targets. The flat prior on the level takes up the last row."""
    model, (center, scale, *_, takes_log) = training.parts.model, training.rows.units  # type: ignore[misc]
    y = model.train_targets[model.evidence_rows()[:-1]]
    return model.log_evidence - len(y) * math.log(scale[0]) - takes_log * (center[0] + scale[0] * y).sum().item()
