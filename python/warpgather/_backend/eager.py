"""Runs an operator on PyTorch before 2.4, whose dispatcher cannot be given all of its rules.

No transform or tracer sees a call of the C interface. So whatever would have to is refused.
"""

from __future__ import annotations

from typing import Any, Callable, NoReturn

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from warpgather import _torch
from warpgather._backend import autograd, c_interface, frozen_levels
from warpgather._backend.operator import Operator, exporters


def register(operator: Operator) -> Callable[..., Any]:
    """Returns the function that runs it, which takes the schema's arguments in their order."""
    in_memory = c_interface.KERNELS[operator.name]
    op = operator.name.strip("_").partition("_gradient")[0]

    def refuse(feature: str) -> NoReturn:
        raise _torch.too_old(f"{op}: {feature}", "2.4") from None

    def kernel(*inputs: Any) -> Any:
        if _torch.is_jit_tracing():
            with _torch.without_jit_tracing():
                results = kernel(*map(_as_numbers, inputs))
            # A trace calls the function again, but must see some operator give its results.
            return results.clone() if operator.results == 1 else tuple(map(Tensor.clone, results))
        try:
            return in_memory(*inputs)
        except c_interface.NotInMemory:
            tensors = [one for one in inputs if isinstance(one, Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            return operator.fake(operator.arguments(*inputs))
        if any(map(_torch.is_wrapped, tensors)):
            refuse("a transform, or a batch of gradients,")
        # A copy has the numbers of a view that is negated, or known to be zero, without data.
        return in_memory(*(one.clone() if isinstance(one, Tensor) else one for one in inputs))

    def refuse_traced_module(*_: Any) -> NoReturn:
        raise RuntimeError(
            f"{op}: export to ONNX needs the model itself, but got one that torch.jit.trace has "
            "already traced"
        )

    function = autograd.direct_function(operator, kernel)
    # Without this, the exporter would write the example's result as a constant.
    function.symbolic = staticmethod(refuse_traced_module)

    def call(*inputs: Any) -> Any:
        if _torch.is_compiling():
            return _torch.outside_compilation(compiling_this_needs_pytorch_2_4)(*inputs)
        return compiling_this_needs_pytorch_2_4(*inputs)

    # torch.compile shows the name where it breaks the graph.
    def compiling_this_needs_pytorch_2_4(*inputs: Any) -> Any:
        tensors = [one for one in inputs if isinstance(one, Tensor)]
        for tensor in tensors:
            if type(tensor) is not Tensor and _torch.has_any_dispatch(tensor):
                refuse(f"a {type(tensor).__name__}")
        if has_torch_function(tensors):  # So that results keep a subclass.
            return handle_torch_function(run, tensors, *inputs)
        return run(*inputs)

    def run(*inputs: Any) -> Any:
        if transform := _torch.transform_in_progress():
            refuse(transform)
        if _torch.is_in_forward_mode() and _torch.any_has_tangent(inputs):
            refuse("forward mode")
        if _torch.is_jit_tracing():
            if _torch.is_tracing_for_onnx():
                return exporters.record_for_onnx(operator, kernel, inputs)
            return function.apply(*frozen_levels.held(operator, inputs))
        if torch.is_grad_enabled() and any(getattr(one, "requires_grad", False) for one in inputs):
            return function.apply(*inputs)
        return kernel(*inputs)

    return call


def _as_numbers(item: Any) -> Any:
    """Under torch.jit.trace a size is a tensor."""
    return [int(one) for one in item] if isinstance(item, (list, tuple)) else item
