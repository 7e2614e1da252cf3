"""Guesses from a function's parameters what each one is. Only trying it can confirm that."""

from __future__ import annotations

import inspect
import re
from types import FunctionType
from typing import Any, NamedTuple, Sequence

from warpgather._patching import functions

OPTION_TYPES = (str, bool, int, float, type(None))
_MAIN = ("value", "shapes", "locations", "weights")
# The first to match counts.
_PATTERNS = {
    "unused": "^(self|cls)$|im2col",
    "shapes": "shape|sizes|_hw$",
    "starts": "start",
    "counts": "(num|n)_?(points|pts)|(points|pts)_(list|per)",
    "locations": "loc|grid|coord|point|pos",
    "weights": "weight|attn|attention|score",
    "value": "val|feat|input|memory|^[vx]$",
}


class Roles(NamedTuple):
    positional: Sequence[str]
    defaults: dict[str, Any]
    value: str
    locations: str
    weights: str
    shapes: Sequence[str]  # Several, if the shapes come both as a tensor and as a list.
    starts: str | None
    counts: str | None
    unused: Sequence[str]
    options: Sequence[str]
    names: frozenset[str]
    are_named: bool  # Or else they are guessed from their order.

    def bind(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any] | None:
        given = dict(zip(self.positional, arguments))
        count = len(arguments) + len(keywords)
        given.update(keywords)
        complete = {**self.defaults, **given}
        is_known = all(name in self.names for name in keywords)
        is_whole = len(given) == count and len(complete) == len(self.names)
        return complete if is_known and is_whole else None


def roles_of(function: Any) -> Roles | None:
    """None unless it looks like a sampler. This is asked of very many functions."""
    if type(function) is not FunctionType:
        return None
    inner = inspect.unwrap(function)
    if type(inner) is not FunctionType or not 4 <= inner.__code__.co_argcount <= 12:
        return None
    code = inner.__code__
    has_weights = re.search(_PATTERNS["weights"], " ".join(code.co_varnames[: code.co_argcount]))
    if not has_weights and not _names_grid_sample(inner):
        return None
    parameters = [
        one
        for one in inspect.signature(inner).parameters.values()
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]
    found = named = _by_name(parameters)
    if found is None and _names_grid_sample(inner):
        found = _by_position(parameters)
    if found is None:
        return None
    return Roles(
        positional=[one.name for one in parameters if one.kind != one.KEYWORD_ONLY],
        defaults={one.name: one.default for one in parameters if one.default is not one.empty},
        value=found["value"][0],
        locations=found["locations"][0],
        weights=found["weights"][0],
        shapes=found["shapes"],
        starts=next(iter(found.get("starts", [])), None),
        counts=next(iter(found.get("counts", [])), None),
        unused=found.get("unused", []),
        options=found.get("options", []),
        names=frozenset(one.name for one in parameters),
        are_named=named is not None,
    )


def _names_grid_sample(function: Any) -> bool:
    codes = functions.codes_in(function.__code__)
    return any("grid_sample" in name for code in codes for name in code.co_names)


def _role(parameter: inspect.Parameter) -> str | None:
    name, default = parameter.name.lower(), parameter.default
    role = next((role for role, pattern in _PATTERNS.items() if re.search(pattern, name)), None)
    if default is parameter.empty or role == "unused":
        return role
    return role if default is None and role in ("shapes", "starts", "counts") else "options"


def _by_name(parameters: Sequence[inspect.Parameter]) -> dict[Any, list[str]] | None:
    found: dict[Any, list[str]] = {}
    for parameter in parameters:
        found.setdefault(_role(parameter), []).append(parameter.name)
    singles = ("value", "locations", "weights", "starts", "counts")
    is_clear = None not in found and all(len(found.get(role, ())) <= 1 for role in singles)
    return found if is_clear and all(role in found for role in _MAIN) else None


def _by_position(parameters: Sequence[inspect.Parameter]) -> dict[Any, list[str]] | None:
    required = [one.name for one in parameters if one.default is one.empty]
    if len(required) != len(_MAIN):
        return None
    options = [one.name for one in parameters if one.default is not one.empty]
    return {**{role: [name] for role, name in zip(_MAIN, required)}, "options": options}
