"""Small steps of an ONNX graph, on sizes that are known at export or only when it runs.

Each exporter has a `Builder`, so a translation is written once for both. Nodes have the form of
opset 18, and only `GridSample` does not exist from opset 11 on.
"""

from __future__ import annotations

import functools
import itertools
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, Protocol, Sequence, Union

import torch

FLOAT, DOUBLE, INT64 = torch.float32, torch.float64, torch.int64
LOWEST_OPSET = 11
# ONNX's TensorProto.DataType.
ELEMENT_TYPES = {
    torch.float32: 1,
    torch.int32: 6,
    torch.int64: 7,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}


@dataclass(eq=False)
class Value:
    """A tensor in the graph. An operator's inputs know their dtype and their fixed axes."""

    handle: Any  # The exporter's own object.
    dtype: torch.dtype | None = None
    shape: Sequence[Any] = ()  # None for an axis that is free.
    sizes: dict[int, Value] = field(default_factory=dict)  # Of free axes, once they were asked for.


Size = Union[int, Value]  # A tensor has one axis, of one int64.


class Builder(Protocol):
    """Adds nodes to an exporter's graph, and takes and returns that exporter's handles."""

    opset: int
    """The one that the user asked for."""

    def node(
        self, name: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
    ) -> Sequence[Any]:
        """An input may also be a list of integers."""

    def custom_node(
        self,
        domain: str,
        name: str,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any],
        result: Value,
    ) -> Any:
        """Of version 1 of its domain. The result has no handle yet, and an input may be None."""

    def constant(self, numbers: Any, dtype: torch.dtype) -> Any: ...

    def before_reshapes(self, handle: Any) -> Any:
        """The tensor from which any `Reshape` nodes made this one."""


_builder: ContextVar[Builder] = ContextVar("builder")


def build(builder: Builder, translate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if builder.opset < LOWEST_OPSET:
        raise ValueError(
            f"warpgather: export to ONNX needs an opset_version of at least {LOWEST_OPSET}, "
            f"but got {builder.opset}"
        )
    token = _builder.set(builder)
    try:
        return translate(*arguments, **options)
    finally:
        _builder.reset(token)


def opset() -> int:
    return _builder.get().opset


class _Operators:
    """`op.Add(a, b)` adds that node. Attributes that are None are left out."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_node, name)


op = _Operators()


def _node(name: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
    found = _builder.get().node(name, _handles(inputs), attributes, outputs)
    return Value(found[0]) if outputs == 1 else [Value(handle) for handle in found]


def _handles(inputs: Sequence[Any]) -> list[Any]:
    return [one.handle if isinstance(one, Value) else one for one in inputs]


def custom_node(
    domain: str,
    name: str,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    shape: Sequence[Size | None],
) -> Value:
    """Its one output has that shape, and the dtype of its first input. Others may be None."""
    given = {key: item for key, item in attributes.items() if item is not None}
    result = Value(None, inputs[0].dtype, _fixed(shape))
    result.handle = _builder.get().custom_node(domain, name, _handles(inputs), given, result)
    return result


def constant(numbers: Any, dtype: torch.dtype) -> Value:
    return Value(_builder.get().constant(numbers, dtype), dtype)


def cast(tensor: Value, dtype: Any) -> Value:
    if tensor.dtype == dtype:
        return tensor
    return Value(op.Cast(tensor, to=ELEMENT_TYPES[dtype]).handle, dtype, tensor.shape)


def real_dtype_for(table: Value) -> torch.dtype:
    """What coordinates and sums are kept in."""
    return DOUBLE if table.dtype == DOUBLE else FLOAT


def size(tensor: Value, axis: int) -> Size:
    if tensor.shape[axis] is not None:
        return tensor.shape[axis]
    if axis not in tensor.sizes:
        tensor.sizes[axis] = select(op.Shape(tensor), 0, [axis])
    return tensor.sizes[axis]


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
    parts: list[Any] = []
    for is_known, run in itertools.groupby(sizes, lambda one: isinstance(one, int)):
        alike = list(run)
        parts += [vector(*alike)] if is_known else alike
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=0)


def operand(*sizes: Size) -> Value | list[Size]:
    """As `vector`, for one operator. The newer exporter makes one constant of equal lists."""
    return list(sizes) if sizes and all(isinstance(one, int) for one in sizes) else vector(*sizes)


def counting(count: Size) -> Value:
    return op.Range(constant(0, INT64), op.Squeeze(vector(count)), constant(1, INT64))


def reshape(tensor: Value, *sizes: Size) -> Value:
    # Going back past the model's own Reshape to six axes leaves that one unused.
    source = Value(_builder.get().before_reshapes(tensor.handle))
    result = op.Reshape(source, operand(*sizes), allowzero=1 if opset() >= 14 else None)
    return Value(result.handle, tensor.dtype, _fixed(sizes))


def _fixed(sizes: Sequence[Size | None]) -> list[int | None]:
    return [one if isinstance(one, int) else None for one in sizes]


def narrow(tensor: Value, axis: int, start: Size, length: Size) -> Value:
    return op.Slice(tensor, operand(start), operand(total(start, length)), [axis])


def select(tensor: Value, axis: int, indices: Sequence[int]) -> Value:
    return op.Gather(tensor, operand(*indices), axis=axis)


def describe(shape: Sequence[Any]) -> str:
    return f"[{','.join('?' if axis is None else str(axis) for axis in shape)}]"
