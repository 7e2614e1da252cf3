"""Defines an operator in Python, where no binding has. Its schema is the binding's."""

from __future__ import annotations

from typing import Any, Callable

from warpgather._backend import c_interface, libraries
from warpgather._backend.operator import Operator

# Arguments that may follow a tensor's size.
_SYMBOLIC = ("shape_list", "start_list", "height", "width")


def define(library: Any, operator: Operator) -> None:
    defaults, hints = operator.arguments._field_defaults, operator.arguments.__annotations__
    arguments = ", ".join(
        f"{_type_of(name, str(hint))} {name}" + (f"={defaults[name]}" if name in defaults else "")
        for name, hint in hints.items()
    )
    results = "Tensor" if operator.results == 1 else f"({', '.join(['Tensor'] * operator.results)})"
    kernel: Callable[..., Any] = c_interface.KERNELS[operator.name]
    for name in filter(None, (operator.name, operator.bare_name)):
        library.define(f"{name}({arguments}) -> {results}")
        for key in ("CPU",) if libraries.CUDA_PROBLEM else ("CPU", "CUDA"):
            library.impl(name, kernel, key)


def _type_of(name: str, hint: str) -> str:
    kind = next(one for one in ("Tensor", "bool", "float", "int") if one in hint)
    is_list = "list[" in hint or "Sequence[" in hint
    return ("SymInt" if name in _SYMBOLIC else kind) + "[]" * is_list + "?" * ("None" in hint)
