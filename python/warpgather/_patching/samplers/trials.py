"""Tries a function in each layout, with each of its options."""

from __future__ import annotations

import functools
import itertools
from functools import partial
from typing import Any, Callable, Collection, Hashable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from warpgather._patching import probe
from warpgather._patching.samplers import layouts
from warpgather._patching.samplers.layouts import Inputs, Layout
from warpgather._patching.samplers.roles import OPTION_TYPES, Roles

_MOST_OPTION_SETS = 64


class _Sizes(NamedTuple):
    batch: int
    heads: int
    channels: int
    shapes: Sequence[tuple[int, int]]
    points: int
    scale: float = 1  # Of the value, so that a clamp of it shows.
    spread: float = 0.7  # Of the locations, of which some are off the maps.


_SIZES = (
    _Sizes(2, 3, 5, ((3, 5), (2, 7)), 4),
    _Sizes(1, 2, 3, ((23, 40),), 3, scale=1e6),
    _Sizes(1, 8, 32, ((6, 9), (4, 4), (2, 3), (1, 2)), 2, spread=1.1),
)
# Where x is clamped to the height, the original reads past the end of these.
_TALL = _Sizes(2, 2, 4, ((7, 3), (4, 2), (3, 1)), 3)
_QUERIES = 5


class _Form(NamedTuple):
    """How the arguments of a call look."""

    value: str
    location_axes: int
    weight_axes: int
    has_counts: bool
    has_starts: bool
    has_shape_tensor: bool


def key_of(inputs: Inputs, options: Sequence[Any]) -> Hashable:
    """What a call must share with a trial to have its layout."""
    axes = (inputs.locations.dim(), inputs.weights.dim())
    absent = (inputs.counts is None, inputs.starts is None)
    return (tuple(options), isinstance(inputs.value, Tensor), *axes, *absent)


def layouts_of(function: Any, roles: Roles, strings: Collection[str]) -> dict[Any, Layout]:
    """`strings` are those that its options may take."""
    found: dict[Any, Layout] = {}
    with probe.undisturbed():
        for options, form in itertools.product(_option_sets(roles, strings), _forms(roles)):
            axes, absent = (
                (form.location_axes, form.weight_axes),
                (not form.has_counts, not form.has_starts),
            )
            key = (options, form.value != layouts.BY_LEVEL, *axes, *absent)
            if key not in found and (
                layout := _match(partial(_call, function, roles, options), form)
            ):
                found[key] = layout
    return found


def _option_sets(roles: Roles, strings: Collection[str]) -> list[tuple[Any, ...]]:
    def choices(default: Any) -> list[Any]:
        if isinstance(default, str):
            return [default, *sorted(set(strings) - {default})]
        if isinstance(default, bool):
            return [default, not default]
        return [default] if type(default) in OPTION_TYPES else []

    sets = itertools.product(*(choices(roles.defaults[name]) for name in roles.options))
    return list(itertools.islice(sets, _MOST_OPTION_SETS))


def _forms(roles: Roles) -> list[_Form]:
    def presence(name: str | None) -> list[bool]:
        return [False] if name is None else [True, False] if name in roles.defaults else [True]

    values = (layouts.PIXELS_FIRST, layouts.CHANNELS_FIRST, layouts.BY_LEVEL)
    return [
        _Form(value, *axes, has_counts, has_starts, has_shape_tensor)
        for value, has_counts in itertools.product(values, presence(roles.counts))
        for axes in ([(5, 4)] if has_counts else [(6, 5), (6, 4), (5, 4)])
        for has_starts in presence(roles.starts)
        for has_shape_tensor in (False, True)
    ]


@functools.lru_cache(maxsize=None)
def _data(sizes: _Sizes) -> tuple[Tensor, Tensor, Tensor]:
    pixels = sum(height * width for height, width in sizes.shapes)
    samples = (sizes.batch, _QUERIES, sizes.heads, len(sizes.shapes) * sizes.points)
    value = sizes.scale * probe.numbers(sizes.batch, pixels, sizes.heads, sizes.channels)
    return value, 0.5 + sizes.spread * probe.numbers(*samples, 2), probe.numbers(*samples)


def _arranged(form: _Form, sizes: _Sizes, value: Any, locations: Tensor, weights: Tensor) -> Inputs:
    areas = [height * width for height, width in sizes.shapes]
    if form.value != layouts.PIXELS_FIRST:
        value = value.permute(0, 2, 3, 1).contiguous()
    if form.value == layouts.BY_LEVEL:
        value = value.split(areas, 3)
    counts = [sizes.points] * len(areas)
    counts[0], counts[-1] = (counts[0] + 1, counts[-1] - 1) if counts[1:] else counts * 2
    return Inputs(
        value,
        torch.tensor(sizes.shapes) if form.has_shape_tensor else list(sizes.shapes),
        locations.unflatten(3, (len(areas), -1)) if form.location_axes == 6 else locations,
        weights.unflatten(3, (len(areas), -1)) if form.weight_axes == 5 else weights,
        # Last level first, so that it shows whether they are used.
        torch.tensor([sum(areas[i + 1 :]) for i in range(len(areas))]) if form.has_starts else None,
        counts if form.has_counts else None,
    )


def _call(function: Any, roles: Roles, options: Sequence[Any], inputs: Inputs) -> Any:
    given: dict[Any, Any] = {
        **dict.fromkeys(roles.unused),
        **dict(zip(roles.options, options)),
        **dict.fromkeys(roles.shapes, inputs.shapes),
        roles.value: inputs.value,
        roles.locations: inputs.locations,
        roles.weights: inputs.weights,
        roles.starts: inputs.starts,
        roles.counts: inputs.counts,
    }
    keywords = {name: given[name] for name in roles.names if name not in roles.positional}
    return function(*(given[name] for name in roles.positional), **keywords)


def _outcome(function: Callable[[Inputs], Any], form: _Form, sizes: _Sizes) -> Any:
    return probe.outcome(lambda *data: function(_arranged(form, sizes, *data)), _data(sizes))


@functools.lru_cache(maxsize=None)
def _expected(layout: Layout, form: _Form, sizes: _Sizes) -> Any:
    return _outcome(partial(layouts.attend, layout), form, sizes)


def _match(theirs: Callable[[Inputs], Any], form: _Form) -> Layout | None:
    found = functools.lru_cache(maxsize=None)(partial(_outcome, theirs, form))
    if found(_SIZES[0]) is None:
        return None
    for layout in _candidates(form):
        trials = _SIZES if layout.formula == layouts.DISCRETE_TO_HEIGHT else (*_SIZES, _TALL)
        if all(probe.agree(_expected(layout, form, sizes), found(sizes)) for sizes in trials):
            return _with_dtypes(layout, theirs, form) if _keeps_nan(theirs, form) else None
    return None


def _candidates(form: _Form) -> Iterator[Layout]:
    for formula in (layouts.BILINEAR, layouts.DISCRETE, layouts.DISCRETE_TO_HEIGHT):
        for uses_starts in {False, form.has_starts}:
            yield Layout(form.value, formula, uses_starts)


def _keeps_nan(theirs: Callable[[Inputs], Any], form: _Form) -> bool:
    """A fork that cleans its value, its weights or its output would not get that from us."""
    value, locations, weights = _data(_SIZES[0])
    spoilt = ((value * torch.nan, locations, weights), (value, locations, weights * torch.nan))
    outputs = (probe.attempt(theirs, _arranged(form, _SIZES[0], *data)) for data in spoilt)
    return all(output is not None and output.isnan().any() for output in outputs)


def _with_dtypes(layout: Layout, theirs: Callable[[Inputs], Any], form: _Form) -> Layout:
    def result_dtype(*data: Tensor) -> Any:
        return getattr(probe.attempt(theirs, _arranged(form, _SIZES[0], *data)), "dtype", None)

    value, *samples = _data(_SIZES[0])
    of_narrow = result_dtype(*(tensor.bfloat16() for tensor in (value, *samples)))
    with torch.autocast("cpu", torch.bfloat16):
        of_mixed = result_dtype(value.bfloat16(), *samples)
    return layout._replace(
        keeps_value_dtype=of_mixed == torch.bfloat16, widens=of_narrow == torch.float32
    )
