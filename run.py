"""Set up a virtual environment in ``.venv`` and run the demo, the tests, the linters or Sphinx in it.

Usage: python run.py {demo,test,lint,docs} [arguments for the demo or for pytest]
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TASKS = {
    "demo": (".", [["gpytorch_baker"]]),
    "test": (".[test]", [["pytest", "--numprocesses=2"]]),
    "lint": (".[lint]", [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]]),
    "docs": (".[docs]", [["sphinx", "--fail-on-warning", "--fresh-env", "--quiet", "docs", "build/html"]]),
}


def run(*arguments: str) -> None:
    status = subprocess.call([str(PYTHON), "-m", *arguments], cwd=ROOT)
    if status:
        sys.exit(status)


def install(requirement: str) -> None:
    """Install ``requirement``, unless that was done since ``pyproject.toml`` last changed."""
    digest = hashlib.sha256(requirement.encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = ENVIRONMENT / f"installed-{digest[:16]}"
    if not stamp.exists():
        if not (PYTHON.exists() and any(PYTHON.parent.glob("pip*"))):
            venv.create(ENVIRONMENT, with_pip=True)
        run("pip", "install", "--editable", requirement)
        stamp.touch()


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("gpytorch_baker needs Python 3.10 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    requirement, commands = TASKS[sys.argv[1]]
    install(requirement)
    for command in commands:
        run(*command, *sys.argv[2:])
