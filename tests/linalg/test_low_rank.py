"""The factored algebra against dense float64."""

import copy
import unittest
from unittest import mock

import gpytorch
import pytest
import torch
from gpytorch.kernels import LinearKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from linear_operator.operators import DiagLinearOperator, LowRankRootAddedDiagLinearOperator
from linear_operator.test import linear_operator_test_case
from torch.testing import assert_close

from gpytorch_baker import freeze, initialize_from_data, predict
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.linalg.operators import FeatureOperator

from ..helpers import SVGP, Exact, assert_mean_near, dense_posterior, perturb, single_draws, toy, train

pytestmark = single_draws


class TestFeatureOperator(linear_operator_test_case.RectangularLinearOperatorTestCase, unittest.TestCase):
    seed = 0

    def create_linear_op(self):
        return FeatureOperator(torch.randn(3, 5, 2, requires_grad=True), torch.randn(3, 6, 2, requires_grad=True))

    def evaluate_linear_op(self, operator):
        return operator.left @ operator.right.mT


@pytest.mark.parametrize("num_features", [3, 12])
def test_woodbury(num_features):
    features, noise, rhs = (
        torch.randn(2, 8, num_features).double(),
        torch.rand(8).double(),
        torch.randn(2, 8, 3).double(),
    )
    operator, dense = FeatureOperator(features) + DiagLinearOperator(noise), features @ features.mT + noise.diag()
    solved = torch.linalg.solve(dense, rhs)
    assert_close(operator.solve(rhs), solved)
    assert_close(operator.inv_quad_logdet(rhs, logdet=True), ((rhs * solved).sum((-1, -2)), dense.logdet()))
    assert_close(operator.logdet(), dense.logdet())
    assert_close(FeatureOperator(features).add_jitter(0.5).to_dense(), features @ features.mT + 0.5 * torch.eye(8))


@pytest.mark.parametrize(
    "compose",
    [lambda k: ScaleKernel(k, batch_shape=torch.Size([2])), lambda k: k + BaKerKernel(2), lambda k: k + LinearKernel()],
)
def test_what_stays_factored(compose):
    x, y = toy(1000)
    model = Exact(x, y, compose(BaKerKernel(2, num_pairs=4)))
    with mock.patch("linear_operator.utils.linear_cg") as cg:
        marginal = model.likelihood(model(x))
        assert isinstance(marginal.lazy_covariance_matrix.evaluate_kernel(), LowRankRootAddedDiagLinearOperator)
        marginal.log_prob(y).sum().backward()
        assert predict(model, x[:3], num_draws=2).variance.shape == (*model.covar_module.batch_shape, 3)
    cg.assert_not_called()


@pytest.mark.parametrize("num_features", [3, 130])
def test_the_fast_likelihood_against_the_plain_one(num_features):
    inputs = [torch.randn(2, 2500, num_features) / 10, torch.rand(2500) + 0.1, torch.randn(2, 2500, 1)]
    features, noise, rhs = inputs = [tensor.double().requires_grad_() for tensor in inputs]
    operator = FeatureOperator(features) + DiagLinearOperator(noise)

    def derivatives(terms, create_graph):
        first = torch.autograd.grad(
            (terms[0] - 2 * terms[1]) @ torch.tensor([1.0, 3.0]).double(),
            inputs,
            retain_graph=True,
            create_graph=create_graph,
        )
        second = (
            torch.autograd.grad(sum(g.square().sum() for g in first), inputs, retain_graph=True) if create_graph else ()
        )
        return terms, first, second

    for create_graph in (False, True):
        fast, plain = operator.inv_quad_logdet(rhs, logdet=True), operator.plain_inv_quad_logdet(rhs)
        assert_close(derivatives(fast, create_graph), derivatives(plain, create_graph))


def test_a_dense_kernel_plus_ours_factorizes_nothing():
    rbf, baker, x = RBFKernel(), BaKerKernel(2), torch.randn(50, 2)
    with mock.patch("torch.linalg.cholesky_ex") as cholesky:
        assert_close((rbf + baker)(x).to_dense(), rbf(x).to_dense() + baker(x).to_dense())
    cholesky.assert_not_called()


@pytest.mark.parametrize("num_pairs", [4, 64])
@pytest.mark.parametrize("noise_kind", ["learned", "fixed", "both"])
def test_predictions_and_fantasies(num_pairs, noise_kind):
    x, y = toy(45, dtype=torch.float64)
    known, test_x = 0.05 + torch.rand(45).double(), torch.randn(6, 2).double()
    likelihood = GaussianLikelihood()
    if noise_kind != "learned":
        likelihood = FixedNoiseGaussianLikelihood(known[:40], learn_additional_noise=noise_kind == "both")
    model = perturb(Exact(x[:40], y[:40], ScaleKernel(BaKerKernel(2, num_pairs=num_pairs)), likelihood).double()).eval()
    noise = likelihood.noise.expand(45) if noise_kind == "learned" else known + likelihood.second_noise

    def check(model, n):
        mean, covariance = dense_posterior(
            model.covar_module, model.mean_module.constant, x[:n], y[:n], noise[:n], test_x
        )
        assert_close(model(test_x).mean, mean)
        assert_close(model(test_x).covariance_matrix, covariance)

    check(model, 40)
    fantasy = model.get_fantasy_model(x[40:], y[40:], **({} if noise_kind == "learned" else {"noise": known[40:]}))
    check(fantasy, 45)
    check(fantasy.train().eval(), 45)
    check(model, 40)


def test_a_batch_of_fantasies():
    x, y = toy(dtype=torch.float64)
    model, new_x, new_y = (
        Exact(x, y, BaKerKernel(2, num_pairs=8)).double().eval(),
        x[:2] + 1,
        torch.randn(3, 2).double(),
    )
    model(new_x)
    batch = model.get_fantasy_model(new_x, new_y)(-x)
    assert_close(batch.mean, torch.stack([model.get_fantasy_model(new_x, each)(-x).mean for each in new_y]))


def test_a_variational_fantasy_with_no_information_keeps_the_posterior():
    x, y = toy(dtype=torch.float64)
    model = SVGP(torch.randn(5, 2), BaKerKernel(2, num_pairs=32), jitter_val=1e-10).double()
    model.likelihood = GaussianLikelihood().double()
    model(x)
    q = model.variational_strategy._variational_distribution
    q.variational_mean.data.normal_()
    q.chol_variational_covar.data.mul_(0.3)
    before = model.eval()(x)
    model.likelihood.noise = 1e8
    after = model.get_fantasy_model(x[:1] + 1, y[:1])(x)
    assert_close((after.mean, after.variance), (before.mean, before.variance), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kernel", [lambda: BaKerKernel(2, num_pairs=4, posterior="point"), RBFKernel])
def test_masked_targets(kernel):
    x, y = toy(dtype=torch.float64)
    model = Exact(x, torch.cat([y[:30], torch.nan * y[30:]]), kernel()).double().eval()
    mean, covariance = dense_posterior(model.covar_module, 0, x[:30], y[:30], model.likelihood.noise, -x)
    with gpytorch.settings.observation_nan_policy("mask"):
        prediction = predict(model, -x)
        assert_close(model(-x).mean, mean)
    assert_close((prediction.mean, prediction.variance), (mean, covariance.diagonal()))
    with pytest.raises(ValueError, match="train_targets has 10 NaN"):
        predict(model, -x)


def test_two_input_gradients_in_a_row():
    model, x = Exact(*toy(), ScaleKernel(BaKerKernel(2))).eval(), torch.randn(3, 2, requires_grad=True)
    assert_close(*(torch.autograd.grad(model(x).mean.sum() + model(x).variance.sum(), x) for _ in range(2)))


def test_a_frozen_model_featurizes_no_training_rows():
    frozen = freeze(Exact(*toy(), ScaleKernel(BaKerKernel(2))), num_draws=2)
    with mock.patch.object(BaKerKernel, "_features", autospec=True, side_effect=BaKerKernel._features) as features:
        frozen.predict(torch.randn(3, 2))
    assert [len(call.args[1]) for call in features.call_args_list] == [3, 3]


@pytest.mark.parametrize(("n", "noise"), [(50_000, 1e-4), (2000, 1e-6), (50_000, 1e-2)])
def test_float32_at_low_noise(n, noise):
    x = torch.randn(n, 2)
    y = torch.sin(x[:, 0]) + noise**0.5 * torch.randn(n)
    likelihood = GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive()).initialize(noise=noise)
    model = Exact(x, y, ScaleKernel(BaKerKernel(2, num_pairs=64)), likelihood)
    actual = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)(model(x), y)
    actual.backward()

    precise = copy.deepcopy(model).double()
    precise.zero_grad()
    kernel, variance = precise.covar_module, precise.likelihood.noise
    features = kernel.outputscale.sqrt() * kernel.base_kernel.features(x.double())
    marginal = torch.distributions.LowRankMultivariateNormal(torch.zeros(n).double(), features, variance.expand(n))
    expected = (marginal.log_prob(y.double()) - kernel.base_kernel.kl_divergence()) / n
    expected.backward()
    assert_close(actual.double(), expected, atol=1e-3, rtol=0)
    gradients = [each.covar_module.base_kernel.raw_lengthscale.grad.double() for each in (model, precise)]
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


def test_more_inducing_points_than_features():
    x, y = toy(300)
    model = SVGP(x[:256], ScaleKernel(BaKerKernel(2, num_pairs=16)))
    initialize_from_data(model, x)
    model.covar_module.outputscale = 100.0
    elbo = gpytorch.mlls.VariationalELBO(GaussianLikelihood(), model, len(y))
    train(lambda: elbo(model(x), y), elbo, 3, lr=0.01)
    model.variational_strategy.jitter_val = 1e-4
    actual, expected = predict(model, x, num_draws=2), predict(model.double(), x.double(), num_draws=2)
    assert_close(actual.draw_means.double(), expected.draw_means, atol=0.01, rtol=0)
    assert_close(actual.draw_variances.double(), expected.draw_variances, atol=0, rtol=0.01)


@pytest.mark.parametrize("n", [3, 20])
def test_posterior_samples_from_base_samples(n):
    posterior = Exact(*toy(), ScaleKernel(BaKerKernel(2, num_pairs=4))).eval()(torch.randn(n, 2))
    samples = posterior.rsample(base_samples=posterior.get_base_samples(torch.Size([5000]))).detach()
    assert_mean_near((samples - posterior.mean) ** 2, posterior.variance)
