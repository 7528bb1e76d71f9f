"""The parts of a fit over time: its trend, each season, and the share of the other columns."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.calendar import DAY, PERIODS
from .._utils.precision import full_precision
from ..likelihoods.quadrature import normal_mixture_quantile
from ..models.series import OTHER_COLUMNS, TREND, Name
from ..posteriors.parts import Summand, moments_of_parts
from .dates import Phases
from .outputs import is_long
from .predictor import Predictor
from .recipes import has_counts


class Component(NamedTuple):
    """One part of a fit at ``n`` rows, with the ends of its interval. Each is ``n``, or ``n x T``.

    :param is_factor: Whether it multiplies the trend, and is not added to it.
    :param time: That of each row. Dates are on their local clock.
    """

    value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    is_factor: bool
    time: np.ndarray


@torch.no_grad()
@full_precision()
def components(predictor: Predictor, x: Tensor, level: float) -> dict[str, Component]:
    parts, units = predictor.parts, predictor.targets
    if parts.recipe.get("series") is None or parts.recipe["kind"] != "neighbor_gp" or is_long(parts) or units is None:
        raise ValueError(
            "This fit has no terms of time. They need a column of dates or a single column, the default kernel on the "
            "dense or the neighbours route, no missing target, and a fit by this release."
        )
    series, features = parts.recipe["series"], predictor.features(x).to(parts.like.device)
    likelihood, stages = parts.recipe["likelihood"], _stages(predictor, features)
    is_log = units.takes_log or likelihood == "lognormal" or has_counts(likelihood)
    each = [moments_of_parts(p, _summands(p.model, stages), series.column) for p in predictor.frozen.posteriors]
    center, scale, found = torch.tensor(units.center) - math.log(units.exposure), torch.tensor(units.scale), {}
    own = predictor.inputs.units  # type: ignore[union-attr]
    time = features[:, series.column].cpu().numpy() * own.scale[series.column] + own.center[series.column]
    time = time if series.dates is None else time.round().astype("datetime64[s]")
    for name in each[0]:
        mean, variance = (torch.stack(part).cpu() for part in zip(*(draw[name] for draw in each), strict=True))
        ends = [normal_mixture_quantile(mean, variance, (1 + sign * level) / 2) for sign in (-1, 1)]
        values = [(name == TREND) * center + scale * part for part in (mean.mean(0), *ends)]
        arrays = ((part.exp() if is_log else part).squeeze(-1).numpy() for part in values)
        found[_label(name, predictor)] = Component(*arrays, is_log and name != TREND, time)  # type: ignore[call-arg]
    return found


def _stages(predictor: Predictor, features: Tensor) -> list[tuple[Name, Tensor]]:
    """The rows with only their time, then with each of its phases more, and last with all. The rest is at its mean."""
    encoding: Any = predictor.inputs
    series = predictor.parts.recipe["series"]
    blank = torch.where(encoding.is_code, -1.0, 0.0).to(features)
    is_kept = torch.arange(features.size(-1), device=features.device) == series.column
    stages: list[tuple[Name, Tensor]] = [(TREND, features.where(is_kept, blank))]
    for part in (p for p in encoding.parts if isinstance(p, Phases) and p.column == encoding.source[series.column]):
        for place, period in enumerate(part.periods.tolist(), series.column + 1):
            is_kept[[place, place + len(part.periods)]] = True
            near = [s.period for s in series.seasons if math.isclose(s.period * series.dates[1], period, rel_tol=0.02)]
            stages.append((near[0] if near else period / series.dates[1], features.where(is_kept, blank)))
    has_others = (torch.from_numpy(np.isfinite(encoding.units.scale)) & ~is_kept.cpu()).any()
    if has_others:
        stages.append((OTHER_COLUMNS, features))
    return stages


def _summands(model: Any, stages: list[tuple[Name, Tensor]]) -> dict[Name, list[Summand]]:
    """What the mean and the kernel on all columns gain at a stage belongs to that stage."""
    kernel, summands = model.covar_module, defaultdict(list)
    shared = [model.mean_module]
    for name, term in zip(kernel.names, kernel.kernels, strict=True):
        if name == OTHER_COLUMNS:
            shared.append(term)
        else:
            summands[name].append(Summand(term, stages[-1][1]))
    for place, (name, rows) in enumerate(stages):
        summands[name] += [Summand(term, rows, stages[place - 1][1] if place else None) for term in shared]
    return summands


def _label(name: Name, predictor: Predictor) -> str:
    if isinstance(name, str):
        return name
    series, encoding = predictor.parts.recipe["series"], predictor.inputs
    period = name * encoding.units.scale[series.column]  # type: ignore[union-attr]
    if series.dates is None:
        return f"period {period:.4g}"
    return next((word for word, own in PERIODS.items() if math.isclose(period, own)), f"period {period / DAY:.4g} days")
