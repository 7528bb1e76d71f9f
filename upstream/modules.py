"""The Python files of the patch: the selected definitions under new imports."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

from . import layout
from .layout import matches
from .prose import Prose
from .selection import Selection
from .sources import Edit, Module, Symbol, edited, offset, references, replacing

SHEBANG = "#!/usr/bin/env python3\n\n"
FUTURE = "from __future__ import annotations\n\n"


def python_files(selection: Selection, prose: Prose) -> Iterator[tuple[str, str]]:
    """The path and the text of each module that is new or changed."""
    sources, statements = selection.sources, defaultdict(list)
    for name in sorted({symbol.module for symbol in selection.symbols}, key=_place):
        for names, text in sources[name].statements:
            chosen = sorted({Symbol(name, each) for each in names} & selection.symbols)
            if chosen:
                statements[selection.home(chosen[0])].append((sources[name], names, text))

    for home, parts in statements.items():
        writer = Writer(selection, home)
        body = prose("".join(writer.translate(module, text) for module, _, text in parts))
        names = [name for _, each, _ in parts for name in each]
        path = home.replace(".", "/") + ".py"
        if sources.path(home):
            yield path, _add_to_all(sources[home].text.replace("\n__all__", f"\n{body.strip()}\n\n\n__all__"), names)
            continue
        origins = {name: {module.name for module, each, _ in parts if name in each} for name in names}
        if clashes := [name for name in names if len(origins[name]) > 1]:
            raise ValueError(f"{home} would define {clashes[0]} twice. Rename one, or part them in layout.HOMES.")
        first = parts[0][0]
        docstring = f"{prose(first.docstring)}\n" if first.docstring and not first.is_package else ""
        yield path, f"{SHEBANG}{docstring}{FUTURE}{writer.header()}\n\n{body}"

    root = sources.roots["gpytorch"]
    packages = {home.rpartition(".")[0] for home in statements}
    for package in sorted(packages):
        path = package.replace(".", "/") + "/__init__.py"
        public = sorted(symbol for symbol, address in selection.public.items() if address == package)
        imports = defaultdict(list)
        for symbol in public:
            imports[selection.home(symbol).removeprefix(f"{package}.")].append(symbol.name)
        lines = {module: f"from .{module} import {', '.join(names)}\n" for module, names in imports.items()}
        names = [symbol.name for symbol in public]
        if not (root / path).exists():
            listing = f"{FUTURE}{''.join(lines.values())}\n__all__ = {sorted(names)}\n" if names else ""
            yield path, (SHEBANG + listing).rstrip() + "\n"
        elif names:
            new = [each for each in layout.PUBLIC if each.rpartition(".")[0] == package and not sources.path(each)]
            subpackages = [each.rpartition(".")[2] for each in new]
            yield path, _add_to_all(_add_imports(sources[package].text, lines, subpackages), subpackages + names)


def _place(module: str) -> tuple[int, str]:
    return next(index for index, pattern in enumerate(layout.HOMES) if matches(f"{module}.", (pattern,))), module


class Writer:
    """Rewrites statements for the module ``home``, and collects the imports that they need there."""

    def __init__(self, selection: Selection, home: str) -> None:
        self.selection, self.home = selection, home
        self.is_test = home.startswith("test.")
        self.deferred = tuple(f"gpytorch.{name}.*" for name in layout.DEFERRED.get(home.rpartition(".")[0], ()))
        self.imports: set[str] = set()
        self.for_annotations: set[str] = set()

    def header(self) -> str:
        imports, guarded = sorted(self.imports), sorted(self.for_annotations - self.imports)
        if guarded:
            imports += ["from typing import TYPE_CHECKING\nif TYPE_CHECKING:", *(f"    {line}" for line in guarded)]
        return "\n".join(imports)

    def translate(self, module: Module, text: str) -> str:
        tree, edits, deferred = ast.parse(text), [], defaultdict(set)
        functions, annotations = _contexts(tree)
        for chain in references(text, tree):
            if module.origin(chain[0].id) is None:
                continue
            node, name, statement, origin = self._reference(module, chain)
            if name != ast.unparse(node):
                edits.append(replacing(text, node, name))
            if statement is None:
                continue
            is_late = matches(f"{origin}.", self.deferred)
            if is_late and node in annotations:
                self.for_annotations.add(statement)
            elif is_late and node in functions:
                deferred[functions[node]].add(statement)
            else:
                self.imports.add(statement)
        return edited(text, [*edits, *(_import_inside(text, *pair) for pair in deferred.items())])

    def _reference(self, module: Module, chain: list[ast.expr]) -> tuple[ast.expr, str, str | None, str]:
        """The part of a reference to replace, its new text, the import that this needs, and the module imported."""
        selection, root = self.selection, chain[0]
        origin, imported = module.origin(root.id), module.imports.get(root.id)
        top = origin.partition(".")[0]
        if top not in selection.sources.roots or (self.is_test and top == "gpytorch"):
            return root, root.id, imported.statement, ""

        head = selection.sources.resolve(origin)[0]
        symbol, rest = selection.sources.resolve(".".join([origin, *(node.attr for node in chain[1:])]))
        if not (head.name or symbol.name):
            return root, root.id, None, ""  # a local variable with a module's name
        if head.name:
            node, symbol = root, head
        else:
            node = chain[len(chain) - len(rest) - 1]
        home = selection.home(symbol)
        if home == self.home:
            return node, symbol.name, None, ""
        if self.is_test and not home.startswith("test."):
            home = selection.address(symbol)
            if not head.name:
                return node, f"{home}.{symbol.name}", "import gpytorch", ""
        parent, _, last = home.rpartition(".")
        if not head.name and (home == "gpytorch.settings" or (selection.moves(head) and last == root.id)):
            return node, f"{last}.{symbol.name}", f"from {self._relative(parent)} import {last}", home
        if head.name and imported and imported.is_renamed and not symbol.name.startswith("_"):
            return node, root.id, f"from {self._relative(home)} import {symbol.name} as {root.id}", home
        return node, symbol.name, f"from {self._relative(home)} import {symbol.name}", home

    def _relative(self, module: str) -> str:
        here, there = self.home.split(".")[:-1], module.split(".")
        shared = max(n for n in range(len(here) + 1) if here[:n] == there[:n])
        return "." * (len(here) - shared + 1) + ".".join(there[shared:]) if shared else module


def _contexts(tree: ast.AST) -> tuple[dict[ast.AST, ast.FunctionDef], set[ast.AST]]:
    """The outermost function whose body holds each node, and the nodes that are in annotations."""
    functions: dict[ast.AST, ast.FunctionDef] = {}
    annotations: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node not in functions:
            functions |= {part: node for statement in node.body for part in ast.walk(statement)}
        for annotation in filter(None, (getattr(node, "annotation", None), getattr(node, "returns", None))):
            annotations.update(ast.walk(annotation))
    return functions, annotations


def _import_inside(text: str, function: ast.FunctionDef, statements: set[str]) -> Edit:
    first = function.body[bool(ast.get_docstring(function))]
    line = min(node.lineno for node in (first, *getattr(first, "decorator_list", ())))
    while text.splitlines()[line - 2].lstrip().startswith("#"):
        line -= 1
    start = offset(text, line)
    return start, start, "".join(f"{' ' * first.col_offset}{each}\n" for each in sorted(statements)) + "\n"


def _insert_sorted(text: str, entries: list[tuple[str, ast.AST]], new: dict[str, str]) -> str:
    """Put each new line after the entry that comes just before it in the alphabet."""
    lines = text.splitlines(keepends=True)
    for key in sorted(new, key=str.lower):
        earlier = [(other.lower(), node.end_lineno) for other, node in entries if other.lower() < key.lower()]
        lines[max(earlier, default=("", entries[0][1].lineno - 1))[1] - 1] += new[key]
    return "".join(lines)


def _add_imports(text: str, lines: dict[str, str], subpackages: list[str]) -> str:
    def relative_imports() -> list[ast.ImportFrom]:
        return [node for node in ast.parse(text).body if isinstance(node, ast.ImportFrom) and node.level]

    if subpackages:
        aliases = next(node.names for node in relative_imports() if not node.module)
        text = _insert_sorted(text, [(a.name, a) for a in aliases], {name: f"    {name},\n" for name in subpackages})
    return _insert_sorted(text, [(node.module or "", node) for node in relative_imports()], lines)


def _add_to_all(text: str, names: list[str]) -> str:
    listing = next(node for node in ast.parse(text).body if ast.unparse(node).startswith("__all__ ="))
    lines = {name: f'    "{name}",\n' for name in names}
    if re.search(r"(?m)^ *#", ast.get_source_segment(text, listing)):  # a list in sections gets one more
        end = offset(text, listing.end_lineno)
        return edited(text, [(end, end, "    # Random kernels\n" + "".join(lines.values()))])
    return _insert_sorted(text, [(node.value, node) for node in listing.value.elts], lines)
