"""What a file in `_interfaces` can ask for. Each of them has a list of these, called RULES."""

import fnmatch
import importlib
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import torch

from warpgather import _dispatch
from warpgather._samplers import forms, probe
from warpgather._samplers.functions import copy_of, is_redirected, redirect
from warpgather._samplers.wrappers import Wrapper
from warpgather.compat._log import say


@dataclass(frozen=True)
class Rule:
    module: str
    """A name with shell wildcards. A leading `*.` stands for any packages, or none."""

    def expression(self) -> str:
        """A regular expression that matches the modules' whole names."""
        name = self.module.removeprefix("*.")
        return ("" if name == self.module else r"(?:.*\.)?") + fnmatch.translate(name)

    def edit(self, module: ModuleType) -> None:
        """Gets the real module, after it has run."""
        raise NotImplementedError


@dataclass(frozen=True)
class Edit(Rule):
    change: Callable[[ModuleType], None]

    def edit(self, module: ModuleType) -> None:
        self.change(module)


@dataclass(frozen=True)
class Samplers(Rule):
    """Redirects those of the module's pure-PyTorch sampling functions that have a known form."""

    names: Sequence[str]
    """Of functions, or of methods as `Class.method`."""

    def edit(self, module: ModuleType) -> None:
        for name in self.names:
            function: Any = module
            for part in name.split("."):
                function = getattr(function, part, None)
            if function is None or is_redirected(function):
                continue
            is_plain = inspect.isfunction(function) and not function.__closure__
            if is_plain and (form := probe.form_of(function)):
                redirect(function, partial(partial, _unless_exporting, form))
                say(f"replaced {module.__name__}.{name}")
            else:
                leave_alone(module, name)


def _unless_exporting(form: forms.Form, original: Any, *arguments: Any, **keywords: Any) -> Any:
    """What an unedited script exports has to run where there is no warpgather."""
    if _is_exporting() or not _dispatch.can_read_sizes():
        return original(*arguments, **keywords)
    return forms.answer(form, original, *arguments, **keywords)


def _is_exporting() -> bool:
    # Some of the versions that have this flag say yes under torch.compile too, whatever it holds.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def leave_alone(module: ModuleType, name: str) -> None:
    warnings.warn(
        f"warpgather left {module.__name__}.{name} alone: it differs from the known one",
        stacklevel=1,
    )


@dataclass(frozen=True)
class Provide(Rule):
    """Sets names in the real module; or, if that is missing or broken, stands in for it."""

    exports: Mapping[str, Any] = field(default_factory=dict)
    stand_in_exports: Mapping[str, Any] = field(default_factory=dict)
    """What a real module does well enough."""
    children: Sequence[str] = ()
    """Its submodules, which makes a stand-in a package."""
    has_other_operators: bool = False
    """Whether the stand-in answers any other name with a function that raises."""

    def edit(self, module: ModuleType) -> None:
        export(module, self.exports)

    def stand_in(self, module: ModuleType, failure: Exception | None) -> None:
        why = "is not installed" if failure is None else f"did not load ({failure!r})"
        if failure is not None:
            warnings.warn(f"{module.__name__} {why}, so warpgather stands in for it", stacklevel=1)
        export(module, {**self.stand_in_exports, **self.exports})
        vars(module)["__getattr__"] = partial(self._other_name, module.__name__, why)

    def _other_name(self, module: str, why: str, name: str) -> Any:
        if name in self.children:
            return importlib.import_module(f"{module}.{name}")
        complaint = f"warpgather does not replace {module}.{name}, and the real {module} {why}"
        if self.has_other_operators and not name.startswith("_"):
            return partial(_refuse, complaint)
        raise AttributeError(complaint)


def _refuse(complaint: str, *arguments: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError(complaint)


def export(module: ModuleType, exports: Mapping[str, Any]) -> None:
    """Functions take the module's name, so that a pickle which holds one does not name us."""
    for name, item in exports.items():
        if isinstance(item, Wrapper):
            item = item.named(module.__name__, name, vars(module).get(name))
        elif inspect.isfunction(item):
            item = copy_of(item)
            item.__module__, item.__name__, item.__qualname__ = module.__name__, name, name
        setattr(module, name, item)
    if exports:
        say(f"replaced {module.__name__}: {', '.join(exports)}")
