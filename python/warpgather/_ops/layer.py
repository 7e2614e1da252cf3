"""What lies between an attention layer's projections: the mask, and the kernel."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpgather import _backend, _torch
from warpgather._backend.c_interface import glue, sampling
from warpgather._ops import checks
from warpgather._ops.geometry import Shapes, Starts, split_shapes, split_starts
from warpgather._ops.ms_deform_attn import Call, around_reference_points, passes, points_for
from warpgather._ops.projections import Projected

_OP = "ms_deform_attn"


class Setting(NamedTuple):
    samples: tuple[int, int, int]
    """Heads, levels and points."""
    shapes: Shapes
    starts: Starts | None = None
    mask: Tensor | None = None
    marks_padding: bool = True
    """Otherwise the mask marks the pixels that count."""
    softmax: bool = True


def by_head(projected: Projected, setting: Setting) -> tuple[Tensor, Tensor, Tensor]:
    """The masked value, the offsets and the logits, in the shapes that the operator takes."""
    value, samples = _masked(projected.value, setting), setting.samples
    # ONNX Runtime would make -1 of a traced size, and then refuse an empty batch.
    width = value.shape[2] if checks.can_read_sizes() else operator.index(value.shape[2])
    return (
        _torch.unflatten(value, 2, (samples[0], width // samples[0])),
        _torch.unflatten(projected.offsets, 2, (*samples, 2)),
        _torch.unflatten(projected.logits, 2, samples),
    )


def attend(projected: Projected, points: Tensor, setting: Setting) -> Tensor:
    value, offsets, logits, packed, owns_value, _ = projected
    is_direct = (packed is not None or (owns_value and setting.mask is not None)) and _fit(
        projected, points, setting
    )
    if not is_direct:
        value, offsets, logits = by_head(projected, setting)
        return around_reference_points(
            value, setting.shapes, points, offsets, logits, setting.starts, setting.softmax
        )
    if setting.mask is not None and not (owns_value and _can_mask_rows(value, setting.mask)):
        value, setting = _masked(value, setting), setting._replace(mask=None)
    points = points_for(value, points)
    samples = (offsets, logits) if packed is None else (packed, None)
    inputs = (value, *samples, points)
    if torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in inputs):
        return _Attention.apply(*inputs, setting)
    return _forward(value, samples[0], samples[1], points, setting)


def _masked(value: Tensor, setting: Setting) -> Tensor:
    if setting.mask is None:
        return value
    choices = (0, value) if setting.marks_padding else (value, 0)
    return _torch.where(setting.mask[..., None], *choices)


def _fit(projected: Projected, points: Tensor, setting: Setting) -> bool:
    """Anything else is left to the operator's own checks."""
    value, offsets, logits = projected[:3]
    heads, levels, count = setting.samples
    return (
        _backend.in_memory(value, offsets, logits, points)
        and value.dim() == 3 == logits.dim()
        and value.shape[2] % heads == 0
        and logits.shape[2] == heads * levels * count
        and offsets.shape == (*logits.shape[:2], 2 * logits.shape[2])
        and (projected.packed is None or projected.packed.is_contiguous())
    )


def _can_mask_rows(value: Tensor, mask: Any) -> bool:
    return (
        type(mask) is Tensor
        and (mask.dtype, mask.shape, mask.device) == (torch.bool, value.shape[:2], value.device)
        and mask.is_contiguous()
        and value.is_contiguous()
    )


def _call(
    value: Tensor, offsets: Tensor, logits: Tensor | None, points: Tensor, setting: Setting
) -> Call:
    """Without logits, the offsets are packed with them."""
    rows, samples = offsets.shape[:2], setting.samples
    if logits is None:
        width = offsets.shape[2] // 3
        offsets, logits = offsets.split_with_sizes((2 * width, width), 2)
    shapes, shape_list = split_shapes(_OP, setting.shapes)
    starts, start_list = split_starts(_OP, setting.starts)
    return Call(
        value.view(*value.shape[:2], samples[0], -1),
        offsets.view(*rows, *samples, 2),
        logits.view(*rows, *samples),
        *(shapes, starts, shape_list, start_list),
        softmax=setting.softmax,
        reference_points=points,
    )


def _forward(
    value: Tensor, offsets: Tensor, logits: Tensor | None, points: Tensor, setting: Setting
) -> Tensor:
    if setting.mask is not None:
        glue.mask_rows(value, setting.mask, setting.marks_padding)
    call = _call(value, offsets, logits, points, setting)
    return sampling.packed_attention(*call) if logits is None else passes.forward(*call)


class _Attention(torch.autograd.Function):
    """It overwrites the value's padding. No one else has that tensor, so autograd is not told."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output, setting = _forward(*inputs), inputs[4]
        held = {name: one for name, one in setting._asdict().items() if isinstance(one, Tensor)}
        ctx.setting, ctx.held = setting._replace(**dict.fromkeys(held)), tuple(held)
        if "shapes" not in held:  # The caller may change a list.
            ctx.setting = ctx.setting._replace(shapes=[tuple(one) for one in setting.shapes])
        if setting.starts is not None and "starts" not in held:
            ctx.setting = ctx.setting._replace(starts=tuple(setting.starts))
        _torch.save_for_backward(ctx, (*inputs[:4], *held.values()))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        value, offsets, logits, points, *held = ctx.saved_tensors
        setting, needs = ctx.setting._replace(**dict(zip(ctx.held, held))), ctx.needs_input_grad
        is_packed = logits is None
        flags = needs[0], needs[1], needs[1 if is_packed else 2], needs[3]
        is_direct = not torch.is_grad_enabled() and _backend.in_memory(grad_output, value, offsets)
        if not is_direct:
            value = _masked(value, setting)  # For the derivatives of these gradients.
        call = _call(value, offsets, logits, points, setting)
        if is_packed and is_direct and offsets.is_contiguous():
            of_value, of_offsets, of_points = sampling.packed_attention_gradients(
                grad_output, flags, *call
            )
            of_logits = None
        else:
            names = ("value", "locations", "weights", "reference_points")
            found: Any = passes.gradients(call, grad_output, [n for n, f in zip(names, flags) if f])
            of_value, of_offsets, of_logits, of_points = map(found.get, names)
            of_offsets, of_logits = (_merged(one) for one in (of_offsets, of_logits))
            if is_packed and flags[1]:
                of_offsets, of_logits = torch.cat([of_offsets, of_logits], 2), None
        of_value = _merged(of_value)
        if of_value is not None and setting.mask is not None:
            if is_direct:
                glue.mask_rows(of_value, setting.mask.contiguous(), setting.marks_padding)
            else:
                of_value = _masked(of_value, setting)
        return of_value, of_offsets, of_logits, of_points, None


def _merged(gradient: Any) -> Any:
    """With one axis for all that follows the batch and the queries or pixels."""
    return None if gradient is None else gradient.reshape(*gradient.shape[:2], -1)
