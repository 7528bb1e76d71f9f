"""What each release stored opens with the same predictions, and the programs of its manual run."""

import io
import lzma
import pickle

import pandas as pd
import pytest
import torch
from sklearn.base import clone, is_regressor

from gpytorch_baker import freeze, predict

from .. import release
from ..cases import CASES
from ..helpers import documented_programs, our_warnings, require_python_for, train
from ..release import MODELS, STORED, X, in_float64, mixture

FOLDERS = sorted(path.parent for path in STORED.glob("*/records.pkl.xz"))
RECORDS = {path.name: pickle.loads(lzma.decompress((path / "records.pkl.xz").read_bytes())) for path in FOLDERS}
SERVED = {
    f"{path.parent.name}, {name}": record
    for path in sorted(STORED.glob("*/served.pkl.xz"))
    for name, record in pickle.loads(lzma.decompress(path.read_bytes())).items()
}
TODAYS = documented_programs().values()  # the test of the manual runs these
PROGRAMS = [path for path in sorted(STORED.glob("*/programs/*.txt")) if path.read_text(encoding="utf-8") not in TODAYS]
each_release = pytest.mark.parametrize("records", RECORDS.values(), ids=RECORDS)
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def each(kind):
    found = [(version, *pair) for version, records in RECORDS.items() for pair in records.get(kind, {}).items()]
    return pytest.mark.parametrize(("name", "record"), [pytest.param(n, r, id=f"{v}, {n}") for v, n, r in found])


def assert_same(actual, expected):
    """Draws are made in float32, whose last digit depends on the CPU. The algebra amplifies that by up to 100."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def loaded(state):
    return torch.load(io.BytesIO(state), weights_only=True)


@each("models")
def test_a_pickled_model_predicts_and_trains_as_it_did(name, record):
    case = pickle.loads(record["case"])
    assert_same(mixture(predict(case.model, X, case.likelihood, num_draws=2), case.y[:4]), record["mixture"])
    assert_same(release.training_value(case), record["objective"])
    with our_warnings() as messages:
        train(case.objective, case.both, 2)
    assert messages == []


@each("models")
def test_a_state_dict_predicts_as_it_did(name, record):
    case = in_float64(MODELS[name]())
    case.both.load_state_dict(loaded(record["state"]))
    assert_same(mixture(predict(case.model, X, case.likelihood, num_draws=2), case.y[:4]), record["mixture"])


@each("models")
def test_a_frozen_model_and_its_prediction_are_as_they_were(name, record):
    case = pickle.loads(record["case"])
    other = freeze(case.model, case.likelihood, num_draws=2, seed=1)
    other.load_state_dict(loaded(record["frozen state"]))
    for prediction in (pickle.loads(record["frozen"]).predict(X), other.predict(X), pickle.loads(record["prediction"])):
        assert_same(mixture(prediction, case.y[:4]), record["mixture"])


@each("fitted models")
def test_a_model_that_fit_has_trained(name, record):
    pickled, state, expected = record
    model = release.ready_made(name)
    model.load_state_dict(loaded(state))
    for each_copy in (model, pickle.loads(pickled)):
        assert_same(release.own_mixture(each_copy), expected)


@each("earlier mixtures")
def test_the_first_stored_states_give_their_mixtures(name, record):
    model = CASES[name]().model
    model.load_state_dict(torch.load(STORED / "format1.pt", weights_only=True)[name][0])
    prediction = predict(model.double(), X, num_draws=2)
    assert_same([prediction.draw_means, prediction.draw_variances], record)


@each_release
def test_an_objective_over_several_draws(records):
    pickled, x, y, expected = records["several draws"]
    assert_same(pickle.loads(pickled)(x, y), expected)


@each_release
def test_a_novelty_score(records):
    pickled, state, expected = records["novelty"]
    other = release.novelty_parts()
    other.load_state_dict(loaded(state))
    assert_same([pickle.loads(pickled)(3 * X), other(3 * X)], [expected] * 2)


@each("estimators")
def test_an_estimator(name, record):
    estimator = pickle.loads(record[0])
    for each_copy in (estimator, pickle.loads(pickle.dumps(estimator))):
        assert_same(release.answers(each_copy, X.numpy()), record[1])
    assert clone(estimator).get_params().keys() == estimator.get_params().keys()


@pytest.mark.filterwarnings("ignore:.*ISO 8601")
@pytest.mark.parametrize("record", SERVED.values(), ids=SERVED)
def test_an_estimator_with_its_frozen_module_and_its_prediction(record):
    estimator, x = pickle.loads(record["estimator"]), record["x"]
    x = pd.DataFrame(x) if isinstance(x, dict) else x
    for each_copy in (estimator, pickle.loads(pickle.dumps(estimator))):
        assert_same(release.answers(each_copy, x), record["answers"])
    frozen = estimator.freeze()
    frozen.load_state_dict(loaded(record["frozen state"]))
    for module in (frozen, pickle.loads(record["frozen"])):
        assert_same(module(estimator.numeric_inputs(x)), record["outputs"])
    assert_same(release.summary(pickle.loads(record["prediction"]), is_regressor(estimator)), record["summary"])


@each("surrogates")
def test_a_botorch_model(name, record):
    pytest.importorskip("botorch")
    pickled, state, expected = record
    model = release.surrogate(name).eval()
    model.load_state_dict(loaded(state))
    for each_copy in (model, pickle.loads(pickled)):
        assert_same(release.surrogate_mixture(each_copy), expected)


@pytest.mark.slow
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda p: f"{p.parts[-3]}, {p.stem}")
def test_the_code_of_its_manual_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    require_python_for(code := path.read_text(encoding="utf-8"))
    with our_warnings() as messages:
        exec(code, {"__name__": "docs"})
    assert [text for text in messages if "has not been trained" not in text] == []  # said of the stand-in encoders
