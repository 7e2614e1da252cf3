"""Rewrites the tables of docs/guide/performance.md, and the charts, from benchmarks/results."""

import json
import re
from pathlib import Path

from benchmarks import chart, lsh_scaling_chart, model_table, tables

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parent.parent / "docs" / "guide" / "performance.md"


def _load(name: str) -> tables.Record:
    return json.loads((RESULTS / name).read_text())


def with_tables(page: str) -> str:
    """Fills each `<!-- from NAME.json -->` ... `<!-- end -->` with that file's tables."""

    def filled(match: re.Match[str]) -> str:
        results = _load(match[1])
        text = model_table.table(results) if "models" in results else tables.full(results)
        return f"<!-- from {match[1]} -->\n{text}<!-- end -->"

    return re.sub(r"<!-- from (\S+) -->.*?<!-- end -->", filled, page, flags=re.DOTALL)


def main() -> None:
    PAGE.write_text(with_tables(PAGE.read_text()))
    chart.draw([_load("cuda.json"), _load("cpu.json")], PAGE.parent.parent / "images" / "speedup.png")
    scaling = [_load(f"lsh_scaling_{device}.json") for device in ("cuda", "cpu")]
    lsh_scaling_chart.draw(scaling, PAGE.parent.parent / "images" / "lsh_scaling.png")


if __name__ == "__main__":
    main()
