import pytest
import torch
from aggregation_cases import CAMERAS, assert_matches_reference, make_case
from tensors import printed_by_gpu

import warpgather as wg

STARTS = [[0, 117], [152, 240], [264, 308]]
BAD_ARGUMENTS = [
    (
        lambda c: c.but(features=c.features[0]),
        r"features .*\[batch, pixels, channels\].*\[320, 64\]",
    ),
    (lambda c: c.but(features=c.features.int()), "features must be float16, .* got int32"),
    (lambda c: c.but(features=c.features[..., :62]), "weights .* divides the 62 channels .* has 4"),
    (lambda c: c.but(weights=c.weights[..., :0]), "weights .* divides the 64 channels .* has 0"),
    (
        lambda c: c.but(features=c.features[:, 1:]),
        "spatial_shapes describes 320 .* features .* 319",
    ),
    (lambda c: c.but(locations=c.locations[:1]), r"locations .*batch=2.* got \[1, 7, 5, 3, 2\]"),
    (lambda c: c.but(locations=c.locations[..., 0]), r"locations .* got \[2, 7, 5, 3\]"),
    (lambda c: c.but(locations=c.locations.double()), "locations .* float32 features, .* float64"),
    (lambda c: c.but(features=c.features.double()), "locations .* float64 features, .* float32"),
    (
        lambda c: c.but(weights=c.weights[:, :, 1:]),
        r"weights .*points=5.* got \[2, 7, 4, 3, 2, 4\]",
    ),
    (lambda c: c.but(weights=c.weights[..., :1, :]), r"weights .*scales=2.* got \[2, 7, 5, 3, 1,"),
    (lambda c: c.but(shapes=torch.tensor(CAMERAS[0])), r"spatial_shapes .*cameras.* got \[2, 2\]"),
    (
        lambda c: c.but(shapes=torch.tensor(CAMERAS[1:])),
        r"locations .*cameras=2.* got \[2, 7, 5, 3",
    ),
    (lambda c: c.but(shapes=torch.ones(3, 2, 2)), "spatial_shapes must be int32 .* got float32"),
    (lambda c: c.but(shapes=[[(1, 1)] * 3] * 2), "spatial_shapes .* the 3 cameras .* has 2"),
    (lambda c: c.but(shapes=[*CAMERAS[:2], [(1, 1)]]), r"spatial_shapes .* has \[2, 2, 1\]"),
    (
        lambda c: c.but(shapes=[*CAMERAS[:2], [(1, 1), (0, 6)]]),
        r"spatial_shapes\[2, 1\] .*\(0, 6\)",
    ),
    (lambda c: c.but(starts=[[0], [1], [2]]), r"start_index .*scales=2.* got \[3, 1\]"),
    (lambda c: c.but(starts=[[0, -1], *STARTS[1:]]), r"start_index\[0, 1\] must be .* got -1"),
    (lambda c: c.but(starts=[*STARTS[:2], [264, 309]]), r"start_index\[2, 1\] = 309 .* 321 .* 320"),
    (
        lambda c: c.but(locations=c.locations[0], starts=torch.tensor(STARTS)),
        r"locations .* cameras, xy=2\], but got \[7, 5, 3, 2\]",
    ),
]


@pytest.mark.parametrize(("spoil", "message"), BAD_ARGUMENTS)
def test_bad_arguments(device, spoil, message):
    case = make_case(device)
    with pytest.raises(RuntimeError, match=f"^deformable_aggregation: {message}"):
        spoil(case).forward()
    assert_matches_reference(case)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"features": [1.0]}, "features must be a tensor, but got list"),
        ({"shapes": None}, "spatial_shapes must be a tensor, or .* got None"),
        ({"shapes": [(9, 13)] * 3}, r"spatial_shapes .* pairs for each camera, but got \[\(9, 13"),
        ({"shapes": iter(CAMERAS)}, "spatial_shapes must be a tensor, or .* got <list_iterator"),
        ({"starts": [0, 117, 152]}, "start_index must be a tensor, or .* for each camera"),
        ({"starts": [[0, 1.5]] * 3}, "start_index must hold integers, but holds 1.5"),
    ],
)
def test_bad_python_types(fields, message):
    with pytest.raises(TypeError, match=f"^deformable_aggregation: {message}"):
        make_case("cpu").but(**fields).forward()


@pytest.mark.parametrize(("spoil", "_"), [BAD_ARGUMENTS[index] for index in (0, 2, 6, 9, 11)])
def test_the_reference_refuses_bad_shapes_too(spoil, _):
    case = spoil(make_case("cpu"))
    with pytest.raises(RuntimeError, match=r"^deformable_aggregation: "):
        case.aggregate(*case.inputs, package=wg.reference)


@pytest.mark.parametrize("field", ["locations", "weights"])
def test_mixed_devices(gpu, field):
    case = make_case(gpu)
    with pytest.raises(
        RuntimeError, match=f"{field} must be on cuda:0 like features, but is on cpu"
    ):
        case.but(**{field: getattr(case, field).cpu()}).forward()


def test_too_many_samples_are_refused():
    case = make_case("cpu", batch=0, anchors=2**14, points=2**12)
    with pytest.raises(RuntimeError, match=r"at most 268435455 .* has 16384 \* 4096 \* 3 \* 2"):
        case.forward()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("last_shape", "last_start"),
    [((2000, 3000), 308), ((0, 6), 308), ((-2, -6), 308), ((2, 6), -1), ((2, 6), 2**40)],
)
def test_bad_geometry_on_the_gpu_gives_nan_and_stays_in_bounds(
    gpu_backend, last_shape, last_start, capfd
):
    shapes, starts = (torch.tensor(numbers, device=gpu_backend) for numbers in (CAMERAS, STARTS))
    shapes[-1, -1], starts[-1, -1] = torch.tensor(last_shape), last_start
    results = make_case(gpu_backend).but(shapes=shapes, starts=starts).results()
    assert all(result.isnan().all() for result in results)
    level = [len(CAMERAS) - 1, len(CAMERAS[0]) - 1]
    message = f"spatial_shapes{level} is {last_shape} and starts at pixel {last_start}, but"
    assert message in printed_by_gpu(capfd)
