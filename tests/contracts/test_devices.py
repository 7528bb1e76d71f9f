"""Every tensor follows its module's device: ``pytest tests/contracts/test_devices.py --device cuda``.

Without the option the ``meta`` device stands in where no values are read, and a ``FakeDevice`` elsewhere.
"""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gpytorch_baker import estimators, freeze, kl_divergence, predict, redraw
from gpytorch_baker.bridge import bridges
from gpytorch_baker.copulas import FAMILIES
from gpytorch_baker.likelihoods import GaussianSites, SoftmaxLikelihood
from gpytorch_baker.mlls import (
    BlockMarginalLogLikelihood,
    MonteCarloObjective,
    NetworkELBO,
    StreamingMarginalLogLikelihood,
)
from gpytorch_baker.models import FieldGP, LowRankGP
from gpytorch_baker.nn import BaKerConv2d, BaKerNet, BatchNormExtractor, collect_statistics

from ..cases import CASES, kernels
from ..cases.common import baker, exact
from ..fake_device import DEVICE, FakeDevice
from ..helpers import single_draws, toy, train


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def real_device(device, monkeypatch):
    """One that holds values."""
    if device.type not in ("meta", "cpu"):
        yield device
        return
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    with FakeDevice():
        yield DEVICE


PARTS = {
    **{family: (lambda family=family: baker(copula=family), (5, 2)) for family in FAMILIES},
    "spectra": (lambda: baker(spectrum=("matern32", "cauchy")), (5, 2)),
    "deep": (kernels.deep, (5, 2)),
    "expected": (kernels.expected, (5, 2)),
    "network": (lambda: BaKerNet(2, 1, widths=(4, 3)), (5, 2)),
    "convolution": (lambda: BaKerConv2d(1, 2, 3), (5, 1, 4, 4)),
    "extractor": (lambda: BatchNormExtractor.conv((1, 4, 4)), (5, 1, 4, 4)),
}


@pytest.mark.parametrize("name", PARTS)
def test_a_step_of_each_part_stays_on_the_device(name, device):
    build, shape = PARTS[name]
    module = build().to(device)
    redraw(module)
    output = module(torch.randn(shape, device=device)).to_dense()
    (output.sum() + kl_divergence(module)).backward()
    tensors = [output, *module.buffers(), *(parameter.grad for parameter in module.parameters())]
    assert {tensor.device.type for tensor in tensors} == {device.type}


def test_the_device_refuses_tensors_of_the_cpu(real_device):
    there = torch.ones(2).to(real_device)
    with pytest.raises(RuntimeError, match="device"):
        there + torch.ones(2)
    assert (there * torch.tensor(2.0))[torch.tensor([0])].device.type == real_device.type


@pytest.mark.slow
@single_draws
@pytest.mark.parametrize("name", CASES)
def test_a_model_fitted_on_the_device_agrees_with_its_copy_on_the_cpu(name, real_device):
    case = CASES[name]()
    case.both.to(real_device, torch.float64)
    case.x, case.y = (
        part.to(real_device, torch.float64 if part.is_floating_point() else None) for part in (case.x, case.y)
    )
    case.fit()
    frozen = freeze(case.model, case.likelihood, num_draws=2)
    there = frozen.predict(case.x + 0.1)
    here = copy.deepcopy(frozen).cpu().predict(case.x.cpu() + 0.1)
    assert there.mean.device.type == there.sample(2).device.type == real_device.type
    actual = [there.mean, there.variance, there.log_prob(case.y), *there.interval(observed=False)]
    expected = [here.mean, here.variance, here.log_prob(case.y.cpu()), *here.interval(observed=False)]
    assert_close(actual, expected, check_device=False, atol=1e-6, rtol=1e-5)


def test_streaming_from_the_host(real_device):
    x, y = toy(5000)
    model = LowRankGP(x.numpy(), y.numpy(), GaussianLikelihood(), baker())
    results = []
    for each in (model, copy.deepcopy(model).to(real_device)):
        value = StreamingMarginalLogLikelihood(each.likelihood, each)()
        results.append([value, *torch.autograd.grad(value, list(each.parameters()))])
    assert_close(*results, check_device=False, atol=1e-4, rtol=1e-3)
    assert predict(each, x[:3].to(real_device), num_draws=2).mean.device.type == real_device.type


def test_the_score_gradient(real_device):
    case = exact(baker(gradient="score", copula="frank"))
    objective, before = (
        MonteCarloObjective(case.mll, 4, parallel=True).to(real_device),
        bridges(case.model)[0].loc.clone(),
    )
    train(lambda: objective(case.x.to(real_device), case.y.to(real_device)), objective, 2)
    assert (bridges(case.model)[0].loc != before).all()


class Reads(TorchDispatchMode):
    """Counts the values that are read on the host. On an accelerator each would wait for it."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_read = func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default)
        self.count += is_read and not args[0].is_cpu
        return func(*args, **(kwargs or {}))


def test_a_networks_step_reads_nothing_from_the_device(device):
    net, likelihood = BaKerNet(2, 3, widths=(4, 3)), SoftmaxLikelihood(num_classes=3, mixing_weights=False)
    elbo, x = NetworkELBO(likelihood, net, 10).to(device), torch.randn(5, 2, device=device)
    net(x)  # the first call looks at the scale of the inputs
    with Reads() as reads:
        elbo(net(x), torch.zeros(5, dtype=torch.long, device=device)).backward()
    assert reads.count == 0 and net.readout.weight.grad.device.type == device.type


@pytest.mark.parametrize("has_sites", [False, True])
def test_a_step_on_blocks_reads_nothing_from_the_device(has_sites, device):
    x, y = toy(300)
    sites = GaussianSites(BernoulliLikelihood(), y > 0) if has_sites else None
    model = FieldGP(x, sites.targets if has_sites else y, sites).to(device)
    mll = BlockMarginalLogLikelihood(model.likelihood, model)
    mll.sampler.ready = [torch.randperm(300)[:128].view(2, 64).to(device) for _ in range(2)]  # a search runs on the CPU
    mll()
    with Reads() as reads:
        mll().backward()
    assert reads.count == 0 and model.field.gain.grad.device.type == device.type


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", estimators.__all__)
def test_the_default_device_does_not_reach_an_estimator(name, device):
    x, y = (part.numpy() for part in toy())

    def answers():
        fitted = getattr(estimators, name)(max_steps=2, num_draws=2, kl_weight=1.0, random_state=0)
        if "Classifier" in name:
            return [fitted.fit(x, y > 0).predict_proba(x)]
        return [*fitted.fit(x, y).predict(x, return_std=True), *fitted.predict_interval(x), fitted.sample_y(x)]

    expected = answers()
    with device:
        assert_close(answers(), expected)


def frame_of(kind):
    rng = np.random.default_rng(0)
    days, y = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=42)}), rng.normal(size=42)
    if kind == "sequences":
        return [rng.normal(size=(2, 5 + i % 3)) for i in range(42)], y
    if kind == "outputs":
        return rng.normal(size=(42, 2)), np.column_stack([y, np.where(y > 0, np.nan, y)])
    return days if kind == "series" else days.assign(who=[f"s{i % 14}" for i in range(42)], size=y), y


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        *((name, "table", {}) for name in estimators.__all__),
        *(("BaKerGPRegressor", kind, {}) for kind in ("series", "outputs")),
        *(("BaKerGPRegressor", "table", {"route": route}) for route in ("neighbors", "variational")),
        ("DKLBNClassifier", "sequences", {}),
    ],
)
def test_an_estimator_fits_on_the_device(name, kind, options, real_device):
    (x, y), answers = frame_of(kind), []
    for device in (real_device, "cpu"):
        fitted = getattr(estimators, name)(max_steps=2, num_draws=2, random_state=0, device=device, **options)
        fitted.fit(x, y > 0 if "Classifier" in name else y)
        assert next(fitted.model_.parameters()).device.type == torch.device(device).type
        answers.append(fitted.predict_proba(x) if "Classifier" in name else fitted.predict(x, return_std=True))
        if "Regressor" in name:
            assert np.isfinite(fitted.sample_y(x)).all()
    np.testing.assert_allclose(*answers, atol=0.02)


def test_collecting_statistics_waits_for_no_other_rank(monkeypatch):
    plain, x = BatchNormExtractor.mlp(2, widths=[4], num_draws=2), toy(100)[0]
    synchronized = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)  # a layer that tried would now raise
    for extractor in (plain, synchronized):
        collect_statistics(extractor, x)
    assert_close(synchronized.variances, plain.variances)
