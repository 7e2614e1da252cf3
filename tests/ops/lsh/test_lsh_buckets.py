"""Buckets of every size and long sequences, which decide the kernels' paths."""

import functools

import pytest
import torch
from backends import override_cuda
from lsh_cases import (
    assert_matches_reference,
    codes_of_buckets,
    make_case,
    make_case_with_codes,
    make_sums,
    random_codes,
)
from tensors import assert_same_bits

SANITIZE = pytest.mark.sanitize
# (queries, keys) of each bucket.
BUCKETS = {
    **{str(size): [(size, size)] * max(200 // size, 2) for size in (1, 8, 17, 64, 100, 300)},
    "thousands": [(2100, 2500)],
    "few queries": [(2, 1000), (3, 2)],
    "few keys": [(1000, 2), (2, 3)],
    "mixed": [
        *[(size, size) for size in (1, 8, 17, 64, 100, 300)],
        *[(2, 1000), (1000, 2), (0, 40), (40, 0), (16, 33), (65, 15), (1, 70), (129, 1)],
    ],
}
TOKENS = [
    (4095, 300),
    (300, 4095),
    (4096, 300),
    (300, 4096),
    pytest.param(4097, 4100, marks=SANITIZE),
    (9000, 300),
    pytest.param(300, 9000, marks=SANITIZE),
    pytest.param(20_000, 100, marks=SANITIZE),
    (100, 20_000),
]


def solved_once(make):
    """The reference takes far longer than the kernels, so the backends share its results."""

    @functools.lru_cache(maxsize=None)
    def solved(*arguments):
        torch.manual_seed(0)
        case = make(*arguments)
        return case, case.expected()

    def check(device, *arguments):
        case, expected = solved(*arguments)
        assert_matches_reference(case.to(device), expected=expected)

    return check


@solved_once
def check_attention_on_buckets(name, dtype, channels, value_channels):
    sizes = {"code_bits": 9, "channels": channels, "value_channels": value_channels}
    return make_case_with_codes("cpu", dtype, *codes_of_buckets(BUCKETS[name]), **sizes)


@solved_once
def check_sums_on_buckets(name, dtype, weights, channels):
    codes = codes_of_buckets(BUCKETS[name])
    return make_sums("cpu", dtype, *codes, 512, weights=weights, channels=channels)


@solved_once
def check_long_attention(queries, keys, dtype, code_bits):
    sizes = {"batch": 1, "queries": queries, "keys": keys, "hashes": 2, "distinct": 300}
    options = {"code_bits": code_bits, "channels": 64 if code_bits > 16 else 32}
    codes = random_codes(2**code_bits, **sizes)
    return make_case_with_codes("cpu", dtype, *codes, value_channels=8, **options).masked()


@solved_once
def check_long_sums(queries, keys, capacity):
    codes = random_codes(capacity, batch=1, queries=queries, keys=keys, hashes=3, distinct=3000)
    return make_sums("cpu", torch.float32, *codes, capacity, weights=5, channels=8).masked()


@solved_once
def check_both_sides_long(dtype):
    sizes = {"queries": 8200, "keys": 9000, "channels": 8, "value_channels": 8}
    return make_case("cpu", dtype, batch=(1,), num_hashes=2, code_bits=9, **sizes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [name for name in BUCKETS if name != "mixed"])
def test_bucket_sizes(backend, name, dtype):
    check_attention_on_buckets(backend, name, dtype, 64, 64)
    check_sums_on_buckets(backend, name, dtype, 64, 64)


@pytest.mark.parametrize(
    ("dtype", "channels", "value_channels"),
    [
        pytest.param(torch.float32, 64, 64, marks=SANITIZE),
        pytest.param(torch.float32, 32, 3, marks=SANITIZE),
        (torch.float32, 128, 71),
        pytest.param(torch.bfloat16, 64, 64, marks=SANITIZE),
        pytest.param(torch.bfloat16, 128, 71, marks=SANITIZE),
        (torch.bfloat16, 32, 32),
        (torch.float16, 64, 64),
        pytest.param(torch.float16, 32, 130, marks=SANITIZE),
        (torch.float16, 256, 16),
        pytest.param(torch.float64, 32, 30, marks=SANITIZE),
    ],
    ids=str,
)
def test_buckets_of_all_sizes_at_once(backend, dtype, channels, value_channels):
    check_attention_on_buckets(backend, "mixed", dtype, channels, value_channels)
    check_sums_on_buckets(backend, "mixed", dtype, value_channels, channels - 1)


@pytest.mark.parametrize(("dtype", "code_bits"), [(torch.bfloat16, 9), (torch.float32, 20)])
@pytest.mark.parametrize(("queries", "keys"), TOKENS)
def test_long_attention(backend, queries, keys, dtype, code_bits):
    check_long_attention(backend, queries, keys, dtype, code_bits)


@pytest.mark.parametrize("capacity", [1, 512, 1000, 2**11, 2**12, 2**13, 2**14, 2**30])
@pytest.mark.parametrize(
    ("queries", "keys"), [pytest.param(100, 4097, marks=SANITIZE), (9000, 100), (50, 20_000)]
)
def test_long_sums(backend, queries, keys, capacity):
    check_long_sums(backend, queries, keys, capacity)


def test_both_sides_span_several_chunks(backend):
    check_both_sides_long(backend, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("capacity_bits", [9, 20])
def test_results_repeat_bit_for_bit(backend, dtype, capacity_bits):
    """On the CPU with any number of threads. Only a GPU's gradients need deterministic mode."""
    buckets = [*BUCKETS["mixed"], (3000, 3000)]
    codes = [side.repeat(3, 1, 1) for side in codes_of_buckets(buckets)]
    sizes = {"code_bits": capacity_bits, "channels": 64, "value_channels": 16}
    case = make_case_with_codes(backend, dtype, *codes, **sizes)
    sums = make_sums(backend, dtype, *codes, 2**capacity_bits, weights=16, channels=16)
    runs = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        always = [case.forward(), *sums.results()]
        torch.use_deterministic_algorithms(backend.type == "cuda")
        runs.append([*always, *case.results()])
        torch.use_deterministic_algorithms(False)
    for run in runs[1:]:
        assert_same_bits(run, runs[0])


@pytest.mark.parametrize("kilobytes", [pytest.param(64, marks=SANITIZE), 99, 163])
def test_the_plans_for_gpus_with_less_shared_memory(gpu, kilobytes, request):
    override_cuda(request, lsh_shared_bytes=kilobytes * 1024)
    check_attention_on_buckets(gpu, "mixed", torch.float32, 64, 64)
    check_attention_on_buckets(gpu, "mixed", torch.float64, 32, 30)
    # Turing has room for the counters of 8064 buckets.
    for capacity in (512, 2**11, 2**12, 8064, 8065, 2**13):
        check_long_sums(gpu, 100, 4097, capacity)
