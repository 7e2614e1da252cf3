"""Every name of PyTorch that is private, or that depends on its version. A test tries each."""

from __future__ import annotations

import sys
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch

_Function = TypeVar("_Function", bound=Callable[..., Any])

is_compiling = torch.compiler.is_compiling
# PyTorch is removing torch.jit piece by piece.
is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)
is_forward_mode_enabled = torch._C._is_fwd_grad_enabled
forward_mode = forward_ad._set_fwd_grad_enabled
below_autograd = torch._C._AutoDispatchBelowAutograd
allowing_single_level_functions = enable_single_level_autograd_function
_are_transforms_active = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack

OutOfMemoryError = torch.OutOfMemoryError
# The method with which DataParallel makes its shallow copies.
REPLICATE = "_replicate_for_data_parallel"


class SingleLevelFunction(_SingleLevelFunction):
    """Records one level of `torch.func`, as the autograd kernels of PyTorch's operators do."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def is_intercepted() -> bool:
    """Whether a transform, a dispatch mode, forward mode or torch.jit.trace has to see a call."""
    return (
        _are_transforms_active()
        or _count_dispatch_modes() > 0
        # Also set by the modes that come before the dispatcher.
        or _python_dispatch._is_in_torch_dispatch_mode
        or forward_ad._current_level >= 0
        or is_jit_tracing()
    )


def any_has_tangent(arguments: Any) -> bool:
    """Also within a graph of torch.compile, which enters forward mode without telling Python."""
    for one in arguments:
        can_have_one = type(one) is Tensor and one.is_floating_point() and not one.is_inference()
        if can_have_one and torch._unpack_dual(one, 0)[1] is not None:
            return True
    return False


def is_exporting() -> bool:
    """Whether torch.export is tracing."""
    # Some of the versions that have this flag say yes under torch.compile too, whatever it holds.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_counting_flops() -> bool:
    """Whether a FlopCounterMode is active."""
    return _count_dispatch_modes() > 0 and any(
        type(mode).__module__ == "torch.utils.flop_counter"
        for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether its class implements operators itself, unless it stands in for a tracer's tensor."""
    kind = type(tensor)
    is_tracers = kind.__name__ in ("FakeTensor", "FunctionalTensor")
    return not is_tracers and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def inputs_of_node(node: Any) -> list[tuple[Any, torch.dtype]]:
    """The shape and dtype of each gradient that a node of an autograd graph takes."""
    return [(tuple(one.shape), one.dtype) for one in node._input_metadata]


def without_dispatch_modes() -> Any:
    return _python_dispatch._disable_current_modes()


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would take seconds to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def forget_parameters(function: Any) -> None:
    """For one that has got other code. Some versions of torch.compile remember them by function."""
    module = sys.modules.get("torch._dynamo.variables.functions")
    getattr(module, "_spec_cache", {}).pop(function, None)


def without_python_wrapper(operator: Any) -> Any:
    """What an operator's `__call__` passes its arguments on to; a twentieth of a call is saved."""
    return operator._op


def redispatch_below_autograd(operator: Any, keys: Any, arguments: Any) -> Any:
    with below_autograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def has_hooks(layer: nn.Module) -> bool:
    """Whether a call of the layer runs any, its own or global ones."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def onnx_registry_class() -> Any:
    """That of the ONNX exporter, if it has been imported."""
    module = sys.modules.get("torch.onnx._internal.exporter._registration")
    return getattr(module, "ONNXRegistry", None)


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)
