"""The CPU time of a training step of each model, from which the caps follow."""

import time
from typing import Any

import torch

from gpytorch_baker.likelihoods import SoftmaxLikelihood

from ..store import Cell, Result
from . import convnets, methods, training


def measure(network: str, method: str, steps: int, **model: Any) -> Result:
    """On random inputs, after two steps to warm up."""
    shape = {"dense": (11,), "LeNet": (3, 32, 32)}.get(network, convnets.SHAPE)
    x, y = torch.randn(128, *shape), torch.randn(128) if network == "dense" else torch.arange(128) % 10
    if method == "DKL-BN":
        gp = convnets.deep_kernel(10, batch_norm=True, num_features=16, num_inducing=64, num_draws=1, **model)
        elbo, size = training.objective(gp, SoftmaxLikelihood(num_classes=10, mixing_weights=False), x, y), 64
    else:
        is_deep_kernel, size = method in methods.DEEP_KERNELS, methods.BATCH_SIZE
        elbo = methods.build("DNN" if is_deep_kernel else method, x, y, seed=0, **model)
        elbo = methods.deep_kernel(method, elbo, x, y) if is_deep_kernel else elbo
    clock = [
        time.process_time() for _ in training.descend(elbo, x, y, steps=steps + 2, batch_size=size, lr=0.001, seed=0)
    ]
    return {"milliseconds": 1000 * (clock[-1] - clock[1]) / steps}


def cells(quick: bool) -> list[Cell]:
    models: list[dict[str, Any]] = [
        {"network": network, "method": method, "widths": widths}
        for network, widths in (("dense", [1000, 500, 50]), ("LeNet", [120, 84]))
        for method in methods.METHODS
    ]
    models += [{"network": name, "method": "DKL-BN", "pool": name == "pooled"} for name in ("pooled", "unpooled")]
    return [
        Cell("timing", f"{model['network']}/{model['method']}", measure, model | {"steps": 1 if quick else 20})
        for model in models[: 1 if quick else None]
    ]
