"""Makes an unedited program's ONNX exports write the chosen nodes."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from typing import Any

from warpgather import onnx
from warpgather._patching import ledger
from warpgather.onnx import _target


def choose(target: str) -> None:
    _target.for_process, _target.on_translation = target, ledger.exported
    # Patched code compares sizes only to see that the example's arguments fit each other.
    warnings.filterwarnings(
        "ignore", "Converting a tensor to a Python bool", module=r"warpgather\."
    )
    if target == "fused" and importlib.util.find_spec("onnxruntime"):
        _give_sessions_our_nodes(importlib.import_module("onnxruntime"))


@functools.lru_cache(maxsize=None)
def _give_sessions_our_nodes(onnxruntime: Any) -> None:
    """Many export scripts go on to run, simplify or quantise the file."""
    initialise = onnxruntime.InferenceSession.__init__

    @functools.wraps(initialise)
    def with_our_nodes(
        session: Any, path_or_bytes: Any, sess_options: Any = None, *rest: Any, **named: Any
    ) -> None:
        options = sess_options or onnxruntime.SessionOptions()
        try:
            options.register_custom_ops_library(onnx.runtime_library())
        except RuntimeError as error:
            warnings.warn(f"ONNX Runtime cannot run the fused nodes. {error}", stacklevel=2)
        initialise(session, path_or_bytes, options, *rest, **named)

    onnxruntime.InferenceSession.__init__ = with_our_nodes
