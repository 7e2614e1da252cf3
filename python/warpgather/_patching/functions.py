"""Copies of Python functions, and ways to change what one does while it still looks the same."""

from __future__ import annotations

import dis
import inspect
from types import CellType, CodeType, FunctionType
from typing import Any, Callable, Mapping

from warpgather import _torch
from warpgather._patching import obstacles

_TARGET = "_warpgather_target"


def name_of(function: Any) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def copy_of(function: Any, namespace: Any = None, closure: tuple[Any, ...] | None = None) -> Any:
    copy = FunctionType(
        function.__code__.replace(),  # torch.compile keeps its graphs with the code.
        function.__globals__ if namespace is None else namespace,
        function.__name__,
        function.__defaults__,
        closure or function.__closure__,
    )
    for name in ("__kwdefaults__", "__module__", "__qualname__", "__doc__", "__annotations__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


def lookalike(original: Any, target: Callable[..., Any]) -> Any:
    """A function that calls `target`. `inspect`, and so torch.jit.script, see the original."""
    function = FunctionType(_trampoline.__code__, inspect.unwrap(original).__globals__)
    for name in ("__name__", "__module__", "__qualname__", "__doc__", "__annotations__"):
        setattr(function, name, getattr(original, name))
    vars(function).update(vars(original))
    _aim(function, original, target)
    return function


def redirect(function: Any, target_for: Callable[[Any], Callable[..., Any]]) -> None:
    """Makes a function without a closure call `target_for(what it was)`.

    Rebinding its name would miss the layers, partials and tables that hold it already, and they
    could no longer be pickled. This way it stays the same object.
    """
    original = copy_of(function)
    _aim(function, original, target_for(original))
    _torch.forget_parameters(function)


def _aim(function: Any, original: Any, target: Callable[..., Any]) -> None:
    function.__kwdefaults__ = {_TARGET: target}
    function.__code__ = _trampoline.__code__.replace(co_name=function.__name__)
    function.__defaults__ = None
    function.__wrapped__ = original
    # mmcv's decorators find their arguments with `getfullargspec`, which ignores `__wrapped__`.
    function.__signature__ = inspect.signature(original)
    if not _torch.HAS_CUSTOM_OPERATORS:
        # There torch.compile cannot follow the call as far as the step that would hand it back.
        _torch.compile_in_its_place(function, _handing_back(original))


def _handing_back(original: Any) -> Any:
    note = _torch.constant_when_compiled(
        lambda: obstacles.hand_back(name_of(original), obstacles.OLD)
    )
    return FunctionType(
        _hand_back.__code__.replace(), {"__builtins__": {}, "_note": note, "_relayed": original}
    )


def relay(target: Callable[..., Any]) -> Any:
    """A plain function that calls it. In a method of anything but a layer, some versions of
    torch.compile can follow a default value only through a function's globals."""
    return FunctionType(_relay.__code__.replace(), {"__builtins__": {}, "_relayed": target})


def relayed(function: Any) -> Any:
    return function.__globals__.get("_relayed") if type(function) is FunctionType else None


_relayed: Any = None
_note: Any = None


def _relay(*arguments: Any, **keywords: Any) -> Any:
    return _relayed(*arguments, **keywords)


def _hand_back(*arguments: Any, **keywords: Any) -> Any:
    _note()
    return _relayed(*arguments, **keywords)


def target_of(function: Any) -> Any:
    """Of a lookalike or a redirected function, or else None."""
    return (function.__kwdefaults__ or {}).get(_TARGET) if type(function) is FunctionType else None


def unredirected(function: Any) -> Any:
    return function if target_of(function) is None else unredirected(function.__wrapped__)


def _trampoline(*arguments: Any, _warpgather_target: Callable[..., Any], **keywords: Any) -> Any:
    return _warpgather_target(*arguments, **keywords)


def codes_in(code: CodeType) -> list[CodeType]:
    """With those of its lambdas, comprehensions and inner functions."""
    inner = (codes_in(one) for one in code.co_consts if isinstance(one, CodeType))
    return [code, *(one for codes in inner for one in codes)]


def obstacle_to_substitution(function: Any, names: Any) -> str | None:
    while hasattr(function, "__wrapped__"):
        is_held = any(_holds(cell, function.__wrapped__) for cell in _cells(function))
        if not is_held and target_of(function) is None:
            return f"its {function.__name__} has a decorator that cannot be copied"
        function = function.__wrapped__
    for code in codes_in(function.__code__):
        for step in dis.get_instructions(code):
            # Globals and attributes share one table of names.
            if step.opcode in dis.hasname and step.argval in names and step.opname != "LOAD_GLOBAL":
                return f"its {function.__name__} has another use for the name {step.argval}"
    return None


def with_globals(function: Any, substitutes: Mapping[str, Any]) -> Any:
    """A copy, with its decorators, that finds these under some global names.

    A copy of the globals would go stale, and torch.compile takes only a plain dict for them. So the
    module gets the substitutes under new names, and the copy's code has those names.
    """
    inner = inspect.unwrap(function)
    names = {name: f"_warpgather_{name}_{id(item):x}" for name, item in substitutes.items()}
    inner.__globals__.update({names[name]: item for name, item in substitutes.items()})
    copy = copy_of(inner)
    copy.__code__ = renamed(inner.__code__, names)
    return with_decorators_of(function, copy)


def with_decorators_of(function: Any, inner: Any) -> Any:
    function = unredirected(function)
    if not hasattr(function, "__wrapped__"):
        return inner
    held = CellType(with_decorators_of(function.__wrapped__, inner))
    cells = (held if _holds(cell, function.__wrapped__) else cell for cell in _cells(function))
    return copy_of(function, closure=tuple(cells))


def renamed(code: CodeType, names: Mapping[str, str]) -> CodeType:
    return code.replace(
        co_names=tuple(names.get(name, name) for name in code.co_names),
        co_consts=tuple(
            renamed(c, names) if isinstance(c, CodeType) else c for c in code.co_consts
        ),
    )


def _cells(function: Any) -> tuple[Any, ...]:
    return getattr(function, "__closure__", None) or ()


def _holds(cell: Any, function: Any) -> bool:
    return cell != CellType() and cell.cell_contents is function
