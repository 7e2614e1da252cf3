"""Attention over sizes, dtypes, strides and masks."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lsh_cases import (
    INPUTS,
    assert_matches_reference,
    assert_unchanged,
    in_any_layout,
    make_case,
    make_case_with_codes,
    random_codes,
)
from tensors import DTYPES, NARROW, misaligned
from versions import zip_equal

WIDTHS = [1, 3, 30, 71, 128, 1025]


def case_of_widths(device, dtype, channels, value_channels):
    # Normalising a single channel leaves gradients that are zero but for rounding.
    normalize = min(channels, value_channels) > 1
    sizes = {"channels": channels, "value_channels": value_channels}
    return make_case(device, dtype, normalize=normalize, **sizes).masked()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("value_channels", WIDTHS)
@pytest.mark.parametrize("channels", WIDTHS)
def test_channels(backend, dtype, channels, value_channels):
    assert_matches_reference(case_of_widths(backend, dtype, channels, value_channels))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("widths", [(64, 64), (32, 128), (3, 71), (1025, 1), (30, 1025)], ids=str)
def test_misaligned_pointers(backend, dtype, widths):
    assert_matches_reference(case_of_widths(backend, dtype, *widths).each(misaligned))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("dtypes", list(itertools.product(NARROW, repeat=3)), ids=str)
def test_any_mix_of_narrow_dtypes(backend, dtypes, normalize):
    assert_matches_reference(make_case(backend, dtypes, normalize=normalize))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("num_hashes", [1, 3, 16, 17, 33, 64])
def test_hash_counts(backend, dtype, num_hashes):
    sizes = {"channels": 64, "value_channels": 64, "code_bits": 3}
    assert_matches_reference(make_case(backend, dtype, num_hashes=num_hashes, **sizes))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("code_bits", [1, 9, 10, 11, 12, 13, 14, 20, 30])
def test_code_lengths(backend, dtype, code_bits):
    codes = random_codes(2**code_bits, queries=150, keys=131, hashes=2, distinct=40)
    sizes = {"code_bits": code_bits, "channels": 64, "num_hashes": 7}
    assert_matches_reference(make_case_with_codes(backend, dtype, *codes, **sizes).masked())


def test_1003_tokens_48_channels_and_33_hashes(backend):
    sizes = {"queries": 1003, "keys": 1003, "channels": 64, "value_channels": 48}
    assert_matches_reference(make_case(backend, batch=(1,), num_hashes=33, code_bits=9, **sizes))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("batch", "code_bits"), [((300,), 2), ((43, 7), 9)], ids=str)
def test_many_tiny_entries(backend, dtype, batch, code_bits):
    sizes = {"queries": 5, "keys": 7, "channels": 3, "value_channels": 8, "num_hashes": 3}
    case = make_case(backend, dtype, batch=batch, code_bits=code_bits, normalize=False, **sizes)
    assert_matches_reference(case.masked())


def test_more_entries_than_a_grid_has_rows(device):
    sizes = {"queries": 2, "keys": 2, "channels": 2, "value_channels": 2, "num_hashes": 1}
    case = make_case(device, batch=(66_000,), code_bits=1, normalize=False, **sizes)
    assert_matches_reference(case)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [{"batch": (0,)}, {"batch": (2, 0)}, {"queries": 0}, {"keys": 0}, {"value_channels": 0}],
    ids=str,
)
def test_empty_axes(backend, sizes, normalize):
    assert_matches_reference(make_case(backend, normalize=normalize, **sizes).masked())


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_heads_as_views_of_one_projection_with_a_mask_in_common(backend, dtype):
    sizes = {"batch": (2, 3), "queries": 45, "channels": 32, "value_channels": 32}
    case = make_case(backend, dtype, **sizes)
    packed = torch.stack(case.inputs).permute(1, 3, 0, 2, 4).contiguous()
    views = dict(zip_equal(INPUTS, packed.permute(2, 0, 3, 1, 4)))
    masks = dict(zip_equal(case.masks, (torch.rand(2, 2, 45) > 0.3).to(backend)))
    assert_matches_reference(case.but(**views, **masks))


def test_heads_that_share_their_keys(backend):
    case = make_case(backend, batch=(2, 3))
    shared = {name: getattr(case, name)[:, :1].expand(-1, 3, -1, -1) for name in ("key", "value")}
    assert_matches_reference(case.but(**shared))


@pytest.mark.parametrize(
    ("dtype", "present"),
    [
        (torch.uint8, 2),
        (torch.int8, -1),
        (torch.int16, 256),
        (torch.int32, 2**16),
        (torch.int64, 2**32),
        (torch.float16, 0.25),
        (torch.bfloat16, -1),
        (torch.float32, 1e-30),
        (torch.float64, 1e-300),
    ],
    ids=str,
)
def test_masks_of_any_dtype(backend, dtype, present):
    case = make_case(backend).masked()
    factor = torch.tensor(present, dtype=dtype, device=backend)
    masks = {name: mask * factor for name, mask in case.masks.items()}
    assert_matches_reference(case, case.but(**masks).results())


@pytest.mark.parametrize("absent", ["query_mask", "key_mask"])
def test_one_mask_alone_that_empties_an_entry(backend, absent):
    case = make_case(backend)
    mask = case.masked().masks[absent]
    mask[0] = False
    results = case.but(**{absent: mask}).results()
    assert not any(result[0].any() for result in results)
    assert_matches_reference(case.but(**{absent: mask}), results)


@settings(max_examples=40)
@given(data=st.data())
def test_any_shape_dtype_and_layout(backend, data):
    normalize = data.draw(st.booleans())
    # With few channels or one colliding key, normalising leaves only rounding in the gradients.
    least = 8 if normalize else 1
    limits = {"queries": 150, "keys": 150, "channels": 80, "value_channels": 80}
    case = make_case(
        backend,
        data.draw(st.sampled_from(DTYPES) | st.tuples(*[st.sampled_from(NARROW)] * 3)),
        batch=data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=2)),
        num_hashes=data.draw(st.integers(1, 20)),
        code_bits=data.draw(st.integers(1, 3 if normalize else 7)),
        normalize=normalize,
        **{name: data.draw(st.integers(least, limit)) for name, limit in limits.items()},
    )
    case = case.masked() if data.draw(st.booleans()) else case
    given_case = case.each(lambda tensor: in_any_layout(data, tensor))
    assert_matches_reference(case, given_case.results())
    assert_unchanged(given_case, case)
