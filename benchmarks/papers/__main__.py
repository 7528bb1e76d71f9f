"""Run the papers' experiments. Finished cells are kept, so a run resumes, and several processes share the work."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import data
from ..command import run
from ..store import Store
from .experiments import EXPERIMENTS

REPOSITORY = Path(__file__).resolve().parents[2]
RESULTS, DOCS, QUICK = REPOSITORY / "benchmarks/results/papers", REPOSITORY / "docs", REPOSITORY / "build/papers-quick"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks papers", description=__doc__)
    add = parser.add_argument
    add("commands", nargs="+", choices=[*EXPERIMENTS, "all", "status", "report"], help="run in the order given")
    add("--quick", action="store_true", help="tiny versions, which only check the code; they go to build/papers-quick")
    add("--data", type=Path, metavar="DIR", help="the data folder; what it lacks is downloaded")
    add("--out", type=Path, metavar="DIR", help="a folder for the results and the report, in place of the repository's")
    add("--only", type=re.compile, default="", metavar="REGEX", help="run only the cells whose names match")
    options = parser.parse_args(arguments)
    out = options.out or (QUICK if options.quick else None)
    if options.quick and out.resolve() in (RESULTS, DOCS):
        parser.error("--quick would overwrite the real results there. Give --out another folder.")
    if options.data:
        if not options.data.is_dir():
            parser.error(f"--data: {options.data} is not a folder.")
        data.ROOT = options.data

    store, status = Store(out or RESULTS), 0
    plan = {name: cells(options.quick) for name, cells in EXPERIMENTS.items()}
    for command in options.commands:
        if command == "report":
            from .report import write  # needs Matplotlib

            print(write(plan, store, out or DOCS, options.quick))
        elif command == "status":
            for name, cells in plan.items():
                print(f"{name}: {len(store.results(cells))} of {len(cells)} cells")
        else:
            cells = [cell for name in plan if command in (name, "all") for cell in plan[name]]
            cells = [cell for cell in cells if options.only.search(f"{cell.group}/{cell.name}")]
            if not cells:
                print(f"No cell of {command} matches {options.only.pattern!r}.", file=sys.stderr)
            if not cells or run(cells, store):
                status = 1
    return status


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # saturated units give denormal gradients, which are slow
    sys.exit(main())
