"""When a draw ends: at the next step of an optimizer that trains the model which used it.

A module cannot see its model, so it goes by the gradients. An optimizer trains the model if it holds a parameter
that the draw's output depends on, or one that the same backward pass differentiates. The second can be asked only of an
optimizer that has stepped before. No gradient reaches a frozen module. Unless an optimizer holds its parameters all the
same, any step in its thread ends its draw.

L-BFGS needs an objective that stays the same, so it leaves a set of draws as it is, if that is large enough to fit to.

Steps are seen through one process-wide hook, which is registered on first use.
"""

import threading
import weakref
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import settings
from .._utils.gradients import leaves_of
from .._utils.host import is_differentiated

MIN_FIXED_DRAWS = 8  # a fit to fewer does not carry over to other draws


class _Use(NamedTuple):
    """The thread that used a draw, and the ``id`` of each parameter that is known to be trained along with it."""

    thread: int
    parameters: frozenset[int]

    def is_ended_by(self, parameters: list[Tensor]) -> bool:
        if self.parameters:
            return not self.parameters.isdisjoint(map(id, parameters))
        return self.thread == threading.get_ident()


_uses: "weakref.WeakKeyDictionary[Any, _Use]" = weakref.WeakKeyDictionary()
_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_lock = threading.RLock()
_step_hook: object | None = None


def watch(module: nn.Module, output: Tensor | None) -> None:
    """Have ``module.end_draw`` called after the step that follows. See ``RandomModule.mark_used``."""
    thread = threading.get_ident()  # on a GPU, the hook runs in another
    if output is not None and output.requires_grad:
        own = frozenset(map(id, leaves_of([output])))
        output.register_hook(lambda _: _record(module, own | _also_differentiated(own), thread))
    else:
        own = frozenset(map(id, module.parameters()))
        with _lock:
            is_held = any(not own.isdisjoint(map(id, _parameters(each))) for each in _optimizers)
        _record(module, own if is_held else frozenset(), thread)


def forget(module: nn.Module) -> None:
    """Leave the module's draw alone until it is used again."""
    with _lock:
        _uses.pop(module, None)


def in_use() -> list[Any]:
    """The modules that this thread has used since their last step."""
    with _lock:
        return [module for module, use in _uses.items() if use.thread == threading.get_ident()]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _also_differentiated(own: frozenset[int]) -> set[int]:
    """Within a backward pass: its parameters in the known optimizers that hold none of ``own``."""
    with _lock:
        others = [each for each in map(_parameters, _optimizers) if own.isdisjoint(map(id, each))]
    return {id(parameter) for each in others for parameter in each if is_differentiated(parameter)}


def _record(module: nn.Module, parameters: frozenset[int], thread: int) -> None:
    global _step_hook
    if settings.auto_redraw.on():
        with _lock:
            _step_hook = _step_hook or register_optimizer_step_post_hook(_end_draws)
            earlier = _uses[module].parameters if module in _uses else frozenset()
            _uses[module] = _Use(thread, earlier | parameters)


def _end_draws(optimizer: Optimizer, *_: Any) -> None:
    parameters = _parameters(optimizer)
    with _lock:
        _optimizers.add(optimizer)
        ended = [module for module, use in _uses.items() if use.is_ended_by(parameters)]
    try:
        for module in ended if settings.auto_redraw.on() else ():
            module.note_training()
            is_lbfgs = isinstance(optimizer, LBFGS) and module.is_random
            if is_lbfgs and module.draws_per_step >= MIN_FIXED_DRAWS:
                continue
            module.end_draw()
            if is_lbfgs:
                module.warn_once(
                    "lbfgs",
                    "L-BFGS fits one draw in each step, and carries its curvature over to the next draw, so it often "
                    "diverges. Give it a fixed set: loss = -gpytorch_baker.mlls.MonteCarloObjective(mll, 16)(x, y).",
                    ended,
                )
    finally:
        for module in ended:
            forget(module)
