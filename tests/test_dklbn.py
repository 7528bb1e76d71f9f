"""Batch-norm draws against a plain loop that refits the statistics, and DKLBN's guards."""

import copy

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_baker import initialize_from_data, predict
from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics

from .helpers import Exact, our_warnings, perturb, single_draws, toy, train, unchanged


def own_network(**norm):
    return nn.Sequential(
        nn.Linear(2, 6),
        nn.BatchNorm1d(6, **norm),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.Linear(6, 6),
        nn.BatchNorm1d(6, **norm),
        nn.Tanh(),
        nn.Linear(6, 2),
    )


def trained(extractor, x, y, likelihood=None, steps=5, **options):
    model = DKLBN(extractor, 8, **options)
    elbo = VariationalELBO(likelihood or GaussianLikelihood(), model, len(y)).to(x.dtype)
    initialize_from_data(model, x, y)
    train(lambda: elbo(model(x), y), elbo, steps, lr=0.02)
    return model


def refitted_features(network, batch, x):
    """Layer by layer, normalizing the test rows with the moments of the batch."""
    for layer in copy.deepcopy(network).eval():
        if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d)):
            dims, shape = [0, *range(2, batch.dim())], (-1, *[1] * (batch.dim() - 2))
            variance, mean = torch.var_mean(batch, dims, correction=0, keepdim=True)
            gain = layer.weight.view(shape) / (variance + layer.eps).sqrt()
            batch, x = ((rows - mean) * gain + layer.bias.view(shape) for rows in (batch, x))
        else:
            batch, x = layer(batch), layer(x)
    return x


@pytest.mark.parametrize(
    ("extractor", "shape"),
    [
        (lambda: BatchNormExtractor.mlp(2, num_features=2, num_draws=4), (2,)),
        (lambda: BatchNormExtractor.conv((2, 5, 6), num_features=2, num_draws=4), (2, 5, 6)),
        (lambda: BatchNormExtractor.conv((1, 4, 4), num_features=2, num_draws=4, pool=False), (1, 4, 4)),
        (lambda: BatchNormExtractor(own_network(), num_features=2, num_draws=4), (2,)),
        (lambda: BatchNormExtractor(own_network(track_running_stats=False), num_features=2, num_draws=4), (2,)),
    ],
)
def test_the_variance_against_a_loop_that_refits_the_statistics(extractor, shape):
    x, test_x = torch.randn(35, *shape).double(), torch.randn(5, *shape).double()
    model = trained(extractor(), x, x.flatten(1)[:, 0].sin())
    collect_statistics(model, DataLoader(TensorDataset(x), batch_size=8))
    prediction = predict(model, test_x)

    features = [refitted_features(model.extractor.network, batch, test_x) for batch in x.split(8)[:4]]
    outputs = [model.eval().variational_strategy(each) for each in features]
    means, variances = torch.stack([f.mean for f in outputs]), torch.stack([f.variance for f in outputs])
    assert_close((prediction.draw_means, prediction.draw_variances), (means, variances))
    assert_close(prediction.variance, (variances + means**2).mean(0) - means.mean(0) ** 2)
    assert (prediction.draw_variance > 1e-8).all()


def test_collecting_changes_only_the_statistics_and_follows_its_seed():
    x, y = toy(200)
    model, stored = trained(BatchNormExtractor(own_network(), num_features=2), x, y), []
    generator = torch.get_rng_state()
    model.train()
    with unchanged(model.extractor.network), unchanged(model.variational_strategy):
        for seed in (0, 1, 0):
            collect_statistics(model, x, seed=seed)
            stored.append(model.extractor.means)
    assert all(module.training for module in model.modules())
    assert torch.equal(generator, torch.get_rng_state())
    assert torch.equal(stored[0], stored[2])
    assert not torch.equal(stored[0], stored[1])


def test_smaller_batches_give_more_spread():
    x, extractor, spreads = torch.randn(5000, 2), BatchNormExtractor.mlp(2, widths=[1], num_draws=400), []
    for size in (8, 128):
        collect_statistics(extractor, x, batch_size=size)
        spreads.append(extractor.means.var().item())
    assert spreads[0] / spreads[1] == pytest.approx(16, rel=0.4)  # each variance has a relative error of 7%


def test_inducing_points_do_not_enter_the_statistics():
    x, y = toy(100)
    model = trained(BatchNormExtractor.mlp(2, num_features=2), x, y)
    moved = copy.deepcopy(model.eval()).train()
    moved.variational_strategy.inducing_points.data += 5
    for each in (model.train(), moved):
        each(x)
        collect_statistics(each, x)
    assert_close(moved.extractor.state_dict(), model.extractor.state_dict())


@single_draws
def test_missing_and_stale_statistics():
    x, y = toy(100)
    model = trained(BatchNormExtractor.mlp(2), x, y)

    def refuses(model, message):
        for call in (lambda: predict(model, x), lambda: model.eval()(x)):
            with unchanged(model), pytest.raises(RuntimeError, match=f"{message}.*collect_statistics"):
                call()

    refuses(model, "missing")
    collect_statistics(model, x)
    perturb(model.covar_module)
    model.train()(x)
    assert predict(model, x).mean.isfinite().all()  # neither of those changed the network's weights
    train(lambda: model(x).mean, model, 1, lr=1e-6)
    refuses(model, "stale")
    loaded = DKLBN(BatchNormExtractor.mlp(2), 8)
    loaded.load_state_dict(model.state_dict())
    refuses(loaded, "stale")
    collect_statistics(model, x)
    initialize_from_data(model, 2 * x, y)
    refuses(model, "stale")


def test_the_network_runs_once_so_dropout_is_safe():
    (x, y), calls = toy(100), []
    model = trained(BatchNormExtractor(own_network(), num_features=2), x, y, steps=30)
    model.extractor.network.register_forward_hook(lambda *_: calls.append(1))
    output = model(x, diag=False)
    assert torch.linalg.eigvalsh(output.covariance_matrix).min() > 0
    assert calls == [1]


@given(leading=st.lists(st.sampled_from([1, 2, 6]), min_size=1, max_size=3), num_outputs=st.integers(1, 3))
def test_batched_inputs_equal_a_loop(leading, num_outputs):
    """Six rows is the width of the layers, and BatchNorm1d reads dimension 1 as channels."""
    model = perturb(DKLBN(BatchNormExtractor(own_network(), num_features=2, num_draws=2), 4, num_outputs=num_outputs))
    collect_statistics(model, torch.randn(100, 2))
    x = torch.randn(*leading, 2)
    batched, flat = predict(model, x, batch_size=4), predict(model, x.view(-1, 2))
    assert batched.mean.shape == (*leading, num_outputs)[: len(leading) + (num_outputs > 1)]
    assert_close(batched.variance.reshape(flat.variance.shape), flat.variance, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("n", [0, 1, 7, 20])
def test_any_number_of_test_images(n):
    x, y, images = torch.rand(20, 1, 6, 6), torch.randn(20), torch.rand(n, 1, 6, 6)
    model = DKLBN(BatchNormExtractor.conv((1, 6, 6), num_draws=2))
    exact = Exact(x.flatten(1), y, gpytorch.kernels.RBFKernel(), extractor=model.extractor)
    collect_statistics(model, x, batch_size=8)
    assert predict(model, images, BernoulliLikelihood()).probs.shape == (n, 2)
    assert predict(exact, images.flatten(1)).mean.shape == (n,)
    assert_close(predict(model, images.flatten(1)).variance, predict(model, images).variance)


@single_draws
def test_distant_inputs_keep_distinct_features():
    extractor = BatchNormExtractor.mlp(2)
    collect_statistics(extractor, torch.randn(100, 2))
    near, far = extractor.eval()(torch.tensor([[100.0, 100.0], [200.0, 200.0]]))
    assert (near - far).norm() > 1


@pytest.mark.parametrize("task", ["binary", "classes", "regression"])
def test_it_learns(task):
    x = 1e6 + 1000 * torch.randn(400, 3).double()
    x[:, 2] = 5.0
    signal = (x[:, 0] - 1e6) / 1000
    y, likelihood, num_outputs = {
        "binary": ((signal.abs() > 0.7).double(), BernoulliLikelihood(), 1),
        "classes": (torch.bucketize(signal, torch.tensor([-0.5, 0.5])), SoftmaxLikelihood(3, 3, False), 3),
        "regression": (signal.sin(), GaussianLikelihood(), 1),
    }[task]
    extractor = BatchNormExtractor.mlp(3, num_features=2, widths=[32], num_draws=8)
    model = trained(extractor, x[:300], y[:300], likelihood, 150, num_outputs=num_outputs)
    collect_statistics(model, x[:300])
    p = predict(model, x[300:], likelihood)
    if task == "regression":
        assert (p.mean - y[300:]).square().mean() < 0.05 * y.var()
    else:
        assert (p.probs.argmax(-1) == y[300:]).double().mean() > 0.9


@pytest.mark.parametrize("ours", [True, False])
def test_a_batch_as_large_as_the_number_of_classes(ours):
    likelihood = (SoftmaxLikelihood if ours else gpytorch.likelihoods.SoftmaxLikelihood)(3, 3, False)
    with our_warnings() as messages:
        trained(BatchNormExtractor.mlp(2), torch.randn(3, 2), torch.tensor([1, 2, 0]), likelihood, num_outputs=3)
    assert len(messages) == (not ours)
    f = torch.randn(3, 3)
    assert not ours or torch.allclose(likelihood(f).probs, f.softmax(-1))


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.zeros(1, 2), ValueError, "drop_last=True"),
        (torch.zeros(4, 3), ValueError, "n x 2"),
        (torch.zeros(4, 2).double(), TypeError, "dtype"),
        (torch.zeros(4, 2).byte(), TypeError, "dtype"),
        (torch.full((4, 2), torch.inf), ValueError, "NaN or infinite"),
    ],
)
def test_bad_batches_change_nothing(x, error, message):
    model = DKLBN(BatchNormExtractor.mlp(2))
    with unchanged(model):
        with pytest.raises(error, match=message):
            model(x)
        with pytest.raises(error, match="two rows" if len(x) == 1 else message):
            collect_statistics(model, x, batch_size=2)


def test_bad_set_ups():
    extractor, x, shared = BatchNormExtractor.mlp(2, num_draws=4), torch.randn(100, 2), nn.BatchNorm1d(2)
    twice = BatchNormExtractor(nn.Sequential(shared, nn.ReLU(), shared), num_features=2)
    for call, error, message in [
        (lambda: BatchNormExtractor(nn.Linear(2, 2), num_features=2), ValueError, "no batch norm"),
        (lambda: BatchNormExtractor(own_network(), num_features=3)(x), ValueError, "num_features"),
        (lambda: BatchNormExtractor.conv((28, 28)), ValueError, "channels, height, width"),
        (lambda: DKLBN(own_network()), TypeError, "Wrap the network"),
        (lambda: DKLBN(extractor, num_outputs=0), ValueError, "num_outputs"),
        (lambda: collect_statistics(own_network(), x), ValueError, "no BatchNormExtractor"),
        (lambda: collect_statistics(extractor, x, batch_size=1), ValueError, "batch_size"),
        (lambda: collect_statistics(extractor, DataLoader([])), ValueError, "no full batch"),
        (lambda: collect_statistics(twice, x), ValueError, "layer of its own"),
        (lambda: predict(extractor, x, num_draws=5), ValueError, "stores 4"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with our_warnings() as messages:
        collect_statistics(extractor, x, batch_size=100)
        extractor(1958 + x)
    assert ["all draws are equal" in messages[0], "initialize_from_data" in messages[1]] == [True, True]
