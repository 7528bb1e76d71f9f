"""Skewed targets, the shape of the noise, and exposures: ``python -m benchmarks targets [PART ...]``.

"Gaussian" is the same fit without the shape that it has learned. It needs the ``benchmark`` extra.
"""

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import KFold

from gpytorch_baker.estimators import BaKerGPRegressor

from . import command, data
from .engine import REGRESSIONS
from .report import table
from .store import Cell, Result, Store

SKEWED = ("randhie", "fair", "cps1988", "king-county", "diamonds", "capitals")
SIZES, NUM_SEEDS, LEVELS = (300, 3000), 5, (0.5, 0.8, 0.95)


def load(name: str) -> tuple[pd.DataFrame, np.ndarray]:
    import statsmodels.api as sm

    if name in ("randhie", "fair"):
        frame, target = getattr(sm.datasets, name).load_pandas().data, {"randhie": "mdvis", "fair": "affairs"}[name]
    elif name == "diamonds":
        frame, target = data.frame(name), "price"
    elif name == "capitals":  # the number of capital letters in a mail, from ten of its word counts
        frame = pd.read_csv(data.locate("tabular/spambase.csv"))
        frame = frame[[*frame.columns[:10], target := frame.columns[-2]]]
    else:
        path = "tabular/energy.csv" if name == "energy" else f"suite/reg-{name}.csv.gz"
        frame, target = pd.read_csv(data.locate(path)), "target"
    return frame.drop(columns=target), frame[target].to_numpy(float)


def scores(name: str, size: int, seed: int) -> Result:
    """The first fifth of the shuffled rows, at most 3,000, is for the test. The NLL is in the units of the target."""
    x, y = load(name)
    order, count = np.random.default_rng(seed).permutation(len(y)), min(len(y) // 5, 3000)
    test, train = order[:count], order[count : count + size]
    model, results = BaKerGPRegressor(random_state=seed).fit(x.iloc[train], y[train]), {}
    for method in ("shaped", "Gaussian"):
        prediction, values = model.predict_distribution(x.iloc[test]), torch.tensor(y[test])
        mean, intervals = prediction.observed_mean.numpy(), map(prediction.interval, LEVELS)
        results[method] = {
            "mean": mean.mean() / y[train].mean(),
            "rmse": np.mean((mean - y[test]) ** 2) ** 0.5 / y[train].std(),
            "nll": -prediction.log_prob(values).mean().item(),
            "coverage": [((low <= values) & (values <= high)).double().mean().item() for low, high in intervals],
        }
        model._predictor.shape = None
    return results


def claims(seed: int) -> Result:
    """The mean Poisson deviance over eight folds. The GLM has the three factors' main effects."""
    import statsmodels.api as sm

    frame = pd.read_csv(data.locate("grouped/claims.csv"))
    y, exposure, x = frame.pop("target").to_numpy(), frame.pop("Holders").to_numpy(), frame.astype("category")
    design, found = sm.add_constant(pd.get_dummies(x, drop_first=True, dtype=float)), np.zeros((2, len(y)))
    for train, test in KFold(8, shuffle=True, random_state=seed).split(x):
        ours = BaKerGPRegressor(likelihood="poisson", random_state=seed)
        ours.fit(x.iloc[train], y[train], exposure=exposure[train])
        glm = sm.GLM(y[train], design.iloc[train], sm.families.Poisson(), exposure=exposure[train]).fit()
        found[0, test] = ours.predict(x.iloc[test], exposure=exposure[test])
        found[1, test] = glm.predict(design.iloc[test], exposure=exposure[test])
    return {"ours": mean_poisson_deviance(y, found[0]), "GLM": mean_poisson_deviance(y, found[1])}


def cell(name: str, size: int, seed: int) -> Cell:
    return Cell("targets", f"{name}/{size}/{seed}", scores, {"name": name, "size": size, "seed": seed})


PARTS = {
    "tails": [cell(name, 4000, 0) for name in (*REGRESSIONS, "energy")],
    "claims": [Cell("targets", f"claims/{seed}", claims, {"seed": seed}) for seed in range(3)],
    "means": [cell(name, size, seed) for size in SIZES for name in SKEWED for seed in range(NUM_SEEDS)],
}


def report(store: Store) -> str:
    def entry(cells: list[Cell], score: str, digits: int = 3) -> str:
        if not (results := store.results(cells)):
            return ""
        means = (np.atleast_1d(np.mean([r[method][score] for r in results], 0)) for method in ("shaped", "Gaussian"))
        return "{} ({})".format(*(" / ".join(f"{value:.{digits}f}" for value in mean) for mean in means))

    means = []
    for name in (*SKEWED, "**All**"):
        groups = [
            [cell(n, size, s) for n in SKEWED if name in (n, "**All**") for s in range(NUM_SEEDS)] for size in SIZES
        ]
        means.append([name, *(entry(group, score) for group in groups for score in ("mean", "rmse"))])
    tails = [([each], each.settings["name"]) for each in PARTS["tails"]]
    tails.insert(-1, (PARTS["tails"][:-1], "**The suite**"))
    found = store.results(PARTS["claims"])
    return "\n\n".join(
        [
            table(
                ["Shaped (Gaussian)", *(f"{size} rows: {what}" for size in SIZES for what in ("mean", "RMSE"))], means
            ),
            table(
                ["Shaped (Gaussian)", "NLL", "Coverage of 50% / 80% / 95%"],
                ([name, entry(cells, "nll", 2), entry(cells, "coverage", 2)] for cells, name in tails),
            ),
            table(
                ["Claims", "Deviance"], ([m, f"{np.mean([r[m] for r in found]):.3f}"] for m in ("ours", "GLM") if found)
            ),
        ]
    )


if __name__ == "__main__":
    command.main(__doc__, PARTS, report)
