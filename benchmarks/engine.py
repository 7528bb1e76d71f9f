"""The default GP estimators beside release 0.3.0 and default CatBoost: ``python -m benchmarks engine [PART ...]``.

The methods of a case take turns, each in a process of its own. Times are CPU seconds on one thread. It needs the
``benchmark`` extra, and the git history, from which it takes the release.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from . import command, data
from .report import table
from .store import Cell, Result, Store

RELEASE = "83d5d53"
ROOT = Path(__file__).parents[1]
REGRESSIONS = ("ames", "cps1988", "fiat500", "fish-toxicity", "gas-turbine", "insurance", "king-county", "socmob")
CLASSIFICATIONS = ("churn", "cmc", "maternal", "pendigits", "phoneme", "students")
METHODS = ("ours", "0.3.0", "CatBoost", "FieldGP")
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def race(case: str, methods: list[str], seed: int) -> Result:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/release.zip"
        subprocess.run(["git", "archive", "-o", archive, RELEASE, "gpytorch_baker"], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, folder)
        for method in methods:
            call = [sys.executable, "-Wignore", ROOT / "benchmarks/engine_timer.py", method, case, str(seed), data.ROOT]
            environment = os.environ | ONE_THREAD | {"PYTHONPATH": folder if method == "0.3.0" else str(ROOT)}
            results[method] = json.loads(subprocess.check_output(call, env=environment))
    return results


def cells(cases: list[str], num_methods: int, seeds: tuple[int, ...] = (0,)) -> list[Cell]:
    settings = ({"case": case, "methods": METHODS[:num_methods], "seed": seed} for case in cases for seed in seeds)
    return [Cell("engine", f"{each['case']}/{each['seed']}", race, each) for each in settings]


PARTS = {
    "regressions": cells([f"reg-{name}" for name in REGRESSIONS], 3),
    "classifications": cells([f"cls-{name}" for name in CLASSIFICATIONS], 3),
    "large": cells(["kin40k", "pol", "elevators"], 4),
    "small": cells(["100 rows", "100 points"], 2, (0, 1, 2)),
    "million": cells(["a million rows"], 2),
}


def report(store: Store) -> str:
    def entry(result: Result | None) -> str:
        if result is None:
            return ""
        memory = f", {result['megabytes']:.0f} MB" if "megabytes" in result else ""
        return f"{result['error']:.3f}, {result['fit']:.1f} + {result['predict']:.1f} s{memory}"

    def ratios(results: list[Result], method: str) -> str:
        pairs = [(result[method], result["CatBoost"]) for result in results]
        error = statistics.geometric_mean(own["error"] / base["error"] for own, base in pairs)
        time = statistics.geometric_mean((a["fit"] + a["predict"]) / (b["fit"] + b["predict"]) for a, b in pairs)
        return f"{error:.3f}, {time:.1f} times"

    rows = []
    for part, group in PARTS.items():
        rows += [[cell.name, *(entry(r.get(m)) for m in METHODS)] for cell in group for r in store.results([cell])]
        if part in ("regressions", "classifications") and len(results := store.results(group)) == len(group):
            rows.append([f"**{part} over CatBoost**", *(ratios(results, m) for m in METHODS[:2]), "", ""])
    return table(["Case/seed: error, time to fit + to predict", *METHODS], rows)


if __name__ == "__main__":
    command.main(__doc__, PARTS, report)
