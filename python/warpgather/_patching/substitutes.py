"""Finds the samplers that a function calls by a global name, and what to put in their place."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any, Callable, Mapping

from warpgather._patching import reading
from warpgather._patching.samplers import sampler
from warpgather._patching.samplers.sampler import Sampler


class Overlay:
    """A module, with other values for some of its names."""

    def __init__(self, module: Any, names: Mapping[str, Any]) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def with_results(layer: Any, results: Mapping[str, Any]) -> Overlay:
    """A layer whose parts of these names have run, and give those results again."""
    return Overlay(layer, {name: partial(_constant, one) for name, one in results.items()})


def _constant(result: Any, *_: Any) -> Any:
    return result


def samplers_in(function: Any, exports_ours: bool) -> dict[str, Any] | str:
    def substitute(item: Any) -> Any:
        found = sampler.recognise(item)
        return partial(found.answer, item, exports_ours) if isinstance(found, Sampler) else found

    return substitutes_in(function, substitute)


def substitutes_in(
    function: Any, substitute: Callable[[Any], Any], bindings: reading.Bindings | None = None
) -> dict[str, Any] | str:
    """By their global names; or why one of them is left alone.

    `substitute` returns the same for one item, or None. Those that it takes join `bindings`.
    """
    found: dict[str, Any] = {}
    overlaid: dict[str, dict[str, Any]] = {}
    for name, attribute in dict.fromkeys(reading.globals_in(function)):
        namespace, key = function.__globals__, name
        module = namespace.get(name)
        if type(module) is ModuleType:
            if attribute is None or reading.is_trusted(module.__name__):
                continue
            namespace, key = vars(module), attribute
        ours = substitute(namespace.get(key))
        if isinstance(ours, str):
            return f"it calls {key}, but {ours}"
        if ours is not None:
            (overlaid.setdefault(name, {}) if type(module) is ModuleType else found)[key] = ours
            if bindings is not None:
                bindings.add(namespace, key)
    modules = {name: Overlay(function.__globals__[name], ours) for name, ours in overlaid.items()}
    return {**found, **modules}
