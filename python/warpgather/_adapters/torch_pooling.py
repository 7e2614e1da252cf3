"""PyTorch's own `MaxPool2d`."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from warpgather import _dispatch, _pool_window
from warpgather._adapters import instance
from warpgather.nn import MaxPool2d


# Pickled models refer to this function, and the next, by module and name.
def forward(layer: Any, input: Tensor) -> Any:
    if not isinstance(input, Tensor) or _has_kernel(input):
        return MaxPool2d.forward(layer, input)
    # Such a layer is in nearly every model, which must go on taking whatever it took before.
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"warpgather has no max_pool2d kernel for {input.dtype} tensors ({input.layout}) on "
            f"{input.device.type}, so an accelerated MaxPool2d runs PyTorch's on them",
            stacklevel=1,  # Always this line, so that each message is shown once.
        )
    return nn.MaxPool2d.forward(layer, input)


def _has_kernel(input: Tensor) -> bool:
    is_plain_float = input.dtype in _pool_window.DTYPES and input.layout == torch.strided
    return is_plain_float and _dispatch.has_kernels(input)


def replicate(layer: Any) -> nn.Module:
    return instance.replica(layer, attributes)


def attributes(layer: nn.Module) -> dict[str, Any]:
    return instance.attributes(layer, forward, replicate)


def is_plain(layer: nn.Module) -> bool:
    """Whether neither its class nor the instance has a `forward` of its own."""
    return instance.forward_owner(layer) is nn.MaxPool2d and "forward" not in vars(layer)


def is_replaced(layer: nn.Module) -> bool:
    return isinstance(layer, MaxPool2d) or instance.runs(layer, forward)
