"""LSH attention's time and memory as sequences grow, and its error as hashes do."""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import warpgather as wg
from benchmarks import machine, memory, timing, workloads
from benchmarks.lsh_attention import EXACT, exact_attention
from benchmarks.tables import Record
from warpgather._accuracy import output_and_gradients, relative_error

MODES = ("inference", "training")
_CHANNELS = 64
_TIMED_HASHES = (32, 64)


class _Setting(NamedTuple):
    heads: int
    dtype: torch.dtype
    longest_exact: int


_SETTINGS = {"cuda": _Setting(48, torch.bfloat16, 2**16), "cpu": _Setting(4, torch.float32, 2**14)}


def _task(mode: str, attend: Callable[..., Tensor], tensors: Tensor) -> timing.Task:
    *inputs, grad_output = tensors
    if mode == "training":
        return partial(output_and_gradients, attend, inputs, grad_output)
    return partial(attend, *inputs)


def _costs(device: torch.device, tokens: int) -> Iterator[Record]:
    """On random vectors. Exact attention counts with its fastest backend."""
    heads, dtype, longest_exact = _SETTINGS[device.type]
    tensors = torch.randn(4, heads, tokens, _CHANNELS, device=device, dtype=dtype)
    methods: dict[str, dict[str, Callable[..., Tensor]]] = {
        f"{hashes} hashes": {"": partial(wg.lsh_attention, num_hashes=hashes)}
        for hashes in _TIMED_HASHES
    }
    if tokens <= longest_exact:
        methods[EXACT] = exact_attention(tensors)
    for mode in MODES:
        for method, forms in methods.items():
            found: list[Record] = []
            for form, attend in forms.items():
                task = _task(mode, attend, tensors)
                try:
                    peak = memory.peak_bytes(task, device)  # The warm-up too.
                except RuntimeError as error:
                    if method != EXACT:
                        raise
                    print(f"{form} did not run: {error}")
                    continue
                [time] = timing.median_times([task], device, runs=3, seconds=0.2)
                found.append({"form": form, "time": round(time, 1), "bytes": peak})
            if found:
                best = min(found, key=lambda record: record["time"])
                yield {"tokens": tokens, "mode": mode, "method": method} | best


def _errors(device: torch.device, workload: str) -> Iterator[Record]:
    """Of the output on two of the workload's heads, in float32."""
    given = workloads.lsh(workload)
    inputs = [given[name][:2].to(device) for name in ("query", "key", "value")]
    bits = given["hash_code_len"]
    expected = wg.reference.lsh_expectation(*(t.double() for t in inputs), code_bits=bits)
    for hashes in (2**power for power in range(3, 11)):
        found = wg.lsh_attention(*inputs, num_hashes=hashes, code_bits=bits)
        error = round(relative_error(found, expected), 4)
        yield {"workload": workload, "hashes": hashes, "error": error}


def _shown(records: Iterator[Record]) -> Iterator[Record]:
    for record in records:
        print(", ".join(f"{name} {value}" for name, value in record.items() if value), flush=True)
        yield record


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lsh_scaling", description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2**n for n in range(10, 17)])
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the JSON")
    options = machine.parse_with_device(parser, arguments)
    if min(options.tokens) < 1:
        parser.error(f"--tokens must be at least 1, but has {min(options.tokens)}")

    options.out.mkdir(parents=True, exist_ok=True)
    device, setting = torch.device(options.device), _SETTINGS[options.device]
    torch.manual_seed(0)
    results = {
        **machine.describe(device),
        "heads": setting.heads,
        "channels": _CHANNELS,
        "dtype": str(setting.dtype).removeprefix("torch."),
        "costs": [r for tokens in options.tokens for r in _shown(_costs(device, tokens))],
        "errors": [r for workload in workloads.LSH for r in _shown(_errors(device, workload))],
    }
    path = options.out / f"lsh_scaling_{device.type}.json"
    path.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Times are in microseconds. Wrote {path}")


if __name__ == "__main__":
    main()
