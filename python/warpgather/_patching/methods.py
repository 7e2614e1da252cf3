"""What `accelerate` puts in the place of a layer's methods. It goes by the class alone."""

from __future__ import annotations

import inspect
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, Callable, NamedTuple

from torch import nn

from warpgather._patching import autograd_functions, functions, libraries, obstacles, reading
from warpgather._patching.layers import fusion
from warpgather._patching.samplers import sampler
from warpgather._patching.samplers.sampler import Sampler
from warpgather._patching.substitutes import substitutes_in
from warpgather._patching.wrapper import Wrapper

DEFORMABLE, YOSO, FUSED, POOLING = "deformable", "YOSO", "fused", "pooling"
CONVOLUTION = "deformable convolution"


class Method(NamedTuple):
    kind: str
    run: Callable[..., Any]
    """Takes the class's own function, the layer and the call's arguments."""
    obstacle: Callable[[Any], str | None] = lambda layer: None
    """Why a layer of that class has to be left alone."""
    is_fused: bool = False
    """For one that both samples and has the projections, and so is reported as both."""


_known: dict[Any, tuple[Method, reading.Bindings]] = {}


def functions_of(kind: type) -> dict[str, Any]:
    """The methods of a class that could sample, by name."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if base is not nn.Module:
            found.update(vars(base))
    return {n: f for n, f in found.items() if type(f) is FunctionType and not n.startswith("__")}


def replacement(kind: type, name: str) -> Method | str | None:
    """Why the method is left alone, if it resembles a known one; None if it does not."""
    function = functions_of(kind).get(name)
    if function is None:
        return None
    for recognise in libraries.collect("LAYERS") if name == "forward" else ():
        if found := recognise(kind, function):
            return found
    inner = inspect.unwrap(function)
    if type(inner) is not FunctionType or reading.is_trusted(inner.__globals__.get("__name__")):
        return None
    for recognise in libraries.collect("METHODS"):
        if method := recognise(function):
            return method
    found = sampler.recognise(function)
    if isinstance(found, Sampler):
        return Method(kind_of(found), partial(_sample, found))
    return found or _fusing(function, calling_samplers(function)) or _overriding(kind, name)


def kind_of(found: Method | Sampler | Wrapper) -> str:
    if isinstance(found, Method):
        return found.kind
    convolves = found.convolves if isinstance(found, Sampler) else found._convolves
    return CONVOLUTION if convolves else DEFORMABLE


def _overriding(kind: type, name: str) -> str | None:
    """`super()` does not look at a layer's own attributes."""
    owners = [base for base in kind.__mro__ if name in vars(base)]
    hidden = replacement(owners[1], name) if owners[1:] else None
    samples = isinstance(hidden, Method) and hidden.kind not in (FUSED, POOLING)
    return f"its class overrides a {name} that samples" if samples else None


def _sample(found: Sampler, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return found.answer(original, True, *arguments, **keywords)


def calling_samplers(function: Any) -> Method | str | None:
    # So that the layers of a class share a function, and torch.compile its graph.
    if function in _known and _known[function][1].obstacle() is None:
        return _known[function][0]
    bindings = reading.Bindings()
    kinds: list[str] = []
    substitutes = substitutes_in(inspect.unwrap(function), partial(_substitute, kinds), bindings)
    if isinstance(substitutes, str):
        return substitutes
    if not substitutes:
        return None
    if reason := functions.obstacle_to_substitution(function, substitutes):
        return reason
    copy, place = functions.with_globals(function, substitutes), functions.name_of(function)

    def run(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if reason := bindings.obstacle():
            obstacles.hand_back(place, reason)
            return original(*arguments, **keywords)
        return copy(*arguments, **keywords)

    _known[function] = Method(min(kinds, key=FUSED.__eq__), run), bindings
    return _known[function][0]


def _fusing(function: Any, unfused: Method | str | None) -> Method | str | None:
    found = fusion.recognise(function) if isinstance(unfused, Method) else None
    return _fused(function, found) if found else unfused


@lru_cache(maxsize=None)
def _fused(function: Any, found: fusion.Fusion) -> Method:
    """Below its decorators, which may change the arguments."""
    inner = inspect.unwrap(function)
    unfused: Any = calling_samplers(inner)
    answer = functions.lookalike(inner, partial(found.answer, partial(unfused.run, inner)))
    fused = functions.with_decorators_of(function, answer)
    return Method(unfused.kind, partial(_instead, fused), is_fused=True)


def _instead(fused: Any, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return fused(*arguments, **keywords)


def _substitute(kinds: list[str], item: Any) -> Any:
    """Adds its kind to the list."""
    for recognise in libraries.collect("CALLEES"):
        if ours := recognise(item):
            kinds.append(FUSED)
            return ours
    found: Method | Sampler | Wrapper | str | None
    if autograd_functions.is_function(item):
        found = autograd_functions.recognise(item, exports_ours=True)
    else:
        found = sampler.recognise(item)
    if found is None and _applies_a_function(item):
        found = calling_samplers(item)
    if found is not None and not isinstance(found, str):
        kinds.append(kind_of(found))
    if isinstance(found, Method):
        return partial(found.run, item)
    return partial(found.answer, item, True) if isinstance(found, Sampler) else found


def _applies_a_function(item: Any) -> bool:
    """Whether it does nothing else, as Sparse4D's `deformable_aggregation_function`."""
    if type(item) is not FunctionType or item.__code__.co_names[1:] != ("apply",):
        return False
    return autograd_functions.is_function(item.__globals__.get(item.__code__.co_names[0]))
