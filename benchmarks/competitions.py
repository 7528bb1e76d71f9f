"""Three forecasting competitions: ``python -m benchmarks competitions [PART ...]``.

The default regressor gets the dates and the values. statsforecast's AutoETS and AutoTheta are also told the period.
Scores are over the error of the seasonal naive forecast in the history. It needs the ``benchmark`` extra.
"""

import functools
import time

import numpy as np
import pandas as pd

from gpytorch_baker.estimators import BaKerGPRegressor

from . import command, data
from .report import table
from .scoring import LEVELS, quantile_scores
from .store import Cell, Result, Store

COMPETITIONS = {"m3-quarterly": (4, 756), "tourism-monthly": (12, 366), "m4-hourly": (24, 207)}  # period, series
METHODS = ("BaKerGP", "ETS", "Theta", "Seasonal naive")
CELL_SIZE = 50


@functools.cache
def load(name: str) -> list[pd.DataFrame]:
    """The series in a fixed random order. Of m4-hourly the first half is scored."""
    frame = pd.read_csv(data.locate(f"competitions/{name}.csv.gz"), parse_dates=["ds"])
    series = [rows for _, rows in frame.groupby("unique_id")]
    return [series[place] for place in np.random.default_rng(0).permutation(len(series))]


def forecast(method: str, history: pd.DataFrame, future: pd.DataFrame, period: int) -> np.ndarray:
    """The quantiles at ``LEVELS``, and last the median."""
    if method == "BaKerGP":
        model = BaKerGPRegressor(random_state=0).fit(history[["ds"]], history["y"])
        return model.predict_quantiles(future[["ds"]], [*LEVELS, 0.5])
    from statsforecast import models

    kind = {"ETS": models.AutoETS, "Theta": models.AutoTheta, "Seasonal naive": models.SeasonalNaive}[method]
    widths = [round(100 * abs(1 - 2 * level)) for level in LEVELS]
    found = kind(season_length=period).forecast(history["y"].to_numpy(), len(future), level=sorted(set(widths)))
    ends = (found[f"{'lo' if level < 0.5 else 'hi'}-{width}"] for level, width in zip(LEVELS, widths, strict=True))
    return np.column_stack([*ends, found["mean"]])


def scores(method: str, history: pd.DataFrame, future: pd.DataFrame, period: int) -> list[float]:
    start, unit, y = time.process_time(), history["y"].diff(period).abs().mean(), future["y"].to_numpy()
    quantiles = forecast(method, history, future, period)
    found = quantile_scores(y, quantiles[:, :-1])
    return [
        abs(y - quantiles[:, -1]).mean() / unit,
        found["crps"] / unit,
        found["coverage"],
        time.process_time() - start,
    ]


def score(name: str, method: str, start: int) -> Result:
    period, count = COMPETITIONS[name]
    series = load(name)[start : min(start + CELL_SIZE, count)]
    each = [scores(method, rows[rows["is_test"] == 0], rows[rows["is_test"] == 1], period) for rows in series]
    return {"sums": np.sum(each, 0).tolist()}


def cells(name: str, method: str) -> list[Cell]:
    settings = ({"name": name, "method": method, "start": s} for s in range(0, COMPETITIONS[name][1], CELL_SIZE))
    return [Cell("competitions", f"{name}/{method}/{each['start']}", score, each) for each in settings]


def report(store: Store) -> str:
    def entry(name: str, method: str) -> str:
        if len(results := store.results(own := cells(name, method))) < len(own):
            return ""
        means = np.sum([result["sums"] for result in results], 0) / COMPETITIONS[name][1]
        return "{:.3f} / {:.3f} / {:.2f}, {:.2f} s".format(*means)

    rows = [[method, *(entry(name, method) for name in COMPETITIONS)] for method in METHODS]
    return table(["MASE / CRPS / coverage, time for a series", *COMPETITIONS], rows)


if __name__ == "__main__":
    parts = {name: [cell for method in METHODS for cell in cells(name, method)] for name in COMPETITIONS}
    command.main(__doc__, parts, report)
