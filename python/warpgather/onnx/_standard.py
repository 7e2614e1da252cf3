"""The sampling operators in standard ONNX operators, on tensors of at most five axes.

Coordinates stay in one axis, `[x, y, x, y, ...]`, for as long as they can: ONNX Runtime is slow to
broadcast over a last axis of two.
"""

from __future__ import annotations

import functools
from typing import Sequence

from warpgather.onnx import _bilinear
from warpgather.onnx._calls import Aggregation, Attention, Level
from warpgather.onnx._graph import (
    INT64,
    Size,
    Value,
    cast,
    constant,
    counting,
    narrow,
    op,
    product,
    real_dtype_for,
    reshape,
    select,
    size,
    vector,
)

# In GridSample's coordinates, more than a pixel away from a map of any size.
_OFF_THE_MAP = -4.0


def ms_deform_attn(call: Attention) -> Value:
    levels, real = call.levels(), real_dtype_for(call.table)
    locations, weights = flat_locations(call, levels), flat_weights(call)
    if not call.discrete:
        return _bilinear_attention(call, levels, locations, weights)
    scaled = op.Mul(locations, cast(_sides(call, levels), real))
    return _pixel_attention(call, levels, op.Add(scaled, constant(0.5, real)), weights)


def geometric_kernel_attn(call: Attention) -> Value:
    levels = call.levels()
    return _pixel_attention(call, levels, flat_locations(call, levels), flat_weights(call))


def flat_weights(call: Attention) -> Value:
    """`[B, Q, M, T]`, after any softmax."""
    weights = cast(
        reshape(call.weights, *call.rows(), sum(call.counts)), real_dtype_for(call.table)
    )
    return op.Softmax(weights, axis=-1) if call.softmax else weights


def flat_locations(call: Attention, levels: Sequence[Level]) -> Value:
    """`[B, Q, M, 2 * T]`, around any reference points."""
    real = real_dtype_for(call.table)
    locations = cast(reshape(call.locations, *call.rows(), 2 * sum(call.counts)), real)
    if call.reference_points is None:
        return locations

    batch, queries, _ = call.rows()
    shared, numbers = call.reference_points.shape[2] == 1, call.reference_points.shape[3]
    flat = reshape(
        call.reference_points, batch, queries, 1, numbers * (1 if shared else len(levels))
    )
    xy = [(0 if shared else level * numbers) + axis for level in call.owners() for axis in (0, 1)]
    if numbers == 2:
        steps = op.Div(locations, cast(_sides(call, levels), real))
    else:
        box_sides = select(flat, 3, [index + 2 for index in xy])
        steps = op.Mul(locations, op.Mul(box_sides, constant(0.5 / max(*call.counts, 1), real)))
    return op.Add(steps, select(flat, 3, xy))


def _sides(call: Attention, levels: Sequence[Level]) -> Value:
    """`[2 * T]`: the width and height of each sample's map."""
    return vector(
        *(side for one in call.owners() for side in (levels[one].width, levels[one].height))
    )


def _bilinear_attention(
    call: Attention, levels: Sequence[Level], locations: Value, weights: Value
) -> Value:
    real = real_dtype_for(call.table)
    batch, queries, heads = call.rows()
    pixels, channels, samples = size(call.table, 1), size(call.table, 3), sum(call.counts)
    images, one = product(batch, heads), constant(1.0, real)

    grid = op.Sub(op.Add(locations, locations), one)
    # Not Div. onnxslim multiplies and divides sizes and constants as integers, even after a Cast.
    is_near = op.Less(op.Abs(grid), op.Add(one, op.Reciprocal(cast(_sides(call, levels), real))))
    grid = op.Where(is_near, grid, constant(_OFF_THE_MAP, real))
    weights = op.Where(_both(is_near, batch, queries, heads, samples), weights, constant(0.0, real))

    grid = op.Transpose(
        reshape(grid, batch, queries, product(heads, samples), 2), perm=[0, 2, 1, 3]
    )
    grid = reshape(grid, images, samples, queries, 2)
    weights = reshape(op.Transpose(weights, perm=[0, 2, 3, 1]), images, 1, samples, queries)
    maps = op.Transpose(cast(call.table, real), perm=[0, 2, 3, 1])
    sample = _bilinear.sampler(reshape(maps, images, channels, pixels), images, channels, real)
    sums, first = [], 0
    for level, points in zip(levels, call.counts):
        sampled = sample(level, narrow(grid, 1, first, points))
        sums.append(_weighted_sum(sampled, narrow(weights, 2, first, points), axis=2))
        first += points
    return _channels_last(sums, call.table, batch, product(heads, channels), queries)


def deformable_aggregation(call: Aggregation) -> Value:
    real = real_dtype_for(call.table)
    batch, anchors, points = (size(call.locations, axis) for axis in range(3))
    channels, levels = size(call.table, 2), call.levels()
    zero, one = constant(0.0, real), constant(1.0, real)

    locations = op.Transpose(cast(call.locations, real), perm=[0, 3, 2, 1, 4])
    is_inside = op.And(op.Greater(locations, zero), op.Less(locations, one))
    grid = op.Sub(op.Add(locations, locations), one)
    grid = op.Where(is_inside, grid, constant(_OFF_THE_MAP, real))
    is_seen = _both(is_inside, batch, call.cameras, points, anchors)

    weights = reshape(call.weights, batch, anchors, points, len(levels) * call.groups, 1)
    weights = op.Transpose(cast(weights, real), perm=[0, 3, 4, 2, 1])
    maps = op.Transpose(cast(call.table, real), perm=[0, 2, 1])
    sample = _bilinear.sampler(maps, batch, channels, real)
    group_channels = op.Div(vector(channels), vector(call.groups))
    sums = []
    for camera in range(call.cameras):
        view = op.Gather(grid, constant(camera, INT64), axis=1)
        sees = reshape(narrow(is_seen, 1, camera, 1), batch, 1, 1, points, anchors)
        for index in range(camera * call.scales, (camera + 1) * call.scales):
            sampled = sample(levels[index], view)
            sampled = reshape(sampled, batch, call.groups, group_channels, points, anchors)
            factors = op.Where(sees, narrow(weights, 1, index * call.groups, call.groups), zero)
            sums.append(_weighted_sum(sampled, factors, axis=3))
    return _channels_last(sums, call.table, batch, channels, anchors)


def _both(flags: Value, *axes: Size) -> Value:
    """From a flag for each coordinate to one for each sample."""
    flat = op.Reshape(flags, [-1])
    x, y = (op.Slice(flat, [at], [2**63 - 1], [0], [2]) for at in (0, 1))
    return reshape(op.And(x, y), *axes)


def _weighted_sum(sampled: Value, weights: Value, axis: int) -> Value:
    # ONNX Runtime 1.30 ignores a negative axis of an empty tensor.
    return op.ReduceSum(op.Mul(sampled, weights), [axis], keepdims=0)


def _channels_last(
    sums: Sequence[Value], table: Value, batch: Size, channels: Size, queries: Size
) -> Value:
    planes = reshape(functools.reduce(op.Add, sums), batch, channels, queries)
    return _like(table, op.Transpose(planes, perm=[0, 2, 1]))


def _pixel_attention(
    call: Attention, levels: Sequence[Level], coordinates: Value, weights: Value
) -> Value:
    """`coordinates` is `[B, Q, M, 2 * T]`, in pixels and not yet clamped or truncated."""
    real = real_dtype_for(call.table)
    batch, queries, heads = call.rows()
    pixels, channels = size(call.table, 1), size(call.table, 3)
    zero, last = constant(0.0, real), cast(op.Sub(_sides(call, levels), vector(1)), real)
    # Not Max, which would keep a NaN.
    coordinates = op.Min(op.Where(op.Greater(coordinates, zero), coordinates, zero), last)
    coordinates = cast(coordinates, INT64)
    x, y = (select(coordinates, 3, range(at, 2 * sum(call.counts), 2)) for at in (0, 1))
    widths = vector(*(levels[owner].width for owner in call.owners()))
    starts = vector(*(levels[owner].start for owner in call.owners()))
    pixel = op.Add(op.Add(op.Mul(y, widths), x), starts)

    # Rows of the value as [B * S * M, D].
    image_rows = op.Mul(counting(batch), vector(product(pixels, heads)))
    first_rows = op.Add(reshape(image_rows, batch, 1, 1, 1), reshape(counting(heads), heads, 1))
    table = reshape(cast(call.table, real), product(batch, product(pixels, heads)), channels)
    picked = op.Gather(table, op.Add(op.Mul(pixel, vector(heads)), first_rows), axis=0)
    sums = op.MatMul(op.Unsqueeze(weights, [3]), picked)
    return _like(call.table, reshape(sums, batch, queries, product(heads, channels)))


def _like(table: Value, sums: Value) -> Value:
    return sums if table.dtype == real_dtype_for(table) else cast(sums, table.dtype)
