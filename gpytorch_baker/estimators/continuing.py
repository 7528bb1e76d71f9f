"""How a GP estimator goes on from its fit: ``warm_start`` and ``partial_fit``."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .._utils.host import replicate
from ..likelihoods.gaussian import known_noise
from ..models.field_gp import MIN_NOISE, default_sizes
from .predictor import Predictor
from .recipes import GP_NOISE, NAMED, Parts, gaussian_likelihood
from .routes import ROUTES, sizes_of
from .rows import Rows, Targets, training_rows


def encoded(predictor: Predictor, x: np.ndarray, targets: Targets, repeats: str | None) -> Rows:
    """In the encoding and the units of the fit."""
    if _kind_of(targets.likelihood) != _kind_of(predictor.parts.recipe["likelihood"]):
        raise ValueError("likelihood has changed since the fit. Fit anew, with warm_start=False.")
    rows = training_rows(x, targets, None, repeats, predictor.targets)
    return rows._replace(x=predictor.features(rows.x), encoding=predictor.inputs).to(torch.device("cpu"), torch.float64)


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
    count = len(predictor.parts.model.train_inputs[0]) + sum(len(added.x) for added in predictor.new_rows)
    if count + rows.size <= default_sizes(1, rows.num_outputs)["max_exact_rows"]:
        return predictor, "dense"
    predictor = replace(predictor, parts=_moved(predictor.parts, "neighbor_gp", sizes_of(rows, "neighbors")).eval())
    if not keeps_draws:
        predictor.draws = predictor.draws._replace(count=1, at_medians=True)
        predictor.new_rows = [added._replace(noise=added.noise.mean(0, keepdim=True)) for added in predictor.new_rows]
    return predictor, "neighbors"
