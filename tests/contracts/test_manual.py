"""The manual and the package say the same."""

import ast
import re
from pathlib import Path

from benchmarks import pages

ROOT = Path(__file__).parents[2]
SOURCES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "gpytorch_baker").rglob("*.py")}
PICTURE = re.search(r"```text\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8"), re.DOTALL)[1]
DEPTH = {name: i for i, line in enumerate(PICTURE.split("   |\n")) for name in line.split("  ")[0].split(", ")}


def test_troubleshooting_quotes_real_messages():
    nodes = (node for tree in SOURCES.values() for node in ast.walk(tree))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quotes = re.findall(r'^\| "(.+?)" \|', (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in texts] == []


def module_parts(path):
    return path.relative_to(ROOT / "gpytorch_baker").with_suffix("").parts


def test_the_picture_in_contributing_shows_every_module():
    assert {module_parts(path)[0] for path in SOURCES} - {"__init__"} == set(DEPTH)


def test_imports_follow_the_picture_in_contributing():
    edges = set()
    for path, tree in SOURCES.items():
        parts = module_parts(path)
        for node in ast.walk(tree) if parts != ("__init__",) else ():
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
                edges |= {(parts[0], name) for name in names if name in DEPTH}
    assert ("kernels", "bridge") in edges
    assert [(user, used) for user, used in edges if DEPTH[used] > DEPTH[user]] == []
    assert {user for user, used in edges if used == "botorch"} == set()


def test_the_tables_of_results_are_those_that_are_stored():
    page = pages.PAGE.read_text(encoding="utf-8")
    assert pages.with_tables(page) == page
    assert pages.with_tables(page.replace("| BaKerGP |", "| edited |")) != page.replace("| BaKerGP |", "| edited |")
