"""``initialize_from_data``, and the awkward data that should just work after it."""

import math
from unittest import mock

import gpytorch
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood
from torch.testing import assert_close

from gpytorch_baker import initialize_from_data, predict
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.linalg.lines import find_lines, regression_pair

from ..helpers import SVGP, Exact, fit, our_warnings, toy, train, unchanged


def fitted_prediction(kind, x, y, test_x):
    torch.manual_seed(1)
    kernel = ScaleKernel(BaKerKernel(x.size(-1), num_pairs=32))
    model = (Exact(x, y, kernel) if kind == "exact" else SVGP(torch.zeros(16, x.size(-1)), kernel)).to(x.dtype)
    with our_warnings() as messages:
        initialize_from_data(model, x, y)
        if kind == "exact":
            fit(model, 40)
        else:
            elbo = gpytorch.mlls.VariationalELBO(GaussianLikelihood().initialize(noise=0.1), model, len(y)).to(x.dtype)
            for steps, rate in ((100, 0.05), (50, 0.02)):  # at a constant rate the last step decides the error
                train(lambda: elbo(model(x), y), elbo, steps, rate)
    assert messages == []
    return predict(model, test_x, num_draws=16)


AWKWARD = {
    "constant column": lambda x: torch.cat([x, torch.full_like(x, 0.1)], -1),
    "duplicated rows": lambda x: x[torch.arange(len(x)) % 40],
    "years": lambda x: 1958 + 40 * x,
    "near a million": lambda x: 1e6 + 100 * x,
    "float64": lambda x: x.double(),
}


@pytest.mark.parametrize("kind", ["exact", "svgp"])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_data(kind, name):
    x = AWKWARD[name](torch.rand(120, 1))
    y = torch.sin(2 * (x[:, 0] - x[:, 0].mean()) / x[:, 0].std())
    assert (fitted_prediction(kind, x[:100], y[:100], x[100:]).mean - y[100:]).square().mean() < 0.1 * y.var()


def test_the_units_of_the_inputs_do_not_matter():
    x, y = toy(dtype=torch.float64)
    scale = torch.tensor([1e-4, 1e3]).double()
    plain, moved = (
        fitted_prediction("exact", x, y, -x),
        fitted_prediction("exact", 1958 + scale * x, y, 1958 - scale * x),
    )
    assert_close((moved.mean, moved.variance), (plain.mean, plain.variance), atol=1e-4, rtol=0)


def test_regression_targets_set_the_mean_the_variance_and_the_noise():
    x, y = toy()
    y = 300 + 20 * y
    model = Exact(x, y, ScaleKernel(RBFKernel()) + ScaleKernel(BaKerKernel(2))).eval()
    initialize_from_data(model, x, y)
    variance = y.var(correction=0)
    assert_close((model.mean_module.constant, model.likelihood.noise[0]), (y.mean(), 0.1 * variance))
    assert_close([term.outputscale for term in model.covar_module.kernels], [variance / 2] * 2)
    assert not any(module.training or "forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("labels", "likelihood"), [([0, 5], None), ([0.0, 1.0], None), ([-1.0, 1.0], BernoulliLikelihood())]
)
def test_labels_set_nothing(labels, likelihood):
    model = SVGP(torch.zeros(3, 2), RBFKernel())
    initialize_from_data(model, torch.randn(10, 2), torch.tensor(labels * 5), likelihood=likelihood)
    assert model.mean_module.constant == 0


@pytest.mark.parametrize("num_inducing", [5, 20])
def test_inducing_points_are_distinct_and_among_the_data(num_inducing):
    x, model = (
        100 + torch.randn(10, 2).repeat(3, 1),
        SVGP(torch.zeros(2, num_inducing, 2), RBFKernel(), batch_shape=[2]),
    )
    initialize_from_data(model, x)
    points = model.variational_strategy.inducing_points
    assert len(points[1].unique(dim=0)) == num_inducing
    assert torch.cdist(points[1], x).amin(-1).max() < 1


def test_each_part_is_set_from_what_reaches_it():
    x, y = toy(d=3)
    network, kernel = torch.nn.Linear(3, 2), BaKerKernel(1, active_dims=[1])
    initialize_from_data(Exact(x, y, ScaleKernel(kernel), extractor=network), x, y)
    assert_close(kernel.center[0, 0], network(x)[:, 1].mean())


def test_each_member_of_a_batch_gets_its_own_start():
    x, y = (
        torch.randn(2, 30, 1) + torch.tensor([0.0, 50.0]).view(2, 1, 1),
        torch.randn(2, 30) + torch.tensor([[0], [9]]),
    )
    model = Exact(x, y, BaKerKernel(1, batch_shape=[2]))
    initialize_from_data(model, x, y)
    assert_close((model.covar_module.center[:, 0], model.mean_module.constant), (x.mean(1), y.mean(1)))


def test_fixed_hyperparameters_stay():
    (x, y), kernel = toy(), RBFKernel().requires_grad_(False)
    with unchanged(kernel):
        initialize_from_data(Exact(x, y, kernel), x, y)


def test_bad_input_and_failures_change_nothing():
    x, y = toy()
    model = SVGP(torch.zeros(4, 2), ScaleKernel(BaKerKernel(2)))
    for arguments, error, message in [
        ((x * torch.nan, y), ValueError, "train_x has 80 NaN"),
        ((x, y / 0), ValueError, "train_y has 40 NaN"),
        ((x, y[:-1]), ValueError, "40 rows"),
        ((x[:0], y[:0]), ValueError, "no rows"),
        ((x[:, :1], y), ValueError, "2 columns"),
        ((x.double(), y), TypeError, "dtype"),
    ]:
        with unchanged(model), pytest.raises(error, match=message):
            initialize_from_data(model, *arguments)
    failure = mock.patch(
        "gpytorch_baker.initialization.initialize.reset_variational_distribution", side_effect=KeyboardInterrupt
    )
    with unchanged(model), failure, pytest.raises(KeyboardInterrupt):
        initialize_from_data(model, x, y)


def lines_of(x, y):
    return find_lines(*regression_pair(x, y.unsqueeze(-1)), 8)


def test_lines_are_found_under_a_trend_with_uneven_sampling():
    t = 1958 + 20 * torch.rand(400, 1).double() ** 2
    y = (0.02 * (t - 1950) ** 2 + torch.sin(2 * math.pi * t) + 0.4 * torch.cos(7 * math.pi * t))[:, 0]
    lines = lines_of(t, y + 0.2 * torch.randn(400))
    assert_close(lines.frequencies[:, 0] / (2 * math.pi), torch.tensor([0, 1, 3.5]).double(), atol=0.01, rtol=0)


def test_a_line_along_one_of_several_columns():
    x = torch.rand(400, 3)
    lines = lines_of(x, torch.sin(30 * x[:, 1]) + x[:, 0] + 0.2 * torch.randn(400))
    assert_close(lines.frequencies[1:], torch.tensor([[0, 30, 0]]).double(), atol=0.3, rtol=0)


@pytest.mark.parametrize(
    "f", [lambda x: 0 * x, lambda x: (x - 0.5).sign(), lambda x: torch.sin(2 * math.pi * (2 * x + 6 * x**2)), torch.exp]
)
def test_broad_spectra_give_no_lines(f):
    for _ in range(10):
        x = torch.rand(200, 1)
        assert lines_of(x, f(x[:, 0]) + 0.1 * torch.randn(200)) is None


def test_fixed_inducing_points_and_amplitudes_stay():
    x, kernel = torch.rand(100, 1), BaKerKernel(1, spectrum="matern12")
    kernel.raw_amplitudes.requires_grad_(False)
    model, radial = SVGP(torch.zeros(3, 1), kernel, learn_inducing_locations=False), kernel.bridge.radial.clone()
    initialize_from_data(model, x, torch.sin(40 * x[:, 0]))
    assert not model.variational_strategy.inducing_points.any()
    assert not kernel.raw_amplitudes.any()
    assert torch.equal(kernel.bridge.radial, radial)
    assert_close(kernel.sample_frequencies(100)[0][:, 1], torch.full((100, 1), 40.0), atol=0.5, rtol=0)


def test_integer_targets_of_a_regression_count_as_numbers():
    x, y = torch.randn(30, 1), torch.randint(100, 200, (30,))
    model = Exact(x, y, gpytorch.kernels.ScaleKernel(BaKerKernel(1, num_pairs=4)))
    initialize_from_data(model, x, y)
    assert model.mean_module.constant.item() == pytest.approx(y.double().mean().item())
    assert model.likelihood.noise.item() == pytest.approx(0.1 * y.double().var(correction=0).item(), rel=0.05)
