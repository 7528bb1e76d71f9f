"""Fields, the modulated kernel and the heteroskedastic likelihood, against their formulas and dense algebra."""

import gpytorch
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch import variational as strategies
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, PredictiveLogLikelihood, VariationalELBO
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, Normal
from torch.testing import assert_close

from gpytorch_baker import freeze, initialize_from_data, kl_divergence, predict
from gpytorch_baker.bridge import bridges
from gpytorch_baker.draws import DrawSet
from gpytorch_baker.kernels import ModulatedBaKerKernel, WarpedBaKerKernel
from gpytorch_baker.likelihoods import HeteroskedasticLikelihood
from gpytorch_baker.mlls import MonteCarloObjective, NetworkELBO
from gpytorch_baker.nn import BaKerField
from gpytorch_baker.nn.field import sharing_field_values
from gpytorch_baker.variational import CopulaVariationalStrategy

from ..cases.common import baker, svgp
from ..cases.fields import noise, sharing_a_field
from ..cases.kernels import modulated
from ..helpers import Exact, assert_mean_near, dense_posterior, our_warnings, perturb, single_draws, toy, train

X = torch.randn(5, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(3))


def by_the_formula(field, x):
    angles = ((x - field.center) / field.lengthscale).unsqueeze(-3) @ field.bridge().mT
    features = torch.cat([angles.cos(), angles.sin()], -1).mean(-3) / field.num_pairs**0.5
    return features @ (field.weight_bridge()[..., 0, :, :] * field.gain)


@given(st.integers(1, 3), st.integers(1, 3), st.sampled_from([(), (2,)]), st.booleans())
def test_a_field_starts_at_zero_and_follows_its_formula(num_dims, num_outputs, batch_shape, stationary):
    field = BaKerField(num_dims, num_outputs, num_pairs=3, batch_shape=batch_shape, stationary=stationary).double()
    x = 1990 + 20 * torch.randn(6, num_dims, dtype=torch.float64)
    initialize_from_data(perturb(field), x)
    assert_close(field(x), x.new_zeros(*batch_shape, 6, num_outputs))
    assert_close(field.center, x.mean(0).expand_as(field.center))
    assert_close(perturb(field)(x), by_the_formula(field, x))


def test_the_kl_of_the_weights_is_that_of_normals():
    bridge = perturb(BaKerField(2, 3)).weight_bridge
    expected = torch.distributions.kl_divergence(Normal(bridge.loc, bridge.scale), Normal(0, 1)).sum()
    assert_close(bridge.kl_divergence(), expected)


def test_parts_of_a_field_run_it_once(monkeypatch):
    kernel, likelihood, mean = sharing_a_field()
    calls, evaluate = [], BaKerField._evaluate
    monkeypatch.setattr(BaKerField, "_evaluate", lambda *args: calls.append(1) or evaluate(*args))
    perturb(mean), (x := X.float())

    def run():
        return kernel.forward(x, x).to_dense(), likelihood.noise_at(x), mean(x)

    with sharing_field_values():
        shared = run()
    assert len(calls) == 1
    assert_close(shared, run())


@pytest.mark.parametrize("base", [stock.RQKernel, baker, lambda: stock.MultitaskKernel(stock.RBFKernel(), 2)])
def test_the_modulated_kernel_starts_as_its_base_and_follows_its_formula(base):
    kernel, other = modulated(base()).double(), X[:3] + 1
    assert_close(kernel(X, other).to_dense(), kernel.base_kernel(X, other).to_dense())
    count = perturb(kernel).num_outputs_per_input(X, X)
    left, right = (kernel.field(x / kernel.lengthscale).exp().repeat_interleave(count, 0) for x in (X, other))
    assert left.std() > 1e-3
    assert_close(kernel(X, other).to_dense(), left * kernel.base_kernel(X, other).to_dense() * right.T)
    assert_close(kernel(X, diag=True), kernel(X).to_dense().diagonal())


@pytest.mark.parametrize("kind", [ModulatedBaKerKernel, WarpedBaKerKernel])
def test_a_kernel_on_some_columns_with_a_given_field(kind):
    field = perturb(BaKerField(1)).double()
    narrow, wide = (kind(stock.RBFKernel(), 1, field=field, active_dims=dims).double() for dims in (None, [1]))
    assert_close(
        stock.ScaleKernel(wide).double()(X).to_dense(), stock.ScaleKernel(narrow).double()(X[:, 1:]).to_dense()
    )


def test_a_member_of_a_batch_of_modulated_kernels():
    kernel = perturb(modulated(stock.RBFKernel(batch_shape=torch.Size([3])), batch_shape=[3])).double()
    assert_close(kernel[1](X).to_dense(), kernel(X).to_dense()[1])


def test_the_likelihood_starts_as_a_gaussian_one():
    x, y = toy(dtype=torch.float64)
    likelihoods = noise(kl_weight=0.0), GaussianLikelihood()
    models = [Exact(x, y, stock.RBFKernel(), likelihood).double() for likelihood in likelihoods]
    assert_close(*(ExactMarginalLogLikelihood(m.likelihood, m)(m(x), y, x) for m in models))
    assert_close(*(predict(m, X, num_draws=2).observed_variance for m in models))


@single_draws
@pytest.mark.parametrize("is_known", [False, True])
def test_an_exact_gp_under_each_draw_against_dense_algebra(is_known):
    x, y = toy(dtype=torch.float64)
    known = torch.rand(40, dtype=torch.float64) * is_known
    model = perturb(Exact(x, y, modulated(), noise(noise=known if is_known else None)), 0.5).double()
    covariance = model.covar_module(x).to_dense() + (model.likelihood.noise_at(x) + known).diag()
    expected = MultivariateNormal(model.mean_module(x), covariance).log_prob(y) - kl_divergence(model)
    assert_close(ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y, x), expected / 40)

    options = {"noise": torch.full((5,), 0.3).double()} if is_known else {}
    prediction, parts = predict(model, X, num_draws=3, seed=1, **options), []
    for draw in DrawSet(model.eval(), 3, seed=1).copies():
        variances = draw.likelihood.noise_at(x) + known
        mean, covariance = dense_posterior(draw.covar_module, draw.mean_module.constant, x, y, variances, X)
        variance = covariance.diagonal() + draw.likelihood.noise_at(X) + 0.3 * is_known
        assert_close(draw.likelihood(draw(X), X, **options).variance, variance)
        parts.append(Normal(mean, variance.sqrt()))
    assert (parts[0].scale - parts[1].scale).abs().max() > 1e-3
    assert_close(prediction.log_prob(y[:5]), torch.stack([part.log_prob(y[:5]).exp() for part in parts]).mean(0).log())
    assert_close(torch.stack([part.cdf(prediction.quantile(0.9)) for part in parts]).mean(0), 0.9 + 0 * y[:5])
    assert_mean_near((prediction.sample(20000, observed=True) - prediction.mean).square(), prediction.observed_variance)


def test_further_rows_have_the_noise_of_each_draw():
    x, y = toy(dtype=torch.float64)
    model = perturb(Exact(x, y, stock.RBFKernel(), noise()), 0.5).double()
    whole = freeze(model, num_draws=3)
    model.set_train_data(x[:20], y[:20], strict=False)
    frozen = freeze(model, num_draws=3)
    frozen.update(x[20:], y[20:])
    assert_close(frozen.predict(X).draw_means, whole.predict(X).draw_means)


@pytest.mark.parametrize("place", ["outside", "inside", "shares the field"])
@pytest.mark.parametrize("strategy", [strategies.VariationalStrategy, CopulaVariationalStrategy])
@pytest.mark.parametrize("objective", [VariationalELBO, PredictiveLogLikelihood])
def test_the_likelihoods_kl_counts_once_wherever_it_is(place, strategy, objective):
    x, y = toy(dtype=torch.float64)
    kernel, likelihood = sharing_a_field()[:2] if place == "shares the field" else (stock.RBFKernel(), noise())
    model = svgp(kernel, strategy)
    model.likelihood = likelihood if place == "inside" else None
    elbo = objective(likelihood, model, num_data=100).double()
    model(x)
    expected = kl_divergence(perturb(elbo)) / 100
    values = [elbo(model(x), y, x=x) for _ in range(2)]
    for bridge in bridges(elbo):
        bridge.kl_weight = 0
    assert_close([elbo(model(x), y, x=x) - value for value in values], [expected] * 2)


def test_a_network_with_learned_noise():
    x, y = toy()
    network, likelihood = torch.nn.Linear(2, 1), perturb(noise())
    value = NetworkELBO(likelihood, network, num_data=40, kl_weight=1.0)(network(x), y, x=x)
    expected = Normal(network(x)[:, 0], likelihood.noise_at(x).sqrt()).log_prob(y).sum() - kl_divergence(likelihood)
    assert_close(value, expected / 40)
    assert predict(network, x, likelihood).observed_variance.std() > 1e-3


@pytest.mark.parametrize("parallel", [False, True])
def test_several_draws_of_the_noise(parallel):
    x, y = toy(dtype=torch.float64)
    elbo = VariationalELBO(noise(), svgp(modulated()), num_data=40).double()
    elbo.model(x)
    draws, values = DrawSet(perturb(elbo), 3), []
    for k in range(3):
        with draws.using(k):
            values.append(elbo(elbo.model(x), y, x=x))
    assert_close(MonteCarloObjective(elbo, 3, parallel=parallel)(x, y), torch.stack(values).mean())


@pytest.mark.parametrize("slope", [0.0, 1.5])
@pytest.mark.parametrize("kind", ["exact", "svgp"])
def test_it_learns_a_noise_that_varies_and_invents_none(kind, slope):
    x = 1990 + 10 * torch.linspace(-1, 1, 200).unsqueeze(-1)
    log_stddev = slope * (x[:, 0] - 1990) / 10 - 1.5
    y, likelihood = (x[:, 0] / 3).sin() + log_stddev.exp() * torch.randn(200), HeteroskedasticLikelihood(1)
    kernel = stock.ScaleKernel(stock.RBFKernel())
    if kind == "exact":
        model = Exact(x, y, kernel, likelihood)
        mll = ExactMarginalLogLikelihood(likelihood, model)
    else:
        model = svgp(kernel, learn_inducing_locations=False)
        model.variational_strategy.inducing_points = x[::39].clone()
        mll = VariationalELBO(likelihood, model, 200)
    with our_warnings() as messages:
        initialize_from_data(model, x, y, likelihood=likelihood)
        for steps, rate in ((120, 0.1), (40, 0.03)):
            train(lambda: mll(model(x), y, x) if kind == "exact" else mll(model(x), y, x=x), mll, steps, rate)
        prediction = predict(model, x, likelihood, num_draws=8)
    error = (prediction.observed_variance - prediction.variance).log() / 2 - log_stddev
    # A log deviation with p parameters, from n rows, has a standard error of sqrt(p / 2n): 0.1 for p = 4.
    assert messages == [] and error.square().mean().sqrt() < 0.3


def test_the_quiet_start_of_a_short_series_gets_a_small_noise():
    x = torch.linspace(-1.7, 1.7, 130).unsqueeze(-1)
    stddev = torch.where(x[:, 0] < -1, 0.03, 0.5)
    y = (2 * x[:, 0]).sin() + stddev * torch.randn(130)
    model = Exact(x, y, stock.ScaleKernel(stock.RBFKernel()), HeteroskedasticLikelihood(1))
    initialize_from_data(model, x, y)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    train(lambda: mll(model(x), y, x), mll, 200, 0.08)
    found = predict(model, x, num_draws=8).observed_variance.sqrt()
    shared = stddev.square().mean().sqrt()  # the best single deviation for all rows
    assert found[:15].mean() < shared / 2 and found[50:].mean() > 0.8 * shared


def call_without_inputs():
    model = Exact(*toy(), stock.RBFKernel(), noise())
    ExactMarginalLogLikelihood(model.likelihood, model)(model(*model.train_inputs), model.train_targets)


def latent(n):
    return gpytorch.distributions.MultivariateNormal(torch.zeros(n), torch.eye(n))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (call_without_inputs, TypeError, r"mll\(model\(x\), y, x\)"),
        (lambda: noise()(latent(3), torch.zeros(4, 2)), ValueError, "inputs that the model was called with"),
        (lambda: noise()(latent(3), torch.zeros(3, 1)), ValueError, "2 columns"),
        (lambda: noise(noise=torch.ones(4))(latent(3), torch.zeros(3, 2)), ValueError, "Pass noise="),
        (lambda: noise(noise=-torch.ones(4)), ValueError, "cannot be negative"),
        (
            lambda: predict(Exact(*toy(), stock.RBFKernel(), noise(noise=torch.ones(40))), toy()[0]).interval(),
            ValueError,
            "Pass noise=",
        ),
        (lambda: HeteroskedasticLikelihood(2, field=BaKerField(2, 2)), ValueError, "field.part"),
        (lambda: modulated(field=BaKerField(2)), TypeError, "num_pairs would have no effect"),
        (lambda: BaKerField(2, 2).part(1, 3), ValueError, "has 2 outputs"),
        (lambda: BaKerField(2)(torch.full((3, 2), torch.nan)), ValueError, "NaN"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_unscaled_inputs_warn():
    with our_warnings() as messages:
        BaKerField(1)(1990 + torch.randn(5, 1))
    assert len(messages) == 1 and "initialize_from_data" in messages[0]
