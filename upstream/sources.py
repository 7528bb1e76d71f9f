"""Python source read as top-level definitions, with each name followed to where it is defined. Nothing is imported."""

import ast
import importlib.util
import symtable
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

Edit = tuple[int, int, str]  # replaces text[start:end]


class Symbol(NamedTuple):
    """A top-level name of a module, or with an empty ``name`` the module itself."""

    module: str
    name: str = ""

    def __str__(self) -> str:
        return f"{self.module}.{self.name}".strip(".")


class Import(NamedTuple):
    origin: str
    statement: str
    is_renamed: bool


class Module:
    """The imports of a module by local name, and its other statements as text, with the comments above them."""

    def __init__(self, name: str, text: str, is_package: bool = False) -> None:
        self.name, self.text, self.is_package = name, text, is_package
        self.imports: dict[str, Import] = {}
        self.statements: list[tuple[set[str], str]] = []
        self.docstring = ""
        tree, lines, done = ast.parse(text), text.splitlines(keepends=True), 0
        for node in tree.body:
            source, done = "".join(lines[done : node.end_lineno]), node.end_lineno
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                self._read_import(node)
            elif node is tree.body[0] and ast.get_docstring(tree):
                self.docstring = source
            else:
                self.statements.append((_defined_by(node), source))
        self.names = {name for names, _ in self.statements for name in names}

    def _read_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                local = alias.asname or alias.name.partition(".")[0]
                origin, statement = alias.name if alias.asname else local, "import"
            else:
                package = self.name if self.is_package else self.name.rpartition(".")[0]
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                local, origin, statement = alias.asname or alias.name, f"{parent}.{alias.name}", f"from {parent} import"
            self.imports[local] = Import(origin, f"{statement} {ast.unparse(alias)}", alias.asname is not None)

    def origin(self, name: str) -> str | None:
        """The dotted path that a global name stands for, or None for a built-in."""
        if name in self.names:
            return f"{self.name}.{name}"
        return self.imports[name].origin if name in self.imports else None


def _defined_by(node: ast.AST) -> set[str]:
    """The names that a top-level statement binds, or whose items it sets."""
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return {node.name}
    if isinstance(node, (ast.Name, ast.Subscript)) and isinstance(node.ctx, ast.Store):
        return {ast.unparse(node).partition("[")[0]}
    if isinstance(node, ast.comprehension):
        return set()
    return set().union(*map(_defined_by, ast.iter_child_nodes(node)))


class Sources:
    """The modules below some folders.

    :param roots: The folder that holds each top-level package.
    """

    def __init__(self, roots: dict[str, Path]) -> None:
        self.roots = roots
        self.modules: dict[str, Module] = {}

    def path(self, name: str) -> Path | None:
        parts = name.split(".")
        if parts[0] not in self.roots:
            return None
        base = self.roots[parts[0]].joinpath(*parts)
        return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)

    def __getitem__(self, name: str) -> Module:
        if name not in self.modules:
            path = self.path(name)
            if path is None:
                raise ValueError(f"There is no module {name}. Bring upstream/layout.py up to date.")
            self.modules[name] = Module(name, path.read_text("utf-8"), path.name == "__init__.py")
        return self.modules[name]

    def resolve(self, dotted: str) -> tuple[Symbol, list[str]]:
        """The definition that a dotted path leads to, and the attributes that follow it."""
        name, *rest = dotted.split(".")
        if name not in self.roots:
            return Symbol(*dotted.rsplit(".", 1)), []
        while rest and self.path(f"{name}.{rest[0]}"):
            name = f"{name}.{rest.pop(0)}"
        module = self[name]
        if rest and (rest[0] in module.names or name == "gpytorch.settings"):
            return Symbol(name, rest[0]), rest[1:]
        if rest and rest[0] in module.imports:
            return self.resolve(module.imports[rest[0]].origin)[0], rest[1:]
        return Symbol(name), rest


def _globals_in(text: str) -> set[str]:
    tables, names = [symtable.symtable(text, "source", "exec")], set()
    for table in tables:
        tables += table.get_children()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return names


def references(text: str, tree: ast.AST) -> Iterator[list[ast.expr]]:
    """Each use of a global name, with the attributes read from it: ``a.b.c`` gives ``[a, a.b, a.b.c]``."""
    names = _globals_in(text)
    parents = {node.value: node for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in names:
            chain: list[ast.expr] = [node]
            while chain[-1] in parents:
                chain.append(parents[chain[-1]])
            yield chain


def offset(text: str, line: int, column: int = 0) -> int:
    """The index in ``text`` of a position as :mod:`ast` gives it."""
    lines = [*text.splitlines(keepends=True), ""]
    return sum(map(len, lines[: line - 1])) + len(lines[line - 1].encode()[:column].decode())


def replacing(text: str, node: ast.expr | ast.stmt, new: str) -> Edit:
    return offset(text, node.lineno, node.col_offset), offset(text, node.end_lineno, node.end_col_offset), new


def edited(text: str, edits: Iterable[Edit]) -> str:
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text
