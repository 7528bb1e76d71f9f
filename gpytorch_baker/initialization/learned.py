"""Which of a model's tensors hold the work of training, so that a new start does not replace them without a word."""

import copy

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .._utils.checks import warn
from .._utils.host import version_of
from ..draws import RandomModule

_versions = WeakTensorKeyDictionary()  # of each parameter, when it last held nothing learned


class SavedState:
    """A copy of a model's state, and which of its tensors an optimizer or a load has set.

    A parameter counts its changes, but its copies do not. So all in a random module counts if that has been trained.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.state = model, copy.deepcopy(model.state_dict())
        self.parts = {name: part for name, part in model.named_modules() if isinstance(part, RandomModule)}
        self.flags = [(part.is_trained, part._load_errors) for part in self.parts.values()]
        self.fresh = {each for each in model.parameters() if version_of(each) == _versions.get(each, 0)}
        owners = tuple(f"{name}.".lstrip(".") for name, part in self.parts.items() if part.is_trained)
        self.learned = [
            name
            for name, value in model.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor) and value.is_floating_point() and ".running_" not in name
            if name.startswith(owners) or (isinstance(value, nn.Parameter) and value not in self.fresh)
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
        _versions.update({each: version_of(each) for each in self.fresh})

    def mark_started(self) -> None:
        for part in self.parts.values():
            part.is_trained, part._load_errors = False, ()
        _versions.update({each: version_of(each) for each in self.model.parameters()})
