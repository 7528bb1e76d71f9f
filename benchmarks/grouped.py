"""Subjects, correlated outputs, panels and the globe: ``python -m benchmarks grouped [PART ...]``.

The default regressor beside GPBoost's mixed and space-time models, statsforecast's ETS, and a recent mean. It needs the
``benchmark`` extra.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats

from gpytorch_baker.estimators import BaKerGPRegressor
from gpytorch_baker.kernels.sphere import on_sphere

from . import command, data
from .report import table
from .scoring import LEVELS, quantile_scores
from .store import Cell, Result, Store

NUM_SPLITS = 5
SUBJECTS = {"pbc": ("patient", "years"), "pigs": ("pig", "week"), "sleep": ("subject", "day")}
PANELS = {
    "walmart": ("Store", "Date", 8, 52),
    "noaa-tmax": ("station", "time", 7, 1),
}  # with the horizon and the period
NOAA_DAYS = 67
RECENT = 8


def load(name: str) -> pd.DataFrame:
    path = {"walmart": "grouped/walmart.csv.gz", "noaa-tmax": "spacetime/noaa-tmax-1993.csv.gz"}
    path |= {"jason3": "spacetime/jason3.csv.gz"}
    frame = pd.read_csv(data.locate(path.get(name, f"grouped/{name}.csv")))
    return frame.assign(
        **{column: pd.to_datetime(frame[column], format="ISO8601") for column in {"Date", "time"} & {*frame}}
    )


def split(name: str, task: str, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The training rows and the test rows.

    "later" hides the last third of the visits of half of the subjects, and "new" a fifth of the subjects, stations or
    rows. A "forecast" starts from one of five origins. Of noaa-tmax a split has 67 days.
    """
    frame, generator = load(name), np.random.default_rng(seed)
    if name == "jason3":
        is_test = generator.random(len(frame)) < 0.2
        return frame[~is_test], frame[is_test]
    group, time = (SUBJECTS | PANELS)[name][:2]
    if name in PANELS:
        times, horizon = np.sort(frame[time].unique()), PANELS[name][2]
        end = len(times) - seed * (horizon if name == "walmart" else NOAA_DAYS)
        frame = frame[frame[time].isin(times[0 if name == "walmart" else end - NOAA_DAYS - horizon : end])]
    if task == "forecast":
        is_test = frame[time] >= times[end - horizon]
        return frame[~is_test], frame[is_test & frame[group].isin(frame[group][~is_test])]
    groups = generator.permutation(np.asarray(frame[group].unique()))
    is_test = frame[group].isin(groups[: round(len(groups) / (5 if task == "new" else 2))])
    if task == "later":
        visits = frame.groupby(group)[time]
        is_test &= visits.rank() > np.ceil(2 / 3 * visits.transform("size"))
    return frame[~is_test], frame[is_test]


def normal_quantiles(mean: Any, stddev: Any) -> np.ndarray:
    return stats.norm.ppf(LEVELS, np.asarray(mean)[:, None], np.asarray(stddev)[:, None])


def mixed_model(name: str, train: pd.DataFrame, test: pd.DataFrame, has_curves: bool) -> np.ndarray:
    """As in GPBoost's example of panel data: linear fixed effects, a random offset, and a random slope or a GP."""
    from gpboost import GPModel

    (group, time), both = SUBJECTS[name], pd.concat([train, test])
    design = pd.get_dummies(both.drop(columns=[group, "target"]), drop_first=True, dtype=float).assign(constant=1.0)
    codes, times, count = pd.factorize(both[group])[0], both[[time]].to_numpy(float), len(train)
    given = {"group_data": codes} | (
        {"gp_coords": times, "cluster_ids": codes} if has_curves else {"group_rand_coef_data": times}
    )
    options = {"cov_function": "matern", "cov_fct_shape": 1.5} if has_curves else {"ind_effect_group_rand_coef": [1]}
    model = GPModel(**{key: part[:count] for key, part in given.items()}, **options, num_parallel_threads=1)
    model.fit(train["target"].to_numpy(), design[:count].to_numpy(float))
    new = {f"{key}_pred": part[count:] for key, part in given.items()}
    found = model.predict(X_pred=design[count:].to_numpy(float), **new, predict_var=True, predict_response=True)
    return normal_quantiles(found["mu"], found["var"] ** 0.5)


def space_time(name: str, train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    """GPBoost's Vecchia GP with its space-time Matern 1/2 kernel, on days and unit vectors, with a linear trend."""
    from gpboost import GPModel

    def places(frame: pd.DataFrame) -> np.ndarray:
        days = (frame["time"] - train["time"].min()) / pd.Timedelta(days=1)
        return np.column_stack([days, on_sphere(torch.tensor(frame[["lon", "lat"]].to_numpy()))])

    def design(frame: pd.DataFrame) -> np.ndarray:
        return np.column_stack([np.ones(len(frame)), places(frame)])

    options = {"cov_function": "matern_space_time", "cov_fct_shape": 0.5, "gp_approx": "vecchia", "num_neighbors": 20}
    model = GPModel(gp_coords=places(train), **options, num_parallel_threads=1)
    model.fit(train["target"].to_numpy(), design(train))
    model.set_prediction_data(num_neighbors_pred=60)
    found = model.predict(gp_coords_pred=places(test), X_pred=design(test), predict_var=True, predict_response=True)
    return normal_quantiles(found["mu"], found["var"] ** 0.5)


def each_series(name: str, train: pd.DataFrame, test: pd.DataFrame, uses_ets: bool) -> np.ndarray:
    """AutoETS, or the mean of the last eight values with the spread of its errors in the history."""
    from statsforecast.models import AutoETS

    (group, time, horizon, period), quantiles = PANELS[name], np.zeros((len(test), len(LEVELS)))
    steps = pd.factorize(test[time], sort=True)[0]
    for label, history in train.sort_values(time).groupby(group)["target"]:
        if uses_ets:
            found = AutoETS(period).forecast(history.to_numpy(), horizon, level=[95])
            mean, stddev = found["mean"], (found["hi-95"] - found["lo-95"]) / (2 * stats.norm.ppf(0.975))
        else:
            means = history.rolling(RECENT, min_periods=1).mean()
            mean = np.full(horizon, means.iloc[-1])
            stddev = np.array([((history - means.shift(step + 1)) ** 2).mean() ** 0.5 for step in range(horizon)])
        is_own = (test[group] == label).to_numpy()
        quantiles[is_own] = normal_quantiles(mean, stddev)[steps[is_own]]
    return quantiles


RIVALS: dict[str, Callable[..., np.ndarray]] = {
    "Random slopes": lambda *task: mixed_model(*task, has_curves=False),
    "A GP for each subject": lambda *task: mixed_model(*task, has_curves=True),
    "ETS": lambda *task: each_series(*task, uses_ets=True),
    "Recent mean": lambda *task: each_series(*task, uses_ets=False),
    "GPBoost": space_time,
}


def score(name: str, task: str, method: str, seed: int) -> Result:
    (train, test), result = split(name, task, seed), {}
    y = test["target"].to_numpy()
    if method in RIVALS:
        quantiles = RIVALS[method](name, train, test)
    else:
        model = BaKerGPRegressor(coordinates=("lon", "lat") if "lon" in train else None, random_state=seed)
        model.fit(train.drop(columns="target"), train["target"])
        quantiles = model.predict_quantiles(x := test.drop(columns="target"), LEVELS)
        if name == "walmart":
            totals = pd.DataFrame(np.column_stack([y, model.sample_y(x, 500)])).groupby(x["Date"].to_numpy()).sum()
            low, high = np.quantile(totals.iloc[:, 1:], [0.05, 0.95], 1)
            result["total"] = float(np.mean((low <= totals[0]) & (totals[0] <= high)))
    return result | quantile_scores(y, quantiles)


def outputs(name: str, method: str, seed: int) -> Result:
    """jura: the RMSE of log cadmium where only nickel and zinc are known. rivers: the joint NLL of a random fifth."""
    frame = pd.read_csv(data.locate("outputs/jura.csv" if name == "jura" else "outputs/rivers.csv.gz"))
    model = BaKerGPRegressor(random_state=seed)
    if name == "jura":
        x, y, is_test = frame[["Xloc", "Yloc"]], np.log(frame[["Cd", "Ni", "Zn"]]), frame["is_test"] > 0
        if method == "BaKerGP":
            found = model.fit(x, y.assign(Cd=y["Cd"].mask(is_test))).predict(x[is_test])[:, 0]
        else:
            found = model.fit(x[~is_test], y["Cd"][~is_test]).predict(x[is_test])
        return {"error": float(np.mean((found - y["Cd"][is_test]) ** 2) ** 0.5)}
    is_test, y = np.random.default_rng(seed).random(len(frame)) < 0.2, frame.filter(like="target")
    model.fit((x := frame.drop(columns=y.columns))[~is_test], y[~is_test])
    joint = -model.predict_distribution(x[is_test]).log_prob(values := torch.tensor(y[is_test].to_numpy(float)))
    model._predictor.correlation = None
    apart = -model.predict_distribution(x[is_test]).log_prob(values)
    return {"error": joint.mean().item(), "apart": apart.mean().item()}


def cells(function: Callable[..., Result], **settings: str) -> list[Cell]:
    name = "/".join(settings.values())
    return [Cell("grouped", f"{name}/{seed}", function, settings | {"seed": seed}) for seed in range(NUM_SPLITS)]


TASKS = {
    "subjects": ([(n, t) for n in SUBJECTS for t in ("later", "new")], ("Random slopes", "A GP for each subject")),
    "panels": ([(name, "forecast") for name in PANELS], ("ETS", "Recent mean")),
    "maps": ([("noaa-tmax", "new"), ("jason3", "new")], ("GPBoost",)),
}
PARTS = {
    part: [
        c for name, task in tasks for m in ("BaKerGP", *rivals) for c in cells(score, name=name, task=task, method=m)
    ]
    for part, (tasks, rivals) in TASKS.items()
}
OUTPUTS = [("jura", "BaKerGP"), ("jura", "alone"), ("rivers", "BaKerGP")]
PARTS["outputs"] = [cell for name, method in OUTPUTS for cell in cells(outputs, name=name, method=method)]


def report(store: Store) -> str:
    def entry(own: list[Cell], *keys: str) -> str:
        results = store.results(own)
        return " / ".join(f"{np.mean([r[key] for r in results]):.3g}" for key in keys if len(results) == NUM_SPLITS)

    tables = []
    for tasks, rivals in TASKS.values():
        methods = ("BaKerGP", *rivals)
        rows = [
            [f"{n}, {t}", *(entry(cells(score, name=n, task=t, method=m), "crps", "coverage") for m in methods)]
            for n, t in tasks
        ]
        tables.append(table(["CRPS / coverage", *methods], rows))
    jura, alone, rivers = (cells(outputs, name=name, method=method) for name, method in OUTPUTS)
    total = entry(cells(score, name="walmart", task="forecast", method="BaKerGP"), "total")
    rows = [
        ["jura: RMSE of log cadmium", entry(jura, "error"), entry(alone, "error")],
        ["rivers: joint NLL", entry(rivers, "error"), entry(rivers, "apart")],
        ["walmart: weeks whose total lies in its 90% interval", total, ""],
    ]
    return "\n\n".join([*tables, table(["", "BaKerGP", "Each output by itself"], rows)])


if __name__ == "__main__":
    command.main(__doc__, PARTS, report)
