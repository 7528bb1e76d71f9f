"""No hidden state changes a result: other optimizers, logging, threads, and forward passes that run again."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from gpytorch_baker import freeze, kl_divergence, predict
from gpytorch_baker.bridge import Bridge
from gpytorch_baker.draws import DrawSet
from gpytorch_baker.estimators import BaKerGPRegressor, BaKerNetRegressor, DKLBNRegressor
from gpytorch_baker.estimators.training import Training
from gpytorch_baker.mlls import MonteCarloObjective, NetworkELBO
from gpytorch_baker.nn import BaKerLinear, BatchNormExtractor, collect_statistics

from ..cases import CASES, networks
from ..cases.common import baker, exact, svgp, variational
from ..cases.extensions import EnsembleMean, Mask
from ..estimators.common import ALL, outputs, quick, table
from ..helpers import our_warnings, recording_draws, single_draws, toy, train, unchanged, without_kl

X = torch.randn(7, 2, generator=torch.Generator().manual_seed(2))


def step(case, optimizer):
    """The draw that one step has used."""
    with recording_draws(case.model) as logs:
        train(case.objective, case.both, 1, optimizer=optimizer)
    return logs[0][0]


@pytest.mark.parametrize("name", ["exact, scaled", "svgp, prior", "net, regression", "frozen kernel", "fixed layer"])
def test_two_models_that_train_in_turns_end_only_their_own_draws(name):
    make = CASES.get(name) or {
        "frozen kernel": lambda: exact(baker().requires_grad_(False)),
        "fixed layer": lambda: networks.network(networks.net(posterior="prior")),
    }.get(name)
    cases = [make().fit(0) for _ in range(2)]
    optimizers = [torch.optim.Adam(case.both.parameters()) for case in cases]
    step(cases[0], optimizers[0])
    with recording_draws(cases[0].model) as logs:
        cases[0].objective().backward()
        step(cases[1], optimizers[1])
        cases[0].objective().backward()
    optimizers[0].step()
    assert len(set(logs[0])) == 1 and step(cases[0], optimizers[0]) != logs[0][0]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_optimizer_of_the_other_parts_of_a_model_ends_its_draws(is_frozen):
    case = exact(baker().requires_grad_(not is_frozen))
    optimizer = torch.optim.Adam(case.likelihood.parameters())
    assert len({step(case, optimizer) for _ in range(4)}) >= 3  # it is unknown until it has stepped once


@pytest.mark.parametrize("name", ["svgp, baker", "stock independent", "independent, shared", "decoupled"])
def test_reading_any_kl_at_any_time_changes_no_objective(name):
    case = CASES[name]().fit()
    other = exact(baker())
    other.model.covar_module = case.model.covar_module if not case.model.covar_module.batch_shape else baker()

    def log():
        for module in case.model.modules():
            getattr(module, "kl_divergence", list)()
        for _, module, prior, closure, _ in case.model.named_priors():
            prior.log_prob(closure(module))
        kl_divergence(case.model)

    for each in (case, other):
        expected = each.objective()
        log()
        output = each.model(each.x)
        log()
        assert each.mll(output, each.y) == expected


def test_a_strategys_outside_extractor_still_counts_in_another_objective():
    extractor = networks.net(2, kl_weight=1.0)
    outside, inside = (
        variational(svgp(stock.RBFKernel(), extractor=extractor)),
        exact(stock.RBFKernel(), extractor=extractor),
    )
    expected = inside.objective()
    outside.objective()
    assert inside.objective() == expected


def global_state():
    kinds = [kind for kind in vars(gpytorch.settings).values() if isinstance(kind, type)]
    values = [
        (kind.on if hasattr(kind, "on") else kind.value)()
        for kind in kinds
        if hasattr(kind, "on") or hasattr(kind, "_global_value")
    ]
    return values, torch.get_rng_state().tolist()


def states_during(action, model):
    """The global state, and the tensors that ``model`` holds, at each call of a Python function named ``forward``."""
    seen = []

    def look(frame, event, _):
        if event == "call" and frame.f_code.co_name == "forward":
            seen.append((global_state(), [id(tensor) for tensor in model.buffers()]))

    expected = (global_state(), [id(tensor) for tensor in model.buffers()])
    sys.setprofile(look)
    try:
        action()
    finally:
        sys.setprofile(None)
    assert seen
    return [state == expected for state in seen]


@pytest.mark.parametrize(
    "name",
    [
        *("exact, active dims", "exact, warped baker", "exact, used twice", "exact, multitask", "svgp, warped"),
        *("stock lmc", "unwhitened", "weight space", "dklbn, frozen layer", "dklbn, net", "exact dklbn, tasks"),
        *("net, classes", "streaming"),
    ],
)
def test_prediction_borrows_nothing_while_it_runs(name):
    case = CASES[name]().fit(1)
    assert all(states_during(lambda: predict(case.model, DataLoader(X, 7), num_draws=1), case.model))
    frozen = freeze(case.model, case.likelihood, num_draws=2)
    assert all(states_during(lambda: (frozen.predict(X).log_prob(case.y[:7]), frozen.covariance(X)), frozen))


@single_draws
def test_gpytorchs_own_prediction_does_borrow():
    model = CASES["exact, scaled"]().model.eval()
    assert not all(states_during(lambda: model(X).variance, model))


def test_an_untrained_variational_model_takes_nothing_from_the_generator():
    for name in ("svgp, baker", "unwhitened", "decoupled"):
        model, before = CASES[name]().model, torch.get_rng_state()
        predict(model, X, num_draws=2)
        assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    "name", ["exact, active dims", "exact, inducing point kernel", "decoupled", "dklbn, frozen layer"]
)
def test_threads_share_a_frozen_model(name, frequent_switches):
    case = CASES[name]().fit(1)
    frozen, before = freeze(case.model, num_draws=3), global_state()
    expected = copy.deepcopy(frozen)(X)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(frozen, [X] * 12)), [expected] * 12)
    assert global_state() == before


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", [BaKerGPRegressor, BaKerNetRegressor, DKLBNRegressor])
def test_estimators_fit_and_answer_in_threads_as_they_do_in_turn(kind, frequent_switches):
    x, y = (part.numpy() for part in toy(30))

    def answers(seed):
        estimator = kind(max_steps=2, kl_weight=1.0, num_draws=2, random_state=seed).fit(x, y)
        return np.c_[np.transpose(estimator.predict(x, return_std=True)), estimator.sample_y(x, 2)]

    expected, before = [answers(seed) for seed in range(2)], global_state()
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_allclose(list(pool.map(answers, range(2))), expected, rtol=1e-6)
    assert global_state() == before


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", ALL)
def test_fits_run_side_by_side_and_leave_the_global_generator_alone(kind, monkeypatch):
    """Each step waits for that of the other fit, and draws from the global generator, which no fit may notice."""
    x, y = table(kind)
    expected = outputs(quick(kind).fit(x, y), x)
    meeting, numbers, note = threading.Barrier(2, timeout=60), [], Training.note

    def meet(*args):
        if meeting.wait() == 0:
            numbers.append(torch.rand(()))
        note(*args)

    monkeypatch.setattr(Training, "note", meet)
    torch.manual_seed(5)
    with ThreadPoolExecutor(2) as pool:
        fits = list(pool.map(lambda _: quick(kind).fit(x, y), range(2)))
    np.testing.assert_allclose([outputs(fit, x) for fit in fits], [expected] * 2, rtol=1e-6)
    last = torch.rand(())
    torch.manual_seed(5)
    assert len(numbers) > 2 and [*numbers, last] == [torch.rand(()) for _ in range(len(numbers) + 1)]


def test_another_threads_optimizer_leaves_a_frozen_modules_draw():
    bridge = Bridge((2, 2)).requires_grad_(False)
    before = bridge()
    thread = threading.Thread(target=torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step)
    thread.start()
    thread.join()
    assert torch.equal(bridge(), before)


def test_draws_come_from_the_cpus_generator_under_any_default_device():
    bridge = Bridge((2, 2))
    with torch.device("meta"):
        bridge.redraw(7)
    assert torch.equal(bridge.noise, torch.randn(2, 2, 2, generator=torch.Generator().manual_seed(7)))


class Checkpointed(nn.Sequential):
    use_reentrant = None

    def forward(self, x):
        if self.use_reentrant is None:
            return super().forward(x)
        return checkpoint(super().forward, x, use_reentrant=self.use_reentrant)


def several_draws(network, x, **options):
    return MonteCarloObjective(NetworkELBO(GaussianLikelihood(), network, 9, kl_weight=0.1), 3, **options)(
        x, x.detach()[:, 0]
    )


def stored_statistics(network, x):
    extractor = BatchNormExtractor(network, num_features=1, num_draws=3)
    collect_statistics(extractor, x.detach(), batch_size=3)
    return sum(freeze(extractor)(x))


REPEATED = {
    "draws in turn": (lambda: BaKerLinear(2, 2), several_draws),
    "parallel draws": (lambda: BaKerLinear(2, 2), lambda *args: several_draws(*args, parallel=True)),
    "low memory": (lambda: BaKerLinear(2, 2), lambda *args: several_draws(*args, low_memory=True)),
    "a user's draws": (lambda: Mask(2), several_draws),
    "spectral bound": (
        lambda: nn.BatchNorm1d(2),
        lambda network, x: BatchNormExtractor(network, num_features=1, spectral_bound=0.3)(x),
    ),
    "stored statistics": (lambda: nn.BatchNorm1d(2), stored_statistics),
}


@pytest.mark.parametrize(
    ("name", "use_reentrant"),
    [*((name, False) for name in REPEATED), ("draws in turn", True), ("spectral bound", True)],
)
def test_activation_checkpointing_keeps_the_gradients(name, use_reentrant):
    make, run = REPEATED[name]
    results = []
    for way in (None, use_reentrant):
        torch.manual_seed(0)
        network, x = Checkpointed(nn.Linear(2, 2), make(), nn.Tanh(), nn.Linear(2, 1)), X.clone().requires_grad_()
        network.use_reentrant, parameters = way, list(network.parameters())
        run(network, x).square().sum().backward()
        assert all(now is before for now, before in zip(network.parameters(), parameters, strict=True))
        results.append([x.grad, *(parameter.grad for parameter in parameters)])
    assert_close(*results)


@without_kl
def test_a_failed_backward_pass_leaves_the_current_draw():
    def fail(_):
        raise KeyError

    network = nn.Sequential(BaKerLinear(2, 1))
    before, x = network(X), X.clone().requires_grad_()
    x.register_hook(fail)
    with pytest.raises(KeyError):
        several_draws(network, x).backward()
    assert torch.equal(network(X), before)


def test_an_objective_averages_the_members_of_a_users_module():
    case = exact(stock.RBFKernel(), mean=EnsembleMean())
    ensemble, each = case.model.mean_module.ensemble, []
    for ensemble.member in range(3):
        each.append(case.objective())
    for options in ({}, {"low_memory": True}):
        values = (MonteCarloObjective(case.mll, 3, **options)(case.x, case.y), torch.stack(each).mean())
        assert_close(*([value, *torch.autograd.grad(value, ensemble.values, retain_graph=True)] for value in values))
    assert ensemble.member == 2
    with pytest.raises(ValueError, match="one draw at a time"):
        MonteCarloObjective(case.mll, 3, parallel=True)(case.x, case.y)

    before, objective = ensemble.values.detach().clone(), MonteCarloObjective(case.mll, 1)
    train(lambda: objective(case.x, case.y), objective, 20)
    assert (ensemble.values != before).all()


def test_a_users_sampled_draws_differ_and_last_for_one_step():
    network = nn.Sequential(Mask(2), Mask(2), nn.Linear(2, 1))
    objective = MonteCarloObjective(NetworkELBO(GaussianLikelihood(), network, 7), 2)
    with unchanged(network):
        masks = [layer.mask for replica in DrawSet(network, 2).copies() for layer in replica[:2]]
        assert len(torch.stack(masks).unique(dim=0)) == 4
        assert len(predict(network, X, num_draws=3).draw_means.unique(dim=0)) == 3
        value = objective(X, X[:, 0])
        value.backward()
    assert objective(X, X[:, 0]) == value
    torch.optim.SGD(network.parameters(), lr=0.0).step()
    assert objective(X, X[:, 0]) != value


def test_lbfgs_on_random_frequencies_warns():
    for posterior, count in (("full", 1), ("point", 0)):
        case = exact(baker(posterior=posterior) + baker(posterior=posterior))
        optimizer = torch.optim.LBFGS(case.both.parameters(), max_iter=1)
        with our_warnings() as messages:
            optimizer.step(lambda case=case: (loss := -case.objective(), loss.backward())[0])
        assert sum("L-BFGS" in message for message in messages) == count
