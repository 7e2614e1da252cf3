"""Code in the manner of the research repositories, which tests import under their names."""

import functools

import torch
from torch import nn

from warpgather import reference


def ms_deform_attn_core_pytorch(value, value_spatial_shapes, sampling_locations, attention_weights):
    assert sum(height * width for height, width in value_spatial_shapes) == value.shape[1]
    return reference.ms_deform_attn(
        value, value_spatial_shapes, sampling_locations, attention_weights
    )


def deformable_attention_core_func(
    value, value_spatial_shapes, sampling_locations, attention_weights, scale=1
):
    samples = (sampling_locations, attention_weights)
    return scale * reference.ms_deform_attn(value, value_spatial_shapes, *samples)


def deformable_attention_core_func_v2(
    value,
    value_spatial_shapes,
    sampling_locations,
    attention_weights,
    num_points_list,
    method="default",
):
    """Takes its value as D-FINE does."""
    assert not isinstance(value, torch.Tensor)
    return reference.ms_deform_attn(
        torch.cat(value, 3).permute(0, 3, 1, 2),
        value_spatial_shapes,
        sampling_locations,
        attention_weights,
        points_per_level=num_points_list,
        mode="bilinear" if method == "default" else method,
    )


def with_x_and_y_swapped(value, value_spatial_shapes, sampling_locations, attention_weights):
    samples = (sampling_locations.flip(-1), attention_weights)
    return reference.ms_deform_attn(value, value_spatial_shapes, *samples)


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
        import MultiScaleDeformableAttention as extension

        geometry = (value_spatial_shapes, value_level_start_index)
        inputs = (value, *geometry, sampling_locations.to(value), attention_weights.to(value))
        ctx.save_for_backward(*inputs)
        return extension.ms_deform_attn_forward(*inputs, im2col_step)

    @staticmethod
    def backward(ctx, gradient):
        import MultiScaleDeformableAttention as extension

        of_value, *of_samples = extension.ms_deform_attn_backward(*ctx.saved_tensors, gradient, 64)
        return of_value, None, None, *of_samples, None


MultiScaleDeformableAttnFunction = MSDeformAttnFunction
SHAPES = [(5, 7), (3, 2)]
GAIN = 1


class Layer(nn.Module):
    """Each subclass samples in another way, on `[batch, 41, 8]`."""

    def __init__(self):
        super().__init__()
        self.value_proj, self.sampling_offsets = nn.Linear(8, 8), nn.Linear(8, 36)

    def inputs(self, pixels):
        samples = self.sampling_offsets(pixels).unflatten(2, (2, 2, 3, 3)).sigmoid()
        value = self.value_proj(pixels).unflatten(2, (2, 4))
        return value, SHAPES, samples[..., :2], samples[..., 2]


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


class HoldsPartial(Layer):
    def __init__(self, method="default"):
        super().__init__()
        sampler = deformable_attention_core_func_v2
        self.ms_deformable_attn_core = functools.partial(sampler, method=method)

    def forward(self, pixels):
        value, shapes, locations, weights = self.inputs(pixels)
        levels = value.permute(0, 2, 3, 1).split([35, 6], 3)
        samples = (locations.flatten(3, 4), weights.flatten(3))
        return self.ms_deformable_attn_core(levels, shapes, *samples, [4, 2])


class CallsExtension(Layer):
    def forward(self, pixels):
        value, shapes, *samples = self.inputs(pixels)
        geometry = (torch.tensor(shapes), torch.tensor([0, 35]))
        return MSDeformAttnFunction.apply(value, *geometry, *samples, 64)


class CallsAnotherFormula(Layer):
    def forward(self, pixels):
        return with_x_and_y_swapped(*self.inputs(pixels))


class HasAnAttributeOfThatName(Layer):
    def forward(self, pixels):
        self.ms_deform_attn_core_pytorch = ms_deform_attn_core_pytorch(*self.inputs(pixels))


class SamplesByItself(Layer):
    def forward(self, pixels):
        return reference.ms_deform_attn(*self.inputs(pixels))
