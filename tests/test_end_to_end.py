"""The demo, the README's code, and short runs on real data."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpytorch.kernels import ScaleKernel

from benchmarks import basics, data, gps
from gpytorch_baker import predict
from gpytorch_baker.kernels import BaKerKernel

from .helpers import documented_programs, our_warnings, require_data, require_python_for

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_demo_shows_the_advantage_and_prints_no_warning(tmp_path):
    command = [sys.executable, "-m", "gpytorch_baker", "--steps", "150", "--plot", tmp_path / "demo.png"]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "") and (tmp_path / "demo.png").exists()
    rows = [line for line in run.stdout.splitlines() if re.match(r"  \S", line)]
    stock, ours, stock_deep, dklbn = ([float(value) for value in row[32:].split()] for row in rows)
    assert ours[1] < stock[1] - 0.2 and stock[3] < 0.85 < ours[3]  # the NLL, and the coverage where the noise is large
    assert dklbn[0] > 0.9 and dklbn[2] > max(stock_deep[2], 0.9)


PROGRAMS = documented_programs()


@pytest.mark.slow
@pytest.mark.parametrize("code", PROGRAMS.values(), ids=PROGRAMS)
def test_the_code_in_the_docs_runs_without_warnings(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    require_python_for(code)
    with our_warnings() as messages:
        exec(code, {"__name__": "docs"})
    assert messages == []


def test_fixed_amplitudes_stay_equal_also_where_the_periodogram_has_a_peak():
    split, spreads = basics.periodic_split(100), {}
    for learn in (True, False):
        kernel = BaKerKernel(1, num_pairs=8, learn_amplitudes=learn)
        gps.fit_exact(*split[:2], ScaleKernel(kernel), 3, 0.1)
        spreads[learn] = kernel.amplitudes.std()
    assert spreads[False] == 0 and spreads[True] > 0.1


def test_the_learned_bridge_forecasts_a_season_and_the_prior_does_not():
    split, errors = basics.periodic_split(100), {}
    for posterior in ("full", "prior"):
        kernel = ScaleKernel(BaKerKernel(1, num_pairs=32, posterior=posterior))
        errors[posterior] = basics.regression_scores(gps.fit_exact(*split[:2], kernel, 100, 0.05), split)["mse"]
    assert errors["full"] < 0.02 < 0.2 < errors["prior"]  # the noise is 0.01


def test_airfoil():
    require_data("tabular/airfoil.csv")
    split = data.standardized(data.random_split(*data.table("tabular/airfoil"), 100))
    model = gps.fit_exact(split.train_x, split.train_y, ScaleKernel(BaKerKernel(5)), 100, 0.1)
    assert basics.regression_scores(model, split)["mse"] < 0.15


@pytest.mark.slow
def test_odd_against_even():
    require_data("images/MNIST/raw")
    mnist = data.mnist()
    model, likelihood = basics.fit_odd_even(mnist.train_x[:1000], (mnist.train_y[:1000] % 2).float(), steps=100)
    prediction = predict(model, mnist.test_x[:500], likelihood, num_draws=8)
    assert (prediction.probs.argmax(-1) == mnist.test_y[:500] % 2).float().mean() > 0.93
    assert torch.all(prediction.draw_variance > 0)
