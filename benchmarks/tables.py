"""Markdown from the JSON that a benchmark run writes."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from benchmarks.interface import OURS

Record = dict[str, Any]

# What the summary calls the baselines whose own names say too little.
_BASELINES = {
    "original": "the original kernel",
    "eager": "eager PyTorch",
    "gather": "plain PyTorch",
    "grid_sample": "`grid_sample`",
    "scaled_dot_product_attention": "exact attention",
}
_BOUNDS = ("floor", "plain_sum")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def distinct(records: Iterable[Record], field: str) -> list[Any]:
    return list(dict.fromkeys(record[field] for record in records))


def select(records: Iterable[Record], **fields: str) -> list[Record]:
    wanted = {name.rstrip("_"): text for name, text in fields.items()}
    return [record for record in records if wanted.items() <= record.items()]


def speedup(operator: Record, record: Record) -> float | None:
    """The baseline's float32 time over this record's, if both were timed."""
    baselines = select(
        operator["records"],
        peer=operator["baseline"],
        precision="float32",
        workload=record["workload"],
        pass_=record["pass"],
    )
    if not baselines or "time" not in baselines[0] or "time" not in record:
        return None
    return baselines[0]["time"] / record["time"]


def rivals(records: Iterable[Record]) -> list[Record]:
    """The times of the peers that compute the same function, and so have an error."""
    return [record for record in records if record["peer"] != OURS and "error" in record]


def lead(operator: Record, record: Record) -> float | None:
    """The best rival's time over this record's, in the same precision."""
    case = {name: record[name] for name in ("workload", "precision", "pass")}
    times = [rival["time"] for rival in rivals(select(operator["records"], **case))]
    return min(times) / record["time"] if times else None


def baseline_name(operator: Record) -> str:
    name: str = operator["baseline"]
    return _BASELINES.get(name, name)


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.1f}x" if ratio >= 1.5 else f"{ratio:.2f}x"


def _pass_table(operator: Record, records: list[Record], device: str) -> str:
    def time(microseconds: float) -> str:
        number = microseconds if device == "cuda" else microseconds / 1e3
        return f"{number:.0f}" if number >= 100 else f"{number:.1f}"

    def cell(record: Record) -> str:
        if "time" not in record:
            return "-"
        if "error" not in record:
            return time(record["time"])
        error = f"{record['error']:.0e}" if record["error"] else "exact"
        return f"{time(record['time'])} ({error})"

    def repeatable(record: Record) -> str:
        ratio = speedup(operator, record | {"time": record["repeatable_time"]})
        return time(record["repeatable_time"]) + (f" ({_times(ratio)})" if ratio else "")

    rows = []
    for workload in distinct(records, "workload"):
        found = select(records, workload=workload)
        [ours] = select(found, peer=OURS)
        rows.append(
            [
                workload,
                *map(cell, found),
                _times(speedup(operator, ours)),
                _times(lead(operator, ours)),
                *(time(ours[name]) for name in _BOUNDS if name in ours),
                *([repeatable(ours)] if "repeatable_time" in ours else []),
            ]
        )
    header = ["workload", *distinct(records, "peer")]
    header += [f"against float32 {operator['baseline']}", "against the best rival"]
    header += [name.replace("_", " ") for name in _BOUNDS if name in ours]
    return markdown(header + (["repeatable"] if "repeatable_time" in ours else []), rows)


def _notes(operator: Record) -> list[str]:
    records = operator["records"]
    notes = [f"{peer} is absent: {reason}." for peer, reason in operator["absent"].items()]
    notes += [f"{r['peer']}, {r['precision']}: {r['form']}." for r in records if r.get("form")]
    notes += [
        f"{r['peer']} has no time for {r['workload']}, {r['precision']}: {r['problem']}."
        for r in records
        if "problem" in r
    ]
    return [f"- {note}\n" for note in dict.fromkeys(notes)]


def _host_table(records: list[Record]) -> str:
    peers = distinct(records, "peer")
    times = [[record["host_time"] for record in select(records, peer=peer)] for peer in peers]
    return markdown(["", *peers], [["least to most", *(f"{min(t)} to {max(t)}" for t in times)]])


def full(results: Record) -> str:
    """Every time of one run, with a section for each operator."""
    unit = "microseconds" if results["device"] == "cuda" else "milliseconds"
    introduction = f"{results['hardware']}; {results['software']}. "
    kind = "medians" if results["device"] == "cuda" else "the fastest"
    introduction += f"Times are in {unit}, and are {kind} of at least {results['runs']} runs. "
    introduction += "Errors are in parentheses."
    if results["copy_gb_per_second"]:
        introduction += f" A copy moved {results['copy_gb_per_second']} GB/s."
    parts = [introduction + "\n"]
    for name, operator in results["operators"].items():
        records = operator["records"]
        parts += [f"## {name}\n"]
        for pass_name in distinct(records, "pass"):
            for precision in distinct(records, "precision"):
                chosen = select(records, pass_=pass_name, precision=precision)
                parts += [f"### {pass_name.capitalize()}, {precision}\n"]
                parts += [_pass_table(operator, chosen, results["device"])]
        if with_host_time := [record for record in records if "host_time" in record]:
            parts += ["### Host time of an eager forward call\n"]
            parts += [_host_table(with_host_time)]
        if notes := _notes(operator):
            parts += ["### Notes\n", "".join(notes)]
    return "\n".join(parts)


def _range(ratios: Iterable[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio]
    if not known:
        return "-"
    ends = (
        f"{ratio:.0f}" if ratio >= 9.95 else f"{ratio:.1f}" for ratio in (min(known), max(known))
    )
    return " to ".join(dict.fromkeys(ends)) + "x"


def summary(results: Record) -> str:
    """Each operator's least and greatest speed-up across the workloads: over its baseline in
    float32, and over the best rival on each."""
    operators = results["operators"]
    records = [record for operator in operators.values() for record in operator["records"]]
    columns = list(product(distinct(records, "precision"), distinct(records, "pass")))
    rows = []
    for name, operator in operators.items():
        ours = [select(operator["records"], peer=OURS, pass_=p, precision=n) for n, p in columns]
        ways = {f"`{name}` against {baseline_name(operator)}": speedup}
        if {record["peer"] for record in rivals(operator["records"])} - {operator["baseline"]}:
            ways["… against the best rival"] = lead
        for label, ratio in ways.items():
            rows.append([label, *(_range(ratio(operator, one) for one in some) for some in ours)])
    header = [f"{pass_name}, {precision}" for precision, pass_name in columns]
    return markdown(["speed-up", *header], rows)
