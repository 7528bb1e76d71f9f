"""When a draw changes, for each way of optimizing."""

import copy
import pickle
import subprocess
import sys

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gpytorch_baker import redraw, settings
from gpytorch_baker.kernels import BaKerKernel

from ..helpers import SVGP, Exact, our_warnings, recording_draws, single_draws, toy, without_kl


@pytest.fixture(params=["exact", "exact scaled", "svgp scaled"])
def setup(request):
    x, y = toy()
    kernel = BaKerKernel(2, num_pairs=4)
    covariance = ScaleKernel(kernel) if "scaled" in request.param else kernel
    if "exact" in request.param:
        model = Exact(x, y, covariance)
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    else:
        model = SVGP(x[:5], covariance)
        mll = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, len(y))

    def backward(between=lambda: None):
        output = model(x)
        between()
        loss = -mll(output, y)
        loss.backward()
        return loss

    return kernel, mll, backward


def draws_per_step(kernel, step, num_steps=3):
    """The number of distinct draws within each step, and over all of them."""
    seen = []
    for _ in range(num_steps):
        with recording_draws(kernel) as (log,):
            step()
        seen.append(set(log))
    return [len(draws) for draws in seen], len(set.union(*seen))


ONE_EACH, ONE_FOR_ALL = ([1, 1, 1], 3), ([1, 1, 1], 1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("accumulated", [1, 3])
@pytest.mark.parametrize("frozen", [False, True])
def test_adam(setup, fused, accumulated, frozen):
    kernel, mll, backward = setup
    kernel.requires_grad_(not frozen)
    optimizer = torch.optim.Adam(mll.parameters(), fused=fused)
    assert draws_per_step(kernel, lambda: ([backward() for _ in range(accumulated)], optimizer.step())) == ONE_EACH


def test_lbfgs_keeps_the_draw_through_its_line_search(setup):
    kernel, mll, backward = setup
    optimizer = torch.optim.LBFGS(mll.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    assert draws_per_step(kernel, lambda: optimizer.step(lambda: (optimizer.zero_grad(), backward())[1])) == ONE_EACH


def test_two_optimizers_and_an_evaluation_between_steps(setup):
    kernel, mll, backward = setup
    optimizers = [torch.optim.Adam(module.parameters()) for module in (mll.likelihood, kernel)]

    def step():
        with torch.no_grad():
            kernel.features(torch.zeros(1, 2))
        backward()
        for optimizer in optimizers:
            optimizer.step()

    assert draws_per_step(kernel, step) == ONE_EACH


def test_an_unrelated_optimizer_does_not_split_a_step(setup):
    kernel, mll, backward = setup
    optimizer, other = torch.optim.Adam(mll.parameters()), torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    assert draws_per_step(kernel, lambda: (backward(other.step), optimizer.step())) == ONE_EACH


def test_a_loop_by_hand_calls_redraw(setup):
    kernel, mll, backward = setup
    assert draws_per_step(kernel, backward) == ONE_FOR_ALL
    assert draws_per_step(kernel, lambda: (backward(), redraw(mll))) == ONE_EACH


def test_many_gradients_on_one_draw_warn(setup):
    with our_warnings() as messages:
        for _ in range(110):
            setup[2]()
    assert len(messages) == 1
    assert "redraw" in messages[0]


def test_the_setting_turns_redraws_off(setup):
    kernel, mll, backward = setup
    optimizer = torch.optim.Adam(mll.parameters())
    with settings.auto_redraw(False):
        assert draws_per_step(kernel, lambda: (backward(), optimizer.step())) == ONE_FOR_ALL


@without_kl
def test_checkpointing_recomputes_with_the_same_draw():
    kernel, x = BaKerKernel(2, num_pairs=4), torch.randn(5, 2)
    optimizer = torch.optim.Adam(kernel.parameters())

    def step():
        checkpoint(lambda x: kernel.features(x).square().exp().sum(), x, use_reentrant=False).backward()
        optimizer.step()

    assert draws_per_step(kernel, step) == ONE_EACH


def test_a_pending_backward_survives_a_redraw():
    kernel, x = BaKerKernel(2, num_pairs=4), torch.randn(5, 2)
    twin = copy.deepcopy(kernel)
    loss = kernel.features(x).sum()
    redraw(kernel)
    loss.backward()
    twin.features(x).sum().backward()
    assert_close(kernel.bridge.raw_scale.grad, twin.bridge.raw_scale.grad)


def test_copies_made_mid_step_keep_the_draw(setup):
    kernel, _, backward = setup
    x = torch.randn(3, 2)
    backward()
    for twin in (copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))):
        assert_close(twin.features(x), kernel.features(x), rtol=0, atol=0)


@single_draws
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wrap", [lambda kernel: kernel, ScaleKernel])
def test_blocks_evaluated_apart_equal_the_joint_matrix(training, wrap):
    kernel, z, x = wrap(BaKerKernel(2, num_pairs=4)).train(training), torch.randn(3, 2), torch.randn(5, 2)
    rows = [torch.cat([kernel(a, b).to_dense() for b in (z, x)], -1) for a in (z, x)]
    assert_close(torch.cat(rows), kernel(torch.cat([z, x])).to_dense())


def test_redraw_follows_the_global_seed():
    kernel, x, features = BaKerKernel(2), torch.randn(3, 2), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        redraw(kernel)
        features.append(kernel.features(x))
    assert torch.equal(features[0], features[2])
    assert not torch.equal(features[0], features[1])


@pytest.mark.slow
def test_importing_changes_nothing_in_torch():
    code = """
import torch, gpytorch
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
def state():
    return len(hooks), torch.get_rng_state().tolist(), torch.distributions.Distribution._validate_args
before = state()
import gpytorch_baker
assert state() == before
kernel = gpytorch_baker.kernels.BaKerKernel(1)
for _ in range(2):
    kernel.features(torch.zeros(1, 1)).sum().backward()
assert len(hooks) == before[0] + 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)
