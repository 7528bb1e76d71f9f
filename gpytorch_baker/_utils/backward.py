"""State that a forward pass needs again if activation checkpointing repeats it in the backward pass."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import Tensor

from .host import after_backward, backward_pass_id

_entered: "weakref.WeakValueDictionary[int, _Contexts]" = weakref.WeakValueDictionary()


class _Contexts(ExitStack):
    """The contexts that one backward pass has entered. Only that pass holds it, so it closes if the pass raises."""

    def __del__(self) -> None:
        self.close()


def reenter_in_backward(output: Tensor, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Enter ``context()`` when a backward pass reaches ``output``, and leave it when that pass ends.

    Autograd takes the most recent operations first. So what was computed in the context is differentiated next, before
    the pass reaches an earlier output and enters that one's context on top.
    """

    def enter(_: Tensor) -> None:
        stack = _entered.get(backward_pass_id())
        if stack is None:
            stack = _entered[backward_pass_id()] = _Contexts()
            after_backward(stack.close)
        stack.enter_context(context())

    if output.requires_grad:
        output.register_hook(enter)
