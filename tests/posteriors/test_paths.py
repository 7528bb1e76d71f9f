"""Sample paths against the dense covariance, and updates of the posteriors that have no Cholesky factor."""

import pickle

import pytest
import torch
from gpytorch import kernels
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.models import IndependentModelList
from torch.testing import assert_close

from gpytorch_baker import freeze, settings
from gpytorch_baker.kernels import BaKerKernel, ExpectedBaKerKernel, ModulatedBaKerKernel, WarpedBaKerKernel
from gpytorch_baker.kernels.monotone import MonotoneInputKernel
from gpytorch_baker.kernels.random_features import RandomFeatures
from gpytorch_baker.kernels.seasonal import GrowingKernel
from gpytorch_baker.models import NearestNeighborGP

from ..helpers import Exact, assert_mean_near, perturb, single_draws, toy
from .test_posteriors import X, fitted

pytestmark = single_draws

CASES = (
    *("exact, scaled", "exact, warped", "exact, rbf + baker", "exact, multitask", "exact, batch of tasks", "streaming"),
    *("exact dklbn, tasks", "svgp, modulated", "unwhitened", "stock lmc", "lmc, weight space", "independent, batched"),
    "dklbn, classes",
)
UPDATED = ("svgp, warped", "stock lmc", "exact, inducing point kernel")

KERNELS = {
    "rbf": lambda: kernels.RBFKernel(ard_num_dims=2),
    "matern 1/2": lambda: kernels.MaternKernel(0.5),
    "matern 5/2, batch": lambda: kernels.ScaleKernel(kernels.MaternKernel(batch_shape=torch.Size([2]))),
    "rq": lambda: kernels.RQKernel(batch_shape=torch.Size([2])),
    "periodic": lambda: kernels.PeriodicKernel(ard_num_dims=2),
    "mixture": lambda: kernels.SpectralMixtureKernel(3, ard_num_dims=2),
    "sum": lambda: kernels.ScaleKernel(kernels.CosineKernel(active_dims=[1])) + kernels.ConstantKernel(),
    "product": lambda: kernels.RBFKernel(active_dims=[0]) * BaKerKernel(2, num_pairs=3) + kernels.LinearKernel(),
    "tasks": lambda: kernels.MultitaskKernel(kernels.RBFKernel(), 2),
    "fields": lambda: ModulatedBaKerKernel(WarpedBaKerKernel(kernels.MaternKernel(), 1), 1, active_dims=[1]),
    "expected": lambda: ExpectedBaKerKernel(2),
    "expected, stationary": lambda: ExpectedBaKerKernel(2, stationary=True),
    "estimators'": lambda: GrowingKernel(MonotoneInputKernel(kernels.RBFKernel(), torch.randn(50, 2)), 0, 2.0),
}


def assert_paths_have_the_moments(frozen, x, count=3200):
    """A group of paths shares its features, so the standard errors come from independent sets of paths."""
    mean, covariance = frozen(x)[0].detach(), frozen.covariance(x).detach()
    values = torch.stack([frozen.sample_paths(count // 40, seed=seed)(x) for seed in range(40)]).detach()
    assert values.shape[2:] == mean.shape
    assert_mean_near(values.mean(1), mean, sigmas=5)
    deviations = (values - mean).reshape(40, -1, *covariance.shape[:-1])
    assert_mean_near((deviations.unsqueeze(-1) * deviations.unsqueeze(-2)).mean(1), covariance, sigmas=5)


@pytest.mark.parametrize("name", KERNELS)
def test_random_features_give_the_kernel_on_average(name):
    kernel, x = perturb(KERNELS[name]()).double().eval(), 0.5 * torch.randn(3, 2).double()
    with torch.no_grad():
        features = torch.stack([RandomFeatures(kernel, seed).called(x) for seed in range(60)])
        products, expected = features @ features.mT, kernel(x).to_dense()
    assert ((products.mean(0) - expected).abs() <= 5 * products.std(0) / 60**0.5 + 1e-6).all()


@pytest.mark.parametrize("name", CASES)
def test_paths_have_the_mean_and_the_covariance(name):
    assert_paths_have_the_moments(freeze(fitted(name).model, num_draws=2), X[:3])


@pytest.mark.parametrize("nu", [0.5, 2.5])
def test_they_keep_a_variance_that_is_far_below_the_priors(nu):
    x = torch.linspace(0, 1, 100).double().unsqueeze(-1)
    model = Exact(x, x[:, 0].sin(), kernels.MaternKernel(nu)).double()
    model.likelihood.noise = 1e-4
    frozen, new = freeze(model), x[10:12] + 0.005
    assert_paths_have_the_moments(frozen, new)
    ratios = [
        (frozen.sample_paths(16, seed=seed)(new) - frozen(new)[0]).square() / frozen(new)[1] for seed in range(20)
    ]
    assert torch.stack(ratios).mean((1, 2)).median() > 0.7  # so most groups have it, and not a few far too much


def test_paths_are_fixed_functions():
    x, y = toy(dtype=torch.float64)
    frozen = freeze(perturb(Exact(x, y, WarpedBaKerKernel(kernels.MaternKernel(), 2)).double()), num_draws=3)
    generator, paths = torch.get_rng_state(), frozen.sample_paths(8, seed=1)
    values = paths(X)
    assert values.shape == (8, len(X)) and torch.equal(generator, torch.get_rng_state())
    assert_close(paths(X[2:3]), values[:, 2:3])
    assert torch.equal(frozen.sample_paths(8, seed=1)(X), values) and not torch.equal(frozen.sample_paths(8)(X), values)
    assert torch.autograd.gradcheck(paths, X[:2].clone().requires_grad_(), atol=1e-4)
    frozen.update(X, X[:, 0])
    assert torch.equal(pickle.loads(pickle.dumps(paths))(X), values)
    assert_paths_have_the_moments(frozen, X[:3] + 0.1)


def test_a_list_and_factorizations_that_are_not_kept():
    x, y = toy(dtype=torch.float64)
    members = [Exact(x, y, kernel).double() for kernel in (kernels.RBFKernel(), ExpectedBaKerKernel(2))]
    assert_paths_have_the_moments(freeze(IndependentModelList(*members)), X[:2])
    model = perturb(Exact(x, y, WarpedBaKerKernel(kernels.RBFKernel(), 2)).double())
    with settings.max_frozen_bytes(1):
        lean = freeze(model, num_draws=2)
    assert_close(lean.sample_paths(3)(X), freeze(model, num_draws=2).sample_paths(3)(X))


@pytest.mark.parametrize("name", UPDATED)
def test_an_update_is_gaussian_conditioning(name):
    frozen, new = freeze(fitted(name).model, num_draws=1), X[:3] + 0.3
    mean, joint = frozen(torch.cat([new, X]))[0], frozen.covariance(torch.cat([new, X]))
    y, size = mean[:3] + 1, mean[:3].numel()
    gain = torch.linalg.solve(joint[:size, :size] + 0.1 * torch.eye(size), joint[:size, size:]).mT
    for rows in (slice(1), slice(1, 3)):
        frozen.update(new[rows], y[rows], noise=0.1)
    assert_close(frozen(X)[0].flatten(), mean[3:].flatten() + gain.sum(-1), atol=1e-5, rtol=1e-5)
    assert_close(frozen.covariance(X), joint[size:, size:] - gain @ joint[:size, size:], atol=1e-5, rtol=1e-5)
    assert_close(frozen(X)[1].flatten(), frozen.covariance(X).diagonal())
    if name.startswith(("svgp", "stock")):
        assert_paths_have_the_moments(frozen, X[:2])


def test_models_without_paths():
    x, y = toy()
    for model, message in [
        (Exact(x, y, kernels.PolynomialKernel(2)), "PolynomialKernel has no random features"),
        (NearestNeighborGP(x, y, GaussianLikelihood(), kernels.RBFKernel()), "Sample from the joint covariance"),
    ]:
        with pytest.raises(TypeError, match=message):
            freeze(model).sample_paths(2)


def test_an_update_in_inference_mode_leaves_the_prediction_differentiable():
    frozen = freeze(fitted("exact, warped").model, num_draws=2)
    with torch.inference_mode():
        frozen.update(X[:2] + 0.1, X[:2, 0] + 0.1)
    assert torch.autograd.gradcheck(frozen, X[2:4].clone().requires_grad_())
