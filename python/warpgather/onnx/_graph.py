"""Small steps of an ONNX graph, on sizes that are known at export or only when it runs."""

from __future__ import annotations

import itertools
from typing import Any, Mapping, Sequence, Union

import onnx
import onnxscript
from onnxscript import ir

op: Any = onnxscript.opset18  # The exporter converts from this version to the one asked for.

Value = Any  # A tensor in the graph. Those that the exporter passes in know their dtype and shape.
Size = Union[int, Value]  # A tensor has one axis, of one int64.

FLOAT, DOUBLE, INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64


def constant(numbers: Any, dtype: ir.DataType) -> Value:
    return op.Constant(value=ir.tensor(numbers, dtype=dtype))


def cast(tensor: Value, dtype: ir.DataType) -> Value:
    return tensor if tensor.dtype == dtype else op.Cast(tensor, to=dtype)


def real_dtype_for(table: Value) -> ir.DataType:
    """What coordinates and sums are kept in."""
    return DOUBLE if table.dtype == DOUBLE else FLOAT


def size(tensor: Value, axis: int) -> Size:
    known = tensor.shape[axis]
    return known if isinstance(known, int) else op.Shape(tensor, start=axis, end=axis + 1)


def product(first: Size, second: Size) -> Size:
    if isinstance(first, int) and isinstance(second, int):
        return first * second
    return op.Mul(operand(first), operand(second))


def total(first: Size, second: Size) -> Size:
    if isinstance(first, int) and isinstance(second, int):
        return first + second
    return op.Add(operand(first), operand(second))


def vector(*sizes: Size) -> Value:
    if all(isinstance(one, int) for one in sizes):
        return constant(list(sizes), INT64)
    parts = []
    for is_known, run in itertools.groupby(sizes, lambda one: isinstance(one, int)):
        alike = list(run)
        parts += [vector(*alike)] if is_known else alike
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=0)


def operand(*sizes: Size) -> Value | list[int]:
    """As `vector`, for one operator. The exporter makes one constant of equal lists."""
    return list(sizes) if sizes and all(isinstance(one, int) for one in sizes) else vector(*sizes)


def counting(count: Size) -> Value:
    return op.Range(constant(0, INT64), op.Squeeze(vector(count)), constant(1, INT64))


def reshape(tensor: Value, *sizes: Size) -> Value:
    # Going back past the model's own Reshape to six axes leaves that one unused.
    while (node := tensor.producer()) and (node.domain, node.op_type) == ("", "Reshape"):
        tensor = node.inputs[0]
    return op.Reshape(tensor, operand(*sizes), allowzero=1)


def narrow(tensor: Value, axis: int, start: Size, length: Size) -> Value:
    return op.Slice(tensor, operand(start), operand(total(start, length)), [axis])


def select(tensor: Value, axis: int, indices: Sequence[int]) -> Value:
    return op.Gather(tensor, operand(*indices), axis=axis)


def custom_node(
    domain: str, name: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> Value:
    """Of version 1 of its domain, with one output. Attributes that are None are left out."""
    given = {key: item for key, item in attributes.items() if item is not None}
    kinds = {int: "INT", str: "STRING", list: "INTS"}
    form = onnx.defs.OpSchema
    tensors = [f"T{slot}" for slot in range(len(inputs) + 1)]
    optional = form.FormalParameterOption.Optional
    *operands, result = (form.FormalParameter(one, one, param_option=optional) for one in tensors)
    schema = form(
        name,
        domain,
        1,
        inputs=operands,
        outputs=[result],
        type_constraints=[(one, ["tensor(float)"], "") for one in tensors],
        attributes=[
            form.Attribute(key, getattr(form.AttrType, kinds[type(item)]), "")
            for key, item in given.items()
        ],
    )
    return onnxscript.values.Op(onnxscript.values.Opset(domain, 1), name, schema)(*inputs, **given)
