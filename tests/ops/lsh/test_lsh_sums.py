"""The plain and the weighted sum, on given codes."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lsh_cases import (
    assert_matches_reference,
    assert_unchanged,
    in_any_layout,
    make_sums,
    random_codes,
)
from tensors import DTYPES, NARROW
from versions import zip_equal

import warpgather as wg
from warpgather._accuracy import TOLERANCES, relative_error


def small_sums(device, dtype=torch.float32, capacity=16, **channels):
    return make_sums(device, dtype, *random_codes(capacity), capacity, **channels)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "capacity", [1, 2, 512, 1000, *(2**bits for bits in (10, 11, 12, 13, 14, 20, 30, 31))]
)
def test_capacities(backend, dtype, capacity):
    codes = random_codes(capacity, queries=150, keys=131, hashes=5, distinct=60)
    assert_matches_reference(make_sums(backend, dtype, *codes, capacity).masked())


def test_no_capacity_admits_every_code_that_is_not_negative(backend):
    sums = small_sums(backend, capacity=2**31)
    assert_matches_reference(sums, sums.but(capacity=None).results())


@pytest.mark.parametrize("bit", range(31))
def test_codes_that_differ_in_one_bit_do_not_collide(backend, bit):
    codes = [codes << bit for codes in random_codes(2, hashes=3)]
    assert_matches_reference(make_sums(backend, torch.float32, *codes, None))


@pytest.mark.sanitize
@pytest.mark.parametrize("capacity", [1, 16, 1000, 2**13, 2**20, None])
def test_codes_out_of_range_collide_with_nothing(backend, capacity):
    sums = small_sums(backend, capacity=capacity or 16).but(capacity=capacity)
    outside = [-1, -(2**31), -(2**16)]
    outside += [capacity, capacity + 2**16, 2**31 - 1] if capacity else []
    outside = torch.tensor(outside, dtype=torch.int32, device=backend)
    for codes in (sums.query_codes, sums.key_codes):
        codes[:, : len(outside)] = outside[:, None]
        codes[:, -len(outside) :, 1] = outside
    sums.value[:, : len(outside)] = math.nan
    results = sums.results()
    assert not any(result[:, : len(outside)].any() for result in results)
    assert_matches_reference(sums, results)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("weights", "channels"), [(1, 1), (3, 71), (30, 3), (71, 128), (128, 30), (1025, 1), (2, 1025)]
)
def test_channels(backend, dtype, weights, channels):
    assert_matches_reference(small_sums(backend, dtype, weights=weights, channels=channels))


@pytest.mark.parametrize("dtypes", list(itertools.product(NARROW, repeat=3)), ids=str)
def test_any_mix_of_narrow_dtypes(backend, dtypes):
    assert_matches_reference(small_sums(backend, dtypes))


def test_1003_tokens_48_channels_and_33_hashes(backend):
    codes = random_codes(512, batch=1, queries=1003, keys=1003, hashes=33, distinct=400)
    assert_matches_reference(make_sums(backend, torch.float32, *codes, 512, channels=48))


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_empty_axes(backend, sizes):
    assert_matches_reference(make_sums(backend, torch.float32, *random_codes(**sizes), 16))


@pytest.mark.parametrize("sizes", [{"weights": 0}, {"channels": 0}], ids=str)
def test_no_channels(backend, sizes):
    assert_matches_reference(small_sums(backend, **sizes))


@pytest.mark.parametrize("narrow", ["query_weight", "key_weight", "value"])
def test_gradients_have_the_precision_of_their_own_dtypes(device, narrow):
    codes = [one.to(device) for one in random_codes(16)]
    tokens = {"query_weight": codes[0], "key_weight": codes[1], "value": codes[1]}
    given = {name: torch.randn(*like.shape[:2], 24, device=device) for name, like in tokens.items()}
    given[narrow] = given[narrow].bfloat16()
    present = torch.rand(codes[1].shape[:2], device=device) < 0.8
    given["key_weight"][~present] = given["value"][~present] = math.nan
    gradient = torch.randn_like(given["query_weight"], dtype=torch.bfloat16)

    def gradients(package, tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        sums = package.weighted_cumulation(*codes, *leaves, key_mask=present)
        return torch.autograd.grad(sums, leaves, gradient.to(sums.dtype))

    wanted = gradients(wg.reference.lsh, [tensor.double() for tensor in given.values()])
    for got, want in zip_equal(gradients(wg.lsh, given.values()), wanted):
        assert relative_error(got, want) <= TOLERANCES[got.dtype]


def test_one_row_shared_by_all_tokens(backend):
    sums = small_sums(backend).masked().each(lambda tensor: tensor.nan_to_num(1))
    names = ("query_weight", "key_codes", "value")
    tensors = sums.tensors()
    sums = sums.but(**{name: tensors[name][:1, :1].expand_as(tensors[name]) for name in names})
    assert_matches_reference(sums)


@settings(max_examples=40)
@given(data=st.data())
def test_any_shape_dtype_and_layout(backend, data):
    capacity = data.draw(st.sampled_from([1, 7, 512, 5000, 2**17, 2**31]))
    limits = {"batch": 3, "queries": 150, "keys": 150, "hashes": 20}
    sizes = {name: data.draw(st.integers(1, limit)) for name, limit in limits.items()}
    codes = random_codes(capacity, distinct=data.draw(st.integers(2, 40)), **sizes)
    dtypes = data.draw(st.sampled_from(DTYPES) | st.tuples(*[st.sampled_from(NARROW)] * 3))
    channels = {name: data.draw(st.integers(1, 80)) for name in ("weights", "channels")}
    sums = make_sums(backend, dtypes, *codes, capacity, **channels)
    sums = sums.masked() if data.draw(st.booleans()) else sums
    given_sums = sums.each(lambda tensor: in_any_layout(data, tensor))
    assert_matches_reference(sums, given_sums.results())
    assert_unchanged(given_sums, sums)
