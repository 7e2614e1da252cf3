"""Every valid size, dtype and layout matches the reference."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msda_cases import assert_matches_reference, make_case
from tensors import DTYPES, NARROW, assert_same_bits, in_memory_order, misaligned
from versions import zip_equal

from warpgather._accuracy import output_and_gradients


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 8, 12, 14, 16, 24, 28, 30, 32, 64, 71, 136, 1025])
def test_channel_counts(backend, dtype, channels):
    assert_matches_reference(make_case(backend, dtype, channels=channels))


@pytest.mark.parametrize("dtypes", list(itertools.product(NARROW, repeat=3)), ids=str)
def test_every_mix_of_dtypes(backend, dtypes):
    assert_matches_reference(make_case(backend, dtypes[0], sample_dtypes=dtypes[1:]))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("field", ["value", "locations", "weights", "grad_output"])
def test_misaligned_pointers(backend, dtype, field):
    case = make_case(backend, dtype)
    assert_matches_reference(case.but(**{field: misaligned(getattr(case, field))}))


@st.composite
def layouts(draw, rank):
    order = draw(st.one_of(st.just(list(range(rank))), st.permutations(range(rank))))
    padding, shift = draw(st.sampled_from([0, 0, 1, 8])), draw(st.booleans())
    if shift and not padding and order == sorted(order):
        return misaligned
    return lambda tensor: in_memory_order(tensor, order, min(padding, 1) if rank > 4 else padding)


@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**31),
    dtype=st.sampled_from(DTYPES),
    sample_dtypes=st.tuples(st.sampled_from(NARROW), st.sampled_from(NARROW)),
    sizes=st.fixed_dictionaries(
        {
            "shapes": st.lists(
                st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=5
            ),
            "batch": st.integers(1, 3),
            "queries": st.integers(8, 300),
            "heads": st.integers(1, 5),
            "channels": st.one_of(st.sampled_from([8, 16, 32, 48]), st.integers(1, 40)),
            "points": st.integers(1, 9),
        }
    ),
    arrange=st.tuples(layouts(4), layouts(6), layouts(5), layouts(3)),
)
def test_drawn_shapes_dtypes_and_strides(backend, seed, dtype, sample_dtypes, sizes, arrange):
    torch.manual_seed(seed)
    sample_dtypes = None if dtype == torch.float64 else sample_dtypes
    case = make_case(backend, dtype, sample_dtypes=sample_dtypes, **sizes)
    fields = zip_equal(["value", "locations", "weights", "grad_output"], arrange)
    assert_matches_reference(case.but(**{name: to(getattr(case, name)) for name, to in fields}))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shapes", [[(21, 37), (11, 19), (5, 9)], [(3, 150), (70, 2), (1, 1)], [(16, 16), (32, 32)]]
)
def test_one_query_for_each_pixel(backend, dtype, shapes):
    """An encoder's sizes, where CUDA takes queries in tiles and the CPU packs the value."""
    pixels = sum(height * width for height, width in shapes)
    assert_matches_reference(make_case(backend, dtype, shapes=shapes, queries=pixels))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("queries", [5000, 5001])
def test_enough_rows_to_fill_a_gpu(device, dtype, queries):
    shapes = [(50, 80), (25, 40)]
    assert_matches_reference(make_case(device, dtype, shapes=shapes, queries=queries, heads=7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_encoder_whose_blocks_take_several_steps_and_levels(gpu, dtype):
    sizes = {"shapes": [(91, 123), (46, 62), (23, 31)], "queries": 14_758, "heads": 8, "batch": 3}
    assert_matches_reference(make_case(gpu, dtype, points=3, **sizes))


@pytest.mark.sanitize
@pytest.mark.parametrize("pattern", ["uniform", "one pixel", "not finite"])
@pytest.mark.parametrize("gpu", ["cuda-ordered"], indirect=True)
def test_queries_that_are_sorted_by_where_they_sample(gpu, pattern):
    case = make_case(gpu, queries=11_001, heads=8, channels=4)
    if pattern != "uniform":
        case.locations[:, ::2] = 0.4 if pattern == "one pixel" else math.nan
    assert_matches_reference(case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_decoder_whose_value_outgrows_the_cache(gpu, dtype):
    sizes = {"shapes": [(100, 120), (50, 60)], "batch": 5, "heads": 8, "queries": 500}
    assert_matches_reference(make_case(gpu, dtype, **sizes))


@pytest.mark.sanitize
@pytest.mark.parametrize("shapes", [[(5, 6)], [(5, 6), (9, 7), (4, 4)]])
def test_as_many_queries_as_pixels_by_chance(backend, shapes):
    case = make_case(backend, shapes=shapes, pixels=70, queries=70)
    assert_matches_reference(case.but(starts=[3] * len(shapes)))


@pytest.mark.sanitize
@pytest.mark.parametrize("gpu", ["cuda-atomic", "cuda-patches"], indirect=True)
@pytest.mark.parametrize(
    ("shapes", "spare"),
    [
        ([(7, 9), (37, 29), (1, 1), (37, 29), (18, 15)], 0),
        ([(300, 2), (2, 300)], 0),
        ([(1, 700), (20, 30)], 77),
        ([(2, 3)] * 200, 1),
    ],
    ids=["equal and unsorted levels", "unlike levels", "spare pixels", "many levels"],
)
def test_every_query_of_an_encoder_is_taken_once_whatever_its_levels(gpu, shapes, spare):
    pixels = sum(height * width for height, width in shapes) + spare
    sizes = {"shapes": shapes, "pixels": pixels, "queries": pixels, "batch": 1, "heads": 1}
    case = make_case(gpu, torch.bfloat16, points=2, channels=8, **sizes)
    case.locations.mul_(64).round_().add_(0.25).div_(64)  # So that float32 coordinates are exact.
    assert_matches_reference(case)


@pytest.mark.sanitize
@pytest.mark.parametrize(("queries", "points"), [(1, 1), (3, 37), (2, 1500), (300, 5)])
def test_point_counts(backend, queries, points):
    assert_matches_reference(make_case(backend, queries=queries, points=points, channels=8))


def test_a_batch_that_is_no_multiple_of_64(backend):
    assert_matches_reference(make_case(backend, batch=154, queries=3))


def test_more_images_than_a_grid_axis_holds(device):
    sizes = {"shapes": [(2, 2)], "queries": 1, "heads": 1, "channels": 4, "points": 1}
    assert_matches_reference(make_case(device, batch=70_000, **sizes))


@pytest.mark.parametrize("axis", range(4))
def test_an_expanded_value(backend, axis):
    case = make_case(backend)
    assert_matches_reference(case.but(value=case.value.narrow(axis, 0, 1).expand_as(case.value)))


def test_the_gradient_of_a_sum(backend):
    case = make_case(backend)
    case = case.but(grad_output=case.grad_output.new_ones(()).expand_as(case.grad_output))
    assert_matches_reference(case)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "empty",
    [
        {"batch": 0},
        {"queries": 0},
        {"heads": 0},
        {"channels": 0},
        {"points": 0},
        {"shapes": [], "pixels": 5},
        {"shapes": []},
    ],
    ids=str,
)
def test_empty_axes(backend, dtype, empty):
    case = make_case(backend, dtype, **empty)
    for got, like in zip_equal(case.results(), [case.grad_output, *case.inputs]):
        torch.testing.assert_close(got, torch.zeros_like(like), rtol=0, atol=0)


def test_inputs_are_left_as_they_were(backend):
    case = make_case(backend)
    before = [tensor.clone() for tensor in (*case.inputs, case.grad_output)]
    output, *_ = output_and_gradients(case.attend, case.inputs, case.grad_output)
    assert_same_bits([*case.inputs, case.grad_output], before)
    assert output.is_contiguous()
