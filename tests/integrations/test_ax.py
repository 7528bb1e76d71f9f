"""The manual's lines for Ax."""

import re
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_manuals_strategy_runs_and_can_be_saved(tmp_path):
    ax, names = pytest.importorskip("ax"), {}
    manual = (Path(__file__).parents[2] / "docs" / "botorch.md").read_text("utf-8")
    exec(re.search(r"(?s)```py\n(.*?)```", manual)[1], names)
    client = ax.Client(random_seed=0)
    client.configure_experiment([ax.RangeParameterConfig("x", (0.0, 1.0), "float")])
    client.configure_optimization("-loss")
    client.set_generation_strategy(names["strategy"])
    for _ in range(8):
        ((index, point),) = client.get_next_trials(1).items()
        client.complete_trial(index, {"loss": (point["x"] - 0.3) ** 2})
    model = names["strategy"].adapter.generator.surrogate.model
    assert isinstance(model, names["BaKerGP"]) and hasattr(model.likelihood, "noise_at")
    assert abs(client.get_best_parameterization()[0]["x"] - 0.3) < 0.1
    client.save_to_json_file(str(tmp_path / "client.json"))
    assert len(ax.Client.load_from_json_file(str(tmp_path / "client.json")).get_next_trials(1)) == 1
