"""Every form that a sampling operator takes in an exported program, as parts of one function.

An export serves several of them, since each takes seconds.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from exporting import export_function

import warpgather as wg
from warpgather._ops.ms_deform_attn import around_reference_points

LEVELS = [(5, 7), (2, 3)]
OTHER_LEVELS = [(3, 4), (6, 5)]
STARTS = [11, 2]
CAMERAS = [LEVELS, [(4, 3), (1, 2)]]
OTHER_CAMERAS = [OTHER_LEVELS, [(2, 2), (3, 3)]]
CAMERA_STARTS = [[20, 0], [7, 3]]
PIXELS, HEADS, CHANNELS, POINTS = 60, 2, 3, 3


class Inputs(NamedTuple):
    value: torch.Tensor
    locations: torch.Tensor
    weights: torch.Tensor
    points: torch.Tensor
    pixel_locations: torch.Tensor
    camera_locations: torch.Tensor
    camera_weights: torch.Tensor
    shapes: torch.Tensor
    starts: torch.Tensor
    camera_shapes: torch.Tensor
    camera_starts: torch.Tensor
    image: torch.Tensor  # Only its size is used.


_DYNAMIC_AXES = [[0], *[[0, 1]] * 6, [], [], [], [], [0, 1]]


def make_inputs(batch=2, queries=5, other_geometry=False):
    def numbers(*shape, low=-1.0, high=1.0):
        # Exact in 16 bits: ONNX Runtime drops a cast to float16 that is followed by one back.
        return torch.empty(shape).uniform_(low, high).mul(128).round().div(128)

    samples = (batch, queries, HEADS, len(LEVELS), POINTS)
    levels = OTHER_LEVELS if other_geometry else LEVELS
    return Inputs(
        value=numbers(batch, PIXELS, HEADS, CHANNELS),
        locations=numbers(*samples, 2, low=-0.3, high=1.3),
        weights=numbers(*samples),
        points=numbers(batch, queries, len(LEVELS), 4, low=0),
        pixel_locations=torch.randint(-2, 9, (*samples, 2)),
        camera_locations=numbers(batch, queries, POINTS, 2, 2, low=-0.2, high=1.2),
        camera_weights=numbers(batch, queries, POINTS, 2, 2, HEADS),
        shapes=torch.tensor(levels),
        starts=torch.tensor([30, 4] if other_geometry else STARTS, dtype=torch.int32),
        camera_shapes=torch.tensor(OTHER_CAMERAS if other_geometry else CAMERAS).int(),
        camera_starts=torch.tensor(CAMERA_STARTS) + other_geometry,
        image=torch.zeros(levels[0]),
    )


def _attend(x, shapes=LEVELS, dtypes=(torch.float32,) * 3, **options):
    value, locations, weights = map(torch.Tensor.to, (x.value, x.locations, x.weights), dtypes)
    if "points_per_level" in options:
        locations, weights = locations.flatten(3, 4), weights.flatten(3)
    return wg.ms_deform_attn(value, shapes, locations, weights, **options)


def _around(x, shapes, points):
    return around_reference_points(x.value, shapes, points, x.locations, x.weights)


def _pick(x, locations, shapes=LEVELS, dtype=torch.float32, **options):
    value, weights = x.value.to(dtype), x.weights.to(dtype)
    return wg.geometric_kernel_attn(value, shapes, locations, weights, **options)


def _aggregate(x, shapes=CAMERAS, dtype=torch.float32, **options):
    features, locations, weights = (
        tensor.to(dtype) for tensor in (x.value.flatten(2), x.camera_locations, x.camera_weights)
    )
    return wg.deformable_aggregation(features, shapes, locations, weights, **options)


_HALF, _BFLOAT, _DOUBLE = torch.float16, torch.bfloat16, torch.float64
Forms = dict[str, Callable[[Inputs], torch.Tensor]]
# Those that TensorRT's plugin can take.
BILINEAR: Forms = {
    "list starts": lambda x: _attend(x, level_start_index=STARTS),
    "tensor starts": lambda x: _attend(x, x.shapes, level_start_index=x.starts),
    "symbolic shapes": lambda x: _attend(x, [x.image.shape, (2, 3)]),
    "uneven points": lambda x: _attend(x, points_per_level=[2, 4], softmax=True),
    "a level without points": lambda x: _attend(x, points_per_level=[0, 6]),
    "reference points": lambda x: _around(x, x.shapes, x.points[..., :2]),
    "reference boxes": lambda x: _around(x, LEVELS, x.points),
    "float16": lambda x: _attend(x, dtypes=[_HALF] * 3),
    "bfloat16 with float32 locations": lambda x: _attend(
        x, dtypes=[_BFLOAT, torch.float32, _BFLOAT]
    ),
}
ATTENTION: Forms = BILINEAR | {
    "float64": lambda x: _attend(x, dtypes=[_DOUBLE] * 3),
    "discrete": lambda x: _attend(x, mode="discrete", points_per_level=[4, 2]),
    "discrete tensor shapes": lambda x: _attend(x, x.shapes, mode="discrete", softmax=True),
}
GEOMETRIC: Forms = {
    "geometric": lambda x: _pick(x, x.pixel_locations, level_start_index=STARTS),
    "geometric int32 float16": lambda x: _pick(x, x.pixel_locations.int(), dtype=_HALF),
    "geometric floats": lambda x: _pick(x, x.locations * 7, x.shapes, level_start_index=x.starts),
}
AGGREGATION: Forms = {
    "aggregation": lambda x: _aggregate(x, start_index=CAMERA_STARTS),
    "aggregation tensors": lambda x: _aggregate(x, x.camera_shapes, start_index=x.camera_starts),
    "aggregation float16": lambda x: _aggregate(x, dtype=_HALF),
}
FORMS = ATTENTION | GEOMETRIC | AGGREGATION


def export_forms(forms, target):
    def all_forms(*inputs):
        outputs = [form(Inputs(*inputs)) for form in forms.values()]
        # NumPy has no bfloat16.
        return [output.float() if output.dtype == _BFLOAT else output for output in outputs]

    return export_function(all_forms, make_inputs(), target, _DYNAMIC_AXES)


def with_special_values(inputs):
    """Locations that are skipped or clamped, some with NaN weights, and NaN in one pixel."""
    x = Inputs(*(tensor.clone() for tensor in inputs))
    special = [torch.nan, torch.inf, -torch.inf, 2.0**15, -(2.0**15), 0.0, 1.0, -0.5]
    for query, (number, axis) in enumerate(itertools.product(special, (0, 1))):
        x.locations[0, query, 0, :, 0, axis] = number
        x.camera_locations[0, query, 0, :, axis] = number
        x.camera_weights[0, query, 0] = torch.nan
        if query % 4 < 2 and number not in (0, 1):
            x.weights[0, query, 0, 0, 0] = torch.nan
    x.pixel_locations[0, :2, 0, 0, 0] = torch.tensor([[2**31 + 5, -(2**40)], [-1, 2**62]])
    x.value[1, 0] = torch.nan
    return x
