"""The tables and figures of DKL-BN."""

from typing import Any

import numpy as np

from ...report import table
from .. import published
from .page import NOT_RUN, Page, panels


def by_size(page: Page) -> str:
    methods, rows = page.values("sample-size", "method"), []
    for n in page.values("sample-size", "n"):
        cells = page.cells("sample-size", n=n, method=methods[0])
        steps, batch_size = cells[0].settings["steps"], cells[0].settings["batch_size"]
        entries = [page.summary("sample-size", "accuracy", n=n, method=method) for method in methods]
        rows.append([f"{n:,}", len(cells), f"{steps:,} ({steps * batch_size / n:.0f})", *entries])
    return table(["n", "Seeds", "Steps (epochs)", *methods], rows)


def size_verdict(page: Page) -> str:
    sizes, sentences = page.values("sample-size", "n"), []
    for n in dict.fromkeys([sizes[0], sizes[-1]]):
        if len(page.results("sample-size", n=n)) < len(page.cells("sample-size", n=n)):
            sentences.append(f"At n = {n:,} the comparison is unfinished.")
        else:
            means = {m: mean_accuracy(page, "sample-size", n=n, method=m) for m in page.values("sample-size", "method")}
            sentences.append(f"At n = {n:,} the highest mean here is {max(means, key=means.__getitem__)}'s.")
    return " ".join(sentences)


def by_batch(page: Page) -> str:
    sizes = page.values("batch-size", "batch_size")
    rows = [
        [f"{n:,}", *(page.summary("batch-size", "accuracy", n=n, batch_size=size) for size in sizes)]
        for n in page.values("batch-size", "n")
    ]
    return table(["n", *(f"Batches of {size}" for size in sizes)], rows)


def mean_accuracy(page: Page, experiment: str, **settings: Any) -> float:
    """NaN, which leaves a gap in a curve, until every seed has finished."""
    values = [result["accuracy"] for result in page.results(experiment, **settings)]
    return float(np.mean(values)) if len(values) == len(page.cells(experiment, **settings)) else np.nan


def figure1(page: Page) -> str:
    figure, axes = panels(2)
    halves = [("sample-size", "method", "n", "Training images"), ("batch-size", "n", "batch_size", "Batch size")]
    for panel, (experiment, line, along, label) in zip(axes, halves, strict=True):
        positions = page.values(experiment, along)
        for value in page.values(experiment, line):
            means = [mean_accuracy(page, experiment, **{line: value, along: at}) for at in positions]
            if np.isfinite(means).any():
                panel.semilogx(positions, means, "o-", label=f"DKL-BN, n = {value:,}" if line == "n" else value)
        panel.set(xlabel=label, ylabel="Test accuracy")
    return page.image(figure, "odd_even", "Accuracy against the sample size and the batch size")


def ambiguous(page: Page) -> str:
    figure, axes = panels(2, 2.2, 2.4)
    rows = []
    for result in page.results("ambiguous"):
        for panel, (owner, found) in zip(axes, result.items(), strict=True):
            panel.imshow(np.frombuffer(bytes.fromhex(found["pixels"]), np.uint8).reshape(28, 28), cmap="gray_r")
            panel.set(title=f"{owner}: a {found['digit']}", xticks=[], yticks=[])
            for method, view in found["views"].items():
                p, (mean, variance) = view["odd"], published.TABLE1[owner][method]
                ours = [f"{p:.3f} [{mean}]", f"{p * (1 - p):.3f} [{variance}]"]
                split = [f"{view[key]:.3f}" for key in ("conditional_variance", "draw_variance")]
                rows.append([f"{owner} (a {found['digit']})", method, *ours, *split])
    header = ["Most ambiguous to", "Model", "P(odd)", "p (1 - p)", "Conditional variance", "Draw variance"]
    image = page.image(figure, "ambiguous", "The most ambiguous digits")
    return f"{table(header, rows)}\n\n{image}" if rows else f"The table and the figure are {NOT_RUN}."


def parts(page: Page) -> dict[str, str]:
    return {
        "by_size": by_size(page),
        "size_verdict": size_verdict(page),
        "by_batch": by_batch(page),
        "figure1": figure1(page),
        "ambiguous": ambiguous(page),
    }
