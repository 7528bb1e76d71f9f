"""The default GP estimators beside default CatBoost and RealMLP: ``python -m benchmarks engine [PART ...]``.

Each fit has a process of its own. Times are CPU seconds on one thread. It needs the ``benchmark`` extra.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from . import command, data
from .report import table
from .store import Cell, Result, Store

REGRESSIONS = ("ames", "cps1988", "fiat500", "fish-toxicity", "gas-turbine", "insurance", "king-county", "socmob")
CLASSIFICATIONS = ("churn", "cmc", "maternal", "pendigits", "phoneme", "students")
METHODS = ("BaKerGP", "CatBoost", "RealMLP", "FieldGP")
CASES = {
    "regressions": ([f"reg-{name}" for name in REGRESSIONS], METHODS[:3]),
    "classifications": ([f"cls-{name}" for name in CLASSIFICATIONS], METHODS[:3]),
    "large": (["kin40k", "pol", "elevators"], ("BaKerGP", "CatBoost", "FieldGP")),
    "small": (["100 rows", "100 points"], METHODS[:1]),
    "million": (["a million rows"], METHODS[:1]),
}
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def timed(case: str, method: str) -> Result:
    call = [sys.executable, "-Wignore", "-m", "benchmarks.engine_timer", method, case, data.ROOT]
    output = subprocess.check_output(call, env=os.environ | ONE_THREAD, cwd=Path(__file__).parents[1])
    return json.loads(output.splitlines()[-1])


def cell(case: str, method: str) -> Cell:
    return Cell("engine", f"{case}/{method}", timed, {"case": case, "method": method})


def report(store: Store) -> str:
    def entry(case: str, method: str) -> str:
        if not (results := store.results([cell(case, method)])):
            return ""
        result = results[0]
        memory = f", {result['megabytes']:.0f} MB" if "megabytes" in result else ""
        return f"{result['error']:.3f}, {result['fit']:.1f} + {result['predict']:.1f} s{memory}"

    def ratios(cases: list[str], method: str) -> str:
        own, base = (store.results([cell(case, each) for case in cases]) for each in (method, "CatBoost"))
        if method == "CatBoost" or min(len(own), len(base)) < len(cases):
            return ""
        pairs = list(zip(own, base, strict=True))
        error = statistics.geometric_mean(a["error"] / b["error"] for a, b in pairs)
        time = statistics.geometric_mean((a["fit"] + a["predict"]) / (b["fit"] + b["predict"]) for a, b in pairs)
        return f"{error:.3f}, {time:.1f} times"

    rows = []
    for part, (cases, methods) in CASES.items():
        rows += [[case, *(entry(case, method) for method in METHODS)] for case in cases]
        if "RealMLP" in methods:
            rows.append([f"**{part} over CatBoost**", *(ratios(cases, method) for method in METHODS)])
    return table(["Error, time to fit + to predict", *METHODS], rows)


if __name__ == "__main__":
    parts = {part: [cell(case, m) for case in cases for m in methods] for part, (cases, methods) in CASES.items()}
    command.main(__doc__, parts, report)
