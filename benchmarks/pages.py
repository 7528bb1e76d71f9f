"""Writes the stored results into ``docs/results.md``: ``python -m benchmarks pages``.

There the line ``<!-- NAME 2 -->`` is followed by the second table of that benchmark's report.
"""

import functools
import importlib
import re
from pathlib import Path

from .command import RESULTS
from .store import Store

PAGE = Path(__file__).parents[1] / "docs/results.md"
TABLE = r"(?:^\|.*\n)"


@functools.cache
def tables_of(name: str) -> list[str]:
    report = importlib.import_module(f"benchmarks.{name}").report(Store(RESULTS))
    return re.findall(f"{TABLE}+", f"{report}\n", re.MULTILINE)


def with_tables(text: str) -> str:
    def filled(match: re.Match[str]) -> str:
        return match[1] + tables_of(match[2])[int(match[3]) - 1]

    return re.sub(rf"(<!-- (\w+) (\d+) -->\n){TABLE}*", filled, text, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
