"""Removes the branches that only the parts left out of the patch could take. Comments and layout stay."""

import ast
import re
import textwrap
from collections.abc import Callable

from .layout import LEFT_OUT_ATTRIBUTES
from .sources import Edit, edited, offset, replacing


def prune(text: str, is_absent: Callable[[ast.expr], bool]) -> str:
    """``text`` as it behaves if nothing is an instance of an absent class, and no absent ``is_...`` function holds.

    Conditions are taken to have no side effects.
    """
    while True:
        tree = ast.parse(text)
        constants = {
            node.name: body[0].value
            for node in tree.body
            if isinstance(node, ast.FunctionDef) and len(body := node.body[bool(ast.get_docstring(node)) :]) == 1
            if isinstance(body[0], ast.Return) and _truth(body[0].value) is not None
        }
        for node in ast.walk(tree):
            value = _fold(node, is_absent, constants)
            edit = _statement_edit(text, node, is_absent) if value is None else replacing(text, node, _unparse(value))
            if edit:
                text = edited(text, [edit])
                break
        else:
            return text


def _unparse(node: ast.expr) -> str:
    """In brackets if it has an operator. The formatter drops those that are not needed."""
    has_operator = isinstance(node, (ast.IfExp, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Lambda))
    return f"({ast.unparse(node)})" if has_operator else ast.unparse(node)


def _truth(node: ast.AST | None) -> bool | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, bool) else None


def _fold(node: ast.AST, is_absent: Callable[[ast.expr], bool], constants: dict[str, ast.expr]) -> ast.expr | None:
    """A simpler expression of the same value, if there is one."""

    def are_absent(classes: ast.expr) -> bool:
        return all(map(is_absent, classes.elts if isinstance(classes, ast.Tuple) and classes.elts else [classes]))

    match node:
        case ast.Call(ast.Name("isinstance" | "declares"), [_, classes]) if are_absent(classes):
            return ast.Constant(False)
        case ast.Call(ast.Name("isinstance"), [value, ast.Tuple(classes)]) if any(map(is_absent, classes)):
            return ast.Call(node.func, [value, ast.Tuple([c for c in classes if not is_absent(c)])], [])
        case ast.Call(ast.Name("hasattr" | "getattr"), [_, ast.Constant(name), *rest]) if name in LEFT_OUT_ATTRIBUTES:
            return rest[0] if rest else ast.Constant(False)
        case ast.Call(ast.Name(name) as function) if name.startswith("is_") and is_absent(function):
            return ast.Constant(False)
        case ast.Call(ast.Name(name)) if name in constants:
            return constants[name]
        case ast.Compare(_, [ast.Is() | ast.IsNot() | ast.In() | ast.NotIn() as op], [right]) if are_absent(right):
            return ast.Constant(isinstance(op, (ast.IsNot, ast.NotIn)))
        case ast.Compare(ast.Constant(left), [ast.Eq() | ast.NotEq() as op], [ast.Constant(right)]):
            return ast.Constant((left == right) == isinstance(op, ast.Eq))
        case ast.UnaryOp(ast.Not(), operand) if _truth(operand) is not None:
            return ast.Constant(not _truth(operand))
        case ast.BoolOp(op, values) if any(_truth(value) is not None for value in values):
            decisive = isinstance(op, ast.Or)
            if decisive in map(_truth, values):
                return ast.Constant(decisive)
            rest = [value for value in values if _truth(value) is None] or [values[0]]
            return rest[0] if len(rest) == 1 else ast.BoolOp(op, rest)
        case ast.IfExp(test, body, orelse) if _truth(test) is not None:
            return body if _truth(test) else orelse
        case ast.Call(function, [ast.GeneratorExp(_, loops)], []) if False in map(_truth, loops[0].ifs):
            return ast.Call(function, [ast.List([])], [])
    return None


def _statement_edit(text: str, node: ast.AST, is_absent: Callable[[ast.expr], bool]) -> Edit | None:
    for decorator in getattr(node, "decorator_list", ()):
        if is_absent(decorator):
            return *_lines(text, [decorator]), ""
    for block in (getattr(node, field, None) for field in ("body", "orelse", "finalbody")):
        for index, statement in enumerate(block if isinstance(block, list) else ()):
            if isinstance(statement, (ast.Return, ast.Raise)) and block[index + 1 :]:
                return _lines(text, [statement])[1], _lines(text, block)[1], ""
            if isinstance(node, ast.ClassDef) and getattr(statement, "name", None) in LEFT_OUT_ATTRIBUTES:
                return *_lines(text, [*statement.decorator_list, statement]), ""
            new = _simpler(text, statement)
            if new is not None:
                is_elif = _source(text, [statement]).lstrip().startswith("elif ")
                filler = " " * statement.col_offset + "pass\n" if len(block) == 1 and not is_elif else ""
                return *_lines(text, [statement]), new or filler
    return None


def _simpler(text: str, node: ast.stmt) -> str | None:
    """The lines that take the place of a statement, if it can be made simpler."""
    if not isinstance(node, (ast.If, ast.For)):
        return None
    indent, truth = " " * node.col_offset, _truth(getattr(node, "test", None))
    if truth is None:
        return "" if isinstance(node.body[0], ast.Pass) and len(node.body) == 1 and not node.orelse else None
    is_elif, kept = _source(text, [node]).lstrip().startswith("elif "), node.body if truth else node.orelse
    if not kept:
        return ""
    lines = _source(text, kept)
    if lines.lstrip().startswith("elif "):
        return lines if is_elif else re.sub("elif", "if", lines, count=1)
    return f"{indent}else:\n{lines}" if is_elif else textwrap.indent(textwrap.dedent(lines), indent)


def _lines(text: str, nodes: list) -> tuple[int, int]:
    return offset(text, nodes[0].lineno), offset(text, nodes[-1].end_lineno + 1)


def _source(text: str, nodes: list) -> str:
    return text[slice(*_lines(text, nodes))]
