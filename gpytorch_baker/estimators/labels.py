"""Finds the level of a label. Labels are matched exactly, and never through a float."""

import datetime
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np


def indices_of(labels: Sequence[Any], column: Any, new: dict[Any, int] | None, is_first: bool = False) -> np.ndarray:
    """The index of each label among the ``levels`` of a column, and NaN for None.

    A file may store a label in another type than the last one did. So the text "01234" is the number 1234, and "True"
    is True. But two texts must be equal: "3.10" is not "3.1".

    :param new: Gets the labels that are no level, each with the next free index. Without it they are NaN.
    :param is_first: Whether these are the labels that the levels were made of.
    """
    levels = column.levels
    exact = {_key(level): i for i, level in enumerate(levels)}
    of_texts = {_value_of(level): i for i, level in enumerate(levels) if isinstance(level, str)}
    loose = {_loose(level): level for level in levels if isinstance(level, str) and not is_first}

    def index_of(label: Any) -> float:
        key, is_text = _key(label), isinstance(label, str)
        found = exact.get(key, exact.get(_value_of(label)) if is_text else of_texts.get(key))
        if found is not None:
            return found
        if is_text and (near := loose.get(_loose(label))) is not None:
            raise ValueError(
                f"Column {column.name!r} of X has {label!r}, which differs from the level {near!r} only in case or "
                "spaces. Spell it as in fit, or if it is another level, rename it."
            )
        return np.nan if new is None else new.setdefault(label, len(levels) + len(new))

    indices = {label: index_of(label) for label in dict.fromkeys(labels) if label is not None}
    return np.array([indices.get(label, np.nan) for label in labels], float)


def _key(label: Any) -> Any:
    if isinstance(label, str):
        return unicodedata.normalize("NFC", label)
    if isinstance(label, (datetime.date, np.datetime64)) and getattr(label, "tzinfo", None) is None:
        return np.array(label, "datetime64[us]").item()
    if isinstance(label, (float, np.floating)):  # its shortest digits, so that float32's 0.1 is float64's
        return Decimal(str(label))
    return label.item() if isinstance(label, np.generic) else label


def _value_of(text: str) -> Any:
    with suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite():
            return number
    return {"true": True, "false": False}.get(text.lower(), text)


def _loose(text: str) -> str:
    return "".join(text.casefold().split())
