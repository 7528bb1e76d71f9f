"""Fills ``template.md`` with tables and figures made from the stored cells."""

from pathlib import Path
from string import Template

from ...report import table
from ...store import Cell, Store
from . import baker_nets, dkl_bn, uncertainty
from .page import NOT_RUN, Page


def progress(page: Page) -> str:
    rows, machines, hours = [], set(), 0.0
    for name, cells in page.plan.items():
        records = [record for record in map(page.store.record, cells) if record]
        machines |= {record["on"] for record in records}
        minutes = sum(record["seconds"] for record in records) / 60
        hours += minutes / 60
        rows.append([f"`{name}`", f"{len(records)} of {len(cells)}", f"{minutes:.0f}"])
    total = f"\n\n{hours:.1f} CPU hours in all, in float32, each cell on one thread: {'; '.join(sorted(machines))}."
    return table(["Experiment", "Finished cells", "Their CPU minutes"], rows) + (total if machines else "")


def step_times(page: Page) -> str:
    def entry(**settings: str) -> str:
        results = page.results("timing", **settings)
        return f"{results[0]['milliseconds']:.0f}" if results else NOT_RUN if page.cells("timing", **settings) else ""

    methods, networks = page.values("timing", "method"), page.values("timing", "network")
    rows = [[network, *(entry(network=network, method=method) for method in methods)] for network in networks]
    return table(["Milliseconds per step", *methods], rows)


def write(plan: dict[str, list[Cell]], store: Store, folder: Path, quick: bool) -> Path:
    page = Page(plan, store, folder)
    parts = {"progress": progress(page), "step_times": step_times(page)}
    parts |= baker_nets.parts(page) | dkl_bn.parts(page) | uncertainty.parts(page)
    text = Template(Path(__file__).with_name("template.md").read_text(encoding="utf-8")).substitute(parts)
    notice = "**Quick mode: the runs are tiny, and the figures mean nothing.**\n\n" if quick else ""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "reproduction.md").write_text(notice + text, encoding="utf-8")
    return folder / "reproduction.md"
