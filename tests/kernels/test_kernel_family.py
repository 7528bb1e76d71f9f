"""The deep, expected and warped kernels against their formulas, and every kernel where a stock one goes."""

import gpytorch
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch import likelihoods
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gpytorch_baker import initialize_from_data, predict
from gpytorch_baker.kernels import BaKerKernel, DeepBaKerKernel, ExpectedBaKerKernel, WarpedBaKerKernel

from ..cases import kernels as cases
from ..cases.common import baker, exact
from ..helpers import Exact, assert_mean_near, dense_posterior, fit, our_warnings, perturb, single_draws, toy
from .test_baker_kernel import closed_form, sampled

FAMILY = {"baker": baker, "deep": cases.deep, "expected": cases.expected, "warped": cases.warped}


@pytest.fixture(params=FAMILY)
def make(request):
    return FAMILY[request.param]


def test_the_expected_kernel_against_the_formula():
    kernel, x = perturb(ExpectedBaKerKernel(2), 0.7).double(), torch.randn(5, 2).double()
    expected = closed_form(kernel, x)
    assert_close(kernel(x).to_dense(), expected)
    assert_close(kernel(x[:2], x[2:]).to_dense(), expected[:2, 2:])
    assert_close(kernel(x[:2], x[3:], diag=True), expected[:2, 3:].diagonal())


@pytest.mark.parametrize(
    "options",
    [
        {"spectrum": ("matern32", "cauchy")},
        {"stationary": True},
        {"posterior": "copula"},
        {"posterior": "point"},
        {"prior_correlation": 0.7},
        {"prior_correlation": 0.7, "posterior": "prior"},
    ],
)
def test_the_expected_kernel_is_the_mean_of_the_sampled_one(options):
    expected, x = perturb(ExpectedBaKerKernel(2, num_pairs=3, **options), 0.7), torch.randn(4, 2)
    kernel = BaKerKernel(2, num_pairs=3, **options)
    kernel.load_state_dict(expected.state_dict(), strict=False)
    assert_mean_near(sampled(kernel, x, 1000), expected(x).to_dense(), slack=1e-6)


def test_the_stationary_expected_kernel_is_gpytorchs_spectral_mixture():
    kernel, mixture = perturb(ExpectedBaKerKernel(1, stationary=True)).double(), stock.SpectralMixtureKernel(4).double()
    cycles = 2 * torch.pi * kernel.lengthscale
    mixture.mixture_means = (kernel.bridge.loc[0].abs() / cycles).unsqueeze(-1)
    mixture.mixture_scales, mixture.mixture_weights = (kernel.bridge.scale[0] / cycles).unsqueeze(-1), kernel.amplitudes
    x = torch.randn(6, 1).double()
    assert_close(kernel(x).to_dense(), mixture(x).to_dense())


def test_the_expected_kernel_stays_positive_definite_at_short_lengthscales():
    kernel, x = perturb(ExpectedBaKerKernel(1)), torch.linspace(1, 2, 300)
    kernel.lengthscale = 0.01
    assert torch.linalg.eigvalsh(kernel(x).to_dense().double()).min() > -1e-5


def mapping(x, pairs):
    a, b = x @ pairs[0].T, x @ pairs[1].T
    return torch.cat([a.cos() + b.cos(), a.sin() + b.sin()], -1) / (4 * a.size(-1)) ** 0.5


def test_the_deep_kernel_by_hand():
    kernel, x = perturb(DeepBaKerKernel(2, widths=(4, 3))), torch.randn(5, 2)
    hidden = mapping(x / kernel.lengthscale, kernel.bridges[0]())
    features = mapping(hidden * kernel.log_hidden_scales.exp(), kernel.bridges[1]())
    assert_close(kernel(x).to_dense(), features @ features.T)
    assert_close(kernel.kl_divergence(), sum(bridge.kl_divergence() for bridge in kernel.bridges))


def test_the_warped_kernel_by_hand():
    kernel, x = perturb(WarpedBaKerKernel(stock.RBFKernel(), 2)), torch.randn(5, 2)
    moved = x + mapping(x / kernel.lengthscale, kernel.bridge()) @ kernel.displacement
    assert_close(kernel.warp(x), moved)
    assert_close(
        kernel(x).to_dense(), torch.exp(-0.5 * (torch.cdist(moved, moved) / kernel.base_kernel.lengthscale) ** 2)
    )


def test_the_warp_learns_a_step():
    x = torch.rand(500, 1)
    y, nll = (x[:, 0] - 0.5).sign() + 0.1 * torch.randn(500), []
    for kernel in (stock.RBFKernel(), WarpedBaKerKernel(stock.RBFKernel(), 1)):
        model = Exact(x[:150], y[:150], stock.ScaleKernel(kernel))
        initialize_from_data(model, x[:150], y[:150])
        nll.append(-predict(fit(model, 200), x[150:], num_draws=8).log_prob(y[150:]).median())
    assert nll[1] < nll[0] - 0.05


@given(
    name=st.sampled_from(list(FAMILY)),
    batch=st.lists(st.integers(1, 3), max_size=2),
    extra=st.lists(st.integers(1, 3), max_size=1),
    n=st.integers(1, 4),
)
def test_a_batch_equals_its_members(name, batch, extra, n):
    kernel, x = perturb(FAMILY[name](batch_shape=batch)), torch.randn(*extra, *[1] * len(batch), n, 2)
    dense = kernel(x).to_dense()
    assert dense.shape == (*extra, *batch, n, n)
    assert_close(kernel(x, diag=True), dense.diagonal(dim1=-1, dim2=-2))
    last = tuple(size - 1 for size in batch)
    assert_close(kernel[last](x.flatten(0, -2)[:n]).to_dense(), dense[(0,) * len(extra) + last])


COMPOSITIONS = {
    "sum": lambda a, b: a + b,
    "product": lambda a, b: a * b,
    "scaled sum": lambda a, b: stock.ScaleKernel(a) + stock.ScaleKernel(b),
}


@pytest.mark.parametrize("how", COMPOSITIONS)
@pytest.mark.parametrize("other", [stock.RBFKernel, stock.LinearKernel, baker])
@pytest.mark.parametrize("ours_first", [True, False])
@single_draws
def test_sums_and_products(make, how, other, ours_first):
    (x, y), test_x = toy(20, dtype=torch.float64), torch.randn(4, 2).double()
    parts = [perturb(make()), other()][:: 1 if ours_first else -1]
    model = fit(Exact(x, y, COMPOSITIONS[how](*parts)).double(), 2).eval()
    a, b = (term(x).to_dense() for term in model.covar_module.kernels)
    assert_close(model.covar_module(x).to_dense(), a * b if how == "product" else a + b, atol=1e-6, rtol=0)
    mean, covariance = dense_posterior(
        model.covar_module, model.mean_module.constant, x, y, model.likelihood.noise, test_x
    )
    assert_close((model(test_x).mean, model(test_x).variance), (mean, covariance.diagonal()), atol=1e-6, rtol=0)


@pytest.mark.parametrize("wrap", ["sparse", "multitask", "fixed noise"])
def test_it_learns_in_stock_wrappers(make, wrap):
    kernel = stock.ScaleKernel(make())
    if wrap == "fixed noise":
        case = exact(kernel, likelihood=likelihoods.FixedNoiseGaussianLikelihood(torch.full([30], 0.05)))
    else:
        case = getattr(cases, wrap)(kernel)
    prediction = predict(case.fit(30).model, case.x, num_draws=8)
    assert (prediction.mean - case.y).square().mean() < 0.6 * case.y.var()


def test_dirichlet_classification(make):
    x = torch.randn(120, 2)
    labels = torch.bucketize(x[:, 0].contiguous(), torch.tensor([-0.5, 0.5]))
    likelihood = likelihoods.DirichletClassificationLikelihood(labels[:80], learn_additional_noise=True)
    kernel = stock.ScaleKernel(make(batch_shape=[3]))
    model = Exact(x[:80], likelihood.transformed_targets, kernel, likelihood)
    initialize_from_data(model, x[:80], likelihood.transformed_targets)
    p = predict(fit(model, 30), x[80:], num_draws=8)
    assert (p.probs.argmax(-1) == labels[80:]).float().mean() > 0.75
    assert_mean_near(p.sample(4000).softmax(-2).mT, p.probs, slack=5e-3)
    assert_close(p.log_prob(labels[80:]), p.probs[range(40), labels[80:]].log())


def test_autocast_does_not_reach_a_kernel(make):
    kernel, x = perturb(make()), torch.randn(6, 2).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        actual = stock.ScaleKernel(kernel)(x).to_dense()
    assert_close(actual, stock.ScaleKernel(kernel)(x.float()).to_dense())


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ExpectedBaKerKernel(1, copula="frank"), ValueError, "closed form"),
        (lambda: DeepBaKerKernel(1, widths=()), ValueError, "widths"),
        (lambda: DeepBaKerKernel(1, num_pairs=3), TypeError, "num_pairs"),
        (lambda: WarpedBaKerKernel(2, stock.RBFKernel()), TypeError, "base_kernel"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_bad_input(make):
    for x, message in ((torch.full((2, 2), torch.nan), "NaN"), (torch.zeros(2, 3), "2 columns")):
        with pytest.raises(ValueError, match=message):
            stock.ScaleKernel(make(ard_num_dims=None))(x).to_dense()


def test_the_weight_space_optimum_is_the_exact_gp():
    x, y = toy(dtype=torch.float64)
    kernel = stock.ScaleKernel(baker(posterior="point"))
    reference, model = Exact(x, y, kernel).double(), cases.svgp(kernel, cases.weight_space).double()
    model(x)
    features = kernel.outputscale.sqrt() * kernel.base_kernel.features(x)
    covariance = torch.linalg.inv(torch.eye(12) + features.T @ features / reference.likelihood.noise)
    model.variational_strategy._variational_distribution.initialize(
        variational_mean=covariance @ features.T @ y / reference.likelihood.noise,
        chol_variational_covar=torch.linalg.cholesky(covariance),
    )
    elbo = gpytorch.mlls.VariationalELBO(reference.likelihood, model, len(y))
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(reference.likelihood, reference)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.linalg, "cholesky_ex")
        bound, prediction = elbo(model(x), y), predict(model, -x)
    assert_close(bound, mll(reference(x), y))
    assert_close((prediction.mean, prediction.variance), (predict(reference, -x).mean, predict(reference, -x).variance))


@pytest.mark.parametrize("distribution", ["MeanField", "Natural", "Delta"])
def test_the_weight_space_strategy_takes_any_distribution(distribution):
    (x, y), model = toy(), cases.svgp(baker(), cases.weight_space)
    q = getattr(gpytorch.variational, f"{distribution}VariationalDistribution")(12)
    model.variational_strategy = type(model.variational_strategy)(model, q)
    gpytorch.mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, len(y))(model(x), y).backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


def test_what_the_weight_space_strategy_refuses():
    with pytest.raises(TypeError, match="finitely many features"):
        cases.svgp(stock.RBFKernel(), cases.weight_space)(torch.zeros(3, 2))
    with pytest.raises(ValueError, match="size 256"):
        cases.svgp(BaKerKernel(2), cases.weight_space)(torch.zeros(3, 2))


def test_active_dims_under_wrappers_that_drop_them(make):
    kernel, x = perturb(make(active_dims=[2, 0])), torch.randn(4, 3)
    scaled, multitask = stock.ScaleKernel(kernel), stock.MultitaskKernel(kernel, 2)
    before = scaled(x).to_dense()
    with pytest.raises(ValueError, match="NaN"):
        scaled(x * torch.nan).to_dense()
    assert_close(scaled(x).to_dense(), before)
    assert_close(
        multitask(x).to_dense(), kernel(x).to_dense().kron(multitask.task_covar_module.covar_matrix.to_dense())
    )


def test_a_point_estimate_has_no_kl_to_miss(make):
    with our_warnings() as messages:
        exact(make(posterior="point")).fit()
    assert messages == []
