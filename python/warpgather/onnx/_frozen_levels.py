"""The check of `_backend/frozen_levels.py`, as nodes for the older exporter."""

from __future__ import annotations

from typing import Any, Sequence

from warpgather._backend.frozen_levels import Filling, geometry_of
from warpgather._backend.operator import Operator
from warpgather.onnx import _graph
from warpgather.onnx._graph import INT64, Value, op


def held(operator: Operator, inputs: Sequence[Any], filling: Filling) -> Sequence[Any]:
    """Makes the file fail where the levels do not fill the table.

    It has a Reshape to another size there, and an index out of range. Optimisers may remove the
    Reshape, since they assume that sizes agree, and OpenVINO takes any index.
    """
    table, (shapes, starts) = inputs[0], geometry_of(operator, inputs)
    if _reads_inputs(shapes):
        return inputs
    pixels = _graph.vector(_graph.size(table, 1))
    if not isinstance(shapes, Value):
        gaps = op.Sub(pixels, [filling.pixels])
    elif filling.order is not None and not _reads_inputs(starts):
        starts = _flat(starts) if isinstance(starts, Value) else _graph.vector(*starts)
        starts, areas = (_graph.select(one, 0, filling.order) for one in (starts, _areas(shapes)))
        ends = op.Concat(_graph.vector(0), op.Add(starts, areas), axis=0)
        gaps = op.Sub(op.Concat(starts, pixels, axis=0), ends)
    else:
        gaps = op.Sub(pixels, op.ReduceSum(_areas(shapes), [0]))
    # OpenVINO would drop an Abs of sizes, and onnxslim would take an Equal of them for false.
    gaps = op.Concat(gaps, _graph.vector(0), axis=0)
    misfit = op.Sub(op.ReduceMax(gaps), op.ReduceMin(gaps))
    square = op.Reshape(_graph.vector(0), op.Add(misfit, [1, 1]))  # One free axis would become -1.
    zero = op.ReduceSum(op.Gather(square, misfit, axis=0), [1], keepdims=0)
    same = op.Reshape(table, op.Add(op.Shape(table), zero))
    return Value(same.handle, table.dtype, table.shape), *inputs[1:]


def _flat(tensor: Value) -> Value:
    return op.Reshape(_graph.cast(tensor, INT64), [-1])


def _areas(shapes: Value) -> Value:
    pairs = op.Reshape(_graph.cast(shapes, INT64), [-1, 2])
    return op.Reshape(op.Mul(_graph.select(pairs, 1, [0]), _graph.select(pairs, 1, [1])), [-1])


def _reads_inputs(tensor: Any) -> bool:
    """Their numbers, that is, and not only their sizes. The check would then make a shape depend
    on data, which compilers such as TensorRT cannot plan for."""
    waiting = [tensor.handle] if isinstance(tensor, Value) else []
    seen: set[int] = set()
    while waiting:
        node = waiting.pop().node()
        if node.kind() == "prim::Param" or list(node.blocks()):
            return True
        if node.kind() != "onnx::Shape":
            sources = {one.unique(): one for one in node.inputs() if one.unique() not in seen}
            seen.update(sources)
            waiting += sources.values()
    return False
