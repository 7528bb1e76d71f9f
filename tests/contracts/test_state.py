"""Caches and statistics follow what they were made from, and no work is lost without a word."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean
from gpytorch.mlls import VariationalELBO
from sklearn.model_selection import GridSearchCV, cross_val_score
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

from gpytorch_baker import initialize_from_data, predict, settings
from gpytorch_baker.estimators import BaKerGPRegressor
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.models import DKLBN, LowRankGP, NearestNeighborGP
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics
from gpytorch_baker.settings import BaKerWarning
from gpytorch_baker.variational.mixin import CopulaKLMixin

from ..cases import CASES
from ..helpers import Exact, fit, our_warnings, single_draws, toy, train, unchanged


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([1.0, 1.0, 0.0]), persistent=False)

    def forward(self, x):
        return x * self.mask


def stack():
    network = nn.Sequential(Masked(), nn.Linear(3, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2))
    return nn.Sequential(nn.Linear(3, 3), BatchNormExtractor(network, num_features=2, num_draws=2), nn.Linear(2, 1))


CHANGES = {
    "a buffer in another order": lambda model: setattr(model[1].network[0], "mask", torch.tensor([0.0, 1.0, 1.0])),
    "units in another order": lambda model: setattr(
        model[1].network[1].weight, "data", model[1].network[1].weight.flip(0)
    ),
    "pruning": lambda model: prune.random_unstructured(model[1].network[1], "weight", 0.5),
    "a layer in front": lambda model: model[0].bias.data.add_(1),
    "a load into the layer in front": lambda model: model[0].load_state_dict(nn.Linear(3, 3).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_statistics_go_stale(change):
    model, x = stack(), torch.randn(100, 3)
    collect_statistics(model, x)
    model = pickle.loads(pickle.dumps(model))
    predict(model, x)
    change(model)
    with pytest.raises(RuntimeError, match="stale"):
        predict(model, x)
    collect_statistics(model, x)
    assert predict(model, x).variance.isfinite().all()


def test_statistics_outlast_what_they_do_not_depend_on():
    model, other, x = stack(), stack(), torch.randn(100, 3)
    collect_statistics(model, x)
    collect_statistics(other, x)
    model[2].bias.data.add_(1)
    model(x)  # moves the running statistics
    other.load_state_dict(model.state_dict())
    assert_close(predict(other.double(), x.double()).mean.float(), predict(model, x).mean)


@single_draws
@pytest.mark.parametrize("build", [LowRankGP, NearestNeighborGP])
def test_a_models_cache_follows_its_parts(build):
    (x, y), kernel = toy(), BaKerKernel(2, num_pairs=4)
    model = build(x, y, GaussianLikelihood(), kernel).eval()
    for change in (
        lambda: kernel.initialize(lengthscale=3.0),
        lambda: y.neg_(),
        lambda: kernel.load_state_dict(BaKerKernel(2, num_pairs=4).state_dict()),
    ):
        before = model(x + 0.1).mean
        change()
        assert not torch.allclose(model(x + 0.1).mean, before)
        assert_close(model(x + 0.1).mean, build(x, y, GaussianLikelihood(), kernel).eval()(x + 0.1).mean)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_estimator_follows_its_model():
    x, y = toy()
    estimator = BaKerGPRegressor(MaternKernel(), max_steps=2).fit(x, y)
    before = estimator.predict(x)
    estimator.model_.covar_module.base_kernel.lengthscale = 9.0
    assert not np.allclose(estimator.predict(x), before)
    assert np.array_equal(estimator.predict(x), pickle.loads(pickle.dumps(estimator)).predict(x))


def trained_extractor(x):
    extractor = BatchNormExtractor.mlp(x.size(-1), widths=[8], num_features=2, num_draws=8)
    initialize_from_data(extractor, x)
    train(lambda: -extractor(x[torch.randperm(len(x))[:32]]).square().mean(), extractor, 12, lr=1e-3)
    return extractor


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (255, 0), (0.3, 0), (1, 2)])
@pytest.mark.parametrize("tails", [torch.clone, torch.exp])
def test_statistics_from_inputs_that_were_preprocessed_otherwise(tails, scale, shift):
    extractor = trained_extractor(x := tails(torch.randn(500, 4)))
    with our_warnings() as messages:
        collect_statistics(extractor, scale * x + shift)
    assert ["Preprocess them as in training" in message for message in messages] == [True] * ((scale, shift) != (1, 0))


@pytest.mark.parametrize("sampler", [None, range(800), DistributedSampler(range(800), 2, 0, shuffle=False)])
def test_a_sorted_loader_is_shuffled(sampler):
    x = torch.cat([torch.randn(400, 4) + offset for offset in (-1, 1)])
    extractor = trained_extractor(x)
    collect_statistics(extractor, DataLoader(x, batch_size=32, sampler=sampler))
    everything = extractor.network[:2](x).detach()
    assert ((extractor.means.mean(0) - everything.mean(0)).abs() < 4.5 * everything.std(0) / (8 * 32) ** 0.5).all()


def spoiled(state, how):
    if how == "other options":
        return Exact(*toy(), ScaleKernel(BaKerKernel(2, num_pairs=4, copula="frank"))).state_dict()
    if how == "other sizes":
        return Exact(*toy(), ScaleKernel(BaKerKernel(2, num_pairs=5))).state_dict()
    if how == "converted":
        return {name: value.float() for name, value in state.items()}
    if how == "cut short":
        return {name: value[:2] if name.endswith("_extra_state") else value for name, value in state.items()}
    return dict(list(state.items())[:-3])


@pytest.mark.parametrize("how", ["other options", "other sizes", "converted", "cut short", "keys missing"])
@pytest.mark.parametrize("remedy", ["load", "train"])
def test_a_failed_load_is_not_predicted_from(how, remedy):
    x, y = toy()
    model = fit(Exact(x, y, ScaleKernel(BaKerKernel(2, num_pairs=4))))
    good = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError):
        model.load_state_dict(spoiled(good, how))
    for call in (lambda: predict(model, x), lambda: model.eval()(x + 1)):
        with pytest.raises(RuntimeError, match="load_state_dict failed"):
            call()
    model.load_state_dict(good) if remedy == "load" else fit(model.train(), 1)
    assert predict(model, x, num_draws=2).mean.isfinite().all()


@pytest.mark.parametrize("posterior", ["point", "full"])
def test_training_by_hand_mends_a_failed_load(posterior):
    model = Exact(*toy(), BaKerKernel(2, num_pairs=4, posterior=posterior))
    with pytest.raises(RuntimeError):
        model.load_state_dict({})
    with settings.auto_redraw(False):
        assert predict(fit(model, 1), toy()[0], num_draws=2).mean.isfinite().all()


@pytest.mark.parametrize("name", ["exact, scaled", "dklbn, input space"])
def test_a_copy_of_a_new_model_is_new(name):
    case = CASES[name]()
    with our_warnings() as messages:
        initialize_from_data(pickle.loads(pickle.dumps(case.model)), 2 * case.x)
    assert messages == []


def test_a_branch_beside_the_extractor_and_a_sparse_buffer():
    class Beside(nn.Sequential):
        def forward(self, x):
            return self[0](x)[:, :2] + self[1](x)

    model, x = Beside(*stack()[:2]), torch.randn(100, 3)
    model[1].network.register_buffer("graph", torch.eye(3).to_sparse())
    collect_statistics(model, x)
    before = predict(model, x).mean
    model[0].bias.data.add_(1)
    assert_close(predict(model, x).mean, before + 1)
    assert not (~model[1].drawn).any()


def test_dropout_in_front_is_no_other_preprocessing():
    model, x = (
        nn.Sequential(nn.Dropout(0.3), BatchNormExtractor.mlp(4, widths=[4], num_draws=2)),
        2 + torch.rand(100, 4),
    )
    initialize_from_data(model, x)
    train(lambda: -model(x).square().mean(), model, 12)
    with our_warnings() as messages:
        collect_statistics(model, x)
    assert messages == []


def test_keys_may_be_missing_on_purpose():
    x, y = toy()
    model = Exact(x, y, BaKerKernel(2, num_pairs=4))
    model.load_state_dict(dict(model.named_parameters()), strict=False)
    assert predict(model, x, num_draws=2).mean.isfinite().all()


@pytest.mark.parametrize("name", ["exact, scaled", "exact, expected", "dklbn, input space", "net, convolutional"])
@pytest.mark.parametrize("route", ["trained", "loaded", "pickled"])
def test_a_new_start_of_a_trained_model_warns(name, route):
    case = CASES[name]().fit()
    model = pickle.loads(pickle.dumps(case.model)) if route == "pickled" else case.model
    if route == "loaded":
        (model := CASES[name]().model).load_state_dict(case.model.state_dict())
    x = 2 * case.x
    with unchanged(model), warnings.catch_warnings(), pytest.raises(BaKerWarning, match="trained or loaded already"):
        warnings.simplefilter("error", BaKerWarning)
        initialize_from_data(model, x)
    with our_warnings() as messages:
        initialize_from_data(model, x, overwrite=True)
        initialize_from_data(model, case.x)
    assert messages == []


def test_a_pretrained_network_may_go_into_a_new_model():
    network = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
    network.load_state_dict(network.state_dict())
    extractor = BatchNormExtractor(network, num_features=4, num_draws=2)
    collect_statistics(extractor, toy(100)[0])
    with our_warnings() as messages:
        initialize_from_data(DKLBN(extractor, 4), *toy())
    assert messages == []


@pytest.mark.parametrize("name", CASES)
def test_a_model_can_be_copied_in_the_middle_of_a_step(name):
    case = CASES[name]()
    strategies = [part for part in case.model.modules() if hasattr(part, "variational_distribution")]
    if not all(isinstance(strategy, CopulaKLMixin) for strategy in strategies):
        pytest.skip("GPyTorch's own strategies cache a graph, with any kernel.")
    case.objective().sum().backward()
    assert_close(copy.deepcopy(case.model).state_dict(), case.model.state_dict())


class Interrupting(ConstantMean):
    def forward(self, x):
        if torch.is_grad_enabled():
            raise KeyboardInterrupt
        return super().forward(x)


def test_ctrl_c_ends_a_cross_validation():
    estimator, (x, y) = BaKerGPRegressor(mean=Interrupting()), (part.numpy() for part in toy())
    with pytest.raises(KeyboardInterrupt):
        cross_val_score(estimator, x, y, cv=2)
    with pytest.raises(KeyboardInterrupt):
        GridSearchCV(estimator, {"kl_weight": [1.0]}, cv=2).fit(x, y)


@pytest.mark.parametrize(("rate", "has_collapsed"), [(0.003, False), (0.3, True)])
def test_a_collapsed_deep_kernel_is_named(rate, has_collapsed):
    (x, y), model, likelihood = toy(300, 5), DKLBN(BatchNormExtractor.mlp(5, num_draws=2), 16), GaussianLikelihood()
    initialize_from_data(model, x, y, likelihood=likelihood)
    elbo = VariationalELBO(likelihood, model, len(y))
    train(lambda: elbo(model(x), y), elbo, 20, rate)
    with our_warnings() as messages:
        collect_statistics(model, x)
    assert any("collapsed" in message for message in messages) == has_collapsed
    assert (predict(model, x).mean.std() < 0.01) == has_collapsed
