"""Every experiment's cells, in the order in which ``all`` runs them."""

from collections.abc import Callable
from functools import partial

from ..store import Cell
from . import lenet, novelty, odd_even, remedies, tabular, terms, timing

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
    "table4-dklbn": remedies.dklbn_cells,
    "remedies": remedies.cells,
}
