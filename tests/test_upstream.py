"""The patch for GPyTorch, applied to its source distribution; and the reproductions of its faults."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import gpytorch
import pytest

from upstream import layout
from upstream.__main__ import main
from upstream.prune import prune
from upstream.selection import Selection

ROOT = Path(__file__).parents[1]
IN_THE_PATCHED_TREE = """
import gc, json, os, sys
gc.disable()  # saves seconds
sys.modules["gpytorch_baker"] = None  # so that importing it raises
import gpytorch, pytest
assert os.path.samefile(gpytorch.__path__[0], "gpytorch"), gpytorch.__file__
notebook = {"__name__": "notebook"}
for cell in json.load(open(sys.argv[1], encoding="utf-8"))["cells"]:
    if cell["cell_type"] == "code":
        exec("".join(cell["source"]), notebook)
assert notebook["smoke_test"]
sys.exit(pytest.main(["--quiet", "--doctest-modules", "--disable-warnings", *sys.argv[2:]]))
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout


def download(folder):
    """GPyTorch's source distribution, of the installed release, unpacked."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=gpytorch", "--retries=1"]
    result = subprocess.run(
        [*command, f"gpytorch=={gpytorch.__version__}"], cwd=folder, capture_output=True, text=True, timeout=900
    )
    if result.returncode:
        is_required = os.environ.get("CI") or os.environ.get("GPYTORCH_BAKER_REQUIRE_NETWORK")
        (pytest.fail if is_required else pytest.skip)(f"pip could not fetch GPyTorch's source: {result.stderr[-500:]}")
    (archive,) = folder.glob("*.tar.gz")
    shutil.unpack_archive(archive, folder)
    return folder / archive.name.removesuffix(".tar.gz")


@pytest.mark.slow
def test_the_patch_applies_to_gpytorch_and_its_tests_pass_there(tmp_path):
    tree, patch = download(tmp_path), tmp_path / "baker.patch"
    main([str(tree), str(patch)])
    text = patch.read_text("utf-8")
    assert not re.search("gpytorch.baker|DKL", text, re.IGNORECASE)
    assert not re.search("(?m)^-(?!-- )", text), "The patch should only add lines."
    run("git", "init", cwd=tree)
    run("git", "apply", "--whitespace=error", patch, cwd=tree)
    with pytest.raises(SystemExit, match="has the patch already"):
        main([str(tree), str(patch)])

    new = re.findall(r"(?m)^--- /dev/null\n\+\+\+ b/(.*)", text)
    assert {path.partition("/")[0] for path in new} == {"docs", "examples", "gpytorch", "test"}
    modules = [path for path in new if path.endswith(".py")]
    assert all((tree / path).read_bytes().isascii() for path in modules)  # GPyTorch's pre-commit asks for that
    manual = "".join(page.read_text("utf-8") for page in tree.glob("docs/source/*.rst"))
    for name in ("ClaytonCopula", "Bridge", "BaKerKernel", "CopulaVariationalStrategy"):
        assert f".. autoclass:: {name}\n" in manual
        assert any(f"{name}(" in (tree / path).read_text() for path in modules if path.startswith("test/"))
    assert not any(cell.get("outputs") for cell in json.loads((tree / layout.NOTEBOOK[1]).read_bytes())["cells"])

    environment = {name: value for name, value in os.environ.items() if not re.match("PYTHONPATH|PYTEST_", name)}
    environment |= {"CI": "1", "MPLBACKEND": "agg", "OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = run(sys.executable, "-c", IN_THE_PATCHED_TREE, layout.NOTEBOOK[1], *modules, cwd=tree, env=environment)
    print(output.splitlines()[-1])
    assert int(re.search(r"(\d+) passed", output)[1]) > 500, "The export has dropped many tests."


@pytest.mark.parametrize("variable", [None, "CI", "GPYTORCH_BAKER_REQUIRE_NETWORK"])
def test_a_failed_download_skips_only_where_the_network_is_optional(variable, tmp_path, monkeypatch):
    for name in ("CI", "GPYTORCH_BAKER_REQUIRE_NETWORK"):
        monkeypatch.setenv(name, "1" if name == variable else "")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 1, "", "no route"))
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="no route") as outcome:
        download(tmp_path)
    assert (outcome.type is pytest.skip.Exception) == (variable is None)


def test_a_folder_that_is_not_gpytorch_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="no GPyTorch source tree"):
        main([str(tmp_path), str(tmp_path / "baker.patch")])
    assert not list(tmp_path.iterdir())


def test_code_that_needs_a_part_left_out_is_refused(monkeypatch):
    monkeypatch.setattr(layout, "PUBLIC", {"gpytorch": ["estimators.extractors.default_extractor"]})
    with pytest.raises(ValueError, match="needs .*(BatchNormExtractor|conv)"):
        Selection(ROOT, Path(gpytorch.__file__).parents[1])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("if isinstance(x, Gone):\n    a()\nb()", "b()"),
        ("if isinstance(x, Gone):\n    a()\nelif y:\n    b()\nelse:\n    c()", "if y:\n    b()\nelse:\n    c()"),
        ("if y:\n    a()\nelif type(x) is Gone:\n    b()\nelse:\n    c()", "if y:\n    a()\nelse:\n    c()"),
        ("if y:\n    a()\nelif type(x) not in (Gone,):\n    b()\nelse:\n    c()", "if y:\n    a()\nelse:\n    b()"),
        ("for x in y:\n    if is_gone(x) and z:\n        a()\nb()", "b()"),
        ("if not isinstance(x, Gone):\n    return 1\nreturn Gone()", "return 1"),
        ("return isinstance(x, (Gone, int)) or hasattr(x, 'as_rows')", "return isinstance(x, (int,))"),
        ("return (a if is_gone(x) else b or c) + 1", "return (b or c) + 1"),
        ("return (a + b if not is_gone(x) else c) * 2", "return (a + b) * 2"),
        ("return is_gone(x) or y", "return y"),
        ("if a() and is_gone(x):\n    b()\nc()", "c()"),
        ("return isinstance(x, int) and kept(Gone)", "return isinstance(x, int) and kept(Gone)"),
    ],
)
def test_pruning_keeps_the_meaning(before, after):
    before, after = (f"def f():\n{textwrap.indent(body, '    ')}\n" for body in (before, after))
    pruned = prune(before, lambda node: ast.unparse(node) in ("Gone", "is_gone"))
    assert ast.unparse(ast.parse(pruned)) == ast.unparse(ast.parse(after))


FAULTS = dict(
    (section.partition("\n")[0], "".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)))
    for section in (ROOT / "docs/stock-faults.md").read_text("utf-8").split("\n### ")[1:]
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("title", FAULTS)
def test_each_stock_fault_is_reproduced_alone(title):
    assert "gpytorch_baker" not in FAULTS[title]
    assert isinstance(ast.parse(FAULTS[title]).body[-1], ast.Assert)
    exec(FAULTS[title], {"__name__": "fault"})
