"""The formula, the edge of the view, and values that are not finite."""

import itertools
import math

import pytest
import torch
from aggregation_cases import CAMERAS, assert_matches_reference, make_case
from tensors import NARROW, assert_same_bits

import warpgather as wg

ONE_SAMPLE = {"batch": 1, "anchors": 1, "points": 1, "groups": 1}


def test_the_reference_is_the_formula():
    case = make_case("cpu", torch.float64, groups=2, group_channels=3, pixels=400)
    case = case.but(starts=[[200, 3], [100, 50], [330, 380]])
    expected = torch.zeros_like(case.grad_output)
    for index in itertools.product(*map(range, case.weights.shape[:5])):
        image, anchor, _, camera, scale = index
        u, v = case.locations[index[:4]].tolist()
        height, width = CAMERAS[camera][scale]
        x, y = u * width - 0.5, v * height - 0.5
        for line, column in itertools.product(range(height), range(width)):
            share = max(1 - abs(x - column), 0) * max(1 - abs(y - line), 0)
            if share > 0 and 0 < u < 1 and 0 < v < 1:
                pixel = case.features[image, case.starts[camera][scale] + line * width + column]
                expected[image, anchor] += share * case.weights[index].repeat_interleave(3) * pixel
    torch.testing.assert_close(case.aggregate(*case.inputs, package=wg.reference), expected)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("coordinate", "share"),
    [(0, 0), (-0.0, 0), (1, 0), (-0.01, 0), (1.01, 0), (2**-100, 0.5), (1 - 2**-24, 0.5), (0.5, 1)],
)
def test_the_output_jumps_at_the_edge_of_the_image(backend, axis, coordinate, share):
    case = make_case(backend, shapes=[[(4, 4)]], **ONE_SAMPLE)
    case.features.fill_(1)
    case.weights.fill_(1)
    case.locations.fill_(0.5)[..., axis] = coordinate
    torch.testing.assert_close(case.forward(), torch.full_like(case.grad_output, share))


def test_a_location_on_a_pixel_has_the_derivative_from_the_right(backend):
    case = make_case(backend, shapes=[[(4, 8)]], group_channels=1, **ONE_SAMPLE)
    case.features.copy_(torch.arange(32).square().view(1, 32, 1))
    case.locations.copy_(torch.tensor([5.5 / 8, 2.5 / 4]))
    case.weights.fill_(1)
    case.grad_output.fill_(1)
    output, grad_features, grad_locations, grad_weights = case.results()
    assert output.item() == grad_weights.item() == 21**2
    assert grad_features.flatten().tolist() == [pixel == 21 for pixel in range(32)]
    assert grad_locations.flatten().tolist() == [8 * (22**2 - 21**2), 4 * (29**2 - 21**2)]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("far", [2, -1e7, 3e38, math.inf, -math.inf, math.nan])
def test_an_anchor_that_no_camera_sees_gives_zeros(backend, dtype, far):
    case = make_case(backend, dtype)
    case.locations[:, 2, :, :, 0] = far
    case.locations[:, 3, :, :, 1] = far
    case.weights[:, 2:4] = math.nan
    case.grad_output[:, 2:4] = math.nan
    results = case.results()
    assert not any(result[:, 2:4].any() for result in (results[0], *results[2:]))
    spoilt = {name: getattr(case, name) for name in ("weights", "grad_output")}
    harmless = {name: one.masked_fill(one.isnan(), 2) for name, one in spoilt.items()}
    assert_matches_reference(case.but(**harmless), results)


@pytest.mark.parametrize("group_channels", [3, 32])
def test_a_nan_reaches_only_what_it_touches(backend, group_channels):
    sizes = {"batch": 1, "points": 1, "groups": 2, "group_channels": group_channels}
    case = make_case(backend, shapes=[[(4, 4)]], anchors=3, **sizes)
    # On pixel 2, whose cell has pixel 3 under a factor of 0; and beside the ends of lines 0 and 1.
    case.locations.copy_(torch.tensor([[2.5, 0.5], [0.25, 1.5], [0.25, 0.25]]).view(3, 1, 1, 2) / 4)
    case.features[0, 3, 0] = math.nan
    case.weights[0, 2, ..., 1] = math.nan
    output, grad_features, grad_locations, grad_weights = case.results()
    second_group = range(group_channels, 2 * group_channels)
    assert output[0].isnan().nonzero().tolist() == [[0, 0], *([2, c] for c in second_group)]
    assert grad_features[0].isnan().nonzero().tolist() == [[0, c] for c in second_group]
    assert grad_locations.isnan().flatten().tolist() == [1, 1, 0, 0, 1, 1]
    assert grad_weights.isnan().flatten().tolist() == [1, 0, 0, 0, 0, 0]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_all_points_on_one_pixel_are_not_rounded_at_each_addition(backend, dtype):
    case = make_case(backend, dtype, batch=1, anchors=30, points=100)
    case.locations.fill_(0.4)
    for tensor in (case.features, case.weights, case.grad_output):
        tensor.abs_()
    assert_matches_reference(case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batch", [1, 5])
def test_bits_repeat_whatever_the_threads_and_the_mode(backend, dtype, batch):
    case = make_case(backend, dtype, batch=batch, anchors=100, points=90)
    torch.set_num_threads(1)
    first = case.results()
    for threads, deterministic in [(2, False), (3, True), (13, False)]:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(deterministic)
        assert_same_bits(case.results(), first)


def test_inputs_are_left_as_they_were(device):
    case = make_case(device)
    before = [tensor.clone() for tensor in (*case.inputs, case.grad_output)]
    case.results()
    assert_same_bits((*case.inputs, case.grad_output), before)
