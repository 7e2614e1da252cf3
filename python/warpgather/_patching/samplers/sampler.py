"""A function that has been found to compute one of our operators, and how its calls are served."""

from __future__ import annotations

from types import FunctionType
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from warpgather._patching import functions, ledger, libraries, obstacles
from warpgather._patching.reading import Reading
from warpgather._patching.samplers import layouts, trials
from warpgather._patching.samplers.layouts import Inputs
from warpgather._patching.samplers.roles import OPTION_TYPES, Roles, roles_of

UNKNOWN = "it raises when it is tried, or computes no known form of deformable attention"
OTHER_ARGUMENTS = "it got other arguments than it has parameters"
OTHER_OPTIONS = "it computes something else with these options or axes"
OTHER_DTYPES = "it computes something else in these dtypes, or could not be tried in them"
OTHER_SHAPES = "the shapes of its arguments do not fit each other"
_known: dict[Any, Sampler | str | None] = {}


class Sampler:
    convolves = False

    def __init__(self, function: Any, reading: Reading) -> None:
        self.place, self._bindings = functions.name_of(function), reading.bindings

    @staticmethod
    def resembles(function: Any) -> bool:
        """By its parameters. This is asked of very many things."""
        raise NotImplementedError

    @classmethod
    def tried(cls, function: Any) -> Sampler | str | None:
        """For one that resembles it. The result is that of `recognise`."""
        raise NotImplementedError

    def is_current(self) -> bool:
        return self._bindings.obstacle() is None

    def serves(self, keywords: Mapping[str, Any]) -> bool:
        """Whether any call with these options is ours."""
        return True

    def answer(
        self, original: Callable[..., Any], exports_ours: bool, /, *arguments: Any, **keywords: Any
    ) -> Any:
        reason = obstacles.of_context(exports_ours, samples=True) or self._bindings.obstacle()
        result = reason or self._serve(arguments, keywords)
        if isinstance(result, str):
            obstacles.hand_back(self.place, result)
            return original(*arguments, **keywords)
        ledger.ran(self.place)
        return result

    def _serve(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Tensor | str:
        """The result, or the reason why there is none."""
        raise NotImplementedError


class _Attention(Sampler):
    def __init__(self, function: Any, roles: Roles, reading: Reading) -> None:
        super().__init__(function, reading)
        self._roles = roles
        self.layouts = trials.layouts_of(function, roles, reading.compared_strings, reading.numbers)

    @staticmethod
    def resembles(function: Any) -> bool:
        return roles_of(function) is not None

    @classmethod
    def tried(cls, function: Any) -> Sampler | str | None:
        reading = Reading(function)
        roles: Any = roles_of(function)
        if not samples_by_itself(reading):
            return None
        sampler = None if reading.obstacle else cls(function, roles, reading)
        if sampler is not None and sampler.layouts:
            return sampler
        # Many other functions have four parameters and a grid_sample.
        return reading.obstacle or UNKNOWN if roles.are_named else None

    def serves(self, keywords: Mapping[str, Any]) -> bool:
        fixed = [
            (i, keywords[name]) for i, name in enumerate(self._roles.options) if name in keywords
        ]
        return any(all(key[0][i] == option for i, option in fixed) for key in self.layouts)

    def _serve(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Tensor | str:
        roles = self._roles
        given = roles.bind(arguments, keywords)
        if given is None:
            return OTHER_ARGUMENTS
        shapes = None
        for name in roles.shapes:  # A list, which comes after the tensor, needs no device.
            shapes = shapes if given[name] is None else given[name]
        inputs = Inputs(
            given[roles.value],
            shapes,
            given[roles.locations],
            given[roles.weights],
            None if roles.starts is None else given[roles.starts],
            None if roles.counts is None else given[roles.counts],
        )
        maps = inputs.value if isinstance(inputs.value, (list, tuple)) else [inputs.value]
        if reason := obstacles.of_tensors(*maps, inputs.locations, inputs.weights):
            return reason

        options = [given[name] for name in roles.options]
        is_plain = all(type(option) in OPTION_TYPES for option in options)
        layout = self.layouts.get(trials.key_of(inputs, options)) if is_plain else None
        if layout is None:
            return OTHER_OPTIONS
        if not layout.serves(maps[0].dtype, inputs.locations.dtype, inputs.weights.dtype):
            return OTHER_DTYPES
        output = layouts.attend(layout, inputs) if are_shapes(shapes) else None
        return OTHER_SHAPES if output is None else output


def are_shapes(shapes: Any) -> bool:
    if isinstance(shapes, Tensor):
        return shapes.dim() == 2 and shapes.dtype in (torch.int64, torch.int32)
    return isinstance(shapes, (list, tuple))


def recognise(function: Any) -> Sampler | str | None:
    """Why it is left alone, if it only looks like a sampler; None if it does not even."""
    function = functions.unredirected(function)
    kinds = (_Attention, *libraries.collect("SAMPLERS")) if type(function) is FunctionType else ()
    kind = next((one for one in kinds if one.resembles(function)), None)
    if kind is None:
        return None
    known = _known.get(function)
    if not isinstance(known, Sampler) or not known.is_current():
        known = _known[function] = kind.tried(function)
    return known


def samples_by_itself(reading: Reading) -> bool:
    """Or else it passes its arguments on, perhaps to a kernel that must not get ours."""
    uses_grid_sample = any("grid_sample" in name for name in reading.names)
    return uses_grid_sample or bool(reading.names & {"gather", "index_select", "floor"})


def remember(function: Any, found: Sampler) -> None:
    """For one that has just been redirected, whose original is now another object."""
    _known[functions.unredirected(function)] = found
