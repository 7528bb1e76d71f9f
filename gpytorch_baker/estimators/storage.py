"""A fitted estimator as plain data: dictionaries, lists, numbers, arrays and tensors, and the user's own modules.

An object becomes a dictionary of its fields, whose ``"record"`` says what it is. So a class may move or change its
name, and may gain a field that has a default. Any other change needs a new format, and a step in ``_upgrade``.
"""

import copy
import dataclasses
from typing import Any

import torch
from gpytorch.models import ExactGP
from torch import nn

from .._utils.seeds import private_generator
from .._utils.upgrades import OF_DATA, STATE_FORMAT, check_format
from ..likelihoods import NoiseShape
from ..likelihoods.gaussian import known_noise
from ..linalg.seasons import Season
from ..models.series import Series
from ..nn.backbone import Backbone
from ..prediction import NoveltyScore
from ..prediction.distances import Distances
from .calibration import Correction
from .categories import Codes, Levels
from .columns import Column
from .continuing import Observed
from .dates import Clock, Months, Phases
from .encoding import Encoding, IsMissing, Sphere
from .new_rows import NewRows
from .predictor import Draws, Predictor
from .recipes import Parts
from .support import Support
from .units import Units

RECORDS: dict[str, type] = {
    "Clock": Clock,
    "Codes": Codes,
    "Column": Column,
    "Correction": Correction,
    "Draws": Draws,
    "Encoding": Encoding,
    "IsMissing": IsMissing,
    "Levels": Levels,
    "Months": Months,
    "NewRows": NewRows,
    "NoiseShape": NoiseShape,
    "Observed": Observed,
    "Phases": Phases,
    "Predictor": Predictor,
    "Season": Season,
    "Series": Series,
    "Sphere": Sphere,
    "Support": Support,
    "Units": Units,
}
TAGS = {kind: tag for tag, kind in RECORDS.items()}
FITTED = ("_predictor", "predictor", "_columns", "_backbone", "_novelty", "_observed")  # attributes that hold those
BACKBONE_OPTIONS = ("module", "pooling", "trainable", "takes_sequences")
NOVELTY_OPTIONS = ("has_backbone", "uses_logits", "uses_draws")


def stored(attributes: dict[str, Any]) -> dict[str, Any]:
    """What ``__getstate__`` gives for an estimator, or a frozen one, with these attributes."""
    changed = {name: _as_data(attributes[name]) for name in FITTED if name in attributes}
    return attributes | changed | {"format": STATE_FORMAT}


def restored(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes, from what any release has stored."""
    check_format(state.get("format", 0))
    try:
        state = dict(state) if "format" in state else OF_DATA["estimator"](state)
        with private_generator(0), torch.inference_mode(False), torch.device("cpu"):
            state |= {name: _from_data(state[name]) for name in FITTED if name in state}
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise RuntimeError(
            f"This stored estimator cannot be rebuilt ({type(error).__name__}: {error}). Its data are damaged, or a "
            "module of yours in it has changed since. Open it beside the code that saved it, or fit again."
        ) from error
    if isinstance(state.get("_novelty"), NoveltyScore):
        state["_novelty"].model = state["_predictor"].parts.model
    state.pop("format", None)
    return state


def copied(predictor: Predictor) -> Predictor:
    return restored(copy.deepcopy(stored({"predictor": predictor})))["predictor"]


def _as_data(value: Any) -> Any:
    if (kind := type(value)) in TAGS:
        is_tuple = isinstance(value, tuple)
        names = value._fields if is_tuple else [field.name for field in dataclasses.fields(value) if field.init]
        return {"record": TAGS[kind], **{name: _as_data(getattr(value, name)) for name in names}}
    if kind in (list, tuple):
        return kind(map(_as_data, value))
    if kind is Parts:
        return {"record": "Parts", "recipe": {name: _as_data(v) for name, v in value.recipe.items()}, **_tensors(value)}
    if kind is Backbone:
        return {"record": "Backbone", **{name: getattr(value, name) for name in BACKBONE_OPTIONS}}
    if kind is NoveltyScore:
        buffers = [
            dict(part.named_buffers(recurse=False)) for part in (value, getattr(value, "distances", nn.Module()))
        ]
        return {"record": "Novelty", "buffers": buffers, **{name: getattr(value, name) for name in NOVELTY_OPTIONS}}
    return value


def _from_data(data: Any) -> Any:
    if type(data) in (list, tuple):
        return type(data)(map(_from_data, data))
    if not (isinstance(data, dict) and "record" in data):
        return data
    tag, fields = data["record"], {name: value for name, value in data.items() if name != "record"}
    if tag in RECORDS:
        return RECORDS[tag](**{name: _from_data(value) for name, value in fields.items()})
    return {"Parts": _parts, "Backbone": _backbone, "Novelty": _novelty}[tag](**fields)  # type: ignore[operator]


def _backbone(takes_sequences: bool, **options: Any) -> Backbone:
    backbone = Backbone(**options).eval()
    backbone.takes_sequences = takes_sequences
    return backbone


def _tensors(parts: Parts) -> dict[str, Any]:
    """They are the modules' own tensors, so that a pickle holds those of the user's modules once."""
    model, kind, rows = parts.model, parts.recipe["kind"], {}
    if kind == "objects":
        return {}
    if isinstance(model, ExactGP):
        weights = dict(model.named_buffers(recurse=False)).get("weights")
        rows = {"x": model.train_inputs[0], "y": model.train_targets}  # type: ignore[index]
        rows |= {"noise": known_noise(model.likelihood), "weights": weights}
    elif kind == "sparse_gp":
        rows = {"x": next(p for name, p in model.named_parameters() if name.endswith("inducing_points")).detach()}
    state = parts.state_dict(keep_vars=True)
    buffers = {name: buffer for name, buffer in parts.named_buffers() if name not in state}
    return {"rows": rows, "state": dict(state), "buffers": buffers, "like": parts.like.new_empty(0)}


def _parts(recipe: dict[str, Any], **tensors: Any) -> Parts:
    rows = {name: part if part is None else part.cpu() for name, part in tensors.get("rows", {}).items()}
    parts = Parts({name: _from_data(value) for name, value in recipe.items()}, **rows)
    if tensors:
        parts.to(tensors["like"].device, tensors["like"].dtype).load_state_dict(tensors["state"])
        for name, buffer in tensors["buffers"].items():
            owner, _, leaf = name.rpartition(".")
            setattr(parts.get_submodule(owner), leaf, buffer)
    return parts.eval()


def _novelty(buffers: list[dict[str, Any]], **options: bool) -> NoveltyScore:
    score, distances = NoveltyScore.__new__(NoveltyScore), Distances.__new__(Distances)
    modules: tuple[nn.Module, ...] = score, distances
    for module, tensors in zip(modules, buffers, strict=True):
        nn.Module.__init__(module)
        for name, tensor in tensors.items():
            module.register_buffer(name, tensor)
    vars(score).update(options)
    score.distances = distances
    return score
