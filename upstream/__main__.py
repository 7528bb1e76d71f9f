"""Write the copulas, the bridge, BaKerKernel and CopulaVariationalStrategy as a patch for GPyTorch."""

import argparse
import sys
from pathlib import Path

from .patch import make_patch


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m upstream", description=__doc__)
    parser.add_argument("gpytorch", type=Path, help="a clone of GPyTorch, or its unpacked source distribution")
    parser.add_argument("patch", type=Path, help="the file to write")
    options = parser.parse_args(arguments)
    try:
        options.patch.write_bytes(make_patch(options.gpytorch).encode())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
