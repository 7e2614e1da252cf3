"""Reads a function's code for what trying it cannot show: its state, and its side effects.

Only a function that has neither is ever tried.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import logging
import re
from types import CellType, FunctionType, ModuleType
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F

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
# The others, such as torch.distributed, are there for their effects.
_PURE_MODULES = re.compile(r"\w+|torch\.(nn(\.functional)?|jit|onnx|compiler|(cuda\.)?amp)")
_CONSTANTS = (type(None), bool, str, torch.dtype, logging.Logger)
_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR")
_EFFECTS = re.compile(
    r"register_hook|retain_grad|print|open|save|load|setattr|exit|quit|input|breakpoint|set_\w+"
    r"|\w*seed|rand\w*|\w*dropout\w*|bernoulli_?|multinomial|normal_?|uniform_"
)
_STATE = re.compile(
    r"getattr|hasattr|globals|vars|eval|exec|__import__|requires_grad|grad_fn|is_leaf|is_cuda|is_cpu"
    r"|is_(grad|inference|autocast)\w*"
)


def is_trusted(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _TRUSTED_PACKAGES


def _chains_in(function: Any) -> Iterator[list[str]]:
    """Each use of a global name, with the attributes that are taken from it in a row."""
    for code in functions.codes_in(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname == "LOAD_GLOBAL":
                rest = itertools.islice(steps, index + 1, None)
                yield [step.argval, *(one.argval for one in itertools.takewhile(_takes, rest))]


def _takes(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def globals_in(function: Any) -> Iterator[tuple[str, str | None]]:
    """Each use of a global name, with the attribute that is taken from it at once, if any."""
    return ((name, next(iter(taken), None)) for name, *taken in _chains_in(function))


class Bindings:
    """The values that some globals had when a function was tried."""

    def __init__(self) -> None:
        found: list[tuple[Mapping[str, Any], str, Any]] = []
        self._found = found

        @_torch.constant_when_compiled
        def obstacle() -> str | None:
            for namespace, name, value in found:
                if namespace.get(name) is not value and not _wraps(namespace.get(name), value):
                    return f"its {name} has changed since it was tried"
            return None

        self.obstacle: Callable[[], str | None] = obstacle

    def add(self, namespace: Mapping[str, Any], name: str) -> Any:
        if not any(namespace is known and name == other for known, other, _ in self._found):
            self._found.append((namespace, name, namespace.get(name)))
        return namespace.get(name)


def _wraps(item: Any, value: Any) -> bool:
    """Whether it is what `install` puts in the place of that autograd function, unpatched."""
    own = getattr(item, "__dict__", {})
    return value is not None and own.get("_original") is value and "apply" not in own


class Reading:
    """Of a function and all that it calls."""

    def __init__(self, function: Any) -> None:
        self.bindings = Bindings()
        self.names: set[str] = set()
        self.compared_strings: set[str] = set()
        self.numbers: set[float] = set()
        self.obstacle: str | None = None
        self._seen: set[Any] = set()
        self._read(function)
        if "grid_sample" in self.names:
            self._follow("grid_sample", self.bindings.add(vars(F), "grid_sample"))
        for name in sorted(self.names):
            if _EFFECTS.fullmatch(name):
                self.obstacle = f"it has a side effect, through {name}"
            elif _STATE.fullmatch(name):
                self.obstacle = f"it depends on more than its arguments' numbers, through {name}"
        if self.compared_strings & {"cpu", "cuda"}:
            self.obstacle = "it depends on the device"

    def _read(self, function: Any) -> None:
        function = functions.unredirected(function)
        if function in self._seen:
            return
        self._seen.add(function)
        if is_trusted(function.__globals__.get("__name__")):
            self._follow("__wrapped__", getattr(function, "__wrapped__", None))
            return
        code = function.__code__
        for one in functions.codes_in(code):
            self._read_steps(one)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if cell != CellType() and name != "__class__":
                self._follow(name, cell.cell_contents)
        defaults = zip(
            code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]
        )
        for name, default in (*defaults, *(function.__kwdefaults__ or {}).items()):
            self._follow(name, None if "im2col" in name else default)
        for chain in _chains_in(function):
            self._follow_chain(function.__globals__, chain)

    def _read_steps(self, code: Any) -> None:
        self.names.update(code.co_names)
        steps = list(dis.get_instructions(code))
        for step, after in zip(steps, steps[1:]):
            if step.opname in _STORES:
                self.obstacle = f"it has a side effect, through {step.argval}"
            elif step.opname == "IMPORT_NAME" and not _is_pure(step.argval):
                self.obstacle = f"it imports {step.argval}, which could change"
            elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                is_many = isinstance(step.argval, (tuple, frozenset))
                constants = step.argval if is_many else [step.argval]
                self.numbers.update(one for one in constants if type(one) in (int, float))
                if after.opname in ("COMPARE_OP", "CONTAINS_OP"):
                    self.compared_strings.update(one for one in constants if isinstance(one, str))

    def _follow_chain(self, namespace: Mapping[str, Any], chain: Sequence[str]) -> None:
        name, *attributes = chain
        value = self.bindings.add(namespace, name) if name in namespace else None
        while attributes and isinstance(value, (ModuleType, type)):
            holder, name = value, attributes.pop(0)
            if not is_trusted(_home(holder)):
                value = self._watched_attribute(holder, name)
                continue
            value = getattr(holder, name, None)
            if isinstance(holder, ModuleType) and not isinstance(value, ModuleType):
                self._follow(holder.__name__, holder)
            if not isinstance(value, (ModuleType, FunctionType)):
                return
        if attributes and isinstance(value, FunctionType):
            self.obstacle = f"it uses {name}.{attributes[0]}, which could change"
        self._follow(name, value)

    def _watched_attribute(self, holder: Any, name: str) -> Any:
        for owner in getattr(holder, "__mro__", [holder]):
            value = self.bindings.add(vars(owner), name)
            if name in vars(owner):
                return value
        return holder

    def _follow(self, name: str, value: Any) -> None:
        if isinstance(value, staticmethod) or hasattr(value, "cache_info"):
            value = value.__func__ if isinstance(value, staticmethod) else value.__wrapped__
        if isinstance(value, FunctionType):
            self.names.add(value.__name__ if is_trusted(value.__module__) else "")
            self._read(value)
        elif isinstance(value, (tuple, frozenset)):
            for item in value:
                self._follow(name, item)
        elif type(value) in (int, float):
            self.numbers.add(value)
        elif isinstance(value, type) and (is_trusted(_home(value)) or issubclass(value, Exception)):
            return
        elif inspect.isbuiltin(value) and is_trusted(value.__module__):
            self.names.add(value.__name__)
        elif not isinstance(value, _CONSTANTS) and not (
            isinstance(value, ModuleType) and _is_pure(value.__name__)
        ):
            self.obstacle = f"it uses {name}, a {type(value).__name__} that could change"


def _home(holder: Any) -> str:
    return holder.__name__ if isinstance(holder, ModuleType) else holder.__module__


def _is_pure(module_name: Any) -> bool:
    return is_trusted(module_name) and _PURE_MODULES.fullmatch(module_name) is not None
