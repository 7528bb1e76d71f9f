"""The DKL-BN estimators on backbones, embeddings and datasets."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    StackDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from gpytorch_baker.estimators import BaKerNetRegressor, DKLBNClassifier, DKLBNRegressor
from gpytorch_baker.models import embedding_fit
from gpytorch_baker.models.embedding_fit import Regression, Views
from gpytorch_baker.nn import BatchNormExtractor
from gpytorch_baker.settings import BaKerWarning

from ..encoders import Text, counted, picture_encoder, pictures, sentences
from ..helpers import unchanged

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Noisy(Dataset):
    """Augments each image, and notes which it has read."""

    def __init__(self, x, y):
        self.x, self.y, self.reads = x, y, []

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.x[index] + 0.1 * torch.randn_like(self.x[index]), int(self.y[index])


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def clusters(count, num_classes=6, width=80, distance=0.35):
    centres, y = np.random.default_rng(0).normal(size=(10, width)), np.arange(count) % num_classes
    return 1 + distance * centres[y] + torch.randn(count, width).numpy(), y


def test_leaving_out_all_views_of_a_row_equals_a_refit():
    z, y, weight = torch.randn(12, 2, 3).double(), torch.randn(12, 1, 2).double(), 0.5 + torch.rand(12, 1, 1).double()
    regression = Regression(views := Views(z, y, weight), 100, 1.5)
    mean, variance, _ = regression.left_out(regression.features(z), views, 0.3)
    for row in range(12):
        rest = torch.arange(12) != row
        noise = (0.3 / weight[rest]).expand(-1, 2, 1).flatten().numpy()
        refit = GaussianProcessRegressor(kernels.RBF(1.5), alpha=noise, optimizer=None)
        refit.fit(z[rest].flatten(0, 1), y[rest].expand(-1, 2, -1).flatten(0, 1))
        expected, stddev = refit.predict(z[row], return_std=True)
        assert_allclose(mean[row], expected, atol=1e-5)
        assert_allclose(variance[row], stddev[:, :1] ** 2, atol=1e-5)


def test_a_regression_is_an_exact_gp_on_the_embeddings():
    x, new = torch.randn(50, 20).double(), torch.randn(7, 20).double()
    y = (5 + 3 * x[:, :2].sin()).numpy()
    estimator = DKLBNRegressor(nn.Identity(), random_state=0).fit(x, y)
    model, prediction = estimator.model_, estimator.predict_distribution(new)
    z = model.normalized(new)
    variance = model.outputscale.numpy() * estimator.y_scale_**2
    noise = estimator.noise_[0] / variance[0]
    exact = GaussianProcessRegressor(kernels.RBF(model.lengthscale.item()), alpha=noise, optimizer=None)
    exact.fit(model.normalized(x), y - y.mean(0))
    assert_allclose(prediction.mean, y.mean(0) + exact.predict(z), atol=1e-3)
    assert_allclose(prediction.conditional_variance, variance * exact.predict(z, return_std=True)[1] ** 2, rtol=1e-3)
    assert_allclose(model(new).variance.detach() * estimator.y_scale_**2, prediction.conditional_variance, rtol=1e-5)
    samples = estimator.sample_y(new, 4000, observed=False)
    assert_allclose(samples.var(-1), prediction.variance, rtol=4 * (2 / 4000) ** 0.5)


@pytest.mark.parametrize("width", [1, 30])
@pytest.mark.parametrize("max_points", [2048, 150])
def test_a_regression_is_accurate_and_calibrated(width, max_points, monkeypatch):
    monkeypatch.setattr(embedding_fit, "MAX_POINTS", max_points)
    x = torch.randn(1400, width).numpy()
    y = x.sum(1) / width**0.5 + 0.3 * torch.randn(1400).numpy()
    mean, stddev = DKLBNRegressor(nn.Identity(), random_state=0).fit(x[:400], y[:400]).predict(x[400:], True)
    assert np.std(y[400:] - mean) < 0.36
    assert abs(np.mean(abs(y[400:] - mean) < 1.96 * stddev) - 0.95) < 3 * (0.95 * 0.05 * (1 / 1000 + 1 / 400)) ** 0.5


@pytest.mark.parametrize("extractor", [nn.Identity(), None], ids=["backbone", "table"])
def test_embeddings_do_as_well_as_a_probe(extractor):
    (x, y), (new, labels) = clusters(180), clusters(3000)
    estimator = DKLBNClassifier(extractor, max_steps=60, random_state=0).fit(x, y)
    probe = LogisticRegressionCV(scoring="neg_log_loss").fit(x, y)
    assert estimator.route_ == "dense" and estimator.score(new, labels) > probe.score(new, labels) - 0.01
    assert log_loss(labels, estimator.predict_proba(new)) < log_loss(labels, probe.predict_proba(new)) + 0.02
    twin = pickle.loads(pickle.dumps(estimator))
    assert_array_equal(twin.novelty_score(new[:9]), estimator.novelty_score(new[:9]))
    assert_allclose(twin.predict_proba(new[3:4]), estimator.predict_proba(new)[3:4], rtol=1e-9)
    inputs = estimator.numeric_inputs(new[:9])
    graph = torch.export.export(estimator.freeze(), (inputs[:4],), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert_allclose(graph.module()(inputs), estimator.predict_proba(new[:9]), rtol=1e-6)
    if extractor is None:
        new[:9, 5] = np.nan
        assert_allclose(estimator.predict_proba(new[:9]), graph.module()(inputs), atol=0.2)


@pytest.mark.slow
def test_a_wide_table_that_is_no_embedding_keeps_the_network():
    x = torch.randn(700, 64).numpy()
    y = abs(x[:, 0])  # one column of many, which an isotropic kernel cannot single out
    estimator = DKLBNRegressor(max_steps=300, random_state=0).fit(x[:500], y[:500])
    assert estimator.route_ == "variational" and estimator.score(x[500:], y[500:]) > 0.5


@pytest.mark.parametrize("kind", [DKLBNClassifier, DKLBNRegressor])
def test_false_alarms_come_at_the_rate_asked_for(kind):
    (x, y), (new, labels) = clusters(600, distance=0.8), clusters(6000, 10, distance=0.8)
    estimator, is_known = kind(nn.Identity(), random_state=0).fit(x, y), labels < 6
    for rate in (0.05, 0.2):
        error = (rate * (1 - rate) * (1 / 600 + 1 / 3600)) ** 0.5
        assert abs(estimator.is_novel(new[is_known], rate).mean() - rate) < 3 * error
    scores = estimator.novelty_score(new)
    assert abs(scores[is_known].mean()) < 3 * (1 / 600 + 1 / 3600) ** 0.5 and abs(scores[is_known].std() - 1) < 0.1
    assert roc_auc_score(~is_known, scores) > 0.95 and estimator.is_novel(100 * x).all()
    with pytest.warns(BaKerWarning, match="600 familiar rows"):
        estimator.is_novel(new, 1e-4)
    with pytest.raises(ValueError, match="between 0 and 1"):
        estimator.is_novel(new, 5)


@pytest.mark.slow
def test_a_network_that_has_overfitted_still_gives_that_rate():
    (x, y), new = clusters(1000, 4, width=30, distance=0.3), clusters(2000, 4, width=30, distance=0.3)[0]
    estimator = DKLBNClassifier(max_steps=100, random_state=0).fit(x, y)
    assert abs(estimator.is_novel(new, 0.1).mean() - 0.1) < 3 * (0.1 * 0.9 * (1 / 200 + 1 / 2000)) ** 0.5


@pytest.mark.parametrize("options", [{}, {"kernel": RBFKernel(), "max_steps": 10}], ids=["closed form", "trained"])
def test_a_frozen_backbone_runs_once_on_each_row(options, capsys):
    (backbone, rows), (x, y) = counted(Text()), sentences(90)
    with unchanged(backbone):
        estimator = DKLBNClassifier(backbone, random_state=0, **options).fit(x, y)
    assert sum(rows) == 90 and backbone.training and all(p.requires_grad for p in backbone.parameters())
    new, labels = sentences(60)
    assert estimator.score(new, labels) > 0.95 and estimator.novelty_score(new).shape == (60,) and sum(rows) == 210
    assert capsys.readouterr().err == ""
    expected = estimator.predict_proba(new)
    for data in [StackDataset(**x, labels=y), DataLoader(TensorDataset(*x.values(), y), 16, True, drop_last=True)]:
        rows.clear()
        other = clone(estimator).set_params(verbose=True).fit(data)
        assert sum(rows) == 90 and "90/90" in capsys.readouterr().err
        assert other.score(tuple(new.values()), labels) > 0.95
    shuffled = DataLoader(StackDataset(**new), 7, shuffle=True)
    state = torch.get_rng_state()
    assert_allclose(estimator.predict_proba(shuffled), expected, atol=1e-4)
    assert torch.equal(state, torch.get_rng_state())
    assert_allclose(estimator.freeze()(estimator.backbone_(new)), expected, atol=1e-4)


def test_a_loader_gives_only_the_rows_of_its_sampler():
    data, chosen = Noisy(*pictures(60)), list(range(50, 20, -1))
    backbone, rows = counted(picture_encoder())
    estimator = DKLBNClassifier(backbone, random_state=0).fit(DataLoader(data, 8, sampler=SubsetRandomSampler(chosen)))
    assert set(data.reads) == set(chosen) and sum(rows) == 4 * 30  # augmented, so each has four views
    predictions = estimator.predict(DataLoader(data, 8, sampler=SubsetRandomSampler(chosen)))
    assert_array_equal(predictions, data.y[sorted(chosen)])


@pytest.mark.slow
def test_an_image_folder_with_workers(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    transforms = torchvision.transforms
    for index, (image, label) in enumerate(zip(*pictures(45), strict=True)):
        (tmp_path / str(int(label))).mkdir(exist_ok=True)
        torchvision.utils.save_image(image, tmp_path / str(int(label)) / f"{index}.png")
    folder = torchvision.datasets.ImageFolder(
        tmp_path, transforms.Compose([transforms.RandomCrop(5), transforms.ToTensor()])
    )
    backbone, rows = counted(picture_encoder())
    estimator = DKLBNClassifier(backbone, random_state=0).fit(DataLoader(folder, 16, shuffle=True, num_workers=1))
    assert sum(rows) == 4 * 45 and estimator.score(folder, folder.targets) > 0.95


@pytest.mark.parametrize(
    ("kind", "is_trained"), [(DKLBNClassifier, True), (DKLBNRegressor, True), (DKLBNClassifier, False)]
)
def test_fine_tuning(kind, is_trained):
    backbone = Text().to(torch.float64 if kind is DKLBNRegressor else None)
    (x, y), (new, labels) = sentences(120), sentences(60)
    backbone.layers[2].weight.data *= 1.1 if is_trained else 1  # beyond the bound within which torch starts it
    extractor = BatchNormExtractor.on(backbone, trainable=True, num_draws=4)
    with unchanged(extractor):
        estimator = kind(extractor, max_steps=30, random_state=0).fit(x, y)
    move = (estimator.backbone_.module.layers[2].weight - backbone.layers[2].weight).abs().max()
    assert move > 0 and (move < 60 * 3e-5 * math.sqrt(10)) == is_trained  # Adam's steps are bounded by their rate
    assert estimator.score(new, labels) > 0.8
    assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict(new), estimator.predict(new))
    assert estimator.is_novel(sentences(60, 6)[0])[3::6].mean() > estimator.is_novel(new).mean()


@pytest.mark.parametrize("kind", [DKLBNClassifier, DKLBNRegressor])
def test_a_network_is_trained_on_a_dataset_a_batch_at_a_time(kind):
    data, (new, labels) = Noisy(*pictures(90)), pictures(100)
    estimator = kind(max_steps=30, num_draws=4, random_state=0).fit(data)
    assert len(data.reads) > 30 * 20 and estimator.score(new, labels) > 0.8
    for method in (estimator.predict, estimator.novelty_score):
        assert_allclose(method(TensorDataset(new)), method(new), atol=1e-3)


def test_a_dataset_of_rows_is_a_table_and_a_stream_suits_a_frozen_backbone():
    x = torch.randn(40, 2)
    estimator = BaKerNetRegressor(max_steps=3, random_state=0)
    assert_array_equal(
        clone(estimator).fit(Stream(x, x[:, 0])).predict(TensorDataset(x)), estimator.fit(x, x[:, 0]).predict(x)
    )
    images, y = pictures(30)
    assert DKLBNClassifier(picture_encoder()).fit(Stream(images, y)).score(Stream(images, y), y) > 0.95
    with pytest.raises(TypeError, match="a stream cannot give"):
        DKLBNClassifier().fit(Stream(images, y))


def test_the_order_of_the_dataset_and_the_mask_of_real_sequences():
    x, y = clusters(60, distance=1)
    data, order = TensorDataset(torch.tensor(x)), [*torch.randperm(60).tolist(), 3]
    estimator = DKLBNClassifier(nn.Identity()).fit(DataLoader(data, 16, sampler=order), y)
    assert_array_equal(estimator.predict(DataLoader(data, batch_sampler=[[5, 3], [1, 3]])), [1, 3, 5])
    chosen = DataLoader(TensorDataset(*data.tensors, torch.tensor(y)), 8, sampler=WeightedRandomSampler(y < 3, 9))
    assert_array_equal(estimator.fit(chosen).classes_, [0, 1, 2])

    class States(nn.Module):
        def forward(self, states, mask=None):
            return states

    states, mask = torch.stack([*data.tensors, 9 * torch.randn(60, 80)], 1), torch.tensor([[1.0, 0.0]] * 60)
    estimator = DKLBNClassifier(States()).fit(TensorDataset(states, mask, torch.tensor(y)))
    assert estimator.score(TensorDataset(states, mask), y) == 1
    labelled = {"states": states, "mask": mask, "labels": y}
    assert estimator.fit(labelled).score(labelled, y) == 1


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_precise_regression(noise):
    x, new = 4 * torch.rand(50, 1) - 2, torch.linspace(-1.5, 1.5, 200).unsqueeze(-1)
    estimator = DKLBNRegressor(nn.Identity(), random_state=0).fit(x, (2 * x[:, 0]).sin() + noise * torch.randn(50))
    prediction = estimator.predict_distribution(new)
    assert (prediction.mean - (2 * new[:, 0]).sin()).std() < 0.02 + noise
    assert prediction.observed_variance.mean().sqrt() < 0.05 + 2 * noise


def test_few_rows():
    (x, y), (new, labels) = clusters(24, distance=1), clusters(300, distance=1)
    one_each = DKLBNClassifier(nn.Identity(), random_state=0).fit(x[:6], y[:6])
    assert log_loss(labels, one_each.predict_proba(new)) < math.log(6) / 2  # a guess has log 6
    scales = np.r_[1e4, np.ones(79)]
    assert DKLBNClassifier(max_steps=2, random_state=0).fit(x * scales, y).score(new * scales, labels) > 0.95


def test_the_columns_of_a_frame_are_checked():
    x, y = clusters(30)
    frame = pd.DataFrame(x).add_prefix("e")
    with pytest.raises(ValueError, match="same order"):
        DKLBNClassifier(nn.Identity()).fit(frame, y).predict(frame.iloc[:, ::-1])


def test_bad_input_leaves_the_earlier_fit():
    x, y = pictures(30)
    estimator = DKLBNClassifier(picture_encoder(), random_state=0).fit(x, y)
    expected = estimator.predict_proba(x)
    for message, arguments in [
        ("requires y", [TensorDataset(x)]),
        ("no rows", [TensorDataset(x[:0], y[:0])]),
        ("inconsistent numbers", [x, y[:5]]),
        ("NaN", [x * torch.nan, y]),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.fit(*arguments)
    assert_array_equal(estimator.predict_proba(x), expected)
    with pytest.raises(TypeError, match="takes tuples and dicts"):
        DKLBNClassifier().fit(StackDataset(**sentences(9)[0]), y[:9])
