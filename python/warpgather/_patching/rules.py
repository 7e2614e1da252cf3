"""What a file in `libraries` can ask for of a module with a known name."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import re
import warnings
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, Callable, Mapping, NoReturn, Sequence

from warpgather._patching import extensions, ledger
from warpgather._patching.wrapper import Wrapper


@dataclass(frozen=True)
class Rule:
    module: str
    """A leading `*.` stands for any packages, or none."""

    def expression(self) -> str:
        """A regular expression, which every Python reads, for the modules' whole names."""
        _, any_packages, name = self.module.rpartition("*.")
        return (r"(?:.*\.)?" if any_packages else "") + re.escape(name) + "$"

    def edit(self, module: ModuleType) -> None:
        """Gets the real module, after it has run."""
        raise NotImplementedError


@dataclass(frozen=True)
class Edit(Rule):
    change: Callable[[ModuleType], None]

    def edit(self, module: ModuleType) -> None:
        self.change(module)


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
    is_partial: bool = False
    """Whether we have so little of the package that a stand-in has to be asked for. A program that
    finds the package would give up its own fallback."""
    confirms: bool = True
    """Whether the real functions are compared with ours at their first call."""
    version: str | None = None
    """What `pkg_resources` says of a stand-in, for a package whose users ask it."""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def edit(self, module: ModuleType) -> None:
        export(module, self.exports, self.confirms)

    def stand_in(self, module: ModuleType, failure: Exception | None) -> None:
        why = "is not installed" if failure is None else f"did not load ({failure!r})"
        if failure is not None:
            warnings.warn(f"{module.__name__} {why}, so warpgather stands in for it", stacklevel=1)
        export(module, {**self.stand_in_exports, **self.exports}, self.confirms)
        vars(module)["__getattr__"] = partial(self._other_name, module.__name__, why)
        if self.version is not None:
            _declare(self.package, self.version)

    def _other_name(self, module: str, why: str, name: str) -> Any:
        if name in self.children:
            return importlib.import_module(f"{module}.{name}")
        complaint = f"warpgather does not replace {module}.{name}, and the real {module} {why}"
        if self.has_other_operators and not name.startswith("_"):
            return partial(_refuse, complaint)
        raise AttributeError(complaint)


def _declare(package: str, version: str) -> None:
    """It can then be looked up, but is in no list of what is installed."""
    with contextlib.suppress(ImportError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated.
        resources = importlib.import_module("pkg_resources")
        distribution = resources.Distribution(project_name=package, version=version)
        resources.working_set.by_key.setdefault(distribution.key, distribution)


def _refuse(complaint: str, *arguments: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError(complaint)


def export(module: ModuleType, exports: Mapping[str, Any], confirms: bool) -> None:
    """Functions take the module's name, so that a pickle which holds one does not name us."""
    for name, item in exports.items():
        real = vars(module).get(name)
        if isinstance(real, Wrapper) or hasattr(real, "has_real"):
            continue  # It has taken ours from a submodule.
        if isinstance(item, Wrapper):
            item = item.named(module.__name__, name, real)
        elif inspect.isfunction(item):
            item = extensions.guarded(f"{module.__name__}.{name}", item, real, confirms)
            item.__module__, item.__name__, item.__qualname__ = module.__name__, name, name
        setattr(module, name, item)
    if exports:
        ledger.replaced(f"{module.__name__}: {', '.join(exports)}")
