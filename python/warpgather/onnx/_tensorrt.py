"""Deformable attention as the node of TensorRT's own plugin. It has never been run in TensorRT.

Both versions take int32 geometry, and a value, locations and weights that are all float32 or all
float16, with as many points on each level. They return `[B, Q, M, D]`.
"""

from __future__ import annotations

import itertools

import torch

from warpgather.onnx import _standard
from warpgather.onnx._calls import Attention
from warpgather.onnx._graph import (
    DOUBLE,
    FLOAT,
    Value,
    cast,
    constant,
    custom_node,
    op,
    product,
    reshape,
    select,
    size,
    vector,
)

_OFF_THE_MAP = -2.0


def ms_deform_attn(call: Attention, plugin_version: int) -> Value:
    if call.discrete:
        raise ValueError(
            "ms_deform_attn: TensorRT's plugin needs mode='bilinear', but got 'discrete'"
        )
    if call.table.dtype == DOUBLE:
        raise ValueError(
            "ms_deform_attn: TensorRT's plugin needs a value of at most 32 bits, but got float64"
        )
    # In float16 the plugin rounds coordinates and sums, so it runs in float32.
    levels, rows, points = call.levels(), call.rows(), max(call.counts)
    locations = reshape(_standard.flat_locations(call, levels), *rows, sum(call.counts), 2)
    weights = _standard.flat_weights(call)
    if min(call.counts) < points:
        locations = _evened(locations, 5, call.counts, _OFF_THE_MAP)
        weights = _evened(weights, 4, call.counts, 0.0)

    inputs = [
        cast(call.table, FLOAT),
        cast(call.shapes_tensor(len(levels)), torch.int32),
        cast(vector(*(level.start for level in levels)), torch.int32),
        reshape(locations, *rows, len(levels), points, 2),
        reshape(weights, *rows, len(levels), points),
    ]
    identity = {"plugin_version": str(plugin_version), "plugin_namespace": ""}
    shape = (*rows, call.table.shape[3])
    heads = custom_node(
        "trt.plugins", "MultiscaleDeformableAttnPlugin_TRT", inputs, identity, shape
    )
    channels = product(rows[2], size(call.table, 3))
    return reshape(cast(heads, call.table.dtype), *rows[:2], channels)


def _evened(samples: Value, axes: int, counts: list[int], filling: float) -> Value:
    """Gives every level the same number of samples, along axis 3."""
    pads = [int(place == axes + 3) for place in range(2 * axes)]
    padded = op.Pad(samples, pads, constant(filling, FLOAT))
    indices = [
        first + point if point < count else sum(counts)
        for first, count in zip(itertools.accumulate(counts, initial=0), counts)
        for point in range(max(counts))
    ]
    return select(padded, 3, indices)
