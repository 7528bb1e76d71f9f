"""The tables and the figure of the novelty study."""

import numpy as np

from ...report import table
from ...store import Result
from ..novelty import CHOSEN
from .page import NOT_RUN, Page, filled, panels


def validation_aurocs(result: Result) -> dict[str, float]:
    """Each score's mean AUROC over the kinds of strange image."""
    kinds = list(result["auroc"].values())
    return {score: float(np.mean([kind[score] for kind in kinds])) for score in kinds[0]}


def chosen_score(page: Page, method: str) -> str | None:
    """The score with the best mean on validation, at the method's chosen settings. It never depends on MNIST."""
    runs = [validation_aurocs(result) for result in page.results("novelty-tuning", method=method, **CHOSEN[method])]
    return max(runs[0], key=runs[0].__getitem__) if runs else None


def finished(page: Page) -> dict[str, tuple[Result, str]]:
    """The result and the chosen score of each method that has both."""
    scores = {method: chosen_score(page, method) for method in page.values("novelty", "method")}
    return {m: (result, score) for m, score in scores.items() if score for result in page.results("novelty", method=m)}


def headline(page: Page) -> str:
    entries = {
        method: [*(f"{result[key]:.3f}" for key in ("accuracy", "nll", "ece")), score, f"{result['auroc'][score]:.3f}"]
        for method, (result, score) in finished(page).items()
    }
    rows = [filled(method, entries.get(method, []), 5) for method in page.values("novelty", "method")]
    return table(["Method", "Accuracy", "NLL", "Calibration error", "Score, chosen on validation", "AUROC"], rows)


def every_score(page: Page) -> str:
    found = {m: [r["auroc"] for r in page.results("novelty", method=m)] for m in page.values("novelty", "method")}
    scores = dict.fromkeys(score for results in found.values() for result in results for score in result)
    rows = [
        [
            score,
            *((f"{each[0][score]:.3f}" if score in each[0] else "") if each else NOT_RUN for each in found.values()),
        ]
        for score in scores
    ]
    return table(["AUROC against MNIST", *found], rows) if rows else f"The table is {NOT_RUN}."


def rotation(page: Page) -> str:
    labels = {"accuracy": "Accuracy", "nll": "NLL", "ece": "Calibration error", "auroc": "AUROC against upright images"}
    figure, axes = panels(len(labels), 2.9)
    angles, entries = page.cells("novelty")[0].settings["angles"], {}
    for method, (result, score) in finished(page).items():
        turned = [each | {"auroc": each["auroc"][score]} for each in result["rotated"].values()]
        entries[method] = [" / ".join(f"{each[key]:.2f}" for key in labels) for each in turned]
        for panel, (key, label) in zip(axes, labels.items(), strict=True):
            panel.plot(angles, [each[key] for each in turned], "o-", label=method if key == "accuracy" else None)
            panel.set(xlabel="Degrees", ylabel=label)
    rows = [filled(method, entries.get(method, []), len(angles)) for method in page.values("novelty", "method")]
    header = ["Accuracy / NLL / calibration error / AUROC", *(f"{angle} degrees" for angle in angles)]
    return f"{table(header, rows)}\n\n{page.image(figure, 'rotation', 'Scores on rotated Fashion-MNIST')}"


def parts(page: Page) -> dict[str, str]:
    return {
        "novelty": headline(page),
        "novelty_scores": every_score(page),
        "rotation": rotation(page),
    }
