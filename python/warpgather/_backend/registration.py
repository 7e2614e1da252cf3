"""Enters an operator in PyTorch's dispatcher, and routes each call to its kernel."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from warpgather import _torch
from warpgather._backend import (
    autograd,
    batching,
    c_interface,
    flops,
    frozen_levels,
    libraries,
    schemas,
)
from warpgather._backend.operator import Operator, exporters, tensor_slots

_library = torch.library.Library("warpgather", "FRAGMENT")
_PLAIN, _RECORDED, _INTERCEPTED = range(3)


def register(operator: Operator) -> Callable[..., Any]:
    """Returns the function that runs it, which takes the schema's arguments in their order.

    The dispatcher's route serves every transform and tracer, but costs more host time than a
    decoder's kernel runs for. So a call that nothing intercepts goes straight to the kernel.
    """
    if not libraries.USES_STABLE_ABI:
        schemas.define(_library, operator)
    target = getattr(libraries.ops, operator.name).default
    bare = getattr(libraries.ops, operator.bare_name).default if operator.bare_name else None
    kernel, route_of = _direct_kernel(target, bare), _router(operator)
    if not libraries.USES_STABLE_ABI:
        kernel = _around_dispatcher(c_interface.KERNELS[operator.name], kernel)
    for one in filter(None, (target, bare)):
        _register_fake(operator, one)
        if libraries.CUDA_PROBLEM is not None:
            _library.impl(one, libraries.refuse_cuda, "CUDA")
    _register_vmap(operator, target)
    if operator.multiply_adds is not None:
        flops.register(operator, target)
    recorded = kernel
    if operator.backward is not None:
        _register_autograd(operator, target, kernel, route_of)
        recorded = autograd.direct_function(operator, kernel).apply
    names = operator.arguments._fields

    def call(*inputs: Any) -> Any:
        if _torch.is_compiling():
            # torch.compile's cache on disk goes by the graph's text. With keywords, it does not
            # answer with a graph from the first release, in which tangents are zero.
            return target(**dict(zip(names, inputs)))
        try:
            route = route_of(inputs)
            if route == _PLAIN:
                return kernel(*inputs)
            if route == _RECORDED:
                return recorded(*inputs)
            if _torch.is_tracing_for_onnx():
                return exporters.record_for_onnx(operator, kernel, inputs)
            if _torch.is_jit_tracing():
                if operator.multiply_adds is not None:
                    flops.offer_to_analysis(operator)
                return target(*frozen_levels.held(operator, inputs))
            return target(*inputs)
        except RuntimeError as error:
            _raise_if_out_of_memory(error)
            raise

    return call


def _router(operator: Operator) -> Callable[[Sequence[Any]], int]:
    slots, counts = tensor_slots(operator.arguments), range(len(operator.arguments._fields) + 1)
    slots_among = [[slot for slot in slots if slot < count] for count in counts]

    def route_of(inputs: Sequence[Any]) -> int:
        if _torch.is_intercepted():
            return _INTERCEPTED
        requires_grad = False
        for slot in slots_among[len(inputs)]:
            tensor = inputs[slot]
            if type(tensor) is Tensor or type(tensor) is Parameter:
                requires_grad = requires_grad or tensor.requires_grad
            elif tensor is not None:
                return _INTERCEPTED
        return _RECORDED if requires_grad and torch.is_grad_enabled() else _PLAIN

    return route_of


def _direct_kernel(target: Any, bare: Any) -> Callable[..., Any]:
    if bare is not None:
        return _torch.without_python_wrapper(bare)
    run = _torch.without_python_wrapper(target)

    def kernel(*inputs: Any) -> Any:
        with _torch.below_autograd():
            return run(*inputs)

    return kernel


def _around_dispatcher(in_memory: Callable[..., Any], dispatched: Any) -> Callable[..., Any]:
    def kernel(*inputs: Any) -> Any:
        try:
            return in_memory(*inputs)
        except c_interface.NotInMemory:
            pass  # The dispatcher has rules for such tensors.
        return dispatched(*inputs)

    return kernel


def _register_fake(operator: Operator, target: Any) -> None:
    def fake(*inputs: Any) -> Any:
        exporters.on_fake_trace()
        return operator.fake(operator.arguments(*inputs))

    torch.library.register_fake(target, fake, lib=_library)


def _register_vmap(operator: Operator, target: Any) -> None:
    def rule(info: Any, in_dims: Sequence[Any], *inputs: Any) -> tuple[Any, Any]:
        given = zip(operator.arguments._fields, in_dims)
        axes = {name: axis for name, axis in given if isinstance(axis, int)}
        call = operator.arguments(*inputs)
        return batching.run_mapped(operator, target, call, axes, info.batch_size)

    _torch.register_vmap(target, rule, lib=_library)


def _register_autograd(
    operator: Operator, target: Any, kernel: Callable[..., Any], route_of: Callable[..., int]
) -> None:
    """`torch.library.register_autograd` would give tangents of zero, and refuse `torch.func`."""
    function = autograd.dispatched_function(operator)

    def redispatch(keys: Any, records: bool, has_forward_mode: bool, *inputs: Any) -> Any:
        # A function's `forward` runs with both modes off, but outer transforms need them.
        with torch.set_grad_enabled(records), _torch.forward_mode(has_forward_mode):
            return _torch.redispatch_below_autograd(target, keys, inputs)

    def autograd_kernel(keys: Any, *inputs: Any) -> Any:
        route, has_forward_mode = route_of(inputs), _torch.is_forward_mode_enabled()
        if route == _INTERCEPTED:
            run: Any = partial(redispatch, keys, torch.is_grad_enabled(), has_forward_mode)
            # Looking for tangents would leave nodes in a tracer's graph, so `apply` is to tell.
            differentiates = has_forward_mode or torch.is_grad_enabled()
        else:
            run = kernel
            differentiates = route == _RECORDED or (
                has_forward_mode and _torch.any_has_tangent(inputs)
            )
        try:
            if not differentiates:
                return run(*inputs)
            with _torch.allowing_single_level_functions():
                return function.apply(*inputs, run)
        except RuntimeError as error:
            _raise_if_out_of_memory(error)
            raise

    _library.impl(target, autograd_kernel, "Autograd", with_keyset=True)


def _raise_if_out_of_memory(error: RuntimeError) -> None:
    """The stable ABI has no way to throw PyTorch's type, which tools that shrink a batch catch."""
    if type(error) is RuntimeError and ": CUDA out of memory." in str(error):
        raise _torch.OutOfMemoryError(str(error)) from None
