"""Forward passes that run again or elsewhere, and optimizers and frameworks that call a model in their own way."""

import copy
import os
import subprocess
import sys

import pytest
import timm
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gpytorch_baker import freeze, initialize_from_data, kl_divergence, predict
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.mlls import MonteCarloObjective
from gpytorch_baker.nn import BaKerLinear, BaKerNet, BatchNormExtractor

from ..cases import CASES
from ..helpers import Exact, our_warnings, skip_failed_download, train, without_kl


class Checkpointed(nn.Sequential):
    is_reentrant = None

    def forward(self, x):
        run = super().forward
        return run(x) if self.is_reentrant is None else checkpoint(run, x, use_reentrant=self.is_reentrant)


def gradients(extractor, x, inducing):
    extractor, inducing = copy.deepcopy(extractor), inducing.clone().requires_grad_()
    features, points = extractor(x, inducing_inputs=inducing)
    (features @ points.mT).sin().sum().backward()
    return [inducing.grad, *(parameter.grad for parameter in extractor.parameters())]


@pytest.mark.parametrize("bound", [None, 0.5])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_keeps_inducing_inputs_out_of_the_statistics(is_reentrant, bound):
    network = Checkpointed(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
    extractor = BatchNormExtractor(network, num_features=2, input_shape=(3,), spectral_bound=bound).double()
    x, inducing = torch.randn(12, 3).double(), 3 + torch.randn(4, 3).double()
    expected = gradients(extractor, x, inducing)
    network.is_reentrant = is_reentrant
    assert_close(gradients(extractor, x, inducing), expected)


@pytest.mark.parametrize("bound", [None, 1.0])
def test_timms_checkpointing(bound):
    network = timm.create_model("test_efficientnet", num_classes=2)
    extractor = BatchNormExtractor(network, num_features=2, input_shape=(3, 16, 16), spectral_bound=bound).double()
    x, inducing = torch.randn(6, 3, 16, 16).double(), 2 + torch.randn(2, 3, 16, 16).double()
    expected = gradients(extractor, x, inducing)
    network.set_grad_checkpointing()
    assert_close(gradients(extractor, x, inducing), expected)


def replica_of(module):
    """What ``nn.DataParallel`` runs on each device: shallow copies, whose parameters are functions of the originals."""
    replica = module._replicate_for_data_parallel()
    replica._modules.update({name: replica_of(child) for name, child in module.named_children()})
    replica._buffers.update({name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)})
    vars(replica).update({name: None if p is None else p * 1 for name, p in module._parameters.items()})
    return replica


def test_replicas_share_the_draws_of_a_plain_loop():
    def outputs(layer, call):
        seen, x = [], torch.ones(2, 3)
        train(lambda: seen.append(call(layer, x)) or seen[-1].sum() - kl_divergence(layer), layer, 4, lr=0.0)
        return torch.stack(seen).detach()

    layer = BaKerLinear(3, 4)
    expected = outputs(copy.deepcopy(layer), lambda layer, x: layer(x))
    assert len(expected.unique(dim=0)) == 4
    assert_close(outputs(layer, lambda layer, x: torch.cat([replica_of(layer)(row) for row in x.split(1)])), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [lambda: BaKerNet(3, 1, widths=(4, 3)), lambda: BatchNormExtractor.mlp(3, widths=[4])]
)
def test_compile_makes_no_graph_for_a_new_step(build):
    torch.compiler.reset()
    graphs, net, x = [], build(), torch.randn(5, 3)
    plain = copy.deepcopy(net)
    compiled = torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph)
    train(lambda: compiled(x).sum() - kl_divergence(net), net, 3)
    count = len(graphs)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(lambda: compiled(x).sum() - kl_divergence(net), net, 3)
    for _ in range(2):
        train(lambda: plain(x).sum() - kl_divergence(plain), plain, 3)
    assert len(graphs) == count > 0
    assert_close(net.state_dict(), plain.state_dict())


@without_kl
@pytest.mark.parametrize("copula", ["gaussian", "frank"])
def test_the_transforms_of_torch_func(copula):
    net, x = BaKerNet(3, 2, widths=(4, 3), copula=copula).double(), torch.randn(5, 3).double()
    expected = torch.autograd.functional.jacobian(net, x)
    assert_close(torch.func.jacrev(net)(x), expected)
    assert_close(torch.func.jacfwd(net)(x), expected)
    by_row = torch.func.vmap(torch.func.jacrev(lambda row: net(row[None])[0]))(x)
    assert_close(by_row, expected.sum(2))
    found = torch.func.grad(lambda p: torch.func.functional_call(net, p, x).sum())(dict(net.named_parameters()))
    assert_close(list(found.values()), list(torch.autograd.grad(net(x).sum(), list(net.parameters()))))


@pytest.mark.parametrize("name", ["exact, scaled", "exact, warped", "dklbn, input space", "neighbors, shared field"])
def test_jacrev_of_a_frozen_model(name):
    case = CASES[name]().fit()
    frozen, x = freeze(case.model, num_draws=2), case.x[:3] + 0.1
    if name.startswith("neighbors"):
        with pytest.raises(RuntimeError, match="torch.autograd"):
            torch.func.jacrev(frozen)(x)
    else:
        assert_close(torch.func.jacrev(frozen)(x), torch.autograd.functional.jacobian(frozen, x))


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.9)}], ids=["mean", "exponential"])
@pytest.mark.parametrize(
    "name", ["exact, heteroskedastic", "svgp, stationary", "dklbn, baker head", "net, convolutional"]
)
def test_an_average_of_equal_models_is_that_model(name, options):
    case = CASES[name]().fit()
    average = AveragedModel(case.model, use_buffers=True, **options)
    for _ in range(3):
        average.update_parameters(case.model)
    for (key, found), own in zip(average.module.named_buffers(), case.model.buffers(), strict=True):
        assert "_constraint" in key or torch.allclose(found, own)  # torch averages GPyTorch's infinite bounds to NaN


def fit_by_lbfgs(seed, num_draws):
    torch.manual_seed(seed)
    x = 6 * torch.rand(160, 1).double()
    y = x[:, 0].sin() + 0.1 * torch.randn(160)
    model = Exact(x[:60], y[:60], ScaleKernel(BaKerKernel(1, num_pairs=16))).double()
    initialize_from_data(model, x[:60], y[:60])
    objective = MonteCarloObjective(ExactMarginalLogLikelihood(model.likelihood, model), num_draws, parallel=True)
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = -objective(x[:60], y[:60])
        loss.backward()
        return loss

    with our_warnings() as messages:
        losses = [optimizer.step(closure).item() for _ in range(4)]
    return -predict(model, x[60:], num_draws=8).log_prob(y[60:]).mean(), messages, losses


@pytest.mark.parametrize("seed", range(3))
def test_lbfgs_on_a_fixed_set_of_draws(seed):
    nll, messages, losses = fit_by_lbfgs(seed, 16)
    assert losses == sorted(losses, reverse=True)
    assert messages == [] and nll < -0.5  # the noise alone gives -0.88, with a standard error of 0.07


def test_lbfgs_on_one_draw_names_the_way():
    (message,) = fit_by_lbfgs(0, 1)[1]
    assert "MonteCarloObjective" in message


def test_logging_a_set_of_draws_does_not_make_it_the_objective():
    case = CASES["exact, scaled"]()
    MonteCarloObjective(case.mll, 16)(case.x, case.y)
    optimizer = torch.optim.LBFGS(case.model.parameters(), max_iter=1)
    with pytest.warns(UserWarning, match="L-BFGS"):
        optimizer.step(lambda: (loss := -case.objective()).backward() or loss)


UNDER_PYRO = """
import gpytorch, pyro, torch
from gpytorch_baker import kl_divergence
from gpytorch_baker.kernels import BaKerKernel
from tests.helpers import SVGP, Exact, toy

(x, y), kernel = toy(12), BaKerKernel(2, num_pairs=2)
for strategy in ({}, {"strategy": gpytorch.variational.VariationalStrategy}):
    model = SVGP(x[:4], kernel + kernel, **strategy)
    elbo = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, 12, combine_terms=False)
    for step in range(4):
        trace = pyro.poutine.trace(model.pyro_model).get_trace(x)
        torch.testing.assert_close(trace.nodes[".log_prior"]["fn"].log_factor, -kl_divergence(model))
        if step % 2:
            _, kl, prior, _ = elbo(model(x), y)
            inducing = gpytorch.variational.VariationalStrategy.kl_divergence(model.variational_strategy)
            torch.testing.assert_close(12 * (kl - prior), inducing + kl_divergence(model))

model = Exact(x, y, kernel)
model.likelihood.register_prior("noise_prior", gpytorch.priors.UniformPrior(0.01, 0.5), "noise")

def sampled(x, y):
    with gpytorch.settings.fast_computations(False, False, False):
        drawn = model.pyro_sample_from_prior()
        pyro.sample("y", drawn.likelihood(drawn(x)), obs=y)

chain = pyro.infer.MCMC(pyro.infer.NUTS(sampled, max_tree_depth=2), 5, 5, disable_progbar=True)
chain.run(x, y)
assert chain.get_samples()["likelihood.noise_prior"].std() > 0
"""


@pytest.mark.slow
def test_pyro(tmp_path):
    """In a process of its own, since GPyTorch's classes differ when it finds Pyro."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--retries=1", f"--target={tmp_path}"]
    if subprocess.run([*install, "pyro-ppl", "pyro-api", "opt_einsum"], capture_output=True).returncode:
        skip_failed_download("pip could not fetch Pyro.")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = subprocess.run([sys.executable, "-c", UNDER_PYRO], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
