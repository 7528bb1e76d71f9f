"""Every copula against the textbook formulas in mpmath, against two other libraries, and against its own samples."""

import copy
import functools
import itertools
import math
import pickle
import re
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
import pyvinecopulib as pv
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from statsmodels.distributions.copula import api as sm
from torch.testing import assert_close

from gpytorch_baker.copulas import (
    FAMILIES,
    AliMikhailHaqCopula,
    ClaytonCopula,
    Copula,
    FrankCopula,
    GaussianCopula,
    GumbelCopula,
    IndependenceCopula,
)
from gpytorch_baker.kernels import BaKerKernel
from tests.helpers import assert_mean_near


class FGMBase(Copula):
    """Farlie-Gumbel-Morgenstern, as a user would write it, but with no formula yet."""

    def __init__(self, theta):
        self.theta = torch.as_tensor(theta)
        super().__init__(self.theta)

    @classmethod
    def from_raw(cls, raw):
        return cls(raw.tanh())

    def to_raw(self):
        return self.theta.clamp(-0.999999, 0.999999).atanh()


class FGM(FGMBase):
    def cdf(self, value):
        u, v = value.unbind(-1)
        return u * v * (1 + self.theta * (1 - u) * (1 - v))


class ConditionalFGM(FGMBase):
    def conditional_cdf(self, value):
        u, v = value.unbind(-1)
        return v * (1 + self.theta * (1 - 2 * u) * (1 - v))


USERS = {"fgm": FGM, "conditional fgm": ConditionalFGM}
INDEPENDENT = {"gaussian": 0.0, "clayton": 0.0, "frank": 0.0, "gumbel": 1.0, "amh": 0.0}
EXAMPLES = [
    *[("gaussian", rho) for rho in (-0.8, 0.0, 0.5)],
    *[("clayton", theta) for theta in (-0.3, 0.0, 2.0)],
    *[("frank", theta) for theta in (-8.0, 0.0, 5.0)],
    *[("gumbel", theta) for theta in (1.0, 1.2, 3.0)],
    *[("amh", theta) for theta in (-1.0, -0.4, 0.0, 0.9)],
    ("independence", 0.0),
    ("fgm", 0.7),
    ("conditional fgm", -0.6),
]
EXTREMES = [
    *[("gaussian", rho) for rho in (-0.999, 1e-6, 0.99999)],
    *[("clayton", theta) for theta in (-0.9999, -0.7, -1e-6, 2e-5, 50.0, 1e4)],
    *[("frank", theta) for theta in (-200.0, -1e-6, 2e-5, 30.0, 200.0)],
    *[("gumbel", theta) for theta in (1.000001, 1.01, 50.0, 1e4)],
    *[("amh", theta) for theta in (-0.999, 1e-6, 0.04, 0.999999)],
]
PARAMETRIC = [example for example in EXAMPLES if example[0] != "independence"]
BUILT_IN = [example for example in EXAMPLES + EXTREMES if example[0] in INDEPENDENT]


def over(examples):
    return pytest.mark.parametrize(("name", "theta"), examples)


def make(name, theta):
    theta = theta if torch.is_tensor(theta) else torch.tensor(theta, dtype=torch.float64)
    return IndependenceCopula.from_raw(theta) if name == "independence" else (FAMILIES | USERS)[name](theta)


def grid(*values, dtype=torch.float64):
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2)


def value_and_gradients(function, *inputs):
    """Element-wise: the value, then its derivative in each input."""
    inputs = [x.clone().requires_grad_() for x in torch.broadcast_tensors(*inputs)]
    value = function(*inputs)
    return torch.stack([value.detach(), *torch.autograd.grad(value.sum(), inputs, materialize_grads=True)], -1)


# The textbook formulas. They cancel badly, which 150 digits absorb.


@functools.cache
def ncdf(z):
    return mp.ncdf(z)


def score(p):
    if p > 0.5:
        return -score(1 - p)
    z = mp.mpf(torch.special.ndtri(torch.tensor(float(p), dtype=torch.float64)).item())
    with mp.workdps(70):
        for _ in range(2):
            z -= (mp.ncdf(z) - p) / mp.npdf(z)
    return z


def exact_cdf(name, t, u, v):
    if name == "clayton":
        return max(u**-t + v**-t - 1, 0) ** (-1 / t)
    if name == "frank":
        return -mp.log1p(mp.expm1(-t * u) * mp.expm1(-t * v) / mp.expm1(-t)) / t
    if name == "gumbel":
        return mp.exp(-(((-mp.log(u)) ** t + (-mp.log(v)) ** t) ** (1 / t)))
    return u * v / (1 - t * (1 - u) * (1 - v))


def exact_log_density(name, t, first, second):
    u, v = ncdf(first), ncdf(second)
    if name == "gaussian":
        return -mp.log(1 - t * t) / 2 - (t * t * (first**2 + second**2) - 2 * t * first * second) / (2 * (1 - t * t))
    if name == "clayton":
        total = u**-t + v**-t - 1
        return mp.log(1 + t) - (1 + t) * mp.log(u * v) - (2 + 1 / t) * mp.log(total) if total > 0 else -mp.inf
    if name == "frank":
        return mp.log(-t * mp.expm1(-t) / (mp.expm1(-t) + mp.expm1(-t * u) * mp.expm1(-t * v)) ** 2) - t * (u + v)
    if name == "gumbel":
        x, y = -mp.log(u), -mp.log(v)
        z = (x**t + y**t) ** (1 / t)
        return x + y - z + (t - 1) * mp.log(x * y) + (1 - 2 * t) * mp.log(z) + mp.log(z + t - 1)
    bars = (1 - u) * (1 - v)
    return mp.log((1 + t * ((1 + u) * (1 + v) - 3) + t * t * bars) / (1 - t * bars) ** 3)


def exact_couple(name, t, first, noise):
    u, w = ncdf(first), ncdf(noise)
    if name == "gaussian":
        return t * first + mp.sqrt(1 - t * t) * noise
    if name == "clayton":
        return score((1 + u**-t * (w ** (-t / (1 + t)) - 1)) ** (-1 / t))
    if name == "frank":
        return score(-mp.log1p(w * mp.expm1(-t) / (w + (1 - w) * mp.exp(-t * u))) / t)
    if name == "gumbel":
        x, d = -mp.log(u), t - 1
        z = d * mp.lambertw(x / d * mp.exp((x - mp.log(w)) / d))
        return score(mp.exp(-((z**t - x**t) ** (1 / t))))
    b = t * (1 - u)
    square, linear, constant = t - w * b * b, 1 - t - 2 * w * b * (1 - b), -w * (1 - b) ** 2
    return score((mp.sqrt(linear**2 - 4 * square * constant) - linear) / (2 * square))


def exact_table(function, name, theta, points):
    """The oracle's twin of ``value_and_gradients``. Theta moves up by 1e-35, off the 0 / 0 at independence."""
    rows = []
    with mp.workdps(150):
        step = mp.mpf("1e-32")
        for point in points.tolist():
            args = [mp.mpf(theta) + mp.mpf("1e-35"), *map(mp.mpf, point)]
            value = function(name, *args)
            moved = [function(name, *args[:i], args[i] + step, *args[i + 1 :]) for i in range(3)]
            rows.append([float(value), *(float((x - value) / step) if mp.isfinite(value) else 0.0 for x in moved)])
    return torch.tensor(rows, dtype=torch.float64)


def assert_matches_oracle(function, oracle, name, theta, points):
    """In both dtypes, at a float32 theta and points: values and gradients are right to about their last digits."""
    theta, points = torch.tensor(theta), points.float()
    expected = exact_table(oracle, name, theta.item(), points)
    for dtype, rtol in ((torch.float64, 1e-7), (torch.float32, 2e-7)):
        actual = value_and_gradients(lambda t, *x: function(make(name, t), *x), theta.to(dtype), *points.to(dtype).T)
        assert actual.dtype == dtype
        assert_close(actual.double(), expected, rtol=rtol, atol=1e-9)


SCORES = grid(-6.0, -2.0, 0.0, 0.7, 6.0)


@over(BUILT_IN)
def test_couple_and_its_gradients_into_the_tails(name, theta):
    assert_matches_oracle(lambda c, x, n: c.couple(x, n), exact_couple, name, theta, SCORES)


@over(BUILT_IN)
def test_log_density_and_its_gradients_into_the_tails(name, theta):
    points = torch.cat([SCORES, grid(-9.0, 9.0)])
    assert_matches_oracle(lambda c, x, y: c.log_prob_scores(x, y), exact_log_density, name, theta, points)


@over([example for example in BUILT_IN if example[0] != "gaussian"])
def test_cdf_keeps_its_relative_accuracy_in_the_tails(name, theta):
    points = grid(1e-9, 0.3, 0.6, 1 - 1e-6).float().double()
    theta = torch.tensor(theta).item()
    expected = exact_table(exact_cdf, name, theta, points)
    actual = value_and_gradients(
        lambda t, u, v: make(name, t).cdf(torch.stack([u, v], -1)), points.new_tensor(theta), *points.T
    )
    assert_close(actual[:, 0], expected[:, 0], rtol=1e-10, atol=1e-50)
    assert_close(actual, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("rho", [-0.9999, -0.7, 0.3, 0.9999])
def test_gaussian_cdf_against_quadrature(rho):
    def integrand(x, t):
        return mp.npdf(t) * mp.ncdf((x - rho * t) / math.sqrt(1 - rho**2))

    for x, y in [(-4.0, -3.0), (0.3, 0.301), (0.5, -0.49), (1.0, -2.5)]:
        breaks = sorted({-12.0, y, *(t for t in (x / rho - 0.1, x / rho, x / rho + 0.1, y - 0.5) if -12 < t < y)})
        with mp.workdps(25):
            expected = float(mp.quad(functools.partial(integrand, x), breaks))
        value = torch.tensor([float(mp.ncdf(x)), float(mp.ncdf(y))], dtype=torch.float64)
        assert make("gaussian", rho).cdf(value).item() == pytest.approx(expected, rel=1e-7, abs=1e-30)


def exact_summaries(name, t):
    """Mutual information and tau. An Archimedean copula's are integrals over the level w = C(u, v) of its generator."""
    if name == "gaussian":
        return -mp.log(1 - t * t) / 2, 2 * mp.asin(t) / mp.pi
    if name == "clayton":
        return mp.log(1 + t) - t / (1 + t), t / (t + 2)
    if name == "frank":
        a = abs(t)
        if a > 1:
            debye = (mp.zeta(2) - mp.polylog(2, mp.exp(-a))) / a + mp.log(-mp.expm1(-a))
        else:
            debye = mp.fsum(mp.bernoulli(k) * a**k / mp.fac(k + 1) for k in range(60))
        return mp.log(a / -mp.expm1(-a)) - 2 + 2 * debye, (1 - 4 * (1 - debye) / a) * mp.sign(t)
    if name == "gumbel":
        return mp.euler + mp.log(t - 1) + (mp.exp(t - 1) * mp.e1(t - 1) - t + 1) / t, 1 - 1 / t

    def integrand(w):
        p = 1 - t * (1 - w)
        first, second = (1 - t) / (w * p), (1 - t) * (p + t * w) / (w * p) ** 2  # the generator's |derivatives|
        return mp.log(p / w) * second / first**2 * mp.log(second / first**3) + 2 * mp.log(first)

    with mp.workdps(45):
        information = mp.quad(integrand, [0, 1e-6, 1e-3, 1])
    return information, 1 - 2 * (t + (1 - t) ** 2 * mp.log(1 - t)) / (3 * t * t)


@over([*BUILT_IN, ("frank", 1e4), ("frank", -1e8), ("gumbel", 1e20), ("clayton", 1e20)])
def test_mutual_information_and_tau_with_their_gradients(name, theta):
    theta = torch.tensor(theta)
    with mp.workdps(120):
        t, step = mp.mpf(theta.item()) + mp.mpf("1e-18"), mp.mpf("1e-18")
        pairs = zip(exact_summaries(name, t), exact_summaries(name, t + step), strict=True)
        expected = torch.tensor([[float(a), float((b - a) / step)] for a, b in pairs], dtype=torch.float64)
    for dtype in (torch.float64, torch.float32):
        information = value_and_gradients(lambda t: make(name, t).mutual_information(), theta.to(dtype))
        tau = value_and_gradients(lambda t: make(name, t).kendall_tau(), theta.to(dtype))
        actual = torch.stack([information, tau]).double()
        assert_close(actual[:, 0], expected[:, 0], rtol=1e-8 if dtype == torch.float64 else 1e-6, atol=1e-17)
        assert_close(actual[:, 1], expected[:, 1], rtol=1e-5, atol=1e-14)


@pytest.mark.parametrize(
    ("name", "theta", "expected"),
    [("frank", 5.0, 0.25795), ("gumbel", 2.0, 0.37539), ("amh", 1 - 1e-12, math.log(2) - 0.5)],
)
def test_known_mutual_information(name, theta, expected):
    assert make(name, theta).mutual_information().item() == pytest.approx(expected, abs=5e-6)


# Other libraries

BULK = grid(0.02, 0.3, 0.55, 0.97)


@over([(n, t) for n, t in EXAMPLES if n in ("gaussian", "frank", "gumbel") and t] + [("clayton", 2.0)])
def test_against_pyvinecopulib(name, theta):
    ours, theirs = make(name, theta), pv.Bicop(family=getattr(pv.BicopFamily, name), parameters=np.array([[theta]]))
    points = np.asfortranarray(BULK.numpy())
    np.testing.assert_allclose(ours.cdf(BULK), theirs.cdf(points), atol=1e-9)
    np.testing.assert_allclose(ours.log_prob(BULK).exp(), theirs.pdf(points), rtol=1e-8)
    np.testing.assert_allclose(ours.conditional_cdf(BULK), theirs.hfunc1(points), atol=1e-9)
    quantile = torch.special.ndtr(ours.couple(*torch.special.ndtri(BULK).T))
    np.testing.assert_allclose(quantile, theirs.hinv1(points), atol=1e-7)
    np.testing.assert_allclose(ours.kendall_tau(), theirs.tau, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "theta", "theirs"),
    [
        ("gaussian", -0.8, sm.GaussianCopula(-0.8)),
        ("clayton", 2.0, sm.ClaytonCopula(2.0)),
        ("clayton", -0.15, sm.ClaytonCopula(-0.15)),
        ("frank", 5.0, sm.FrankCopula(5.0)),
        ("gumbel", 3.0, sm.GumbelCopula(3.0)),
        ("independence", 0.0, sm.IndependenceCopula()),
    ],
)
def test_against_statsmodels(name, theta, theirs):
    ours = make(name, theta)
    np.testing.assert_allclose(ours.log_prob(BULK).exp(), theirs.pdf(BULK.numpy()), rtol=1e-8)
    np.testing.assert_allclose(ours.cdf(BULK), theirs.cdf(BULK.numpy()), atol=1e-9)


# Each copula against itself


@over(EXAMPLES)
def test_samples_follow_the_cdf_and_the_summaries(name, theta):
    copula = make(name, theta)
    samples = copula.sample((20_000,))
    points = grid(0.15, 0.5, 0.9, 1.0)
    probability = copula.cdf(points)
    frequency = (samples.unsqueeze(1) <= points).all(-1).double().mean(0)
    error = (probability * (1 - probability)).abs().div(len(samples)).sqrt()
    assert ((frequency - probability).abs() <= 4.5 * error + 1e-9).all()
    assert_mean_near(copula.log_prob(samples), copula.mutual_information())
    assert_mean_near((samples[::2] - samples[1::2]).prod(-1).sign(), copula.kendall_tau())


@over(PARAMETRIC)
def test_pathwise_gradient_has_the_analytic_mean(name, theta):
    # Hoeffding: E[u v] is the integral of C over the square.
    nodes, weights = (torch.tensor(x) for x in np.polynomial.legendre.leggauss(24))
    points, weights = grid(*(nodes + 1) / 2), weights.outer(weights).flatten() / 4
    theta = torch.tensor(theta, dtype=torch.float64)
    _, expected = value_and_gradients(lambda t: make(name, t).cdf(points) @ weights, theta)
    gradients = value_and_gradients(lambda t: (make(name, t).rsample() - 0.5).prod(-1), theta.expand(20_000))[:, 1]
    assert gradients.mean() > 20 * gradients.std() / len(gradients) ** 0.5
    assert_mean_near(gradients, expected)


@over([example for example in PARAMETRIC if example not in (("gumbel", 1.0), ("amh", -1.0))])
def test_gradcheck(name, theta):
    def outputs(theta, value):
        copula, scores = make(name, theta), torch.special.ndtri(value).unbind(-1)
        at_points = [copula.cdf(value), copula.conditional_cdf(value), copula.log_prob(value), copula.couple(*scores)]
        return torch.cat(at_points)

    theta = torch.tensor(theta, dtype=torch.float64, requires_grad=True)
    value = torch.tensor([[0.2, 0.7], [0.5, 0.5], [0.9, 0.4]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(outputs, (theta, value), atol=1e-6, rtol=1e-5)


@over(EXAMPLES)
def test_couple_inverts_the_conditional(name, theta):
    copula = make(name, theta)
    v = torch.special.ndtr(copula.couple(*torch.special.ndtri(BULK).T))
    assert_close(copula.conditional_cdf(torch.stack([BULK[:, 0], v], -1)), BULK[:, 1], rtol=0, atol=1e-10)


@over([*BUILT_IN, ("independence", 0.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_edges_of_the_square(name, theta, dtype):
    theta, points = torch.tensor(theta, dtype=dtype), grid(0.0, 1e-30, 0.3, 1.0, dtype=dtype)
    on_edge = ((points == 0) | (points == 1)).any(-1)
    assert_close(make(name, theta).cdf(points)[on_edge], points.amin(-1)[on_edge], rtol=0, atol=1e-7)
    log_prob = make(name, theta).log_prob(points)
    assert (log_prob.isfinite() | (log_prob.isneginf() & (name == "clayton" and theta < 0))).all()
    if name != "independence":
        for method in ("cdf", "log_prob"):
            function = functools.partial(lambda t, method: getattr(make(name, t), method)(points), method=method)
            assert value_and_gradients(function, theta.expand(len(points)))[:, 1].isfinite().all()


@over(BUILT_IN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_samples_have_a_finite_density(name, theta, dtype):
    copula = make(name, torch.tensor(theta, dtype=dtype))
    samples = copula.sample((2000,))
    assert samples.dtype == dtype
    assert ((samples > 0) & (samples < 1)).all()
    assert copula.log_prob(samples).isfinite().all()


def test_negative_clayton_has_no_mass_below_a_curve():
    theta = torch.tensor([-0.5, -0.5, 0.5], requires_grad=True)
    value = torch.tensor([[0.24, 0.24], [0.26, 0.26], [0.24, 0.24]], requires_grad=True)
    log_prob = ClaytonCopula(theta).log_prob(value)
    assert log_prob.isneginf().tolist() == [True, False, False]
    for gradient in torch.autograd.grad(log_prob.sum(), (theta, value)):
        assert gradient.isfinite().all() and not gradient[0].any() and gradient[1:].all()
    assert ClaytonCopula(theta).has_fixed_support() is False


@over(EXAMPLES)
def test_fixed_support(name, theta):
    assert make(name, theta).has_fixed_support() is not (name == "clayton" and theta < 0)


# Parameters and shapes


@pytest.mark.parametrize("name", INDEPENDENT)
@given(raws=st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=20))
def test_every_raw_value_is_usable(name, raws):
    powers = [sign * 10.0**power for sign in (-1, 1) for power in (-40, -8, 0, 1, 2, 4, 7, 12, 19, 30)]
    raw = torch.tensor([0.0, -3.4e38, 3.4e38, *powers, *raws]).sort().values.requires_grad_()
    copula = FAMILIES[name].from_raw(raw)
    parameter = copula.rho if name == "gaussian" else copula.theta
    FAMILIES[name](parameter)  # raises outside the range
    assert (parameter.diff() >= -2e-7 * parameter[1:].abs()).all()
    first, noise = SCORES.float().unsqueeze(-1).unbind(1)
    for output in (copula.couple(first, noise), copula.mutual_information(), copula.kendall_tau()):
        assert output.isfinite().all()
        assert torch.autograd.grad(output.sum(), raw, retain_graph=True)[0].isfinite().all()
    assert (copula.mutual_information() >= 0).all()
    assert copula.to_raw().isfinite().all()


@pytest.mark.parametrize("name", INDEPENDENT)
def test_raw_zero_starts_at_independence_and_can_leave_it(name):
    tau, gradient = value_and_gradients(lambda raw: FAMILIES[name].from_raw(raw).kendall_tau(), torch.zeros(()))
    assert 0 <= tau <= (0.05 if name == "gumbel" else 0)
    assert gradient > 0.04


@over(BUILT_IN)
def test_to_raw_inverts_from_raw_also_on_a_closed_end(name, theta):
    raw = make(name, torch.tensor(theta)).to_raw()
    assert raw.isfinite()
    assert_close(
        getattr(FAMILIES[name].from_raw(raw), "rho" if name == "gaussian" else "theta"),
        torch.tensor(theta),
        rtol=2e-6,
        atol=0,
    )


def test_gaussian_raw_parameter_is_the_slope():
    assert_close(GaussianCopula(0.6).to_raw(), torch.tensor(0.75))
    assert_close(GaussianCopula.from_raw(torch.tensor(1e6)).mutual_information(), torch.tensor(math.log(1e6)))


@pytest.mark.parametrize("slope", [0.0, -0.5, 30.0, 1e5])
def test_gaussian_draws_from_a_raw_parameter_stay_in_float32(slope):
    first, noise = SCORES.float().double().T
    norm = math.hypot(1, slope)
    actual = value_and_gradients(
        lambda raw, x, n: GaussianCopula.from_raw(raw).couple(x, n), torch.tensor(slope), *SCORES.float().T
    )
    assert actual.dtype == torch.float32
    rounding = 8 * 2**-24 * SCORES.abs().max().item()  # eight operations on terms of that size
    assert_close(actual[:, 0].double(), (slope * first + noise) / norm, rtol=0, atol=rounding)
    assert_close(actual[:, 1].double(), (first - slope * noise) / norm**3, rtol=0, atol=rounding / norm)


OUT_OF_RANGE = {"gaussian": [-1.0, 1.0], "clayton": [-1.0, -2.0], "frank": [], "gumbel": [0.999], "amh": [-1.001, 1.0]}


@over([(name, theta) for name, bad in OUT_OF_RANGE.items() for theta in (*bad, math.nan, math.inf)])
def test_parameters_out_of_range(name, theta):
    with pytest.raises(ValueError, match=f"must .* but got {theta}"):
        make(name, torch.tensor([INDEPENDENT[name], theta], dtype=torch.float64))


def test_integer_parameters():
    assert_close(GumbelCopula(2).kendall_tau(), torch.tensor(0.5))
    assert_close(ClaytonCopula(torch.tensor([2])).kendall_tau(), torch.tensor([0.5]))
    with pytest.raises(TypeError, match="floating-point tensor"):
        FGM(1)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("method", ["cdf", "conditional_cdf", "log_prob"])
def test_values_off_the_square(name, method):
    evaluate = getattr(IndependenceCopula() if name == "independence" else make(name, INDEPENDENT[name]), method)
    with pytest.raises(ValueError, match="support"):
        evaluate(torch.tensor([0.5, 1.5]))
    with pytest.raises(ValueError, match="event_shape"):
        evaluate(torch.full((3,), 0.5))


@given(shapes=mutually_broadcastable_shapes(num_shapes=3, max_dims=2, max_side=3))
@pytest.mark.parametrize("name", [*FAMILIES, "fgm"])
def test_shapes_broadcast(name, shapes):
    (batch, left, right), full = shapes
    copula = (FAMILIES | USERS)[name].from_raw(torch.rand(batch))
    expanded = copula.expand(full)
    assert (copula.batch_shape, expanded.batch_shape, type(expanded)) == (batch, full, type(copula))
    assert copula.rsample(left).shape == (*left, *batch, 2)
    assert expanded.rsample().shape == (*full, 2)
    first, second, value = torch.randn(left), torch.randn(right), torch.rand(*left, 2)
    for method in ("couple", "log_prob_scores"):
        assert_close(getattr(copula, method)(first, second), getattr(expanded, method)(first.expand(full), second))
    for method in ("cdf", "conditional_cdf", "log_prob"):
        result = getattr(copula, method)(value)
        assert result.shape == torch.broadcast_shapes(batch, left)
        assert_close(result.expand(full), getattr(expanded, method)(value))
    assert_close(copula.mutual_information().expand(full), expanded.mutual_information())
    assert copula.mutual_information().shape == copula.kendall_tau().shape == copula.to_raw().shape == batch


@pytest.mark.parametrize("name", FAMILIES)
def test_copies(name):
    copula = FAMILIES[name].from_raw(torch.tensor([0.3, 2.0]))
    assert type(copula).__name__ in repr(copula)
    for twin in (copy.deepcopy(copula), pickle.loads(pickle.dumps(copula))):
        assert_close(twin.log_prob(BULK.unsqueeze(1)), copula.log_prob(BULK.unsqueeze(1)))


# A user's own family


def fgm_closed_forms(theta, first, noise):
    u, w = torch.special.ndtr(first), torch.special.ndtr(noise)
    a = theta * (1 - 2 * u)
    return [
        u * w * (1 + theta * (1 - u) * (1 - w)),
        w * (1 + a * (1 - w)),
        torch.log1p(a * (1 - 2 * w)),
        torch.special.ndtri(2 * w / (1 + a + ((1 + a) ** 2 - 4 * a * w).sqrt())),
    ]


def fgm_summaries(theta):
    information = sum(theta ** (2 * k) / (2 * k * (2 * k - 1) * (2 * k + 1) ** 2) for k in range(1, 100))
    return [information, 2 * theta / 9]


def derived_forms(copula, first, noise):
    value = torch.special.ndtr(torch.stack([first, noise], -1))
    at_points = [copula.cdf(value), copula.conditional_cdf(value), copula.log_prob_scores(first, noise)]
    return [*at_points, copula.couple(first, noise), copula.mutual_information(), copula.kendall_tau()]


@over(list(itertools.product(USERS, (-0.9, 0.0, 0.5))))
def test_derived_methods_and_gradients_match_closed_forms(name, theta):
    theta = torch.tensor(theta, dtype=torch.float64, requires_grad=True)
    first, noise = grid(-5.0, -0.4, 1.0, 5.0).T
    expected = fgm_closed_forms(theta, first, noise) + fgm_summaries(theta)
    for actual, exact in zip(derived_forms(make(name, theta), first, noise), expected, strict=True):
        assert_close(actual, exact, rtol=0, atol=1e-6)
        weights = torch.rand_like(exact)
        gradients = [torch.autograd.grad(x, theta, weights, retain_graph=True) for x in (actual, exact)]
        assert_close(*gradients, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", USERS)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_derived_methods_without_gradients(name, context):
    with context():
        theta, (first, noise) = torch.tensor(0.5), grid(-1.0, 0.3, dtype=torch.float32).T
        actual = derived_forms(make(name, theta), first, noise)
    assert_close(actual, fgm_closed_forms(theta, first, noise) + fgm_summaries(theta))
    assert not any(x.requires_grad for x in actual)


def test_a_large_batch_of_a_derived_family_is_interpolated():
    raw = torch.linspace(-2, 1.5, 50_000, dtype=torch.float64)
    for index, method in enumerate((FGM.mutual_information, FGM.kendall_tau)):
        actual = value_and_gradients(lambda raw, method=method: method(FGM.from_raw(raw)), raw)[::500]
        expected = value_and_gradients(lambda raw, index=index: fgm_summaries(raw.tanh())[index], raw[::500])
        assert_close(actual[:, 0], expected[:, 0], rtol=0, atol=1e-6)
        assert_close(actual[:, 1], expected[:, 1], rtol=0, atol=1e-4)


def test_derived_methods_under_strong_dependence():
    class PlainClayton(FGMBase):
        def cdf(self, value):
            return (value.pow(-self.theta.unsqueeze(-1)).sum(-1) - 1).pow(-1 / self.theta)

    theta = torch.tensor([0.5, 10.0], dtype=torch.float64)
    first, noise = grid(-4.0, 0.5, 4.0).unsqueeze(-1).unbind(1)
    derived, exact = PlainClayton(theta), ClaytonCopula(theta)
    assert_close(derived.couple(first, noise), exact.couple(first, noise), rtol=0, atol=1e-6)
    assert_close(derived.mutual_information(), exact.mutual_information(), rtol=0, atol=1e-5)
    assert_close(derived.kendall_tau(), exact.kendall_tau(), rtol=0, atol=1e-5)


def test_too_little_is_a_clear_error():
    copula = FGMBase(0.5)
    at_a_point = [functools.partial(m, BULK) for m in (copula.cdf, copula.conditional_cdf, copula.log_prob)]
    for call in (copula.rsample, copula.mutual_information, copula.kendall_tau, *at_a_point):
        with pytest.raises(NotImplementedError, match="FGMBase must define cdf.* or conditional_cdf"):
            call()
    with pytest.raises(NotImplementedError, match="must define the class method from_raw"):
        Copula.from_raw(torch.zeros(()))
    with pytest.raises(NotImplementedError, match="must define to_raw"):
        Copula(torch.zeros(())).to_raw()


@pytest.mark.parametrize(
    "copula",
    [*INDEPENDENT, FGM, ConditionalFGM, FGM(1.0), GumbelCopula(1.0), AliMikhailHaqCopula(-1.0), FrankCopula(3)],
)
def test_a_kernel_gets_gradients_through_the_copula(copula):
    kernel = BaKerKernel(2, copula=copula)
    raw = kernel.bridge.raw_copula
    (through_draw,) = torch.autograd.grad(kernel(torch.randn(5, 2)).to_dense().sum(), raw)
    (through_kl,) = torch.autograd.grad(kernel.kl_divergence(), raw)
    assert raw.isfinite().all() and through_draw.isfinite().all() and through_kl.isfinite().all()
    if not isinstance(copula, Copula):
        assert through_draw.all()


def test_a_kernel_pays_for_a_users_copula():
    kernel = BaKerKernel(2, copula=FGM, posterior="copula")
    raw = kernel.bridge.raw_copula
    torch.nn.init.normal_(raw, std=0.5)
    kernel.kl_divergence().backward()
    expected = value_and_gradients(lambda raw: fgm_summaries(raw.tanh())[0], raw.detach())
    assert_close(kernel.kl_divergence(), expected[..., 0].sum(), rtol=1e-5, atol=0)
    assert_close(raw.grad, expected[..., 1], rtol=0, atol=1e-4)


def test_the_manual_runs():
    text, namespace = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text(encoding="utf-8"), {"torch": torch}
    exec(re.search(r"(?s)## Adding a copula.*?```python\n(.*?)```", text)[1], namespace)
    assert_close(namespace["FGMCopula"](0.9).kendall_tau(), torch.tensor(0.2))
