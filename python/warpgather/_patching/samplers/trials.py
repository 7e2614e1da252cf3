"""Tries a function in each layout, with each of its options."""

from __future__ import annotations

import functools
import itertools
import math
from contextlib import nullcontext
from functools import partial
from typing import Any, Callable, Collection, Hashable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._patching import probe
from warpgather._patching.samplers import layouts, linearity
from warpgather._patching.samplers.layouts import Inputs, Layout
from warpgather._patching.samplers.roles import OPTION_TYPES, Roles

_MOST_OPTION_SETS = 64
# A number in a function's code may be a threshold for a size. Up to the first it may be an axis.
_LARGEST_AXIS, _LARGEST_THRESHOLD, _MOST_THRESHOLDS, _MOST_LEVELS = 6, 8192, 4, 33


class _Sizes(NamedTuple):
    batch: int
    heads: int
    channels: int
    shapes: Sequence[tuple[int, int]]
    points: int
    scale: float = 1  # Of the value, so that a clamp of it shows.
    spread: float = 0.7  # Of the locations, of which some are off the maps.
    queries: int = 5


_SIZES = (
    _Sizes(2, 3, 5, ((3, 5), (2, 7)), 4),
    _Sizes(1, 2, 3, ((23, 40),), 3, scale=1e6),
    _Sizes(1, 8, 32, ((6, 9), (4, 4), (2, 3), (1, 2)), 2, spread=1.1),
    _Sizes(1, 1, 2, ((2, 2), (1, 1)), 2),  # As many queries as pixels, as in an encoder.
)
# Where x is clamped to the height, the original reads past the end of these.
_TALL = _Sizes(2, 2, 4, ((7, 3), (4, 2), (3, 1)), 3)
_SMALL = _Sizes(2, 2, 2, ((2, 3), (1, 2)), 2, queries=2)
_HALF, _BRAIN, _SINGLE = torch.float16, torch.bfloat16, torch.float32
# Of the value, the locations and the weights. Those that are mixed are tried under autocast.
_DTYPES = (
    *((one, one, one) for one in (_SINGLE, torch.float64, _HALF, _BRAIN)),
    *((one, _SINGLE, other) for one in (_HALF, _BRAIN) for other in (one, _SINGLE)),
)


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


def layouts_of(
    function: Any, roles: Roles, strings: Collection[str], numbers: Collection[float]
) -> dict[Any, Layout]:
    """`strings` are those that its options may take, and `numbers` those in its code."""
    found: dict[Any, Layout] = {}
    thresholds = {abs(one) for one in numbers if abs(one) > _LARGEST_AXIS}
    if len(thresholds) > _MOST_THRESHOLDS or max(thresholds, default=0) > _LARGEST_THRESHOLD:
        return found
    lengths = {*map(int, thresholds), int(max(thresholds, default=_LARGEST_AXIS)) + 1}
    with probe.undisturbed():
        for options, form in itertools.product(_option_sets(roles, strings), _forms(roles)):
            axes, absent = (
                (form.location_axes, form.weight_axes),
                (not form.has_counts, not form.has_starts),
            )
            key = (options, form.value != layouts.BY_LEVEL, *axes, *absent)
            if key not in found and (
                layout := _match(partial(_call, function, roles, options), form, lengths)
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


@functools.lru_cache(maxsize=32)
def _data(sizes: _Sizes) -> tuple[Tensor, Tensor, Tensor]:
    pixels = sum(height * width for height, width in sizes.shapes)
    samples = (sizes.batch, sizes.queries, sizes.heads, len(sizes.shapes) * sizes.points)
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


@functools.lru_cache(maxsize=256)
def _expected(layout: Layout, form: _Form, sizes: _Sizes) -> Any:
    return _outcome(partial(layouts.attend, layout), form, sizes)


def _match(theirs: Callable[[Inputs], Any], form: _Form, lengths: Collection[int]) -> Layout | None:
    found = functools.lru_cache(maxsize=None)(partial(_outcome, theirs, form))
    if found(_SIZES[0]) is None:
        return None
    for layout in _candidates(form):
        trials = _SIZES if layout.formula == layouts.DISCRETE_TO_HEIGHT else (*_SIZES, _TALL)
        if all(probe.agree(_expected(layout, form, sizes), found(sizes)) for sizes in trials):
            long = (sizes for length in lengths for sizes in _with_one_axis_of(length))
            is_same = all(_agrees_or_raises(layout, form, one, found(one)) for one in long)
            return _with_dtypes(layout, theirs, form) if is_same else None
    return None


def _candidates(form: _Form) -> Iterator[Layout]:
    for formula in (layouts.BILINEAR, layouts.DISCRETE, layouts.DISCRETE_TO_HEIGHT):
        for uses_starts in {False, form.has_starts}:
            yield Layout(form.value, formula, uses_starts)


def _agrees_or_raises(layout: Layout, form: _Form, sizes: _Sizes, found: Any) -> bool:
    # A coordinate on a long side has few bits left.
    tolerance = probe.TOLERANCE * max(1, max(sizes.shapes[0]) / 32)
    return found is None or probe.agree(_expected(layout, form, sizes), found, tolerance)


def _with_one_axis_of(length: int) -> Iterator[_Sizes]:
    for axis in ("batch", "heads", "channels", "points", "queries"):
        yield _SMALL._replace(**{axis: length})  # type: ignore[arg-type]
    for shapes in (((2, length), (1, 2)), ((length, 3),), ((2, 3),) * min(length, _MOST_LEVELS)):
        yield _SMALL._replace(shapes=shapes)


def _with_dtypes(layout: Layout, theirs: Callable[[Inputs], Any], form: _Form) -> Layout | None:
    """None if in some dtype it does more than sample, or if it checks its locations."""

    def run(function: Callable[[Inputs], Any], *data: Tensor) -> Any:
        with _torch.cpu_autocast(data[0].dtype) if _is_mixed(data) else nullcontext():
            return probe.attempt(function, _arranged(form, _SIZES[0], *data))

    inputs = {
        dtypes: [tensor.to(dtype) for tensor, dtype in zip(_data(_SIZES[0]), dtypes)]
        for dtypes in _DTYPES
    }
    value, locations, weights = _data(_SIZES[0])
    trials = {key: linearity.follow(partial(run, theirs), *data) for key, data in inputs.items()}
    outputs = {dtypes: output for dtypes, (output, _) in trials.items()}
    is_linear = outputs[_DTYPES[0]] is not None and not any(steps for _, steps in trials.values())
    if not is_linear or run(theirs, value, locations * math.nan, weights) is None:
        return None
    results = {dtypes: getattr(output, "dtype", None) for dtypes, output in outputs.items()}
    layout = layout._replace(
        keeps_value_dtype=results[_BRAIN, _SINGLE, _SINGLE] == _BRAIN,
        widens=results[_BRAIN, _BRAIN, _BRAIN] == _SINGLE,
    )
    ours = partial(run, partial(layouts.attend, layout))
    # Where it raises, the CPU may only lack a kernel, and what it does on a GPU is unknown.
    differing = (
        dtypes
        for dtypes, output in outputs.items()
        if not probe.agree(ours(*inputs[dtypes]), output, 0.1)
    )
    return layout._replace(other_dtypes=tuple(differing))


def _is_mixed(data: Sequence[Tensor]) -> bool:
    return len({tensor.dtype for tensor in data}) > 1
