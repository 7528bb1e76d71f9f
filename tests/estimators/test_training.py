"""The estimators' algebra against independent computations, and their training loop under failures."""

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood
from gpytorch.means import ConstantMean, ZeroMean
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from torch.testing import assert_close

from gpytorch_baker.estimators import BaKerGPRegressor, BaKerNetRegressor, DKLBNRegressor
from gpytorch_baker.estimators.calibration import (
    FITTED_TO_VALIDATION,
    calibrate_classes,
    calibrate_regression,
    validate,
)
from gpytorch_baker.estimators.early_stopping import BaKerNetTraining
from gpytorch_baker.estimators.outputs import Outputs
from gpytorch_baker.estimators.routes import parts_on, streaming_objective
from gpytorch_baker.estimators.rows import Rows
from gpytorch_baker.kernels import BaKerKernel, WarpedBaKerKernel
from gpytorch_baker.kernels.matern import MaternKernel
from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.likelihoods.propagation import Sites, evidence_of, propagate
from gpytorch_baker.linalg.log_density import log_density
from gpytorch_baker.settings import BaKerWarning

from ..helpers import perturb

capped = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def sine(n=60, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 1))
    return x, 5 + 3 * np.sin(2 * x[:, 0]) + 0.3 * rng.normal(size=n)


def rows_of(x, y, weight=None, group=None, num_classes=0):
    place = torch.arange(len(y))
    weight = torch.ones(len(y)).to(x) if weight is None else weight
    return Rows(x, y, weight, place if group is None else group, place, num_classes=num_classes)


@given(st.sampled_from([0.5, 1.5, 2.5]), st.sampled_from([(), (2,)]), st.integers(1, 4), st.booleans())
def test_the_matern_kernel_is_gpytorchs(nu, batch_shape, num_dims, is_square):
    ours, stock = (
        kind(nu, ard_num_dims=num_dims, batch_shape=torch.Size(batch_shape)).double()
        for kind in (MaternKernel, gpytorch.kernels.MaternKernel)
    )
    stock.load_state_dict(perturb(ours).state_dict())
    a, b = (torch.randn(n, num_dims, dtype=torch.float64, requires_grad=True) for n in (6, 5))
    b = a if is_square else b
    results, pull = [], torch.randn(6, len(b), dtype=torch.float64)
    for kernel in (ours, stock):
        matrix = kernel(a, b).to_dense()
        results.append([matrix, *torch.autograd.grad((matrix * pull).sum(), [a, b, kernel.raw_lengthscale])])
    assert_close(*results, rtol=1e-5, atol=1e-6)


def test_the_log_density_is_torchs():
    root, noise, residual = (torch.rand(s, dtype=torch.float64, requires_grad=True) for s in [(5, 5), (2, 1), (2, 5)])
    total = root @ root.T + noise.unsqueeze(-1) * torch.eye(5)
    values = (
        log_density(root @ root.T, noise, residual)[0],
        torch.distributions.MultivariateNormal(0 * residual.detach(), total).log_prob(residual),
    )
    assert_close(*([v, *torch.autograd.grad(v[0] + 2 * v[1], [root, noise, residual])] for v in values))


def converged(covariance, mean, signs, weight):
    sites, evidence = Sites(torch.ones_like(mean[None]), signs[None]), evidence_of(BernoulliLikelihood(), signs > 0)
    for _ in range(80):
        better = propagate(covariance.detach(), mean, evidence, weight, sites)[1]
        sites = Sites(*map(torch.lerp, sites, better, [0.6] * 2))
    return propagate(covariance, mean, evidence, weight, sites)[0]


def test_expectation_propagation_finds_the_orthant_probability():
    """The probit's marginal likelihood is the chance that f + noise has the signs of the labels."""
    x, signs, mean = (
        torch.randn(5, 1).double(),
        torch.tensor([1.0, -1, 1, 1, -1]).double(),
        torch.full((5,), 0.3).double(),
    )
    covariance, ones = 2 * (-0.5 * (x - x.T) ** 2).exp(), torch.ones(5).double()
    signed = (signs[:, None] * (covariance + torch.eye(5)) * signs).numpy()
    exact = stats.multivariate_normal(-(signs * mean).numpy(), signed, seed=0).cdf(np.zeros(5))
    assert converged(covariance, mean, signs, ones).item() == pytest.approx(np.log(exact), abs=0.02)

    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    converged(scale * covariance, mean, signs, ones).backward()
    above, below = (converged(factor * covariance, mean, signs, ones) for factor in (1.001, 0.999))
    assert_close(scale.grad, (above - below) / 0.002, rtol=1e-4, atol=0)

    twice = torch.tensor([0, 0, 0, 1, 2, 3, 4, 4])
    repeated = converged(covariance[twice][:, twice], mean[twice], signs[twice], ones[twice])
    assert_close(converged(covariance, mean, signs, twice.bincount().double()), repeated)


def test_a_weight_is_a_repeated_row_in_the_streaming_objective():
    x, y, index = torch.randn(4, 2).double(), torch.randn(4, 1).double(), torch.tensor([0, 0, 0, 1, 2, 3, 3])
    kernel = ScaleKernel(BaKerKernel(2, num_pairs=3, posterior="prior")).double()
    rows = rows_of(x, y, index.bincount().double())
    recipe = {"kind": "low_rank_gp", "likelihood": "gaussian", "num_outputs": 1, "kernel": kernel, "mean": ZeroMean()}
    loss = streaming_objective(parts_on(recipe, rows), rows)()
    covariance = kernel(x[index]).to_dense().detach() + 0.1 * torch.eye(7)
    assert loss.item() == pytest.approx(-stats.multivariate_normal(cov=covariance).logpdf(y[index, 0]) / 7, rel=1e-5)


def test_a_stock_kernel_gives_scikit_learns_gp():
    x, y = sine()
    weight = np.resize([0.5, 1.5], 60)
    estimator = BaKerGPRegressor(RBFKernel(), mean=ZeroMean(), random_state=0).fit(x, y, weight)
    kernel, centre = estimator.model_.covar_module, np.average(y, weights=weight)
    x_unit, y_unit = (np.cov(values, aweights=weight, ddof=0) ** 0.5 for values in (x[:, 0], y))
    theirs = (kernel.outputscale.item() * y_unit**2) * RBF(kernel.base_kernel.lengthscale.item() * x_unit)
    oracle = GaussianProcessRegressor(theirs, alpha=estimator.noise_ / weight, optimizer=None).fit(x, y - centre)
    new = np.linspace(-4, 4, 9)[:, None]
    (mean, std), (expected, latent) = estimator.predict(new, return_std=True), oracle.predict(new, return_std=True)
    assert_allclose([mean, std**2], [centre + expected, latent**2 + estimator.noise_], rtol=1e-6)
    tuned = GaussianProcessRegressor(theirs, alpha=estimator.noise_ / weight).fit(x, y - centre)
    assert oracle.log_marginal_likelihood_value_ > tuned.log_marginal_likelihood_value_ - 0.3
    assert (estimator.kl_weight_, estimator.kl_weight_scores_) == (1, {})


@pytest.mark.slow
@capped
def test_the_kl_weight_falls_only_where_held_out_rows_gain():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (150, 1))
    y = x[:, 0] + 0.3 * rng.normal(size=150)
    default = BaKerGPRegressor(random_state=0).fit(x, y)
    assert (default.kl_weight_, default.kl_weight_scores_) == (1, {})
    smooth = BaKerGPRegressor(WarpedBaKerKernel(MaternKernel(), 1), random_state=0).fit(x, y)
    assert smooth.kl_weight_ == 1 and list(smooth.kl_weight_scores_) == [1, 0.1]
    x = rng.uniform(-1, 1, (300, 3))
    net = BaKerNetRegressor(max_steps=300, random_state=0).fit(x, np.sin(3 * x).prod(1))
    scores = net.kl_weight_scores_
    assert net.kl_weight_ == min(scores, key=scores.get) < max(scores)


def test_the_correction_finds_a_known_miscalibration():
    n = 2000
    logits = 2 * torch.randn(n, 3).double()
    held = rows_of(logits, torch.distributions.Categorical(logits=logits).sample(), num_classes=3)
    softmax = SoftmaxLikelihood(num_classes=3, mixing_weights=False)
    correction = calibrate_classes(
        validate(Outputs(3 * logits[None], 0 * logits[None], 0 * logits[None]), held, softmax)
    )
    assert correction.inverse_temperature == pytest.approx(1 / 3, rel=0.15)
    variance = torch.rand(1, n, 1).double() ** 4
    held, latent = (
        rows_of(logits, (4 * variance[0] + 0.09).sqrt() * torch.randn(n, 1)),
        Outputs(0 * variance, variance, 0 * variance),
    )
    correction = calibrate_regression(validate(latent, held, None), latent, held._replace(y=held.y / 2), n)
    assert (correction.spread.item(), correction.noise.item()) == pytest.approx((2, 0.09), rel=0.25)


def calibrated_noise(num_validation_rows, training_error=0.0):
    """For a model without variance, whose errors on validation rows are all 0.1."""

    def errors(n, size):
        zeros = torch.zeros(1, n, 1).double()
        return Outputs(zeros, zeros, zeros), rows_of(zeros[0], zeros[0] + size)

    validation = validate(*errors(num_validation_rows, 0.1), None) if num_validation_rows else None
    return calibrate_regression(validation, *errors(50, training_error), 50).noise.item()


def test_fewer_validation_rows_give_a_larger_noise():
    """Under a log-uniform prior a variance has an inverse-gamma posterior, of mean n / (n - 2) times the error's."""
    assert [calibrated_noise(n) for n in (8, 30, 500)] == pytest.approx(
        [0.01 * (1 + FITTED_TO_VALIDATION / n) * n / (n - 2) for n in (8, 30, 500)], rel=0.01
    )
    assert calibrated_noise(0) > calibrated_noise(3) > calibrated_noise(8)


@pytest.mark.parametrize("num_validation_rows", [0, 8, 500])
def test_the_noise_is_never_below_the_training_errors(num_validation_rows):
    assert calibrated_noise(num_validation_rows, training_error=0.5) >= 0.25


@given(st.integers(25, 200), st.integers(2, 30))
def test_held_out_rows_share_no_input_and_take_no_class_away(num_groups, num_classes):
    group = torch.cat([torch.arange(num_groups), torch.randint(num_groups, (20,))])
    rows = rows_of(
        group.double()[:, None], torch.randint(num_classes, group.shape), group=group, num_classes=num_classes
    )
    kept, held = rows.hold_out()
    assert set(kept.y.tolist()) == set(rows.y.tolist())
    if held is not None:
        assert kept.size + held.size == rows.size and not torch.isin(held.group, kept.group).any()


class Faulty(ConstantMean):
    """Goes wrong on the given training calls, which all of its copies count together."""

    calls = 0

    def __init__(self, fault, when):
        super().__init__()
        self.fault, self.when, Faulty.calls = fault, when, 0

    def forward(self, x):
        Faulty.calls += torch.is_grad_enabled()
        if torch.is_grad_enabled() and Faulty.calls in self.when:
            if self.fault is not None:
                raise self.fault("on purpose")
            self.raw_constant.data.fill_(torch.nan)
        return super().forward(x)


@capped
@pytest.mark.parametrize("kind", [BaKerGPRegressor, DKLBNRegressor])
@pytest.mark.parametrize("fault", [None, torch.linalg.LinAlgError])
def test_training_recovers(kind, fault):
    estimator = kind(mean=Faulty(fault, (1, 20)), max_steps=120, kl_weight=1.0, random_state=0).fit(*sine())
    assert Faulty.calls > 20 and estimator.score(*sine(seed=1)) > 0.7


@capped
def test_lasting_failure_says_what_to_change_and_keeps_the_earlier_fit():
    x, y = sine()
    estimator = BaKerGPRegressor(max_steps=2, random_state=0).fit(x, y)
    expected = estimator.predict(x)
    with pytest.raises(RuntimeError, match="Lower learning_rate"):
        estimator.set_params(mean=Faulty(None, range(3, 999))).fit(x, -y)
    assert_allclose(estimator.predict(x), expected, rtol=0)


@capped
def test_a_step_that_is_far_too_large_leaves_a_usable_model():
    estimator = BaKerGPRegressor(learning_rate=30, max_steps=30, kl_weight=1.0, random_state=0).fit(*sine())
    assert np.isfinite(estimator.predict(sine()[0], return_std=True)).all()


@pytest.mark.parametrize("kind", [BaKerGPRegressor, DKLBNRegressor])
@pytest.mark.parametrize("step", [2, 40])
def test_ctrl_c_leaves_a_usable_model(kind, step):
    estimator = kind(mean=Faulty(KeyboardInterrupt, [step]), random_state=0)
    with pytest.warns(BaKerWarning, match=f"interrupted after {step - 1} steps"), pytest.raises(KeyboardInterrupt):
        estimator.fit(*sine())
    assert np.isfinite(estimator.predict(sine()[0], return_std=True)).all()
    assert step < 10 or estimator.score(*sine(seed=1)) > 0.7


def test_a_cap_that_stops_progress_warns():
    with pytest.warns(ConvergenceWarning, match="Raise max_steps"):
        BaKerGPRegressor(max_steps=3, kl_weight=1.0).fit(*sine())


@capped
def test_ctrl_c_after_the_last_step_loses_nothing(monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(BaKerGPRegressor, "_calibrate", interrupt)
    estimator = BaKerGPRegressor(max_steps=10, kl_weight=1.0, random_state=0)
    with pytest.warns(BaKerWarning, match="interrupted after 20 steps"), pytest.raises(KeyboardInterrupt):
        estimator.fit(*sine())
    assert estimator.score(*sine(seed=1)) > 0.7


@capped
def test_a_last_stage_that_does_harm_is_undone(monkeypatch):
    monkeypatch.setattr(BaKerNetTraining, "final_rate", 1e4)
    assert BaKerNetRegressor(max_steps=100, kl_weight=0.01, random_state=0).fit(*sine(200)).score(*sine(seed=1)) > 0.8
