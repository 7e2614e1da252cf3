"""Which devices the kernels run on."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._backend import libraries

_CPU = torch.device("cpu")


def has_kernels(tensor: Tensor) -> bool:
    """Whether kernels are written for its kind of device. Under ROCm tensors say `is_cuda` too."""
    if tensor.is_cuda:
        return torch.version.hip is None
    # Comparing devices is several times as fast as asking for a type.
    return tensor.device == _CPU or tensor.device.type in ("cpu", "meta")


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
