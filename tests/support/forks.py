"""Copies of the known sampler that someone has changed."""

import functools
import random

import research_code
import torch
import torch.nn.functional as F
from research_code import ms_deform_attn_core_pytorch as known

SETTINGS = {"gain": 1}
FLIPPED = False
NORMS = []


class Defaults:
    gain = 1

    @classmethod
    def get(cls):
        return cls.gain


class Config(Defaults):
    pass


def _levels(value, shapes):
    maps = research_code._levels(value, shapes)
    return [
        maps[level].reshape(-1, value.shape[3], *map(int, shape))
        for level, shape in enumerate(shapes)
    ]


def _sum(maps, locations, weights, **options):
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    samples = [F.grid_sample(*pair, **options) for pair in zip(maps, grids)]
    sums = (torch.stack(samples, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum((3, 4))
    return sums.reshape(len(weights), -1, weights.shape[1]).transpose(1, 2)


# These compute the same.


def has_other_names(feats, hw_sizes, points, attn):
    return _sum(_levels(feats, hw_sizes), points, attn, align_corners=False)


def has_another_order(attention_weights, sampling_locations, value, spatial_shapes):
    return known(value, spatial_shapes, sampling_locations, attention_weights)


def has_nameless_parameters(a, b, c, d):
    grids = (2 * c - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    pairs = zip(_levels(a, b), grids)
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


def reads_an_inherited_setting(value, shapes, locations, weights):
    return Config.gain * known(value, shapes, locations, weights)


def takes_queries_in_chunks(value, shapes, locations, weights):
    chunks = zip(locations.split(300, 1), weights.split(300, 1))
    return torch.cat([known(value, shapes, *chunk) for chunk in chunks], 1)


def gathers_its_corners(value, shapes, locations, weights):
    """For runtimes that have no grid_sample."""
    output = 0
    for level, maps in enumerate(research_code._levels(value, shapes)):
        height, width = shapes[level]
        x, y = locations[:, :, :, level].transpose(1, 2).unbind(-1)
        x, y = x * width - 0.5, y * height - 0.5
        for down, right in ((0, 0), (0, 1), (1, 0), (1, 1)):
            column, row = x.detach().floor() + right, y.detach().floor() + down
            is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            factor = (1 - (x - column).abs()) * (1 - (y - row).abs()) * is_inside
            index = (row * width + column).masked_fill(~is_inside, 0).long().flatten(2)
            picked = maps.gather(3, index[:, :, None].expand(-1, -1, maps.shape[2], -1))
            factor = factor * weights[:, :, :, level].transpose(1, 2)
            output = output + (picked.unflatten(3, x.shape[2:]) * factor[:, :, None]).sum(4)
    return output.flatten(1, 2).transpose(1, 2)


def always_returns_float32(value, shapes, locations, weights):
    return known(value.float(), shapes, locations.float(), weights.float())


SAME = [
    reads_an_inherited_setting,
    takes_queries_in_chunks,
    gathers_its_corners,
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


# No trial of a fixed size shows what these do.


def prunes_tiny_weights(value, shapes, locations, weights):
    return known(value, shapes, locations, weights * (weights.abs() > 1e-9))


def differs_for_many_queries(value, shapes, locations, weights):
    return known(
        value, shapes, locations.detach() if weights.shape[1] > 900 else locations, weights
    )


def differs_on_large_maps(value, shapes, locations, weights):
    is_large = shapes[0][0] * shapes[0][1] > 4096
    return known(value, shapes, locations.flip(-1) if is_large else locations, weights)


def differs_on_many_levels(value, shapes, locations, weights):
    return known(value, shapes, locations.detach() if len(shapes) > 4 else locations, weights)


def differs_in_an_encoder(value, shapes, locations, weights):
    is_encoder = value.shape[1] == locations.shape[1]
    return known(value, shapes, locations.detach() if is_encoder else locations, weights)


def differs_in_inference(value, shapes, locations, weights):
    return known(value, shapes, locations if torch.is_grad_enabled() else locations / 2, weights)


def differs_on_a_gpu(value, shapes, locations, weights):
    return known(
        value, shapes, locations / 2 if value.device.type == "cuda" else locations, weights
    )


def differs_in_float16(value, shapes, locations, weights):
    limited = value.clamp(-2, 2) if value.dtype == torch.float16 else value
    return known(limited, shapes, locations, weights)


def differs_now_and_then(value, shapes, locations, weights):
    return known(value, shapes, locations / 2 if random.random() < 1e-9 else locations, weights)


def checks_its_locations(value, shapes, locations, weights):
    assert not locations.isnan().any()
    return known(value, shapes, locations, weights)


def asks_a_class(value, shapes, locations, weights):
    return Config.get() * known(value, shapes, locations, weights)


def imports_a_setting(value, shapes, locations, weights):
    from forks import FLIPPED

    return known(value, shapes, locations.flip(-1) if FLIPPED else locations, weights)


def may_have_a_setting(value, shapes, locations, weights):
    return getattr(F, "gain", 1) * known(value, shapes, locations, weights)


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
    prunes_tiny_weights,
    differs_for_many_queries,
    differs_on_large_maps,
    differs_on_many_levels,
    differs_in_an_encoder,
    differs_in_inference,
    differs_on_a_gpu,
    differs_in_float16,
    differs_now_and_then,
    checks_its_locations,
    asks_a_class,
    imports_a_setting,
    may_have_a_setting,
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
if hasattr(getattr(torch, "amp", None), "custom_fwd"):
    custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="cpu")
    custom_bwd = torch.amp.custom_bwd(device_type="cpu")
else:
    custom_fwd, custom_bwd = torch.cuda.amp.custom_fwd, torch.cuda.amp.custom_bwd


class AroundTheSampler(torch.autograd.Function):
    """As in DINOv2, which has no backward pass."""

    @staticmethod
    @custom_fwd(cast_inputs=torch.float32)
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
    @custom_fwd(cast_inputs=torch.float32)
    def forward(ctx, value, shapes, starts, locations, weights, im2col_step):
        ctx.save_for_backward(value, shapes, starts, locations, weights)
        return extension.ms_deform_attn_forward(value, shapes, starts, locations, weights, 64)

    @staticmethod
    @custom_bwd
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


class LogsAGradient(ClipsAGradient):
    @staticmethod
    def backward(ctx, gradient):
        found = extension.ms_deform_attn_backward(*ctx.saved_tensors, gradient, 64)
        NORMS.append(found[1].norm())
        return found[0], None, None, *found[1:], None


class FreezesCoarseLevels(ClipsAGradient):
    @staticmethod
    def backward(ctx, gradient):
        found = extension.ms_deform_attn_backward(*ctx.saved_tensors, gradient, 64)
        found[1][:, :, :, 3:] = 0
        return found[0], None, None, *found[1:], None


class HasAnotherBackward(ClipsAGradient):
    @staticmethod
    def backward(ctx, gradient):
        found = extension.ms_deform_attn_backward(*ctx.saved_tensors, gradient, 64)
        return found[0], None, None, found[1] / 2, found[2], None


DIFFERENT_FUNCTIONS = [
    "ClipsAGradient",
    "LogsAGradient",
    "FreezesCoarseLevels",
    "HasAnotherBackward",
]


def attend(*arguments):
    """As Sparse4D's `deformable_aggregation_function`."""
    return CastsItsInputs.apply(*arguments)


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


class AppliesThroughAFunction(Applies):
    def forward(self, pixels):
        return attend(*self.arguments(pixels))


class AppliesClipsAGradient(Applies):
    def forward(self, pixels):
        return ClipsAGradient.apply(*self.arguments(pixels))
