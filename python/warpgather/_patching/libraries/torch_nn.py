"""PyTorch's own `MaxPool2d`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from warpgather import _torch
from warpgather._ops import max_pool2d, pool_window, sharding
from warpgather._ops.pool_window import Window
from warpgather._patching import ledger, obstacles
from warpgather._patching.methods import POOLING, Method

_PLACE = "torch.nn.MaxPool2d"
_CPU_LANES = 8
_CPU_MANY_ELEMENTS = 2**20


def forward(original: Any, layer: Any, input: Tensor) -> Any:
    reason = obstacles.of_context(exports_ours=True) or obstacles.of_tensors(input)
    if reason is None and _torch.has_names(input):
        reason = "it got a tensor whose axes have names"
    if reason is None:
        sizes = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
        window = pool_window.window_of(*sizes, bool(layer.ceil_mode))
        if input.dim() in (3, 4) and not _torch.is_exporting() and _is_slower(input, window):
            reason = obstacles.SLOWER
    if reason:
        obstacles.hand_back(_PLACE, reason)
        return original(layer, input)
    ledger.ran(_PLACE)
    if type(input) is not Tensor and sharding.has_dtensor(input):
        return max_pool2d.max_pool2d(input, *window, layer.return_indices)
    return max_pool2d.run_kernels(input, window, bool(layer.return_indices))


def _is_slower(input: Tensor, window: Window) -> bool:
    """Our kernels gain by sharing work among windows, and lose where there are few large ones."""
    rows, columns = pool_window.output_size(input.shape[-2:], window)
    (height, width), (down, across) = window.kernel_size, window.stride
    is_apart = (rows == 1 or down >= height) and (columns == 1 or across >= width)
    has_channels_last = pool_window.has_channels_last(input)
    if input.device.type != "cpu":
        # The backward pass makes up for any loss.
        trains = input.requires_grad and torch.is_grad_enabled()
        are_few = rows == 1 or columns == 1 or (columns <= 4 and width >= 7)
        return is_apart and are_few and not has_channels_last and not trains
    if has_channels_last and input.shape[1] >= _CPU_LANES:
        # PyTorch's kernel is vectorised there. We gain only with small windows on a large input.
        return is_apart and (height * width > 16 or input.numel() < _CPU_MANY_ELEMENTS)
    # With dilation, a vector's lanes are always the windows of one row.
    are_few = columns < _CPU_LANES and (width if columns == 1 else across) > max(columns, 2)
    return are_few and max(window.dilation) > 1


_METHOD = Method(POOLING, forward)


def _recognise(kind: type, function: Any) -> Method | None:
    is_pytorchs = function.__globals__.get("__name__") == nn.MaxPool2d.__module__
    return _METHOD if is_pytorchs and function is nn.MaxPool2d.forward else None


LAYERS = [_recognise]
