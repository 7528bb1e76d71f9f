"""The BaKer layers, the networks and their objective, against computations by hand."""

import copy
import itertools
import math

import gpytorch
import pytest
import torch
from gpytorch import likelihoods
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.nn import functional as F
from torch.testing import assert_close

from benchmarks import figure1
from gpytorch_baker import initialize_from_data, kl_divergence, predict, redraw, settings
from gpytorch_baker.bridge import Bridge, bridges
from gpytorch_baker.mlls import MonteCarloObjective, NetworkELBO
from gpytorch_baker.nn import BaKerConv2d, BaKerLinear, BaKerNet, temper

from ..helpers import Exact, assert_mean_near, fit, our_warnings, perturb, single_draws, toy, train, unchanged

small = st.integers(1, 3)


def gaussian_elbo(model, num_data=40, **options):
    return NetworkELBO(likelihoods.GaussianLikelihood(), model, num_data, **options)


# The layers


@pytest.mark.parametrize(
    ("options", "amplitude", "prior_scale"),
    [
        ({}, 1, 3**-0.5),
        ({"stationary": True}, 0.5**0.5, 3**-0.5),
        ({"amplitude": "paper", "prior_scale": "xavier"}, 10**-0.5, 0.5),
        ({"amplitude": "paper", "stationary": True, "posterior": "point"}, 10**-0.5, 3**-0.5),
        ({"amplitude": 2, "prior_scale": 1.5, "copula": "clayton"}, 2, 1.5),
    ],
)
def test_linear_is_equation_6(options, amplitude, prior_scale):
    layer, x = perturb(BaKerLinear(3, 5, **options)).double(), torch.randn(4, 3).double()
    pair, result = prior_scale * layer.bridge(), layer(x)
    for row, unit in itertools.product(range(4), range(5)):
        waves = [math.cos((w[unit] @ x[row] + layer.phase[unit]).item()) for w in (pair[0], pair[-1])]
        assert result[row, unit].item() == pytest.approx(amplitude * sum(waves))


def test_the_mean_over_draws_is_the_closed_form():
    layer, x = perturb(BaKerLinear(3, 4)).requires_grad_(False), 2 * torch.randn(5, 3)
    with layer.bridge.using(layer.bridge.draw_set(20000)):
        samples = layer(x)
    mean, variance = x @ layer.bridge.loc.mT / 3**0.5, x.square() @ layer.bridge.scale.square().mT / 3
    assert_mean_near(samples, ((mean + layer.phase).cos() * (-variance / 2).exp()).sum(0))


def test_the_prior_gives_the_kernel_of_the_paper():
    x = torch.randn(4, 2)
    rbf, radial = (-torch.cdist(x, x).square() / 2).exp(), (-x.square().sum(-1) / 2).exp()
    for stationary, expected in ((True, rbf), (False, (rbf + radial.outer(radial)) / 2)):
        features = BaKerLinear(2, 50000, amplitude="paper", prior_scale=1.0, stationary=stationary)(x).detach().T
        assert_mean_near(50000 * features.unsqueeze(-1) * features.unsqueeze(-2), expected)


@pytest.mark.parametrize("stationary", [False, True])
def test_the_default_scaling_keeps_the_signal(stationary):
    x = torch.randn(100, 10)
    features = BaKerNet(10, 1, widths=[200] * 5, stationary=stationary).layers(x)
    assert 0.8 < features.square().mean() < 1.6
    assert features.var(0).mean() > 0.15


@pytest.mark.parametrize(
    ("layer", "stock"),
    [(BaKerLinear(300, 100, prior_scale="xavier"), 2), (BaKerConv2d(30, 50, 5, prior_scale="xavier"), 4)],
)
def test_the_xavier_start_is_torchs(layer, stock):
    frequencies = layer.bridge(layer.prior_scale)[0]
    assert frequencies.dim() == stock
    assert_close(frequencies.std(), torch.nn.init.xavier_normal_(frequencies.detach().clone()).std(), rtol=0.03, atol=0)


@given(st.data())
def test_a_convolution_is_the_layer_on_each_patch(data):
    groups, inputs, outputs = data.draw(st.tuples(small, small, small))
    size, stride, dilation, padding = (data.draw(st.tuples(side, side)) for side in (small,) * 3 + (st.integers(0, 2),))
    arguments = (groups * inputs, groups * outputs, size, stride, padding, dilation, groups)
    layer = BaKerConv2d(*arguments, stationary=data.draw(st.booleans())).double()
    x = torch.randn(2, groups * inputs, 7, 8).double()
    patches = F.unfold(x, size, dilation, padding, stride).unflatten(1, (groups, -1))
    pair = layer.bridge()[[0, -1]].reshape(2, groups, outputs, -1) / math.sqrt(patches.size(2))
    angles = torch.einsum("pgok,ngkl->pngol", pair, patches).flatten(2, 3) + layer.phase.unsqueeze(-1)
    assert layer(x).shape == torch.nn.Conv2d(*arguments).double()(x).shape
    assert_close(layer(x).flatten(2), layer.amplitude * angles.cos().sum(0))


def test_named_padding_and_single_images():
    same, x = BaKerConv2d(2, 3, 3, padding="same"), torch.randn(4, 2, 5, 6)
    for padding, expected in ((1, same(x)), ("valid", same(x)[..., 1:-1, 1:-1])):
        other = BaKerConv2d(2, 3, 3, padding=padding)
        other.load_state_dict(same.state_dict())
        assert_close(other(x), expected)
    assert_close(same(x[1]), same(x)[1])


MODULES = {
    "linear": (lambda **options: BaKerLinear(2, 3, **options), (2,)),
    "conv": (lambda **options: BaKerConv2d(2, 4, 2, groups=2, **options), (2, 3, 3)),
    "net": (lambda **options: BaKerNet(2, 3, widths=(4, 3), **options), (2,)),
    "lenet": (lambda **options: BaKerNet.lenet((1, 16, 17), 3, **options), (1, 16, 17)),
}


@pytest.mark.parametrize("name", MODULES)
@given(leading=st.lists(small, max_size=2), rows=st.integers(0, 3))
def test_leading_dimensions_share_the_draw(name, leading, rows):
    make, shape = MODULES[name]
    module, x = make(), torch.randn(*leading, rows, *shape)
    result = module(x)
    assert result.shape[: len(leading) + 1] == (*leading, rows)
    for index in itertools.product(*map(range, (*leading, rows))):
        assert_close(result[index], module(x[index][None])[0])


@pytest.mark.parametrize("name", ["linear", "conv"])
def test_draws_in_parallel_are_the_draws_in_turn(name):
    make, shape = MODULES[name]
    layer, x = perturb(make()), torch.randn(2, 2, *shape)
    noise, expected = layer.bridge.draw_set(2), []
    for draw, rows in zip(noise, x, strict=True):
        with layer.bridge.using(draw):
            expected.append(layer(rows))
    with layer.bridge.using(noise):
        assert_close(layer(x), torch.stack(expected))
        assert_close(layer(x[1])[1], expected[1])


@pytest.mark.parametrize("name", MODULES)
def test_a_batch_is_independent_members(name):
    make, shape = MODULES[name]
    batch, member, x = make(batch_shape=[2]), make(), torch.randn(2, *shape)
    state = batch.state_dict()
    member.load_state_dict({k: v if v.shape == member.state_dict()[k].shape else v[1] for k, v in state.items()})
    assert_close(batch(x)[1], member(x))
    assert all(parameter.size(0) == 2 for parameter in batch.parameters())


def test_parallel_draws_of_images_equal_those_in_turn():
    net, x, y = BaKerNet.lenet((1, 16, 16), 1).double(), torch.rand(4, 1, 16, 16).double(), torch.randn(4).double()
    elbo = NetworkELBO(gpytorch.likelihoods.GaussianLikelihood().double(), net, num_data=4)
    assert_close(*(MonteCarloObjective(elbo, 2, parallel=parallel)(x, y) for parallel in (True, False)))


@pytest.mark.parametrize("name", MODULES)
def test_autocast_leaves_the_angles_alone(name):
    make, shape = MODULES[name]
    module, x = make(), (3 * torch.randn(20, *shape)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        results = module(x), module(x.float())
    assert_close(results, (module(x.float()),) * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        *({"copula": name} for name in ("clayton", "frank", "gumbel", "amh", "independence")),
        *({"spectrum": name} for name in ("laplacian", "cauchy", "matern32", ("rbf", "matern52"))),
        {"posterior": "copula"},
        {"posterior": "prior"},
        {"posterior": "point", "stationary": True},
        {"gradient": "score"},
    ],
    ids=str,
)
def test_every_option_of_the_bridge_trains(options):
    net, (x, y) = BaKerNet(2, 1, widths=(5, 4), **options), toy()
    reference = Bridge((1, 1), **options)
    for bridge, name in itertools.product(bridges(net), ("family", "spectrum", "posterior", "stationary", "gradient")):
        assert getattr(bridge, name) == getattr(reference, name)
    objective, before = MonteCarloObjective(gaussian_elbo(net), 2), copy.deepcopy(net)
    with our_warnings() as messages:
        train(lambda: objective(x, y), objective, 2)
    assert messages == []
    assert all(
        p.isfinite().all() and (p != q).any() for p, q in zip(net.parameters(), before.parameters(), strict=True)
    )


@pytest.mark.parametrize(
    ("make", "error", "match"),
    [
        (lambda: BaKerLinear(2, 3, copla="frank"), TypeError, "copla"),
        (lambda: BaKerNet(2, 1, widths=[3], bias=False), TypeError, "bias"),
        (lambda: BaKerLinear(0, 3), ValueError, "in_features"),
        (lambda: BaKerLinear(2, 3, amplitude="Paper"), ValueError, "'unit', 'paper'"),
        (lambda: BaKerLinear(2, 3, prior_scale=0), ValueError, "prior_scale"),
        (lambda: BaKerLinear(2, 3, kl_weight=-1), ValueError, "kl_weight"),
        (lambda: BaKerConv2d(3, 4, 3, groups=2), ValueError, "must divide"),
        (lambda: BaKerConv2d(1, 1, (3, 3, 3)), ValueError, "kernel_size"),
        (lambda: BaKerConv2d(1, 1, 3, stride=2, padding="same"), ValueError, "stride of 1"),
        (lambda: BaKerNet(2, 1, widths=()), ValueError, "widths"),
        (lambda: BaKerNet.lenet((28, 28), 2), ValueError, "channels, height, width"),
        (lambda: BaKerNet.lenet((1, 8, 8), 2), ValueError, "at least 16"),
        (lambda: BaKerConv2d(1, 1, 3, dilation=2)(torch.ones(1, 1, 4, 9)), ValueError, "at least 5 x 5"),
        (lambda: NetworkELBO(BaKerLinear(1, 1), likelihoods.GaussianLikelihood(), 5), TypeError, "likelihood"),
        (lambda: gaussian_elbo(Exact(*toy(), gpytorch.kernels.RBFKernel())), TypeError, "VariationalELBO"),
        (lambda: gaussian_elbo(BaKerLinear(1, 1), 0), ValueError, "num_data"),
        (lambda: gaussian_elbo(BaKerLinear(1, 1), kl_weight=math.nan), ValueError, "kl_weight"),
        (
            lambda: BaKerLinear(2, 3).load_state_dict(BaKerLinear(2, 3, amplitude=2).state_dict()),
            RuntimeError,
            "options",
        ),
    ],
)
def test_bad_arguments_raise(make, error, match):
    with pytest.raises(error, match=match):
        make()


@pytest.mark.parametrize("name", MODULES)
def test_bad_input_raises_before_any_state_changes(name):
    make, shape = MODULES[name]
    module, x = make(), torch.randn(6, *shape)
    train(lambda: module(x).sum() - kl_divergence(module), module, 1)  # now a new draw is due
    for bad, error, match in (
        (x * math.nan, ValueError, "NaN"),
        (torch.cat([x, x], 1), ValueError, "expects"),
        (x.double(), TypeError, "dtype"),
        (x.long(), TypeError, "dtype"),
        (x.numpy(), TypeError, "tensor"),
    ):
        for call in (module, lambda bad: initialize_from_data(module, bad), lambda bad: predict(module, bad)):
            with unchanged(module), pytest.raises(error, match=match):
                call(bad)


# The networks


def test_the_default_architectures_are_the_papers():
    assert [tuple(bridge.shape) for bridge in bridges(BaKerNet(7, 2))] == [(1000, 7), (500, 1000), (50, 500)]
    shapes = [tuple(bridge.shape) for bridge in bridges(BaKerNet.lenet((3, 32, 32), 10))]
    assert shapes == [(6, 3, 5, 5), (16, 6, 5, 5), (120, 400), (84, 120)]


def test_units_do_not_matter():
    (x, y), results = toy(dtype=torch.float64), []
    for scale, shift in ((1, 0), (1000, 1958)):
        torch.manual_seed(1)
        net = BaKerNet(2, 1, widths=[8]).double()
        initialize_from_data(net, scale * x + shift, scale * y - shift)
        results.append((net(scale * x + shift) + shift) / scale)
    assert_close(*results)
    with our_warnings() as messages:
        BaKerNet(2, 1, widths=[8])(x.float() + 1958)
    assert ["initialize_from_data" in message for message in messages] == [True]


def test_labels_do_not_scale_the_outputs():
    net, (x, y) = BaKerNet(2, 1, widths=[8]), toy()
    initialize_from_data(net, x, (y > 0).float())
    assert (net.readout.center.item(), net.readout.scale.item()) == (0, 1)


@single_draws
def test_predict_is_the_mixture_of_the_ensemble():
    net, x = perturb(BaKerNet(2, 1, widths=[6])).requires_grad_(False), torch.randn(4, 2)
    likelihood, y, layer = likelihoods.GaussianLikelihood(), torch.randn(4), net.layers[0]
    prediction = predict(net, x, likelihood, num_draws=200)
    angles, variance = x @ layer.bridge.loc.mT / 2**0.5, x.square() @ layer.bridge.scale.square().mT / 2
    mean = net.readout(((angles + layer.phase).cos() * (-variance / 2).exp()).sum(0))
    assert_mean_near(prediction.draw_means, mean[:, 0])
    assert_close(prediction.variance, prediction.draw_means.var(0, correction=0))
    density = stats.norm.pdf(y, prediction.draw_means, likelihood.noise.sqrt().item()).mean(0)
    assert_close(prediction.log_prob(y).exp(), torch.tensor(density).float())


def test_lenet_learns_and_takes_flat_rows():
    y = torch.arange(24) % 2
    x = 255 * torch.rand(24, 1, 16, 16)
    x[y == 1, :, 6:10] = 0
    net, likelihood = BaKerNet.lenet((1, 16, 16), 2), likelihoods.SoftmaxLikelihood(2, 2, mixing_weights=False)
    initialize_from_data(net, x[:16], y[:16])
    elbo = NetworkELBO(likelihood, net, 16)
    train(lambda: elbo(net(x[:16]), y[:16]), elbo, 40, lr=0.01)
    probs = predict(net, x[16:], likelihood, num_draws=4).probs
    assert torch.equal(probs.argmax(-1), y[16:])
    assert_close(predict(net, x[16:].flatten(1), likelihood, num_draws=4, batch_size=3).probs, probs)


@pytest.mark.parametrize("lr", [1e-3, 1e-2])
def test_plain_adam_trains_it(lr):
    (x, y), (test_x, test_y) = toy(100), toy(100)
    net = BaKerNet(2, 1, widths=(64, 32))
    initialize_from_data(net, x, y)
    elbo = gaussian_elbo(net, 100)
    with our_warnings() as messages:
        train(lambda: elbo(net(x), y), elbo, 400 if lr < 0.01 else 150, lr)
    assert messages == []
    assert (predict(net, test_x, num_draws=16).mean - test_y).square().mean() < 0.3 * test_y.var()


# The objective


def kl_by_hand(net):
    total = 0.0
    for bridge in bridges(net):
        scale, rho = bridge.scale.movedim(0, -1), bridge.copula.rho
        correlation = torch.stack([torch.ones_like(rho), rho, rho, torch.ones_like(rho)], -1).unflatten(-1, (2, 2))
        covariance = scale.unsqueeze(-1) * correlation * scale.unsqueeze(-2)
        posterior = torch.distributions.MultivariateNormal(bridge.loc.movedim(0, -1), covariance)
        prior = torch.distributions.MultivariateNormal(torch.zeros(2).double(), torch.eye(2).double())
        total += torch.distributions.kl_divergence(posterior, prior).sum().item()
    return total


def noise_covariance(likelihood):
    return likelihood.task_noise_covar + likelihood.noise * torch.eye(3)


# name: (likelihood, outputs, targets, the log likelihood of one row). There are as many rows as classes and tasks.
LIKELIHOODS = {
    "gaussian": (
        likelihoods.GaussianLikelihood,
        1,
        [0.5, -1.0, 2.0],
        lambda self, f, y: stats.norm.logpdf(y, f[0], self.noise.sqrt().item()),
    ),
    "laplace": (
        likelihoods.LaplaceLikelihood,
        1,
        [0.5, -1.0, 2.0],
        lambda self, f, y: stats.laplace.logpdf(y, f[0], self.noise.sqrt().item()),
    ),
    "tasks": (
        lambda: likelihoods.MultitaskGaussianLikelihood(3, rank=2),
        3,
        [[0.5, -1.0, 2.0], [0.0, 1.0, 3.0], [1.0, 1.0, -2.0]],
        lambda self, f, y: stats.multivariate_normal.logpdf(y, f, noise_covariance(self)),
    ),
    "one task": (
        lambda: likelihoods.MultitaskGaussianLikelihood(1),
        1,
        [0.5, -1.0, 2.0],
        lambda self, f, y: stats.norm.logpdf(y, f[0], (self.noise + self.task_noises).sqrt().item()),
    ),
    "probit": (likelihoods.BernoulliLikelihood, 1, [1, 0, 1], lambda self, f, y: stats.norm.logcdf((2 * y - 1) * f[0])),
    "softmax": (
        lambda: likelihoods.SoftmaxLikelihood(3, 3, mixing_weights=False),
        3,
        [2, 0, 0],
        lambda self, f, y: f[y] - f.exp().sum().log(),
    ),
    "mixed softmax": (
        lambda: likelihoods.SoftmaxLikelihood(3, 4),
        3,
        [3, 0, 1],
        lambda self, f, y: (self.mixing_weights @ f).softmax(0)[y].log(),
    ),
}


def problem(name):
    make, num_outputs, y, log_prob = LIKELIHOODS[name]
    y = torch.tensor(y)
    net = perturb(BaKerNet(2, num_outputs, widths=(4, 3), kl_weight=0.5)).double()
    elbo = NetworkELBO(perturb(make()).double(), net, num_data=50, kl_weight=0.2)
    return elbo, net(torch.randn(2, 3, 2).double()), y.double() if y.is_floating_point() else y, log_prob


@pytest.mark.parametrize("name", LIKELIHOODS)
@torch.no_grad()
def test_the_elbo_by_hand(name):
    elbo, outputs, y, log_prob = problem(name)
    fits = [sum(float(log_prob(elbo.likelihood, *row)) for row in zip(f, y, strict=True)) / 3 for f in outputs]
    expected = torch.tensor(fits, dtype=torch.float64) - 0.1 * kl_by_hand(elbo.model) / 50
    assert_close(elbo(outputs, y), expected)
    assert_close(elbo(outputs, y.expand(2, *y.shape)), expected)
    assert_close(elbo(outputs[1], y), expected[1])


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_bad_targets_raise(name):
    elbo, outputs, y, _ = problem(name)
    for bad in (y.unsqueeze(-1), y[:1], y[:2], y[0]):
        with pytest.raises(ValueError, match="target must have shape"):
            elbo(outputs[0], bad)
    with pytest.raises(ValueError, match="NaN"):
        elbo(outputs[0], y * math.nan)
    with pytest.raises(ValueError, match="NaN"):
        elbo(outputs[0] * math.nan, y)
    with pytest.raises(ValueError, match="outputs"):
        elbo(torch.cat([*outputs], -1), y)
    if y.is_floating_point():
        with pytest.raises(TypeError, match="dtype"):
            elbo(outputs[0], y.float())
    else:
        for bad in (y - 1, y + 3, y + 0.5):
            with pytest.raises(ValueError, match="class labels"):
                elbo(outputs[0], bad)


def test_the_probit_keeps_its_gradient_far_on_the_wrong_side():
    f = torch.tensor([[-40.0]], requires_grad=True)
    value = NetworkELBO(likelihoods.BernoulliLikelihood(), torch.nn.Identity(), 1)(f, torch.ones(1))
    assert value.item() == pytest.approx(stats.norm.logcdf(-40), rel=1e-5)
    assert torch.autograd.grad(value, f)[0].item() == pytest.approx(40.025, rel=1e-3)


def test_known_noise():
    f, y, noise = torch.randn(4, 1), torch.randn(4), torch.rand(4) + 0.1
    elbo = NetworkELBO(likelihoods.FixedNoiseGaussianLikelihood(torch.ones(9)), torch.nn.Identity(), 9)
    assert elbo(f, y, noise=noise).item() == pytest.approx(stats.norm.logpdf(y, f[:, 0], noise.sqrt()).mean())
    for keywords in ({}, {"noise": noise.unsqueeze(-1)}):
        with pytest.raises(ValueError, match="Pass noise="):
            elbo(f, y, **keywords)
    with pytest.raises(TypeError, match="takes no nois"):
        gaussian_elbo(torch.nn.Identity())(f, y, nois=noise)


def test_a_prior_counts_once_also_if_the_model_holds_the_likelihood():
    net, (x, y) = BaKerNet(2, 1, widths=[3]), toy()
    without = gaussian_elbo(net)(net(x), y)
    net.likelihood = likelihoods.GaussianLikelihood(noise_prior=gpytorch.priors.GammaPrior(2.0, 30.0))
    gain = NetworkELBO(net.likelihood, net, 40)(net(x), y) - without
    assert gain.item() == pytest.approx(stats.gamma.logpdf(net.likelihood.noise.item(), 2, scale=1 / 30) / 40, rel=1e-4)


def test_parallel_draws_give_the_same_objective():
    elbo, (x, y) = gaussian_elbo(BaKerNet(2, 1, widths=(4, 3))), toy()
    assert_close(MonteCarloObjective(elbo, 3, parallel=True)(x, y), MonteCarloObjective(elbo, 3)(x, y))


def test_the_default_weight_and_a_chosen_one():
    def factor(num_data=40, **options):
        return gaussian_elbo(BaKerNet(2, 1, widths=(100, 10), **options), num_data).kl_factor

    assert factor() == pytest.approx(3 * 40 / 2400)
    assert factor(stationary=True) == pytest.approx(3 * 40 / 1200)
    assert factor(10000) == 0.1
    assert factor(kl_weight=1.0) == factor(kl_weight=0.1) == factor(posterior="point") == 1
    net = BaKerNet(2, 1, widths=(100, 10))
    assert [temper(net, 40)] * 2 == [bridge.kl_weight for bridge in bridges(net)] == pytest.approx([0.05] * 2)
    assert gaussian_elbo(net).kl_factor == 1  # not tempered twice


def test_learned_lengthscales_divide_the_columns_and_find_the_one_that_matters():
    x = torch.randn(200, 3)
    net = BaKerNet(3, 1, widths=[16], ard=True)
    elbo = gaussian_elbo(net, 200)
    train(lambda: elbo(net(x), (3 * x[:, 1]).sin()), elbo, 200, lr=0.03)
    assert net.raw_lengthscale.argmin() == 1
    plain = BaKerNet(3, 1, widths=[16])
    assert plain.load_state_dict(net.state_dict(), strict=False).unexpected_keys == ["raw_lengthscale"]
    assert_close(plain(x / net.raw_lengthscale.exp()), net(x))
    with pytest.raises(ValueError, match="For images"):
        BaKerNet.lenet((1, 16, 16), 2, ard=True)


def test_the_collapse_check_sees_the_frequencies_under_a_correlated_prior():
    bridge = BaKerLinear(20, 1, prior_correlation=0.999).bridge.requires_grad_(False)
    bridge.loc[0], bridge.loc[1], bridge.raw_scale[0], bridge.raw_scale[1] = 0.3, 0, -3.5, 0
    samples = bridge.sample(2000)
    expected = samples.mean(0).square().sum() / samples.square().mean(0).sum()
    assert bridge.signal_share() == pytest.approx(expected.item(), abs=0.01)


def test_the_warm_up_counts_steps_not_calls():
    net, (x, y) = BaKerNet(2, 1, widths=[3]), toy()
    elbo = gaussian_elbo(net, kl_weight=0.8, warmup_steps=4)
    plain = NetworkELBO(elbo.likelihood, net, 40, kl_weight=0)
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.01) for part in (net, elbo.likelihood)]
    for factor in (0.2, 0.4, 0.6, 0.8, 0.8):
        assert elbo.kl_factor == pytest.approx(factor)
        assert_close(plain(net(x), y) - elbo(net(x), y), factor * kl_divergence(net) / 40)
        optimizers[0].step()  # with no gradient of this objective since the last
        for rows in torch.arange(40).split(10):
            (-elbo(net(x[rows]), y[rows])).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_a_resumed_warm_up_equals_one_never_stopped():
    x, y = toy()
    first, second = (gaussian_elbo(BaKerNet(2, 1, widths=[3]), warmup_steps=6) for _ in range(2))
    optimizers = [torch.optim.Adam(elbo.parameters(), lr=0.05) for elbo in (first, second)]
    train(lambda: first(first.model(x), y), first, 3, optimizer=optimizers[0])
    second.load_state_dict(first.state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    assert second.kl_factor == pytest.approx(0.1 * 4 / 6)
    for elbo, optimizer in zip((first, second), optimizers, strict=True):
        train(lambda elbo=elbo: elbo(elbo.model(x), y), elbo, 4, optimizer=optimizer)
    assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_warm_up_that_sees_no_steps_warns():
    layer, (x, y) = BaKerLinear(2, 1), toy()
    elbo = gaussian_elbo(layer, warmup_steps=10)
    with settings.auto_redraw(False), our_warnings() as messages:
        for _ in range(102):
            elbo(layer(x), y).backward()
            redraw(layer)
    assert ["elbo.warmup.step()" in message for message in messages] == [True]
    elbo.warmup.step()
    assert elbo.kl_factor == pytest.approx(0.1 * 2 / 10)


@pytest.mark.parametrize("kl_weight", [1.0, None])
def test_the_true_elbo_collapses_and_warns_once_and_the_default_does_not(kl_weight):
    net, (x, y) = BaKerNet(2, 1, widths=(50, 50, 20)), toy()
    elbo = gaussian_elbo(net, kl_weight=kl_weight)
    with our_warnings() as messages:
        train(lambda: elbo(net(x), y), elbo, 200, lr=0.02)
    share = (predict(net, x, num_draws=16).mean - y).square().mean() / y.var()
    assert ["collapsed" in message for message in messages] == ([True] if kl_weight else [])
    assert share > 0.8 if kl_weight else share < 0.4


@pytest.mark.parametrize("is_tempered", [False, True])
def test_an_extractor_collapses_and_warns_unless_it_is_tempered(is_tempered):
    x, y = toy()
    model = Exact(x, y, gpytorch.kernels.RBFKernel(), extractor=BaKerNet(2, 2, widths=(50, 50, 20)))
    initialize_from_data(model, x, y)
    if is_tempered:
        temper(model, len(y))
    with our_warnings() as messages:
        fit(model, 150, lr=0.02)
    assert ["temper" in message for message in messages] == ([] if is_tempered else [True])


def test_the_bridge_leaves_local_minima_and_a_point_does_not():
    starts = 6 * torch.rand(60, 2) - 3
    bridge, point = figure1.descend(starts, 1000, 0.03), figure1.descend(starts, 200, 0.03, posterior="point")
    assert figure1.is_optimal(point[-1]).float().mean() < 0.15 < 0.3 < figure1.is_optimal(bridge[-1]).float().mean()
