"""Results as text."""

from collections.abc import Iterable, Sequence
from typing import Any

from .store import Cell, Store


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def listing(store: Store, cells: Iterable[Cell]) -> str:
    """A line for each finished cell."""
    return "\n".join(f"{cell.name}: {result}" for cell in cells for result in store.results([cell]))
