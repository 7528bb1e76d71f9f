"""Seeds every test and doctest."""

import gc
import os
import sys

import gpytorch
import pytest
import torch
from hypothesis import settings

from gpytorch_baker.draws import clock

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if sys.version_info < (3, 11):  # BoTorch cannot be installed
    collect_ignore_glob = ["tests/botorch/*", "gpytorch_baker/botorch/*"]


def pytest_addoption(parser):
    parser.addoption("--device", default="meta", help="where test_devices.py moves the models, such as cuda")


def pytest_collection_finish():
    gc.freeze()  # or each full collection searches all of torch's objects for cycles


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fresh_clock():
    """Until they are collected, the clock knows an earlier test's draws and optimizers, and touches their tensors."""
    clock._optimizers.clear()
    for module in clock.in_use():
        clock.forget(module)


@pytest.fixture(autouse=True)
def _stock_settings(request):
    """Importing BoTorch changes GPyTorch's settings for the whole process. Only its own tests should see that."""
    if "botorch" in request.node.nodeid:
        yield
        return
    with (
        gpytorch.settings.fast_computations(),
        gpytorch.settings.max_cholesky_size(800),
        gpytorch.settings.cholesky_max_tries(3),
    ):
        yield
