"""Which definitions go into the patch, and what they are called there."""

import ast
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from . import layout
from .layout import OURS, matches
from .prune import prune
from .sources import Module, Sources, Symbol, references


class PrunedSources(Sources):
    def __getitem__(self, name: str) -> Module:
        is_new = name not in self.modules
        module = super().__getitem__(name)
        if is_new and name.partition(".")[0] == OURS and not matches(f"{name}.", layout.LEFT_OUT):
            origins = {local: each.origin for local, each in module.imports.items()}
            text = prune(module.text, lambda node: matches(origins.get(getattr(node, "id", ""), ""), layout.LEFT_OUT))
            module = self.modules[name] = Module(name, text, module.is_package)
        return module


class Selection:
    """The public names of ``layout.PUBLIC``, everything that they need, and the tests that need no more."""

    def __init__(self, root: Path, gpytorch: Path) -> None:
        self.sources = PrunedSources({OURS: root, "tests": root, "conftest": root, "gpytorch": gpytorch})
        self._needs: dict[Symbol, set[Symbol]] = {}
        self.public = {
            symbol: package for package, names in layout.PUBLIC.items() for name in names for symbol in self._find(name)
        }
        registered = [symbol for name in layout.REGISTERED for symbol in self._find(name)]
        self.symbols = self._closure(*self.public, *registered)
        if missing := sorted(str(symbol) for symbol in self.symbols if matches(str(symbol), layout.LEFT_OUT)):
            raise ValueError(
                f"The exported code needs {', '.join(missing)}, which upstream/layout.py leaves out. "
                "Use them only under an isinstance test, or export them."
            )
        self.foreign = re.compile(rf"\b(?:{'|'.join(sorted(self._foreign_words()))})\b")
        self.symbols |= self._tests()
        self.symbols = {symbol for symbol in self.symbols if self.moves(symbol)}

    def _foreign_words(self) -> set[str]:
        """Our classes that stay here, but for those that share a name with one in the patched GPyTorch."""

        def classes(package: str) -> set[str]:
            paths = (self.sources.roots[package] / package).rglob("*.py")
            pattern = re.compile(r"^class ([A-Z]\w*[A-Z]\w*)", re.MULTILINE)  # with one capital it may be a plain word
            return {name for path in paths for name in pattern.findall(path.read_text("utf-8"))}

        exported = {symbol.name for symbol in self.symbols}
        return (classes(OURS) - classes("gpytorch") - exported) | set(layout.LEFT_OUT_WORDS)

    def _tests(self) -> set[Symbol]:
        chosen = self._closure(self.sources.resolve(layout.SEED_FIXTURE)[0])
        for module in (self.sources[f"tests.test_{name}"] for name in layout.TESTS):
            for names, text in module.statements:
                tests = [Symbol(module.name, name) for name in names if re.match("[Tt]est|pytestmark", name)]
                needs = self._closure(*tests, stop=self.symbols) - self.symbols
                stays = any(matches(str(need), (f"{OURS}.*", *layout.NOT_IN_TESTS)) for need in needs)
                if not (stays or self.foreign.search(text)):
                    chosen |= needs
        return chosen

    def _find(self, name: str) -> list[Symbol]:
        module, _, last = f"{OURS}.{name}".rpartition(".")
        names = self.sources[module].imports if last == "*" else [last]
        return [self.sources.resolve(f"{module}.{each}")[0] for each in names]

    def _closure(self, *symbols: Symbol, stop: set[Symbol] | tuple[()] = ()) -> set[Symbol]:
        found, pending = set(symbols), list(symbols)
        for symbol in pending:
            if symbol in stop or not self.moves(symbol) or matches(str(symbol), layout.LEFT_OUT + layout.NOT_IN_TESTS):
                continue
            if symbol not in self._needs:
                self._needs[symbol] = set(self._read_needs(symbol))
            pending += self._needs[symbol] - found
            found |= self._needs[symbol]
        return found

    def _read_needs(self, symbol: Symbol) -> Iterator[Symbol]:
        module = self.sources[symbol.module]
        for names, text in module.statements:
            if symbol.name not in names:
                continue
            tree = ast.parse(text)
            for root, *attributes in references(text, tree):
                if origin := module.origin(root.id):
                    need = self.sources.resolve(".".join([origin, *(node.attr for node in attributes)]))[0]
                    if need.name or not self.moves(need):
                        yield need
            for node in ast.walk(tree):
                if isinstance(node, ast.ImportFrom) and node.level:
                    raise ValueError(f"{symbol} imports inside a function. Move the import to the top of its module.")
                if isinstance(node, ast.arg) and node.arg in module.names and module.name.startswith("tests."):
                    yield Symbol(module.name, node.arg)  # a fixture

    def moves(self, symbol: Symbol) -> bool:
        """Whether ``symbol`` is defined in this repository."""
        return symbol.module.partition(".")[0] in self.sources.roots.keys() - {"gpytorch"}

    def home(self, symbol: Symbol) -> str:
        """The module that defines ``symbol`` after the patch."""
        if not self.moves(symbol):
            return symbol.module
        name = f"{symbol.module}.{symbol.name}"
        home = next(home for pattern, home in layout.HOMES.items() if fnmatchcase(name, pattern))
        return home.format(symbol.module.rpartition(".")[2])

    def address(self, symbol: Symbol) -> str:
        """The module that a user imports ``symbol`` from after the patch."""
        if symbol == Symbol(OURS):
            return "gpytorch"
        if not symbol.name and self.moves(symbol) and self.sources[symbol.module].is_package:
            return self.home(symbol).rpartition(".")[0]
        return self.public.get(symbol) or self.home(symbol)
