"""What the sections of the report share: Markdown tables, figures, and the words for unfinished work."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ...store import Cell, Result, Store

NOT_RUN = "not yet run"


@dataclass
class Page:
    plan: dict[str, list[Cell]]
    store: Store
    folder: Path

    def cells(self, experiment: str, **settings: Any) -> list[Cell]:
        return [cell for cell in self.plan[experiment] if settings.items() <= cell.settings.items()]

    def results(self, experiment: str, **settings: Any) -> list[Result]:
        return self.store.results(self.cells(experiment, **settings))

    def values(self, experiment: str, setting: str) -> list[Any]:
        """The values that a setting takes, in their order."""
        return list(dict.fromkeys(cell.settings[setting] for cell in self.plan[experiment]))

    def summary(self, experiment: str, key: str, **settings: Any) -> str:
        """The mean and the deviation over the finished cells, with their count if some are missing."""
        values = [result[key] for result in self.results(experiment, **settings)]
        planned = len(self.cells(experiment, **settings))
        if not values:
            return f"{NOT_RUN} (0 of {planned})"
        text = f"{np.mean(values):.3f}" + (f" ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else "")
        return text if len(values) == planned else f"{text} ({len(values)} of {planned})"

    def image(self, figure: Figure, name: str, description: str) -> str:
        """Save the figure and link to it, unless nothing is drawn in it."""
        path = self.folder / "images" / f"reproduction_{name}.png"
        if not any(axes.has_data() for axes in figure.axes):
            path.unlink(missing_ok=True)
            return f"{description}: {NOT_RUN}."
        path.parent.mkdir(parents=True, exist_ok=True)
        for axes in figure.axes:
            if axes.get_legend_handles_labels()[0]:
                axes.legend(fontsize=7, frameon=False)
            if not axes.has_data():
                axes.text(0.5, 0.5, NOT_RUN, ha="center", transform=axes.transAxes)
        figure.savefig(path, dpi=90)
        return f"![{description}](images/{path.name})"


def panels(count: int, width: float = 3.8, height: float = 3.0) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(width * count, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def filled(name: str, entries: Sequence[Any], width: int) -> list[Any]:
    """A row of ``width`` entries after its name, which says so if there are none yet."""
    return [name, *(entries or [NOT_RUN] + [""] * (width - 1))]
