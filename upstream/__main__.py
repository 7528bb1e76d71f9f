"""Write the series in upstream/patches as one patch, after checking that it applies to GPyTorch's source."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

SERIES = sorted((Path(__file__).parent / "patches").glob("*.patch"))


def git_apply(tree: Path, patch: bytes, *options: str) -> None:
    # In a folder inside another repository, git would skip every file and report success.
    environment = {**os.environ, "GIT_CEILING_DIRECTORIES": str(tree.resolve().parent)}
    result = subprocess.run(["git", "apply", *options], input=patch, cwd=tree, env=environment, capture_output=True)
    if result.returncode:
        raise ValueError(result.stderr.decode(errors="replace"))


def join_series(tree: Path) -> bytes:
    if not (tree / "gpytorch/kernels/kernel.py").is_file():
        raise ValueError(f"{tree} is no GPyTorch source tree. Give a clone, or an unpacked source distribution.")
    if (tree / "gpytorch/kernels/baker_kernel.py").exists():
        raise ValueError(f"{tree} has the patch already.")
    joined = b""
    for path in SERIES:
        joined += path.read_bytes()
        try:
            git_apply(tree, joined, "--check")
        except ValueError as error:
            raise ValueError(f"{path.name}, made for GPyTorch 1.15.2, does not apply to {tree}:\n{error}") from None
    return joined


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m upstream", description=__doc__)
    parser.add_argument("source", type=Path, help="a clone of GPyTorch, or its unpacked source distribution")
    parser.add_argument("patch", type=Path, help="the file to write")
    options = parser.parse_args(arguments)
    try:
        options.patch.write_bytes(join_series(options.source))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
