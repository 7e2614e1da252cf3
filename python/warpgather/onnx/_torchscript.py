"""Translations for the older exporter, which is built on torch.jit.trace.

It asks an autograd function for its nodes. That needs no registered operator, and lets the
translation see the example's sizes, most of which the exporter's own shape inference loses.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._backend import frozen_levels
from warpgather._backend.operator import Operator
from warpgather.onnx import _frozen_levels, _graph, _tables, _target
from warpgather.onnx._graph import INT64, Value

# So many leading axes may be dynamic: the batch, and the queries or pixels. A model's parameters
# fix the others.
_FREE_AXES = {"dcn": 3, "max_pool2d": 4}


def record(operator: Operator, kernel: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    if not _torch.HAS_ONNX_EXPORT:
        raise _torch.too_old(f"{operator.name}: export to ONNX", "1.13")
    translate = _tables.translations(_target.chosen() or "standard").get(operator.name)
    if translate is None:
        raise NotImplementedError("warpgather: a backward pass cannot be exported to ONNX")
    if translate is _tables.refuse_lsh:
        translate()  # Now, or the exporter would first complain of the random signs.
    with _torch.without_jit_tracing():
        described = [_described(operator, *one) for one in zip(operator.arguments._fields, inputs)]
    filling = frozen_levels.filling_of(operator, inputs)
    tensors = [one for one in inputs if isinstance(one, Tensor)]
    return _Nodes.apply(_Call(operator, kernel, translate, described, filling), *tensors)


def _described(operator: Operator, name: str, item: Any) -> Any:
    if not isinstance(item, Tensor):
        return item
    free = 0 if name in operator.geometry else _FREE_AXES.get(operator.name, 2)
    shape = [None if axis < free else size for axis, size in enumerate(item.shape)]
    return Value(None, item.dtype, shape)


@dataclass
class _Call:
    operator: Operator
    kernel: Callable[..., Any]
    translate: Callable[..., Any]
    inputs: Sequence[Any]  # A tensor is a Value without a handle.
    filling: frozen_levels.Filling | None

    def nodes(self, *inputs: Any) -> Any:
        if self.filling is None:
            return self.translate(*inputs)
        return self.translate(*_frozen_levels.held(self.operator, inputs, self.filling))

    def inputs_with(self, tensors: Sequence[Any], fill: Callable[[Value, Any], Any]) -> list[Any]:
        rest = iter(tensors)
        return [fill(one, next(rest)) if isinstance(one, Value) else one for one in self.inputs]


class _Nodes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> Any:
        with _torch.without_jit_tracing():
            results = call.kernel(*call.inputs_with(tensors, lambda _, tensor: tensor))
        # The tracer must see some operator give the results.
        return results.clone() if isinstance(results, Tensor) else tuple(map(Tensor.clone, results))

    @staticmethod
    def symbolic(graph: Any, call: _Call, *handles: Any) -> Any:
        inputs = call.inputs_with(handles, lambda like, one: Value(one, like.dtype, like.shape))
        result = _graph.build(_Builder(graph), call.nodes, *inputs)
        if isinstance(result, Value):
            return result.handle
        return tuple(one and one.handle for one in result)


class _Builder:
    def __init__(self, graph: Any) -> None:
        self._graph = _torch.onnx_context_of(graph)
        self.opset = self._graph.opset

    def node(
        self, name: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
    ) -> Sequence[Any]:
        if name in ("ReduceSum", "Unsqueeze") and self.opset < 13:
            inputs, attributes = inputs[:1], {**attributes, "axes": inputs[1]}
        handles = [self.constant(one, INT64) if isinstance(one, list) else one for one in inputs]
        typed = {
            f"{key}_{'s' if isinstance(item, str) else 'i'}": item
            for key, item in attributes.items()
            if item is not None
        }
        found = self._graph.op(name, *handles, outputs=outputs, **typed)
        return [found] if outputs == 1 else found

    def custom_node(
        self,
        domain: str,
        name: str,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any],
        result: Value,
    ) -> Any:
        count = 1 + max(slot for slot, one in enumerate(inputs) if one is not None)
        handles = [
            _torch.absent_input(self._graph) if one is None else one for one in inputs[:count]
        ]
        [output] = self.node(f"{domain}::{name}", handles, attributes, 1)
        # Or the exporter would take the example's sizes for fixed.
        _torch.declare_type(output, result.dtype, result.shape)
        return output

    def constant(self, numbers: Any, dtype: torch.dtype) -> Any:
        return self._graph.op("Constant", value_t=torch.tensor(numbers, dtype=dtype, device="cpu"))

    def before_reshapes(self, handle: Any) -> Any:
        while handle.node().kind() == "onnx::Reshape":
            handle = next(handle.node().inputs())
        return handle
