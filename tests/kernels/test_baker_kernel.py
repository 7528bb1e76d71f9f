"""BaKerKernel against its closed form, and as a member of the Kernel family."""

import gpytorch
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gpytorch_baker import initialize_from_data, redraw
from gpytorch_baker.kernels import BaKerKernel

from ..helpers import Exact, assert_mean_near, fit, our_warnings, perturb, toy, unchanged


def sampled(kernel, x, num_draws=2000):
    matrices = []
    with torch.no_grad():
        for _ in range(num_draws):
            redraw(kernel)
            matrices.append(kernel(x).to_dense())
    return torch.stack(matrices)


def closed_form(kernel, x):
    """E k(x, y) for Normal marginals under a Gaussian copula, written out pair by pair."""
    bridge, x = kernel.bridge, (x - kernel.center) / kernel.lengthscale
    (mu, nu), (s, t), rho = bridge.loc, bridge.scale, bridge.copula.rho

    def g(a, b):
        variance = (s * a) ** 2 + (t * b) ** 2 + 2 * rho * s * t * a * b
        return torch.cos(mu @ a + nu @ b) * torch.exp(-variance.sum(-1) / 2)

    def k(p, q):
        return kernel.amplitudes @ (g(p - q, 0 * p) + g(0 * p, p - q) + g(p, -q) + g(-q, p)) / 4

    return torch.tensor([[k(p, q).item() for q in x] for p in x], dtype=x.dtype)


def test_the_mean_over_draws_is_the_closed_form():
    kernel, x = perturb(BaKerKernel(2, num_pairs=3), 0.7).double(), torch.randn(4, 2).double()
    kernel.center = torch.tensor([[0.3, -0.2]]).double()
    assert_mean_near(sampled(kernel, x), closed_form(kernel, x))


@pytest.mark.parametrize("stationary", [True, False])
def test_the_prior_against_the_classic_kernel(stationary):
    kernel, rbf = BaKerKernel(2, num_pairs=16, posterior="prior", stationary=stationary), RBFKernel(ard_num_dims=2)
    kernel.lengthscale = rbf.lengthscale = torch.tensor([0.7, 2.0])
    x = torch.randn(4, 2)
    classic, to_origin = rbf(x).to_dense(), rbf(x, torch.zeros(1, 2)).to_dense()
    expected = classic if stationary else (classic + to_origin @ to_origin.T) / 2
    assert_mean_near(sampled(kernel, x, 1000), expected, slack=1e-6)
    assert kernel.is_stationary == stationary


def test_frequencies_are_in_the_units_of_the_inputs():
    kernel, x = BaKerKernel(2, num_pairs=5, posterior="point"), 1000 + 50 * torch.randn(30, 2)
    initialize_from_data(kernel, x)
    (first,), (second,) = kernel.sample_frequencies(1)
    a, b = (x - x.mean(0)) @ first.T, (x - x.mean(0)) @ second.T
    expected = torch.cat([a.cos() + b.cos(), a.sin() + b.sin()], -1) / 20**0.5
    assert_close(kernel.features(x), expected, atol=1e-4, rtol=0)


shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)


@given(kernel_batch=shapes, extra=shapes, n=st.integers(1, 4), m=st.integers(1, 4), d=st.integers(1, 3))
def test_shapes_and_diagonals(kernel_batch, extra, n, m, d):
    kernel = BaKerKernel(d, num_pairs=2, batch_shape=kernel_batch)
    assert kernel.kl_divergence().shape == kernel.kl_terms().copula.shape == kernel_batch
    assert kernel.copula.batch_shape == (*kernel_batch, 2, d)
    assert kernel.sample_frequencies(5)[1].shape == (5, *kernel_batch, 2, d)
    for x in (torch.randn(n, d), torch.randn(*extra, *kernel_batch, n, d)):
        other, features = torch.randn(m, d), kernel.features(x)
        assert_close(kernel(x).to_dense(), features @ features.mT)
        assert_close(kernel(x, other).to_dense(), features @ kernel.features(other).mT)
        assert_close(kernel(x, diag=True), features.square().sum(-1))
        assert_close(kernel(x, x + 1, diag=True), (features * kernel.features(x + 1)).sum(-1))


def test_the_diagonal_when_the_batch_is_as_large_as_the_data():
    kernel, x = BaKerKernel(2, batch_shape=[4]), torch.randn(4, 2)
    assert_close(kernel(x, diag=True), kernel(x).to_dense().diagonal(dim1=-1, dim2=-2))


@pytest.mark.parametrize("index", [1, (2, 0), (slice(None), 1), torch.tensor([2, 2, 0])])
def test_indexing_with_active_dims(index):
    kernel, x = perturb(BaKerKernel(2, num_pairs=4, batch_shape=[3, 2], active_dims=[3, 0])), torch.randn(5, 4)
    dense = kernel(x).to_dense()
    assert_close(kernel[index](x).to_dense(), dense[index])
    assert_close(kernel[index].kl_divergence(), kernel.kl_divergence()[index])
    assert_close(kernel.expand_batch(4, 3, 2)(x).to_dense(), dense.expand(4, 3, 2, 5, 5))
    assert_close(kernel(x)[1].to_dense(), dense[1])


def test_an_expanded_kernel_gives_several_draws_at_once():
    kernel, x = BaKerKernel(2, num_pairs=4), torch.randn(5, 2)
    many = kernel.expand_batch(torch.Size([3]))
    redraw(many)
    dense = many(x).to_dense()
    assert not torch.allclose(dense[0], dense[1])
    for member in range(3):
        kernel.bridge.noise = many.bridge.noise[member]
        assert_close(kernel(x).to_dense(), dense[member])


def test_equal_but_distinct_inputs_get_their_own_gradients():
    kernel, x = BaKerKernel(2, num_pairs=4).double(), torch.randn(3, 2).double()
    assert torch.autograd.gradcheck(lambda a, b: kernel(a, b).to_dense(), [x.clone().requires_grad_() for _ in "ab"])
    shared = [x[:].requires_grad_(), x[:].requires_grad_()]
    assert_close(*torch.autograd.grad(kernel(*shared).to_dense().sum(), shared))


def test_priors_and_constraints_are_in_the_units_of_the_inputs():
    x, y = toy(dtype=torch.float64)
    prior, bounds = gpytorch.priors.GammaPrior(3.0, 6.0), gpytorch.constraints.Interval(0.1, 2.0)
    kernel = BaKerKernel(2, num_pairs=4, lengthscale_prior=prior, lengthscale_constraint=bounds)
    model = Exact(100 * x, y, kernel).double()
    initialize_from_data(model, 100 * x, y)
    assert ((fit(model).covar_module.lengthscale > 1) & (kernel.lengthscale < 2)).all()
    output = model(100 * x)
    expected = model.likelihood(output).log_prob(y) - kernel.kl_divergence() + prior.log_prob(kernel.lengthscale).sum()
    assert_close(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(output, y), expected / len(y))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_samples": 4}, TypeError, "num_samples"),
        ({"num_pairs": 0}, ValueError, "at least 1"),
        ({"num_pairs": 2.5}, TypeError, "integer"),
        ({"active_dims": [0]}, ValueError, "number of active_dims"),
        ({"ard_num_dims": 5}, ValueError, "ard_num_dims"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        BaKerKernel(2, **arguments)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.tensor([[0.0, 0.0, torch.nan]]), ValueError, "NaN or infinite"),
        (torch.tensor([[torch.inf, 0.0, 0.0]]), ValueError, "NaN or infinite"),
        (torch.tensor([[torch.inf, 0.0, -torch.inf]]), ValueError, "2 NaN or infinite"),
        (torch.zeros(3, 2), ValueError, "has 2 columns"),
        (torch.zeros(3, 3).double(), TypeError, r"\.to\(torch.float32\)"),
        (torch.zeros(3, 3).long(), TypeError, "dtype"),
        ([[0.0, 0.0, 0.0]], TypeError, "must be a tensor"),
    ],
)
def test_bad_input_changes_nothing(x, error, message):
    kernel = BaKerKernel(2, active_dims=[0, 2])
    kernel.bridge.end_draw()
    for call in (kernel, kernel.features):
        with unchanged(kernel), pytest.raises(error, match=message):
            call(x)


def test_finite_inputs_pass_even_if_their_sum_overflows():
    x = torch.full((1000, 1), 1e36)
    assert x.sum().isinf() and BaKerKernel(1).eval().features(x).isfinite().all()


def test_the_wrong_number_of_columns_under_a_scale_kernel():
    with pytest.raises(ValueError, match="expects rows with 2 columns"):
        ScaleKernel(BaKerKernel(2, ard_num_dims=None))(torch.zeros(4, 1)).to_dense()


@pytest.mark.parametrize(
    ("shift", "scale", "warns"), [(0, 1, 0), (0.5, 0.3, 0), (1958, 1, 1), (0, 100, 1), (0, 1e-3, 1)]
)
def test_unscaled_inputs_warn_unless_initialized(shift, scale, warns):
    x, y = toy()
    for initialize in (False, True):
        model = Exact(shift + scale * x, y, ScaleKernel(BaKerKernel(2, num_pairs=4)))
        with our_warnings() as messages:
            if initialize:
                initialize_from_data(model, shift + scale * x, y)
            fit(model, 2)
        assert len(messages) == (0 if initialize else warns)
        assert all("initialize_from_data" in message for message in messages)
