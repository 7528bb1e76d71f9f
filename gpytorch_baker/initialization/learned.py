"""Which of a model's tensors were trained or loaded, so that ``initialize_from_data`` warns if it replaces them."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.checks import warn
from ..bridge import Bridge
from ..draws import RandomModule
from ..variational.mixin import CopulaKLMixin


class SavedState:
    """A copy of a model's state, and which of its tensors were trained or loaded.

    A parameter counts if it has a gradient. The ``is_trained`` of a bridge or of one of our strategies covers the whole
    model. That of any other random module covers only itself, since it may be a pretrained network in a new model.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.state = model, copy.deepcopy(model.state_dict())
        self.parts: dict[str, Any] = {
            name: part for name, part in model.named_modules() if isinstance(part, (RandomModule, CopulaKLMixin))
        }
        self.flags = [(part.is_trained, getattr(part, "_load_errors", ())) for part in self.parts.values()]
        owners = tuple(
            "" if isinstance(part, (Bridge, CopulaKLMixin)) else f"{name}.".lstrip(".")
            for name, part in self.parts.items()
            if part.is_trained
        )
        self.learned = [
            name
            for name, value in model.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor) and value.is_floating_point() and ".running_" not in name
            if name.startswith(owners) or (isinstance(value, nn.Parameter) and value.grad is not None)
        ]

    def warn_of_loss(self) -> None:
        state = self.model.state_dict()
        if lost := [name for name in self.learned if not torch.equal(state[name], self.state[name])]:
            warn(
                f"The model was trained or loaded already, and initialize_from_data has replaced {lost[0]} and "
                f"{len(lost) - 1} other tensors. Call it before training or loading, or pass overwrite=True."
            )

    def restore(self) -> None:
        """Load the copy, without making the model count as loaded."""
        self.model.load_state_dict(self.state)
        for part, flags in zip(self.parts.values(), self.flags, strict=True):
            part.is_trained, part._load_errors = flags

    def mark_started(self) -> None:
        for part in self.parts.values():
            part.is_trained, part._load_errors = False, ()
        self.model.zero_grad()
