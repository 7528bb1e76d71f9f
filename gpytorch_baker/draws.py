"""Modules that hold one random draw, and the rules for when it changes."""

import weakref
import zlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import settings
from ._checks import warn
from ._host import EXTRA_STATE, clear_caches

STATE_FORMAT = 1

_spent: "weakref.WeakSet[RandomModule]" = weakref.WeakSet()
_evaluating: "weakref.WeakSet[RandomModule]" = weakref.WeakSet()
_step_hook: object | None = None


class RandomModule(nn.Module):
    """A module whose output depends on a draw that stays fixed between calls.

    :func:`redraw` and :func:`~gpytorch_baker.freeze` find these in any model. Their ``state_dict`` carries a format
    version, a checksum of the options that give the tensors their meaning, and the integers named in ``_counters``.
    """

    _counters: tuple[str, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        self._format = STATE_FORMAT
        self._held = False
        self._warned: set[str] = set()
        _evaluating.clear()

    @property
    def is_random(self) -> bool:
        """Whether two draws differ."""
        return True

    @property
    def max_draws(self) -> int | None:
        """How many different draws there are, if they are stored rather than sampled."""
        return None

    def redraw(self, seed: int, index: int | None = None) -> None:
        """Move to another draw: a sampled one made from ``seed``, or the stored one at ``index`` (default: next)."""
        raise NotImplementedError

    def hold(self) -> None:
        """Declare this module part of a private copy whose weights will not change. Raise if it cannot predict."""
        self._held = True

    def end_draw(self) -> None:
        """Called once an optimizer has stepped after :meth:`spend`."""

    def spend(self) -> None:
        """Note that the current draw has gone into a gradient, so that the next optimizer step ends it."""
        global _step_hook
        if settings.auto_redraw.on():
            if _step_hook is None:
                _step_hook = register_optimizer_step_post_hook(_end_spent_draws)
            _spent.add(self)

    def train(self, mode: bool = True) -> Any:
        if not mode and not self._held:
            _evaluating.add(self)
        return super().train(mode)

    def warn_once(self, topic: str, message: str, peers: "weakref.WeakSet[RandomModule] | None" = None) -> None:
        """Warn about ``topic`` once for this module and its ``peers`` together."""
        if topic not in self._warned:
            for module in (self, *(peers or ())):
                module._warned.add(topic)
            warn(message)

    def warn_of_single_draw(self) -> None:
        # A module cannot see its model, so those that went into eval mode together stand in for it.
        if not self._held:
            self.warn_once(
                "single draw",
                "In eval mode a model with random weights gives one draw, which is less accurate than the mixture "
                "and understates the variance. Use gpytorch_baker.predict(model, x, likelihood) to average over draws.",
                _evaluating,
            )

    def _options(self) -> str:
        """The constructor's options that change the meaning of the stored tensors. Part of the stored format."""
        return ""

    def get_extra_state(self) -> Tensor:
        counters = [int(getattr(self, name)) for name in self._counters]
        return torch.tensor([STATE_FORMAT, zlib.crc32(self._options().encode()), *counters], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        for name, value in zip(self._counters, state[2:].tolist(), strict=True):
            setattr(self, name, value)
        _spent.discard(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state = state_dict.get(prefix + EXTRA_STATE)
        if state is not None:
            check_format(int(state[0]))
            if state[1] != self.get_extra_state()[1]:
                raise RuntimeError(
                    f"The state of '{prefix[:-1] or type(self).__name__}' was saved with other options than this "
                    f"model's ({self._options()}). Build the model as it was built then."
                )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state["_format"])
        super().__setstate__(state)


def check_format(version: int) -> None:
    if version > STATE_FORMAT:
        raise RuntimeError(
            f"This state has format {version}, and this gpytorch_baker reads formats up to {STATE_FORMAT}. Upgrade it."
        )


def _end_spent_draws(*_: Any) -> None:
    try:
        if settings.auto_redraw.on():
            for module in list(_spent):
                module.end_draw()
    finally:
        _spent.clear()


def hold(model: nn.Module) -> None:
    """Declare ``model`` a private copy whose weights will not change. Raise if it cannot predict."""
    for module in random_modules(model):
        module.hold()


def stored_draws(model: nn.Module) -> int | None:
    """How many different draws ``model`` has, if some are stored rather than sampled."""
    return min((module.max_draws for module in random_modules(model) if module.max_draws is not None), default=None)


def random_modules(model: nn.Module) -> list[RandomModule]:
    """The distinct modules in ``model`` that hold a draw."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a model (a torch.nn.Module), but got {type(model).__name__}.")
    return [module for module in model.modules() if isinstance(module, RandomModule) and module.is_random]


def new_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


def redraw(model: nn.Module) -> None:
    """Give every random module in ``model`` a new draw, and clear the caches that depend on the old one.

    Loops that use a :mod:`torch.optim` optimizer need not call this. Frequencies are seeded from the global generator;
    batch-norm statistics move on to the next stored set.

    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> kernel, x = BaKerKernel(2), torch.randn(5, 2)
    >>> before = kernel.features(x)
    >>> redraw(kernel)
    >>> torch.equal(kernel.features(x), before)
    False
    """
    for module in random_modules(model):
        module.redraw(new_seed())
        _spent.discard(module)
    clear_caches(model)
