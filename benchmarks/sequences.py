"""DKL-BN on sequences: ``python -m benchmarks sequences [PART ...]``.

It is set beside the same network with a linear head, and aeon's MiniRocket, which needs the ``benchmark`` extra.
"""

import time
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn

from gpytorch_baker import initialize_from_data
from gpytorch_baker.estimators import DKLBNClassifier
from gpytorch_baker.nn import BatchNormExtractor, pad_sequences

from . import command, data
from .report import table
from .store import Cell, Result, Store

SETS = ("ArrowHead", "BasicMotions", "GunPoint", "JapaneseVowels")
NUM_SEEDS, NUM_STEPS, BATCH_SIZE = 3, 500, 32
Task = tuple[list[np.ndarray], np.ndarray, list[np.ndarray], np.ndarray]


def load(name: str) -> Task:
    """The archive's training sequences and labels, and its test ones."""
    frame, parts = pd.read_csv(data.locate(f"sequences/{name}.csv.gz")), []
    for _, rows in frame.assign(target=pd.factorize(frame["target"], sort=True)[0]).groupby("is_test"):
        each = rows.groupby("sequence")
        parts += [[one.filter(regex=r"^c\d").to_numpy().T for _, one in each], each["target"].first().to_numpy()]
    return tuple(parts)  # type: ignore[return-value]


def linear_logits(x: list[np.ndarray], y: np.ndarray, test: list[np.ndarray], seed: int) -> np.ndarray:
    """500 steps of AdamW on 32 rows, at a rate that falls from 0.003 along a cosine."""
    torch.manual_seed(seed)
    inputs, labels = pad_sequences(x), torch.tensor(y)
    network = nn.Sequential(BatchNormExtractor.sequence(len(x[0])).network, nn.Linear(16, int(y.max()) + 1))
    initialize_from_data(network, inputs)
    optimizer = torch.optim.AdamW(network.parameters(), 0.003, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, NUM_STEPS)
    for _ in range(NUM_STEPS):
        rows = torch.randperm(len(y))[:BATCH_SIZE]
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return network.eval()(pad_sequences(test)).detach().double().numpy()


def predictions(method: str, x: list[np.ndarray], y: np.ndarray, test: list[np.ndarray], seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)  # MiniRocket's numba raises the number for the whole process
    start = time.process_time()
    if method == "Linear head":
        logits = linear_logits(x, y, test, seed)
        probs = torch.from_numpy(logits).softmax(-1).numpy()
        return {"seconds": time.process_time() - start, "probs": probs, "novelty": -logits.max(1)}
    model = DKLBNClassifier(random_state=seed).fit(x, y)
    found = {"seconds": time.process_time() - start, "probs": model.predict_proba(test)}
    return found | {"novelty": model.novelty_score(test), "flags": model.is_novel(test)}


def classify(name: str, method: str, seed: int) -> Result:
    x, y, test, labels = load(name)
    if method == "MiniRocket":  # it needs equal lengths, so short sequences are padded with zeros
        from aeon.classification.convolution_based import MiniRocketClassifier

        both = pad_sequences(x + test)[:, :-1].numpy()
        return {
            "accuracy": MiniRocketClassifier(random_state=seed).fit(both[: len(y)], y).score(both[len(y) :], labels)
        }
    found = predictions(method, x, y, test, seed)
    result = {"accuracy": np.mean(found["probs"].argmax(1) == labels), "nll": log_loss(labels, found["probs"])}
    return result | {"seconds": found["seconds"]} | ({"alarms": found["flags"].mean()} if "flags" in found else {})


def detect(name: str, method: str, seed: int) -> Result:
    """The class with the number of the seed is left out of training."""
    x, y, test, labels = load(name)
    kept = np.flatnonzero(y != seed)
    found = predictions(method, [x[i] for i in kept], y[kept] - (y[kept] > seed), test, seed)
    result = {"auroc": roc_auc_score(labels == seed, found["novelty"])}
    return result | ({"alarms": found["flags"][labels != seed].mean()} if "flags" in found else {})


def cells(function: Any, name: str, method: str) -> list[Cell]:
    if function is detect and (name == "GunPoint" or method == "MiniRocket"):  # the first has only two classes
        return []
    settings = ({"name": name, "method": method, "seed": seed} for seed in range(NUM_SEEDS))
    return [Cell("sequences", f"{function.__name__}/{name}/{method}/{s['seed']}", function, s) for s in settings]


METHODS = ("DKL-BN", "Linear head", "MiniRocket")


def report(store: Store) -> str:
    def entry(function: Any, names: tuple[str, ...], method: str, keys: tuple[str, ...]) -> str:
        results = store.results([cell for name in names for cell in cells(function, name, method)])
        means = {key: np.mean([r[key] for r in results]) for key in keys if results and key in results[0]}
        return " / ".join(f"{mean:.1f} s" if key == "seconds" else f"{mean:.3f}" for key, mean in means.items())

    groups = [*(((name,), name) for name in SETS), (SETS, "**Mean**")]
    tables = (
        ("Accuracy / NLL / time / false alarms", classify, ("accuracy", "nll", "seconds", "alarms"), METHODS),
        ("With a class left out: AUROC / false alarms", detect, ("auroc", "alarms"), METHODS[:2]),
    )
    return "\n\n".join(
        table([title, *methods], (row for row in rows if row[1]))
        for title, function, keys, methods in tables
        for rows in [[[label, *(entry(function, names, m, keys) for m in methods)] for names, label in groups]]
    )


if __name__ == "__main__":
    parts = {f.__name__: [c for n in SETS for m in METHODS for c in cells(f, n, m)] for f in (classify, detect)}
    command.main(__doc__, parts, report)
