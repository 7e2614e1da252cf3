"""Which nodes an export is to write. Like PyTorch's own flag, it holds in every thread."""

from __future__ import annotations

from typing import Callable, Literal, get_args

Target = Literal["standard", "fused", "tensorrt", "tensorrt-plugin-2"]
TARGETS = get_args(Target)

for_process: str | None = None
for_block: str | None = None
on_translation: Callable[[str], None] | None = None  # Gets the operator's name.


def chosen() -> str | None:
    """Without one, our own functions give standard nodes, and patched code exports as before."""
    return for_block or for_process


def checked(argument: str, target: str) -> str:
    if target not in TARGETS:
        raise ValueError(f"{argument} must be one of {[*TARGETS]}, but got {target!r}")
    return target
