"""K draws per step, and the score-function gradient against the pathwise one."""

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from torch.testing import assert_close

from gpytorch_baker import redraw
from gpytorch_baker.bridge import Bridge, bridges
from gpytorch_baker.copulas import AliMikhailHaqCopula, ClaytonCopula, FrankCopula, GaussianCopula, GumbelCopula
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.mlls import MonteCarloObjective

from ..cases import kernels
from ..helpers import Exact, assert_mean_near, our_warnings, perturb, toy, train


def exact_mll(x, y, **options):
    model = Exact(x, y, ScaleKernel(BaKerKernel(x.size(-1), **options))).double()
    return gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)


@pytest.mark.parametrize("name", kernels.CASES)
def test_k_draws_in_turn_in_parallel_and_by_hand(name):
    case = kernels.CASES[name]().fit()
    case.both.double()
    x, y, parameters = case.x.double(), case.y.double(), list(case.both.parameters())
    results = [MonteCarloObjective(case.mll, 3, **way)(x, y) for way in ({}, {"parallel": True}, {"low_memory": True})]
    noise = {bridge: bridge.draw_set(3) for bridge in bridges(case.model) if bridge.is_random}
    by_hand = 0
    for k in range(3):
        for bridge, draws in noise.items():
            bridge.noise = draws[k]
        by_hand = by_hand + case.mll(case.model(x), y) / 3
    expected = torch.autograd.grad(by_hand, parameters)
    for result in results:
        assert_close(result, by_hand)
        assert_close(torch.autograd.grad(result, parameters), expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("gradient", ["pathwise", "score"])
def test_one_set_of_draws_per_step(gradient):
    x, y = toy(dtype=torch.float64)
    objective = MonteCarloObjective(exact_mll(x, y, num_pairs=2, gradient=gradient), 40)
    optimizer, values = torch.optim.SGD(objective.parameters(), lr=0.0), []
    with our_warnings() as messages:
        for _ in range(2):
            step = [objective(x, y) for _ in range(2)]
            sum(step).backward()
            optimizer.step()
            assert step[0] == step[1]
            values.append(step[0])
    assert values[0] != values[1]
    assert messages == []


def gradients(objective, x, y, repeats):
    bridge = bridges(objective)[0]
    samples = []
    for _ in range(repeats):
        redraw(objective)
        grads = torch.autograd.grad(objective(x, y).sum(), list(bridge.parameters()))
        samples.append(torch.cat([grad.flatten() for grad in grads]))
    return torch.stack(samples)


@pytest.mark.parametrize(
    "options",
    [
        *({"copula": copula} for copula in (GaussianCopula(0.5), ClaytonCopula(1.5), FrankCopula(-3.0))),
        *({"copula": copula} for copula in (GumbelCopula(1.5), AliMikhailHaqCopula(0.5), "independence")),
        {"spectrum": "laplacian"},
        {"posterior": "copula", "copula": GaussianCopula(0.5)},
        {"stationary": True},
        {"batch_shape": [2]},
    ],
    ids=str,
)
def test_both_gradients_have_the_same_mean(options):
    x, y = toy(6, d=1, dtype=torch.float64)
    mll = exact_mll(x, y, num_pairs=1, kl_weight=0.0, **options)  # the KL's gradient is exact, and would hide a fault
    mll.likelihood.noise = 0.1
    objective = MonteCarloObjective(mll, 500, parallel=True)
    pathwise = gradients(objective, x, y, 30)
    bridges(mll)[0].gradient = "score"
    difference = gradients(objective, x, y, 30) - pathwise
    assert_mean_near(difference, 0.0)
    assert pathwise.mean(0).norm() > 4 * difference.std(0).norm() / 30**0.5  # a zero gradient would not pass


@pytest.mark.parametrize("num_draws", [1, 2])
def test_the_control_variate_is_unbiased_and_lowers_the_variance(num_draws):
    class Quadratic(torch.nn.Module):
        """E = 10 + mu^2 + s^2, so the gradient is known."""

        def __init__(self):
            super().__init__()
            self.model = Bridge((1,), stationary=True, gradient="score", kl_weight=0).initialize(loc=1.0)

        def forward(self, draw, y):
            return 10 + draw.square().sum()

    objective = Quadratic()
    plain, controlled = (
        gradients(MonteCarloObjective(objective, num_draws, control_variates=on), 1.0, None, 1000)
        for on in (False, True)
    )
    for samples in (plain, controlled):
        assert_mean_near(samples, torch.tensor([2.0, 2 * 0.3**2]))
    assert (controlled.var(0) < 0.1 * plain.var(0)).all()


def test_training_with_the_score_gradient_raises_the_objective():
    x, y = toy(d=1, dtype=torch.float64)
    mll = exact_mll(x, y, num_pairs=2, gradient="score", kl_weight=0.1)
    mll.requires_grad_(False).likelihood.noise = 0.05
    bridge = perturb(bridges(mll)[0].requires_grad_(True))
    judge, objective = (MonteCarloObjective(mll, count, parallel=True) for count in (500, 16))
    before = judge(x, y)
    train(lambda: objective(x, y), bridge, 100)
    assert judge(x, y) > before + 0.5


def test_what_the_score_gradient_refuses():
    x, y = toy(dtype=torch.float64)
    mll = exact_mll(x, y, gradient="score")
    with pytest.raises(RuntimeError, match="MonteCarloObjective"):
        mll(mll.model(x), y).backward()
    with pytest.raises(ValueError, match="support"):
        MonteCarloObjective(exact_mll(x, y, gradient="score", copula=ClaytonCopula(-0.3)))(x, y)
    with pytest.raises(ValueError, match="squeeze"):
        MonteCarloObjective(mll)(x, y[:, None])
    with pytest.raises(ValueError, match="Unknown gradient"):
        BaKerKernel(1, gradient="reinforce")
