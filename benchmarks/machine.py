"""Where a run takes place, and what it says of that."""

import argparse
import platform
from pathlib import Path

import torch

import warpgather as wg
from warpgather._backend import cpu_isa


def parse_with_device(
    parser: argparse.ArgumentParser, arguments: list[str] | None
) -> argparse.Namespace:
    """Adds `--device`, which is the GPU by default if there is one."""
    has_gpu = torch.cuda.is_available()
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not has_gpu:
        parser.error("--device is cuda, but PyTorch sees no GPU")
    return options


def describe(device: torch.device) -> dict[str, str]:
    return {
        "device": device.type,
        "hardware": _hardware(device),
        "software": f"warpgather {wg.__version__}, PyTorch {torch.__version__}",
    }


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = {key.strip(): text.strip() for key, _, text in (line.partition(":") for line in lines)}
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return f"{name}, {cpu_isa()}, {torch.get_num_threads()} threads"
