"""The import hook that applies the rules of `_interfaces` to modules as they are imported."""

import functools
import importlib
import pkgutil
import re
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from warpgather.compat import _interfaces
from warpgather.compat._rules import Provide, Rule


@functools.cache
def rules() -> list[Rule]:
    names = (found.name for found in pkgutil.iter_modules(_interfaces.__path__))
    files = (importlib.import_module(f"{_interfaces.__name__}.{name}") for name in names)
    return [rule for file in files for rule in file.RULES]


def watched_names() -> str:
    """A regular expression."""
    return "|".join(f"(?:{rule.expression()})" for rule in rules())


@functools.cache
def installed() -> "Finder":
    finder = Finder()
    sys.meta_path.insert(0, finder)
    for name, module in list(sys.modules.items()):
        for rule in finder.rules_for(name):
            if isinstance(module, ModuleType):
                rule.edit(module)
    return finder


class Finder(MetaPathFinder):
    def __init__(self) -> None:
        self._watched = re.compile(watched_names())
        self._searching: set[str] = set()

    def rules_for(self, name: str) -> list[Rule]:
        if not self._watched.match(name):
            return []
        return [rule for rule in rules() if re.match(rule.expression(), name)]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        found = self.rules_for(name)
        if not found or name in self._searching:
            return None
        provider = next((rule for rule in found if isinstance(rule, Provide)), None)
        spec = self._real_spec(name, path, target)
        if spec is None or spec.loader is None:  # A bare folder of that name has no loader.
            if provider is None:
                return None
            spec = spec or ModuleSpec(name, None, is_package=bool(provider.children))
        spec.loader = _Loader(spec.loader, found, provider)
        return spec

    def _real_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        self._searching.add(name)  # Other hooks ask all finders in turn, too.
        try:
            finders = (finder for finder in list(sys.meta_path) if hasattr(finder, "find_spec"))
            return next(filter(None, (finder.find_spec(name, *where) for finder in finders)), None)
        finally:
            self._searching.discard(name)


class _Loader(Loader):
    def __init__(self, real: Any, rules: Sequence[Rule], provider: Provide | None) -> None:
        self._real, self._rules, self._provider = real, rules, provider
        self._failure: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        # An extension that was built for another PyTorch fails already here.
        return self._try("create_module", spec)

    def exec_module(self, module: ModuleType) -> None:
        if self._real is not None and module.__spec__ is not None:
            module.__loader__ = module.__spec__.loader = self._real
        self._try("exec_module", module)
        if self._provider and (self._real is None or self._failure):
            self._provider.stand_in(module, self._failure)
        else:
            for rule in self._rules:
                rule.edit(sys.modules.get(module.__name__, module))

    def _try(self, step: str, argument: Any) -> Any:
        if self._real is None or self._failure:
            return None
        try:
            return getattr(self._real, step)(argument)
        except Exception as error:
            if self._provider is None:
                raise
            self._failure = error
            return None
