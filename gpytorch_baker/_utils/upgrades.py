"""How what an earlier release stored finds its way to ``gpytorch_baker._upgrade``, which fills these tables."""

from collections.abc import Callable
from typing import Any

STATE_FORMAT = 3

OF_MODULES: dict[type, Callable[[Any], None]] = {}  # mends an unpickled module
OF_TENSORS: dict[type, Callable[[Any, dict[str, Any], str], None]] = {}  # mends a state_dict, for a module and a prefix
OF_DATA: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {}  # from an object's attributes to plain data


def check_format(version: int) -> None:
    if version > STATE_FORMAT:
        raise RuntimeError(
            f"This state has format {version}, and this gpytorch_baker reads formats up to {STATE_FORMAT}. Upgrade it."
        )


class Upgradable:
    """The first base of a module whose attributes or tensors differ from those of an earlier release."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        for kind in filter(OF_MODULES.__contains__, type(self).__mro__):
            OF_MODULES[kind](self)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for kind in filter(OF_TENSORS.__contains__, type(self).__mro__):
            OF_TENSORS[kind](self, *args[:2])
        super()._load_from_state_dict(*args, **kwargs)  # type: ignore[misc]
