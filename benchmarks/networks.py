"""A default BaKerNet against DSKN: ``python -m benchmarks networks [sonar] [wine-red] [sonar-more]``.

Both get the same data, architecture, optimizer, steps and selection. A fifth of the training half is held out, and its
loss (the NLL for classes, the MSE for regression) chooses the learning rate and the step to stop at.
"""

import copy
from typing import Any

import torch
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood

from gpytorch_baker import initialize_from_data, predict
from gpytorch_baker.mlls import NetworkELBO
from gpytorch_baker.nn import BaKerNet

from . import command, data
from .store import Cell
from .training import ascend, batches, on_batches

MODELS = {"BaKerNet": {}, "DSKN": {"posterior": "point"}}
LEARNING_RATES = (1e-3, 1e-2)
CHECKPOINTS = (10, 20, 40, 70, 100, 150, 200, 300)
BATCH_SIZE = 128
TASKS = {"sonar": ("sonar", range(3)), "wine-red": ("wine-red", range(3)), "sonar-more": ("sonar", range(3, 8))}


def scores(elbo: NetworkELBO, x: torch.Tensor, y: torch.Tensor, num_draws: int | None = None) -> dict[str, float]:
    prediction = predict(elbo.model, x, elbo.likelihood, num_draws=num_draws)
    nll = -prediction.log_prob(y).mean().item()
    if isinstance(elbo.likelihood, BernoulliLikelihood):
        return {"accuracy": (prediction.probs.argmax(-1) == y).float().mean().item(), "nll": nll}
    return {"mse": (prediction.mean - y).square().mean().item(), "nll": nll}


def run(name: str, seed: int, lr: float, **options: Any) -> dict[str, Any]:
    """Test scores after the last step, and at the checkpoint with the best validation loss."""
    is_regression = name != "sonar"
    split = data.standardized(data.random_split(*data.table(f"tabular/{name}"), seed), targets=is_regression)
    x, y, held_x, held_y = data.random_split(split.train_x, split.train_y, seed, train_fraction=0.8)
    torch.manual_seed(seed)
    net = BaKerNet(x.size(-1), 1, **options)
    initialize_from_data(net, x, y)
    elbo = NetworkELBO(GaussianLikelihood() if is_regression else BernoulliLikelihood(), net, num_data=len(y))
    objective = on_batches(lambda x, y: elbo(net(x), y), x, y, batches(len(y), BATCH_SIZE, seed))
    best: dict[str, Any] = {"validation": float("inf")}
    for step, _ in zip(range(1, CHECKPOINTS[-1] + 1), ascend(objective, elbo.parameters(), lr), strict=False):
        if step in CHECKPOINTS:
            loss = scores(elbo, held_x, held_y, num_draws=8)["mse" if is_regression else "nll"]
            if loss < best["validation"]:
                best, state = {"validation": loss, "step": step, "lr": lr}, copy.deepcopy(elbo.state_dict())
    last = scores(elbo, split.test_x, split.test_y)
    elbo.load_state_dict(state)
    return {"last": last, "stopped": best | scores(elbo, split.test_x, split.test_y)}


def compare(name: str, seeds: list[int]) -> dict[str, dict[str, list[float]]]:
    results = {}
    for model, options in MODELS.items():
        runs = {lr: [run(name, seed, lr, **options) for seed in seeds] for lr in LEARNING_RATES}
        rows = {f"last step, lr {lr}": [each["last"] for each in runs[lr]] for lr in LEARNING_RATES}
        rows["chosen by validation"] = [
            min((each["stopped"] for each in candidates), key=lambda stopped: stopped["validation"])
            for candidates in zip(*runs.values(), strict=True)
        ]
        for row, splits in rows.items():
            results[f"{model}, {row}"] = {key: [each[key] for each in splits] for key in splits[0]}
    return results


if __name__ == "__main__":
    parts = {
        task: [Cell("networks", task, compare, {"name": name, "seeds": list(seeds)})]
        for task, (name, seeds) in TASKS.items()
    }
    command.main(__doc__, parts)
