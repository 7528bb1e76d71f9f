"""The tables and figures of BaKer-Nets."""

from typing import Any

import numpy as np

from ...data import SHAPES
from ...report import table
from .. import metrics, published, tabular
from ..methods import BATCH_SIZE, DEEP_KERNELS, METHODS
from .page import NOT_RUN, Page, panels


def owner(method: str) -> str:
    """The method whose cells hold this one's results."""
    return "DNN" if method in DEEP_KERNELS else method


def losses(page: Page, experiment: str, name: str, method: str, **settings: Any) -> list[float] | None:
    """Scores by split, signed so that lower is better, once every split has finished."""
    settings |= {"name": name, "method": owner(method)}
    results = page.results(experiment, **settings)
    if len(results) < len(page.cells(experiment, **settings)):
        return None
    return [result[method] * (1 if name in tabular.REGRESSION else -1) for result in results]


def compared(page: Page, experiment: str, name: str, option: str, value: str, reference: str) -> str:
    """A summary, marked if the reference is significantly better or worse. Only finished cells are tested."""
    own, other = ({"method": "BaKer-Net"} | {option: each} for each in (value, reference))
    text = page.summary(experiment, own["method"], name=name, **own | {"method": owner(own["method"])})
    first, second = losses(page, experiment, name, **own), losses(page, experiment, name, **other)
    if first and second and metrics.paired_p_value(first, second) < 0.05:
        text += " ●" if np.mean(second) < np.mean(first) else " ○"
    return text


def table3(page: Page, sets: tuple[str, ...]) -> str:
    names = [name for name in sets if page.cells("table3", name=name)]
    by_set = [[losses(page, "table3", name, method=method) for method in tabular.METHODS] for name in names]
    finished = [np.mean(row, axis=1) for row in by_set if all(row)]
    ranks = [f"{rank:.1f}" for rank in metrics.mean_ranks(finished)] if finished else [NOT_RUN] * len(tabular.METHODS)
    rows = []
    for method, rank in zip(tabular.METHODS, ranks, strict=True):
        paper = dict(zip(published.SETS, published.TABLE3.get(method, ()), strict=False))
        entries = [
            compared(page, "table3", name, "method", method, "BaKer-Net") + (f" [{paper[name]:.3f}]" if paper else "")
            for name in names
        ]
        rows.append([method, *entries, rank])
    return table(["Method", *names, f"Mean rank ({len(finished)} of {len(names)} sets)"], rows)


def eleven_figures(page: Page) -> str:
    """Bold reaches the published figure at its three digits. The tuned network counts, where there is one."""

    def mean(experiment: str, key: str, **settings: Any) -> float | None:
        results = page.results(experiment, **settings)
        is_finished = results and len(results) == len(page.cells(experiment, **settings))
        values = [result[key] for result in results]
        return (
            float(np.mean([each[-1] if isinstance(each, list) else each for each in values])) if is_finished else None
        )

    goals = dict(zip(published.SETS, published.TABLE3["BaKer-Net"], strict=True))
    goals |= {name: last for name, (last, _) in zip(published.IMAGE_SETS, published.TABLE4["BaKer-Net"], strict=True)}
    rows, network, default = [], 0, 0
    for name, goal in goals.items():
        is_table, sign = name in published.SETS, -1 if name in tabular.REGRESSION else 1
        values = [
            mean("table3" if is_table else "table4", "BaKer-Net", name=name, method="BaKer-Net"),
            mean("remedies", "score", name=name),
            mean("table3", "BaKerGP", name=name, method="BaKerGP")
            if is_table
            else mean("table4-dklbn", "score", name=name),
        ]
        reached = [value is not None and sign * round(value, 3) >= sign * goal for value in values]
        network += reached[1 if page.cells("remedies", name=name) else 0]
        default += reached[2]
        entries = (
            "" if v is None else f"**{v:.3f}**" if bold else f"{v:.3f}" for v, bold in zip(values, reached, strict=True)
        )
        rows.append([name, "MSE" if sign < 0 else "Accuracy", f"{goal:.3f}", *entries])
    header = ["Set", "Score", "Published", "BaKer-Net", "BaKer-Net, tuned", "Default estimator"]
    count = f"BaKer-Net reaches {network} of the {len(goals)} figures, and a default estimator {default}."
    return f"{table(header, rows)}\n\n{count}"


def table3_caps(page: Page) -> str:
    rows = []
    for name in page.values("table3", "name"):
        own, dnn = (page.cells("table3", name=name, method=method)[0].settings for method in ("BaKer-Net", "DNN"))
        size = SHAPES[name][0] // 2
        caps = (own["steps"], dnn["steps"], dnn["kernel_steps"])
        entries = [f"{cap:,} ({cap * min(size, BATCH_SIZE) / size:.0f})" for cap in caps]
        rows.append([name, tabular.kind_of(name), f"{size:,}", *entries])
    return table(["Set", "Kind", "Training rows", "Cosine networks", "DNN", "DKLs, after the DNN"], rows)


def ablation(page: Page, experiment: str, option: str, reference: str) -> str:
    names = page.values(experiment, "name")
    rows = [
        [f"`{value}`", *(compared(page, experiment, name, option, value, reference) for name in names)]
        for value in tabular.VARIANTS[option]
    ]
    return table([f"`{option}`", *names], rows)


def curves(page: Page, name: str) -> dict[str, list[float]]:
    return {method: curve for result in page.results("table4", name=name) for method, curve in result.items()}


def table4(page: Page) -> str:
    names = page.values("table4", "name")
    epochs = [page.cells("table4", name=name)[0].settings["epochs"] for name in names]
    rows = []
    for method in METHODS:
        rows.append([method])
        for name in names:
            curve = curves(page, name).get(method)
            ours = f"{curve[-1]:.3f} / {max(curve):.3f}" if curve else NOT_RUN
            last, best = published.TABLE4[method][published.IMAGE_SETS.index(name)]
            rows[-1].append(f"{ours} [{last:.3f} / {best:.3f}]")
    return table(["Last / best", *(f"{name}, {cap} epochs" for name, cap in zip(names, epochs, strict=True))], rows)


def figure5(page: Page) -> str:
    names = page.values("table4", "name")
    figure, axes = panels(len(names))
    for name, panel in zip(names, axes, strict=True):
        panel.set(title=name, xlabel="Epoch", ylabel="Test accuracy")
        found = curves(page, name)
        for method, curve in found.items():
            start = len(found["DNN"]) if method in DEEP_KERNELS else 0
            panel.plot(start + 1 + np.arange(len(curve)), curve, f"C{METHODS.index(method)}", label=method)
    return page.image(figure, "lenet", "Test accuracy after each epoch")


def terms(page: Page) -> str:
    figure, (left, right) = panels(2)
    left.set(xlabel="Step", ylabel="KL divergence (nats)", yscale="log")
    right.set(xlabel="Step", ylabel="Likelihood loss (nats per row)")
    rows = []
    for factor in page.values("terms", "kl_factor"):
        rows.append([f"{factor:g}", NOT_RUN, "", "", ""])
        for result in page.results("terms", kl_factor=factor):
            left.plot(result["step"], result["kl"], label=f"{factor:g} x the default weight")
            right.plot(result["step"], result["loss"])
            ends = f"{result['kl'][-1]:,.0f}", f"{result['loss'][-1]:.2f}", f"{result['mse']:.3f}"
            rows[-1][1:] = [f"{result['kl_weight']:.2g}", *ends]
    header = ["Times the default", "KL weight", "Last KL", "Last likelihood loss", "Test MSE"]
    return f"{table(header, rows)}\n\n{page.image(figure, 'terms', 'The two terms of the objective during training')}"


def parts(page: Page) -> dict[str, str]:
    return {
        "table3_accuracy": table3(page, tabular.CLASSIFICATION),
        "table3_mse": table3(page, tabular.REGRESSION),
        "eleven_figures": eleven_figures(page),
        "table3_caps": table3_caps(page),
        "copulas": ablation(page, "copulas", "copula", "independence"),
        "posteriors": ablation(page, "posteriors", "posterior", "full"),
        "table4": table4(page),
        "figure5": figure5(page),
        "terms": terms(page),
    }
