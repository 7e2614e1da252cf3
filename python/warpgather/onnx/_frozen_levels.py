"""The check of `_backend/frozen_levels.py`, as nodes for the older exporter."""

from __future__ import annotations

from typing import Any, Sequence

from warpgather._backend.frozen_levels import Filling, geometry_of
from warpgather._backend.operator import Operator
from warpgather.onnx import _graph
from warpgather.onnx._graph import INT64, Value, op


def held(operator: Operator, inputs: Sequence[Any], filling: Filling) -> Sequence[Any]:
    """Makes the file fail where the levels do not fill the table, by an index out of range.

    A Reshape to the levels' pixels would not do, since optimisers assume that sizes agree.
    """
    table, (shapes, starts) = inputs[0], geometry_of(operator, inputs)
    if _reads_inputs(shapes):
        return inputs
    pixels = _graph.vector(_graph.size(table, 1))
    if not isinstance(shapes, Value):
        misfit = op.Sub(pixels, [filling.pixels])
    elif filling.has_packed_starts and not _reads_inputs(starts):
        starts = _flat(starts) if isinstance(starts, Value) else _graph.vector(*starts)
        ends = op.Concat(_graph.vector(0), op.Add(starts, _areas(shapes)), axis=0)
        misfit = op.ReduceSum(op.Abs(op.Sub(op.Concat(starts, pixels, axis=0), ends)), [0])
    else:
        misfit = op.Sub(pixels, op.ReduceSum(_areas(shapes), [0]))
    zero = op.Gather(_graph.vector(0), op.Abs(misfit), axis=0)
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
