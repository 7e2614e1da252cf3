"""Every form that an operator takes in an exported program, as parts of one function.

An export serves several of them, since each takes seconds.
"""

import itertools
import math
from typing import NamedTuple

import torch
from dcn_cases import make_case
from exporting import export_by_tracing, export_function

import warpgather as wg
from warpgather._accuracy import TOLERANCES, relative_error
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


DYNAMIC_AXES = [[0], *[[0, 1]] * 6, [], [], [], [], [0, 1]]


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
# Those that TensorRT's plugin can take.
BILINEAR = {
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
ATTENTION = {
    **BILINEAR,
    "float64": lambda x: _attend(x, dtypes=[_DOUBLE] * 3),
    "discrete": lambda x: _attend(x, mode="discrete", points_per_level=[4, 2]),
    "discrete tensor shapes": lambda x: _attend(x, x.shapes, mode="discrete", softmax=True),
}
GEOMETRIC = {
    "geometric": lambda x: _pick(x, x.pixel_locations, level_start_index=STARTS),
    "geometric int32 float16": lambda x: _pick(x, x.pixel_locations.int(), dtype=_HALF),
    "geometric floats": lambda x: _pick(x, x.locations * 7, x.shapes, level_start_index=x.starts),
}
AGGREGATION = {
    "aggregation": lambda x: _aggregate(x, start_index=CAMERA_STARTS),
    "aggregation tensors": lambda x: _aggregate(x, x.camera_shapes, start_index=x.camera_starts),
    "aggregation float16": lambda x: _aggregate(x, dtype=_HALF),
}
FORMS = {**ATTENTION, **GEOMETRIC, **AGGREGATION}


def export_forms(forms, target, is_traced=False, opset=None):
    def all_forms(*inputs):
        outputs = [form(Inputs(*inputs)) for form in forms.values()]
        # NumPy has no bfloat16.
        return [output.float() if output.dtype == _BFLOAT else output for output in outputs]

    if is_traced:
        return export_by_tracing(all_forms, make_inputs(), target, DYNAMIC_AXES, opset)
    return export_function(all_forms, make_inputs(), target, DYNAMIC_AXES, opset_version=opset)


def with_special_values(inputs):
    """Locations that are skipped or clamped, some with NaN weights, and NaN in one pixel."""
    x = Inputs(*(tensor.clone() for tensor in inputs))
    special = [math.nan, math.inf, -math.inf, 2.0**15, -(2.0**15), 0.0, 1.0, -0.5]
    for query, (number, axis) in enumerate(itertools.product(special, (0, 1))):
        x.locations[0, query, 0, :, 0, axis] = number
        x.camera_locations[0, query, 0, :, axis] = number
        x.camera_weights[0, query, 0] = math.nan
        if query % 4 < 2 and number not in (0, 1):
            x.weights[0, query, 0, 0, 0] = math.nan
    x.pixel_locations[0, :2, 0, 0, 0] = torch.tensor([[2**31 + 5, -(2**40)], [-1, 2**62]])
    x.value[1, 0] = math.nan
    return x


CALLS = {
    "as exported": make_inputs,
    "other sizes and geometry": lambda: make_inputs(3, 9, other_geometry=True),
    "one query": lambda: make_inputs(1, 1),
    "no queries": lambda: make_inputs(2, 0),
    "no images": lambda: make_inputs(0, 4),
    "special values": lambda: with_special_values(make_inputs(2, 17)),
}


def assert_within_rounding(got, want, name=None):
    assert got.shape == want.shape, name
    assert got.dtype == (torch.float32 if want.dtype == _BFLOAT else want.dtype), name
    assert torch.equal(got.isnan(), want.isnan()), name
    error = relative_error(got.double().nan_to_num(), want.double().nan_to_num())
    assert error <= TOLERANCES[want.dtype], name


DCN_FORMS = {
    "DCNv3": (torch.float32, "flat", {}),
    "DCNv4": (torch.float16, "packed", {"remove_center": True, "offset_scale": 2.0}),
    "odd window": (
        torch.float32,
        "but",
        {
            "kernel_size": (2, 3),
            "stride": (2, 3),
            "padding": (0, 2),
            "dilation": 2,
            "softmax": True,
        },
    ),
}


def dcn_case(form, batch, size):
    dtype, layout, options = DCN_FORMS[form]
    case = make_case("cpu", dtype, sample_dtype=dtype, batch=batch, size=size, **options)
    case.offsets[:, 0, 0, 0, 0] = math.nan
    return getattr(case, layout)()


# kernel_size, stride, padding, dilation, ceil_mode
_WINDOWS = [
    (3, 2, 1, 1, False),
    (3, 2, 0, 1, True),
    (1, 2, 0, 1, True),
    (2, 3, 1, 1, True),
    ((2, 3), (1, 2), (1, 0), (2, 1), False),
    (2, (3, 4), 0, (2, 3), True),
    (3, 4, 1, 2, True),
]
_POOLS = {
    **{f"{one}": lambda x, one=one: wg.max_pool2d(x, *one, True) for one in _WINDOWS},
    "no indices": lambda x: [wg.max_pool2d(x, 3, 2, 1)],
    "unbatched": lambda x: wg.max_pool2d(x[0], 2, return_indices=True),
    "channels last": lambda x: wg.max_pool2d(
        x.contiguous(memory_format=torch.channels_last), 2, return_indices=True
    ),
    "float16": lambda x: wg.max_pool2d(x.half(), *_WINDOWS[-1], True),
    "bfloat16": lambda x: [wg.max_pool2d(x.bfloat16(), 3).float()],
    "float64": lambda x: wg.max_pool2d(x.double(), 3, return_indices=True),
}


def pool_in_all_forms(images):
    return [output for form in _POOLS.values() for output in form(images)]
