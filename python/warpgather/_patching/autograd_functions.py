"""The autograd functions that projects put around their extensions.

Such a function stops every transform, tracer and second derivative, and often fills buffers with
zeros. Its `forward` is kept, with its casts, but calls an operator that has derivatives of its own.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import math
from functools import partial
from types import FunctionType
from typing import Any, Callable, Collection, Sequence

import torch
from torch import Tensor

from warpgather._patching import extensions, functions, libraries, probe, reading
from warpgather._patching.extensions import Kernel
from warpgather._patching.substitutes import Overlay, samplers_in
from warpgather._patching.wrapper import Wrapper

_known: dict[tuple[type, bool], Wrapper | str | None] = {}
# A `forward` with no other names does nothing but narrow the samples, which we need not.
_PLAIN_NAMES = {"im2col_step", "save_for_backward", "type_as", "to", "contiguous"}
# All that a pass may do besides. We drop `backward`, and differentiate what `forward` does.
_CAST_NAMES = (
    "saved_tensors needs_input_grad torch zeros_like empty_like type dtype float half double int "
    "long float16 bfloat16 float32 float64 int32 int64 RuntimeError ImportError"
)
_LARGE = 2.0**20


class _Context:
    def __init__(self) -> None:
        self.saved_tensors: Sequence[Any] = ()
        self.needs_input_grad = (True,) * 16

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors


def is_function(item: Any) -> bool:
    kind = type(item)
    return kind is Wrapper or (issubclass(kind, type) and issubclass(item, torch.autograd.Function))


def recognise(function: Any, exports_ours: bool) -> Wrapper | str | None:
    """Why it is left alone, if it calls a known extension or sampler; None if it calls neither."""
    original = function._original if type(function) is Wrapper else function
    if original is None:
        return function
    key = (original, exports_ours)
    if key not in _known:
        _known[key] = _tried(original, exports_ours)
    return _known[key]


def _tried(original: Any, exports_ours: bool) -> Wrapper | str | None:
    forward = inspect.unwrap(original.forward)
    if type(forward) is not FunctionType or reading.is_trusted(forward.__module__):
        return None
    used = {name for name, _ in reading.globals_in(forward)}
    called = {attribute for _, attribute in reading.globals_in(forward)}
    kernels = [one for one in libraries.collect("KERNELS") if one.forward_name in called]
    samplers = samplers_in(forward, exports_ours)
    if isinstance(samplers, str):
        return samplers
    if samplers:
        kernels = [one for one in libraries.collect("KERNELS") if "ms_deform" in one.forward_name]
    if not kernels:
        return None

    for kernel in kernels:
        holders = _holders(forward, kernel.forward_name)
        ours = {kernel.forward_name: kernel.differentiable}
        substitutes = {**samplers, **{name: Overlay(item, ours) for name, item in holders.items()}}
        substitutes.update({n: kernel.settings[n] for n in used if n in kernel.settings})
        if reason := functions.obstacle_to_substitution(original.forward, substitutes):
            return reason
        if reason := _what_else(original, samplers, *kernel.settings, *kernel.attributes):
            return reason
        with probe.undisturbed():
            arguments = kernel.trial(forward.__code__.co_argcount - 1)
            if not _has_true_gradients(original, kernel, arguments):
                continue
            is_plain = _is_plain(original, kernel, holders, arguments)
        if is_plain:
            function = kernel.differentiable
        else:
            function = partial(_with_context, functions.with_globals(original.forward, substitutes))
        is_built = any(
            extensions.is_built(getattr(one, kernel.forward_name, None)) for one in holders.values()
        )
        place = functions.name_of(original) if holders else None
        wrapper = Wrapper(function, original, place, is_built, kernel.convolves)
        vars(wrapper).update(__module__=original.__module__, __doc__=original.__doc__)
        return wrapper
    return "its backward pass is not the derivative of its forward pass, or it could not be tried"


def _what_else(original: Any, samplers: Collection[str], *harmless: str) -> str | None:
    """No trial shows a setting, a side effect, or a branch that it does not take."""
    passes = [inspect.unwrap(original.forward), inspect.unwrap(original.backward)]
    passes = [one for one in passes if not reading.is_trusted(one.__module__)]
    known = {*_PLAIN_NAMES, *_CAST_NAMES.split(), *samplers, *harmless}
    for kernel, one in itertools.product(libraries.collect("KERNELS"), passes):
        for name in kernel.exports():
            known |= {name, *_holders(one, name)}
    for one in passes:
        known |= {taken for name, taken in reading.globals_in(one) if name in samplers and taken}
        for code in functions.codes_in(one.__code__):
            for step in dis.get_instructions(code):
                if step.opname == "STORE_ATTR":
                    known.add(step.argval)
                elif step.opname in ("STORE_SUBSCR", "STORE_SLICE"):
                    return f"its {one.__name__} overwrites part of a tensor"
                elif step.opcode in dis.hasname and step.argval not in known:
                    return f"its {one.__name__} does more than cast, through {step.argval}"
    return None


def _with_context(forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return forward(_Context(), *arguments, **keywords)


def _holders(function: Any, attribute: str) -> dict[str, Any]:
    """The globals from which it takes that function. They may be missing, if nothing is built."""
    uses = reading.globals_in(function)
    return {name: function.__globals__.get(name) for name, taken in uses if taken == attribute}


def _on_our_extension(method: Any, kernel: Kernel, exports: dict[str, Any]) -> Any:
    """A copy of a pass for a trial, without its decorators, which must be PyTorch's own."""
    while hasattr(method, "__wrapped__"):
        if not reading.is_trusted(method.__globals__.get("__name__")):
            raise TypeError("an unknown decorator")
        method = method.__wrapped__
    holders = {
        n: Overlay(one, exports) for key in exports for n, one in _holders(method, key).items()
    }
    return functions.copy_of(method, {**method.__globals__, **kernel.settings, **holders})


def _inlined(original: Any, kernel: Kernel) -> Callable[..., Any]:
    exports = {kernel.forward_name: kernel.differentiable}
    return lambda *given: _on_our_extension(original.forward, kernel, exports)(_Context(), *given)


def _passes(original: Any, kernel: Kernel, inputs: Sequence[Any], scale: float) -> list[Tensor]:
    """The gradients as the function computes them."""
    context = _Context()
    with torch.no_grad():
        output = _on_our_extension(original.forward, kernel, kernel.exports())(context, *inputs)
        backward = _on_our_extension(original.backward, kernel, kernel.exports())
        found = backward(context, scale * probe.numbers(*output.shape))
    pairs = [(one, gradient) for one, gradient in zip(inputs, found) if probe.is_data(one)]
    return [torch.zeros_like(one) if gradient is None else gradient for one, gradient in pairs]


def _has_true_gradients(original: Any, kernel: Kernel, inputs: Sequence[Any]) -> bool:
    wanted = probe.outcome(_inlined(original, kernel), inputs)
    if wanted is None or original.backward is torch.autograd.Function.backward:
        return wanted is not None
    # A large gradient shows a clamp, and NaN shows a pass that cleans its results.
    large, spoilt = (
        probe.attempt(_passes, original, kernel, inputs, x) for x in (_LARGE, math.nan)
    )
    is_true = probe.agree(large, [_LARGE * gradient for gradient in wanted[1:]])
    return is_true and spoilt is not None and all(gradient.isnan().any() for gradient in spoilt)


def _is_plain(original: Any, kernel: Kernel, holders: Any, inputs: Sequence[Any]) -> bool:
    forward = original.forward
    names = {*_PLAIN_NAMES, *holders, kernel.forward_name}
    if hasattr(forward, "__wrapped__") or not names.issuperset(forward.__code__.co_names):
        return False
    ours, theirs = kernel.differentiable, _inlined(original, kernel)
    return probe.agree(probe.outcome(ours, inputs), probe.outcome(theirs, inputs))
