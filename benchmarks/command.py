"""The command line that the benchmarks share."""

import argparse
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from .report import listing
from .store import Cell, Store

RESULTS = Path(__file__).parent / "results"


def run(cells: Sequence[Cell], store: Store, rerun: bool = False) -> list[Cell]:
    """Compute what is missing, and return the cells that raised. Cells that another process holds are left to it."""
    missing, failed = [cell for cell in cells if rerun or not store.record(cell)], []
    bar = tqdm(missing, total=len(cells), initial=len(cells) - len(missing), unit="cell", disable=None)
    for count, cell in enumerate(bar, len(cells) - len(missing) + 1):
        bar.set_description(f"{cell.group}/{cell.name}")
        try:
            outcome = "done" if store.compute(cell, rerun) else "taken by another process"
        except Exception:
            failed.append(cell)
            outcome = f"failed\n{traceback.format_exc()}"
        with tqdm.external_write_mode():
            print(f"[{count}/{len(cells)}] {cell.group}/{cell.name}: {outcome}", flush=True)
    return failed


def parser_for(description: str | None, parts: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all); report runs nothing")
    parser.add_argument("--only", default="", help="run only the cells whose names hold this text")
    parser.add_argument("--rerun", action="store_true", help="compute finished cells again")
    parser.add_argument("--out", type=Path, default=RESULTS, metavar="DIR", help="the folder of the results")
    return parser


def execute(
    options: argparse.Namespace,
    parts: dict[str, list[Cell]],
    report: Callable[[Store], str] | None = None,
    timings: Collection[str] = (),
) -> None:
    """Run the chosen parts, each on one thread, and print the report.

    :param timings: The parts that measure this machine. They keep all its threads, and are always computed again.
    """
    if unknown := set(options.parts) - {*parts, "report"}:
        sys.exit(f"Unknown part {', '.join(sorted(unknown))}. Choose among {', '.join(parts)} and report.")
    store, threads, failed = Store(options.out), torch.get_num_threads(), []
    for name in options.parts or parts:
        torch.set_num_threads(threads if name in timings else 1)
        cells = [cell for cell in parts.get(name, []) if options.only in cell.name]
        failed += run(cells, store, options.rerun or name in timings)
    print(report(store) if report else listing(store, (cell for cells in parts.values() for cell in cells)))
    sys.exit(bool(failed))


def main(
    description: str | None,
    parts: dict[str, list[Cell]],
    report: Callable[[Store], str] | None = None,
    timings: Collection[str] = (),
) -> None:
    """For a benchmark without options of its own."""
    execute(parser_for(description, parts).parse_args(), parts, report, timings)
