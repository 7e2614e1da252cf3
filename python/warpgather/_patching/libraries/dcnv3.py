"""InternImage's extension, and its function in plain PyTorch."""

from __future__ import annotations

import inspect
import itertools
import math
from contextlib import nullcontext
from functools import partial
from types import FunctionType
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._backend import FLOATS
from warpgather._ops import checks, dcn_window
from warpgather._ops.dcn import Call, dcn, passes
from warpgather._ops.dcn_window import Window, output_pixels
from warpgather._patching import extensions, obstacles, probe
from warpgather._patching.reading import Reading
from warpgather._patching.rules import Provide
from warpgather._patching.samplers import linearity, sampler

# After its tensors, each function of DCNv3 and DCNv4 takes so many options: the height and width of
# the kernel, the stride, the padding and the dilation; the groups; their channels; and the scale.
OPTIONS = 11


def _window(options: Sequence[Any], remove_center: Any, softmax: Any = False) -> Window:
    kernel, stride, padding, dilation = ((options[i], options[i + 1]) for i in (0, 2, 4, 6))
    flags = (bool(softmax), bool(remove_center))
    return Window(kernel, stride, padding, dilation, float(options[10]), *flags)


def sizes_of(
    op: str, input: Tensor, options: Sequence[Any], *flags: Any
) -> tuple[Window, tuple[int, ...], int, int]:
    """The window, the output's first three axes, the groups, and the points of each."""
    window, groups, channels = _window(options, *flags), options[8], options[9]
    if input.dim() != 4 or input.shape[3] != groups * channels:
        raise RuntimeError(
            f"{op}: input must have shape [batch, height, width, {groups * channels}] for {groups} "
            f"groups of {channels} channels, but got {[*input.shape]}"
        )
    return window, output_pixels(input.shape, window), groups, dcn_window.point_count(window)


def as_read(name: str, samples: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The extensions read flat buffers. With a stride, their layers pass samples for each pixel of
    the input, and are trained on the first of them."""
    if samples.shape == shape or min(shape) < 0:
        return samples
    has_rows = any(math.prod(samples.shape[axis:]) == shape[3] for axis in range(samples.dim()))
    if samples.numel() < math.prod(shape) or (samples.dim() == 4 and not has_rows):
        raise RuntimeError(f"{name} must have shape {[*shape]}, but got {[*samples.shape]}")
    return samples.flatten()[: math.prod(shape)].view(shape)


def convolve(call: Call) -> Tensor:
    window: dict[str, Any] = dict(zip(Window._fields, call[3:]))
    return dcn(call.input, call.offsets, call.weights, **window)


def gradients(call: Call, grad_output: Tensor) -> list[Tensor]:
    return list(passes.gradients(call, grad_output, ("input", "offsets", "weights")).values())


def _call(inputs: Sequence[Any], options: Sequence[Any], step: int, remove_center: int = 0) -> Call:
    """Version 1.0 of the extension has no `remove_center`."""
    input, offset, mask = inputs
    checks.reject_non_tensors("dcnv3", input=input, offset=offset, mask=mask)
    window, pixels, groups, points = sizes_of("dcnv3", input, options, remove_center)
    offset = as_read("dcnv3: offset", offset, (*pixels, groups * points * 2))
    return Call(input, offset, as_read("dcnv3: mask", mask, (*pixels, groups * points)), *window)


def _check_count(name: str, rest: Sequence[Any], least: int) -> None:
    if len(rest) not in (least, least + 1):
        raise TypeError(
            f"{name} takes {3 + least} or {4 + least} arguments, but got {3 + len(rest)}"
        )


def _forward(input: Tensor, offset: Tensor, mask: Tensor, *rest: Any) -> Tensor:
    _check_count("dcnv3_forward", rest, OPTIONS + 1)
    return convolve(_call((input, offset, mask), rest[:OPTIONS], *rest[OPTIONS:]))


def _backward(input: Tensor, offset: Tensor, mask: Tensor, *rest: Any) -> list[Tensor]:
    _check_count("dcnv3_backward", rest, OPTIONS + 2)
    inputs, options, (grad_output, *flags) = (input, offset, mask), rest[:OPTIONS], rest[OPTIONS:]

    def kernels() -> Iterator[Tensor]:
        found = gradients(_call(inputs, options, *flags), grad_output)
        return map(extensions.padded, found, inputs)

    return extensions.gradients(
        lambda *inputs: _forward(*inputs, *options, *flags), kernels, inputs, grad_output
    )


def _data(
    image: Sequence[int], options: Sequence[Any], remove_center: int, spread: float = 2
) -> list[Tensor]:
    """The offsets are odd multiples of 1/128, so that no sample's cell depends on rounding."""
    window, groups = _window(options, remove_center), options[8]
    pixels, samples = output_pixels(image, window), groups * dcn_window.point_count(window)
    offsets = ((64 * spread * probe.numbers(*pixels, 2 * samples)).floor() + 0.5) / 64
    return [probe.numbers(*image, groups * options[9]), offsets, probe.numbers(*pixels, samples)]


def trial(count: int) -> list[Any]:
    options, flags = (3, 5, 2, 1, 1, 4, 1, 2, 2, 3, 1.5), [256, 1][: count - 3 - OPTIONS]
    return [*_data((2, 6, 7), options, len(flags) == 2), *options, *flags]


_UNKNOWN = "it raises when it is tried, or does not compute DCNv3"
# A number in a function's code may be a threshold. Each size is tried at all values up to this.
_LARGEST = 7
_USUAL = (3, 3, 1, 1, 1, 1, 1, 1, 2, 4, 1.0)
# Whether autocast is on, and the dtypes of the input, the offsets and the mask.
_DTYPES: Sequence[tuple[Any, ...]] = (
    *((False, one, one, one) for one in FLOATS),
    *(
        (True, *dtypes)
        for narrow in (torch.float16, torch.bfloat16)
        for dtypes in itertools.product((narrow, torch.float32), repeat=3)
    ),
)


def _is_unambiguous(options: Sequence[Any], remove_center: Any) -> bool:
    """The original pads the height by `pad_w` and the width by `pad_h`, and refuses to remove the
    center of any kernel but an odd square."""
    is_odd_square = options[0] == options[1] and options[0] % 2 == 1 and options[0] > 1
    return options[4] == options[5] and (is_odd_square or not remove_center)


def _trials(remove_center: int) -> Iterator[tuple[Sequence[Any], list[Tensor]]]:
    for small in ((2, 5, 7), (1, 2, 2), (3, 1, 4)):
        yield _USUAL, _data(small, _USUAL, remove_center)
    unpadded = (*_USUAL[:4], 0, 0, *_USUAL[6:])  # Padding would hide what is beyond the edges.
    yield unpadded, _data((1, 12, 9), unpadded, remove_center, spread=2 * _LARGEST)
    for turn, scale in enumerate((1.0, 2.0, 0.5, 1.5, 4.0, 0.25, -1.0)):
        batch, groups, channels, pad, *sides = ((turn + 3 * i) % _LARGEST + 1 for i in range(10))
        kernel = [sides[0]] * 2 if remove_center else sides[:2]
        options = (*kernel, *sides[2:4], pad - 1, pad - 1, *sides[4:], groups, channels, scale)
        image = [k * d + s for k, s, d in zip(kernel, sides[2:4], sides[4:])]
        if _is_unambiguous(options, remove_center):
            yield options, _data((batch, *image), options, remove_center)


def _ours(options: Sequence[Any], remove_center: int, *inputs: Any) -> Tensor:
    return _forward(*inputs, *options, 0, remove_center)


def _computes_dcn(theirs: Callable[..., Any], remove_center: int) -> bool:
    def outcome(function: Callable[..., Any], options: Any, data: Any) -> Any:
        return probe.outcome(partial(function, options, remove_center), data)

    trials = _trials(remove_center)
    return all(probe.agree(outcome(_ours, *one), outcome(theirs, *one), 1e-4) for one in trials)


def _result_dtypes(theirs: Callable[..., Any], remove_center: int) -> dict[Any, torch.dtype]:
    """For those of `_DTYPES` in which it agrees with us. Empty if in any it does more than sample,
    or if it checks its offsets."""
    data, run = _data((2, 5, 7), _USUAL, remove_center), partial(theirs, _USUAL, remove_center)
    if probe.attempt(run, data[0], data[1] * math.nan, data[2]) is None:
        return {}
    found, wanted = {}, _ours(_USUAL, remove_center, *data)
    for key in _DTYPES:
        inputs = [tensor.to(dtype) for tensor, dtype in zip(data, key[1:])]
        narrow = torch.float16 if torch.float16 in key else torch.bfloat16
        with _torch.cpu_autocast(narrow) if key[0] else nullcontext():
            output, steps = linearity.follow(partial(probe.attempt, run), *inputs)
        if steps:
            return {}
        if probe.is_data(output) and probe.agree(wanted, output.float(), 0.1):
            found[key] = output.dtype
    return found


class _Convolution(sampler.Sampler):
    """`dcnv3_core_pytorch`, whose later versions take `remove_center` after the options."""

    convolves = True

    def __init__(self, function: Any, reading: Reading) -> None:
        super().__init__(function, reading)
        parameters = [*inspect.signature(function).parameters.values()][: 4 + OPTIONS]
        self._names = [one.name for one in parameters]
        self._defaults = {
            one.name: one.default for one in parameters if one.default is not one.empty
        }
        flags = range(len(parameters) - 2 - OPTIONS)

        def theirs(options: Sequence[Any], remove_center: int, *inputs: Tensor) -> Any:
            return function(*(*inputs, *options, remove_center)[: len(parameters)])

        self._dtypes: list[dict[Any, torch.dtype]] = [{}, {}]  # By `remove_center`.
        with probe.undisturbed():
            for flag in itertools.takewhile(partial(_computes_dcn, theirs), flags):
                self._dtypes[flag] = _result_dtypes(theirs, flag)

    @staticmethod
    def resembles(function: Any) -> bool:
        inner = inspect.unwrap(function)
        if type(inner) is not FunctionType or inner.__code__.co_argcount < 3 + OPTIONS:
            return False
        names = " ".join(inner.__code__.co_varnames[: inner.__code__.co_argcount])
        return "offset" in names and "dilation" in names and not names.startswith("self ")

    @classmethod
    def tried(cls, function: Any) -> sampler.Sampler | str | None:
        reading = Reading(function)
        if not sampler.samples_by_itself(reading):
            return None
        if reading.obstacle:
            return reading.obstacle
        if (largest := max(map(abs, reading.numbers), default=0)) >= _LARGEST:
            return f"its code has the number {largest}, which could be a threshold"
        found = cls(function, reading)
        return found if any(found._dtypes) else _UNKNOWN

    def _serve(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Tensor | str:
        rest, given = self._names[len(arguments) :], {**self._defaults, **keywords}
        is_whole = all(name in given for name in rest) and all(name in rest for name in keywords)
        if not is_whole or len(arguments) > len(self._names):
            return sampler.OTHER_ARGUMENTS
        input, offset, mask, *others = (*arguments, *(given[name] for name in rest))
        options, remove_center = others[:OPTIONS], others[-1] if len(others) > OPTIONS else 0
        if reason := obstacles.of_tensors(input, offset, mask):
            return reason
        if not _are_plain(options, remove_center) or not self._dtypes[int(remove_center)]:
            return sampler.OTHER_OPTIONS
        if not _is_unambiguous(options, remove_center):
            return "its two paddings differ, or it removes the center of no odd square"
        key = (_torch.is_autocast_enabled(input.device.type), input.dtype, offset.dtype, mask.dtype)
        dtype = self._dtypes[int(remove_center)].get(key)
        if dtype is None:
            return sampler.OTHER_DTYPES
        call = Call(input, offset, mask, *_window(options, remove_center))
        if not _fits(call, options[8], options[9]):
            return sampler.OTHER_SHAPES
        # The kernel rounds its sums to the input's dtype. Under autocast the original does not.
        wide = input.to(torch.promote_types(input.dtype, dtype))
        return convolve(Call(wide, *call[1:])).to(dtype)


def _fits(call: Call, groups: int, channels: int) -> bool:
    if call.input.dim() != 4 or call.input.shape[3] != groups * channels:
        return False
    pixels, samples = output_pixels(call.input.shape, call), groups * dcn_window.point_count(call)
    wanted = ((*pixels, 2 * samples), (*pixels, samples))
    return (call.offsets.shape, call.weights.shape) == wanted and call.weights.numel() > 0


def _are_plain(options: Sequence[Any], remove_center: Any) -> bool:
    *sizes, scale = options
    if any(type(size) is not int for size in sizes) or type(scale) not in (int, float):
        return False
    is_flag = type(remove_center) in (int, bool) and remove_center in (0, 1)
    return is_flag and min(*sizes[:4], sizes[4] + 1, *sizes[6:]) > 0 and abs(scale) < math.inf


KERNELS = [
    extensions.Kernel(
        "dcnv3_forward",
        "dcnv3_backward",
        _forward,
        _backward,
        trial,
        settings={"dcn_version": 1.1},
        attributes=["append"],
        convolves=True,
    )
]
SAMPLERS = [_Convolution]
RULES = [Provide("DCNv3", KERNELS[0].exports(), version="1.1")]
