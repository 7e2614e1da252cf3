"""DCNv4's convolution and its FlashDeformAttn. Each takes its samples packed in one tensor."""

from __future__ import annotations

from typing import Any, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgather import _torch, nn
from warpgather._ops import checks, dcn
from warpgather._ops.ms_deform_attn import Call, ms_deform_attn, passes
from warpgather._patching import extensions, ledger
from warpgather._patching.libraries import dcnv3
from warpgather._patching.methods import CONVOLUTION, DEFORMABLE
from warpgather._patching.rules import Provide
from warpgather._patching.wrapper import Wrapper

_OP = "flash_deform_attn"


def _unpacked(sampling_loc_attn: Tensor, levels: int, points: int) -> tuple[Tensor, Tensor]:
    checks.reject_non_tensors(_OP, sampling_loc_attn=sampling_loc_attn)
    samples = levels * points
    if sampling_loc_attn.dim() != 4 or sampling_loc_attn.shape[3] != 3 * samples:
        raise RuntimeError(
            f"{_OP}: sampling_loc_attn must have shape [batch, queries, heads, {3 * samples}] for "
            f"{levels} levels and K={points}, but got {[*sampling_loc_attn.shape]}"
        )
    locations, logits = sampling_loc_attn.split([2 * samples, samples], 3)
    axes = (levels, points)
    return _torch.unflatten(locations, 3, (*axes, 2)), _torch.unflatten(logits, 3, axes)


def _attend(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    im2col_step: int,
    K: int = 8,
) -> Tensor:
    samples = _unpacked(sampling_loc_attn, len(value_spatial_shapes), K)
    return ms_deform_attn(
        value,
        value_spatial_shapes,
        *samples,
        level_start_index=value_level_start_index,
        softmax=True,
    )


def flash_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    im2col_step: int,
    K: int,
    d_stride: int,
    block_thread: int,
) -> Tensor:
    with torch.no_grad():
        return _attend(value, spatial_shapes, level_start_index, sampling_loc_attn, im2col_step, K)


def flash_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    grad_output: Tensor,
    im2col_step: int,
    K: int,
    d_stride: int,
    block_thread: int,
) -> list[Tensor]:
    geometry = (spatial_shapes, level_start_index)

    def kernels() -> list[Tensor]:
        samples = _unpacked(sampling_loc_attn, len(spatial_shapes), K)
        call = Call(value, *samples, *geometry, None, None, softmax=True)
        names = ("value", "locations", "weights")
        of_value, *of_samples = passes.gradients(call, grad_output, names).values()
        with _torch.without_autocast(value.device.type):
            return [of_value, torch.cat([gradient.flatten(3) for gradient in of_samples], 3)]

    return extensions.gradients(
        lambda value, packed: _attend(value, *geometry, packed, im2col_step, K),
        kernels,
        (value, sampling_loc_attn),
        grad_output,
    )


class FlashDeformAttn(nn.MSDeformAttn):
    """For where DCNv4 is not installed. Unlike its layer, this does not round the locations."""

    __module__ = "DCNv4.modules.flash_deform_attn"
    _warpgather_kind = DEFORMABLE

    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4
    ) -> None:
        super().__init__(d_model, n_levels, n_heads, n_points)
        self.im2col_step = 64  # Which the real layer reads, if it unpickles this one.

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        ledger.ran("DCNv4.FlashDeformAttn")
        return super().forward(*arguments, **keywords)


def _views(packed: Tensor, groups: int, points: int) -> tuple[Tensor, Tensor]:
    """A pixel has each group's offsets and then its weights, and padding after the last group."""
    by_group = packed[..., : groups * 3 * points].view(*packed.shape[:3], groups, 3 * points)
    offsets, weights = by_group[..., : 2 * points], by_group[..., 2 * points :]
    return offsets.view(*weights.shape, 2), weights


def _packed(of_offsets: Tensor, of_weights: Tensor, width: int) -> Tensor:
    *pixels, groups, points = of_weights.shape
    packed = of_weights.new_empty(*pixels, width)
    packed[..., groups * 3 * points :] = 0
    _views(packed, groups, points)[0].copy_(of_offsets)
    _views(packed, groups, points)[1].copy_(of_weights)
    return packed


class _Views(torch.autograd.Function):
    """Autograd itself would fill, copy and add a whole tensor for each slice."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, groups: int, points: int) -> tuple[Tensor, Tensor]:
        ctx.width = packed.shape[3]
        return _views(packed, groups, points)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _packed(gradients[0], gradients[1], ctx.width), None, None


def _call(
    value: Tensor,
    offset_mask: Tensor,
    options: Sequence[Any],
    im2col_step: int,
    remove_center: int,
    d_stride: int = 0,
    block_thread: int = 0,
    softmax: bool = False,
) -> dcn.Call:
    checks.reject_non_tensors("dcnv4", value=value, offset_mask=offset_mask)
    window, pixels, groups, points = dcnv3.sizes_of("dcnv4", value, options, remove_center, softmax)
    if offset_mask.dim() != 4 or offset_mask.shape[3] < groups * 3 * points:
        raise RuntimeError(
            f"dcnv4: offset_mask must have shape [batch, height, width, {groups * 3 * points} or "
            f"more] for {groups} groups of {points} points, but got {[*offset_mask.shape]}"
        )
    packed = dcnv3.as_read("dcnv4: offset_mask", offset_mask, (*pixels, offset_mask.shape[3]))
    is_eager = not (_torch.is_compiling() or _torch.is_intercepted() or ledger.thread.is_probing)
    is_recorded = is_eager and packed.requires_grad and torch.is_grad_enabled()
    offsets, weights = (_Views.apply if is_recorded else _views)(packed, groups, points)
    return dcn.Call(value, offsets, weights, *window)


def _convolve(value: Tensor, offset_mask: Tensor, *rest: Any) -> Tensor:
    """The autograd function takes the same, up to `remove_center`."""
    return dcnv3.convolve(_call(value, offset_mask, rest[: dcnv3.OPTIONS], *rest[dcnv3.OPTIONS :]))


def _backward(value: Tensor, offset_mask: Tensor, *rest: Any) -> list[Tensor]:
    options, (im2col_step, grad_output, *flags) = rest[: dcnv3.OPTIONS], rest[dcnv3.OPTIONS :]

    def kernels() -> list[Tensor]:
        call = _call(value, offset_mask, options, im2col_step, *flags)
        of_value, of_offsets, of_weights = dcnv3.gradients(call, grad_output)
        packed = _packed(of_offsets, of_weights, offset_mask.shape[3])
        return [of_value, extensions.padded(packed, offset_mask)]

    return extensions.gradients(
        lambda value, packed: _convolve(value, packed, *options, im2col_step, *flags),
        kernels,
        (value, offset_mask),
        grad_output,
    )


def _trial(count: int) -> list[Any]:
    value, offsets, weights, *rest = dcnv3.trial(16)
    return [value, F.pad(torch.cat([offsets, weights], 3), (0, 2)), *rest]


def _launch_settings(*sizes: int) -> tuple[int, int]:
    """The originals count up to the number of pixels, at each call."""
    return 0, 0


class CenterFeatureScaleModule(torch.nn.Module):
    __module__ = "DCNv4.modules.dcnv4"

    def forward(self, query: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.sigmoid(F.linear(query, weight, bias))


class DCNv4(torch.nn.Module):
    """For where DCNv4 is not installed. It has the real layer's attributes, so that either loads
    the other's pickles, and draws the same initial weights from a seed."""

    __module__ = "DCNv4.modules.dcnv4"
    _warpgather_kind = CONVOLUTION

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **ignored: Any,
    ) -> None:
        super().__init__()
        if channels % (16 * group):  # Our kernels would not mind, but a program may catch these.
            error = ValueError if channels % group else AssertionError
            raise error(f"DCNv4: channels must be a multiple of 16 * {group}, but got {channels}")
        self.channels, self.group, self.group_channels = channels, group, channels // group
        self.kernel_size, self.stride, self.pad, self.dilation = kernel_size, stride, pad, dilation
        self.offset_scale, self.remove_center = offset_scale, int(remove_center)
        self.dw_kernel_size, self.without_pointwise = dw_kernel_size, without_pointwise
        self.center_feature_scale = center_feature_scale
        self.K = group * (kernel_size**2 - self.remove_center)

        if (side := dw_kernel_size) is not None:
            self.offset_mask_dw = torch.nn.Conv2d(
                channels, channels, side, padding=(side - 1) // 2, groups=channels
            )
        self.offset_mask = torch.nn.Linear(channels, (3 * self.K + 7) // 8 * 8)
        if not without_pointwise:
            self.value_proj = torch.nn.Linear(channels, channels)
            self.output_proj = torch.nn.Linear(channels, channels, output_bias)
        self._reset_parameters()
        if center_feature_scale:
            weight = torch.zeros(group, channels, dtype=torch.float32)
            self.center_feature_scale_proj_weight = torch.nn.Parameter(weight)
            self.center_feature_scale_proj_bias = torch.nn.Parameter(weight.new_zeros(group))
            self.center_feature_scale_module = CenterFeatureScaleModule()

    def _reset_parameters(self) -> None:
        """FlashInternImage calls this after its own initialisation."""
        projections = [] if self.without_pointwise else [self.value_proj, self.output_proj]
        torch.nn.init.zeros_(self.offset_mask.weight)
        for layer in projections:
            torch.nn.init.xavier_uniform_(layer.weight)
        for layer in (self.offset_mask, *projections):
            if layer.bias is not None:
                torch.nn.init.zeros_(layer.bias)

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """On `[batch, height * width, channels]`. Without a shape, the image is square."""
        ledger.ran("DCNv4.DCNv4")
        batch, pixels, _ = input.shape
        height, width = (int(pixels**0.5),) * 2 if shape is None else shape
        image = (batch, height, width, -1)
        value = (input if self.without_pointwise else self.value_proj(input)).reshape(image)
        if self.dw_kernel_size is not None:
            mixed = self.offset_mask_dw(input.reshape(image).permute(0, 3, 1, 2))
            input = mixed.permute(0, 2, 3, 1).reshape(input.shape)
        sides = (self.kernel_size, self.stride, self.pad, self.dilation)
        options = [side for side in sides for _ in "hw"]
        options += [self.group, self.group_channels, self.offset_scale]  # type: ignore[list-item]
        packed = self.offset_mask(input).reshape(image)
        output = _convolve(value, packed, *options, 0, self.remove_center)
        if self.center_feature_scale:
            # DCNv3 computes this share from the layer's input, but DCNv4 from the sampled output.
            share = self.center_feature_scale_module(
                output, self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
            ).repeat_interleave(self.group_channels, 3)
            output = output * (1 - share) + value * share
        output = output.reshape(batch, pixels, -1)
        return output if self.without_pointwise else self.output_proj(output)


KERNELS = [
    extensions.Kernel(
        "dcnv4_forward",
        "dcnv4_backward",
        _convolve,
        _backward,
        _trial,
        settings=dict.fromkeys(["findspec", "find_spec_bwd"], _launch_settings),
        attributes=["shape"],
        convolves=True,
    )
]
_ATTEND = {"FlashDeformAttnFunction": Wrapper(_attend)}
_ATTENTION = {"FlashDeformAttn": FlashDeformAttn}
# A real one is known by its code, as KERNELS describes it.
_CONVOLVE = {"DCNv4Function": Wrapper(_convolve, convolves=True)}
_LAYERS = {**_ATTENTION, "DCNv4": DCNv4}
RULES = [
    Provide("DCNv4", _ATTEND, {**_CONVOLVE, **_LAYERS}, children=["ext", "functions", "modules"]),
    Provide(
        "DCNv4.ext",
        {
            "flash_deform_attn_forward": flash_deform_attn_forward,
            "flash_deform_attn_backward": flash_deform_attn_backward,
            **KERNELS[0].exports(),
        },
    ),
    Provide("DCNv4.functions", _ATTEND, _CONVOLVE, ["dcnv4_func", "flash_deform_attn_func"]),
    Provide("DCNv4.functions.dcnv4_func", {}, _CONVOLVE),
    # The real one refuses to load without one of the GPUs that it lists.
    Provide("DCNv4.functions.flash_deform_attn_func", _ATTEND),
    Provide("DCNv4.modules", {}, _LAYERS, children=["dcnv4", "flash_deform_attn"]),
    Provide(
        "DCNv4.modules.dcnv4",
        {},
        {**_CONVOLVE, "DCNv4": DCNv4, "CenterFeatureScaleModule": CenterFeatureScaleModule},
    ),
    Provide("DCNv4.modules.flash_deform_attn", _ATTEND, _ATTENTION),
]
