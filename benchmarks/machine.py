"""What a run says of where it ran."""

import platform
from pathlib import Path

import torch

import warpgather as wg
from warpgather._native import ops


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
    return f"{name}, {ops._cpu_isa()}, {torch.get_num_threads()} threads"
