"""BaKerKernel as the ``covar_module`` of BoTorch's ``SingleTaskGP``."""

from functools import partial

import pytest
import torch
from botorch.acquisition import (
    LogExpectedImprovement,
    qKnowledgeGradient,
    qLogExpectedImprovement,
    qLogNoisyExpectedImprovement,
)
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.optim.fit import fit_gpytorch_mll_scipy, fit_gpytorch_mll_torch
from botorch.optim.utils import sample_all_priors
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood

from gpytorch_baker import predict, redraw
from gpytorch_baker.kernels import BaKerKernel

from .helpers import our_warnings, single_draws, unchanged

pytestmark = single_draws


def surrogate(num_outputs=1):
    x = torch.rand(30, 1, dtype=torch.float64)
    y = (-((x - 0.3) ** 2) + 0.02 * torch.randn_like(x)).repeat(1, num_outputs)
    kernel = BaKerKernel(1, num_pairs=16, batch_shape=[num_outputs] if num_outputs > 1 else [])
    model = SingleTaskGP(x, y, covar_module=ScaleKernel(kernel))
    return model, ExactMarginalLogLikelihood(model.likelihood, model)


def fitted(num_outputs=1):
    model, mll = surrogate(num_outputs)
    options = {"optimizer": partial(torch.optim.Adam, lr=0.05), "step_limit": 200, "stopping_criterion": None}
    fit_gpytorch_mll(mll, optimizer=fit_gpytorch_mll_torch, optimizer_kwargs=options)
    return model, mll


def test_a_fit_with_torch_holds_on_fresh_draws():
    model, mll = fitted()

    def objective():
        return mll.train()(model(*model.train_inputs), model.train_targets).item()

    model.covar_module.base_kernel.bridge._due = False
    last, fresh = objective(), torch.tensor([(redraw(model), objective())[1] for _ in range(50)])
    assert abs(last - fresh.mean()) < 4 * fresh.std() < 1


def test_a_fit_with_scipy_warns():
    _, mll = surrogate()
    with our_warnings() as messages:
        fit_gpytorch_mll_scipy(mll, options={"maxiter": 120})
    assert any("fit_gpytorch_mll_torch" in message for message in messages)


def test_losing_the_low_rank_solve_warns():
    with our_warnings() as messages:
        BaKerKernel(1)(torch.randn(5000, 1)).evaluate_kernel()
    assert ["fast_computations()" in message for message in messages] == [True]


def test_restarts_leave_the_bridge_alone():
    model, _ = surrogate()
    with unchanged(model.covar_module):
        sample_all_priors(model)


def test_acquisition_functions():
    model, _ = fitted()
    bounds = torch.tensor([[0.0], [1.0]]).double()
    for acquisition in (LogExpectedImprovement(model, 0.0), qLogNoisyExpectedImprovement(model, model.train_inputs[0])):
        best, _ = optimize_acqf(acquisition, bounds, q=1, num_restarts=2, raw_samples=32)
        assert abs(best.item() - 0.3) < 0.15
    x = torch.rand(2, 5, 1, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(qKnowledgeGradient(model, num_fantasies=4)(x).sum(), x)
    assert gradient.isfinite().all()
    assert gradient[:, 0].abs().min() > 0


def test_monte_carlo_acquisition_without_transforms():
    x = torch.rand(10, 1, dtype=torch.float64)
    model = SingleTaskGP(x, x.sin(), covar_module=BaKerKernel(1, num_pairs=4), outcome_transform=None)
    sampled = qLogExpectedImprovement(model, 0.5, sampler=SobolQMCNormalSampler(torch.Size([4096]), seed=0))
    at = torch.ones(1, 1, 1).double()
    assert sampled(at).item() == pytest.approx(LogExpectedImprovement(model, 0.5)(at).item(), abs=0.02)


def test_several_outputs():
    model, _ = fitted(2)
    assert model.posterior(torch.full((1, 1), 0.3).double()).mean.abs().max() < 0.05


def test_predict_refuses_to_skip_transforms():
    with pytest.raises(ValueError, match="transforms"):
        predict(surrogate()[0], torch.zeros(1, 1).double())
