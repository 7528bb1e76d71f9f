"""Modules that hold one random draw."""

import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._utils.checks import warn
from .._utils.host import EXTRA_STATE, clear_caches, is_transformed, tables_of
from .._utils.seeds import generator_for, new_seed
from .._utils.upgrades import STATE_FORMAT, check_format
from . import clock

_evaluating: "weakref.WeakSet[RandomModule]" = weakref.WeakSet()


class Draw(NamedTuple):
    """The arguments of :meth:`RandomModule.redraw`."""

    seed: int
    position: int


class RandomModule(nn.Module):
    """A module whose output depends on a draw that stays fixed between calls.

    A subclass needs only :meth:`redraw`. Then :func:`~gpytorch_baker.predict`, ``MonteCarloObjective`` and the BoTorch
    models find it in any model, and average over its draws. To get a new draw after each optimizer step of a plain
    loop as well, call :meth:`mark_used` in ``forward``.

    Its ``state_dict`` carries a format version, a checksum of the options that give the tensors their meaning, and the
    integers named in ``_counters``.

    :cvar batches_draws: Whether :meth:`using` takes a whole :meth:`draw_set`, as a leading batch dimension.
    :ivar draws_per_step: The size of the last :class:`DrawSet` that was made of its own draws.
    :ivar is_trained: Whether it was trained or loaded since the last start from data.
    """

    batches_draws = is_trained = False
    draws_per_step = 1
    _original: "RandomModule | None" = None  # of a replica that nn.DataParallel has made
    _load_errors: Sequence[str] = ()
    _counters: tuple[str, ...] = ()
    _set_seed = 0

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

    def accelerate(self) -> None:
        """In a held copy, prepare whatever makes predictions faster."""

    def draw_set(self, num_draws: int, stream: int = 0) -> Any:
        """``num_draws`` draws, each for :meth:`using`. In training mode the set lasts for one optimizer step.

        :param stream: Differs between the modules of a model, so that equal modules get different draws.
        """
        generator = generator_for(new_seed(generator_for(self._set_seed if self.training else 0)) + stream)
        first = new_seed(generator) % self.max_draws if self.training and self.max_draws else 0
        indices = [(first + k) % (self.max_draws or num_draws) for k in range(num_draws)]
        return [Draw(new_seed(generator), index) for index in indices]

    def stratified_draws(self, num_draws: int, seed: int) -> Any:
        """Draws for :meth:`set_draw` that cover the distribution more evenly than independent ones, or None."""
        return None

    @contextmanager
    def using(self, draw: Any) -> Iterator[None]:
        """Within a block, take one draw of a :meth:`draw_set` in the place of the current one."""
        parts = [table for module in self.modules() for table in tables_of(module)]
        before = [dict(table) for table in parts]
        self.set_draw(draw)
        changed = [
            (table, name, value)
            for table, old in zip(parts, before, strict=True)
            for name, value in old.items()
            if table[name] is not value
        ]
        try:
            yield
        finally:
            for table, name, value in changed:
                table[name] = value

    def set_draw(self, draw: Any) -> None:
        """Make a draw of a :meth:`draw_set` the current one, without writing into a tensor that a copy may share."""
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, buffer.clone())
        self.redraw(*draw)

    def refresh(self) -> None:
        """Make a draw that :meth:`end_draw` has put off."""

    def end_draw(self) -> None:
        """Called when an optimizer that trains the model has stepped, if the draw was used. Moves to the next one."""
        self._set_seed += 1
        if self.training and self.is_random:
            self.redraw(new_seed())

    def mark_used(self, output: Tensor | None = None) -> None:
        """Note that the current draw goes into a gradient, so that the next optimizer step ends it.

        :param output: A result of the draw. Its gradients tell the optimizers that train the model from any others.
        """
        if self.training and torch.is_grad_enabled() and not is_transformed():
            clock.watch(self if self._original is None else self._original, output)

    def note_training(self, output: Tensor | None = None) -> None:
        """Count as trained, and no longer as half loaded: at once, or when a gradient reaches ``output``."""
        if output is None:
            self.is_trained, self._load_errors = True, ()
        elif self.training and output.requires_grad and (self._load_errors or not self.is_trained):
            output.register_hook(lambda _: self.note_training())

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        vars(replica)["_original"] = self
        return replica

    def train(self, mode: bool = True) -> Any:
        if not mode and not self._held:
            _evaluating.add(self)
        return super().train(mode)

    def warn_once(self, topic: str, message: str, peers: Iterable["RandomModule"] | None = None) -> None:
        """Warn about ``topic`` once for this module and its ``peers`` together."""
        if topic not in self._warned:
            for module in (self, *(peers or ())):
                module.silence(topic)
            warn(message)

    def silence(self, topic: str) -> None:
        """Never warn about ``topic``."""
        self._warned.add(topic)

    def warn_of_single_draw(self) -> None:
        # A module cannot see its model. To warn once for a model, warn once for the modules that are in eval mode.
        if not self._held:
            self.check_load()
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
        clock.forget(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        # torch fills this list until the whole load has ended, and raises if it is not empty then.
        errors = self._load_errors = args[-1]
        try:
            self._check_extra_state(state_dict.get(prefix + EXTRA_STATE), prefix[:-1] or type(self).__name__)
        except RuntimeError as error:
            if prefix:  # other parts of the model may have loaded already
                errors.append(str(error))
            raise
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.is_trained = True

    def _check_extra_state(self, state: Tensor | None, name: str) -> None:
        if state is None:
            return
        own = self.get_extra_state()
        if state.dtype == own.dtype and state.dim() == 1 and len(state):
            check_format(int(state[0]))
        if (state.dtype, state.shape) != (own.dtype, own.shape):
            raise RuntimeError(
                f"Cannot load '{name}': its {EXTRA_STATE} must be {len(own)} integers, but was cut short or converted. "
                "Convert only the floating-point tensors of a state_dict."
            )
        if state[1] != own[1]:
            raise RuntimeError(
                f"The state of '{name}' was saved with other options than this model's ({self._options()}). Build the "
                "model as it was built then."
            )

    def check_load(self) -> None:
        """Raise if the last ``load_state_dict`` failed, and the model has not been trained or started anew since."""
        if self._load_errors:
            raise RuntimeError(
                "The last load_state_dict failed part of the way, so the model may mix two states. Load a state that "
                f"fits, or pass strict=False if keys are missing on purpose. It failed with: {self._load_errors[0]}"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state["_format"])
        super().__setstate__(state)


def random_modules(model: nn.Module) -> list[RandomModule]:
    """The distinct modules in ``model`` that hold a draw."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a model (a torch.nn.Module), but got {type(model).__name__}.")
    return [module for module in model.modules() if isinstance(module, RandomModule) and module.is_random]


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
        module.redraw(seed := new_seed())
        module._set_seed = seed
        clock.forget(module)
    clear_caches(model)
