"""Export to ONNX. A plain `torch.onnx.export` needs none of this; see docs/guide/deployment.md."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

from warpgather import _backend, _torch
from warpgather.onnx import _target, _torchscript
from warpgather.onnx._defaults import offer_translations
from warpgather.onnx._target import Target

__all__ = ["exporting", "runtime_library", "translations"]

_backend.exporters.on_fake_trace = offer_translations
_backend.exporters.record_for_onnx = _torchscript.record


@contextlib.contextmanager
def exporting(target: Target) -> Iterator[None]:
    """Within it, both exporters of `torch.onnx.export` write these nodes, in every thread.

    That includes the layers which `accelerate` or `compat.install` has replaced.

    Args:
        target: `"standard"` gives standard operators. `"fused"` makes deformable attention,
            deformable aggregation and geometric kernel attention one node each, for
            `runtime_library()`. `"tensorrt"` and `"tensorrt-plugin-2"` make deformable attention
            the node of version 1 or 2 of TensorRT's own plugin; that has never run in TensorRT.
    """
    outer, _target.for_block = _target.for_block, _target.checked("exporting: target", target)
    try:
        yield
    finally:
        _target.for_block = outer


def translations(target: Target) -> dict[Any, Callable[..., Any]]:
    """A `custom_translation_table` for the newer exporter, with the targets of `exporting`."""
    _target.checked("translations: target", target)
    if not _torch.HAS_STABLE_ABI:
        raise _torch.too_old("translations: the newer ONNX exporter", "2.10")
    try:
        from warpgather.onnx import _dynamo
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"translations: export to ONNX needs {error.name}. Run `pip install onnx onnxscript`.",
            name=error.name,
        ) from error
    return _dynamo.table(target)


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
