"""Batch-norm draws against a plain loop that refits the statistics, and DKLBN's guards."""

import copy
import weakref

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import VariationalELBO
from hypothesis import given
from hypothesis import strategies as st
from linear_operator.utils.errors import NotPSDError
from sklearn.datasets import load_digits
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_baker import initialize_from_data, predict
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.models import DKLBN, ExactDKLBN
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics

from ..helpers import SVGP, Exact, dense_posterior, fit, our_warnings, perturb, single_draws, toy, train, unchanged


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
    collect_statistics(model, DataLoader(TensorDataset(x), batch_sampler=torch.arange(len(x)).split(8)))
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


@pytest.mark.parametrize("space", ["feature", "input"])
def test_inducing_points_do_not_enter_the_statistics(space):
    x, y = toy(100)
    model = trained(BatchNormExtractor.mlp(2, num_features=2), x, y, inducing_space=space)
    moved = copy.deepcopy(model.eval()).train()
    moved.variational_strategy.inducing_points.data += 5
    for each in (model.train(), moved):
        each(x)
        collect_statistics(each, x)
    assert_close(moved.extractor.state_dict(), model.extractor.state_dict())


@pytest.mark.parametrize("num_outputs", [1, 2])
def test_input_space_against_a_gp_whose_inducing_features_are_made_by_hand(num_outputs):
    x, test_x = torch.randn(16, 2, 4, 4).double(), torch.randn(3, 2, 4, 4).double()
    extractor = BatchNormExtractor.conv((2, 4, 4), num_features=3, num_draws=2).double()
    model = DKLBN(extractor, 5, num_outputs=num_outputs, inducing_space="input")
    initialize_from_data(model, x)
    points = model.base_strategy.inducing_points
    assert torch.cdist(points, x.flatten(1)).amin(-1).max() < 1e-6
    perturb(model, 0.1)

    def by_hand(batch, rows):
        features = refitted_features(extractor.network, batch, torch.cat([points.view(5, 2, 4, 4), rows]))
        distribution = model.base_strategy._variational_distribution
        q = distribution()
        stock = gpytorch.variational.VariationalStrategy(model, features[:5].detach(), distribution)
        stock.jitter_val = model.base_strategy.jitter_val
        output = stock.eval().forward(features[5:], features[:5], q.mean, q.lazy_covariance_matrix)
        return [moment.T if num_outputs > 1 else moment for moment in (output.mean, output.variance)]

    output, expected = model(x), by_hand(x, x)
    assert_close([output.mean, output.variance], expected)
    x.requires_grad_()  # its gradient passes through the statistics to the inducing points' features too
    assert_close(*(torch.autograd.grad(mean.sum(), [points, x]) for mean in (model(x).mean, by_hand(x, x)[0])))
    collect_statistics(model, DataLoader(x.detach(), batch_sampler=torch.arange(len(x)).split(8)))
    prediction = predict(model, test_x)
    for k, batch in enumerate(x.split(8)):
        assert_close([prediction.draw_means[k], prediction.draw_variances[k]], by_hand(batch, test_x))


def test_inducing_points_in_a_users_own_statistics_warn():
    class Own(SVGP):
        def forward(self, x):
            return super().forward(self.extractor(x))

    for call in (initialize_from_data, collect_statistics):
        model = Own(torch.randn(4, 2), gpytorch.kernels.RBFKernel())
        model.extractor = BatchNormExtractor.mlp(2)
        with our_warnings() as messages:
            call(model, torch.randn(100, 2))
        assert ["inducing points enter" in message for message in messages] == [True]


@single_draws
def test_the_exact_head_against_the_textbook_formula():
    x, test_x = torch.randn(16, 1, 4, 4).double(), torch.randn(3, 1, 4, 4).double()
    y, network = x.mean((1, 2, 3)), BatchNormExtractor.conv((1, 4, 4), num_features=3).network.double()
    extractor = BatchNormExtractor(network, num_features=3, num_draws=2)
    model = ExactDKLBN(x, y, GaussianLikelihood().double(), extractor)
    initialize_from_data(model, x, y)
    collect_statistics(fit(model, 3, 0.01), DataLoader(x, batch_sampler=torch.arange(len(x)).split(8)))
    prediction = predict(model, test_x)
    for k, batch in enumerate(x.split(8)):
        known, new = (refitted_features(network, batch, rows) for rows in (x, test_x))
        constant, noise = model.mean_module.constant, model.likelihood.noise
        mean, covariance = dense_posterior(model.covar_module, constant, known, y, noise, new)
        assert_close((prediction.draw_means[k], prediction.draw_variances[k]), (mean, covariance.diagonal()))
    assert_close(model.eval()(test_x).mean, prediction.draw_means[0])
    assert_close(predict(model, test_x.flatten(1)).mean, prediction.mean)


def test_a_loader_is_sampled_evenly_and_not_kept():
    alive, peaks = weakref.WeakSet(), []

    def collate(rows):
        x = torch.tensor(rows).float().unsqueeze(-1)
        alive.add(x)
        peaks.append(len(alive))
        return x, 5 + 2 * x[:, 0]

    for shuffle, num_batches in ((False, 40), (True, 5)):
        model, loader = DKLBN(BatchNormExtractor.mlp(1), 4), DataLoader(range(20000), 500, shuffle, collate_fn=collate)
        peaks.clear()
        initialize_from_data(model, loader)
        center = model.extractor.network[0].center
        assert (len(peaks), max(peaks)) == (num_batches, 2)
        assert abs(center - 10000) < 500  # four standard errors of 2,048 rows
        assert_close(model.mean_module.constant, 5 + 2 * center[0])
    for arguments, message in [((loader, torch.zeros(20000)), "Let the loader"), ((DataLoader([]),), "no batch")]:
        with unchanged(model), pytest.raises(ValueError, match=message):
            initialize_from_data(model, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("mixing", [False, True])
def test_ten_classes_train_with_small_steps(mixing):
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    x, likelihood = x.float(), SoftmaxLikelihood(10, 10, mixing)
    model = DKLBN(BatchNormExtractor.mlp(64, num_draws=4), 32, num_outputs=10)
    initialize_from_data(model, x[:1500], y[:1500], likelihood=likelihood)
    elbo = VariationalELBO(likelihood, model, 1500)
    batches = iter(torch.randint(1500, (100, 64)))
    train(lambda: elbo(model(x[rows := next(batches)]), y[rows]), elbo, 100, lr=1e-3)
    collect_statistics(model, x[:1500])
    assert -predict(model, x[1500:], likelihood).log_prob(y[1500:]).mean() < 0.6  # chance is 2.3


def test_a_classifier_with_crowded_inducing_points_factorizes():
    x, y = toy(600)
    model = DKLBN(BatchNormExtractor.mlp(2, num_features=1), 512)
    initialize_from_data(model, x, (y > 0).float())
    assert model.covar_module.outputscale > 50
    assert (model(x).variance > 0).all()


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


def test_dropout_inside_a_kernel_breaks_the_cholesky():
    """The DKL-BN paper's symptom: the two arguments of the kernel get different masks."""

    class Deep(gpytorch.kernels.RBFKernel):
        def forward(self, x1, x2, **params):
            return super().forward(network(x1), network(x2), **params)

    network, x = own_network(), torch.randn(64, 2)
    with pytest.raises(NotPSDError), pytest.warns(RuntimeWarning, match="jitter"):
        SVGP(x[:32], Deep(), gpytorch.variational.VariationalStrategy)(x)
    twice, once = Deep()(x).to_dense(), gpytorch.kernels.RBFKernel()(network(x)).to_dense()
    assert torch.linalg.eigvalsh((twice + twice.T) / 2).min() < -0.1
    assert torch.linalg.eigvalsh(once).min() > -1e-4
    network[3].p = 0.0
    assert SVGP(x[:32], Deep(), gpytorch.variational.VariationalStrategy)(x).mean.isfinite().all()


@pytest.mark.parametrize("space", ["feature", "input"])
def test_the_network_runs_once_so_dropout_is_safe(space):
    (x, y), calls = toy(100), []
    extractor = BatchNormExtractor(own_network(), num_features=2, input_shape=[2])
    model = trained(extractor, x, y, steps=30, inducing_space=space)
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


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "classes", "regression", "tasks", "baker head", "input space"])
def test_it_learns(task):
    x = 1e6 + 1000 * torch.randn(400, 3).double()
    x[:, 2] = 5.0
    signal = (x[:, 0] - 1e6) / 1000
    y, likelihood, num_outputs = {
        "binary": ((signal.abs() > 0.7).double(), BernoulliLikelihood(), 1),
        "classes": (torch.bucketize(signal, torch.tensor([-0.5, 0.5])), SoftmaxLikelihood(3, 3, False), 3),
        "regression": (signal.sin(), GaussianLikelihood(), 1),
        "tasks": (torch.stack([signal.sin(), signal.abs()], -1), MultitaskGaussianLikelihood(2), 2),
    }[task if " " not in task else "binary"]
    options = {
        "baker head": {"kernel": BaKerKernel(2, num_pairs=16).double()},
        "input space": {"inducing_space": "input"},
    }
    extractor = BatchNormExtractor.mlp(3, num_features=2, widths=[32], num_draws=8).double()
    model = trained(extractor, x[:300], y[:300], likelihood, 300, num_outputs=num_outputs, **options.get(task, {}))
    collect_statistics(model, x[:300])
    p = predict(model, x[300:], likelihood)
    if task in ("regression", "tasks"):
        assert ((p.mean - y[300:]).square().mean(0) < 0.05 * y.var(0)).all()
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
    folded = nn.Sequential(nn.Unflatten(1, (2, 1)), nn.Flatten(0, 1), nn.BatchNorm1d(1))
    folded = DKLBN(BatchNormExtractor(folded, num_features=2, input_shape=[2]), inducing_space="input")
    for call, error, message in [
        (lambda: DKLBN(extractor, inducing_space="pixel"), ValueError, "inducing_space"),
        (lambda: DKLBN(twice, inducing_space="input"), ValueError, "input_shape"),
        (lambda: folded(x), ValueError, "one row per input"),
        (lambda: ExactDKLBN(x, x[:, :1], GaussianLikelihood(), extractor), ValueError, "as a vector"),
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
