"""Translations for the newer exporter, which is built on torch.export and onnxscript."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import onnx
import onnxscript
import torch
from onnxscript import ir

from warpgather import _torch
from warpgather._backend.libraries import ops
from warpgather.onnx import _graph, _tables
from warpgather.onnx._graph import ELEMENT_TYPES, Value

_OPSET = onnxscript.opset18  # The exporter converts from this version to the one asked for.
_DTYPES = {ir.DataType(number): dtype for dtype, number in ELEMENT_TYPES.items()}


def table(target: str) -> dict[Any, Callable[..., Any]]:
    translations = _tables.translations(target).items()
    return {getattr(ops, name).default: _for_exporter(one) for name, one in translations}


def _for_exporter(translate: Callable[..., Any]) -> Callable[..., Any]:
    def translation(*arguments: Any, **options: Any) -> Any:
        named = {name: _value(item) for name, item in options.items()}
        result = _graph.build(_Builder(), translate, *map(_value, arguments), **named)
        if isinstance(result, Value):
            return result.handle
        return tuple(ir.Value() if one is None else one.handle for one in result)

    return translation


def _value(item: Any) -> Any:
    if isinstance(item, (list, tuple)):
        return [_value(one) for one in item]
    if not isinstance(item, ir.Value):
        return item
    shape = [axis if isinstance(axis, int) else None for axis in item.shape or ()]
    return Value(item, _DTYPES.get(item.dtype), shape)


class _Builder:
    def __init__(self) -> None:
        self.opset = _torch.requested_onnx_opset() or _OPSET.version

    def node(
        self, name: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
    ) -> Sequence[Any]:
        found = getattr(_OPSET, name)(*inputs, **attributes)
        return [found] if isinstance(found, ir.Value) else found[:outputs]

    def custom_node(
        self,
        domain: str,
        name: str,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any],
        result: Value,
    ) -> Any:
        kinds = {int: "INT", str: "STRING", list: "INTS"}
        form = onnx.defs.OpSchema
        tensors = [f"T{slot}" for slot in range(len(inputs) + 1)]
        optional = form.FormalParameterOption.Optional
        *operands, last = (form.FormalParameter(one, one, param_option=optional) for one in tensors)
        schema = form(
            name,
            domain,
            1,
            inputs=operands,
            outputs=[last],
            type_constraints=[(one, ["tensor(float)"], "") for one in tensors],
            attributes=[
                form.Attribute(key, getattr(form.AttrType, kinds[type(item)]), "")
                for key, item in attributes.items()
            ],
        )
        operator = onnxscript.values.Op(onnxscript.values.Opset(domain, 1), name, schema)
        output = operator(*inputs, **attributes)
        # Shape inference does not know the node.
        output.dtype, output.shape = _element_type(result.dtype), ir.Shape(result.shape)
        return output

    def constant(self, numbers: Any, dtype: torch.dtype) -> Any:
        return _OPSET.Constant(value=ir.tensor(numbers, dtype=_element_type(dtype)))

    def before_reshapes(self, handle: Any) -> Any:
        while (node := handle.producer()) and (node.domain, node.op_type) == ("", "Reshape"):
            handle = node.inputs[0]
        return handle


def _element_type(dtype: Any) -> Any:
    return ir.DataType(ELEMENT_TYPES[dtype])
