"""Stores a benchmark's results beside it, with the versions that gave them."""

import json
import platform
from pathlib import Path
from typing import Any

import gpytorch
import torch

RESULTS = Path(__file__).parent / "results"


def save(name: str, results: dict[str, Any]) -> None:
    setting = {
        "torch": torch.__version__,
        "gpytorch": gpytorch.__version__,
        "machine": platform.machine(),
        "threads": torch.get_num_threads(),
    }
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps({"setting": setting, "results": results}, indent=1) + "\n")
