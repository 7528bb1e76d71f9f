"""Our kernels as the ``covar_module`` of BoTorch's ``SingleTaskGP``."""

import copy
import subprocess
import sys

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
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.optim.fit import fit_gpytorch_mll_scipy
from botorch.optim.utils import sample_all_priors
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths, gen_kernel_features
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood

from gpytorch_baker import initialize_from_data, predict, redraw
from gpytorch_baker.botorch import fit_over_draws
from gpytorch_baker.kernels import BaKerKernel, DeepBaKerKernel, ExpectedBaKerKernel, WarpedBaKerKernel

from ..helpers import assert_mean_near, dense_posterior, our_warnings, perturb, single_draws, unchanged

pytestmark = single_draws


def surrogate(num_outputs=1):
    x = torch.linspace(0, 1, 30, dtype=torch.float64).unsqueeze(-1)  # a gap would be worth exploring
    y = (-((x - 0.3) ** 2) + 0.02 * torch.randn_like(x)).repeat(1, num_outputs)
    kernel = BaKerKernel(1, num_pairs=16, batch_shape=[num_outputs] if num_outputs > 1 else [])
    model = SingleTaskGP(x, y, covar_module=ScaleKernel(kernel))
    return model, ExactMarginalLogLikelihood(model.likelihood, model)


def fitted(num_outputs=1):
    model, mll = surrogate(num_outputs)
    fit_gpytorch_mll(mll, optimizer=fit_over_draws)
    return model, mll


def test_a_fit_holds_on_fresh_draws():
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
    assert any("fit_over_draws" in message for message in messages)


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


KERNELS = {
    "baker": lambda **options: BaKerKernel(2, num_pairs=4, **options),
    "deep": lambda **options: DeepBaKerKernel(2, widths=(6, 4), **options),
    "expected": lambda **options: ExpectedBaKerKernel(2, **options),
    "warped": lambda **options: WarpedBaKerKernel(RBFKernel(), 2, **options),
}


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_gives_the_posterior_of_its_draw(name):
    x, test_x = torch.rand(12, 2, dtype=torch.float64), torch.rand(3, 2, dtype=torch.float64)
    model = SingleTaskGP(x, x[:, :1].sin(), covar_module=ScaleKernel(KERNELS[name]()), outcome_transform=None)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    fit_gpytorch_mll(mll, optimizer=fit_over_draws, optimizer_kwargs={"step_limit": 3})
    posterior, mean = model.posterior(test_x).distribution, model.mean_module.constant
    expected = dense_posterior(model.covar_module, mean, x, model.train_targets, model.likelihood.noise, test_x)
    torch.testing.assert_close((posterior.mean, posterior.covariance_matrix), expected)


@pytest.mark.parametrize("name", KERNELS)
def test_the_features_of_paths_give_the_kernel(name):
    kernel = perturb(ScaleKernel(KERNELS[name](batch_shape=[2], active_dims=[2, 0]))).double().eval()
    kernel.base_kernel.center += 0.5
    x = torch.randn(3, 3, dtype=torch.float64)
    maps = [gen_kernel_features(kernel, num_inputs=3, num_outputs=512) for _ in range(30)]
    features = torch.stack([feature_map(x) for feature_map in maps])
    assert features.size(-1) == maps[0].num_outputs
    assert_mean_near(features @ features.mT, kernel(x).to_dense(), sigmas=5)


def test_paths_follow_the_posterior_until_a_redraw():
    model, x = surrogate()[0].eval(), torch.rand(3, 1, dtype=torch.float64)
    paths, kept = (draw_matheron_paths(m, torch.Size([1024])) for m in (model, copy.deepcopy(model)))
    posterior, values = model.posterior(x), kept(x)
    scores = (paths(x) - posterior.mean.T) / posterior.variance.T.sqrt()
    assert_mean_near(scores, 0)
    assert_mean_near(scores.square(), 1)
    redraw(model)
    assert torch.equal(kept(x), values)
    with pytest.raises(RuntimeError, match="redrawn"):
        paths(x)


def test_initialization_sees_the_transformed_data():
    x = 1000 * torch.rand(20, 1, dtype=torch.float64)
    model = SingleTaskGP(x, x + 500, covar_module=ScaleKernel(BaKerKernel(1)), input_transform=Normalize(1))
    with unchanged(model.outcome_transform):
        initialize_from_data(model, x, x + 500)
    assert 0 < model.covar_module.base_kernel.center < 1
    assert model.mean_module.constant.item() == pytest.approx(0, abs=1e-9)
    assert model.covar_module.outputscale.item() == pytest.approx(19 / 20)


@pytest.mark.slow
def test_the_package_needs_botorch_only_for_this_part():
    code = "import sys, gpytorch_baker; assert 'botorch' not in sys.modules; sys.modules['botorch'] = None"
    result = subprocess.run([sys.executable, "-c", f"{code}; import gpytorch_baker.botorch"], capture_output=True)
    assert b"clone[botorch]" in result.stderr.splitlines()[-1]
