"""CUDA has a kernel for each dtype, width of a row and form of the samples. These launch all."""

import dcn_cases
import pytest
import torch
from msda_cases import assert_matches_reference, make_case, make_geometric_case
from tensors import DTYPES, NARROW, in_memory_order
from test_reference_points import assert_matches_unfused, make_inputs

pytestmark = pytest.mark.sanitize


@pytest.fixture(params=NARROW, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=[16, 24, 28, 32, 56, 64, 128, 256], ids=lambda size: f"{size} bytes")
def channels(request, dtype):
    return request.param // dtype.itemsize


@pytest.mark.parametrize("softmax", [False, True])
def test_bilinear(gpu, dtype, channels, softmax):
    assert_matches_reference(make_case(gpu, dtype, channels=channels, softmax=softmax))


def test_discrete(gpu, dtype, channels):
    assert_matches_reference(make_case(gpu, dtype, channels=channels, mode="discrete"))


@pytest.mark.parametrize("stored", DTYPES, ids=str)
def test_discrete_element_by_element(gpu, stored):
    assert_matches_reference(make_case(gpu, stored, channels=3, mode="discrete"))


@pytest.mark.parametrize("is_packed", [False, True])
def test_dcn(gpu, dtype, channels, is_packed):
    case = dcn_cases.make_case(gpu, dtype, channels=channels)
    dcn_cases.assert_matches_reference(case.packed() if is_packed else case)


def test_the_layer(gpu, dtype, channels):
    assert_matches_unfused(*make_inputs(gpu, dtype, channels=channels))


@pytest.mark.parametrize("locations_dtype", [torch.int64, torch.int32], ids=str)
def test_pixels(gpu, dtype, channels, locations_dtype):
    sizes = {"channels": channels, "locations_dtype": locations_dtype}
    assert_matches_reference(make_geometric_case(gpu, dtype, **sizes))


@pytest.mark.parametrize("locations_dtype", [torch.int64, torch.int32], ids=str)
def test_pixels_in_each_scatter(gpu_backend, dtype, locations_dtype):
    assert_matches_reference(
        make_geometric_case(gpu_backend, dtype, locations_dtype=locations_dtype)
    )


@pytest.mark.parametrize("stored", DTYPES, ids=str)
def test_a_value_that_is_packed_first(gpu, stored):
    case = make_case(gpu, stored)
    assert_matches_reference(case.but(value=in_memory_order(case.value, [0, 2, 3, 1])))
