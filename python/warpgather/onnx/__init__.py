"""Export to ONNX. A plain `torch.onnx.export` needs none of this; see docs/guide/deployment.md."""

from __future__ import annotations

from typing import Any, Callable, Literal

from warpgather import _backend, _torch
from warpgather.onnx._defaults import offer_translations

__all__ = ["runtime_library", "translations"]

_backend.TRACE_LISTENERS.append(offer_translations)


def translations(target: Literal["fused", "tensorrt"]) -> dict[Any, Callable[..., Any]]:
    """A `custom_translation_table` for `torch.onnx.export`.

    Args:
        target: `"fused"` makes deformable attention, deformable aggregation and geometric kernel
            attention one node each, for `runtime_library()`. `"tensorrt"` makes deformable
            attention the node of TensorRT's own plugin; that has never been run in TensorRT.
    """
    if target not in ("fused", "tensorrt"):
        raise ValueError(f"translations: target must be 'fused' or 'tensorrt', but got {target!r}")
    if not _torch.HAS_STABLE_ABI:
        raise _torch.too_old("translations: export to ONNX", "2.10")
    try:
        from warpgather.onnx import _tables
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"translations: export to ONNX needs {error.name}. Run `pip install onnx onnxscript`.",
            name=error.name,
        ) from error
    return {**_tables.STANDARD, **(_tables.FUSED if target == "fused" else _tables.TENSORRT)}


def runtime_library() -> str:
    """The path to give to `onnxruntime.SessionOptions.register_custom_ops_library`."""
    library = _backend.find("libwarpgather_onnxruntime.so")
    if library is None:
        raise RuntimeError(
            "runtime_library: this warpgather was built without ONNX Runtime's headers. Unpack a "
            "release of ONNX Runtime 1.17 or later, or install conda-forge's onnxruntime-cpp; set "
            "ONNXRUNTIME_ROOT to the folder that holds its `include`, set "
            f"WARPGATHER_ONNXRUNTIME=ON and run {_backend.REINSTALL}."
        )
    return str(library)
