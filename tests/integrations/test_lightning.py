"""The module in ``docs/training.md``, under a real ``Trainer``."""

import copy
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_baker import predict
from gpytorch_baker.bridge import bridges
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BatchNormExtractor

from ..helpers import recording_draws

pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("error::gpytorch_baker.settings.BaKerWarning")


@pytest.fixture
def page(tmp_path, monkeypatch):
    """What the page defines before it trains."""
    monkeypatch.chdir(tmp_path)
    text, namespace = (
        (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8"),
        {"__name__": "docs"},
    )
    exec("\n".join(re.findall(r"```python\n(.*?)```", text.partition("## Lightning")[2], re.DOTALL)[:2]), namespace)
    return SimpleNamespace(**namespace)


def classifier(page):
    """Both kinds of draw, a spectral bound, and a likelihood that samples from the global generator."""
    labels = (page.x[:, :2] > 0).sum(-1)
    page.train = DataLoader(TensorDataset(page.x[:96], labels[:96]), 32, shuffle=True)
    page.validation = DataLoader(TensorDataset(page.x[96:], labels[96:]), 32)
    extractor = BatchNormExtractor.mlp(3, num_features=2, widths=[8], num_draws=4, spectral_bound=0.9)
    model = DKLBN(extractor, 6, num_outputs=3, kernel=BaKerKernel(2, num_pairs=4))
    return page.LitGP(model, SoftmaxLikelihood(3, 3), page.x[:96], labels[:96])


MODELS = {"baker": lambda page: page.baker(), "dklbn": lambda page: page.dklbn(), "classifier": classifier}


def assert_same_state(module, state):
    assert_close(dict(module.state_dict()), dict(state), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_resumed_run_equals_the_run_that_never_stopped(page, name):
    torch.manual_seed(1)
    whole, trainer = MODELS[name](page), page.trainer(3)
    trainer.fit(whole, page.train, page.validation)
    Path("checkpoints").rename("whole")

    torch.manual_seed(1)
    stopped = MODELS[name](page)
    page.trainer(1).fit(stopped, page.train, page.validation)
    assert not any(map(torch.equal, list(stopped.parameters())[:2], whole.parameters()))

    torch.manual_seed(2)
    resumed, later = MODELS[name](page), page.trainer(3)
    later.fit(resumed, page.train, page.validation, ckpt_path="checkpoints/epoch=0.ckpt")
    assert_same_state(resumed, whole.state_dict())
    assert later.callback_metrics["nll"] == trainer.callback_metrics["nll"]


@pytest.mark.parametrize("num_batches", [1, 3])
def test_one_draw_per_step_and_the_kl_once(page, num_batches):
    """Against a plain loop that adds the KL by hand to a model whose objective leaves it out."""
    module, loader = page.baker(), DataLoader(page.train.dataset, 32)
    plain = copy.deepcopy(module.elbo)
    with recording_draws(module) as (draws,):
        page.trainer(2, accumulate_grad_batches=num_batches).fit(module, loader)
    assert len(set(draws)) == len(list(itertools.groupby(draws))) == 6 // num_batches

    (bridge,), optimizer = bridges(plain), torch.optim.Adam(plain.parameters(), lr=0.01)
    bridge.kl_weight, gradients = 0.0, {}
    for i, (x, y) in enumerate([*loader] * 2, 1):
        ((bridge.kl_divergence() / 96 - plain(plain.model(x), y)) / num_batches).backward()
        if i % num_batches == 0:
            optimizer.step()
            gradients = bridge.raw_scale.grad
            optimizer.zero_grad()
    assert_close(bridges(module)[0].raw_scale.grad, gradients, rtol=1e-2, atol=1e-4)  # Adam hides a factor on the KL
    assert_close(bridges(module)[0].loc, bridge.loc, rtol=0, atol=1e-3)


def test_validation_and_the_sanity_check_leave_training_alone(page):
    modules = [classifier(page)]
    modules.append(copy.deepcopy(modules[0]))
    # The loader has a generator of its own, since starting to iterate would otherwise advance the global one.
    validation = DataLoader(page.validation.dataset, 32, generator=torch.Generator())
    for module, loader in zip(modules, (validation, None), strict=True):
        torch.manual_seed(1)
        page.trainer(2).fit(module, page.train, loader)
    assert_same_state(modules[0], modules[1].state_dict())


def test_a_checkpoint_predicts_without_collecting(page):
    trained, loaded = page.dklbn(), page.dklbn()
    page.trainer(1).fit(trained, page.train)
    loaded.load_state_dict(torch.load("checkpoints/epoch=0.ckpt", weights_only=True)["state_dict"])
    assert torch.equal(*(predict(module.elbo.model, page.x).variance for module in (trained, loaded)))


def test_validating_in_inference_mode_leaves_a_model_that_can_resume(page):
    module = classifier(page)
    page.trainer(1).fit(module, page.train)
    (scores,) = page.trainer(1).validate(module, page.validation, verbose=False)
    x, y = page.validation.dataset.tensors
    expected = -predict(module.elbo.model, x, module.elbo.likelihood).log_prob(y).mean()
    assert scores["nll"] == pytest.approx(expected.item())
    assert not any(tensor.is_inference() for tensor in module.buffers())
    page.trainer(2).fit(module, page.train, ckpt_path="checkpoints/epoch=0.ckpt")
