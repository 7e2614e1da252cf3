"""Rewrites the manual's generated tables and charts from benchmarks/results."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from benchmarks import chart, layers, lsh_scaling_chart, model_table, tables

RESULTS = Path(__file__).parent / "results"
ROOT = Path(__file__).parent.parent
IMAGES = ROOT / "docs" / "images"

_BLOCK = re.compile(r"<!-- (\w+) from ([\w. ]+) -->.*?<!-- end -->", re.DOTALL)
_KINDS: dict[str, Callable[..., str]] = {
    "operators": tables.full,
    "operator_summary": tables.summary,
    "layers": layers.table,
    "models": model_table.table,
    "model_summary": model_table.summary,
}


def _load(name: str) -> tables.Record:
    return json.loads((RESULTS / name).read_text())


def pages() -> list[Path]:
    """The pages that have a generated table."""
    candidates = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    return [page for page in candidates if _BLOCK.search(page.read_text())]


def with_tables(page: str) -> str:
    """Fills each `<!-- KIND from NAME.json ... -->` ... `<!-- end -->` from those files."""

    def filled(match: re.Match[str]) -> str:
        kind, names = match.groups()
        text = _KINDS[kind](*map(_load, names.split()))
        return f"<!-- {kind} from {names} -->\n\n{text}\n<!-- end -->"

    return _BLOCK.sub(filled, page)


def main() -> None:
    for page in pages():
        page.write_text(with_tables(page.read_text()))
    chart.draw(_load("cuda.json"), IMAGES / "speedup.png")
    chart.draw(_load("cpu.json"), IMAGES / "speedup_cpu.png")
    scaling = [_load(f"lsh_scaling_{device}.json") for device in ("cuda", "cpu")]
    lsh_scaling_chart.draw(scaling, IMAGES / "lsh_scaling.png")


if __name__ == "__main__":
    main()
