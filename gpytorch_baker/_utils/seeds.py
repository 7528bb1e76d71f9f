"""Where random numbers come from.

By default that is torch's global generator. Within :func:`private_generator` this package takes them from one that
belongs to the calling thread, so that fits in several threads neither wait for each other nor disturb each other.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .checks import check_count

TAKE_A_GENERATOR = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "binomial", "multinomial", "poisson"),
    *("uniform_", "normal_", "cauchy_", "exponential_", "kaiming_uniform_", "_standard_gamma", "_sample_dirichlet"),
}

_private: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)
_global_generator = threading.RLock()


def new_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(2**62, (), generator=generator or _private.get(), device="cpu"))


def permutation(count: int) -> Tensor:
    return torch.randperm(count, generator=_private.get(), device="cpu")


def normal_like(x: Tensor) -> Tensor:
    if (generator := _private.get()) is None:
        return torch.randn_like(x)
    return torch.randn(x.shape, generator=generator, dtype=x.dtype, device="cpu").to(x.device)


def generator_for(seed: int) -> torch.Generator:
    """A new generator. It is on the CPU, so that a seed gives the same numbers for every device."""
    return torch.Generator("cpu").manual_seed(check_count("seed", seed, minimum=0))


@contextmanager
def private_generator(seed: int) -> Iterator[None]:
    """Within a block, and in this thread only, the functions above draw from a generator with this seed."""
    token = _private.set(generator_for(seed))
    try:
        yield
    finally:
        _private.reset(token)


class PassingGenerator(TorchFunctionMode):
    """Within a block, pass the private generator to torch's own draws on the CPU: a layer's start, or a sample.

    It slows every operation, so keep loops outside it.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.randn_like and not kwargs:
            return normal_like(*args)
        if getattr(func, "__name__", "") in TAKE_A_GENERATOR and kwargs.get("generator") is None:
            like = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)), None)
            if torch.device(kwargs.get("device") or ("cpu" if like is None else like.device)).type == "cpu":
                kwargs = kwargs | {"generator": _private.get()}
        return func(*args, **kwargs)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generator for a block, and restore it afterwards. Such blocks in several threads take turns.

    This is only for the user's own code, such as dropout or a dataset's augmentation, which takes no other generator.
    """
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with _global_generator, torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        yield
