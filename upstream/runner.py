"""Runs code inside patched source trees, for tests/integrations/test_upstream.py.

Importing torch takes seconds, so this process imports it once and forks for each request. A request is a line of JSON
on standard input: the trees to import from, the name of a function below, and its arguments. The reply is one line too.
"""

import gc
import importlib
import io
import json
import os
import sys
import traceback
import unittest
from pathlib import Path
from typing import Any


def run_tests(modules: list[str], names: list[str] | None = None) -> dict[str, Any]:
    """Run the tests in these modules, or only the methods with these names."""
    loader, log = unittest.TestLoader(), io.StringIO()
    loader.testNamePatterns = names and [f"*.{name}" for name in names]
    suite = unittest.TestSuite(loader.loadTestsFromModule(importlib.import_module(module)) for module in modules)
    result = unittest.TextTestRunner(log).run(suite)
    failed = len(result.failures) + len(result.errors)
    return {"passed": result.testsRun - failed - len(result.skipped), "failed": failed, "log": log.getvalue()}


def run_notebook(path: str) -> dict[str, Any]:
    """Run a notebook as a smoke test, and return its flags and its one-dimensional tensors."""
    os.environ.update(SMOKE_TEST="1", MPLBACKEND="agg")
    names: dict[str, Any] = {"__name__": "notebook"}
    for cell in json.loads(Path(path).read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    vectors = {name: value.tolist() for name, value in names.items() if getattr(value, "ndim", None) == 1}
    return vectors | {name: value for name, value in names.items() if isinstance(value, bool)}


def still_hold(examples: dict[str, str]) -> list[str]:
    """The titles of the examples whose assertions hold."""
    titles = []
    for title, code in examples.items():
        try:
            exec(code, {"__name__": "example"})
        except AssertionError:
            continue
        titles.append(title)
    return titles


def evaluate_kernel(options: dict[str, Any], state: dict[str, Any], x1: Any, x2: Any) -> dict[str, Any]:
    """The values and the KL of the series' ``BaKerKernel``, in float64."""
    import torch
    from gpytorch.kernels import BaKerKernel

    torch.set_default_dtype(torch.float64)
    kernel = BaKerKernel(**options | {"batch_shape": torch.Size(options["batch_shape"])})
    kernel.initialize(**{name: torch.tensor(value) for name, value in state.items()})
    x1, x2 = torch.tensor(x1), torch.tensor(x2)
    return {
        "square": kernel(x1).to_dense().tolist(),
        "cross": kernel(x1, x2).to_dense().tolist(),
        "diagonal": kernel(x1, diag=True).tolist(),
        "kl": kernel.local_kl_divergence().tolist(),
    }


def import_from(trees: list[str]) -> None:
    """Replace the installed packages by those in these trees. Tests and notebooks come from the first."""
    os.chdir(trees[0])
    sys.path[:0] = trees
    packages = {name: tree for tree in trees for name in ("linear_operator", "gpytorch") if Path(tree, name).is_dir()}
    for name in list(sys.modules):
        if name.partition(".")[0] in (*packages, "test"):
            del sys.modules[name]
    sys.modules["gpytorch_baker"] = None  # type: ignore[assignment]  # so that importing it raises
    importlib.invalidate_caches()
    for name, tree in packages.items():
        if not Path(tree, name).samefile(importlib.import_module(name).__path__[0]):
            raise ImportError(f"{name} was not imported from {tree}.")


def serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    for name in ("gpytorch", "torch._dynamo"):  # the second is what an optimizer imports on first use
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        if child := os.fork():
            if status := os.waitpid(child, 0)[1]:
                print(json.dumps({"error": f"The process ended with status {status}."}), file=replies, flush=True)
            continue
        try:
            trees, function, arguments = json.loads(line)
            import_from(trees)
            reply = json.dumps({"result": globals()[function](*arguments)})
        except BaseException:
            reply = json.dumps({"error": traceback.format_exc()})
        print(reply, file=replies, flush=True)
        os._exit(0)


if __name__ == "__main__":
    serve()
