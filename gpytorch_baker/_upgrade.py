"""All that is here only to open what earlier releases stored: format 1 (up to 0.2.1) and format 2 (0.3.0).

Their pickles name classes and functions by module, so a name that has moved or is gone gets a stand-in. Their
estimators were objects, which become the plain data of ``estimators.storage``.
"""

import importlib
import sys
import types
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from torch import Tensor

from ._utils.host import replicate, set_children, tables_of
from ._utils.upgrades import OF_DATA, OF_MODULES, OF_TENSORS
from .bridge import Bridge
from .bridge.monitor import TrainingMonitor
from .kernels import WarpedBaKerKernel
from .kernels.priors import relative_logs
from .linalg.dense import Conditional
from .linalg.kernel_matrices import features_of
from .linalg.moments import Moments
from .models import EmbeddingGP, NearestNeighborGP
from .models.embedding_gp import log_kernel
from .nn import BaKerField
from .posteriors import DensePosterior, WeightPosterior
from .prediction import NoveltyScore
from .prediction.distances import Distances
from .variational.mixin import CopulaKLMixin

PACKAGE = "gpytorch_baker"

# For each former module, the modules that now hold its names.
MODULES = {
    "_ledger": ["bridge.kl_term"],
    "_rows": ["_utils.chunks"],
    "estimators.dense": ["kernels.matern"],
    "estimators.embedding_gp": ["models.embedding_gp"],
    "estimators.extractors": ["nn.default_extractor"],
    "estimators.gp_learners": ["models.sparse_gp", "_upgrade"],
    "estimators.kernels": ["_upgrade", "kernels.priors"],
    "nn.backbone_extractor": ["nn.extractor", "nn.backbone"],
    "normal_equations": ["linalg.normal_equations"],
    "operators": ["linalg.operators", "linalg.kernel_matrices"],
    "prediction.observations": ["likelihoods.observations", "likelihoods.gaussian", "likelihoods.classes"],
    "prediction.posteriors": ["posteriors.exact", "posteriors.choice", "linalg.moments"],
    "weight_space": ["linalg.weight_space"],
}
# Names that have changed, or have left a module that is still there.
NAMES = {
    "_ledger:Ledger": "bridge.kl_term:KLMarker",
    "_ledger:Penalty": "bridge.kl_term:KLPrior",
    "bridge:_ignore_sample": "bridge.kl_term:ignore_sample",
    "bridge:_owed_kl": "bridge.kl_term:uncounted_kl",
    "estimators.embedding_gp:EmbeddingGP": "_upgrade:DrawnEmbeddingGP",
    "estimators.extractors:Blur": "nn.default_extractor:InputNoise",
    "estimators.extractors:Waves": "nn.default_extractor:CosineFeatures",
    "prediction.observations:Observations": "likelihoods.observations:Unobserved",
    "prediction.observations:Quadrature": "likelihoods.observations:ObservationModel",
    "prediction.posteriors:Posterior": "posteriors.model:ModelPosterior",
}
# The estimators' named tuples, with the fields that they had. Only the order of those counts in a pickle.
TUPLES = {
    "Column": "name kind levels",
    "Correction": "inverse_temperature spread noise smoothing",
    "IsMissing": "column",
    "Levels": "column table",
    "Months": "column first",
    "NewRows": "x y noise",
    "Phases": "column periods",
    "Support": "points radius slope",
    "Units": "center scale heavy_tailed",
}


def _find(former: str, name: str) -> Any:
    home, _, now = NAMES.get(f"{former}:{name}", f":{name}").partition(":")
    for each in () if name.startswith("__") else [home] if home else MODULES.get(former, ()):
        if now in (names := vars(importlib.import_module(f"{PACKAGE}.{each}"))):
            return names[now]
    raise AttributeError(f"module '{PACKAGE}.{former}' has no attribute {name!r}")


for _former in (*MODULES, "bridge"):
    _module = sys.modules.setdefault(f"{PACKAGE}.{_former}", types.ModuleType(f"{PACKAGE}.{_former}"))
    vars(_module)["__getattr__"] = lambda name, former=_former: _find(former, name)
    _parent, _, _name = _module.__name__.rpartition(".")
    if _parent in sys.modules:  # a pickle needs only the entry above
        setattr(sys.modules[_parent], _name, _module)


# Models that only the estimators of those releases made.


class DenseGP(ExactGP):
    """An exact GP whose several targets are its batch."""

    has_plain_prior = True

    def forward(self, x: Tensor) -> MultivariateNormal:
        mean = self.mean_module(x)
        if self.train_targets.dim() > 1:
            mean = mean.expand(len(self.train_targets), -1)
        return MultivariateNormal(mean, self.covar_module(x))

    def as_rows(self, x: Tensor) -> Tensor:
        return x

    def __call__(self, x: Tensor, **kwargs: Any) -> MultivariateNormal:
        if not self.training and x.dim() == 2:  # GPyTorch cannot predict a batch from a kernel that it shares
            x = x.expand(*self.train_targets.shape[:-1], -1, -1)
        return super().__call__(x, **kwargs)


class DrawnEmbeddingGP(EmbeddingGP):
    """In its mean, the draws of an ``extractor`` move the leading principal components of the embeddings."""

    extractor: Any

    def input_embedder(self) -> Any:
        return self.extractor.embed

    def normalized(self, x: Tensor) -> Tensor:
        return self.extractor.normalized(x)

    def _excess(self, x: Tensor) -> Tensor:
        return torch.zeros_like(self.normalized(x)[:, :1])

    def moments(self, x: Tensor) -> Moments:
        return Moments(*(part[0] for part in self._moved(x, self.extractor(x).unsqueeze(0))[:2]))

    def draw_moments(self, x: Tensor, num_draws: int) -> Moments:
        return self._moved(x, self.extractor.first_draws(x, num_draws))

    def _moved(self, x: Tensor, features: Tensor) -> Moments:
        z, project = self.normalized(x), self.extractor.network[0]
        logs, own, theirs = log_kernel(z, self.points, self.lengthscale), project(z), project(self.points)
        moves = (features - own) / self.lengthscale**2
        factors = (-(moves * (features + own)).sum(-1, keepdim=True) / 2).exp()
        sums = [torch.addmm(logs, move, theirs.mT).exp_() @ self.weights for move in moves.unbind()]
        return self._with_variance(self.offset + factors * torch.stack(sums), logs.exp())


def _log_lengthscale_distance(kernel: Any) -> Tensor:
    return relative_logs(kernel.raw_lengthscale).abs()


# Modules whose attributes or tensors have changed.


def _warp(kernel: Any) -> None:
    """In format 1 the kernel held the parts of its field. The order of the modules decides the seeds of their draws."""
    if "bridge" in (modules := dict(kernel.named_children())):
        field, weight = BaKerField.__new__(BaKerField), tables_of(kernel)[2].pop("raw_displacement")
        gpytorch.Module.__init__(field)
        field._build(modules["bridge"], weight.size(-1), random_weights=False, scales_inputs=False)
        field.raw_displacement, field.training = weight, field.bridge.training
        set_children(kernel, dict(("field", field) if pair[0] == "bridge" else pair for pair in modules.items()))
        del vars(kernel)["num_pairs"]


def _warp_tensors(kernel: Any, state: dict[str, Any], prefix: str) -> None:
    for key in list(state):
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and name.partition(".")[0] in ("raw_displacement", "bridge"):
            state[f"{prefix}field.{name}"] = state.pop(key)


def _bridge(bridge: Any) -> None:
    if "_monitor" not in vars(bridge):
        for name in ("_ledger", "_trained", "_kl_is_read", "_evaluations", "_draws_per_step"):
            del vars(bridge)[name]
        bridge._monitor = TrainingMonitor()


def _strategy(strategy: Any) -> None:
    if "_marker" not in vars(strategy):
        strategy._register_marker()


def _neighbor_gp(model: Any) -> None:
    """It goes on predicting from the same neighbours alone."""
    if "uses_all_rows" not in vars(model):
        vars(model).update(uses_all_rows=False, num_inducing=None, max_exact_rows=0)


def _novelty(score: Any) -> None:
    if not hasattr(score, "familiar"):
        score.register_buffer("familiar", score.usual.new_zeros(0, len(score.usual)))


def _novelty_tensors(score: Any, state: dict[str, Any], prefix: str) -> None:
    state.setdefault(f"{prefix}familiar", score.familiar[:0])


def _distances(distances: Any) -> None:
    if hasattr(distances, "length") and not hasattr(distances, "reach"):  # without a backbone it has no buffers
        distances.register_buffer("reach", distances.length[:0])


def _distances_tensors(distances: Any, state: dict[str, Any], prefix: str) -> None:
    state.setdefault(f"{prefix}reach", distances.length[:0])


def _dense_posterior(posterior: Any) -> None:
    if not hasattr(posterior, "tail"):
        posterior.register_buffer("tail", None)


def _weight_posterior_tensors(posterior: Any, state: dict[str, Any], prefix: str) -> None:
    """Format 1 kept a Cholesky factor for stock feature kernels."""
    if f"{prefix}factor" in state:
        old = Conditional(*(state.pop(prefix + name) for name in ("factor", "white", "observed")))
        model = replicate(posterior.model)
        model.load_state_dict({key: state[f"{prefix}model.{key}"] for key in model.state_dict()})
        whitened = old.whiten(features_of(model.forward(*model.train_inputs).lazy_covariance_matrix))  # type: ignore[arg-type]
        values, vectors = torch.linalg.eigh(whitened.mT @ whitened)
        state[f"{prefix}mean"] = old.mean_shift(whitened).unsqueeze(-1)
        state[f"{prefix}root"] = vectors * (1 - values).clamp_min(0).sqrt().unsqueeze(-2)


OF_MODULES |= {WarpedBaKerKernel: _warp, Bridge: _bridge, CopulaKLMixin: _strategy, NearestNeighborGP: _neighbor_gp}
OF_MODULES |= {NoveltyScore: _novelty, DensePosterior: _dense_posterior, Distances: _distances}
OF_TENSORS |= {WarpedBaKerKernel: _warp_tensors, NoveltyScore: _novelty_tensors}
OF_TENSORS |= {WeightPosterior: _weight_posterior_tensors, Distances: _distances_tensors}


# Estimators. Whatever class an old name now gives, its instances are only read here, as tuples or as attributes.


def _record(old: Any) -> Any:
    name = type(old).__name__
    return None if old is None else {"record": name, **dict(zip(TUPLES[name].split(), old, strict=False))}


def _encoding(old: Any) -> Any:
    if isinstance(old, tuple):  # format 1 had only the units
        columns = torch.arange(len(old[0]))
        return {"record": "Encoding", "units": _record(old), "plain": columns, "parts": [], "source": columns}
    if old is None:
        return None
    lists = {name: list(map(_record, vars(old).get(name, ()))) for name in ("parts", "months")}
    return {"record": "Encoding", **vars(old), "units": _record(old.units), **lists}


def _predictor(state: dict[str, Any]) -> dict[str, Any]:
    """Its model stays an object, since no recipe builds it."""
    old = types.SimpleNamespace(noise_model=None, takes_log=False, uses_medians=False, stratified=False, support=None)
    vars(old).update({"new_rows": (), "added_noise": 0.0} | state)
    name = "classes" if old.targets is None else old.likelihood or ("lognormal" if old.takes_log else "gaussian")
    recipe = {"kind": "objects", "likelihood": name, "objects": [old.model, old.noise_model or old.likelihood]}
    recipe["num_outputs"] = None if old.targets is None else len(old.targets[0])
    draws = {"count": old.num_draws, "seed": old.seed, "stratified": old.stratified, "at_medians": old.uses_medians}
    return {
        "record": "Predictor",
        "parts": {"record": "Parts", "recipe": recipe},
        "draws": {"record": "Draws", **draws},
        "inputs": _encoding(old.inputs),
        "targets": _record(old.targets),
        "noise": old.added_noise if old.noise_model is not None else 0.0 if old.noise is None else old.noise,
        "correction": _record(old.correction) | {name: state[name] for name in state.keys() & {"smoothing"}},
        "support": _record(old.support),
        "new_rows": list(map(_record, old.new_rows)),
    }


def _estimator(state: dict[str, Any]) -> dict[str, Any]:
    """Also a frozen one."""
    state = {name: value for name, value in state.items() if name not in ("model_", "likelihood_")}
    for name in state.keys() & {"_predictor", "predictor"}:
        state[name] = _predictor(vars(state[name]))
    if state.get("_columns") is not None:
        state["_columns"] = list(map(_record, state["_columns"]))
    if "kl_weight" in state:
        state.setdefault("repeated_rows", "auto")
    if "extractor" in state:
        state.setdefault("beta", None)
    if "y_scale_" in state:
        state["takes_log_"] = False
    if "route" in state:
        state = {"warm_start": False, "coordinates": None} | state
    return state


OF_DATA["estimator"] = _estimator
