"""Real sizes, and offsets past 2^31."""

import pytest
import torch
from aggregation_cases import INPUTS, assert_matches_reference, make_case
from tensors import bytes_beyond_results, require_memory

import warpgather as wg
from benchmarks.workloads import CAMERA

SPARSE4D = {"groups": 8, "group_channels": 32}


def last_image(case):
    fields = [*INPUTS, "grad_output"]
    return case.but(**{name: getattr(case, name)[-1:] for name in fields})


def test_the_training_batch_of_sparsedrive_has_over_2_to_the_31_work_items(device):
    require_memory(device, 16 if device.type == "cuda" else 4)
    case = make_case(device, shapes=[CAMERA] * 6, batch=12, anchors=100, points=300, **SPARSE4D)
    assert case.weights.numel() * 32 > 2**31
    if device.type == "cpu":
        # The reference is slow there, so the last image has all but a few anchors out of view.
        case.locations[-1, :-3] = 2
    results = [result[-1:] for result in case.results()]
    case = last_image(case)
    if device.type == "cpu":
        fields = ("locations", "weights", "grad_output")
        case = case.but(**{name: getattr(case, name)[:, -3:] for name in fields})
        results = [r if index == 1 else r[:, -3:] for index, r in enumerate(results)]
    assert_matches_reference(case, results, device)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_cameras_of_high_resolution(gpu, where):
    """Unless the host knows the shapes, too many pixels for a sort in chunks."""
    shapes = [[(2 * height, 2 * width) for height, width in CAMERA]] * 6
    case = make_case(gpu, shapes=shapes, anchors=900, points=13, groups=2, group_channels=8)
    case = case.but(shapes=torch.tensor(shapes, device=where))
    assert_matches_reference(case, reference_device=gpu)


@pytest.mark.parametrize("cameras", [60, 72])
def test_the_workspace_grows_in_proportion_to_the_cameras(gpu, cameras):
    def workspace(count):
        sizes = {"batch": 1, "anchors": 300, "points": 13, "groups": 1, "group_channels": 4}
        case = make_case(gpu, shapes=[CAMERA] * count, **sizes)
        maps = [torch.randn(1, count, 4, *shape, device=gpu) for shape in CAMERA]
        features, shapes, starts = wg.feature_maps_format(maps)
        assert shapes.is_cuda
        case = case.but(features=features, shapes=shapes, starts=starts)
        assert_matches_reference(case, reference_device=gpu)
        return bytes_beyond_results(case.results)

    # Past some 17 cameras the sort is the global one, which takes more for each sample and pixel.
    assert workspace(cameras) <= 1.02 * cameras / 20 * workspace(20)
    assert workspace(cameras) <= 1.6 * cameras / 6 * workspace(6)


def test_very_many_cameras_need_their_shapes_on_the_host(gpu):
    case = make_case(gpu, shapes=[CAMERA] * 140, batch=1, groups=1, group_channels=4)
    assert_matches_reference(case, reference_device=gpu)
    assert bytes_beyond_results(case.results) <= 5 * case.features.shape[1]
    with pytest.raises(RuntimeError, match=r"1073741823 .* got 1172864000; with .* on the host"):
        case.but(shapes=torch.tensor(case.shapes, device=gpu)).results()


def test_a_map_that_starts_past_2_to_the_31(device):
    require_memory(device, 12 if device.type == "cuda" else 7)
    small = make_case(device, torch.bfloat16, batch=1, groups=32, group_channels=32)
    start = 2**21 + 3
    features = small.features.new_empty(1, start + 320, 1024)
    features[:, start:] = small.features
    starts = torch.tensor([[0, 117], [152, 240], [264, 308]]) + start
    results = small.but(features=features, starts=starts).results()
    assert not any(part.view(torch.int16).max() for part in results[1][:, :start].split(2**17, 1))
    results[1] = results[1][:, start:]
    assert_matches_reference(small, results)


@pytest.mark.parametrize(
    "sizes",
    [
        {"shapes": [[(64, 64)]], "anchors": 4, "points": 2, **SPARSE4D},
        {"shapes": [[(3, 3)]], "anchors": 4096, "points": 1, **SPARSE4D},
        {"shapes": [[(3, 3)] * 4] * 4, "anchors": 64, "points": 128, "groups": 8},
        {"shapes": [[(3, 3)]] * 16, "anchors": 64, "points": 512, "groups": 1},
    ],
    ids=["features", "output", "weights", "locations"],
)
def test_an_image_that_starts_past_2_to_the_31(gpu_backend, sizes):
    require_memory(gpu_backend, 20)
    dtypes = (torch.float16, torch.float16)
    small = make_case(gpu_backend, torch.bfloat16, batch=1, sample_dtypes=dtypes, **sizes)
    fields = {}
    for name in (*INPUTS, "grad_output"):
        fields[name] = getattr(small, name).new_zeros(2050, *getattr(small, name).shape[1:])
        fields[name][-1:] = getattr(small, name)
    assert max(tensor[:-1].numel() for tensor in fields.values()) > 2**31
    results = [result[-1:] for result in small.but(**fields).results()]
    assert_matches_reference(small, results, gpu_backend)


@pytest.mark.parametrize(("anchors", "points"), [(900, 13), (100, 300), (1000, 300)])
def test_memory_beyond_the_results(gpu, anchors, points):
    sizes = {"batch": 1, "anchors": anchors, "points": points, **SPARSE4D}
    case = make_case(gpu, torch.bfloat16, shapes=[CAMERA] * 6, **sizes)
    case = case.but(shapes=torch.tensor(case.shapes, device=gpu))
    assert bytes_beyond_results(lambda: [case.forward()]) == 0
    assert (
        bytes_beyond_results(case.results) <= 4 * case.features.numel() + 3 * case.weights.numel()
    )
