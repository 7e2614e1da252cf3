"""Which nodes an export is to write. Like PyTorch's own flag, it holds for the whole process."""

from __future__ import annotations

from typing import Literal, get_args

Target = Literal["standard", "fused", "tensorrt", "tensorrt-plugin-2"]
TARGETS = get_args(Target)

chosen: str | None = None
"""While it is None, our own functions give standard nodes, and patched code exports as before."""


def checked(argument: str, target: str) -> str:
    if target not in TARGETS:
        raise ValueError(f"{argument} must be one of {[*TARGETS]}, but got {target!r}")
    return target
