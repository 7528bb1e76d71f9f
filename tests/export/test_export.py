"""Frozen models through ``torch.export`` and ONNX, against ``predict``."""

import copy
import gc
import logging
import subprocess
import sys

import gpytorch
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch.likelihoods import BernoulliLikelihood, StudentTLikelihood
from torch import nn
from torch.testing import assert_close

from gpytorch_baker import freeze, initialize_from_data
from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BaKerNet, BatchNormExtractor, collect_statistics

from ..cases import CASES, common, networks, streaming
from ..helpers import Exact, perturb, toy, unchanged

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="Export needs torch 2.9 or later.")

SIZES = (1, 2, 3, 6, 37)  # the example has 5 rows; 3 and 6 are also numbers of outputs and of inducing points
LATENT = ("mean", "variance")


@pytest.fixture(scope="module", autouse=True)
def _quick_exports():
    """Spare torch describing each tensor to pytest's log handlers, and Python searching the whole heap for cycles."""
    gc.freeze()
    logger = logging.getLogger("torch.__trace")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "propagate", True)
        patch.setattr(logger, "level", logging.WARNING)
        patch.setattr(logger, "handlers", [])
        yield
    gc.unfreeze()


def frozen_of(case, likelihood=None, dtype=torch.float32, num_draws=1):
    """Far from its start, where a warp is the identity and q(u) is the prior."""
    case = case.fit()
    perturb(case.both).to(dtype)
    case.x = case.x.to(dtype)
    return freeze(case.collect().model, likelihood or case.likelihood, num_draws=num_draws)


def lenet():
    return freeze(perturb(BaKerNet.lenet((1, 16, 16), 3), 0.05), SoftmaxLikelihood(3, 3), num_draws=1)


def image_classifier():
    model, x = DKLBN(BatchNormExtractor.conv((2, 7, 7), num_draws=2), 6, num_outputs=3), torch.randn(40, 2, 7, 7)
    model.extractor.network[2].weight.data[::2] *= -1  # pooling moves ahead of batch norm, whatever the sign
    initialize_from_data(model, x, torch.arange(40) % 3)
    collect_statistics(model, x, batch_size=8)
    return freeze(model, SoftmaxLikelihood(num_classes=3, mixing_weights=False))


MODELS = {  # how to make it, the shape of a row, and the outputs
    "exact": (lambda: frozen_of(CASES["exact, clayton"](), num_draws=2), [2], LATENT),
    "exact, warped": (lambda: frozen_of(CASES["exact, warped"]()), [2], LATENT),
    "variational, float64": (
        lambda: frozen_of(CASES["svgp, scaled"](), BernoulliLikelihood(), torch.float64),
        [2],
        (*LATENT, "probs"),
    ),
    "variational, warped": (lambda: frozen_of(CASES["svgp, warped"]()), [2], LATENT),
    "exact, heteroskedastic": (
        lambda: frozen_of(CASES["exact, heteroskedastic"](), num_draws=2),
        [2],
        (*LATENT, "observed_variance"),
    ),
    "variational, shared field": (lambda: frozen_of(CASES["svgp, shared field"]()), [2], ("mean", "observed_variance")),
    "net": (lambda: frozen_of(CASES["net, tasks"](), num_draws=2), [2], ("mean", "observed_variance")),
    "lenet": (lenet, [1, 16, 16], (*LATENT, "probs")),
    "dklbn": (lambda: frozen_of(CASES["dklbn, regression"](), num_draws=2), [2], LATENT),
    "dklbn, images": (image_classifier, [2, 7, 7], (*LATENT, "draw_variance", "probs")),
}


def batch(dim=0):
    return ({dim: torch.export.Dim("batch")},)


def build(name):
    """The module to export, an example, and pairs of other inputs and what ``predict`` makes of them."""
    make, shape, names = MODELS[name]
    frozen = make()
    example, *inputs = (torch.randn(n, *shape).to(next(frozen.parameters())) for n in (5, *SIZES))
    pairs = [(x, [getattr(frozen.predict(x), name) for name in names]) for x in inputs]
    return frozen if names == LATENT else frozen.returning(*names), example, pairs


def assert_agree(actual, expected):
    """The outputs for each of several batches, up to rounding.

    Rounding errors follow the scale of an output, which is its largest entry in all batches. One row's entry may be
    far smaller by cancellation, as the variance between two draws that nearly agree is.
    """
    for outputs, references in zip(zip(*actual, strict=True), zip(*expected, strict=True), strict=True):
        tolerance = 1e-4 if references[0].dtype == torch.float32 else 1e-8
        scale = max(reference.abs().max().item() for reference in references)
        assert_close(list(map(torch.as_tensor, outputs)), list(references), rtol=0, atol=tolerance * scale)


ELSEWHERE = """
import pathlib, sys, torch
for path in pathlib.Path().glob("*.pt2"):
    module = torch.export.load(path).module()
    torch.save([module(x) for x in torch.load(path.with_suffix(".in"))], path.with_suffix(".out"))
assert not {"gpytorch_baker", "gpytorch", "linear_operator"} & set(sys.modules)
"""


@pytest.mark.slow
def test_saved_programs_run_without_this_package(tmp_path):
    expected = {}
    for name in MODELS:
        module, example, pairs = build(name)
        program = torch.export.export(module, (example,), dynamic_shapes=batch())
        torch.export.save(program, tmp_path / f"{name}.pt2")
        inputs, expected[name] = zip(*pairs, strict=True)
        torch.save(inputs, tmp_path / f"{name}.in")
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=tmp_path, check=True)
    for name in MODELS:
        assert_agree(torch.load(tmp_path / f"{name}.out"), expected[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_onnx(name, tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    module, example, pairs = build(name)
    torch.onnx.export(module, (example,), tmp_path / "model.onnx", dynamic_shapes=batch(), verbose=False)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(tmp_path / "model.onnx", options, providers=["CPUExecutionProvider"])
    assert_agree([session.run(None, {"x": x.numpy()}) for x, _ in pairs], [expected for _, expected in pairs])

    x, expected = pairs[-1]
    x.view(len(x), -1)[:2, 0] = torch.tensor([torch.nan, torch.inf])
    outputs = [torch.as_tensor(output) for output in session.run(None, {"x": x.numpy()})]
    assert all(output[:2].isnan().all() for output in outputs)
    assert_agree([[output[2:] for output in outputs]], [[output[2:] for output in expected]])


def composite():
    linear = stock.ScaleKernel(stock.LinearKernel(active_dims=[1]))
    return common.variational(common.svgp(stock.RBFKernel() * stock.PeriodicKernel(active_dims=[0]) + linear))


class NetThenGP(nn.Module):
    def __init__(self, after=lambda output: output):
        super().__init__()
        self.net, self.gp, self.after = networks.net(2), common.svgp(stock.RBFKernel()), after

    def forward(self, x):
        return self.after(self.gp(self.net(x)))


OTHERS = {
    "composite kernel": composite,
    "streaming, with a linear kernel": lambda: streaming.streaming(common.baker() + stock.LinearKernel()),
    **{
        name: CASES[name]
        for name in (
            "exact, batch of tasks",
            "exact dklbn, tasks",
            "unwhitened",
            "lmc, weight space",
            "dklbn, input space",
            "dklbn, frozen layer",
            "dklbn, net",
        )
    },
}


def assert_exports(frozen, *leading):
    example = torch.randn(*leading, 5, 2)
    with unchanged(frozen):
        module = torch.export.export(frozen, (example,), dynamic_shapes=batch(len(leading))).module()
    inputs = [torch.randn(*leading, n, 2) for n in SIZES]
    assert_agree(map(module, inputs), [(each.mean, each.variance) for each in map(frozen.predict, inputs)])


@pytest.mark.parametrize("name", OTHERS)
def test_other_models(name):
    assert_exports(frozen_of(OTHERS[name](), num_draws=2 if name.startswith("dklbn") else 1))


def test_a_gp_inside_a_module():
    model = NetThenGP()
    model(torch.randn(4, 2))
    assert_exports(freeze(perturb(model), num_draws=1))


def test_batches_of_rows_with_missing_targets():
    x, y = toy()
    y[3] = torch.nan
    with gpytorch.settings.observation_nan_policy("mask"):
        frozen = freeze(perturb(Exact(x, y, stock.RQKernel(batch_shape=torch.Size([3])))))
    assert_exports(frozen, 4, 1)


def test_an_export_is_of_the_present_state_and_has_gradients():
    frozen = copy.deepcopy(frozen_of(CASES["exact, scaled"]())).double()
    frozen.update(*toy(dtype=torch.float64))
    x = torch.randn(4, 2, dtype=torch.float64)
    program = torch.export.export(frozen, (x,))
    assert not any(common.N in tensor.shape for tensor in (program.state_dict | program.constants).values())  # no rows
    module = program.module()
    x.requires_grad_()
    actual, expected = ((*f(x), *torch.autograd.grad(sum(f(x)).sum(), x)) for f in (module, frozen))
    assert_close(actual, expected)


def test_returning_in_eager_mode():
    frozen, x = frozen_of(CASES["dklbn, classes"](), num_draws=2), torch.randn(4, 2, requires_grad=True)
    prediction, probs = frozen.predict(x), frozen.returning("probs")(x)
    assert_close(
        (probs, *frozen.returning("stddev", "draw_means")(x)),
        (prediction.probs, prediction.stddev, prediction.draw_means),
    )
    assert torch.autograd.grad(probs[:, 0].sum(), x)[0].any()
    with pytest.raises(ValueError, match="NaN or infinite"):
        frozen.returning("probs")(x / 0)
    for names in (["interval"], []):
        with pytest.raises(ValueError, match="Choose one of 'mean'"):
            frozen.returning(*names)


class WritesIntoConstant(nn.Linear):
    def forward(self, x):
        result = torch.zeros(5, 1)
        result[:] = super().forward(x)
        return result


class Hadamard(Exact):
    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x) * 2)


def untrained(name, likelihood=None):
    return freeze(CASES[name]().model, likelihood, num_draws=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: untrained("exact, inducing point kernel"), "InducingPointKernel cannot be exported"),
        (lambda: untrained("decoupled"), "OrthogonallyDecoupledVariationalStrategy cannot be exported"),
        (lambda: freeze(Hadamard(*toy(), stock.RBFKernel())), "computes with kernel matrices"),
        (lambda: freeze(NetThenGP(lambda output: output.mean), num_draws=1), "reads the mean"),
        (lambda: freeze(WritesIntoConstant(2, 1)), "x.new_zeros"),
        (lambda: untrained("lmc, weight space", SoftmaxLikelihood(2, 2)).returning("probs"), "correlated outputs"),
        (lambda: freeze(nn.Linear(2, 1), StudentTLikelihood()).returning("observed_variance"), "quadrature"),
        (lambda: freeze(nn.Linear(2, 1)).returning("probs"), "needs a likelihood"),
        (lambda: freeze(BaKerNet(3, 1, widths=[2]), num_draws=1), "3 columns"),
    ],
)
def test_what_cannot_be_exported_says_why_and_leaves_torch_as_it_was(make, message):
    module, before = make(), (nn.Module.__call__, nn.Module.__getattr__)
    with pytest.raises((TypeError, ValueError), match=message):
        torch.export.export(module, (torch.randn(5, 2),))
    assert (nn.Module.__call__, nn.Module.__getattr__) == before


def test_onnx_passes_the_reason_on():
    pytest.importorskip("onnxscript")
    with pytest.raises(torch.onnx.OnnxExporterError, match="x.new_zeros"):
        torch.onnx.export(freeze(WritesIntoConstant(2, 1)), (torch.randn(5, 2),), verbose=False)


def test_strict_export_and_autocast_are_refused():
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="outside that block"):
        torch.export.export(freeze(nn.Linear(2, 1)), (torch.randn(5, 2),))
    with pytest.raises(Exception, match="Pass strict=False"):
        torch.export.export(freeze(nn.Linear(2, 1)), (torch.randn(5, 2),), strict=True)


def test_too_old_a_torch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1+cpu")
    with pytest.raises(RuntimeError, match="Upgrade torch"):
        torch.export.export(freeze(torch.nn.Linear(2, 1)), (torch.zeros(2, 2),))
