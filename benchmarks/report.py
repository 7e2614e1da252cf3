"""A run's JSON and tables. They are rewritten after each case, since a peer may end the process."""

import json
from collections.abc import Collection, Mapping
from itertools import product
from pathlib import Path

from benchmarks import tables
from benchmarks.interface import PRECISIONS, Operator
from benchmarks.tables import Record


class OtherRunError(Exception):
    """The stored cases were measured in another way, so new ones must not join them."""


class Report:
    def __init__(
        self, stem: Path, conditions: Record, order: Mapping[str, Operator], resume: bool
    ) -> None:
        """`conditions` are what all cases of a run share, such as the hardware."""
        self._order = order
        self.json, self.markdown = stem.with_suffix(".json"), stem.with_suffix(".md")
        self.results: Record = {**conditions, "copy_gb_per_second": None, "operators": {}}
        if resume and self.json.exists():
            try:
                self.results = json.loads(self.json.read_text())
            except ValueError as error:
                raise OtherRunError(f"{self.json} must be JSON, but is not: {error}") from error
            for name, condition in conditions.items():
                self._require_the_same(name, self.results.get(name), condition)

    def has(self, operator: str, workload: str, precision: str) -> bool:
        return bool(tables.select(self._records(operator), workload=workload, precision=precision))

    def peers(self, operator: str) -> list[str]:
        return tables.distinct(self._records(operator), "peer")

    def require_peers(self, operator: str, peers: Collection[str]) -> None:
        if stored := self.peers(operator):
            self._require_the_same(f"peers of {operator}", stored, list(peers))

    def add(self, operator: str, heading: Record, records: list[Record]) -> None:
        """Stores one case, where a run without a break would have it."""
        cases = list(product(self._order[operator].workloads, PRECISIONS))
        records = self._records(operator) + records
        records.sort(key=lambda record: cases.index((record["workload"], record["precision"])))
        stored = self.results["operators"] | {operator: heading | {"records": records}}
        self.results["operators"] = {name: stored[name] for name in self._order if name in stored}
        # Renamed into place, so that a kill during the write loses no earlier case.
        draft = self.json.with_suffix(".part")
        draft.write_text(json.dumps(self.results, indent=1) + "\n")
        draft.replace(self.json)
        self.markdown.write_text(tables.full(self.results))

    def _records(self, operator: str) -> list[Record]:
        return self.results["operators"].get(operator, {}).get("records", [])

    def _require_the_same(self, name: str, stored: object, now: object) -> None:
        if stored != now:
            raise OtherRunError(
                f"{name} must be {stored!r}, as in {self.json}, but this run has {now!r}"
            )
