"""The demo, the README's code, and short runs on real data."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel

from benchmarks import data, gps
from benchmarks.training import maximize, on_batches
from gpytorch_baker import initialize_from_data, predict
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics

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


def regression_scores(model: torch.nn.Module, split: data.Split) -> dict[str, float]:
    prediction = predict(model, split.test_x)
    return {
        "mse": (prediction.mean - split.test_y).square().mean().item(),
        "nll": -prediction.log_prob(split.test_y).mean().item(),
    }


def periodic_split(seed: int) -> data.Split:
    """sin(2 pi x) with noise 0.1: 200 training points in [0, 5], and 200 test points in [5, 7]."""
    generator = torch.Generator().manual_seed(seed)
    train_x, test_x = 5 * torch.rand(200, 1, generator=generator), 5 + 2 * torch.rand(200, 1, generator=generator)
    train_y, test_y = (
        torch.sin(2 * math.pi * x[:, 0]) + 0.1 * torch.randn(200, generator=generator) for x in (train_x, test_x)
    )
    return data.Split(train_x, train_y, test_x, test_y)


def fit_odd_even(x: torch.Tensor, y: torch.Tensor, steps: int) -> tuple[DKLBN, gpytorch.likelihoods.Likelihood]:
    """The paper's network with 2 features; Adam on batches of 64, from 0.003 down to 0 on a cosine."""
    model = DKLBN(BatchNormExtractor.conv((1, 28, 28), num_features=2))
    likelihood = gpytorch.likelihoods.BernoulliLikelihood()
    initialize_from_data(model, x, y)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(y))
    objective = on_batches(lambda x, y: elbo(model(x), y), x, y, (torch.randperm(len(y))[:64] for _ in range(steps)))
    maximize(objective, model, steps, 0.003, cosine=True)
    collect_statistics(model, x)
    return model, likelihood


def test_fixed_amplitudes_stay_equal_also_where_the_periodogram_has_a_peak():
    split, spreads = periodic_split(100), {}
    for learn in (True, False):
        kernel = BaKerKernel(1, num_pairs=8, learn_amplitudes=learn)
        gps.fit_exact(*split[:2], ScaleKernel(kernel), 3, 0.1)
        spreads[learn] = kernel.amplitudes.std()
    assert spreads[False] == 0 and spreads[True] > 0.1


def test_the_learned_bridge_forecasts_a_season_and_the_prior_does_not():
    split, errors = periodic_split(100), {}
    for posterior in ("full", "prior"):
        kernel = ScaleKernel(BaKerKernel(1, num_pairs=32, posterior=posterior))
        errors[posterior] = regression_scores(gps.fit_exact(*split[:2], kernel, 100, 0.05), split)["mse"]
    assert errors["full"] < 0.02 < 0.2 < errors["prior"]  # the noise is 0.01


def test_airfoil():
    require_data("tabular/airfoil.csv")
    split = data.standardized(data.random_split(*data.table("tabular/airfoil"), 100))
    model = gps.fit_exact(split.train_x, split.train_y, ScaleKernel(BaKerKernel(5)), 100, 0.1)
    assert regression_scores(model, split)["mse"] < 0.15


@pytest.mark.slow
def test_odd_against_even():
    require_data("images/MNIST/raw")
    mnist = data.mnist()
    model, likelihood = fit_odd_even(mnist.train_x[:1000], (mnist.train_y[:1000] % 2).float(), steps=100)
    prediction = predict(model, mnist.test_x[:500], likelihood, num_draws=8)
    assert (prediction.probs.argmax(-1) == mnist.test_y[:500] % 2).float().mean() > 0.93
    assert torch.all(prediction.draw_variance > 0)
