"""Which devices the kernels run on."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from warpgather import _torch
from warpgather._backend import libraries

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_CPU = torch.device("cpu")


def has_kernels(tensor: Tensor) -> bool:
    """Whether kernels are written for its kind of device. Under ROCm tensors say `is_cuda` too."""
    if tensor.is_cuda:
        return torch.version.hip is None
    # Comparing devices is several times as fast as asking for a type.
    return tensor.device == _CPU or tensor.device.type in ("cpu", "meta")


def in_memory(*tensors: Any) -> bool:
    """Whether kernels may work on these directly: they are plain floats on one device, none is
    empty, and no tracer or transform has to see what is done to them."""
    if _torch.is_compiling() or _torch.is_intercepted():
        return False
    device = None
    for one in tensors:
        if not (type(one) is Tensor or type(one) is Parameter) or one.dtype not in FLOATS:
            return False
        if not _torch.has_own_memory(one) or (device or one.device) != one.device:
            return False
        device = one.device
    first = tensors[0]
    return has_kernels(first) and not (first.is_cuda and cuda_problem_on(first.get_device()))


@_torch.constant_when_compiled
def cuda_problem_on(index: int) -> str | None:
    """Why this build cannot run on that GPU, if it cannot."""
    return libraries.CUDA_PROBLEM or _ask_driver(index)


@functools.lru_cache(maxsize=None)
def _ask_driver(index: int) -> str | None:
    if not torch.cuda.is_available():  # Then the tensors are fakes.
        return None
    with torch.cuda.device(index):
        return str(libraries.last_error()) if libraries.core.warpgather_check_cuda_build() else None
