"""The import hook that patches modules as they are imported."""

from __future__ import annotations

import functools
import re
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Collection, Sequence

from warpgather import _torch
from warpgather._patching import exports, ledger, libraries, reading, scan
from warpgather._patching.rules import Provide, Rule
from warpgather._patching.run.startup.warpgather_sources import may_sample
from warpgather.onnx import _target


def watched_names() -> str:
    """A regular expression."""
    return "|".join(f"(?:{rule.expression()})" for rule in libraries.collect("RULES"))


def checked_stand_ins(names: Collection[str]) -> set[str]:
    rules = libraries.collect("RULES")
    known = sorted({one.package for one in rules if isinstance(one, Provide) and one.is_partial})
    if isinstance(names, str) or not all(name in known for name in names):
        raise ValueError(f"stand_in must be a list of names from {known}, but got {names!r}")
    return set(names)


def install(stand_in: Collection[str] = (), onnx: str | None = None) -> Finder:
    names = checked_stand_ins(stand_in)
    if onnx is not None:
        exports.choose(_target.checked("onnx", onnx))
    finder = installed()
    finder.stand_ins |= names
    return finder


@functools.lru_cache(maxsize=None)
def installed() -> Finder:
    finder = Finder()
    sys.meta_path.insert(0, finder)
    modules = [(n, m) for n, m in list(sys.modules.items()) if issubclass(type(m), ModuleType)]
    # Extensions first, so that the code around them finds ours.
    for name, module in modules:
        for rule in finder.rules_for(name):
            rule.edit(module)
    for _, module in modules:
        scan.scan(_namespace(module))
    finder.hooks = _torch.watch_new_layers(scan.scan_around)
    return finder


def _namespace(module: Any) -> dict[str, Any]:
    """Without waking a module that loads at the first use of an attribute."""
    return object.__getattribute__(module, "__dict__")


def _patch(module: Any, rules: Sequence[Rule]) -> None:
    for rule in rules:
        rule.edit(module)
    if isinstance(module, ModuleType):
        scan.scan(_namespace(module))


class Finder(MetaPathFinder):
    def __init__(self) -> None:
        self.stand_ins: set[str] = set()
        self.hooks: list[Any] = []
        self._watched = re.compile(watched_names())
        self._searching: set[str] = set()

    def rules_for(self, name: str) -> list[Rule]:
        if not self._watched.match(name):
            return []
        return [rule for rule in libraries.collect("RULES") if re.match(rule.expression(), name)]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        found = self.rules_for(name)
        if name in self._searching or (not found and reading.is_trusted(name)):
            return None
        spec = self._real_spec(name, path, target)
        is_missing = spec is None or spec.loader is None  # A bare folder has no loader.
        provider = next((rule for rule in found if isinstance(rule, Provide)), None)
        if provider and provider.is_partial and provider.package not in self.stand_ins:
            if is_missing:
                reason = f"it is not installed, and `--stand-in {provider.package}` was not given"
                ledger.left_alone(name, reason, warns=False)
            provider = None
        if (is_missing and provider is None) or not (found or may_sample(spec)):
            return None
        spec = spec or ModuleSpec(name, None, is_package=bool(provider and provider.children))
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
            _patch(sys.modules.get(module.__name__, module), self._rules)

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
