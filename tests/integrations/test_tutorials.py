"""Every notebook runs in smoke mode, and is stored with clean outputs.

A notebook that shows a warning on purpose catches it and prints its message.
"""

import operator
import os
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell, new_notebook

from ..helpers import require_python_for

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("tutorials/*.ipynb"))
stem = operator.attrgetter("stem")


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def error_streams(notebook):
    return "".join(output.text for output in outputs(notebook) if output.get("name") == "stderr")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all notebooks, since the imports take longer than the smoke runs. BoTorch's settings come last."""
    env = {name: value for name, value in os.environ.items() if name not in ("MPLBACKEND", "PYTHONWARNINGS")}
    env |= {"SMOKE_TEST": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    manager = KernelManager(client_class="jupyter_client.AsyncKernelClient")
    manager.start_kernel(cwd=tmp_path_factory.mktemp("tutorials"), env=env)
    yield manager
    manager.shutdown_kernel()


def run(notebook, kernel):
    """Run in an empty namespace, with warnings shown, and return what went to standard error."""
    notebook.cells.insert(0, new_code_cell("import warnings\nwarnings.simplefilter('default', UserWarning)\n%reset -f"))
    client = NotebookClient(notebook, km=kernel, timeout=600)
    try:
        return error_streams(client.execute())
    finally:
        client.kc.stop_channels()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(NOTEBOOKS, key=lambda path: "botorch" in path.read_text("utf-8")), ids=stem)
def test_it_runs_in_smoke_mode_without_our_warnings(path, kernel):
    notebook = nbformat.read(path, 4)
    assert any('smoke_test = "SMOKE_TEST" in os.environ' in cell.source for cell in notebook.cells)
    require_python_for("\n".join(cell.source for cell in notebook.cells))
    assert "BaKerWarning" not in run(notebook, kernel)


@pytest.mark.slow
def test_a_run_shows_warnings_and_errors_and_no_earlier_names(kernel):
    warns = (
        "import torch\nfrom gpytorch_baker.kernels import BaKerKernel\nBaKerKernel(1).eval().features(torch.ones(2))"
    )
    assert "BaKerWarning" in run(new_notebook(cells=[new_code_cell(warns)]), kernel)
    with pytest.raises(CellExecutionError, match="NameError"):
        run(new_notebook(cells=[new_code_cell("torch")]), kernel)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=stem)
def test_it_is_stored_with_the_outputs_of_one_clean_run(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any("execution" in cell.metadata for cell in cells)  # timestamps
    assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
    assert error_streams(notebook) == ""
    texts = (output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs(notebook))
    assert not re.findall(r"/(?:home|Users|tmp|work)/|site-packages", "".join(texts))
    assert path.stat().st_size < 500_000


def test_the_manual_lists_them_all():
    listed = re.findall(r"(?m)^tutorials/(\w+)$", (ROOT / "docs" / "index.md").read_text(encoding="utf-8"))
    assert listed == [path.stem for path in NOTEBOOKS] != []
