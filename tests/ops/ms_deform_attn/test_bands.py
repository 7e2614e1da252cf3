"""The corners of the CUDA scatter whose blocks own bands of rows."""

import dcn_cases
import pytest
import torch
from msda_cases import assert_matches_reference, make_case
from tensors import NARROW, bytes_beyond_results
from test_reference_points import assert_matches_unfused, make_inputs

pytestmark = pytest.mark.parametrize("gpu", ["cuda-bands", "cuda-bins"], indirect=True)
both_widths = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
ONE_HEAD = {"batch": 1, "heads": 1}


@pytest.mark.sanitize
@both_widths
@pytest.mark.parametrize("channels", [32, 70])
@pytest.mark.parametrize("spread", [1, 0.2, 0])
def test_more_terms_than_a_band_sorts_at_once(gpu, dtype, channels, spread):
    case = make_case(gpu, dtype, queries=1500, channels=channels, **ONE_HEAD)
    case.locations.mul_(spread).add_(0.4 * (1 - spread))
    assert_matches_reference(case)


@pytest.mark.sanitize
@both_widths
@pytest.mark.parametrize("channels", [32, 70])
def test_levels_that_overlap_give_a_row_more_terms_than_there_is_room_for(gpu, dtype, channels):
    sizes = {"shapes": [(2, 2)] * 3, "pixels": 9, "queries": 1000, "channels": channels}
    case = make_case(gpu, dtype, **sizes, **ONE_HEAD)
    case.locations.mul_(0.3).add_(0.35)
    assert_matches_reference(case.but(starts=[1, 2, 2]))


@pytest.mark.sanitize
@pytest.mark.parametrize("shapes", [[(64, 64)], [(17, 241)], [(130, 120), (3, 3)], [(1, 9000)]])
@pytest.mark.parametrize("spare_pixels", [0, 5])
def test_bands_of_more_rows_than_are_counted_at_once(gpu, shapes, spare_pixels):
    pixels = sum(height * width for height, width in shapes) + spare_pixels
    case = make_case(gpu, shapes=shapes, pixels=pixels, batch=20, heads=8, channels=4, queries=30)
    case.locations.mul_(64).round_().div_(64)  # So that float32 coordinates are exact.
    assert_matches_reference(case)


@pytest.mark.parametrize("queries", [4096, 4097])
def test_the_most_samples_that_bands_take(gpu, queries):
    assert_matches_reference(make_case(gpu, shapes=[(60, 70)], queries=queries, **ONE_HEAD))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("channels", [7, 14, 16, 19, 22, 28])
def test_each_width_of_a_group_and_a_vector(gpu, dtype, channels):
    assert_matches_reference(make_case(gpu, dtype, queries=200, channels=channels))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("channels", [16, 32])
def test_the_layer_and_a_softmax(gpu, dtype, channels):
    assert_matches_unfused(*make_inputs(gpu, dtype, queries=200, channels=channels))
    assert_matches_reference(make_case(gpu, dtype, queries=200, channels=channels, softmax=True))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("channels", [16, 32])
def test_the_other_samplers(gpu, dtype, channels):
    assert_matches_reference(make_case(gpu, dtype, queries=200, channels=channels, mode="discrete"))
    dcn_cases.assert_matches_reference(dcn_cases.make_case(gpu, dtype, channels=channels))


@pytest.mark.sanitize
@pytest.mark.parametrize("queries", [7001, 32_768, 32_769])
@pytest.mark.parametrize("spread", [1, 0.1, 0])
def test_tens_of_thousands_of_samples_on_a_level(gpu, queries, spread):
    case = make_case(gpu, shapes=[(90, 70)], queries=queries, channels=4, **ONE_HEAD)
    case.locations.mul_(spread).add_(0.4 * (1 - spread))
    assert_matches_reference(case)


def test_only_bins_need_a_workspace(gpu, request):
    case = make_case(gpu, torch.bfloat16, queries=500)
    found = bytes_beyond_results(case.results)
    assert (
        0 < found <= 21 * case.weights.numel() if "bins" in request.node.callspec.id else not found
    )
