"""LowRankGP and its streaming objective against dense float64."""

import copy
import math
from unittest import mock

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import LinearKernel, RBFKernel, RFFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_baker import freeze, initialize_from_data, kl_divergence, predict
from gpytorch_baker.kernels import BaKerKernel, DeepBaKerKernel
from gpytorch_baker.mlls import StreamingMarginalLogLikelihood
from gpytorch_baker.models import LowRankGP

from ..contracts.test_contract import LargestTensor
from ..helpers import Exact, dense_posterior, perturb, single_draws, toy, train, unchanged

pytestmark = single_draws
N = 50


def streaming(model):
    return StreamingMarginalLogLikelihood(model.likelihood, model)


def build(source, noise_kind, folder, n=N):
    """A model on the first ``n`` of ``N`` rows, and all the rows with their total noise."""
    torch.manual_seed(0)
    (x, y), known = toy(N, dtype=torch.float64), 0.05 + torch.rand(N).double()
    likelihood = GaussianLikelihood()
    if noise_kind != "learned":
        likelihood = FixedNoiseGaussianLikelihood(known[:n], learn_additional_noise=noise_kind == "both")
    data = x[:n], y[:n]
    if source == "memmap":
        for name, part in zip("xy", data, strict=True):
            np.save(folder / f"{name}{n}.npy", part.numpy())
        data = [np.load(folder / f"{name}{n}.npy", mmap_mode="r") for name in "xy"]
    elif source == "loader":
        data = DataLoader(TensorDataset(*data, *[known[:n]] * (noise_kind != "learned")), 11, shuffle=True), None
    prior = gpytorch.priors.GammaPrior(2.0, 2.0)
    kernel = ScaleKernel(
        LinearKernel()
        + RFFKernel(2, 2)
        + ScaleKernel(BaKerKernel(1, num_pairs=3, active_dims=[1]))
        + DeepBaKerKernel(2, widths=[2, 2]),
        outputscale_prior=prior,
    )
    model = perturb(LowRankGP(*data, likelihood, kernel, mean=gpytorch.means.LinearMean(2), chunk_size=7).double())
    return (
        model,
        x,
        y,
        known,
        likelihood.noise.expand(N) if noise_kind == "learned" else known + likelihood.second_noise,
    )


class Dense(torch.nn.Module):
    """The kernel of ``build``, term by term."""

    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x):
        return self.kernel.outputscale * sum(term(x).to_dense() for term in self.kernel.base_kernel.kernels)


SOURCES = pytest.mark.parametrize("source", ["tensors", "memmap", "loader"])
NOISES = pytest.mark.parametrize("noise_kind", ["learned", "fixed", "both"])


@SOURCES
@NOISES
def test_the_objective_and_its_gradient(source, noise_kind, tmp_path):
    model, x, y, _, noise = build(source, noise_kind, tmp_path)
    kernel = model.covar_module
    marginal = torch.distributions.MultivariateNormal(model.mean_module(x), Dense(kernel)(x) + noise.diag())
    expected = (marginal.log_prob(y) - kl_divergence(model) + kernel.outputscale_prior.log_prob(kernel.outputscale)) / N
    actual = streaming(model)()
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value, list(model.parameters())) for value in (actual, expected)))


@SOURCES
@NOISES
def test_predictions_and_new_rows(source, noise_kind, tmp_path):
    model, x, y, known, noise = build(source, noise_kind, tmp_path, n=40)
    test_x, new = torch.randn(4, 2).double(), {} if noise_kind == "learned" else {"noise": known[40:]}

    def check(model, n):
        mean, covariance = dense_posterior(
            Dense(model.covar_module), 0, x[:n], (y - model.mean_module(x))[:n], noise[:n], test_x
        )
        assert_close(
            (model(test_x).mean, model(test_x).covariance_matrix), (mean + model.mean_module(test_x), covariance)
        )

    check(model.eval(), 40)
    frozen = freeze(model, num_draws=2)
    with mock.patch.object(LowRankGP, "chunks", side_effect=AssertionError("an old row was read")):
        fantasy = model.get_fantasy_model(x[40:], y[40:], **new)
        check(fantasy, N)
        check(model, 40)
        frozen.update(x[40:], y[40:], **new)
    check(fantasy.train().eval(), N)
    updated, refitted = frozen.predict(test_x), predict(fantasy, test_x, num_draws=2)
    assert_close((updated.draw_means, updated.draw_variances), (refitted.draw_means, refitted.draw_variances))


@given(n=st.integers(1, 30), chunk_size=st.integers(1, 40), num_pairs=st.integers(1, 20))
def test_any_chunks_equal_the_stock_objective(n, chunk_size, num_pairs):
    (x, y), kernel = toy(n, dtype=torch.float64), ScaleKernel(BaKerKernel(2, num_pairs=num_pairs))
    stock = Exact(x, y, kernel).double()
    model = LowRankGP(x, y, stock.likelihood, kernel, chunk_size=chunk_size)
    assert_close(streaming(model)(), gpytorch.mlls.ExactMarginalLogLikelihood(stock.likelihood, stock)(stock(x), y))
    assert_close(predict(model, -x, num_draws=2).variance, predict(stock, -x, num_draws=2).variance)


@pytest.mark.parametrize("noise", [1.0, 1e-2, 1e-4, 1e-6])
@pytest.mark.parametrize(("n", "d"), [(2000, 2), (50_000, 2), (5000, 8)])
def test_float32_against_float64(n, d, noise):
    x = torch.randn(n, d)
    y = torch.sin(x[:, 0]) + noise**0.5 * torch.randn(n)
    likelihood = GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive()).initialize(noise=noise)
    model = LowRankGP(x, y, likelihood, ScaleKernel(BaKerKernel(d, num_pairs=64)))
    precise = copy.deepcopy(model).double()
    kernel, variance = precise.covar_module, precise.likelihood.noise
    features = kernel.outputscale.sqrt() * kernel.base_kernel.features(x.double())
    # By a QR factorization of the stacked least-squares problem, which never forms the Gram matrix.
    stacked = torch.cat([features / variance.sqrt(), torch.eye(128).double()])
    target = torch.cat([(y - precise.mean_module.constant).double() / variance.sqrt(), torch.zeros(128).double()])
    q, r = torch.linalg.qr(stacked)
    quadratic, logdet = (target - q @ (q.T @ target)).square().sum(), 2 * r.diagonal().abs().log().sum()
    expected = -(0.5 * (quadratic + logdet + n * (2 * math.pi * variance[0]).log()) + kl_divergence(precise)) / n

    actual = streaming(model)()
    assert_close(actual.double(), expected, atol=1e-3, rtol=1e-4)
    gradients = [
        torch.autograd.grad(value, list(gp.parameters())) for value, gp in ((actual, model), (expected, precise))
    ]
    rounding = 1e-5 + 1e-7 * sum(gradient.norm() for gradient in gradients[1])  # float32 cannot resolve less than this
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm() + rounding


def test_float32_products_are_used_only_where_they_are_accurate():
    x, y = toy(5000, d=8)
    model = LowRankGP(x, y, GaussianLikelihood(), BaKerKernel(8, num_pairs=64))
    assert model.solve().dtype == torch.float32
    model.likelihood.noise, model.covar_module.lengthscale = 2e-4, 30.0
    assert model.solve().dtype == torch.float64


def test_no_tensor_grows_with_the_rows(tmp_path):
    x, y = (part.numpy() for part in toy(20_000))
    model = LowRankGP(x, y, GaussianLikelihood(), BaKerKernel(2, num_pairs=4), chunk_size=500)
    initialize_from_data(model, x, y)
    with LargestTensor() as largest:
        train(streaming(model), model, 1)
        predict(model, torch.zeros(3, 2), num_draws=1)
    assert largest.size == 500 * 8


def test_bad_input():
    x, y = toy(N)

    def evaluate(x=x, y=y, kernel=None, likelihood=None, **options):
        model = LowRankGP(x, y, likelihood or GaussianLikelihood(), kernel or BaKerKernel(2), **options)
        with unchanged(model):
            return streaming(model)()

    dropping = DataLoader(TensorDataset(x, y), 16, shuffle=True, drop_last=True)
    fixed = FixedNoiseGaussianLikelihood(torch.ones(N - 1))
    for options, error, message in [
        ({"y": y[:, None]}, ValueError, "y must be n"),
        ({"y": y[1:]}, ValueError, "y must be n"),
        ({"y": y.log()}, ValueError, "train_y has .* NaN"),
        ({"x": x.double().numpy()}, TypeError, "dtype"),
        ({"x": x.tolist()}, TypeError, "NumPy arrays"),
        ({"x": x[:0], "y": y[:0]}, ValueError, "no training rows"),
        ({"kernel": RBFKernel()}, TypeError, "finitely many features"),
        ({"kernel": BaKerKernel(2, batch_shape=[2])}, ValueError, "batched"),
        ({"likelihood": fixed}, ValueError, "a value for each"),
        ({"x": dropping, "y": None}, RuntimeError, "drop_last"),
        ({"x": dropping, "y": None, "likelihood": fixed}, ValueError, r"\(x, y, noise\)"),
        ({"distributed": True}, RuntimeError, "torchrun"),
    ]:
        with pytest.raises(error, match=message):
            evaluate(**options)
    with pytest.raises(TypeError, match="Only an exact GP"):
        freeze(torch.nn.Linear(2, 1), GaussianLikelihood()).update(x, y)
    with pytest.raises(ValueError, match="shape"):
        freeze(Exact(x, y, BaKerKernel(2)), num_draws=1).update(x, y[:, None])


def test_the_objective_takes_only_a_low_rank_gp_and_its_own_likelihood():
    x, y = toy(N)
    lookalike, model = Exact(x, y, BaKerKernel(2)), LowRankGP(x, y, GaussianLikelihood(), BaKerKernel(2))
    lookalike.solve = model.solve
    for arguments in ((lookalike.likelihood, lookalike), (GaussianLikelihood(), model)):
        with pytest.raises(TypeError, match="Pass a LowRankGP and its own likelihood"):
            StreamingMarginalLogLikelihood(*arguments)
