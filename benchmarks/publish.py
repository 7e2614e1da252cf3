"""Rewrites the tables of docs/performance.md, and the charts, from benchmarks/results."""

import json
import re
from pathlib import Path

from benchmarks import chart, lsh_scaling_chart, tables

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def _load(name: str) -> tables.Record:
    return json.loads((RESULTS / name).read_text())


def with_tables(page: str) -> str:
    """Fills each `<!-- from NAME.json -->` ... `<!-- end -->` with that file's tables."""
    return re.sub(
        r"<!-- from (\S+) -->.*?<!-- end -->",
        lambda match: f"<!-- from {match[1]} -->\n{tables.full(_load(match[1]))}<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def main() -> None:
    PAGE.write_text(with_tables(PAGE.read_text()))
    chart.draw([_load("cuda.json"), _load("cpu.json")], PAGE.with_name("speedup.png"))
    scaling = [_load(f"lsh_scaling_{device}.json") for device in ("cuda", "cpu")]
    lsh_scaling_chart.draw(scaling, PAGE.with_name("lsh_scaling.png"))


if __name__ == "__main__":
    main()
