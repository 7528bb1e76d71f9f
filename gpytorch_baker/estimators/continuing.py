"""How a GP estimator goes on from its fit: ``warm_start`` and ``partial_fit``."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.host import replicate
from ..likelihoods.gaussian import known_noise
from ..models.field_gp import MIN_NOISE, default_sizes
from .outputs import is_long
from .predictor import Predictor
from .recipes import GP_NOISE, NAMED, Parts, gaussian_likelihood
from .routes import ROUTES, sizes_of
from .rows import Rows, Targets, training_rows

MAX_GROWTH = 2  # further rows for each that the parameters were trained on


class Observed(NamedTuple):
    """All rows so far, as :class:`Targets` has them, so that ``partial_fit`` can train anew.

    :param x: Their numbers, ``n x d``.
    :param budget: What further rows may yet spend. Each spends 1 plus its squared standard score, so 2 on average.
    """

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    noise: np.ndarray | None
    exposure: np.ndarray | None
    budget: float

    @classmethod
    def of(cls, x: np.ndarray, targets: Targets) -> "Observed":
        kept = targets.weight > 0
        parts = (x, targets.y, targets.weight, targets.noise, targets.exposure)
        return cls(*(part if part is None else part[kept] for part in parts), 2.0 * MAX_GROWTH * kept.sum())  # type: ignore[arg-type,call-arg]

    def joined(self, x: np.ndarray, targets: Targets, surprise: float) -> "Observed | None":
        """None if only some rows have a known noise, which one fit cannot take."""
        both = self, Observed.of(x, targets)
        if (self.noise is None) != (targets.noise is None):
            return None
        if self.exposure is not None or targets.exposure is not None:
            both = tuple(o._replace(exposure=np.ones(len(o.x)) if o.exposure is None else o.exposure) for o in both)  # type: ignore[assignment]
        parts = (
            None if pair[0] is None else np.concatenate(pair) for pair in zip(*(o[:-1] for o in both), strict=True)
        )
        return Observed(*parts, self.budget - len(both[1].x) - surprise)  # type: ignore[arg-type,call-arg]

    @property
    def needs_training(self) -> bool:
        return self.budget < 0

    def targets(self, like: Targets) -> Targets:
        return like._replace(y=self.y, weight=self.weight, noise=self.noise, exposure=self.exposure)


def encoded(predictor: Predictor, x: np.ndarray, targets: Targets, repeats: str | None) -> tuple[Rows, Tensor]:
    """In the encoding and the units of the fit, and the numbers of those rows."""
    if _kind_of(targets.likelihood) != _kind_of(predictor.parts.recipe["likelihood"]):
        raise ValueError("likelihood has changed since the fit. Fit anew, with warm_start=False.")
    rows = training_rows(x, targets, None, repeats, predictor.targets)
    features = predictor.features(rows.x)
    return rows._replace(x=features, encoding=predictor.inputs).to(torch.device("cpu"), torch.float64), rows.x


def _kind_of(likelihood: Any) -> Any:
    likelihood = NAMED[likelihood]() if likelihood in NAMED else likelihood
    return likelihood if isinstance(likelihood, str) else type(likelihood)


def continued(predictor: Predictor, old_route: str, route: str, rows: Rows) -> Parts:
    """A copy of the fitted parts, to train on these rows."""
    is_blocked = route == "streaming" and predictor.parts.noise_field is not None
    if is_blocked or (route == "variational") != (old_route == "variational"):
        raise ValueError(f'A fit on route="{old_route}" cannot continue on "{route}". Set warm_start=False.')
    parts = _moved(predictor.parts, ROUTES[route].kind, sizes_of(rows, route)).cpu()
    if not parts.is_gaussian or (parts.noise_field is not None and rows.noise is None):
        return parts
    noise = torch.as_tensor(predictor.noise).clamp_min(2 * MIN_NOISE)
    parts.likelihood = gaussian_likelihood(rows.num_outputs, GP_NOISE, route == "variational").double()
    parts.recipe.update(has_noise_field=False, fitted_likelihood=None)
    if parts.recipe["kind"] == "objects":
        parts.recipe["objects"] = [parts.model, parts.likelihood]
    name = "task_noises" if hasattr(parts.likelihood, "task_noises") else "noise"
    if predictor.parts.noise_field is None:
        setattr(parts.likelihood, name, noise.view_as(getattr(parts.likelihood, name)))
    if route == "variational":
        parts.model.likelihood = parts.likelihood
    return parts


def _moved(old: Parts, kind: str, sizes: dict[str, int]) -> Parts:
    """A copy with a model of this kind. If that is another, it takes the fitted kernel, mean and likelihood."""
    parts = replicate(old)
    model, recipe = parts.model, parts.recipe
    if recipe["kind"] != kind and kind != "sparse_gp":
        own = {"kind": kind, "kernel": model.covar_module, "mean": model.mean_module, "sizes": sizes}
        rows = {"x": model.train_inputs[0], "y": model.train_targets, "noise": known_noise(model.likelihood)}
        weights = dict(model.named_buffers(recurse=False)).get("weights")
        own |= {"objects": None, "num_outputs": rows["y"].shape[:-1].numel(), "fitted_likelihood": parts.likelihood}
        parts = Parts(recipe | own, **rows, weights=weights)
    if kind == "neighbor_gp":
        parts.recipe["sizes"] = sizes
        vars(parts.model).update(sizes)
    return parts


def with_room_for(predictor: Predictor, rows: Rows, keeps_draws: bool) -> tuple[Predictor, str]:
    """An exact GP's predictor and its route, for these further rows. If they outgrow it, it moves to neighbours."""
    each, batch = (rows.num_outputs, 1) if is_long(predictor.parts) else (1, rows.num_outputs)
    further = rows.size + sum(len(added.x) for added in predictor.new_rows)
    if len(predictor.parts.model.train_inputs[0]) + each * further <= default_sizes(1, batch)["max_exact_rows"]:
        return predictor, "dense"
    predictor = replace(predictor, parts=_moved(predictor.parts, "neighbor_gp", sizes_of(rows, "neighbors")).eval())
    if not keeps_draws:
        predictor.draws = predictor.draws._replace(count=1, at_medians=True)
        predictor.new_rows = [added._replace(noise=added.noise.mean(0, keepdim=True)) for added in predictor.new_rows]
    return predictor, "neighbors"
