"""Multi-scale deformable attention: the function, its derivative and its shapes for tracing."""

from typing import Any

import torch
from torch import Tensor

from warpgather import _dispatch, _native, reference
from warpgather._geometry import Shapes, Starts, split_shapes, split_starts

_OP = "ms_deform_attn"
_differentiable = _native.ops.ms_deform_attn.default
_forward = _native.ops._ms_deform_attn_forward.default
_backward = _native.ops._ms_deform_attn_backward.default
_eager_forward = _dispatch.without_python_wrapper(_forward)


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    *,
    level_start_index: Starts | None = None,
) -> Tensor:
    """Samples feature maps bilinearly, and returns a weighted sum for each query and head.

    `value`, `locations` and `weights` are each float32, float16 or bfloat16, or all float64, with
    any strides, and each may require a gradient. Sums are never kept in 16 bits.

    Args:
        value: `[B, S, M, D]`: the S pixels of all levels, for M heads of D channels.
        spatial_shapes: `[L, 2]`: each level's `(height, width)`. A sequence, or an int32 or int64
            tensor on the CPU or on the value's device.
        locations: `[B, Q, M, L, P, 2]`: `(x, y)`, with 0 and 1 at a map's outer edges. A map is
            zero beyond them, and a location that is not finite adds nothing.
        weights: `[B, Q, M, L, P]`, used as given, without a softmax.
        level_start_index: `[L]`: each level's first pixel in `value`, in the same forms as the
            shapes. By default each level follows the one before.

    Returns:
        `[B, Q, M * D]`, contiguous, in the value's dtype.
    """
    if not (
        isinstance(value, Tensor) and isinstance(locations, Tensor) and isinstance(weights, Tensor)
    ):
        _dispatch.reject_non_tensors(_OP, value=value, locations=locations, weights=weights)
    if not (value.is_cuda or value.is_cpu or value.is_meta):
        _dispatch.warn_once_of_reference(_OP, value.device)
        return reference.ms_deform_attn(
            value, spatial_shapes, locations, weights, level_start_index=level_start_index
        )

    shapes, shape_list = split_shapes(_OP, spatial_shapes)
    starts, start_list = split_starts(_OP, level_start_index)
    inputs = (value, locations, weights, shapes, starts, shape_list, start_list)
    if torch.compiler.is_compiling() or _dispatch.is_jit_tracing():
        return _differentiable(*inputs)
    # The registered derivative costs more host time than a decoder's kernel runs for.
    if _dispatch.may_be_differentiated(value, locations, weights):
        return _Eager.apply(*inputs)
    return _eager_forward(*inputs)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.lists = inputs[5:]


def _gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:3]
    repeatable = torch.are_deterministic_algorithms_enabled()
    # Gradients are recorded only under create_graph=True, that is, for a second derivative.
    run = _RecordedBackward.apply if torch.is_grad_enabled() else _backward
    gradients = run(grad_output, *ctx.saved_tensors, *ctx.lists, *wanted, repeatable)
    kept = (gradient if keep else None for gradient, keep in zip(gradients, wanted, strict=True))
    return (*kept, None, None, None, None)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_inputs(ctx, inputs)
        return _eager_forward(*inputs)

    backward = staticmethod(_gradients)


class _RecordedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        return _backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        _dispatch.refuse_second_derivative(_OP)


def _fake_forward(value: Tensor, locations: Tensor, weights: Tensor, *geometry: Any) -> Tensor:
    # Only what decides the output is checked here; the kernel checks the rest when it runs.
    for name, tensor, rank in (("value", value, 4), ("locations", locations, 6)):
        if tensor.dim() != rank:
            raise RuntimeError(f"{_OP}: {name} must have {rank} axes, but has {tensor.dim()}")
    others = {"locations": locations, "weights": weights}
    for name, tensor in zip(("spatial_shapes", "level_start_index"), geometry, strict=False):
        if tensor is not None and tensor.device.type != "cpu":
            others[name] = tensor
    for name, tensor in others.items():
        if tensor.device != value.device:
            raise RuntimeError(
                f"{_OP}: {name} must be on {value.device} like value, but is on {tensor.device}"
            )
    batch, _, heads, channels = value.shape
    return value.new_empty(batch, locations.shape[1], heads * channels)


def _fake_backward(grad_output: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(
        tensor.new_empty(tensor.shape if wanted else (0,))
        for tensor, wanted in zip(inputs[:3], inputs[7:10], strict=True)
    )


torch.library.register_fake(_differentiable, _fake_forward)
torch.library.register_fake(_forward, _fake_forward)
torch.library.register_fake(_backward, _fake_backward)
torch.library.register_autograd(_differentiable, _gradients, setup_context=_save_inputs)
_native.explain_missing_cuda(_differentiable, _forward, _backward)
