"""Reads a function's code for what trying it cannot show: its state, and its side effects."""

from __future__ import annotations

import dis
import logging
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any, Callable, Iterator, Mapping

import torch

from warpgather import _torch
from warpgather._patching import functions

# Their functions are taken to have no state that matters, and to hold no samplers.
_TRUSTED_PACKAGES = frozenset(
    [
        "builtins",
        "contextlib",
        "einops",
        "functools",
        "itertools",
        "logging",
        "math",
        "numpy",
        "operator",
        "torch",
        "typing",
        "warnings",
        "warpgather",
    ]
)
_CONSTANTS = (type(None), bool, int, float, str, tuple, frozenset, torch.dtype, logging.Logger)
_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR")
_EFFECTS = ("register_hook", "retain_grad", "print", "open", "save", "setattr")


def is_trusted(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _TRUSTED_PACKAGES


def globals_in(function: Any) -> Iterator[tuple[str, str | None]]:
    """Each use of a global name, with the attribute that is taken from it at once, if any."""
    for code in functions.codes_in(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for step, after in zip(steps, steps[1:]):
            if step.opname == "LOAD_GLOBAL":
                has_attribute = after.opname in ("LOAD_ATTR", "LOAD_METHOD")
                yield step.argval, after.argval if has_attribute else None


class Bindings:
    """The values that some globals had when a function was tried."""

    def __init__(self) -> None:
        found: list[tuple[Mapping[str, Any], str, Any]] = []
        self._found = found

        @_torch.constant_when_compiled
        def obstacle() -> str | None:
            for namespace, name, value in found:
                if namespace.get(name) is not value:
                    return f"its {name} has changed since it was tried"
            return None

        self.obstacle: Callable[[], str | None] = obstacle

    def add(self, namespace: Mapping[str, Any], name: str) -> Any:
        if not any(namespace is known and name == other for known, other, _ in self._found):
            self._found.append((namespace, name, namespace.get(name)))
        return namespace.get(name)


class Reading:
    """Of a function and all that it calls."""

    def __init__(self, function: Any) -> None:
        self.bindings = Bindings()
        self.names: set[str] = set()
        self.compared_strings: set[str] = set()
        self.obstacle: str | None = None
        self._seen: set[Any] = set()
        self._read(function)

    def _read(self, function: Any) -> None:
        function = functions.unredirected(function)
        if function in self._seen:
            return
        self._seen.add(function)
        if is_trusted(function.__globals__.get("__name__")):
            self._follow("__wrapped__", getattr(function, "__wrapped__", None))
            return
        for code in functions.codes_in(function.__code__):
            self._read_steps(code)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if cell != CellType() and name != "__class__":
                self._follow(name, cell.cell_contents)
        for default in function.__defaults__ or ():
            self._follow("default argument", default)
        for name, attribute in globals_in(function):
            if name in function.__globals__:
                self._follow_global(function.__globals__, name, attribute)

    def _read_steps(self, code: Any) -> None:
        self.names.update(code.co_names)
        steps = list(dis.get_instructions(code))
        for step, after in zip(steps, steps[1:]):
            if step.opname in _STORES or (step.opcode in dis.hasname and step.argval in _EFFECTS):
                self.obstacle = f"it has a side effect, through {step.argval}"
            if step.opname == "LOAD_CONST" and after.opname in ("COMPARE_OP", "CONTAINS_OP"):
                is_many = isinstance(step.argval, (tuple, frozenset))
                constants = step.argval if is_many else [step.argval]
                self.compared_strings.update(one for one in constants if isinstance(one, str))

    def _follow_global(
        self, namespace: Mapping[str, Any], name: str, attribute: str | None
    ) -> None:
        value = namespace[name]
        if isinstance(value, (ModuleType, type)):
            owner = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if not is_trusted(owner) and attribute in vars(value):
                self._follow_global(vars(value), str(attribute), None)
        else:
            self._follow(name, self.bindings.add(namespace, name))

    def _follow(self, name: str, value: Any) -> None:
        if isinstance(value, (staticmethod, classmethod)) or hasattr(value, "cache_info"):
            value = value.__wrapped__ if callable(value) else value.__func__
        if isinstance(value, FunctionType):
            self._read(value)
        elif not isinstance(value, (*_CONSTANTS, BuiltinFunctionType, ModuleType, type)):
            self.obstacle = f"it uses {name}, a {type(value).__name__} that could change"
