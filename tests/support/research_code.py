"""Code in the manner of the research repositories, which tests import under their names.

The stored pickles name these layers and functions.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable

try:
    import MultiScaleDeformableAttention as extension
except ImportError:
    extension = None


def _sum_of_levels(maps, shapes, locations, weights, counts, method="default"):
    """From `[B, M, D, H * W]` for each level, and samples with one axis for levels and points."""
    batch, heads, channels, _ = maps[0].shape
    points = locations.transpose(1, 2).flatten(0, 1).split(counts, 2)
    samples = []
    for level, (height, width) in enumerate(shapes):
        images = maps[level].reshape(batch * heads, channels, height, width)
        if method == "default":
            samples.append(F.grid_sample(images, points[level] * 2 - 1, align_corners=False))
        elif method == "discrete":
            # As in RT-DETRv2 and D-FINE, x is clamped to the height.
            sides = torch.tensor([width, height], device=images.device)
            x, y = (points[level] * sides + 0.5).long().clamp(0, height - 1).unbind(3)
            image = torch.arange(batch * heads, device=images.device)[:, None, None]
            samples.append(images[image, :, y, x].permute(0, 3, 1, 2))
    sums = (torch.cat(samples, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return sums.reshape(batch, heads * channels, -1).transpose(1, 2)


def _levels(value, shapes):
    return value.permute(0, 2, 3, 1).split([height * width for height, width in shapes], 3)


def ms_deform_attn_core_pytorch(value, value_spatial_shapes, sampling_locations, attention_weights):
    _, _, _, levels, points, _ = sampling_locations.shape
    samples = (sampling_locations.flatten(3, 4), attention_weights.flatten(3))
    maps = _levels(value, value_spatial_shapes)
    return _sum_of_levels(maps, value_spatial_shapes, *samples, [points] * levels)


def deformable_attention_core_func(
    value, value_spatial_shapes, sampling_locations, attention_weights, scale=1
):
    _, _, _, levels, points, _ = sampling_locations.shape
    samples = (sampling_locations.flatten(3, 4), attention_weights.flatten(3))
    maps = _levels(value, value_spatial_shapes)
    return scale * _sum_of_levels(maps, value_spatial_shapes, *samples, [points] * levels)


def with_merged_levels(value, value_spatial_shapes, sampling_locations, attention_weights):
    """As in ultralytics."""
    _, _, _, samples, _ = sampling_locations.shape
    counts = [samples // len(value_spatial_shapes)] * len(value_spatial_shapes)
    maps = _levels(value, value_spatial_shapes)
    return _sum_of_levels(maps, value_spatial_shapes, sampling_locations, attention_weights, counts)


def with_channels_first(
    value, value_spatial_shapes, sampling_locations, attention_weights, value_spatial_shapes_hw=None
):
    """As in rfdetr."""
    _, _, _, levels, points, _ = sampling_locations.shape
    shapes = value_spatial_shapes if value_spatial_shapes_hw is None else value_spatial_shapes_hw
    maps = value.split([height * width for height, width in shapes], 3)
    samples = (sampling_locations.flatten(3, 4), attention_weights)
    return _sum_of_levels(maps, shapes, *samples, [points] * levels)


def with_counted_points(
    value,
    value_spatial_shapes,
    sampling_locations,
    attention_weights,
    num_points_list,
    method="default",
):
    """As in RT-DETRv2."""
    samples = (sampling_locations, attention_weights, num_points_list, method)
    return _sum_of_levels(_levels(value, value_spatial_shapes), value_spatial_shapes, *samples)


def deformable_attention_core_func_v2(
    value,
    value_spatial_shapes,
    sampling_locations,
    attention_weights,
    num_points_list,
    method="default",
    value_shape="default",
):
    """As in D-FINE, with the option of DEIM."""
    maps = _levels(value, value_spatial_shapes) if value_shape == "reshape" else value
    samples = (sampling_locations, attention_weights, num_points_list, method)
    return _sum_of_levels(maps, value_spatial_shapes, *samples)


class MSDeformAttnFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx,
        value,
        value_spatial_shapes,
        value_level_start_index,
        sampling_locations,
        attention_weights,
        im2col_step,
    ):
        geometry = (value_spatial_shapes, value_level_start_index)
        samples = (sampling_locations.type_as(value), attention_weights.type_as(value))
        ctx.save_for_backward(value, *geometry, *samples)
        return extension.ms_deform_attn_forward(value, *geometry, *samples, im2col_step)

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        of_value, *of_samples = extension.ms_deform_attn_backward(*ctx.saved_tensors, gradient, 64)
        return of_value, None, None, *of_samples, None


SHAPES = [(5, 7), (2, 3)]
GAIN = 1


class Layer(nn.Module):
    """Each subclass samples in another way, on `[batch, 41, 8]`."""

    def __init__(self):
        super().__init__()
        self.value_proj, self.sampling_offsets = nn.Linear(8, 8), nn.Linear(8, 36)

    def inputs(self, pixels):
        samples = (3 * self.sampling_offsets(pixels)).view(*pixels.shape[:2], 2, 2, 3, 3).sigmoid()
        value = self.value_proj(pixels).view(*pixels.shape[:2], 2, 4)
        return value, SHAPES, samples[..., :2], samples[..., 2]

    def merged_inputs(self, pixels):
        value, shapes, locations, weights = self.inputs(pixels)
        return value, shapes, locations.flatten(3, 4), weights.flatten(3)


class CallsGlobal(Layer):
    def forward(self, pixels):
        return GAIN * ms_deform_attn_core_pytorch(*self.inputs(pixels))


def doubling(function):
    @functools.wraps(function)
    def doubled(*arguments):
        return 2 * function(*arguments)

    return doubled


class Decorated(Layer):
    @doubling
    def forward(self, pixels):
        return super().inputs(pixels)[0].sum() + ms_deform_attn_core_pytorch(*self.inputs(pixels))


class HoldsFunction(Layer):
    def __init__(self):
        super().__init__()
        self.ms_deformable_attn_core = deformable_attention_core_func

    def forward(self, pixels):
        return self.ms_deformable_attn_core(*self.inputs(pixels))


class MergesLevels(Layer):
    def __init__(self):
        super().__init__()
        self.ms_deformable_attn_core = with_merged_levels

    def forward(self, pixels):
        return self.ms_deformable_attn_core(*self.merged_inputs(pixels))


class HasChannelsFirst(Layer):
    def __init__(self):
        super().__init__()
        self.ms_deformable_attn_core = with_channels_first

    def forward(self, pixels):
        value, shapes, locations, weights = self.inputs(pixels)
        inputs = (value.permute(0, 2, 3, 1), None, locations, weights.flatten(3))
        return self.ms_deformable_attn_core(*inputs, value_spatial_shapes_hw=shapes)


class CountsPoints(Layer):
    def __init__(self, sampler=with_counted_points, **options):
        super().__init__()
        self.ms_deformable_attn_core = functools.partial(sampler, **options)

    def forward(self, pixels):
        return self.ms_deformable_attn_core(*self.merged_inputs(pixels), [4, 2])


class Reshapes(CountsPoints):
    def __init__(self):
        super().__init__(deformable_attention_core_func_v2, value_shape="reshape")


class SplitsLevels(CountsPoints):
    def __init__(self, method="default"):
        super().__init__(deformable_attention_core_func_v2, method=method)

    def forward(self, pixels):
        value, shapes, *samples = self.merged_inputs(pixels)
        return self.ms_deformable_attn_core(_levels(value, shapes), shapes, *samples, [4, 2])


class CallsExtension(Layer):
    def forward(self, pixels):
        value, shapes, *samples = self.inputs(pixels)
        geometry = (torch.tensor(numbers, device=value.device) for numbers in (shapes, [0, 35]))
        return MSDeformAttnFunction.apply(value, *geometry, *samples, 64)
