"""Models as a GPyTorch user writes them, and small tools for the tests."""

import contextlib
import copy
import os
import re
import sys
import warnings
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.variational import CholeskyVariationalDistribution

from benchmarks import data
from gpytorch_baker.bridge import bridges
from gpytorch_baker.settings import BaKerWarning
from gpytorch_baker.variational import CopulaVariationalStrategy

single_draws = pytest.mark.filterwarnings("ignore:In eval mode:gpytorch_baker.settings.BaKerWarning")
without_kl = pytest.mark.filterwarnings("ignore:Random frequencies are being:gpytorch_baker.settings.BaKerWarning")


class Exact(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, likelihood=None, mean=None, extractor=None):
        super().__init__(x, y, likelihood or GaussianLikelihood())
        self.mean_module = mean or gpytorch.means.ConstantMean(batch_shape=kernel.batch_shape)
        self.covar_module = kernel
        self.extractor = extractor or torch.nn.Identity()

    def forward(self, x):
        x = self.extractor(x)
        is_multitask = isinstance(self.mean_module, gpytorch.means.MultitaskMean)
        family = MultitaskMultivariateNormal if is_multitask else MultivariateNormal
        return family(self.mean_module(x), self.covar_module(x))


class SVGP(gpytorch.models.ApproximateGP):
    def __init__(self, points, kernel, strategy=CopulaVariationalStrategy, batch_shape=(), wrap=None, **options):
        distribution = CholeskyVariationalDistribution(points.size(-2), batch_shape=torch.Size(batch_shape))
        base = strategy(self, points, distribution, **options)
        super().__init__(base if wrap is None else wrap(base))
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = kernel

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


def toy(n=40, d=2, dtype=torch.float32):
    x = torch.randn(n, d, dtype=dtype)
    return x, torch.sin(2 * x[:, 0]) + 0.1 * torch.randn(n, dtype=dtype)


def perturb(module, size=0.3):
    """Move the parameters off their symmetric starting values."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(size * torch.randn_like(parameter))
    return module


def train(objective, module, steps, lr=0.05, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(module.parameters(), lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        (-objective().sum()).backward()
        optimizer.step()


def fit(model, steps=5, lr=0.05):
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    train(lambda: mll(model(*model.train_inputs), model.train_targets), model, steps, lr)
    return model


@contextlib.contextmanager
def recording_draws(module):
    """Yields a list for each random bridge, of the noise that each of its calls has used."""
    logs = {bridge: [] for bridge in bridges(module) if bridge.is_random}
    for bridge, log in logs.items():

        def forward(*args, bridge=bridge, log=log, **kwargs):
            result = type(bridge).forward(bridge, *args, **kwargs)
            log.append(bridge.noise.sum().item())
            return result

        bridge.forward = forward
    try:
        yield list(logs.values())
    finally:
        for bridge in logs:
            del bridge.forward


@contextlib.contextmanager
def our_warnings():
    """Yields a list that holds this package's warnings once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is BaKerWarning]


@contextlib.contextmanager
def unchanged(module):
    before = copy.deepcopy(module.state_dict())
    yield
    torch.testing.assert_close(dict(module.state_dict()), dict(before), rtol=0, atol=0, equal_nan=True)


def assert_mean_near(samples, expected, sigmas=4.5, slack=0.0):
    """The mean over the first dimension lies within ``sigmas`` standard errors of ``expected``, in every entry."""
    error = samples.std(0) / len(samples) ** 0.5
    excess = (samples.mean(0) - expected).abs() - sigmas * error - slack
    assert excess.max() <= 1e-12, f"off by {excess.max():.3g} more than {sigmas} standard errors"


def dense_posterior(kernel, mean, x, y, noise, test_x):
    """Mean and covariance of a GP posterior by the textbook formula, in float64."""
    joint = kernel(torch.cat([x, test_x])).to_dense().double()
    n = len(x)
    solved = torch.linalg.solve(joint[:n, :n] + torch.diag(noise.double().expand(n)), joint[:n, n:])
    return mean + solved.T @ (y.double() - mean), joint[n:, n:] - joint[n:, :n] @ solved


def require_data(relative):
    try:
        data.locate(relative)
    except FileNotFoundError as error:
        if os.environ.get("GPYTORCH_BAKER_REQUIRE_DATA"):
            raise
        pytest.skip(str(error))


def skip_failed_download(message):
    """Skip the test, or fail it where the network is required."""
    is_required = os.environ.get("CI") or os.environ.get("GPYTORCH_BAKER_REQUIRE_NETWORK")
    (pytest.fail if is_required else pytest.skip)(message)


def documented_programs(root=Path(__file__).parents[1]):
    """For each page that has Python code, all of it as one program."""
    pages = [*sorted(root.glob("*.md")), *sorted(root.glob("docs/*.md"))]
    blocks = {
        page.stem: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL) for page in pages
    }
    return {name: "\n".join(code) for name, code in blocks.items() if code}


def require_python_for(code):
    if sys.version_info < (3, 11) and re.search(r"(?m)^(import|from) (gpytorch_baker\.)?botorch", code):
        pytest.skip("BoTorch needs Python 3.11.")
