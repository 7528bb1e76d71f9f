"""The runner of the papers' experiments, on made-up data unless a test says otherwise."""

import contextlib
import functools
import gzip
import http.server
import io
import json
import os
import signal
import threading
import zipfile

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import log_loss, roc_auc_score

pytest.importorskip("torchvision")
pytest.importorskip("matplotlib")

from benchmarks import data
from benchmarks.command import run
from benchmarks.papers import __main__ as command
from benchmarks.papers import (
    convnets,
    experiments,
    methods,
    metrics,
    novelty,
    report,
    scores,
    selection,
    tabular,
)
from benchmarks.store import Cell, Store

SAMPLES = data.ROOT / "original-samples"


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def write_images(folder, count):
    (folder / "raw").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (count, 28, 28), dtype=np.uint8)
    labels = (np.arange(count) % 10).astype(np.uint8)
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", pixels), ("labels-idx1", labels)):
            header = np.array([2048 + array.ndim, *array.shape], ">i4").tobytes()
            (folder / "raw" / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A data folder with all that quick mode reads. Nothing can be downloaded."""
    root = tmp_path / "data"
    for name in ("MNIST", "FashionMNIST"):
        write_images(root / "images" / name, 120)
    (root / "tabular").mkdir()
    x = np.random.default_rng(0).normal(size=(80, 3))
    for name, y in (("sonar", x[:, 0] > 0), ("airfoil", 100 + 5 * x[:, 0]), ("wine-red", 5 + x[:, 1])):
        np.savetxt(root / "tabular" / f"{name}.csv", np.column_stack([x, y]), delimiter=",", header="a,b,c,target")
    monkeypatch.setattr(data, "ROOT", root)
    monkeypatch.setattr(data, "URLS", {})
    return root


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A local server of the files in ``served``, as the only source of data."""
    served = tmp_path / "served"
    served.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(data, "URLS", {"sonar": f"{address}/sonar.all-data"})
        monkeypatch.setattr(data, "SHAPES", {"sonar": (2, 2)})
        monkeypatch.setattr(data, "ROOT", tmp_path / "empty")
        monkeypatch.setattr(data, "DOWNLOADS", tmp_path / "downloads")
        yield served, address
        server.shutdown()


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the data folder's original-samples")
@pytest.mark.parametrize("name", data.URLS)
def test_a_publishers_file_reads_as_the_prepared_table(name):
    if name == "power":
        content = zipped("CCPP/Folds5x2_pp.xlsx", (SAMPLES / "Folds5x2_pp.xlsx").read_bytes())
    else:
        content = (SAMPLES / data.URLS[name].rpartition("/")[2]).read_bytes()
    (x, y), (all_x, all_y) = data.read_original(name, content), data.table(f"tabular/{name}")
    assert len(y) >= 19 and all_x.shape == data.SHAPES[name]
    torch.testing.assert_close((x, y), (all_x[: len(y)], all_y[: len(y)]))


def test_a_table_is_downloaded_once_and_only_kept_if_whole(publisher):
    file = publisher[0] / "sonar.all-data"
    for content in (None, "<html>Moved</html>", "1,2,R\n"):
        if content:
            file.write_text(content)
        with pytest.raises(OSError, match="Could not get .*sonar.all-data"):
            data.tabular("sonar")
        assert not list(data.DOWNLOADS.glob("*"))
    file.write_text("1,2,R\n3,4,M\n")
    data.tabular("sonar")
    file.unlink()
    assert [part.tolist() for part in data.tabular("sonar")] == [[[1, 2], [3, 4]], [0, 1]]


def test_images_come_through_torchvision_as_from_the_folder(publisher, monkeypatch):
    from torchvision.datasets import MNIST

    served, address = publisher
    write_images(served / "images" / "MNIST", 10)
    monkeypatch.setattr(MNIST, "mirrors", [f"{address}/images/MNIST/raw/"])
    monkeypatch.setattr(MNIST, "resources", [(name, None) for name, _ in MNIST.resources])
    downloaded = data.images("MNIST")
    monkeypatch.setattr(data, "ROOT", served)
    torch.testing.assert_close(tuple(downloaded), tuple(data.mnist()))


def test_cifar_is_read_in_order_with_channels_first(folder):
    (folder / "images" / "cifar10").mkdir()
    for index, name in enumerate(["train_1", "train_2", "train_3", "train_4", "train_5", "test"]):
        np.savez(folder / "images" / "cifar10" / name, x=np.full((1, 32, 32, 3), [0, 255, 0], np.uint8), y=[index])
    split = data.images("CIFAR10")
    assert split.train_y.tolist() == [0, 1, 2, 3, 4] and split.test_y.tolist() == [5]
    assert split.train_x.mean((0, 2, 3)).tolist() == [0, 1, 0]


def counting_cells(calls, values):
    def square(value):
        calls.append(value)
        return {"square": value**2}

    return [Cell("squares", str(index), square, {"value": value}) for index, value in enumerate(values)]


def test_only_new_and_changed_cells_are_computed(tmp_path):
    calls, store = [], Store(tmp_path)
    run(counting_cells(calls, [1, 2]), store)
    cells = counting_cells(calls, [1, 5, 3])
    assert store.results(cells) == [{"square": 1}]
    run(cells, store)
    assert calls == [1, 2, 5, 3] and [result["square"] for result in store.results(cells)] == [1, 25, 9]


def test_a_failing_cell_is_reported_and_the_rest_go_on(tmp_path, capsys):
    cells = counting_cells([], ["text", 2])
    assert run(cells, Store(tmp_path)) == cells[:1]
    assert Store(tmp_path).results(cells) == [{"square": 4}] and "TypeError" in capsys.readouterr().out


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_processes_share_the_queue_and_a_killed_ones_cell_is_taken_up(tmp_path):
    calls, store, (reader, writer) = [], Store(tmp_path), os.pipe()
    cells = counting_cells(calls, [1, 2, 3])

    def hang(value):
        os.write(writer, b"!")
        signal.pause()

    if (child := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            store.compute(cells[0])
            store.compute(Cell("squares", "1", hang, {"value": 2}))
        os._exit(1)
    try:
        os.close(writer)
        assert os.read(reader, 1) == b"!"
        run(cells, store)
        assert calls == [3]
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(reader)
    run(cells, store)
    assert calls == [3, 2] and len(store.results(cells)) == 3


def test_an_interrupted_write_leaves_the_earlier_results(tmp_path, monkeypatch):
    store, cells = Store(tmp_path), counting_cells([], [1, 2])
    store.compute(cells[0])
    monkeypatch.setattr(os, "fsync", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        store.compute(cells[1])
    assert store.results(cells) == [{"square": 1}]


def test_statistics_agree_with_scipy_and_scikit_learn():
    first, second = np.random.default_rng(0).normal([[0], [0.5]], size=(2, 10))
    assert metrics.paired_p_value(first, second) == pytest.approx(stats.ttest_rel(first, second).pvalue)
    assert metrics.paired_p_value(first, first) == 1
    assert metrics.mean_ranks([[0.1, 0.3, 0.2], [0.5, 0.5, 0.1]]).tolist() == [1.75, 2.75, 1.5]
    familiar, strange = torch.randint(5, (30,)), torch.randint(2, 7, (20,))
    expected = roc_auc_score([0] * 30 + [1] * 20, torch.cat([familiar, strange]))
    assert metrics.auroc(familiar, strange) == pytest.approx(expected)
    probs, y = torch.tensor([[0.9, 0.1], [0.1, 0.9], [0.7, 0.3], [0.3, 0.7]]), torch.tensor([0, 0, 0, 1])
    assert metrics.classification(probs, y) == pytest.approx(
        {"accuracy": 0.75, "nll": log_loss(y, probs), "ece": (0.4 + 0.3) / 2}
    )


def test_the_angular_score_sees_only_changes_of_direction():
    rescaled = torch.randn(1, 1, 4) * torch.rand(8, 1, 1).add(0.5) + torch.randn(8, 1, 1)
    found = scores.sample_scores(torch.cat([rescaled, 0.01 * torch.randn(8, 1, 4)], 1))[1]
    assert found["angular draw variance"][0] < 1e-9 and found["angular draw variance"][1] > 0.5
    assert found["draw variance"][0] > found["draw variance"][1]


def test_plain_dkl_has_no_batch_statistics():
    x = torch.rand(6, 1, 28, 28)
    for batch_norm in (False, True):
        gp = convnets.deep_kernel(1, batch_norm=batch_norm, pool=True, num_features=2, num_inducing=4, num_draws=2)
        assert torch.allclose(gp.extractor(x)[:2], gp.extractor(x[:2]), atol=1e-5) != batch_norm


def test_validation_losses_fall_only_for_the_candidate_that_learns(folder):
    split = tabular.load("airfoil", 0)
    idle, learning = (selection.losses("DSKN", split, [1, 80], seed=0, lr=lr, widths=[8]) for lr in (1e-9, 0.03))
    assert idle[1] == pytest.approx(idle[0], rel=1e-4) and learning[1] < min(learning[0], idle[1]) / 2


@pytest.mark.parametrize("name", tabular.CAPS)
def test_a_set_gets_the_candidate_that_was_best_on_the_others_of_its_kind(name):
    kind, store, cells = tabular.kind_of(name), Store(command.RESULTS), tabular.tuning_cells(False)
    for method in methods.NETWORKS:
        losses = [
            [store.record(cell)["result"]["loss"] for cell in cells if cell.name.startswith(f"{other}/{method}/")]
            for other in tabular.KINDS[kind]
            if other != name
        ]
        assert tabular.CHOSEN[name][method] == np.log(losses).mean(0).argmin()


@pytest.mark.parametrize(("experiment", "loss"), [("table4-tuning", "loss"), ("novelty-remedies", "nll")])
def test_the_candidate_that_stands_first_was_best_on_validation(experiment, loss):
    store, losses = Store(command.RESULTS), {}
    for cell in experiments.EXPERIMENTS[experiment](False):
        losses.setdefault(cell.settings["method"], []).append(store.record(cell)["result"][loss])
    assert {np.argmin(each) for each in losses.values()} == {0}


@pytest.mark.parametrize("method", methods.DEEP_KERNELS)
def test_a_deep_kernel_starts_from_the_dnns_output_and_leaves_the_dnn_alone(folder, method):
    x, y = tabular.load("airfoil", 0)[:2]
    dnn = methods.build("DNN", x, y, widths=[8], seed=0)
    before = dnn.model(x).detach()
    gp = methods.deep_kernel(method, dnn, x, y)
    assert np.corrcoef(gp.model.extractor.network(x)[:, 0].detach(), before[:, 0])[0, 1] == pytest.approx(1)
    list(methods.tune_deep_kernel(gp, x, y, steps=2, lr=0.1, seed=0))
    assert torch.equal(dnn.model(x), before)


@pytest.mark.parametrize("method", ["BaKer-Net", "GP", "Boosting"])
def test_test_targets_change_the_score_and_no_choice(folder, monkeypatch, method):
    split, results = tabular.load("airfoil", 0), []
    for sign in (1, -1):
        monkeypatch.setattr(tabular, "load", lambda *_, sign=sign: split._replace(test_y=sign * split.test_y))
        results.append(tabular.evaluate("airfoil", method, 0, **tabular.method_settings(method, "airfoil", True)))
    assert results[0]["chosen"] == results[1]["chosen"] and results[0][method] != results[1][method]


def test_novelty_is_tuned_without_mnist_or_test_images(folder, monkeypatch):
    available = {"FashionMNIST": data.images("FashionMNIST")._replace(test_x=None, test_y=None)}
    monkeypatch.setattr(data, "images", available.__getitem__)
    cell = next(cell for cell in novelty.tuning_cells(True) if cell.settings["method"] == "Network")
    assert set(cell.function(**cell.settings)["auroc"]) == {"classes", "turned", "jigsaw", "outline", "shrunk"}


def test_the_report_marks_unfinished_cells_and_tests_only_finished_ones(tmp_path):
    plan, store = {name: cells(False) for name, cells in experiments.EXPERIMENTS.items()}, Store(tmp_path)
    made_up = {"BaKer-Net": (0.9, 10), "DSKN": (0.8, 10), "GP": (0.95, 10), "DNN": (0.5, 3)}
    for cell in plan["table3"]:
        (level, count), seed = made_up.get(cell.settings["method"], (0, 0)), cell.settings["seed"]
        if cell.settings["name"] == "sonar" and seed < count:
            result = dict.fromkeys(tabular.METHODS, level + 0.002 * (-1) ** seed)
            store.compute(Cell(cell.group, cell.name, lambda result=result, **_: result, cell.settings))
    text = report.write(plan, store, tmp_path, quick=False).read_text(encoding="utf-8")
    for entry in ("0.900 ± 0.002 [0.859]", "0.800 ± 0.002 ● [0.819]", "0.950 ± 0.002 ○", "(3 of 10) [0.783]"):
        assert entry in text
    assert "not yet run (0 of 10) [0.835]" in text and "Mean rank (0 of 4 sets)" in text and "33 of 560" in text
    assert "| sonar | Accuracy | 0.859 | **0.900** |  |  |" in text and "reaches 1 of the 11 figures" in text
    assert "![" not in text


@pytest.mark.slow
def test_quick_mode_runs_everything_and_keeps_out_of_the_repository(folder, tmp_path, monkeypatch):
    for name in ("RESULTS", "DOCS", "QUICK"):
        monkeypatch.setattr(command, name, tmp_path / name)
    monkeypatch.setattr(data, "ROOT", tmp_path / "elsewhere")
    assert command.main(["all", "report", "--quick", "--data", str(folder)]) == 0
    text = (command.QUICK / "reproduction.md").read_text(encoding="utf-8")
    assert "not yet run" not in text.partition("## BaKer-Nets")[2]
    assert text.count("![") == len(list((command.QUICK / "images").iterdir())) == 5
    for file in command.QUICK.glob("*.json"):
        json.loads(file.read_text(encoding="utf-8"), parse_constant=pytest.fail)  # no NaN
    with pytest.raises(SystemExit):
        command.main(["terms", "--quick", "--out", str(command.RESULTS)])
    assert not command.RESULTS.exists() and not command.DOCS.exists()
