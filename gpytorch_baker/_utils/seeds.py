"""Seeds, and the use of torch's global generator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .checks import check_count

_global_generator = threading.RLock()


def new_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


def generator_for(seed: int) -> torch.Generator:
    """A private generator. It is on the CPU, so that a seed gives the same numbers for every device."""
    return torch.Generator("cpu").manual_seed(check_count("seed", seed, minimum=0))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generator for a block, and restore it afterwards. Such blocks in several threads take turns.

    This is for running code that takes no generator, such as dropout in training. Prediction never uses it.
    """
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with _global_generator, torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        yield
