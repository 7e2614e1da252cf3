"""warpgather's operators behind the interfaces of other libraries."""

from __future__ import annotations

from typing import Collection

from warpgather._patching import finder
from warpgather.onnx._target import Target

__all__ = ["install"]


def install(*, stand_in: Collection[str] = (), onnx: Target | None = None) -> None:
    """Makes old extensions' import names, and libraries' sampling functions, lead to warpgather.

    It imports none of them: each is changed when the program imports it, or now if it already has.
    The rest of an installed package stays as it is. It lasts for this process, and a second call
    changes only what its arguments add. What it changes, leaves alone or hands back is logged to
    the logger `warpgather`, at the level INFO.

    Args:
        stand_in: of `"mx_driving"` and `"tileops"`, those to stand in for where they are missing.
            warpgather has only a few of their operators, so by default their imports fail, and a
            program can take its own fallback.
        onnx: the nodes that exports write from now on, as within `warpgather.onnx.exporting`. With
            `"fused"`, ONNX Runtime's sessions in this process can run them. By default, replaced
            code exports as it did without warpgather.
    """
    finder.install(stand_in, onnx)
