"""The series in upstream/, applied to the source distributions; and the reproductions of the stock faults."""

import ast
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpytorch_baker.kernels import BaKerKernel
from upstream.__main__ import SERIES, git_apply, main

UPSTREAM = Path(__file__).parents[2] / "upstream"
RELEASES = {"gpytorch": "1.15.2", "linear_operator": "0.6.2"}
PATCHES = {"gpytorch": SERIES, "linear_operator": sorted(UPSTREAM.glob("linear_operator/*.patch"))}
*GPYTORCH_FIXES, KL_PATCH, KERNEL_PATCH = SERIES
FIXES = {patch: "gpytorch" for patch in GPYTORCH_FIXES} | dict.fromkeys(PATCHES["linear_operator"], "linear_operator")
NEIGHBOURS = {  # stock tests of the changed code, beside the files that the patches add tests to
    "gpytorch": [
        "test.examples.test_lowrank_gp_regression",
        "test.examples.test_lcm_kernel_regression",
        "test.examples.test_sgpr_regression",
        "test.kernels.test_additive_and_product_kernels",
        "test.kernels.test_linear_kernel",
        "test.mlls.test_inducing_point_kernel_added_loss_term",
        "test.mlls.test_leave_one_out_pseudo_likelihood",
        "test.models.test_exact_gp",
    ],
    "linear_operator": ["test.operators.test_dense_linear_operator", "test.operators.test_sum_linear_operator"],
}
FAULTS = {
    section.partition("\n")[0]: section
    for section in (UPSTREAM / "stock-faults.md").read_text("utf-8").split("\n### ")[1:]
}


def example(title):
    return "".join(re.findall(r"```python\n(.*?)```", FAULTS[title], re.DOTALL))


def linked_patches(text):
    return {UPSTREAM / link for link in re.findall(r"\]\((\S+\.patch)\)", text)}


def modules_tested_by(*patches):
    paths = re.findall(r"(?m)^\+\+\+ b/(test/.*)\.py$", "".join(patch.read_text("utf-8") for patch in patches))
    return sorted({path.replace("/", ".") for path in paths})


def download(folder):
    """The source distributions that the patches are made for, unpacked."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", f"--no-binary={','.join(RELEASES)}", "--retries=1"]
    pins = [f"{name}=={version}" for name, version in RELEASES.items()]
    result = subprocess.run([*command, *pins], cwd=folder, capture_output=True, text=True, timeout=900)
    if result.returncode:
        is_required = os.environ.get("CI") or os.environ.get("GPYTORCH_BAKER_REQUIRE_NETWORK")
        (pytest.fail if is_required else pytest.skip)(f"pip could not fetch the sources: {result.stderr[-500:]}")
    for archive in folder.glob("*.tar.gz"):
        shutil.unpack_archive(archive, folder)
    return {name: folder / f"{name}-{version}" for name, version in RELEASES.items()}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return download(tmp_path_factory.mktemp("stock"))


@pytest.fixture(scope="module")
def patched(stock, tmp_path_factory):
    """Copies of both trees with all their patches."""
    folder = tmp_path_factory.mktemp("patched")
    trees = {name: shutil.copytree(tree, folder / name) for name, tree in stock.items()}
    main([str(trees["gpytorch"]), str(folder / "baker.patch")])
    git_apply(trees["gpytorch"], (folder / "baker.patch").read_bytes(), "--whitespace=error")
    for patch in PATCHES["linear_operator"]:
        git_apply(trees["linear_operator"], patch.read_bytes(), "--whitespace=error")
    return trees


@pytest.fixture(scope="module")
def run_in():
    """Calls a function of upstream/runner.py in a new process, which imports from the given trees."""
    if not hasattr(os, "fork"):
        pytest.skip("The runner needs os.fork.")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-m", "upstream.runner"], cwd=UPSTREAM.parent, env=environment, **pipes
    ) as p:

        def call(trees, function, *arguments):
            print(json.dumps([[str(tree) for tree in trees], function, arguments]), file=p.stdin, flush=True)
            reply = json.loads(p.stdout.readline())
            assert "error" not in reply, reply["error"]
            return reply["result"]

        yield call


@contextlib.contextmanager
def applied(tree, patch, *options):
    git_apply(tree, patch.read_bytes(), *options)
    try:
        yield
    finally:
        git_apply(tree, patch.read_bytes(), *options, "--reverse")


def assert_all_pass(result):
    assert result["passed"] and not result["failed"], result["log"][-8000:]


@pytest.mark.slow
@pytest.mark.parametrize("patch", FIXES, ids=lambda patch: patch.stem)
def test_each_fix_applies_alone_and_its_tests_fail_without_it(patch, stock, run_in):
    tree, names = stock[FIXES[patch]], re.findall(r"(?m)^\+    def (test_\w+)", patch.read_text("utf-8"))
    assert names
    with applied(tree, patch, "--include=test/*"):
        before = run_in([tree], "run_tests", modules_tested_by(patch), names)
    with applied(tree, patch):
        after = run_in([tree], "run_tests", modules_tested_by(patch), names)
    assert_all_pass(after)
    assert before["failed"] == after["passed"] >= len(names), before["log"]


@pytest.mark.slow
def test_the_kl_term_stands_alone_and_the_kernel_needs_only_that(stock, run_in):
    tree = stock["gpytorch"]
    with applied(tree, KL_PATCH):
        assert_all_pass(run_in([tree], "run_tests", modules_tested_by(KL_PATCH)))
        with applied(tree, KERNEL_PATCH):
            assert_all_pass(run_in([tree], "run_tests", modules_tested_by(KERNEL_PATCH)))


@pytest.mark.slow
@pytest.mark.parametrize("package", RELEASES)
def test_the_new_and_the_neighbouring_tests_pass_with_the_whole_series(package, patched, run_in):
    assert_all_pass(run_in([patched[package]], "run_tests", modules_tested_by(*PATCHES[package]) + NEIGHBOURS[package]))


@pytest.mark.slow
@pytest.mark.parametrize(("batch_shape", "ard_num_dims"), [((), 3), ((2,), None)])
def test_the_kernel_of_the_series_equals_ours(batch_shape, ard_num_dims, patched, run_in):
    options = {"num_dims": 3, "num_pairs": 7, "batch_shape": batch_shape, "ard_num_dims": ard_num_dims}
    ours = BaKerKernel(**options, spectrum="rbf", copula="gaussian", posterior="full", stationary=False).double()
    bridge, (x1, x2) = ours.bridge, torch.randn(2, 20, 3, dtype=torch.float64)
    with torch.no_grad():
        for tensor in (ours.raw_lengthscale, ours.raw_amplitudes, bridge.loc, bridge.raw_scale, bridge.raw_copula):
            tensor.normal_(std=0.7)
        expected = {
            "square": ours(x1).to_dense(),
            "cross": ours(x1, x2).to_dense(),
            "diagonal": ours(x1, diag=True),
            "kl": ours.kl_divergence(),
        }
    state = {
        "lengthscale": ours.lengthscale,
        "raw_amplitudes": ours.raw_amplitudes,
        "frequency_mean": bridge.loc,
        "frequency_stddev": bridge.scale,
        "correlation": ours.copula.rho,
        "base_samples": bridge.noise,
    }
    state = {name: value.tolist() for name, value in state.items()}
    theirs = run_in([patched["gpytorch"]], "evaluate_kernel", options, state, x1.tolist(), x2.tolist())
    theirs = {name: torch.tensor(value, dtype=torch.float64) for name, value in theirs.items()}
    torch.testing.assert_close(theirs, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.slow
def test_the_notebook_runs(patched, run_in):
    names = run_in([patched["gpytorch"]], "run_notebook", "examples/01_Exact_GPs/BaKer_GP_Regression.ipynb")
    assert names["smoke_test"]
    assert len(names["mean"]) == len(names["test_x"])
    assert torch.tensor(names["mean"]).isfinite().all() and (torch.tensor(names["stddev"]) > 0).all()


@pytest.mark.slow
def test_the_series_mends_the_entries_that_name_a_patch_and_no_others(patched, run_in):
    examples = {title: example(title) for title in FAULTS if "botorch" not in example(title)}
    remaining = run_in(patched.values(), "still_hold", examples)
    assert remaining == [title for title in examples if "\n**No patch.**" in FAULTS[title]]


@pytest.mark.slow
def test_the_joined_patch_suits_the_patch_program_and_is_refused_a_second_time(stock, patched, tmp_path):
    tree, output = shutil.copytree(stock["gpytorch"], tmp_path / "tree"), tmp_path / "baker.patch"
    main([str(tree), str(output)])
    subprocess.run(["patch", "-p1", "--fuzz=0", "--input", output], cwd=tree, check=True, capture_output=True)
    for path in re.findall(r"(?m)^\+\+\+ b/(.*)", output.read_text("utf-8")):
        assert (tree / path).read_bytes() == (patched["gpytorch"] / path).read_bytes()
    assert not list(tree.rglob("*.orig")), "The line numbers of a patch do not follow from the patches before it."
    with pytest.raises(SystemExit, match="has the patch already"):
        main([str(tree), str(output)])


def test_a_folder_that_is_not_gpytorch_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="no GPyTorch source tree"):
        main([str(tmp_path), str(tmp_path / "baker.patch")])
    assert not list(tmp_path.iterdir())


def test_a_patch_that_does_not_apply_is_named_even_inside_another_repository(tmp_path):
    subprocess.run(["git", "init"], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "tree/gpytorch/kernels").mkdir(parents=True)
    (tmp_path / "tree/gpytorch/kernels/kernel.py").write_text("class Kernel: ...\n")
    with pytest.raises(SystemExit, match=f"{SERIES[0].name}.* does not apply"):
        main([str(tmp_path / "tree"), str(tmp_path / "baker.patch")])
    assert not (tmp_path / "baker.patch").exists()


@pytest.mark.parametrize("variable", [None, "CI", "GPYTORCH_BAKER_REQUIRE_NETWORK"])
def test_a_failed_download_skips_only_where_the_network_is_optional(variable, tmp_path, monkeypatch):
    for name in ("CI", "GPYTORCH_BAKER_REQUIRE_NETWORK"):
        monkeypatch.setenv(name, "1" if name == variable else "")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 1, "", "no route"))
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="no route") as outcome:
        download(tmp_path)
    assert (outcome.type is pytest.skip.Exception) == (variable is None)


def test_the_pages_account_for_every_patch_and_every_fault():
    everything = {*FIXES, KL_PATCH, KERNEL_PATCH}
    assert linked_patches((UPSTREAM / "README.md").read_text("utf-8")) == everything
    assert linked_patches("".join(FAULTS.values())) == everything - {KERNEL_PATCH}
    for title, section in FAULTS.items():
        assert ("\n**Mended by** [" in section) != ("\n**No patch.**" in section), title


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("title", FAULTS)
def test_each_stock_fault_is_reproduced_alone(title):
    assert "gpytorch_baker" not in example(title)
    assert isinstance(ast.parse(example(title)).body[-1], ast.Assert)
    exec(example(title), {"__name__": "fault"})
