"""Models, numbers and labels that are easy to misread."""

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch import likelihoods
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from gpytorch.models import IndependentModelList
from gpytorch.variational import MeanFieldVariationalDistribution, NNVariationalStrategy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_friedman1
from torch import nn
from torch.testing import assert_close

from gpytorch_baker import NoveltyScore, freeze, initialize_from_data, predict
from gpytorch_baker.estimators import (
    BaKerGPRegressor,
    BaKerNetClassifier,
    BaKerNetRegressor,
    DKLBNClassifier,
    DKLBNRegressor,
)
from gpytorch_baker.estimators.rows import likelihood_powers
from gpytorch_baker.kernels import BaKerKernel, ExpectedBaKerKernel, ModulatedBaKerKernel, WarpedBaKerKernel
from gpytorch_baker.likelihoods import HeteroskedasticLikelihood, SoftmaxLikelihood
from gpytorch_baker.mlls import MonteCarloObjective, NetworkELBO
from gpytorch_baker.models import DKLBN, LowRankGP
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics
from gpytorch_baker.settings import BaKerWarning

from ..helpers import SVGP, Exact, our_warnings, single_draws, toy, train

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
QUICK = {"max_steps": 3, "kl_weight": 1.0, "random_state": 0}


def test_a_model_list_is_its_members_side_by_side():
    x, y, test_x = torch.randn(20, 2), torch.randn(20, 2), torch.randn(4, 2)
    members = [
        Exact(x, y[:, 0], ExpectedBaKerKernel(2)),
        Exact(x, y[:, 1], stock.ScaleKernel(stock.RBFKernel()), HeteroskedasticLikelihood(2, posterior="point")),
    ]
    initialize_from_data(model := IndependentModelList(*members), x, y)
    assert_close(members[1].mean_module.constant, y[:, 1].mean())
    members[1].likelihood.field.gain.data.fill_(1)
    frozen, each = freeze(model), [freeze(member) for member in members]
    for _ in range(2):
        together, apart = frozen.predict(test_x), [member.predict(test_x) for member in each]
        for name in ("mean", "variance", "observed_variance"):
            assert_close(getattr(together, name), torch.stack([getattr(p, name) for p in apart], -1))
        assert_close(together.log_prob(y[:4]), apart[0].log_prob(y[:4, 0]) + apart[1].log_prob(y[:4, 1]))
        assert_close(frozen.covariance(test_x)[1::2, 1::2], each[1].covariance(test_x))
        frozen.update(x[:3] + 1, y[:3])
        for member, targets in zip(each, y[:3].T, strict=True):
            member.update(x[:3] + 1, targets)
    known = frozen.predict(test_x, noise=torch.tensor([0.5, 0.0]))
    assert_close(known.observed_variance[:, 0], known.variance[:, 0] + 0.5)


def test_a_model_list_of_random_members():
    x, y = toy(20)
    members = [
        Exact(x, y, BaKerKernel(2, num_pairs=4), HeteroskedasticLikelihood(2)),
        Exact(x[:9], y[:9], stock.RBFKernel()),
    ]
    initialize_from_data(model := IndependentModelList(*members), model.train_inputs, model.train_targets)
    prediction = predict(model, (x - 0.1, x + 0.1), num_draws=3)
    assert_close(members[1].mean_module.constant, y[:9].mean())
    assert (prediction.draw_variance[:, 0] > 0).all() and prediction.interval()[0].shape == (20, 2)
    assert_close(prediction.observed_variance[:, 1], predict(members[1], x + 0.1).observed_variance)


@single_draws
@pytest.mark.filterwarnings("ignore:GaussianLikelihoodWithMissingObs")
@pytest.mark.parametrize("how", ["mask", "fill", "likelihood"])
@pytest.mark.parametrize("build", [ExpectedBaKerKernel, BaKerKernel, lambda d: WarpedBaKerKernel(stock.RBFKernel(), d)])
def test_missing_targets_are_rows_left_out(build, how):
    (x, y), kernel = toy(dtype=torch.float64), stock.ScaleKernel(build(2))
    seen = x[:, 0] < 0.3
    likelihood = likelihoods.GaussianLikelihoodWithMissingObs() if how == "likelihood" else None
    holed, dropped = (
        Exact(x, y.where(seen, torch.nan), kernel, likelihood).double(),
        Exact(x[seen], y[seen], kernel).double(),
    )
    with gpytorch.settings.observation_nan_policy("ignore" if how == "likelihood" else how):
        initialize_from_data(holed, x, holed.train_targets)
        dropped.load_state_dict(holed.state_dict())
        for call in (lambda model: model.eval()(x + 0.1), lambda model: predict(model, x + 0.1, num_draws=2)):
            found, expected = call(holed), call(dropped)
            assert_close((found.mean, found.variance), (expected.mean, expected.variance))
    if how == "likelihood":
        assert_close(found.log_prob(holed.train_targets), expected.log_prob(y) * seen)


@single_draws
@pytest.mark.parametrize("build", [ExpectedBaKerKernel, BaKerKernel])
def test_a_nan_target_is_not_taken_for_missing_unasked(build):
    x, y = toy()
    with pytest.raises(ValueError, match="observation_nan_policy"):
        Exact(x, y.where(y > 0, torch.nan), build(2)).eval()(x + 1)


def test_a_nearest_neighbour_strategy_keeps_its_own_start():
    x, y = toy()
    model = SVGP(x, stock.ScaleKernel(BaKerKernel(2)))
    model.variational_strategy = NNVariationalStrategy(
        model, x.clone(), MeanFieldVariationalDistribution(40), k=4, training_batch_size=8
    )
    initialize_from_data(model, x + 0, y)
    assert torch.equal(model.variational_strategy.inducing_points, x)
    assert not model.variational_strategy.variational_params_initialized
    assert_close(model.covar_module.base_kernel.center[0], x.mean(0))


@pytest.mark.parametrize("wrap", [WarpedBaKerKernel, ModulatedBaKerKernel])
@pytest.mark.parametrize("base", [stock.RBFKernelGrad, stock.RBFKernelGradGrad, stock.Matern52KernelGrad])
def test_a_kernel_of_derivatives_is_refused(wrap, base):
    with pytest.raises(TypeError, match="chain rule"):
        wrap(stock.ScaleKernel(base()), 1)


@given(st.floats(1e-20, 1e20), st.sampled_from([torch.float32, torch.float64]))
def test_a_column_that_varies_by_rounding_gets_no_say(size, dtype):
    x, kernel = torch.randn(30, 2, dtype=dtype), BaKerKernel(2).to(dtype)
    x[:, 1] = size * (1 + torch.finfo(dtype).eps * torch.randint(-1, 2, (30,)).to(dtype))
    with our_warnings():
        initialize_from_data(kernel, x)
    assert x[:, 1].double().std() < 1e-3 * kernel.lengthscale[0, 1]


@pytest.mark.parametrize("as_table", [np.asarray, torch.from_numpy, lambda x: pd.DataFrame(x).astype({0: float})])
def test_an_estimator_ignores_such_a_column(as_table):
    x, y = (part.numpy() for part in toy())
    x[:, 1] = 3 + np.spacing(np.float32(3)) * (np.arange(40) % 3)
    with our_warnings() as messages:
        estimator = BaKerGPRegressor(**QUICK).fit(as_table(x), y)
    assert messages == []
    assert_array_equal(estimator.predict(as_table(x + np.float32([0, 0.01]))), estimator.predict(as_table(x)))


@pytest.mark.parametrize("gap", [1, 10, 100])
def test_times_that_float32_has_merged_warn(gap):
    x, y = 1.7e9 + gap * np.arange(200.0)[:, None], np.sin(np.arange(200) / 3)
    with pytest.warns(BaKerWarning, match="float64"):
        BaKerGPRegressor(**QUICK).fit(x.astype("float32"), y)
    with pytest.warns(BaKerWarning, match="float64"):
        initialize_from_data(BaKerKernel(1), torch.tensor(x).float())
    with our_warnings() as messages:
        (estimator := BaKerGPRegressor(**QUICK).fit(x, y)).predict(x)
        initialize_from_data(BaKerKernel(2), torch.tensor([[2019.0, 1e6], [2020.0, 1e6 + 1]]))
    assert messages == []
    with pytest.warns(BaKerWarning, match="float64"):
        estimator.predict(x.astype("float32"))


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_targets_of_another_precision(dtypes):
    (x, y), kernel = toy(), stock.ScaleKernel(BaKerKernel(2, num_pairs=4)).to(dtypes[0])
    mixed, plain = (Exact(x.to(dtypes[0]), y, kernel).to(dtypes[0]) for _ in range(2))
    mixed.train_targets = y.to(dtypes[1])
    values = [ExactMarginalLogLikelihood(m.likelihood, m)(m(*m.train_inputs), m.train_targets) for m in (mixed, plain)]
    assert_close(*(torch.autograd.grad(value, list(kernel.parameters())) for value in values))
    assert_close(*(predict(model, x.to(dtypes[0]), num_draws=2).mean for model in (mixed, plain)))


def test_tensors_that_carry_a_graph():
    weight = torch.ones((), requires_grad=True)
    x, y = (part * weight for part in toy())
    model = Exact(
        x.detach(), y.detach(), stock.ScaleKernel(BaKerKernel(2)), HeteroskedasticLikelihood(2, noise=y.square())
    )
    initialize_from_data(model, x, y)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    train(lambda: mll(model(*model.train_inputs), model.train_targets, model.train_inputs[0]), model, 2)
    assert weight.grad is None and not predict(model, x, num_draws=2, noise=y.square()).observed_variance.requires_grad
    estimator = BaKerGPRegressor(**QUICK).fit(list(x), y, sample_weight=y.exp(), noise=y.square())
    assert_array_equal(estimator.predict(x), estimator.predict(x.detach().numpy()))


def test_masked_entries_are_refused_outside_a_table():
    x, y = (part.numpy() for part in toy())
    hidden = np.ma.array(y, mask=y > 0.5)
    estimator = BaKerGPRegressor(**QUICK).fit(np.ma.array(x), y)
    for call in (
        lambda: DKLBNClassifier().fit(np.ma.masked_greater(np.ones((4, 1, 2, 2)), 0), [0, 1, 0, 1]),
        lambda: estimator.fit(x, hidden),
        lambda: estimator.fit(x, y, sample_weight=abs(hidden)),
        lambda: predict(LowRankGP(x, hidden, likelihoods.GaussianLikelihood(), BaKerKernel(2)), torch.zeros(1, 2)),
    ):
        with pytest.raises(ValueError, match="masked entries"):
            call()


def test_arrays_with_negative_strides():
    images, (x, y) = np.random.default_rng(0).random((12, 1, 4, 4), "float32")[::-1, :, ::-1], toy()
    estimator = DKLBNClassifier(num_inducing=4, num_draws=2, **QUICK).fit(images, np.arange(12) % 2)
    assert_array_equal(estimator.predict_proba(images), estimator.predict_proba(images.copy()))
    assert_array_equal(estimator.novelty_score(images), estimator.novelty_score(images.copy()))
    kernel, rows = BaKerKernel(2), [(x.numpy()[::-1], y.numpy()[::-1]), (x, y)]
    assert_close(
        *(predict(LowRankGP(*each, likelihoods.GaussianLikelihood(), kernel), x, num_draws=2).mean for each in rows)
    )


@pytest.mark.parametrize(("repeats", "count"), [("auto", 100), ("observations", 100), ("copies", 100 * 62 / 160)])
def test_readings_at_one_setting(repeats, count):
    weight, group = np.r_[np.ones(60), 70, 30], np.r_[np.arange(60), 60, 60]
    assert likelihood_powers(weight, group, repeats)[-2:].sum() == pytest.approx(count)


def test_the_user_says_what_equal_rows_are():
    x, y = np.repeat([[0.0], [1.0], [2.0]], 25, 0), np.repeat([0.0, 1.0, 0.5], 25)
    stddevs = [
        BaKerGPRegressor(repeated_rows=repeats, **QUICK)
        .fit(x, y, noise=0.01)
        .predict_distribution([[1.0]])
        .stddev.item()
        for repeats in ("copies", "observations")
    ]
    assert_allclose(stddevs, [0.1, 0.02], rtol=0.15)
    with pytest.raises(ValueError, match="Unknown repeated_rows"):
        BaKerGPRegressor(repeated_rows="twice").fit(x, y)


LABELS = torch.arange(12) % 2
BAD_TARGETS = {
    "1 and 2": (likelihoods.BernoulliLikelihood, 1, LABELS + 1.0),
    "-1, 0 and 1": (likelihoods.BernoulliLikelihood, 1, torch.arange(12) % 3 - 1.0),
    "probabilities": (likelihoods.BernoulliLikelihood, 1, 0.1 + 0.8 * LABELS),
    "one-hot for two": (likelihoods.BernoulliLikelihood, 1, nn.functional.one_hot(LABELS).float()),
    "from 1": (lambda: SoftmaxLikelihood(2, 2), 2, LABELS + 1),
    "signs": (lambda: SoftmaxLikelihood(2, 2), 2, 2 * LABELS - 1),
    "one-hot": (lambda: SoftmaxLikelihood(2, 2), 2, nn.functional.one_hot(LABELS)),
    "beyond 1": (likelihoods.BetaLikelihood, 1, LABELS + 0.5),
}


@pytest.mark.parametrize(("build", "num_outputs", "y"), BAD_TARGETS.values(), ids=BAD_TARGETS)
def test_bad_targets_are_refused_everywhere(build, num_outputs, y, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    x, likelihood, net = torch.randn(12, 3), build(), nn.Linear(3, num_outputs)
    model = DKLBN(BatchNormExtractor.mlp(3, widths=[4]), 4, num_outputs=num_outputs)
    elbo = VariationalELBO(likelihood, model, 12)
    calls = [
        lambda: initialize_from_data(model, x, y, likelihood=likelihood),
        lambda: NetworkELBO(likelihood, net, 12)(net(x), y),
        lambda: predict(net, x, likelihood).log_prob(y),
    ]
    calls += [lambda: MonteCarloObjective(elbo, 2)(x, y)] * (y.dim() == 1) + [lambda: elbo(model(x), y)] * (
        num_outputs > 1
    )
    for call in calls:
        with pytest.raises(ValueError, match="label|support"):
            call()


def test_a_likelihood_may_allow_targets_outside_its_support():
    class Rates(likelihoods.Likelihood):
        def forward(self, f):
            return torch.distributions.Poisson(f.exp(), validate_args=False)

    f, y = torch.zeros(3, 1), torch.full([3], 0.5)
    assert_close(NetworkELBO(Rates(), nn.Identity(), 3)(f, y), -1 - torch.lgamma(y[0] + 1))


def test_signs_are_labels_wherever_gpytorch_takes_them():
    x, likelihood, net = torch.randn(12, 3), likelihoods.BernoulliLikelihood(), nn.Linear(3, 1)
    for score in (lambda y: NetworkELBO(likelihood, net, 12)(net(x), y), predict(net, x, likelihood).log_prob):
        assert_close(score(2.0 * LABELS - 1), score(LABELS))


def test_a_column_of_targets_is_refused_in_training():
    (x, y), model = toy(12), DKLBN(BatchNormExtractor.mlp(2, widths=[4]), 4, num_outputs=2)
    with pytest.raises(ValueError, match="one for each row"):
        VariationalELBO(SoftmaxLikelihood(2, 2), model, 12)(model(x), LABELS[:, None])
    model = SVGP(x[:3], stock.RBFKernel())
    with pytest.raises(ValueError, match="one for each row"):
        VariationalELBO(HeteroskedasticLikelihood(2), model, 12)(model(x), y[:, None], x=x)


def test_a_network_returns_to_the_prior_far_from_the_data():
    (x, y), test_x = (part.numpy() for part in toy(200)), toy(500)[0].numpy()
    far, options = (
        np.array([[9.0, 0], [0, -9], [30, 20]]),
        {"widths": (32, 16), "max_steps": 150, "kl_weight": 0.01, "random_state": 0},
    )
    regressor, classifier = BaKerNetRegressor(**options).fit(x, y), BaKerNetClassifier(**options).fit(x, x[:, 0] > 0)
    assert (regressor.predict(far, return_std=True)[1] > 0.9 * y.std()).all()
    assert_allclose(
        regressor.sample_y(far, 2000).std(-1), regressor.predict(far, return_std=True)[1], rtol=4.5 / 2000**0.5
    )
    assert np.quantile(regressor.predict(test_x, return_std=True)[1], 0.9) < 0.5 * y.std()
    assert_allclose(classifier.predict_proba(far), 0.5, atol=0.02)
    assert np.median(classifier.predict_proba(test_x).max(1)) > 0.9


def test_an_estimator_steps_back_from_a_collapse():
    x, y = make_friedman1(600, 5, noise=1, random_state=0)
    estimator = DKLBNRegressor(BatchNormExtractor.mlp(5, num_draws=4), learning_rate=2.0, max_steps=60, random_state=0)
    assert estimator.fit(x[:400], y[:400]).score(x[400:], y[400:]) > 0.6


@pytest.mark.parametrize(("num_rows", "width"), [(60, 200), (300, 200), (600, 8)])
def test_new_inputs_like_the_old_have_a_novelty_near_zero(num_rows, width):
    extractor = BatchNormExtractor(
        nn.Sequential(nn.Linear(250, width), nn.BatchNorm1d(width)), num_features=width, num_draws=2
    )
    x = torch.randn(num_rows, 250)
    collect_statistics(extractor, x, batch_size=16)
    score = NoveltyScore(extractor, x.repeat(2, 1))
    assert score(torch.randn(200, 250)).median().abs() < 1 and score(2 * torch.randn(200, 250)).median() > 2


@pytest.mark.parametrize("num_doses", [5, 50])
def test_replicates_count_although_most_doses_always_give_the_same(num_doses):
    quiet = 3 * num_doses // 5
    group = np.r_[np.arange(quiet), np.repeat(np.arange(quiet, num_doses), 30)]
    weight = np.where(group < quiet, 30.0, 1.0)
    assert_array_equal(likelihood_powers(weight, group, "auto"), weight)


def test_columns_that_their_type_holds_well_enough():
    x = np.float16(1010) + np.arange(8, dtype="float16")[:, None] / 2
    with our_warnings() as messages:
        assert BaKerGPRegressor(**QUICK).fit(x, np.arange(8.0)).score(x, np.arange(8.0)) > 0.9
        initialize_from_data(BaKerKernel(1), -73.98 + 0.03 * torch.randn(20_000, 1))
    assert messages == []


def test_each_class_against_the_rest_takes_one_hot_rows():
    model, y = DKLBN(BatchNormExtractor.mlp(3, widths=[4]), 4, num_outputs=2), nn.functional.one_hot(LABELS).float()
    initialize_from_data(model, torch.randn(12, 3), y, likelihood=likelihoods.BernoulliLikelihood())
    assert model.extractor.network[0].initialized
