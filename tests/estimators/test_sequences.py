"""Sequences of any lengths, and several labels to a row, in the DKL-BN estimators."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch import nn
from torch.testing import assert_close

from gpytorch_baker.estimators import BaKerGPClassifier, DKLBNClassifier, DKLBNRegressor
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics, pad_sequences
from gpytorch_baker.settings import BaKerWarning

from ..helpers import our_warnings
from .common import quick

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def waves(n, seed=0, lengths=(12, 24)):
    rng, y = np.random.default_rng(seed), np.arange(n) % 2
    steps = [np.arange(rng.integers(*lengths)) for _ in y]
    return [
        np.sin((0.4 + 2 * c) * t + rng.normal(size=(2, 1))) + 0.1 * rng.normal(size=(2, len(t)))
        for c, t in zip(y, steps, strict=True)
    ], y


@given(st.lists(st.integers(1, 20), min_size=3, max_size=6), st.integers(1, 9))
def test_padding_enters_neither_the_statistics_nor_the_pooling(lengths, extra):
    extractor, x = (
        BatchNormExtractor.sequence(2, num_draws=2).double(),
        pad_sequences([torch.randn(2, n) for n in lengths]),
    )
    longer = nn.functional.pad(x, (0, extra)).double()
    longer[:, :2] += 9 * (1 - longer[:, 2:])
    assert_close(extractor(longer), extractor(x.double()))
    stored = []
    for each in (x.double(), longer):
        collect_statistics(extractor, each, batch_size=2)
        stored.append((extractor.means, extractor.variances))
    assert_close(*stored)


def test_masked_statistics_are_those_of_the_steps():
    extractor, sequences = BatchNormExtractor.sequence(1, num_draws=1), [torch.randn(1, n) for n in (3, 9)]
    with pytest.warns(BaKerWarning, match="all draws are equal"):
        collect_statistics(extractor, pad_sequences(sequences))
    placed = [torch.cat([s, (2 * torch.arange(s.size(1))[None] + 1) / s.size(1) - 1]) for s in sequences]
    variance, mean = torch.var_mean(
        torch.cat([extractor.network.convolutions[0](s) for s in placed], 1), 1, correction=0
    )
    assert_close((extractor.means[0, :32], extractor.variances[0, :32]), (mean, variance))


@pytest.mark.parametrize("extractor", [None, nn.GRU(2, 16), nn.LSTM(2, 8, batch_first=True, bidirectional=True)])
def test_new_lengths_are_classified_and_a_row_depends_on_no_other(extractor):
    model = quick(DKLBNClassifier, 60, extractor=extractor, learning_rate=0.02).fit(*waves(32, lengths=(12, 16)))
    (new, y), model = waves(20, 1, (16, 30)), pickle.loads(pickle.dumps(model))
    assert model.score(new, y) >= 0.9
    for method in (model.predict_proba, model.novelty_score):
        assert_allclose(method(new[:1]), method(new)[:1], atol=1e-3)


def test_bad_sequences_say_what_to_do():
    x, y = waves(8)
    with pytest.raises(ValueError, match="Transpose steps x channels"):
        quick(DKLBNRegressor).fit([each.T for each in x], y)
    with pytest.raises(ValueError, match="2 channels, as in fit"):
        quick(DKLBNRegressor).fit(x, y).predict([x[0][:1]])
    with pytest.raises(ValueError, match="Only a DKL-BN estimator"):
        quick(BaKerGPClassifier).fit(x, y)


def test_a_bare_untrained_network_warns_and_a_trained_one_does_not():
    x, network = torch.randn(30, 4), nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    with pytest.warns(BaKerWarning, match="has not been trained"):
        DKLBNClassifier(network).fit(x, x[:, 0] > 0)
    network[0].weight.data += 0.1
    with our_warnings() as caught:
        DKLBNClassifier(network).fit(x, x[:, 0] > 0)
    assert not caught


@pytest.mark.parametrize("extractor", [None, nn.Identity()])
def test_several_labels_to_a_row(extractor):
    x = np.random.default_rng(0).normal(size=(500, 3))
    y = (x > [0, 0.5, -1]).astype(int)
    model = quick(DKLBNClassifier, 100, extractor=extractor).fit(x[:200], y[:200])
    probs = model.predict_proba(x[200:])
    assert (model.predict(x[200:]) == y[200:]).mean() > 0.92 and np.abs(probs - y[200:]).mean() < 0.15
    assert_allclose(model.freeze()(model.numeric_inputs(x[200:])), probs, atol=1e-5)
    expected = np.log(np.where(y[200:], probs, 1 - probs)).sum(1).mean()
    assert model.predict_distribution(x[200:]).log_prob(torch.tensor(y[200:])).mean() == pytest.approx(
        expected, abs=0.02
    )
    with pytest.raises(ValueError, match="matrix of 0 and 1"):
        model.fit(x, 2 * y)
