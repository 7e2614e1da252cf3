"""The functions of `mmcv._ext` that torchvision has operators for.

They take mmcv's arguments, and fill or add to the caller's buffers as mmcv does. Its scratch
tensors (`ones`, `columns`) and `im2col_step` are not needed. 16-bit tensors are computed in
float32, since torchvision's support for them depends on its version and the device.
"""

from __future__ import annotations

import importlib
import threading
import warnings
from ctypes import c_float
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpgather import _torch

_AVERAGE = 1  # mmcv's number for pool_mode="avg".
_mode_lock = threading.Lock()  # Deterministic mode is shared by all threads.


def _call(name: str, first: Tensor, *arguments: Any) -> Any:
    """Runs an operator of torchvision. Those named here keep their schemas from version 0.10."""
    try:
        importlib.import_module("torchvision")
    except ImportError as error:
        raise ImportError(
            "without mmcv's compiled extension, this operator needs torchvision. Install the "
            f"version that goes with PyTorch {torch.__version__}: "
            f"pip install torchvision torch=={torch.__version__.partition('+')[0]}"
        ) from error
    # Autocast would narrow the matrix products inside the operator.
    with _torch.without_autocast(first.device.type):
        return getattr(torch.ops.torchvision, name)(first, *arguments)


def _call_backward(name: str, grad_output: Tensor, *arguments: Any) -> Any:
    """On a GPU both libraries add atomically. In deterministic mode only torchvision refuses to."""
    with _mode_lock:
        if (
            _torch.only_warns_of_nondeterminism()
            or not torch.are_deterministic_algorithms_enabled()
        ):
            return _call(name, grad_output, *arguments)
        if grad_output.is_cuda:
            warnings.warn(
                "the gradients of mmcv's deformable convolutions and RoIAlign are not "
                "deterministic on a GPU, with or without its compiled extension",
                stacklevel=1,
            )
        torch.use_deterministic_algorithms(False)
        try:
            return _call(name, grad_output, *arguments)
        finally:
            torch.use_deterministic_algorithms(True)


def _widened(first: Tensor, *others: Tensor) -> list[Tensor]:
    """Contiguous, and all in the first one's dtype, or in float32 if that is wider."""
    dtype = torch.promote_types(first.dtype, torch.float32)
    return [tensor.to(dtype).contiguous() for tensor in (first, *others)]


class _Window(NamedTuple):
    """In the order of torchvision's arguments."""

    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    offset_groups: int


def _convolution_arguments(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    window: _Window,
) -> list[Any]:
    has_mask = mask is not None
    mask = input.new_zeros(input.shape[0], 1) if mask is None else mask
    bias = input.new_zeros(weight.shape[0]) if bias is None else bias
    return [*_widened(input, weight, offset, mask, bias), *window, has_mask]


def _convolve(*arguments: Any) -> Tensor:
    return _call("deform_conv2d", *_convolution_arguments(*arguments))


def _convolution_gradients(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    window: _Window,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Those of the input, weight, offset, mask and bias."""
    _, grad_output, offset = _widened(input, grad_output, offset)
    arguments = _convolution_arguments(input, weight, offset, mask, None, window)
    gradients = _call_backward("_deform_conv2d_backward", grad_output, *arguments)
    # At a coordinate of exactly -1 torchvision has a slope and mmcv has none. A fresh layer
    # samples there all along its padding.
    gradients[2].masked_fill_(_coordinates(offset, weight, window) == -1, 0)
    return gradients


def _coordinates(offset: Tensor, weight: Tensor, window: _Window) -> Tensor:
    """The y or x at which each offset samples."""

    def along(dim: int, stride: int, pad: int, dilation: int) -> Tensor:
        taps = torch.arange(weight.shape[dim], device=offset.device) * dilation
        return taps[:, None] + torch.arange(offset.shape[dim], device=offset.device) * stride - pad

    y = along(2, window.stride_h, window.pad_h, window.dilation_h)[:, None, :, None]
    x = along(3, window.stride_w, window.pad_w, window.dilation_w)[None, :, None, :]
    grid = torch.stack(torch.broadcast_tensors(y, x), 2)  # [kernel_h, kernel_w, 2, out_h, out_w]
    return offset + grid.flatten(0, 2).repeat(window.offset_groups, 1, 1)


def _read_flat(name: str, tensor: Tensor, channels: int, output: Tensor) -> Tensor:
    """The modulated convolution reads each image's offsets and mask as flat buffers.

    DyHead and GLIP pass those of a larger map, and their checkpoints were trained that way.
    """
    batch, _, height, width = output.shape
    rows, count = tensor.flatten(1), channels * height * width
    if rows.shape[0] != batch or rows.shape[1] < count:
        raise RuntimeError(
            f"modulated_deform_conv: {name} must have shape {[batch, channels, height, width]}, "
            f"but got {[*tensor.shape]}"
        )
    return rows[:, :count].reshape(batch, channels, height, width)


def _write_flat(buffer: Tensor, gradient: Tensor) -> None:
    whole, rows = buffer.contiguous(), gradient.flatten(1)
    whole.flatten(1)[:, : rows.shape[1]] = rows
    buffer.copy_(whole)


@torch.no_grad()
def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    window = _Window(
        stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, group, deformable_group
    )
    taps = deformable_group * kernel_h * kernel_w
    offset = _read_flat("offset", offset, 2 * taps, output)
    mask = _read_flat("mask", mask, taps, output)
    output.copy_(_convolve(input, weight, offset, mask, bias if with_bias else None, window))


@torch.no_grad()
def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    """Overwrites `grad_offset` and `grad_mask`, and adds to the other three."""
    window = _Window(
        stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, group, deformable_group
    )
    taps = deformable_group * kernel_h * kernel_w
    offset = _read_flat("offset", offset, 2 * taps, grad_output)
    mask = _read_flat("mask", mask, taps, grad_output)
    of_input, of_weight, of_offset, of_mask, of_bias = _convolution_gradients(
        grad_output, input, weight, offset, mask, window
    )
    grad_input.add_(of_input)
    grad_weight.add_(of_weight)
    _write_flat(grad_offset, of_offset)
    _write_flat(grad_mask, of_mask)
    if with_bias:
        grad_bias.add_(of_bias)


@torch.no_grad()
def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    window = _Window(dH, dW, padH, padW, dilationH, dilationW, group, deformable_group)
    output.copy_(_convolve(input, weight, offset, None, None, window))


@torch.no_grad()
def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradInput: Tensor,
    gradOffset: Tensor,
    weight: Tensor,
    columns: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    """Adds to `gradInput`, and overwrites `gradOffset`."""
    window = _Window(dH, dW, padH, padW, dilationH, dilationW, group, deformable_group)
    of_input, _, of_offset, _, _ = _convolution_gradients(
        gradOutput, input, weight, offset, None, window
    )
    gradInput.add_(of_input)
    gradOffset.copy_(of_offset)


@torch.no_grad()
def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradWeight: Tensor,
    columns: Tensor,
    ones: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    scale: float,
    im2col_step: int,
) -> None:
    """Adds to `gradWeight`."""
    window = _Window(dH, dW, padH, padW, dilationH, dilationW, group, deformable_group)
    # The weight's gradient depends only on its shape, so the buffer can take its place.
    _, of_weight, *_ = _convolution_gradients(gradOutput, input, gradWeight, offset, None, window)
    gradWeight.add_(of_weight, alpha=scale)


@torch.no_grad()
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    if boxes.numel() == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    # Sorted as mmcv sorts them, so that equal scores keep its order.
    order = scores.sort(dim=0, descending=True).indices
    [boxes] = _widened(boxes[order])
    boxes[:, 2:] += offset
    ranks = torch.arange(len(order), 0, -1, dtype=boxes.dtype, device=boxes.device)
    # mmcv rounds the threshold to float32, so that an IoU of 3 / 10 is not above 0.3.
    return order[_call("nms", boxes, ranks, c_float(iou_threshold).value)]


def _check_pool_mode(pool_mode: int) -> None:
    if pool_mode != _AVERAGE:
        raise NotImplementedError(
            "roi_align: pool_mode='max' needs mmcv's compiled extension; warpgather's stand-in "
            "has only pool_mode='avg'"
        )


@torch.no_grad()
def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    _check_pool_mode(pool_mode)
    bins = (spatial_scale, aligned_height, aligned_width)
    output.copy_(_call("roi_align", *_widened(input, rois), *bins, sampling_ratio, aligned))


@torch.no_grad()
def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """Adds to `grad_input`."""
    _check_pool_mode(pool_mode)
    grad_output, rois = _widened(grad_output, rois)
    bins = (spatial_scale, aligned_height, aligned_width)
    arguments = (rois, *bins, *grad_input.shape, sampling_ratio, aligned)
    grad_input.add_(_call_backward("_roi_align_backward", grad_output, *arguments))
