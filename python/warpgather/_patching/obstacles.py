"""Why a call has to go back to the code that we replaced. Each function returns that, or None."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Proxy

from warpgather import _backend, _torch
from warpgather._ops import checks, sharding
from warpgather._patching import ledger
from warpgather.onnx import _target

# What an unedited program traces, exports or counts must not depend on warpgather.
TRACE = "torch.jit.trace, or an exporter that is built on it, was running"
FX = "torch.fx was tracing"
EXPORT = "torch.export was running"
FLOPS = "FLOPs were being counted"
PROBE = "it was being tried"
SLOWER = "PyTorch's own kernel is faster on such windows"
HOOK = "its inner layer has a hook or a forward of its own, so it ran unfused"
UNFUSED = "the fused kernel cannot serve this call, so the layer ran unfused"
EXPECTATION = "it computes the quadratic expectation"
OLD = "torch.compile, a transform or forward mode was running, which needs PyTorch 2.4"
# These need no warning.
_ROUTINE = frozenset([TRACE, FX, EXPORT, FLOPS, PROBE, SLOWER, HOOK, UNFUSED, EXPECTATION])


def hand_back(place: str, reason: str) -> None:
    ledger.handed_back(place, reason, reason not in _ROUTINE)


def of_context(exports_ours: bool, samples: bool = False) -> str | None:
    """Code that `samples` is ours in any export for which the user has chosen ONNX nodes."""
    if not _torch.HAS_CUSTOM_OPERATORS and (
        _torch.is_compiling() or _torch.transform_in_progress() or _torch.is_in_forward_mode()
    ):
        return OLD
    if _torch.is_compiling():
        is_handed_back = not exports_ours and _torch.is_exporting()
        return EXPORT if is_handed_back and not (samples and _target.chosen()) else None
    if _torch.is_jit_tracing():
        return None if samples and _target.chosen() and _torch.is_tracing_for_onnx() else TRACE
    if _torch.is_counting_flops():
        return FLOPS
    return PROBE if ledger.thread.is_probing else None


def of_tensors(*tensors: Any) -> str | None:
    """For a call's data, which must be floats on one device."""
    for tensor in tensors:
        if type(tensor) is not Tensor and (reason := _of_type(tensor)):
            return reason
        if tensor.dtype not in _backend.FLOATS:
            return f"it got a tensor of {tensor.dtype}"
        if not _torch.is_strided(tensor):
            return "it got a tensor that is not strided"
        if not _torch.HAS_CUSTOM_OPERATORS and _torch.is_wrapped(tensor):
            return OLD
    first = tensors[0]
    for tensor in tensors[1:]:
        if tensor.device != first.device:
            return "it got tensors on several devices"
    return of_device(first)


def of_device(tensor: Tensor) -> str | None:
    if not _backend.has_kernels(tensor):
        return f"there is no kernel for {checks.kind_of(tensor.device)} tensors"
    return _backend.cuda_problem_on(tensor.device.index) if tensor.is_cuda else None


def _of_type(item: Any) -> str | None:
    if isinstance(item, Proxy):
        return FX
    if isinstance(item, Tensor) and (
        not _torch.has_own_dispatch(item) or (_torch.HAS_DTENSOR and sharding.has_dtensor(item))
    ):
        return None
    return f"it got a {type(item).__name__} for a tensor"
