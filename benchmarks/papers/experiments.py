"""Every experiment's cells, in the order in which ``all`` runs them, and the loop that computes them."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial

from tqdm import tqdm

from . import lenet, novelty, odd_even, tabular, terms, timing
from .store import Cell, Store

EXPERIMENTS: dict[str, Callable[[bool], list[Cell]]] = {
    "timing": timing.cells,
    "novelty-tuning": novelty.tuning_cells,
    "novelty-remedies": novelty.remedy_cells,
    "novelty": novelty.cells,
    "ambiguous": odd_even.ambiguous_cells,
    "terms": terms.cells,
    "sample-size": odd_even.size_cells,
    "posteriors": partial(tabular.ablation_cells, "posterior"),
    "copulas": partial(tabular.ablation_cells, "copula"),
    "batch-size": odd_even.batch_cells,
    "table3-tuning": tabular.tuning_cells,
    "table3": tabular.table3_cells,
    "table4-tuning": lenet.tuning_cells,
    "table4": lenet.cells,
}


def run(cells: Sequence[Cell], store: Store) -> list[Cell]:
    """Compute what is missing, and return the cells that raised. Cells that another process holds are left to it."""
    missing, failed = [cell for cell in cells if not store.record(cell)], []
    bar = tqdm(missing, total=len(cells), initial=len(cells) - len(missing), unit="cell", disable=None)
    for count, cell in enumerate(bar, len(cells) - len(missing) + 1):
        bar.set_description(f"{cell.group}/{cell.name}")
        try:
            outcome = "done" if store.compute(cell) else "taken by another process"
        except Exception:
            failed.append(cell)
            outcome = f"failed\n{traceback.format_exc()}"
        print_line(f"[{count}/{len(cells)}] {cell.group}/{cell.name}: {outcome}")
    return failed


def print_line(text: str) -> None:
    with tqdm.external_write_mode():
        print(text, flush=True)
