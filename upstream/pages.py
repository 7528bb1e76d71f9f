"""The patch's entries in GPyTorch's manual, and its notebook."""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from . import layout
from .prose import Prose
from .selection import Selection
from .sources import Symbol

PREAMBLE = ".. role:: hidden\n    :class: hidden-section\n\n"
# The stock page for each package, and the heading that the new entries go above.
STOCK_PAGES = {
    "gpytorch.kernels": ("kernels", "Kernels for Scalable GP Regression Methods"),
    "gpytorch.mlls": ("marginal_log_likelihoods", "Modifications to Objective Functions"),
    "gpytorch.variational": ("variational", ":hidden:`NNVariationalStrategy`"),
}
TITLE = "Random Kernels"
INTRODUCTION = """\
The frequencies of a :class:`~gpytorch.kernels.BaKerKernel` are random. They come in pairs from a
:class:`~gpytorch.bridges.Bridge`, in which a copula couples the two of each pair. Training sees one *draw* of them per
optimizer step, and a prediction is a mixture over draws. Call :func:`~gpytorch.initialize_from_data` before training,
and :func:`~gpytorch.predict` after it.
"""


def pages(selection: Selection, prose: Prose) -> Iterator[tuple[str, str]]:
    """The path and the text of each page that is new or changed."""
    gpytorch = selection.sources.roots["gpytorch"]
    page = f"{PREAMBLE}{_heading(TITLE, '=')}{INTRODUCTION}"
    for package in layout.PUBLIC:
        entries = "".join(_entry(symbol.name) for symbol, address in selection.public.items() if address == package)
        if package not in STOCK_PAGES:
            page += f"\n\n{_heading(package, '-')}.. currentmodule:: {package}\n\n{entries.rstrip()}\n"
            continue
        name, heading = STOCK_PAGES[package]
        path = f"docs/source/{name}.rst"
        yield path, _inserted(gpytorch / path, (f"\n(?={re.escape(heading)}\n)", f"{entries}\n"))
    spectra = selection.home(Symbol(f"{layout.OURS}.spectra"))
    yield "docs/source/random_kernels.rst", f"{page}\n\n{_heading('Spectra', '-')}.. automodule:: {spectra}\n"
    yield (
        "docs/source/index.rst",
        _inserted(gpytorch / "docs/source/index.rst", ("   variational\n", "   random_kernels\n")),
    )

    source, target = layout.NOTEBOOK
    yield target, _notebook(selection.sources.roots[layout.OURS] / source, prose)
    name, index = PurePosixPath(target).name, str(PurePosixPath(target).with_name("index.rst"))
    item = "- `BaKer GP Regression`_ learns a non-stationary kernel from random pairs of frequencies.\n"
    text = _inserted(gpytorch / index, (r"- `Spectral Mixture.*\n", item), (r"   Spectral_Mixture.*\n", f"   {name}\n"))
    yield index, f"{text}\n.. _BaKer GP Regression:\n  ./{name}\n"


def _heading(title: str, rule: str) -> str:
    return f"{title}\n{rule * len(title)}\n\n"


def _entry(name: str) -> str:
    directive = f"autoclass:: {name}\n   :members:" if name[0].isupper() else f"autofunction:: {name}"
    if name.endswith("Kernel"):
        directive += "\n   :inherited-members: Kernel, Module"
    return f"{_heading(f':hidden:`{name}`', '~')}.. {directive}\n\n"


def _inserted(path: Path, *insertions: tuple[str, str]) -> str:
    """The text of a stock page, with each new piece after the first match of its pattern."""
    text = path.read_text("utf-8")
    for pattern, new in insertions:
        found = re.search(pattern, text)
        if found is None:
            raise ValueError(f"{path} has no match for {pattern!r}. Bring upstream/pages.py up to date.")
        text = text[: found.end()] + new + text[found.end() :]
    return text


def _notebook(path: Path, prose: Prose) -> str:
    notebook = json.loads(path.read_text("utf-8"))
    # The closing section points to the rest of this package.
    notebook["cells"] = [cell for cell in notebook["cells"] if not "".join(cell["source"]).startswith("## Next")]
    for cell in notebook["cells"]:
        text = "".join(cell["source"])
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
            # GPyTorch's CI looks for this line, and runs the notebooks that have it.
            text = re.sub(r"(?m)^smoke_test = .*", 'smoke_test = "CI" in os.environ', text)
        else:  # links to files of this repository
            text = re.sub(r"(?<!!)\[([^]]*)\]\((?!https?:|#)[^)]*\)", r"\1", text)
        cell["source"] = prose(text).splitlines(keepends=True)
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
