"""Bilinear samples of one level: `GridSample`, or the same from `Gather` before opset 16."""

from __future__ import annotations

from typing import Callable

import torch

from warpgather.onnx._calls import Level
from warpgather.onnx._graph import (
    DOUBLE,
    INT64,
    Size,
    Value,
    cast,
    constant,
    counting,
    narrow,
    op,
    opset,
    product,
    reshape,
    total,
    vector,
)

# Zeros around a map, so that all four corners of a sample that is off the map read them.
_BORDER = 2


def sampler(
    maps: Value, images: Size, channels: Size, real: torch.dtype
) -> Callable[[Level, Value], Value]:
    """For `[images, channels, S]`. From a finite grid `[images, P, Q, 2]` in GridSample's
    coordinates, the function gives `[images, channels, P, Q]`."""

    def sample(level: Level, grid: Value) -> Value:
        pixels = narrow(maps, 2, level.start, product(level.height, level.width))
        image = reshape(pixels, images, channels, level.height, level.width)
        # ONNX Runtime has it in float64 only from opset 20.
        if opset() < (20 if real == DOUBLE else 16):
            return _from_corners(image, images, channels, level, grid, real)
        # Without a mode it is bilinear everywhere. TensorRT takes opset 20's "linear" as nearest.
        return op.GridSample(image, grid, align_corners=0, mode=None, padding_mode="zeros")

    return sample


def _from_corners(
    image: Value, images: Size, channels: Size, level: Level, grid: Value, real: torch.dtype
) -> Value:
    height, width = (total(side, 2 * _BORDER) for side in (level.height, level.width))
    pads = [0, _BORDER, _BORDER, 0] * 2
    padded = op.Pad(op.Transpose(image, perm=[0, 2, 3, 1]), pads, constant(0.0, real))
    rows = reshape(padded, product(images, product(height, width)), channels)

    column, right = _cell(op.Gather(grid, constant(0, INT64), axis=3), level.width, real)
    line, down = _cell(op.Gather(grid, constant(1, INT64), axis=3), level.height, real)
    first_lines = reshape(op.Mul(counting(images), vector(height)), images, 1, 1)
    top_left = op.Add(op.Mul(op.Add(line, first_lines), vector(width)), column)

    def blend(first: Value, second: Value, share: Value) -> Value:
        rest = op.Sub(constant(1.0, real), share)
        return op.Add(op.Mul(first, rest), op.Mul(second, share))

    def across(left: Value) -> Value:
        corners = (op.Gather(rows, at, axis=0) for at in (left, op.Add(left, vector(1))))
        return blend(next(corners), next(corners), right)

    sampled = blend(across(top_left), across(op.Add(top_left, vector(width))), down)
    return op.Transpose(sampled, perm=[0, 3, 1, 2])


def _cell(coordinate: Value, side: Size, real: torch.dtype) -> tuple[Value, Value]:
    """Along one axis: the first pixel in the padded map, and the share of the next, which has an
    axis for the channels."""
    length, half = cast(vector(side), real), constant(0.5, real)
    # onnxslim would truncate half of the length.
    pixel = op.Sub(op.Mul(op.Mul(op.Add(coordinate, constant(1.0, real)), half), length), half)
    pixel = op.Min(op.Max(pixel, constant(-_BORDER, real)), length)
    first = op.Floor(pixel)
    share = op.Unsqueeze(op.Sub(pixel, first), [3])
    return op.Add(cast(first, INT64), vector(_BORDER)), share
