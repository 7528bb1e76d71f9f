"""Where the names of earlier releases are now. Pickles name classes and functions by module.

A module that is gone gets a stand-in. One that is still there, and has lost a name, sets
``__getattr__ = former_names(__name__)``.
"""

import importlib
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

PACKAGE = "gpytorch_baker"

# For each former module, the modules that now hold its names.
MODULES = {
    "_ledger": ["bridge.kl_term"],
    "_rows": ["_utils.chunks"],
    "estimators.dense": ["kernels.matern"],
    "estimators.kernels": ["kernels.priors"],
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
    "estimators.extractors:Blur": "estimators.extractors:InputNoise",
    "estimators.extractors:Waves": "estimators.extractors:CosineFeatures",
    "prediction.observations:Observations": "likelihoods.observations:Unobserved",
    "prediction.observations:Quadrature": "likelihoods.observations:ObservationModel",
    "prediction.posteriors:Posterior": "posteriors.model:ModelPosterior",
}


def former_names(module: str) -> Callable[[str], Any]:
    """The ``__getattr__`` of the module of this full name."""
    former = module.removeprefix(f"{PACKAGE}.")

    def find(name: str) -> Any:
        if f"{former}:{name}" in NAMES:
            return pkgutil.resolve_name(f"{PACKAGE}.{NAMES[f'{former}:{name}']}")
        for home in () if name.startswith("__") else MODULES.get(former, ()):
            if name in (names := vars(importlib.import_module(f"{PACKAGE}.{home}"))):
                return names[name]
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def add_former_modules() -> None:
    for former in MODULES:
        module = sys.modules[f"{PACKAGE}.{former}"] = types.ModuleType(f"{PACKAGE}.{former}")
        vars(module)["__getattr__"] = former_names(module.__name__)
        parent, _, name = module.__name__.rpartition(".")
        if parent in sys.modules:  # a pickle needs only the entry above
            setattr(sys.modules[parent], name, module)
