"""Each spectrum against its classic kernel."""

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from gpytorch_baker.bridge import Bridge
from gpytorch_baker.kernels import BaKerKernel, ExpectedBaKerKernel
from gpytorch_baker.spectra import SPECTRA

from .helpers import assert_mean_near


def stock(kernel):
    return lambda r: kernel.initialize(lengthscale=1.0)(r, torch.zeros_like(r), diag=True).detach()


CLASSIC = {
    "rbf": (stock(RBFKernel()), stats.norm),
    "laplacian": (lambda r: torch.exp(-r.abs().sum(-1)), stats.cauchy),
    "cauchy": (lambda r: (1 / (1 + r**2)).prod(-1), stats.laplace),
    "matern12": (stock(MaternKernel(0.5)), stats.t(1)),
    "matern32": (stock(MaternKernel(1.5)), stats.t(3)),
    "matern52": (stock(MaternKernel(2.5)), stats.t(5)),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_the_stationary_prior_is_the_classic_kernel(name):
    kernel = BaKerKernel(3, num_pairs=40_000, spectrum=name, posterior="prior", stationary=True)
    kernel.lengthscale = lengthscale = torch.tensor([0.5, 1.0, 3.0])
    x, y = 0.6 * torch.randn(2, 8, 3)
    by_pair = (kernel.features(x) * kernel.features(y)).unflatten(-1, (2, -1)).sum(-2).T * kernel.num_pairs
    assert_mean_near(by_pair.detach(), CLASSIC[name][0]((x - y) / lengthscale))


@pytest.mark.parametrize("name", SPECTRA)
def test_the_closed_form_converges_to_the_classic_kernel(name):
    kernel, x = (
        ExpectedBaKerKernel(1, num_pairs=500, spectrum=name, posterior="prior", stationary=True),
        torch.randn(8, 1),
    )
    assert_close(kernel(x, 0 * x, diag=True), CLASSIC[name][0](x), atol=2e-3, rtol=0)  # one stratum is 1 / 500


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("posterior", ["prior", "full"])
def test_each_marginal_has_its_own_spectrum(name, posterior):
    first, second = Bridge((5000, 2), spectrum=(name, "cauchy"), posterior=posterior)().detach()[..., 1]
    assert stats.kstest(first, CLASSIC[name][1].cdf).pvalue > 1e-3
    assert stats.kstest(second, stats.laplace.cdf).pvalue > 1e-3
    assert stats.spearmanr(first.abs(), second.abs()).pvalue > 1e-3


@given(name=st.sampled_from(list(SPECTRA)), shape=st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_any_shape_gives_finite_draws_and_gradients(name, shape):
    bridge = Bridge(shape, spectrum=name, batch_shape=[2])
    draw = bridge()
    assert draw.shape == (2, 2, *shape)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(draw.cos().sum(), list(bridge.parameters())))


def test_bad_spectra():
    with pytest.raises(ValueError, match="one spectrum"):
        Bridge((2,), spectrum=("rbf", "cauchy"), stationary=True)
    with pytest.raises(ValueError, match="Unknown spectrum"):
        Bridge((2,), spectrum=("rbf", "rbf", "rbf"))
    with pytest.raises(RuntimeError, match="other options"):
        Bridge((2,), spectrum="cauchy").load_state_dict(Bridge((2,), spectrum="matern12").state_dict())
