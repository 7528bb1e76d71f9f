"""The seven invariants, over every entry of ``cases/``."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gpytorch_baker import freeze, kl_divergence, predict, redraw
from gpytorch_baker.bridge import bridges
from gpytorch_baker.draws import random_modules

from ..cases import CASES
from ..cases.common import D, exact, svgp, variational
from ..cases.kernels import FEATURE_KERNELS, KERNELS
from ..helpers import our_warnings, recording_draws, single_draws, train, unchanged

TEST_X = torch.randn(7, D, generator=torch.Generator().manual_seed(2))


def is_variant(name):
    """Whether the case differs from another only in an option of its kernel, or in that kernel's place."""
    model, _, kernel = name.partition(", ")
    in_both = ("scaled", "warped", "expected")
    in_exact = ("point", "gumbel", "deep", "active dims", "rbf + baker", "used twice", "no bridge")
    return model in ("exact", "svgp") and kernel in KERNELS and kernel not in in_both + in_exact * (model == "exact")


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * is_variant(name)) for name in CASES])
def make(request):
    return CASES[request.param]


def moments(model, x=TEST_X, **options):
    prediction = predict(model, x, **{"num_draws": 3, **options})
    return prediction.draw_means, prediction.draw_variances


def single_draw(model):
    output = model(TEST_X)
    return (output,) if isinstance(output, torch.Tensor) else (output.mean, output.variance)


def test_1_one_draw_per_step(make):
    case = make().fit(0)
    optimizer = torch.optim.Adam(case.both.parameters())
    steps = []
    for _ in range(3):
        with recording_draws(case.model) as logs:
            train(case.objective, case.both, 1, optimizer=optimizer)
        assert all(len(set(log)) == 1 for log in logs)
        steps.append([log[0] for log in logs])
    assert all(len(set(draws)) == 3 for draws in zip(*steps, strict=True))


def test_2_the_kl_counts_once(make):
    case = make().fit()
    case.both.double()
    case.x, case.y = case.x.double(), case.y.double() if case.y.is_floating_point() else case.y

    def objective():
        torch.manual_seed(0)
        return case.objective()

    expected = case.kl_factor * sum(bridge.kl_weight * bridge.kl_divergence().sum() for bridge in bridges(case.model))
    assert_close(case.kl_factor * kl_divergence(case.model), expected + torch.zeros((), dtype=torch.float64))
    first, second = objective(), objective()
    for bridge in bridges(case.model):
        bridge.kl_weight = 0
    assert_close(first, second)
    assert_close(objective() - first, expected + torch.zeros_like(first))


def test_2_a_normal_fit_does_not_warn(make):
    with our_warnings() as messages:
        case = make().fit()
        predict(case.model, TEST_X, case.likelihood, num_draws=2)
    assert messages == []


def test_3_a_prediction_depends_on_its_own_input_only(make):
    case = make().fit()
    frozen = freeze(case.model, case.likelihood, num_draws=3)
    whole = frozen.predict(TEST_X)
    for other, rows in (
        (frozen.predict(torch.cat([TEST_X, 50 + TEST_X])), slice(7)),
        (frozen.predict(TEST_X.flip(0)), list(range(6, -1, -1))),
        (frozen.predict(TEST_X, batch_size=1), slice(None)),
        (frozen.predict(TEST_X, batch_size=3), slice(None)),
    ):
        assert_close(other.draw_means[:, rows], whole.draw_means, rtol=1e-3, atol=2e-4)
        assert_close(other.draw_variances[:, rows], whole.draw_variances, rtol=1e-3, atol=2e-4)
    assert frozen.predict(TEST_X[:0]).mean.shape == (0, *whole.mean.shape[1:])
    assert_close(
        frozen.predict(case.x[:1]).log_prob(case.y[:1]),
        frozen.predict(case.x).log_prob(case.y)[:1],
        rtol=1e-3,
        atol=1e-3,
    )


@single_draws
@pytest.mark.parametrize("training", [True, False])
def test_4_predict_and_freeze_leave_no_trace(make, training):
    case = make().fit()
    case.objective() if training else single_draw(case.both.eval()[0])  # fills the caches

    def trace():
        caches = [
            (id(m.__dict__.get("prediction_strategy")), list(m.__dict__.get("_memoize_cache", ()))) for m in modules
        ]
        flags = [parameter.requires_grad for parameter in case.both.parameters()]
        return [module.training for module in modules], caches, flags, torch.get_rng_state().tolist()

    modules = list(case.both.modules())
    before = trace()
    with unchanged(case.both):
        predict(case.model, TEST_X, case.likelihood, num_draws=2).log_prob(case.y[:7])
        freeze(case.model, case.likelihood, num_draws=2).double()
        with mock.patch.object(type(case.model), "forward", side_effect=KeyError), pytest.raises(KeyError):
            predict(case.model, TEST_X, num_draws=2)
    assert trace() == before


def test_5_eval_mode_is_deterministic(make):
    case = make().fit()
    is_random = bool(random_modules(case.model))
    with our_warnings() as messages:
        first = single_draw(case.model.eval())
        torch.optim.SGD(case.model.parameters(), lr=0.0).step()
        assert_close(single_draw(case.model), first, rtol=0, atol=0)
    assert len(messages) == is_random
    assert all("predict" in message for message in messages)

    with our_warnings():
        redraw(case.model)
        after = single_draw(case.model)
        assert torch.equal(after[0], first[0]) != is_random
        assert_close(single_draw(case.model.train().eval()), after)  # no cache of the old draw was left

    means = moments(case.model, seed=1)[0]
    redraw(case.model)
    assert_close(moments(case.model, seed=1)[0], means, rtol=0, atol=0)
    assert torch.equal(means[0], means[1]) != is_random
    has_frequencies = any(bridge.is_random for bridge in bridges(case.model))
    assert torch.equal(moments(case.model, seed=2)[0], means) != has_frequencies


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@single_draws
def test_6_state_survives(make):
    case = make()
    keys = {name: value.shape for name, value in case.both.state_dict().items()}
    case.fit().both.eval()
    assert {name: value.shape for name, value in case.both.state_dict().items()} == keys

    fresh = make()
    fresh.both.load_state_dict(saved(case.both.state_dict()))
    copies = [fresh.model.eval(), copy.deepcopy(case.model).eval(), pickle.loads(pickle.dumps(case.model))]
    for model in copies:
        assert_close(moments(model), moments(case.model), rtol=0, atol=0)
        assert_close(single_draw(model), single_draw(case.model), rtol=0, atol=0)
    precise = moments(fresh.model.double(), TEST_X.double())
    assert precise[0].dtype == torch.float64
    assert_close(precise, moments(case.model), check_dtype=False, rtol=0.02, atol=0.02)  # the jitter differs

    frozen = freeze(case.model, num_draws=2)
    assert_close(pickle.loads(pickle.dumps(frozen))(TEST_X), frozen(TEST_X), rtol=0, atol=0)


def test_6_resumed_training_equals_training_never_stopped(make):
    case, resumed = make().fit(0), make()
    optimizers = [torch.optim.Adam(each.both.parameters(), lr=0.05) for each in (case, resumed)]
    train(case.objective, case.both, 2, optimizer=optimizers[0])
    resumed.both.load_state_dict(saved(case.both.state_dict()))
    optimizers[1].load_state_dict(saved(optimizers[0].state_dict()))
    for each, optimizer in zip((case, resumed), optimizers, strict=True):
        torch.manual_seed(5)  # for the softmax likelihood's samples
        train(each.objective, each.both, 3, optimizer=optimizer)
    assert_close(resumed.both.state_dict(), case.both.state_dict(), rtol=0, atol=0)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@single_draws
@pytest.mark.parametrize("name", FEATURE_KERNELS)
@pytest.mark.parametrize("kind", ["exact", "svgp"])
def test_7_low_rank_stays_low_rank(name, kind):
    n = 1000  # GPyTorch turns to conjugate gradients above 800
    case = exact(FEATURE_KERNELS[name](), n=n)
    if kind == "svgp":
        case, (x, y) = variational(svgp(FEATURE_KERNELS[name]())), (case.x, case.y)
        case.x, case.y = x, y
    case.fit(0)  # the start looks at a bounded number of rows
    with mock.patch("linear_operator.utils.linear_cg") as cg, LargestTensor() as largest:
        train(case.objective, case.both, 1)
        predict(case.model, case.x + 1, num_draws=2, batch_size=n)
        assert case.both.eval()[1](case.model(case.x + 1)).variance.shape == (n,)
    cg.assert_not_called()
    assert n < largest.size < n * n / 10


def test_frozen_is_differentiable(make):
    case = make().fit()
    frozen = freeze(case.model.double(), num_draws=2)
    x = TEST_X[:2].double().requires_grad_()
    assert torch.autograd.gradcheck(frozen, x, atol=1e-4, rtol=1e-3)
