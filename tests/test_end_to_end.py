"""The demo, the README's code, and short runs on real data."""

import re
from pathlib import Path

import pytest
import torch
from gpytorch.kernels import ScaleKernel

from benchmarks import basics, data, gps
from gpytorch_baker import predict
from gpytorch_baker.__main__ import main
from gpytorch_baker.kernels import BaKerKernel

from .helpers import our_warnings, require_data, require_python_for

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_demo(capsys):
    main(["--steps", "150"])
    rows = {line[:24].strip(): line[24:].split() for line in capsys.readouterr().out.splitlines() if line[:2] == "  "}
    assert list(rows) == ["BaKerKernel", "stock RBFKernel", "DKL-BN", "stock DKL"]
    assert float(rows["BaKerKernel"][0]) < 0.85  # the RMSE of standardized targets
    assert float(rows["DKL-BN"][0]) > 0.9
    assert [float(row[2]) > 0 for row in rows.values()] == [True, False, True, False]


PAGES = [
    page for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs_without_warnings(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    require_python_for(code := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    with our_warnings() as messages:
        exec(code, {"__name__": "docs"})
    assert messages == []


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
