"""DCN on every size, dtype and layout."""

import pytest
import torch
from dcn_cases import assert_matches_reference, make_case
from hypothesis import given, settings
from hypothesis import strategies as st
from tensors import (
    DTYPES,
    NARROW,
    bytes_beyond_results,
    in_memory_order,
    misaligned,
    require_memory,
)
from versions import zip_equal

from warpgather._accuracy import relative_error


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 8, 16, 30, 32, 64, 71, 1025])
@pytest.mark.parametrize("softmax", [False, True])
def test_channel_counts(device, dtype, channels, softmax):
    assert_matches_reference(make_case(device, dtype, channels=channels, softmax=softmax).flat())


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("channels", [5, 16])
@pytest.mark.parametrize("options", [{}, {"softmax": True, "remove_center": True}], ids=str)
def test_slices_of_a_packed_tensor(backend, dtype, channels, options):
    case = make_case(backend, dtype, sample_dtype=dtype, channels=channels, **options)
    assert_matches_reference(case.packed())
    torch.testing.assert_close(case.packed().forward().cpu(), case.forward().cpu())


@pytest.mark.sanitize
@pytest.mark.parametrize("side", [15, 21, 26, 30])
def test_deterministic_mode_with_each_size_of_chunk(device, side):
    torch.use_deterministic_algorithms(True)
    assert_matches_reference(make_case(device, size=(side, side)))


def test_slices_of_a_packed_tensor_are_not_copied(gpu):
    case = make_case(gpu, size=(40, 40)).packed()
    assert bytes_beyond_results(lambda: [case.forward()]) == 0


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("name", ["input", "offsets", "weights", "grad_output"])
def test_any_alignment(backend, dtype, name):
    case = make_case(backend, dtype, channels=16)
    assert_matches_reference(case.but(**{name: misaligned(getattr(case, name))}))


@pytest.mark.parametrize("axes", [(0,), (0, 1, 2), (1,), (3,)], ids=str)
def test_tensors_that_are_expanded(device, axes):
    case = make_case(device)
    first = tuple(slice(1) if axis in axes else slice(None) for axis in range(4))
    input, offsets, weights = (tensor[first].expand_as(tensor) for tensor in case.inputs)
    assert_matches_reference(case.but(input=input, offsets=offsets, weights=weights))


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**31),
    dtype=st.sampled_from(DTYPES),
    has_narrow_samples=st.booleans(),
    is_flat=st.booleans(),
    orders=st.tuples(*(st.permutations(range(rank)) for rank in (4, 6, 5))),
    gaps=st.tuples(*[st.sampled_from([None, 0, 1, 8])] * 3),
    sizes=st.fixed_dictionaries(
        {
            "batch": st.integers(1, 3),
            "size": pairs(9, 40),
            "groups": st.integers(1, 5),
            "channels": st.one_of(st.sampled_from([16, 32]), st.integers(1, 40)),
            "kernel_size": st.one_of(st.just(3), pairs(2, 5)),
            "stride": st.one_of(st.just(1), pairs(1, 3)),
            "padding": pairs(0, 3),
            "dilation": st.one_of(st.just(1), pairs(1, 2)),
            "offset_scale": st.sampled_from([1.0, 2.0, 0.5]),
            "softmax": st.booleans(),
            "remove_center": st.booleans(),
        }
    ),
)
def test_drawn_shapes_dtypes_and_strides(
    backend, seed, dtype, has_narrow_samples, is_flat, orders, gaps, sizes
):
    torch.manual_seed(seed)
    case = make_case(backend, dtype, sample_dtype=dtype if has_narrow_samples else None, **sizes)
    case = case.flat() if is_flat else case
    for name, order, gap in zip_equal(("input", "offsets", "weights"), orders, gaps):
        tensor = getattr(case, name)
        order = [axis for axis in order if axis < tensor.dim()]
        case = case if gap is None else case.but(**{name: in_memory_order(tensor, order, gap)})
    assert_matches_reference(case)


@pytest.mark.sanitize
@pytest.mark.parametrize("size", [(1, 1), (1, 6), (6, 1)])
def test_a_single_line_or_pixel(backend, size):
    assert_matches_reference(make_case(backend, batch=1, size=size, groups=1).packed())


@pytest.mark.sanitize
@pytest.mark.parametrize("empty", [{"batch": 0}, {"channels": 0}], ids=str)
def test_empty_axes(backend, empty):
    case = make_case(backend, **empty)
    for got, like in zip_equal(case.results(), [case.grad_output, *case.inputs]):
        torch.testing.assert_close(got.cpu(), torch.zeros_like(like).cpu(), rtol=0, atol=0)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_sizes_of_internimage(device, stride, dtype):
    sizes = {"batch": 8 if device.type == "cuda" else 1, "size": (100, 167), "groups": 4}
    assert_matches_reference(make_case(device, dtype, channels=16, stride=stride, **sizes))


@pytest.mark.parametrize("is_packed", [False, True])
def test_large_offsets_that_end_past_2_to_the_31(gpu, is_packed):
    require_memory(gpu, 40)
    small = make_case(
        gpu, torch.float16, sample_dtype=torch.float16, batch=1, size=(64, 64), groups=8
    )
    count = 2**31 // small.offsets.numel() + 2

    def last_of_many(tensor):
        many = tensor.new_zeros(count, *tensor.shape[1:])
        many[-1] = tensor[0]
        return many

    names = ("input", "offsets", "weights", "grad_output")
    large = small.but(**{name: last_of_many(getattr(small, name)) for name in names})
    large = large.packed() if is_packed else large
    for got, want in zip_equal(large.results(), small.expected()):
        assert relative_error(got[-1:], want) <= 1e-3
