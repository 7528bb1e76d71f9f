"""The default GP's forecasts, against SARIMA and ETS: ``python -m benchmarks forecasts {scores,report}``.

The baselines are told the period, and the GP is not. Finished cells are kept. It needs the ``benchmark`` extra.
"""

import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.tsa.exponential_smoothing.ets import ETSModel
from statsmodels.tsa.seasonal import STL
from statsmodels.tsa.statespace.sarimax import SARIMAX
from statsmodels.tsa.stattools import kpss

from gpytorch_baker.estimators import BaKerGPRegressor

from . import command, data
from .report import table
from .scoring import LEVELS, quantile_scores
from .store import Cell, Result, Store

METHODS = ("BaKerGP", "SARIMA", "ETS")
NUM_ORIGINS = 5
ORDERS = ((0, 1), (1, 0), (1, 1), (2, 1), (2, 2))
SEASONAL_ORDERS = ((0, 0), (0, 1), (1, 0), (1, 1))


class Task(NamedTuple):
    """In rows: the period, the length of a forecast, and the distance between origins. The last one ends the data."""

    period: int
    horizon: int
    stride: int


TASKS = {"airline": Task(12, 24, 12), "co2": Task(12, 36, 36), "solar": Task(11, 22, 22), "bikes": Task(7, 28, 56)}


def series(name: str) -> tuple[Any, np.ndarray]:
    """Evenly spaced rows, as the baselines need them. So co2 has monthly means, of which five are interpolated."""
    if name == "bikes":
        totals = data.frame("bikes").resample("D", on="time")["rentals"].sum()
        return totals.index.to_frame(index=False), totals.to_numpy(float)
    x, y = (part.numpy() for part in data.table(f"series/{name}"))
    if name == "co2":
        means = pd.Series(y).groupby((12 * x[:, 0]).astype(int)).mean()
        months = np.arange(means.index[0], means.index[-1] + 1)
        return months[:, None] / 12, means.reindex(months).interpolate().to_numpy()
    return x, y


def sarima(y: np.ndarray, task: Task) -> np.ndarray:
    """Differences by the tests of Hyndman and Khandakar (2008). The AICc chooses the orders, and logarithms or not."""
    parts = STL(y, period=task.period).fit()
    seasonal = int(1 - parts.resid.var() / (parts.resid + parts.seasonal).var() > 0.64)
    plain = int(kpss(y[task.period :] - y[: -task.period] if seasonal else y)[1] < 0.05)

    def model(takes_log: bool, order: tuple[int, int], seasonal_order: tuple[int, int], **options: Any) -> Any:
        values = np.log(y) if takes_log else y
        return SARIMAX(
            values / values.std(),
            order=(order[0], plain, order[1]),
            seasonal_order=(seasonal_order[0], seasonal, seasonal_order[1], task.period),
            trend="c" if plain + seasonal < 2 else "n",
            **options,
        )

    def criterion(choice: tuple[Any, ...]) -> float:
        fit = model(*choice, simple_differencing=True).fit(disp=False)
        log_units = np.log(np.log(y).std() * y[-fit.nobs :]).sum() if choice[0] else fit.nobs * np.log(y.std())
        return fit.aicc + 2 * log_units

    takes_log = min([(each, (1, 1), (0, 1)) for each in (False, True)], key=criterion)[0]
    best = min(itertools.product([takes_log], ORDERS, SEASONAL_ORDERS), key=criterion)
    parameters = model(*best, simple_differencing=True).fit(disp=False, maxiter=200).params
    forecast = model(*best).filter(parameters).get_forecast(task.horizon)
    quantiles = stats.norm.ppf(LEVELS, forecast.predicted_mean[:, None], forecast.se_mean[:, None])
    return np.exp(quantiles * np.log(y).std()) if takes_log else quantiles * y.std()


def ets(y: np.ndarray, task: Task) -> np.ndarray:
    """The AICc chooses among the 15 usual models. The quantiles are those of 4,000 simulated paths."""
    trends = ((None, False), ("add", False), ("add", True))
    fits = [
        ETSModel(pd.Series(y), error, *trend, season, task.period).fit(disp=False)
        for error, trend, season in itertools.product(("add", "mul"), trends, (None, "add", "mul"))
        if (error, season) != ("add", "mul")
    ]
    best = min(fits, key=lambda fit: fit.aicc)
    errors = np.random.default_rng(0).normal(0, best.mse**0.5, (task.horizon, 4000))
    return np.quantile(best.simulate(task.horizon, "end", 4000, random_errors=errors), LEVELS, 1).T


def score(name: str, method: str, origin: int) -> Result:
    (x, y), task = series(name), TASKS[name]
    count = len(y) - task.horizon - (NUM_ORIGINS - 1 - origin) * task.stride
    future = slice(count, count + task.horizon)
    if method == "BaKerGP":
        quantiles = BaKerGPRegressor(random_state=origin).fit(x[:count], y[:count]).predict_quantiles(x[future], LEVELS)
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # some of the candidates do not converge
            quantiles = (sarima if method == "SARIMA" else ets)(y[:count], task)
    return quantile_scores(y[future], quantiles)


def cell(name: str, method: str, origin: int) -> Cell:
    return Cell("forecasts", f"{name}/{method}/{origin}", score, {"name": name, "method": method, "origin": origin})


def report(store: Store) -> str:
    def entry(name: str, method: str) -> str:
        results = store.results([cell(name, method, origin) for origin in range(NUM_ORIGINS)])
        if len(results) < NUM_ORIGINS:
            return ""
        return f"{np.mean([r['crps'] for r in results]):.4g} / {np.mean([r['coverage'] for r in results]):.2f}"

    return table(["CRPS / coverage", *TASKS], [[m, *(entry(name, m) for name in TASKS)] for m in METHODS])


if __name__ == "__main__":
    cells = [cell(name, method, origin) for origin in range(NUM_ORIGINS) for name in TASKS for method in METHODS]
    command.main(__doc__, {"scores": cells}, report)
