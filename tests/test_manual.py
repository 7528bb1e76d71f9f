"""The manual and the package say the same."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "gpytorch_baker").rglob("*.py")}
LAYERS = [
    ("copulas", "spectra"),
    ("bridge", "draws"),
    ("nn",),
    ("kernels", "variational", "mlls"),
    ("models", "initialization", "prediction"),
    ("estimators", "botorch", "plots", "__main__"),
]


def test_troubleshooting_quotes_real_messages():
    nodes = (node for tree in SOURCES.values() for node in ast.walk(tree))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quotes = re.findall(r'^\| "(.+?)" \|', (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in texts] == []


def test_imports_follow_the_picture_in_contributing():
    picture, depth = (ROOT / "CONTRIBUTING.md").read_text(), {n: i for i, layer in enumerate(LAYERS) for n in layer}
    assert all(f"\n{', '.join(layer)} " in picture for layer in LAYERS)
    edges = set()
    for path, tree in SOURCES.items():
        parts = path.relative_to(ROOT / "gpytorch_baker").with_suffix("").parts
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
                edges |= {(parts[0], name) for name in names if parts[0] in depth and name in depth}
    assert ("kernels", "bridge") in edges
    assert [(user, used) for user, used in edges if depth[used] > depth[user]] == []
