"""Work that is too large takes a draw at a time, or is refused before it starts."""

import subprocess
import sys
from contextlib import nullcontext

import gpytorch
import pytest
import torch
from gpytorch.kernels import RBFKernel
from gpytorch.likelihoods import GaussianLikelihood
from torch.testing import assert_close
from torch.utils.data import DataLoader

from gpytorch_baker import freeze, settings
from gpytorch_baker.kernels import BaKerKernel, WarpedBaKerKernel
from gpytorch_baker.models import ExactDKLBN, LowRankGP
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics

from ..helpers import Exact, perturb, toy


@pytest.mark.parametrize("is_deep", [False, True])
def test_a_draw_at_a_time_gives_the_same(is_deep):
    (x, y), test_x = toy(80, dtype=torch.float64), toy(600, dtype=torch.float64)[0]
    if is_deep:
        collect_statistics(model := ExactDKLBN(x, y, GaussianLikelihood(), BatchNormExtractor.mlp(2)).double(), x)
    else:
        model = perturb(Exact(x, y, WarpedBaKerKernel(RBFKernel(), 2)).double())
    kept = freeze(model, num_draws=3)
    with settings.max_frozen_bytes(3 * 8 * 80**2 - 1):
        lean = freeze(model, num_draws=3)
    assert max(buffer.numel() for buffer in lean.posteriors.buffers()) < 80**2
    lean.load_state_dict(kept.state_dict())
    for rows in (test_x, DataLoader(test_x, 100)):
        assert_close(lean.predict(rows).latent, kept.predict(rows).latent)
    few = test_x[:4].requires_grad_()
    assert_close(*(torch.autograd.grad(each(few)[1].sum() + each.covariance(few).sum(), few) for each in (lean, kept)))
    for each in (lean, kept):
        each.update(test_x[:2], y[:2])
    assert_close(lean(test_x), kept(test_x))


def test_a_draw_at_a_time_with_missing_targets_and_a_streaming_member():
    x, y = toy()
    members = Exact(x, y.where(y > 0, torch.nan), RBFKernel()), LowRankGP(x, y, GaussianLikelihood(), BaKerKernel(2))
    with gpytorch.settings.observation_nan_policy("mask"):
        kept = freeze(model := gpytorch.models.IndependentModelList(*members), num_draws=2)
        with settings.max_frozen_bytes(0):
            lean = freeze(model, num_draws=2)
    assert_close(lean(x), kept(x))


@pytest.mark.parametrize("limit", ["max", "2000000"])
def test_a_containers_limit_counts(limit, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{limit}\n", encoding="ascii")
    monkeypatch.setattr("gpytorch_baker._utils.memory.LIMIT_FILES", [tmp_path / "absent", tmp_path / "memory.max"])
    with nullcontext() if limit == "max" else pytest.raises(RuntimeError, match="GB of memory"):
        freeze(Exact(*toy(400), RBFKernel()))  # it needs 5 MB


UNDER_A_CAP = """
import resource, pytest, torch
from gpytorch.kernels import RBFKernel
from gpytorch_baker import freeze, predict
from gpytorch_baker.estimators import BaKerGPClassifier, BaKerGPRegressor
from gpytorch_baker.kernels import WarpedBaKerKernel
from tests.helpers import Exact, toy

torch.set_num_threads(1)
(x, y), kernel = toy(50_000), WarpedBaKerKernel(RBFKernel(), 2)
small = freeze(Exact(x[:500], y[:500], kernel), num_draws=1)
small.predict(x[:5])
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 600_000_000,) * 2)
model = Exact(x[:2000], y[:2000], kernel)  # 32 factors take 1 GB
torch.testing.assert_close(predict(model, x[:5]).mean, freeze(model).predict(x[:5]).mean)
for work in (
    lambda: BaKerGPRegressor(route="dense").fit(x, y),
    lambda: BaKerGPClassifier(route="dense").fit(x, y > 0),
    lambda: BaKerGPRegressor(route="variational", num_inducing=20_000).fit(x, y),
    lambda: predict(Exact(x[:8000], y[:8000], kernel), x[:5]),
    lambda: predict(Exact(x, y, kernel), x[:5]),
    lambda: small.covariance(x),
):
    with pytest.raises(RuntimeError, match="GB of memory"):
        work()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on the address space.")
def test_under_a_cap_on_memory(request):
    result = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP], cwd=request.config.rootpath, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
