"""The whole patch: formatted, checked for leftovers, and written as a unified diff."""

import difflib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from .layout import OURS
from .modules import python_files
from .pages import pages
from .prose import Prose
from .selection import Selection

ROOT = Path(__file__).resolve().parents[1]
# As near as ruff comes to GPyTorch's black and usort.
RUFF = """
line-length = 120
target-version = "py310"
lint.select = ["E9", "F", "I"]
lint.isort.known-first-party = ["gpytorch"]
lint.isort.order-by-type = false
"""


def make_patch(gpytorch: Path) -> str:
    """The diff that adds the exported parts to the GPyTorch source tree in the folder ``gpytorch``."""
    if not all((gpytorch / part).exists() for part in ("gpytorch/__init__.py", "docs/source", "examples", "test")):
        raise ValueError(f"{gpytorch} is no GPyTorch source tree. Pass a clone, or an unpacked source distribution.")
    if (gpytorch / "gpytorch/copulas/__init__.py").exists():
        raise ValueError(f"{gpytorch} has the patch already. Pass a tree without it.")
    selection = Selection(ROOT, gpytorch)
    prose = Prose(selection)
    files = dict([*python_files(selection, prose), *pages(selection, prose)])
    files |= _formatted({path: text for path, text in files.items() if not (gpytorch / path).exists()})
    for path, text in files.items():
        if found := re.search(f".*((?i:{OURS})|{selection.foreign.pattern}).*", text):
            raise ValueError(f"{path} would mention {found[1]}: {found[0].strip()!r}. Add a rule to layout.WORDING.")
    return "".join(_diff(gpytorch, path, files[path]) for path in sorted(files))


def _formatted(files: dict[str, str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path, text in {**files, "ruff.toml": RUFF}.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, "utf-8")
        for command in (["check", "--fix"], ["format"]):
            result = subprocess.run(
                [sys.executable, "-m", "ruff", *command], cwd=folder, capture_output=True, text=True
            )
            if result.returncode:
                raise ValueError(f"ruff failed on the exported code:\n{result.stdout}{result.stderr}")
        return {path: (folder / path).read_text("utf-8") for path in files}


def _diff(gpytorch: Path, path: str, text: str) -> str:
    is_new = not (gpytorch / path).exists()
    old = "" if is_new else (gpytorch / path).read_text("utf-8")
    names = "/dev/null" if is_new else f"a/{path}", f"b/{path}"
    lines = difflib.unified_diff(old.splitlines(keepends=True), text.splitlines(keepends=True), *names)
    body = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    return f"diff --git a/{path} b/{path}\n" + "new file mode 100644\n" * is_new + body
