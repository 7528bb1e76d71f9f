"""Docstrings, messages and notebook cells as they should read inside GPyTorch."""

import ast
import re

from . import layout
from .layout import OURS
from .selection import Selection
from .sources import Symbol


class Prose:
    def __init__(self, selection: Selection) -> None:
        self.selection = selection

    def __call__(self, text: str) -> str:
        for pattern, replacement in layout.WORDING.items():
            text = re.sub(pattern, replacement, text)
        text = self._without_foreign_parts(text)
        text = re.sub(rf"(?m)^( *(?:>>> )?)from ({OURS}[\w.]*) import (\([^)]*\)|.*)", self._import, text)
        text = re.sub(rf"import {OURS}\b(?!\.)", "import gpytorch", text)
        text = re.sub(rf"(mock\.patch\(\s*\")?({OURS}(?:\.\w+)+)", self._dotted, text)
        text = re.sub(r"( *>>> )(?:.+\n)+?(?=\n| *\"\"\")", _with_gpytorch_imported, text)
        return re.sub(rf"(`*){OURS}\1", "GPyTorch", text)

    def _without_foreign_parts(self, text: str) -> str:
        """Drop each example, list item and sentence that is about a part that stays here."""
        words = r'(?:[^."\n]|\.(?=\w)|\n(?!\n))*'
        for pattern in (
            r"\n *>>> .*\n(?: *(?!\"\"\")\S.*\n)*",
            r"[;.]\n +- [^;.]*(?=[;.]\n)",
            rf"(?<=\.)\s+[A-Z`]{words}\.(?!\w)",
        ):
            text = re.sub(pattern, lambda found: "" if self.selection.foreign.search(found[0]) else found[0], text)
        return text

    def _import(self, found: re.Match) -> str:
        prefix, module, names = found.groups()
        by_address: dict[str, list[str]] = {}
        for alias in ast.parse(f"from module import {names}").body[0].names:
            symbol = self._exported(f"{module}.{alias.name}")[0]
            address = self.selection.address(symbol)
            by_address.setdefault(address if symbol.name else address.rpartition(".")[0], []).append(ast.unparse(alias))
        return "\n".join(f"{prefix}from {address} import {', '.join(each)}" for address, each in by_address.items())

    def _dotted(self, found: re.Match) -> str:
        if found[1]:  # a name is patched where it is used, not where it is defined
            module, _, name = found[2].rpartition(".")
            return f"{found[1]}{self.selection.home(Symbol(module, name))}.{name}"
        symbol, rest = self._exported(found[2])
        return ".".join([str(Symbol(self.selection.address(symbol), symbol.name)), *rest])

    def _exported(self, dotted: str) -> tuple[Symbol, list[str]]:
        symbol, rest = self.selection.sources.resolve(dotted)
        if symbol.name and symbol not in self.selection.symbols:
            raise ValueError(f"The exported text mentions {dotted}, which is not exported. Add it to layout.PUBLIC.")
        return symbol, rest


def _with_gpytorch_imported(example: re.Match) -> str:
    """An example may use its module's ``import gpytorch``, which a module inside GPyTorch does not have."""
    is_missing = re.search(r"(?<!from )\bgpytorch\.", example[0]) and "import gpytorch" not in example[0]
    return f"{example[1]}import gpytorch\n{example[0]}" if is_missing else example[0]
