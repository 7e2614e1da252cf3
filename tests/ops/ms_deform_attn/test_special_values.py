"""Exact answers: edges, skipped samples, values that are not finite, and rounding."""

import math

import pytest
import torch
from msda_cases import Case, assert_matches_reference, make_case
from tensors import DTYPES, NARROW

from warpgather._torch import where

CHANNELS = [3, 32]  # The general path, and the one with wide loads.


def one_map(device, dtype, shape, pixel_locations, channels):
    """One head, and a query of weight 1 for each (x, y) in pixels."""
    case = make_case(
        device,
        dtype,
        shapes=[shape],
        batch=1,
        heads=1,
        points=1,
        queries=len(pixel_locations),
        channels=channels,
    )
    exact = (torch.tensor(pixel_locations, dtype=torch.float64) + 0.5) / torch.tensor(shape[::-1])
    case.locations.copy_(exact.view_as(case.locations))
    case.weights.fill_(1)
    case.grad_output.fill_(1)
    return case


@pytest.mark.parametrize("channels", CHANNELS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_centre_of_a_pixel_gives_exactly_that_pixel(backend, dtype, channels):
    case = one_map(backend, dtype, (3, 7), [(5, 2)], channels)
    assert torch.equal(case.forward()[0, 0], case.value[0, 2 * 7 + 5, 0])


@pytest.mark.parametrize("channels", CHANNELS)
def test_at_a_whole_coordinate_the_derivative_is_from_the_right(backend, channels):
    case = one_map(backend, torch.float32, (4, 8), [(2, 1), (7, 3)], channels)
    image = case.value.sum(-1).view(4, 8)
    expected = torch.stack(
        [
            8 * (image[1, 3] - image[1, 2]),
            4 * (image[2, 2] - image[1, 2]),
            -8 * image[3, 7],
            -4 * image[3, 7],
        ]
    )
    torch.testing.assert_close(case.results()[2].flatten(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("channels", CHANNELS)
def test_samples_exactly_one_pixel_outside_are_skipped(backend, channels):
    case = one_map(backend, torch.float32, (4, 8), [(-1, 1), (2, -1), (8, 1), (2, 4)], channels)
    case.value.fill_(math.nan)
    assert not any(result.any() for result in case.results())


@pytest.mark.sanitize
@pytest.mark.parametrize("channels", CHANNELS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_huge_and_nan_locations_add_nothing_whatever_their_weight(backend, dtype, channels, axis):
    wild = [1e7, -1e7, 3e38, -3e38, math.inf, -math.inf, math.nan]
    case = make_case(backend, dtype, queries=len(wild), channels=channels)
    case.locations[:, :, :, :, 1, axis] = torch.tensor(wild, device=backend).view(-1, 1, 1)
    case.weights[0, :, :, :, 1] = math.nan
    results = case.results()
    assert not results[2][:, :, :, :, 1].any()
    assert not results[3][:, :, :, :, 1].any()
    assert_matches_reference(case, results)


@pytest.mark.parametrize("channels", CHANNELS)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_pixel_reaches_exactly_the_samples_around_it(backend, dtype, channels, poison):
    positions = [(x - 0.75, y - 0.75) for y in range(5) for x in range(5)]
    for line, column in [(0, 0), (1, 3), (2, 0), (3, 3), (2, 1)]:
        case = one_map(backend, dtype, (4, 4), positions, channels)
        case.value[0, line * 4 + column, 0, 1] = poison
        output, grad_value, _, grad_weights = case.results()
        near = [abs(x - column) < 1 and abs(y - line) < 1 for x, y in positions]
        near = torch.tensor(near, device=backend)
        assert torch.equal(~grad_weights.flatten().isfinite(), near)
        expected = torch.zeros_like(output)
        expected[0, near, 1] = poison
        got = where(output.isfinite(), 0, output)
        torch.testing.assert_close(got, expected, equal_nan=True)
        assert grad_value.isfinite().all()


@pytest.mark.parametrize("channels", CHANNELS)
def test_a_corner_inside_counts_even_with_a_factor_of_zero(backend, channels):
    case = one_map(backend, torch.float32, (4, 4), [(1, 1), (1.5, 1.5)], channels)
    case.weights[0, 1] = 0
    case.value[0, 2 * 4 + 2] = math.nan
    assert case.forward().isnan().all()


@pytest.mark.parametrize("channels", CHANNELS)
def test_a_bad_gradient_reaches_only_its_own_corners(backend, channels):
    # In the table, the pixel after the first sample's is the second sample's top right corner.
    case = one_map(backend, torch.float32, (4, 4), [(3.5, 0.5), (-0.5, 1.5), (9, 9)], channels)
    case.grad_output[0, [0, 2]] = math.inf
    _, grad_value, grad_locations, grad_weights = case.results()
    assert (~grad_value.isfinite()).any(-1).flatten().nonzero().flatten().tolist() == [3, 7]
    assert grad_value[0, [4, 8]].eq(0.25).all()
    assert not grad_locations[0, 2].any()
    assert not grad_weights[0, 2].any()


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_all_queries_on_one_pixel_are_not_rounded_at_each_addition(backend, dtype):
    case = make_case(backend, dtype, queries=3000, batch=1, heads=1)
    case.locations.fill_(0.4)
    case.weights.abs_()
    case.grad_output.abs_()
    assert_matches_reference(case)


@pytest.mark.parametrize("channels", [1, 4, 8, 16, 32])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor", [1, 1.5, 1 + 2**-8, 1 + 2**-11, 0.3, 2**-5])
def test_every_16_bit_number_is_read_and_rounded_as_pytorch_does(backend, dtype, channels, factor):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=backend).view(dtype)
    value = numbers.view(1, 1, -1, channels)
    weights = torch.full((1, 1, value.shape[2], 1, 1), float(factor), device=backend)
    case = Case(
        value, torch.full((*weights.shape, 2), 0.5, device=backend), weights, None, [(1, 1)]
    )
    expected = (numbers.float() * weights.flatten()[0]).to(dtype)
    torch.testing.assert_close(case.forward().flatten(), expected, rtol=0, atol=0, equal_nan=True)
