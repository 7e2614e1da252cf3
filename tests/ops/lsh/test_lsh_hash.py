"""The codes, bit for bit, and the random numbers behind them."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lsh_cases import make_case, signs_shape
from tensors import DTYPES, NARROW, assert_same_bits, in_memory_order, misaligned
from versions import zip_equal

import warpgather as wg
from warpgather.reference.lsh import _hadamard


def hash_case(device, dtype=torch.float32, width=32, **options):
    return make_case(device, dtype, channels=width, width=width, value_channels=4, **options)


def assert_same_codes(case, found=None):
    found = case.codes() if found is None else found
    for got, want in zip_equal(found, case.to("cpu").codes(wg.reference)):
        assert (got.dtype, got.device) == (torch.int32, case.query.device)
        assert torch.equal(got.cpu(), want)


@pytest.mark.parametrize("package", [wg, wg.reference], ids=["kernel", "reference"])
def test_the_known_answer(backend, package):
    step, part, i = torch.arange(3).view(3, 1, 1), torch.arange(2).view(2, 1), torch.arange(32)
    signs = torch.where((i * (step + 2) + 3 * part + i // 5) % 7 < 3, -1, 1)[None].to(backend)
    vector = (torch.arange(32.0, device=backend).square() % 11 - 5).view(1, 1, 32)
    found = package.lsh.fast_hash(vector, vector, num_hashes=4, code_bits=9, signs=signs)
    assert [codes.tolist() for codes in found] == [[[[6, 143, 85, 443]]]] * 2


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [2**power for power in (*range(13), 14)])
def test_widths(backend, width):
    """With enough hashes to use every coordinate, and to start a second part."""
    code_bits = min(width, 9)
    sizes = {"queries": 19, "keys": 3, "num_hashes": width // code_bits + 1}
    assert_same_codes(hash_case(backend, width=width, code_bits=code_bits, **sizes).masked())


@pytest.mark.parametrize("width", [32, 64, 256])
@pytest.mark.parametrize("num_hashes", [1, 3, 16, 17, 33, 64])
def test_every_code_length(backend, width, num_hashes):
    for code_bits in range(1, 31):
        sizes = {"batch": (1,), "queries": 3, "keys": 2, "num_hashes": num_hashes}
        assert_same_codes(hash_case(backend, width=width, code_bits=code_bits, **sizes))


@pytest.mark.parametrize("width", [8, 32, 64, 128, 512, 2048])
def test_the_order_of_additions(backend, width):
    """Rotated, these vectors are zero but for rounding on all coordinates but one."""
    sizes = {"queries": 1, "keys": 1100, "code_bits": 8, "num_hashes": width // 8}
    case = hash_case("cpu", width=width, **sizes)
    vectors = 1e-7 * torch.randn(case.key.shape, dtype=torch.float64)
    vectors[..., 0] += 1 + torch.rand(2, 1100)
    for signs in reversed(case.signs.unbind(1)):
        vectors = _hadamard(vectors) * signs
    case = case.but(key=vectors.float())
    unrounded = case.key.double()
    for signs in case.signs.unbind(1):
        unrounded = _hadamard(unrounded * signs)
    second_bits = case.codes(wg.reference)[1] & 2 != 0
    assert (second_bits != (unrounded[..., 1::8] > 0)).any()
    assert_same_codes(case.to(backend))


@pytest.mark.parametrize("dtypes", [*itertools.product(NARROW, repeat=2), [torch.float64] * 2])
def test_dtypes(backend, dtypes):
    assert_same_codes(hash_case(backend, (*dtypes, dtypes[0]), width=64))


@pytest.mark.parametrize("special", [0.0, -0.0, math.nan, math.inf, 3e38, 1e-42])
def test_special_values(backend, special):
    case = hash_case(backend)
    case.query[:, 3], case.key[:, 5, 7] = special, special
    assert_same_codes(case)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(
    ("width", "code_bits", "num_hashes"), [(32, 9, 11), (64, 30, 3), (64, 1, 65), (128, 13, 20)]
)
def test_many_tokens_of_every_kind(backend, width, code_bits, num_hashes, dtype):
    """On CUDA so many go through a matrix product, which alone would round differently."""
    sizes = {"queries": 901, "keys": 131, "code_bits": code_bits, "num_hashes": num_hashes}
    case = hash_case("cpu", width=width, **sizes).masked()
    query, key = case.query.clone(), case.key.clone()
    query[:, :width] = torch.eye(width)
    query[:, 130:160] = query[:, 130:160].sign()
    query[:, 160:] *= torch.logspace(-44, 38, 741)[:, None]
    key[:, :60] *= torch.logspace(-12, 4, width)
    for index, special in enumerate([0.0, -0.0, math.nan, math.inf, 3e38, 1e-42]):
        key[:, 60 + index], key[:, 70 + index, 7] = special, special
    assert_same_codes(case.but(query=query.to(dtype), key=key.to(dtype)).to(backend))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("width", [32, 64, 128])
def test_millions_of_bits(gpu, width, dtype):
    """Some of them are within rounding of zero."""
    case = hash_case(gpu, dtype, width, queries=20000, keys=99, num_hashes=64, code_bits=9)
    moved = case.but(query=in_memory_order(case.query, (1, 0, 2), 4))
    for got, again, want in zip_equal(case.codes(), moved.codes(), case.codes(wg.reference)):
        assert torch.equal(got, want)
        assert torch.equal(again, want)


def test_zero_nan_and_absent_tokens_get_code_zero(backend):
    case = hash_case(backend).but(query_mask=(torch.arange(37, device=backend) != 2).repeat(2, 1))
    case.query[:, 0], case.query[:, 1, 9] = 0, math.nan
    codes = case.codes()[0]
    assert not codes[:, :3].any()
    assert codes[:, 3:].any(-1).all()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8, torch.int64, torch.uint8, torch.bool])
def test_signs_of_any_dtype_count_as_plus_only_where_positive(backend, dtype):
    case = hash_case(backend)
    sizes = torch.randint(3, case.signs.shape, device=backend) * (1 if dtype.is_signed else 0)
    signs = torch.where(case.signs > 0, 1 + sizes, -sizes).to(dtype)
    assert_same_codes(case, case.but(signs=signs).codes())


def generator_state(device):
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ({"channels": 64}, (2, 3, 2, 64)),
        ({"channels": 5, "batch": (2, 3)}, (6, 3, 3, 32)),
        ({"channels": 71}, (2, 3, 1, 128)),
    ],
)
def test_the_generator_is_used_exactly_once(device, sizes, shape):
    case = make_case(device, code_bits=9, **sizes)
    torch.use_deterministic_algorithms(True)
    calls = [lambda case: case.results(), lambda case: [case.forward()]]
    calls += [lambda case: [case.attend(*case.inputs, package=wg.reference)]]
    if sizes["channels"] == 64:
        calls += [lambda case: case.codes()]
    for call in calls:
        torch.manual_seed(7)
        signs = 2 * torch.randint(0, 2, shape, dtype=torch.int32, device=device) - 1
        after_one_draw = generator_state(device)
        given_signs = call(case.but(signs=signs))
        assert torch.equal(generator_state(device), after_one_draw)
        torch.manual_seed(7)
        assert_same_bits(call(case.but(signs=None)), given_signs)
        assert torch.equal(generator_state(device), after_one_draw)


def test_the_defaults_are_64_hashes_of_9_bits(device):
    case = hash_case(device, num_hashes=64, code_bits=9)
    assert case.signs.shape == signs_shape(2, 32, 64, 9) == (2, 3, 22, 32)
    assert_same_codes(case, wg.lsh.fast_hash(case.query, case.key, signs=case.signs))
    assert_same_bits([wg.lsh_attention(*case.inputs, signs=case.signs)], [case.forward()])


@pytest.mark.parametrize("sizes", [{"batch": (0,)}, {"queries": 0}, {"keys": 0}], ids=str)
def test_empty_axes(backend, sizes):
    assert_same_codes(hash_case(backend, **sizes))


@settings(max_examples=40)
@given(data=st.data())
def test_any_shape_dtype_and_layout(backend, data):
    width = 2 ** data.draw(st.integers(0, 8))
    case = hash_case(
        backend,
        data.draw(st.sampled_from(DTYPES)),
        width,
        batch=(data.draw(st.integers(1, 3)),),
        queries=data.draw(st.integers(1, 140)),
        keys=data.draw(st.integers(1, 40)),
        num_hashes=data.draw(st.integers(1, 40)),
        code_bits=data.draw(st.integers(1, min(width, 30))),
    )
    case = case.masked() if data.draw(st.booleans()) else case
    order, padding = data.draw(st.permutations(range(3))), data.draw(st.integers(0, 3))
    moved = case.but(
        query=in_memory_order(case.query, order, padding),
        key=misaligned(case.key),
        signs=case.signs.transpose(-1, -2).contiguous().transpose(-1, -2),
    )
    assert_same_codes(case, moved.codes())
