"""The bridge's distribution and its KL, against Monte Carlo and closed forms."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, Normal
from torch.testing import assert_close

from gpytorch_baker.bridge import POSTERIORS, Bridge
from gpytorch_baker.copulas import GaussianCopula, IndependenceCopula

from ..helpers import assert_mean_near, perturb, unchanged


def pair_distribution(bridge):
    first, second = bridge.scale
    cross = bridge.copula.rho * first * second
    covariance = torch.stack([first**2, cross, cross, second**2], -1).unflatten(-1, (2, 2))
    return MultivariateNormal(torch.zeros(2) if bridge.loc is None else bridge.loc.movedim(0, -1), covariance)


@pytest.mark.parametrize("posterior", ["full", "copula"])
def test_kl_against_monte_carlo(posterior):
    bridge = perturb(Bridge((3, 2), posterior=posterior), 0.8).double().requires_grad_(False)
    samples = bridge.sample(40_000).movedim(1, -1)
    log_ratio = pair_distribution(bridge).log_prob(samples) - Normal(0.0, 1.0).log_prob(samples).sum(-1)
    assert_mean_near(log_ratio.sum((1, 2)), bridge.kl_divergence())


def test_a_correlated_prior_against_monte_carlo():
    bridge = perturb(Bridge((3, 2), prior_correlation=0.8), 0.8).double().requires_grad_(False)
    root = torch.tensor([[1, 0], [0.8, 0.6]]).double()
    own = pair_distribution(bridge)
    posterior = MultivariateNormal(own.mean @ root.T, root @ own.covariance_matrix @ root.T)
    prior = MultivariateNormal(torch.zeros(2).double(), torch.tensor([[1, 0.8], [0.8, 1]]).double())
    samples = bridge.sample(40_000).movedim(1, -1)
    assert_mean_near((posterior.log_prob(samples) - prior.log_prob(samples)).sum((1, 2)), bridge.kl_divergence())
    assert_close(bridge().movedim(0, -1), bridge._transform(bridge.noise).movedim(0, -1) @ root.T)


def test_a_prior_with_correlation_near_one_ties_the_pair_for_any_spectrum():
    first, second = Bridge((50, 2), posterior="prior", spectrum="matern32", prior_correlation=1 - 1e-10).double()()
    assert_close(first, second, atol=1e-3, rtol=0)
    with pytest.raises(RuntimeError, match="other options"):
        Bridge((3, 2)).load_state_dict(Bridge((3, 2), prior_correlation=0.5).state_dict())


def test_kl_splits_into_marginals_and_copula():
    bridge = perturb(Bridge((3, 2)), 0.8).double()
    terms = bridge.kl_terms()
    assert_close(
        terms.marginals, torch.distributions.kl_divergence(Normal(bridge.loc, bridge.scale), Normal(0, 1)).sum()
    )
    assert_close(terms.copula, -0.5 * (1 - bridge.copula.rho**2).log().sum())


@pytest.mark.parametrize("leading", [(), (4,)])
def test_the_fused_gaussian_pair_against_the_general_formulas(leading):
    bridge = perturb(Bridge((3, 2), batch_shape=[2]), 0.8).double()
    noise, parameters = torch.randn(*leading, 2, 2, 3, 2).double(), list(bridge.parameters())

    def derivatives(draw, kl):
        first = torch.autograd.grad(
            draw.sin().sum() + kl @ torch.tensor([1.0, -2.0]).double(), parameters, create_graph=True
        )
        return draw, kl, first, torch.autograd.grad(sum(grad.square().sum() for grad in first), parameters)

    fused = derivatives(bridge._transform(noise), bridge.kl_divergence())
    assert_close(fused, derivatives(bridge._plain_transform(noise), sum(bridge.kl_terms())))


def test_a_stationary_bridge_pays_for_one_marginal():
    bridge = perturb(Bridge((3, 2), stationary=True))
    assert bridge().shape == (1, 3, 2)
    expected = torch.distributions.kl_divergence(Normal(bridge.loc, bridge.scale), Normal(0, 1)).sum()
    assert_close(bridge.kl_divergence(), expected)


def test_successive_draws_follow_the_posterior():
    bridge = perturb(Bridge((1, 1)), 0.8).requires_grad_(False)
    optimizer, draws = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.0), []
    for _ in range(4000):
        draws.append(bridge().flatten())
        optimizer.step()
    q = pair_distribution(bridge)
    centred = torch.stack(draws) - q.mean.flatten()
    assert_mean_near(centred, 0.0)
    assert_mean_near(centred[:, :, None] * centred[:, None, :], q.covariance_matrix[0, 0])
    assert_mean_near(centred[1:] * centred[:-1], 0.0)


@pytest.mark.parametrize(
    ("posterior", "learned"),
    [("full", {"loc", "raw_scale", "raw_copula"}), ("copula", {"raw_copula"}), ("point", {"loc"}), ("prior", set())],
)
def test_what_each_posterior_learns(posterior, learned):
    bridge = Bridge((4, 2), posterior=posterior)
    assert {name for name, _ in bridge.named_parameters()} == learned
    assert (perturb(bridge).kl_divergence() > 0) == (posterior in ("full", "copula"))
    assert torch.equal(*bridge.sample(2)) == (posterior == "point")


@pytest.mark.parametrize("posterior", ["full", "copula", "prior"])
def test_the_frequencies_start_at_the_priors_marginals(posterior):
    draw = Bridge((20_000,), posterior=posterior, copula=GaussianCopula(0.9))().detach().T
    assert_mean_near(torch.cat([draw, draw**2], -1), torch.tensor([0.0, 0.0, 1.0, 1.0]))


def test_a_copula_may_be_a_name_a_class_or_an_instance():
    assert isinstance(Bridge((2,), copula=IndependenceCopula).copula, IndependenceCopula)
    assert isinstance(Bridge((2,), copula=IndependenceCopula()).copula, IndependenceCopula)
    bridge = Bridge((2,), copula=GaussianCopula(torch.tensor([-0.7, 0.2])))
    assert_close(bridge.copula.rho, torch.tensor([-0.7, 0.2]))
    assert_close(bridge.scale, torch.full((2, 2), 0.3))


@given(raw=st.floats(-1e4, 1e4), log_scale=st.floats(-20, 10), loc=st.floats(-1e3, 1e3))
def test_values_and_gradients_are_finite(raw, log_scale, loc):
    bridge = Bridge((2,)).initialize(raw_copula=raw, raw_scale=log_scale, loc=loc)
    kl = bridge.kl_divergence()
    (bridge().sum() + kl).backward()
    assert kl >= 0
    assert all(tensor.isfinite().all() for tensor in (kl, *(p.grad for p in bridge.parameters())))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"posterior": "map"}, ValueError, "Choose one of 'full'"),
        ({"copula": "normal"}, ValueError, "Choose one of 'gaussian'"),
        ({"copula": 3}, ValueError, "Unknown copula"),
        ({"spectrum": "gauss"}, ValueError, "Choose one of 'rbf'"),
        ({"kl_weight": -1}, ValueError, "at least 0"),
        ({"kl_weight": float("nan")}, ValueError, "finite"),
        ({"stationary": "no"}, TypeError, "True or False"),
        ({"initial_scale": 0}, ValueError, "initial_scale"),
        ({"prior_correlation": 1}, ValueError, "prior_correlation must lie"),
        ({"prior_correlation": 0.5, "stationary": True}, ValueError, "two random frequencies"),
        ({"prior_correlation": 0.5, "spectrum": ("rbf", "cauchy")}, ValueError, "one spectrum"),
        ({"copula": GaussianCopula(0.5), "stationary": True}, ValueError, "no copula"),
        ({"copula": GaussianCopula(torch.zeros(5))}, ValueError, "shape"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        Bridge((3, 2), **options)


@pytest.mark.parametrize(("saved", "loading"), list(itertools.permutations(POSTERIORS, 2)))
def test_a_state_with_other_options_is_refused(saved, loading):
    bridge = Bridge((2,), posterior=loading)
    with unchanged(bridge), pytest.raises(RuntimeError, match="other options"):
        bridge.load_state_dict(Bridge((2,), posterior=saved).state_dict(), strict=False)
