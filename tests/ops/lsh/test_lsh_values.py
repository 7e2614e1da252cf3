"""Values that are not finite, or at the edges of normalisation."""

import math

import pytest
import torch
from lsh_cases import (
    assert_matches_reference,
    codes_of_buckets,
    make_case,
    make_case_with_codes,
    make_sums,
)
from versions import zip_equal

from warpgather._accuracy import TOLERANCES, relative_error

SPECIALS = [math.nan, math.inf]
# A bucket for each way to take a product, each beside others that must stay clean.
BUCKETS = [(size, size) for size in (1, 3, 8, 17, 70, 300) for _ in range(3)]


def spoil_one_bucket_of_each_size(tensor, codes, special):
    """`codes` are those of the tensor's tokens, and so many of them share a bucket."""
    sizes = (codes[0] == codes[0].T).sum(0)
    for size in sizes.unique():
        tensor[0, int((sizes == size).nonzero()[0]), 2] = special


def assert_the_same_rows_are_spoilt(case):
    spoilt = []
    for got, want in zip_equal(case.results(), case.expected()):
        got, clean = got.cpu(), want.isfinite().all(-1)
        assert torch.equal(got.isfinite().all(-1), clean)
        assert relative_error(got[clean], want[clean]) <= TOLERANCES[got.dtype]
        spoilt.append(float((~clean).float().mean()))
    assert 0 < max(spoilt) < 0.4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("special", SPECIALS)
@pytest.mark.parametrize("name", ["query_weight", "key_weight", "value"])
def test_a_bad_row_reaches_only_the_sums_that_it_collides_with(backend, name, special, dtype):
    codes = codes_of_buckets(BUCKETS, hashes=1)
    sums = make_sums(backend, dtype, *codes, 512)
    spoil_one_bucket_of_each_size(getattr(sums, name), codes[name != "query_weight"], special)
    assert_the_same_rows_are_spoilt(sums)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("special", "normalize"), [(math.nan, True), (math.inf, False)])
@pytest.mark.parametrize("name", ["value", "grad_output"])
def test_a_bad_row_reaches_only_its_buckets_gradients(backend, name, special, normalize, dtype):
    codes = codes_of_buckets(BUCKETS, hashes=1)
    case = make_case_with_codes(backend, dtype, *codes, code_bits=9, normalize=normalize)
    spoil_one_bucket_of_each_size(getattr(case, name), codes[name == "value"], special)
    assert_the_same_rows_are_spoilt(case)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("name", ["query", "key"])
def test_a_nan_vector_falls_in_bucket_zero_and_spoils_only_gradients(backend, name, normalize):
    case = make_case(backend, queries=150, keys=150, num_hashes=2, normalize=normalize)
    getattr(case, name)[0, 5, 2] = math.nan
    assert case.forward().isfinite().all()
    assert_the_same_rows_are_spoilt(case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_queries_that_collide_with_nothing_get_zeros(backend, dtype):
    codes = codes_of_buckets([(20, 0), (0, 20), (9, 9)], hashes=1)
    case = make_case_with_codes(backend, dtype, *codes, code_bits=9)
    results = case.results()
    assert [int((result == 0).all(-1).sum()) for result in results] == [20] * 4
    assert_matches_reference(case, results)


@pytest.mark.parametrize("scale", [0, 1e-15])
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_vectors_shorter_than_the_epsilon_of_normalize(backend, name, scale):
    case = make_case(backend, torch.float64)
    getattr(case, name)[0] *= scale
    assert_matches_reference(case)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1e9), (torch.bfloat16, 1e-6), (torch.float16, 100)]
)
def test_the_scale_of_the_inputs_does_not_matter(backend, dtype, scale):
    case = make_case(backend, dtype)
    scaled = {name: scale * tensor for name, tensor in case.tensors().items() if name != "signs"}
    assert_matches_reference(case.but(**scaled))


def test_float16_sums_may_pass_its_range_before_they_are_normalised(backend):
    codes = codes_of_buckets([(300, 300)], hashes=1)
    case = make_case_with_codes(backend, torch.float16, *codes, code_bits=9)
    case = case.but(value=1000 * (case.value + 1), grad_output=100 * case.grad_output)
    assert case.value.float().sum(1).min() > torch.finfo(torch.float16).max
    assert_matches_reference(case)


def _row_errors(got, want):
    return (got.cpu().double() - want).norm(dim=-1) / want.norm(dim=-1)


@pytest.mark.parametrize("bucket", [(20, 30), (200, 300)], ids=str)
@pytest.mark.parametrize("name", ["query_weight", "key_weight", "value"])
def test_every_row_is_accurate_among_rows_of_any_size(backend, name, bucket):
    """Tensor cores work on float16 halves, whose range is far smaller."""
    codes = codes_of_buckets([bucket] * 4, hashes=1)
    case = make_sums(backend, torch.float32, *codes, 512, weights=70, channels=70)
    rows = getattr(case, name)
    case = case.but(**{name: rows * 10 ** (50 * torch.rand_like(rows[..., :1]) - 25)})
    errors = _row_errors(case.weighted(), case.expected()[1])
    assert errors.median() < 1e-6
    assert errors.max() < 1e-3  # One term can be nearly all of a sum, and its dot product near 0.


@pytest.mark.parametrize("bucket", [(20, 30), (200, 300)], ids=str)
def test_an_infinite_value_leaves_the_other_channels_right(backend, bucket):
    case = make_sums(backend, torch.float32, *codes_of_buckets([bucket]), 512)
    expected = case.expected()
    case.value[0, 3, 0] = math.inf
    for got, want in zip_equal(case.results(), expected):
        assert not got[..., 0].isfinite().any()
        assert _row_errors(got[..., 1:], want[..., 1:]).max() < 2e-5
