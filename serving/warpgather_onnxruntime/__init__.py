"""Runs ONNX models that have warpgather's fused nodes. It needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnxruntime

__all__ = ["library", "session"]


def library() -> str:
    """The path to give to `onnxruntime.SessionOptions.register_custom_ops_library`."""
    return str(Path(__file__).with_name("libwarpgather_onnxruntime.so"))


def session(path_or_bytes: Any, sess_options: Any = None, *arguments: Any, **keywords: Any) -> Any:
    """An `onnxruntime.InferenceSession` that knows the fused nodes, from the same arguments."""
    options = sess_options or onnxruntime.SessionOptions()
    options.register_custom_ops_library(library())
    return onnxruntime.InferenceSession(path_or_bytes, options, *arguments, **keywords)
