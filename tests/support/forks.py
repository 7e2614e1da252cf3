"""Copies of the known sampler that someone has changed."""

import research_code
import torch
import torch.nn.functional as F
from research_code import ms_deform_attn_core_pytorch as known

SETTINGS = {"gain": 1}
FLIPPED = False


def _levels(value, shapes):
    maps = research_code._levels(value, shapes)
    return [
        maps[level].reshape(-1, value.shape[3], *map(int, shape))
        for level, shape in enumerate(shapes)
    ]


def _sum(maps, locations, weights, **options):
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    samples = [F.grid_sample(*pair, **options) for pair in zip(maps, grids, strict=True)]
    sums = (torch.stack(samples, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum((3, 4))
    return sums.reshape(len(weights), -1, weights.shape[1]).transpose(1, 2)


# These compute the same.


def has_other_names(feats, hw_sizes, points, attn):
    return _sum(_levels(feats, hw_sizes), points, attn, align_corners=False)


def has_another_order(attention_weights, sampling_locations, value, spatial_shapes):
    return known(value, spatial_shapes, sampling_locations, attention_weights)


def has_nameless_parameters(a, b, c, d):
    grids = (2 * c - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    pairs = zip(_levels(a, b), grids, strict=True)
    samples = [F.grid_sample(*pair, align_corners=False) for pair in pairs]
    sums = (torch.stack(samples, 3) * d.transpose(1, 2).flatten(0, 1)[:, None]).sum((3, 4))
    return sums.reshape(len(d), -1, d.shape[1]).transpose(1, 2)


def has_options(value, shapes, locations, weights, *, align_corners=False, padding_mode="zeros"):
    options = {"align_corners": align_corners, "padding_mode": padding_mode}
    return _sum(_levels(value, shapes), locations, weights, **options)


def reads_a_flag(value, shapes, locations, weights):
    return known(value, shapes, locations.flip(-1) if FLIPPED else locations, weights)


def computes_in_float32(value, shapes, locations, weights):
    real = torch.promote_types(value.dtype, torch.float32)
    return known(value.to(real), shapes, locations.to(real), weights.to(real))


def returns_the_values_dtype(value, shapes, locations, weights):
    return computes_in_float32(value, shapes, locations, weights).to(value.dtype)


SAME = [
    has_other_names,
    has_nameless_parameters,
    has_options,
    reads_a_flag,
    computes_in_float32,
    returns_the_values_dtype,
]


# These do not.


def swaps_x_and_y(value, shapes, locations, weights):
    return known(value, shapes, locations.flip(-1), weights)


def swaps_height_and_width(value, shapes, locations, weights):
    return known(value, [(width, height) for height, width in shapes], locations, weights)


def aligns_corners(value, shapes, locations, weights):
    return _sum(_levels(value, shapes), locations, weights, align_corners=True)


def pads_with_the_border(value, shapes, locations, weights):
    options = {"align_corners": False, "padding_mode": "border"}
    return _sum(_levels(value, shapes), locations, weights, **options)


def clamps_its_locations(value, shapes, locations, weights):
    return known(value, shapes, locations.clamp(-0.1, 1.1), weights)


def clamps_large_values(value, shapes, locations, weights):
    return known(value.clamp(-65504, 65504), shapes, locations, weights)


def cleans_its_output(value, shapes, locations, weights):
    return known(value, shapes, locations, weights).nan_to_num()


def detaches_its_locations(value, shapes, locations, weights):
    return known(value, shapes, locations.detach(), weights)


def damps_a_gradient(value, shapes, locations, weights):
    return known(value, shapes, locations, 0.9 * weights + 0.1 * weights.detach())


class _Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient / 2


def has_its_own_backward(value, shapes, locations, weights):
    return known(_Halve.apply(2, value), shapes, locations, weights)


def hooks_a_gradient(value, shapes, locations, weights):
    if locations.requires_grad:
        locations.register_hook(lambda gradient: gradient / 2)
    return known(value, shapes, locations, weights)


def drops_weights(value, shapes, locations, weights):
    return known(value, shapes, locations, F.dropout(weights, 0.1))


def differs_on_tall_maps(value, shapes, locations, weights):
    is_tall = shapes[0][0] > shapes[0][1]
    return known(value, shapes, locations.flip(-1) if is_tall else locations, weights)


def reads_settings(value, shapes, locations, weights):
    return SETTINGS["gain"] * known(value, shapes, locations, weights)


def keeps_its_locations(value, shapes, locations, weights):
    global last_locations
    last_locations = locations.detach()
    return known(value, shapes, locations, weights)


DIFFERENT = [
    swaps_x_and_y,
    swaps_height_and_width,
    aligns_corners,
    pads_with_the_border,
    clamps_its_locations,
    clamps_large_values,
    cleans_its_output,
    detaches_its_locations,
    damps_a_gradient,
    has_its_own_backward,
    hooks_a_gradient,
    drops_weights,
    differs_on_tall_maps,
    reads_settings,
    keeps_its_locations,
]


class Holds(research_code.Layer):
    def __init__(self, sampler):
        super().__init__()
        self.core = sampler

    def forward(self, pixels):
        return self.core(*self.inputs(pixels))


class CallsThroughItsModule(research_code.Layer):
    def forward(self, pixels):
        return research_code.ms_deform_attn_core_pytorch(*self.inputs(pixels))


class CallsInAnotherMethod(research_code.Layer):
    def sample(self, inputs):
        return (lambda: known(*inputs))()

    def forward(self, pixels):
        return self.sample(self.inputs(pixels))


class HasAMethodThatSamples(research_code.Layer):
    def sample(self, value, shapes, locations, weights):
        return _sum(_levels(value, shapes), locations, weights, align_corners=False)

    def forward(self, pixels):
        return self.sample(*self.inputs(pixels))


class HasAnAttributeOfThatName(research_code.Layer):
    def forward(self, pixels):
        self.known = known(*self.inputs(pixels))


class SamplesByItself(research_code.Layer):
    def forward(self, pixels):
        value, shapes, *samples = self.inputs(pixels)
        return _sum(_levels(value, shapes), *samples, align_corners=False)


# Autograd functions.

extension = research_code.extension


class AroundTheSampler(torch.autograd.Function):
    """As in DINOv2, which has no backward pass."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, value, shapes, starts, locations, weights, im2col_step):
        return known(value, shapes, locations, weights)


class TrainsOnTheExtension(torch.autograd.Function):
    """As in DINOv3."""

    @staticmethod
    def forward(ctx, value, shapes, starts, locations, weights, im2col_step):
        ctx.save_for_backward(value, shapes, starts, locations, weights)
        return known(value, shapes, locations, weights)

    @staticmethod
    def backward(ctx, gradient):
        of_value, *of_samples = extension.ms_deform_attn_backward(*ctx.saved_tensors, gradient, 64)
        return of_value, None, None, *of_samples, None


class WithoutStarts(torch.autograd.Function):
    """As in TrackFormer."""

    @staticmethod
    def forward(ctx, value, shapes, locations, weights, im2col_step):
        ctx.save_for_backward(value, shapes, locations, weights)
        return extension.ms_deform_attn_forward(value, shapes, locations, weights, im2col_step)

    @staticmethod
    def backward(ctx, gradient):
        of_value, *of_samples = extension.ms_deform_attn_backward(*ctx.saved_tensors, gradient, 64)
        return of_value, None, *of_samples, None


class CastsItsInputs(torch.autograd.Function):
    """As in BEVFormer."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, value, shapes, starts, locations, weights, im2col_step):
        ctx.save_for_backward(value, shapes, starts, locations, weights)
        return extension.ms_deform_attn_forward(value, shapes, starts, locations, weights, 64)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        of_value, *of_samples = extension.ms_deform_attn_backward(*ctx.saved_tensors, gradient, 64)
        return of_value, None, None, *of_samples, None


class ClipsAGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, shapes, starts, locations, weights, im2col_step):
        ctx.save_for_backward(value, shapes, starts, locations, weights)
        return extension.ms_deform_attn_forward(value, shapes, starts, locations, weights, 64)

    @staticmethod
    def backward(ctx, gradient):
        found = extension.ms_deform_attn_backward(*ctx.saved_tensors, gradient, 64)
        return found[0], None, None, found[1].clamp(-1000, 1000), found[2], None


class Applies(research_code.Layer):
    def arguments(self, pixels):
        value, shapes, *samples = self.inputs(pixels)
        geometry = (torch.tensor(numbers, device=value.device) for numbers in (shapes, [0, 35]))
        return value, *geometry, *samples, 64


class AppliesAroundTheSampler(Applies):
    def forward(self, pixels):
        return AroundTheSampler.apply(*self.arguments(pixels))


class AppliesTrainsOnTheExtension(Applies):
    def forward(self, pixels):
        return TrainsOnTheExtension.apply(*self.arguments(pixels))


class AppliesWithoutStarts(Applies):
    def forward(self, pixels):
        value, shapes, _, *rest = self.arguments(pixels)
        return WithoutStarts.apply(value, shapes, *rest)


class AppliesCastsItsInputs(Applies):
    def forward(self, pixels):
        return CastsItsInputs.apply(*self.arguments(pixels))


class AppliesClipsAGradient(Applies):
    def forward(self, pixels):
        return ClipsAGradient.apply(*self.arguments(pixels))
