"""``BatchNormExtractor`` on other people's networks: the fast path, frozen layers, spectral bounds and autocast."""

import copy
import pickle
from unittest import mock

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gpytorch_baker import freeze, initialize_from_data, predict, redraw
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics, stacked

from ..cases.dklbn import CASES
from ..helpers import perturb, single_draws, skip_failed_download, toy, train

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def plain_draws(extractor, x):
    """Eval mode's own path, one stored draw after another."""
    extractor, draws = copy.deepcopy(extractor).eval(), []
    for _ in range(extractor.num_draws):
        draws.append(extractor(x))
        redraw(extractor)
    return torch.stack(draws)


def refitted(network, batch):
    """A copy whose running statistics torch itself has taken from one batch, less its correction of the variance."""
    network = copy.deepcopy(network).eval()

    def remove_correction(layer, args, _):
        layer.running_var *= 1 - layer.num_features / args[0].numel()

    layers = [layer for layer in network.modules() if isinstance(layer, NORMS)]
    hooks = [layer.register_forward_hook(remove_correction) for layer in layers]
    for layer in layers:
        layer.training, layer.momentum = True, 1.0
    with torch.no_grad():
        network(batch)
    for hook in hooks:
        hook.remove()
    return network.eval()


def chain(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(3))


CHAINS = {
    "conv": (lambda: BatchNormExtractor.conv((2, 7, 6), num_features=3).network, (2, 7, 6)),
    "mlp": (lambda: BatchNormExtractor.mlp(4, num_features=3).network, (4,)),
    "norm first, padded pooling": (lambda: chain(nn.BatchNorm2d(5), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2)), (5, 6, 6)),
    "not monotonic": (lambda: chain(nn.Conv2d(1, 5, 2), nn.BatchNorm2d(5), nn.GELU(), nn.MaxPool2d(2)), (1, 5, 5)),
    "pooling across channels": (lambda: chain(nn.BatchNorm1d(4), nn.MaxPool2d(2)), (4, 6)),
    "nested, 1d": (lambda: chain(nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.ReLU(True)), nn.Dropout()), (2, 5)),
    "3d": (lambda: chain(nn.Conv3d(1, 4, 2), nn.BatchNorm3d(4), nn.MaxPool3d(2), nn.BatchNorm3d(4)), (1, 3, 5, 3)),
}


@single_draws
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("chunk_size", [1, 8000, 2**21])
def test_the_fast_path_equals_the_plain_one(name, chunk_size):
    make, shape = CHAINS[name]
    network, x = make().double(), torch.randn(40, *shape).double()
    network(x)
    extractor = BatchNormExtractor(perturb(network, 1.0), num_features=3, num_draws=5)  # some scales turn negative
    collect_statistics(extractor, x, batch_size=8)
    fast = freeze(DKLBN(extractor, 2)).model.extractor
    x = x[:7].requires_grad_()
    with mock.patch.object(stacked, "CHUNK_SIZE", chunk_size), mock.patch("torch.batch_norm", side_effect=KeyError):
        features = fast.first_draws(x, 5)
        assert_close(predict(extractor, x, num_draws=3).draw_means, features[:3])
    expected = plain_draws(extractor, x)
    assert_close(features, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (features, expected)))


@single_draws
def test_hooks_and_subclasses_take_the_plain_path():
    class Doubled(nn.BatchNorm1d):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked, x = nn.BatchNorm1d(2), torch.randn(100, 2)
    hooked.register_forward_hook(lambda layer, args, output: output + 1)
    for layer in (Doubled(2), hooked):
        extractor = BatchNormExtractor(nn.Sequential(layer), num_features=2, num_draws=3)
        collect_statistics(extractor, x)
        assert_close(predict(extractor, x).draw_means, plain_draws(extractor, x))


@single_draws
def test_a_hook_on_the_extractor_is_not_skipped():
    model, x = perturb(DKLBN(BatchNormExtractor.mlp(2, num_features=2, num_draws=2), 4)), torch.randn(100, 2)
    initialize_from_data(model, x)
    model.extractor.register_forward_hook(lambda module, args, output: -output)
    collect_statistics(perturb(model), x)
    assert_close(predict(model, x).draw_means[0], model.eval()(x).mean, rtol=1e-3, atol=1e-4)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.conv, self.norm = nn.Embedding(9, 4), nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6)
        self.gru = nn.GRU(6, 5, batch_first=True)

    def forward(self, tokens):
        return self.gru(self.norm(self.conv(self.embedding(tokens).mT)).relu().mT)[1][0]


def resnet():
    return pytest.importorskip("torchvision").models.resnet18(num_classes=5), torch.rand(16, 3, 32, 32)


def pretrained():
    timm = pytest.importorskip("timm")
    try:
        network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=5)
    except Exception as error:  # the hub's client has many ways to fail
        skip_failed_download(f"timm could not download resnet18.a1_in1k: {error}")
    return network.eval(), torch.rand(16, 3, 32, 32)


def fused():
    norm = pytest.importorskip("timm.layers").BatchNormAct2d(5, act_layer=nn.SiLU)
    return nn.Sequential(nn.Conv2d(1, 5, 3), norm, nn.MaxPool2d(4), nn.Flatten()), torch.rand(16, 1, 6, 6)


@pytest.mark.parametrize("make", [resnet, pretrained, fused, lambda: (Tagger(), torch.randint(9, (16, 7)))])
def test_a_backbone_trains_and_predicts_as_a_refitted_copy(make):
    (network, x), y = make(), torch.randn(16)
    model = DKLBN(BatchNormExtractor(network, num_features=5, num_draws=2), 4)
    initialize_from_data(model, x, y)
    elbo, first = VariationalELBO(GaussianLikelihood(), model, 16), next(network.parameters())
    before = first.detach().clone()
    train(lambda: elbo(model(x), y), elbo, 1, optimizer=torch.optim.SGD(elbo.parameters(), lr=1e-2))
    assert not torch.equal(first, before)
    collect_statistics(model, torch.utils.data.DataLoader(x, batch_sampler=torch.arange(len(x)).split(8)))
    prediction = predict(model, x[:3])
    assert model.extractor.drawn.all()
    for k, batch in enumerate(x.split(8)):
        features = refitted(network, batch)(x[:3])
        expected = model.eval().variational_strategy(features)
        assert_close(prediction.draw_means[k], expected.mean, rtol=1e-3, atol=1e-5)
        assert_close(prediction.draw_variances[k], expected.variance, rtol=1e-3, atol=1e-5)
        assert_close(predict(model.extractor, x[:3]).draw_means[k], features, rtol=1e-3, atol=1e-3)


def two_norms():
    network = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2), nn.BatchNorm1d(2))
    network[1].running_mean += 0.5
    return network


def frozen_model(when):
    network = two_norms()
    if when == "before":
        network[1].eval()
    if when == "pretrained":
        network.eval()[1].requires_grad_(False)
    model = DKLBN(BatchNormExtractor(network, num_features=2, num_draws=4), 4)
    if when == "after":
        network[1].eval()
    if when in ("loaded", "loaded in eval mode"):
        model.train(when == "loaded").load_state_dict(frozen_model("after").state_dict())
    if when == "loaded over":
        network[1].eval()
        model.eval().load_state_dict(frozen_model("never").state_dict())
    return pickle.loads(pickle.dumps(frozen_model("after"))) if when == "pickled" else model


@pytest.mark.parametrize(
    "when", ["before", "pretrained", "after", "loaded", "loaded in eval mode", "loaded over", "pickled"]
)
def test_a_frozen_layer_stays_frozen_and_is_not_drawn(when):
    model, (x, y) = frozen_model(when), toy(100)
    network = model.extractor.network
    initialize_from_data(model, x, y)
    for _ in range(2):
        train(lambda: model.train()(x).mean, model, 1)
        collect_statistics(model.eval(), x)
    assert network[1].running_mean.tolist() == [0.5] * 3
    assert [network[1].num_batches_tracked, network[4].num_batches_tracked] == [0, 4]  # 2 passes to start, 2 steps
    assert (model.extractor.means[:, :3] == 0.5).all()
    assert (model.extractor.means[:, 3:].std(0) > 0).all()
    fresh = frozen_model("never")
    fresh.load_state_dict(model.state_dict())
    assert_close(predict(fresh, x).draw_means, predict(model, x).draw_means, rtol=0, atol=0)


def test_freezing_or_thawing_makes_the_statistics_stale():
    model, x = frozen_model("never"), torch.randn(100, 2)
    layer = model.extractor.network[1]
    for change, is_drawn in ((layer.eval, False), (layer.running_var.sigmoid_, False), (layer.train, True)):
        collect_statistics(model, x)
        change()
        with pytest.raises(RuntimeError, match="stale"):
            predict(model, x)
        assert model.eval().train().extractor.drawn.tolist() == [is_drawn, True]


def test_fixed_weights_or_a_look_in_eval_mode_freeze_nothing():
    model = frozen_model("never")
    model.extractor.network.eval()
    model.train().extractor.network[1].requires_grad_(False)
    assert all(module.training for module in model.eval().train().modules())


def operator_norm(function, shape):
    jacobian = torch.autograd.functional.jacobian(function, torch.zeros(1, *shape), vectorize=True)
    return torch.linalg.matrix_norm(jacobian.reshape(-1, torch.Size(shape).numel()), 2).item()


@single_draws
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(6, 4), (6,)),
        (lambda: nn.Conv1d(2, 4, 3, dilation=2, groups=2), (2, 9)),
        (lambda: nn.Conv2d(2, 3, 3, padding=1), (2, 6, 6)),
        (lambda: nn.Conv2d(2, 3, 3, stride=2), (2, 6, 6)),
    ],
)
@pytest.mark.parametrize("gain", [0.1, 30.0])
def test_the_spectral_bound_against_the_dense_jacobian(layer, shape, gain):
    layer, x = layer(), torch.randn(100, *shape)
    size = layer(x)[0].numel()
    network = nn.Sequential(layer, nn.Flatten(), nn.BatchNorm1d(size).eval(), nn.Unflatten(1, (1, size)), nn.Flatten())
    extractor = BatchNormExtractor(network, num_features=size, num_draws=1, input_shape=shape, spectral_bound=2.0)
    layer.weight.data = gain * torch.randn_like(layer.weight)  # the estimate must follow the weights in training
    train(lambda: extractor(x[:2]), extractor, 60, lr=1e-5)
    with pytest.warns(UserWarning, match="frozen"):
        collect_statistics(extractor, x)
    expected = min(operator_norm(layer, shape), 2.0)
    assert (expected == 2.0) == (gain > 1)
    assert operator_norm(extractor.eval(), shape) == pytest.approx(expected, rel=0.02)
    assert_close(predict(extractor, x).mean, extractor(x))


def test_the_spectral_bound_covers_batch_norm():
    x = torch.tensor([0.01, 1.0]) * torch.randn(4000, 2)
    extractor = BatchNormExtractor(nn.BatchNorm1d(2, momentum=1.0), num_features=2, spectral_bound=3.0)
    train(lambda: extractor(x), extractor, 1, lr=1e-5)
    assert_close(extractor(x).std(0) / x.std(0), torch.tensor([3.0, 0.0316]), rtol=0.06, atol=0)


def test_bad_spectral_bounds():
    network = nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2, affine=False), nn.Flatten())
    for call, message in [
        (lambda: BatchNormExtractor.mlp(2, spectral_bound=0), "positive number"),
        (lambda: BatchNormExtractor.mlp(2, spectral_bound=True), "positive number"),
        (lambda: BatchNormExtractor(network, num_features=2, spectral_bound=1), "Pass input_shape"),
        (lambda: BatchNormExtractor(network, num_features=2, spectral_bound=1, input_shape=(1, 1)), "affine=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="other options"):
        BatchNormExtractor.mlp(2, spectral_bound=1).load_state_dict(
            BatchNormExtractor.mlp(2, spectral_bound=2).state_dict()
        )


class LowPrecisionProducts(TorchDispatchMode):
    """Counts the matrix products and convolutions in bfloat16."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_product = any(name in function.__name__ for name in ("mm", "conv", "linear", "matmul", "mv", "dot"))
        self.count += is_product and isinstance(result, torch.Tensor) and result.dtype == torch.bfloat16
        return result


@single_draws
@pytest.mark.parametrize("name", [name for name in CASES if "dklbn" in name])
def test_under_autocast_only_the_backbone_runs_in_low_precision(name):
    case = CASES[name]().fit()
    expected = predict(case.model, case.x, case.likelihood)

    def count(action):
        with torch.autocast("cpu", torch.bfloat16), LowPrecisionProducts() as products:
            return action(), products.count

    with gpytorch.settings.max_cholesky_size(0):  # conjugate gradients multiply
        objective, products = count(case.objective)
    assert products == 2  # the backbone's two layers
    objective.backward()
    assert objective.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in case.model.extractor.parameters())

    frozen = freeze(case.collect().model, case.likelihood)
    prediction, products = count(lambda: frozen.predict(case.x))
    assert products == count(lambda: frozen.model.extractor.first_draws(case.x, 4))[1] > 0
    assert prediction.variance.dtype == torch.float32
    assert_close(prediction.mean, expected.mean, rtol=0.05, atol=0.05)
    assert count(lambda: case.model.eval()(case.x[:3]).variance)[1] == (4 if "exact" in name else 2)


def test_gradient_accumulation():
    """Two halves, each with its own statistics, share one draw of the frequencies and count the KL once."""
    case = CASES["dklbn, baker head"]().fit()
    halves = list(zip(case.x.chunk(2), case.y.chunk(2), strict=True))
    case.both.zero_grad()
    for x, y in halves:
        (case.mll(case.model(x), y) / 2).backward()
    features = torch.cat([case.model.extractor(x) for x, _ in halves])
    whole = case.mll(case.model.variational_strategy(features), case.y)
    parameters = list(case.both.parameters())
    assert_close([p.grad for p in parameters], list(torch.autograd.grad(whole, parameters)), rtol=1e-3, atol=1e-4)
