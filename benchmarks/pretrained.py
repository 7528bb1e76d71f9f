"""DKL-BN on frozen pretrained encoders, beside a linear probe and the usual novelty scores.

``python -m benchmarks pretrained {scores,report}``. A seed chooses the training rows, and the 40% of the classes
that are unknown: they are left out of training, and their test rows are the ones to find.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.kernels import RBFKernel
from sklearn.covariance import EmpiricalCovariance, LedoitWolf
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import StandardScaler, normalize
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_baker.estimators import DKLBNClassifier

from . import command, embeddings
from .report import table
from .store import Cell, Result, Store

SETS = {
    "ResNet, CIFAR": ("resnet18", "CIFAR10"),
    "ResNet, Fashion": ("resnet18", "FashionMNIST"),
    "DINOv2, CIFAR": ("dinov2", "CIFAR10"),
    "DINOv2, Fashion": ("dinov2", "FashionMNIST"),
    "MiniLM, news": ("minilm", "20newsgroups"),
}
SHOTS, NUM_SEEDS, KNOWN_SHARE = (10, 150), 3, 0.6


class Task(NamedTuple):
    """The test label of an unknown class is -1."""

    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray

    def of_probs(self, probs: np.ndarray) -> Result:
        probs, y = probs[self.test_y >= 0], self.test_y[self.test_y >= 0]
        return {"accuracy": float(np.mean(probs.argmax(1) == y)), "nll": log_loss(y, probs)}

    def of_novelty(self, scores: np.ndarray) -> Result:
        return {"auroc": roc_auc_score(self.test_y < 0, scores)}


def task(name: str, shots: int, seed: int) -> Task:
    x, y, test_x, test_y = (part.numpy() for part in embeddings.embeddings(*SETS[name]))
    generator, count = np.random.default_rng(seed), y.max() + 1
    known = generator.permutation(count)[: round(KNOWN_SHARE * count)]
    rows = np.concatenate([generator.choice(np.flatnonzero(y == label), shots, replace=False) for label in known])
    labels = np.full(count, -1)
    labels[known] = np.arange(len(known))
    return Task(x[rows], labels[y[rows]], test_x, labels[test_y])


def ours(task: Task, seed: int, **options: Any) -> tuple[DKLBNClassifier, Result]:
    model = DKLBNClassifier(random_state=seed, **options).fit(task.x, task.y)
    result = task.of_probs(model.predict_proba(task.test_x)) | task.of_novelty(model.novelty_score(task.test_x))
    return model, result | {"false_alarms": float(model.is_novel(task.test_x[task.test_y >= 0]).mean())}


def probe(task: Task, seed: int) -> Result:
    """Logistic regression. Five-fold NLL chooses its penalty, and raw, standardized or normalized embeddings."""
    from laplace import Laplace

    size = task.x.shape[1] ** 0.5
    transforms: list[Callable[[np.ndarray], np.ndarray]] = [
        lambda x: x * size / np.linalg.norm(task.x, axis=1).mean(),
        StandardScaler().fit(task.x).transform,
        lambda x: size * normalize(x),
    ]
    options = {"Cs": np.logspace(-3, 2, 16), "scoring": "neg_log_loss", "max_iter": 1000}
    fits = [(LogisticRegressionCV(**options).fit(each(task.x), task.y), each) for each in transforms]
    model, transform = max(fits, key=lambda fit: next(iter(fit[0].scores_.values())).mean(0).max())
    x, test_x = (torch.tensor(transform(part)).float() for part in (task.x, task.test_x))
    probs = model.predict_proba(test_x.numpy())

    layer = nn.Linear(x.size(1), len(model.classes_))
    layer.load_state_dict({"weight": torch.tensor(model.coef_), "bias": torch.tensor(model.intercept_)})
    laplace = Laplace(nn.Sequential(nn.Identity(), layer), "classification", "last_layer", "kron")
    laplace.fit(DataLoader(TensorDataset(x, torch.tensor(task.y)), 256))
    laplace.optimize_prior_precision("glm", method="marglik")
    smoothed = torch.cat([laplace(part, link_approx="probit") for part in test_x.split(100)]).detach().numpy()
    return {
        "Linear probe": task.of_probs(probs) | task.of_novelty(-probs.max(1)),
        "Linear probe, largest logit": task.of_novelty(-model.decision_function(test_x.numpy()).max(1)),
        "Last-layer Laplace": task.of_probs(smoothed) | task.of_novelty(-smoothed.max(1)),
    }


def distances(task: Task, seed: int) -> Result:
    """On normalized embeddings: the distance to the k-th nearest training row, and to the nearest class."""
    z, test = normalize(task.x.astype(float)), normalize(task.test_x.astype(float))
    nearest = np.sort(-test @ z.T, 1)
    scores = {"Nearest neighbour": nearest[:, 0], "5th nearest neighbour": nearest[:, 4]}
    means = np.stack([z[task.y == label].mean(0) for label in range(task.y.max() + 1)])
    for name, kind in {"Mahalanobis++": EmpiricalCovariance, "Mahalanobis++, shrunk": LedoitWolf}.items():
        covariance = kind(assume_centered=True).fit(z - means[task.y])
        scores[name] = np.min([covariance.mahalanobis(test - mean) for mean in means], 0)
    return {name: task.of_novelty(values) for name, values in scores.items()}


METHODS: dict[str, Callable[[Task, int], Result]] = {
    "closed form": lambda task, seed: {"DKL-BN": ours(task, seed, extractor=nn.Identity())[1]},
    "trained head": lambda task, seed: {
        "Trained head": ours(task, seed, extractor=nn.Identity(), kernel=RBFKernel())[1]
    },
    "probe": probe,
    "distances": distances,
}


def score(name: str, shots: int, seed: int, method: str) -> Result:
    return METHODS[method](task(name, shots, seed), seed)


def cell(name: str, shots: int, seed: int, method: str) -> Cell:
    settings = {"name": name, "shots": shots, "seed": seed, "method": method}
    return Cell("pretrained", f"{name}/{shots}/{method}/{seed}", score, settings)


def report(store: Store) -> str:
    columns = [(name, shots) for name in SETS for shots in SHOTS]
    values: dict[tuple[str, str], dict[Any, list[float]]] = {}
    for method in METHODS:
        for column in columns:
            for result in store.results([cell(*column, seed, method) for seed in range(NUM_SEEDS)]):
                for row, scores in result.items():
                    for key, value in scores.items():
                        values.setdefault((key, row), {}).setdefault(column, []).append(value)

    def entries(runs: dict[Any, list[float]]) -> list[str]:
        means = {
            column: np.mean(runs[column]) if len(runs.get(column, ())) == NUM_SEEDS else np.nan for column in columns
        }
        pairs = (" / ".join(f"{means[name, shots]:.3f}" for shots in SHOTS) for name in SETS)
        return [*pairs, f"{np.mean(list(means.values())):.3f}"]

    titles = {"accuracy": "Accuracy", "nll": "NLL", "auroc": "AUROC", "false_alarms": "False alarms"}
    tables = [
        table([title, *SETS, "Mean"], [[row, *entries(runs)] for (own, row), runs in values.items() if own == key])
        for key, title in titles.items()
    ]
    return "\n\n".join(tables)


if __name__ == "__main__":
    cells = [cell(n, k, seed, m) for m in METHODS for n in SETS for k in SHOTS for seed in range(NUM_SEEDS)]
    command.main(__doc__, {"scores": cells}, report)
