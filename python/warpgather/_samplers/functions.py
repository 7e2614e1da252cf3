"""Copies of Python functions, and a way to change what one does without changing its identity."""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

_TARGET = "_warpgather_target"


def copy_of(function: Any, closure: tuple[CellType, ...] | None = None) -> Any:
    copy = FunctionType(
        function.__code__.replace(),  # torch.compile keeps its graphs with the code.
        function.__globals__,
        function.__name__,
        function.__defaults__,
        closure or function.__closure__,
    )
    for name in ("__kwdefaults__", "__module__", "__qualname__", "__doc__", "__annotations__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


def redirect(function: Any, target_for: Callable[[Any], Callable[..., Any]]) -> None:
    """Makes a function without a closure call `target_for(what it was)`.

    Since it stays the same object, this reaches every module and layer that holds it, and it still
    pickles under its own name.
    """
    original = copy_of(function)
    function.__kwdefaults__ = {_TARGET: target_for(original)}
    function.__code__ = _trampoline.__code__.replace(co_name=function.__name__)
    function.__defaults__ = None
    function.__wrapped__ = original


def is_redirected(function: Any) -> bool:
    return _TARGET in (getattr(function, "__kwdefaults__", None) or ())


def _trampoline(*arguments: Any, _warpgather_target: Callable[..., Any], **keywords: Any) -> Any:
    return _warpgather_target(*arguments, **keywords)
