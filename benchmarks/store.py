"""Cells of work, and a folder of results that several processes can fill at once."""

import functools
import json
import os
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gpytorch
import torch
from filelock import FileLock, Timeout

Result = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    """One call, ``function(**settings)``, whose result is stored under ``name`` in the file ``group.json``."""

    group: str
    name: str
    function: Callable[..., Result]
    settings: dict[str, Any]


class Store:
    """A JSON file for each group, with a line for each finished cell. The system frees a killed process's locks."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _read(self, group: str) -> dict[str, Any]:
        path = self.folder / f"{group}.json"
        return parsed(path.read_text(encoding="utf-8")) if path.exists() else {}

    def _lock(self, name: str) -> FileLock:
        (self.folder / ".locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / ".locks" / name.replace("/", "_"))

    def record(self, cell: Cell) -> dict[str, Any] | None:
        """What is stored of the cell, unless that came from other settings."""
        record = self._read(cell.group).get(cell.name)
        return record if record and record["settings"] == json.loads(json.dumps(cell.settings)) else None

    def results(self, cells: Sequence[Cell]) -> list[Result]:
        """The results of those cells that are finished."""
        return [record["result"] for record in map(self.record, cells) if record]

    def compute(self, cell: Cell, rerun: bool = False) -> bool:
        """Compute and store the cell, unless it is finished or another process has it. Return whether this call did."""
        claim = self._lock(f"{cell.group}.{cell.name}")
        try:
            claim.acquire(timeout=0)
        except Timeout:
            return False
        try:
            if self.record(cell) and not rerun:
                return False
            start = time.process_time()
            result = rounded(cell.function(**cell.settings))
            seconds = round(time.process_time() - start, 1)
            self._write(cell, {"result": result, "settings": cell.settings, "seconds": seconds, "on": environment()})
            return True
        finally:
            claim.release()

    def _write(self, cell: Cell, record: dict[str, Any]) -> None:
        with self._lock(cell.group):
            records = self._read(cell.group) | {cell.name: record}
            lines = (f"{json.dumps(name)}: {json.dumps(records[name])}" for name in sorted(records))
            partial = self.folder / ".locks" / f"{cell.group}.partial"
            with partial.open("w", encoding="utf-8") as file:
                file.write("{\n" + ",\n".join(lines) + "\n}\n")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.folder / f"{cell.group}.json")


@functools.lru_cache(maxsize=32)
def parsed(text: str) -> dict[str, Any]:
    return json.loads(text)


def rounded(value: Any) -> Any:
    """Five significant digits keep the files small."""
    if isinstance(value, dict):
        return {key: rounded(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(entry) for entry in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def environment() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text(encoding="utf-8").splitlines() if info.exists() else []
    processor = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), None)
    versions = f"torch {torch.__version__.split('+')[0]}, GPyTorch {gpytorch.__version__}"
    return f"{processor or platform.machine()}, {versions}"
