"""Finds the form of a sampling function by trying it on a few numbers.

Its name cannot tell: projects copy one another's functions, and change the layout or the formula.
"""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from warpgather._samplers import forms

_BATCH, _QUERIES, _HEADS, _CHANNELS, _POINTS = 2, 7, 3, 5, 4
_OBLONG = [(3, 5), (4, 2)]
# On other maps the discrete method of RT-DETRv2 and D-FINE clamps x to the height.
_SQUARE = [(4, 4), (3, 3)]
_COUNTS = [3, 5]
_FIRST_PARAMETERS = ("value", "value_spatial_shapes", "sampling_locations", "attention_weights")


def numbers(*shape: int) -> Tensor:
    """From -1 to 1 without a pattern, and without drawing on the caller's random numbers."""
    count = torch.arange(math.prod(shape), dtype=torch.float32, device="cpu")
    return (count * count * 0.37 + 1).sin().view(shape)


def agree(ours: Callable[..., Any], theirs: Callable[..., Any], *arguments: Any) -> bool:
    """Gradients are not compared: a process that has run autograd may no longer be able to fork."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.testing.assert_close(ours(*arguments), theirs(*arguments), rtol=1e-4, atol=1e-4)
        except Exception:  # Whatever a function raises on a layout that is not its own.
            return False
    return True


def resembles_sampler(function: Any) -> bool:
    if not inspect.isfunction(function):
        return False
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and code.co_varnames[:4] == _FIRST_PARAMETERS


@functools.cache
def form_of(function: Callable[..., Any]) -> forms.Form | None:
    for form, calls in _trials():
        if _has_parameters_of(form, function) and all(
            agree(form, function, *arguments) for arguments in calls
        ):
            return form
    return None


def _has_parameters_of(form: forms.Form, function: Callable[..., Any]) -> bool:
    """The function may lack the form's last options, or have more; but never other ones."""
    ours, theirs = (inspect.signature(one).parameters.values() for one in (form, function))
    named = (parameter for parameter in ours if parameter.kind == parameter.POSITIONAL_OR_KEYWORD)
    pairs = zip(named, theirs, strict=False)
    return all((our.name, our.default) == (their.name, their.default) for our, their in pairs)


def _inputs(shapes: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Some of the locations are off the maps. Levels and points share an axis."""
    pixels = sum(height * width for height, width in shapes)
    samples = (_BATCH, _QUERIES, _HEADS, len(shapes) * _POINTS)
    value = numbers(_BATCH, pixels, _HEADS, _CHANNELS)
    sides = torch.tensor(shapes, device="cpu")
    return value, sides, 0.5 + 0.7 * numbers(*samples, 2), numbers(*samples)


def _trials() -> Iterator[tuple[forms.Form, list[tuple[Any, ...]]]]:
    value, shapes, locations, weights = _inputs(_OBLONG)
    by_level = [tensor.unflatten(3, (-1, _POINTS)) for tensor in (locations, weights)]
    yield forms.by_level, [(value, shapes, *by_level)]
    yield forms.merged_levels, [(value, shapes, locations, weights)]
    transposed = value.permute(0, 2, 3, 1).contiguous()
    yield forms.channels_first, [(transposed, shapes, by_level[0], weights)]
    yield forms.transformers_layer, [(None, value, shapes, _OBLONG, None, *by_level, 64)]

    calls = [(*_inputs(_OBLONG), _COUNTS, "default"), (*_inputs(_SQUARE), _COUNTS, "discrete")]
    yield forms.counted_points, calls
    yield forms.split_levels, [(_split(*call[:2]), *call[1:]) for call in calls]


def _split(value: Tensor, shapes: Tensor) -> tuple[Tensor, ...]:
    return value.permute(0, 2, 3, 1).split(shapes.prod(1).tolist(), 3)
