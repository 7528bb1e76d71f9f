"""A fitted estimator in other tools: importances, pipelines, MAPIE, torch.export and ONNX."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.likelihoods import LaplaceLikelihood
from numpy.testing import assert_allclose
from sklearn.base import is_regressor
from sklearn.inspection import permutation_importance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpytorch_baker.estimators import (
    BaKerGPClassifier,
    BaKerGPRegressor,
    BaKerNetClassifier,
    BaKerNetRegressor,
    DKLBNClassifier,
    DKLBNRegressor,
)
from gpytorch_baker.nn import BatchNormExtractor

from ..export.test_export import _quick_exports, batch  # noqa: F401 (a fixture)
from .common import ALL, outputs, quick, table
from .test_frames import fitted, shop

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
exports = pytest.mark.skipif(torch.__version__ < "2.9", reason="Export needs torch 2.9 or later.")


def test_importances_are_the_columns_shares_of_the_variance():
    frame, y = shop(200)
    estimator = fitted(BaKerGPRegressor, frame, y, 30)
    shares = np.array([frame["size"].var(), 4 * (frame["colour"] == "green").var(), 0, 0, 0, 0, 0])
    assert_allclose(estimator.feature_importances_, shares / shares.sum(), atol=0.1)  # 3 s.e. of 200 pairs of rows
    theirs = permutation_importance(estimator, frame, y, n_repeats=2, random_state=0).importances_mean
    assert_allclose(theirs / theirs.sum(), shares / shares.sum(), atol=0.1)


def test_a_pipeline_passes_on_the_deviation():
    x, y = table(BaKerGPRegressor)
    pipeline = make_pipeline(StandardScaler(), quick(BaKerGPRegressor)).fit(x, y)
    assert_allclose(pipeline.predict(x, return_std=True), outputs(pipeline[-1], pipeline[:-1].transform(x)))


def test_mapie_conformalizes_a_frame():
    regression = pytest.importorskip("mapie.regression")
    (frame, y), (held, held_y), (new, new_y) = (shop(n, seed) for seed, n in enumerate((80, 300, 300)))
    conformal = regression.SplitConformalRegressor(quick(BaKerGPRegressor, 10), confidence_level=0.9, prefit=False)
    lower, upper = conformal.fit(frame, y).conformalize(held, held_y).predict_interval(new)[1][..., 0].T
    assert np.mean((lower < new_y) & (new_y < upper)) == pytest.approx(0.9, abs=4.5 * 0.3 * (2 / 300) ** 0.5)


def as_outputs(result, estimator):
    """What a frozen estimator, or a graph of one, returns, in the layout of ``outputs``."""
    parts = [torch.as_tensor(part).detach().numpy() for part in (result if len(result) < 3 else [result])]
    return np.array(parts) if is_regressor(estimator) else parts[0]


@pytest.mark.parametrize("kind", ALL)
def test_a_frozen_estimator_predicts_the_same_and_stays_as_it_is(kind):
    frame, y = shop()
    estimator, new = fitted(kind, frame, y), frame[:6].assign(colour=["pink", *frame["colour"][1:6]])
    frozen, x, expected = estimator.freeze(), estimator.numeric_inputs(new), outputs(estimator, new)
    for parameter in estimator.model_.parameters():
        parameter.data.zero_()
    for module in (frozen, pickle.loads(pickle.dumps(frozen))):
        assert_allclose(as_outputs(module(x), estimator), expected)
    with pytest.raises(ValueError, match="must be n x 7"):
        frozen(x[:, 1:])


def test_a_frozen_estimator_has_gradients_in_the_users_units():
    x, y = table(BaKerGPRegressor)
    frozen = quick(BaKerGPRegressor).fit(100 * x, y).freeze()
    assert torch.autograd.gradcheck(frozen, torch.tensor(100 * x[:2] + 5, requires_grad=True))


def exported_cases():
    frame, y = shop()
    frame.loc[:2, "size"] = np.nan
    frame["sold"] = np.datetime64("2024-01-01") + np.arange(80)
    months = frame[["sold"]].assign(sold=np.datetime64("2024-01") + np.arange(80))
    small, labels, counts = frame[["size", "sold"]], np.digitize(y, [0, 1]), np.exp(y).round()
    return {
        "series": (BaKerGPRegressor, {}, months, np.column_stack([y, np.arange(80) % 12])),
        "counts": (BaKerGPRegressor, {"likelihood": "negative_binomial", "route": "variational"}, small, counts),
        "log-normal": (BaKerGPRegressor, {"likelihood": "lognormal", "route": "streaming"}, small, counts + 1),
        "gp, classes": (BaKerGPClassifier, {}, frame, labels),
        "net": (BaKerNetRegressor, {}, frame, y),
        "net, classes": (BaKerNetClassifier, {}, frame, labels),
        "dklbn": (DKLBNRegressor, {}, small, y),
        "images": (DKLBNClassifier, {}, np.random.default_rng(0).random((80, 6, 6)), labels),
    }


@exports
@pytest.mark.slow
@pytest.mark.parametrize("name", exported_cases())
def test_graphs_predict_as_the_estimator(name, tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    kind, options, inputs, y = exported_cases()[name]
    estimator = quick(kind, num_draws=2 if "DKLBN" in kind.__name__ else 1, **options).fit(inputs, y)
    x, expected = estimator.numeric_inputs(inputs), outputs(estimator, inputs)
    program = torch.export.export(estimator.freeze(), (x[:5].clone(),), dynamic_shapes=batch())
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    for result in (program.module()(x), session.run(None, {"x": x.numpy()})):
        assert_allclose(as_outputs(result, estimator), expected, rtol=1e-5, atol=1e-5)
    x.view(len(x), -1)[0, 0] = torch.inf
    assert np.isnan(session.run(None, {"x": x.numpy()})[0][0]).all()


@exports
@pytest.mark.parametrize(
    ("export", "options", "message"),
    [
        (torch.onnx.export, {"route": "neighbors"}, 'route="variational"'),
        (torch.export.export, {"likelihood": LaplaceLikelihood()}, "one of its names"),
    ],
)
def test_what_cannot_be_exported_says_what_to_fit(export, options, message):
    x, y = table(BaKerGPRegressor)
    with pytest.raises((TypeError, torch.onnx.OnnxExporterError), match=message):
        export(quick(BaKerGPRegressor, num_draws=1, **options).fit(x, y).freeze(), (torch.tensor(x),))


def served(name):
    """A fitted estimator, some inputs, and what its frozen module takes of them."""
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(330, 3)), np.arange(330) % 3
    if name == "sequences":
        x = [generator.normal(size=(2, 5 + i % 4)) for i in range(330)]
    elif name in ("images", "backbone"):
        x = generator.normal(size=(330, 1, 6, 6)).astype("f")
    extractor = BatchNormExtractor.on(torch.nn.Conv2d(1, 4, 3)) if name == "backbone" else None
    estimator = quick(DKLBNClassifier, extractor=extractor, num_draws=2 if name == "images" else None).fit(x, y)
    return estimator, x[:9], torch.from_numpy(x[:9]) if name == "backbone" else estimator.numeric_inputs(x[:9])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table", "images", "sequences", "backbone"])
def test_the_novelty_score_goes_into_the_graph(name):
    estimator, x, numbers = served(name)
    frozen = pickle.loads(pickle.dumps(estimator.freeze(novelty=True, backbone=name == "backbone")))
    sizes = {0: torch.export.Dim("rows")} | ({2: torch.export.Dim.AUTO} if name == "sequences" else {})
    example = torch.nn.functional.pad(numbers[:3], (0, 3 * (name == "sequences")))
    program = torch.export.export(frozen, (example,), dynamic_shapes=(sizes,))
    assert sum(node.op == "call_function" for node in program.graph.nodes) < 800  # no part for each of 32 draws
    graph = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    in_onnx = pytest.importorskip("onnxruntime").InferenceSession(graph).run(None, {"x": numbers.numpy()})
    for probs, scores in (frozen(numbers), program.module()(numbers), in_onnx):
        assert_allclose(np.asarray(probs), estimator.predict_proba(x), atol=1e-4)
        assert_allclose(np.asarray(scores), estimator.novelty_score(x), atol=1e-4)  # fails if it holds a graph
    assert (estimator.is_novel(x, 0.5) == (in_onnx[1] > estimator.novelty_threshold(0.5))).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["numbers", "classes", "panel"])
def test_a_gp_on_neighbours_goes_through_torch_export(name):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"a": generator.normal(size=900), "b": generator.normal(size=900)})
    if name == "panel":
        frame = frame.assign(b=pd.date_range("2024", periods=45).repeat(20), who=[f"s{i % 20}" for i in range(900)])
    kind, y = (BaKerGPClassifier, np.arange(900) % 3) if name == "classes" else (BaKerGPRegressor, np.sin(frame["a"]))
    estimator = quick(kind, route="neighbors", num_draws=None, kl_weight=1.0).fit(frame[20:], y[20:])
    numbers = estimator.numeric_inputs(frame[:20])
    program = torch.export.export(estimator.freeze(), (numbers[:3],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert_allclose(np.array(program.module()(numbers)), outputs(estimator, frame[:20]), atol=1e-4)
