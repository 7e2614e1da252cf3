"""How time and memory grow, and offsets past 2^31."""

import time

import pytest
import torch
from lsh_cases import assert_matches_reference, make_case
from tensors import require_memory
from versions import later

peak_bytes = later("benchmarks.memory", "peak_bytes", "2.10")


def one_bucket(device, dtype, tokens, code_bits=9):
    """Positive multiples of one vector share every code; powers of two round nothing."""
    sizes = {"queries": tokens, "keys": tokens, "channels": 32, "value_channels": 32}
    case = make_case(device, dtype, num_hashes=4, code_bits=code_bits, normalize=False, **sizes)
    scales = 2.0 ** torch.randint(-1, 2, (2, 2, tokens, 1))
    query, key = scales.to(case.query) * case.query[:, :1]
    return case.but(query=query, key=key)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("code_bits", [9, 30])
def test_20000_tokens_in_one_bucket(backend, dtype, code_bits):
    case = one_bucket(backend, dtype, 20_000, code_bits)
    wide = case.widened()
    query, key, value, grad = *wide.inputs, wide.grad_output
    # Every pair collides on every hash, so the sums factor.
    expected = [
        value.sum(1, keepdim=True).expand_as(grad),
        code_bits / 2 * grad @ (value.transpose(-1, -2) @ key),
        code_bits / 2 * value @ (grad.transpose(-1, -2) @ query),
        grad.sum(1, keepdim=True).expand_as(value),
    ]
    assert_matches_reference(case, expected=expected)


def least_time(case):
    """The least of several, which other work on the machine can only raise."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        case.results()[-1][0, 0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_bucket_takes_time_linear_in_the_tokens(device, dtype, deterministic):
    torch.set_num_threads(1)
    tokens = 8192 if device.type == "cuda" else 1024
    short, long = (one_bucket(device, dtype, count) for count in (tokens, 16 * tokens))
    torch.use_deterministic_algorithms(deterministic)
    # Halfway, as a power, between linear and quadratic.
    assert any(least_time(long) < 64 * least_time(short) for _ in range(3))


def test_memory_does_not_grow_with_the_number_of_buckets(device):
    sizes = {"queries": 1024, "keys": 1024, "channels": 64}
    cases = [make_case(device, code_bits=code_bits, **sizes) for code_bits in (10, 20, 30)]
    about_a_token_each, *sparse = (peak_bytes(case.results, device) for case in cases)
    assert about_a_token_each >= sum(result.nbytes for result in cases[0].results())
    assert max(sparse) <= 2 * about_a_token_each


def test_memory_is_linear_in_the_tokens(device):
    cases = [make_case(device, queries=n, keys=n, code_bits=9) for n in (2000, 20_000)]
    short, long = (peak_bytes(case.results, device) for case in cases)
    assert short < long <= 12 * short


@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": 4096, "channels": 256, "value_channels": 8},
        {"queries": 4096, "channels": 8, "value_channels": 256},
        {"queries": 16, "channels": 8, "value_channels": 8, "num_hashes": 256},
    ],
    ids=["vectors", "values", "codes"],
)
def test_an_entry_that_starts_past_2_to_the_31(gpu, sizes):
    require_memory(gpu, 60)
    sizes = {"batch": (1,), "keys": 4096, "num_hashes": 2, "code_bits": 9, **sizes}
    small = make_case(gpu, torch.bfloat16, **sizes).masked()

    def after_absent_entries(tensor):
        longer = tensor.new_zeros(2050, *tensor.shape[1:])
        longer[-1:] = tensor
        return longer

    widest = max(small.key.shape[2], small.value.shape[2], small.num_hashes)
    assert 2049 * 4096 * widest > 2**31
    results = small.each(after_absent_entries).results()
    assert not any(result[:2].any() or result[-3:-1].any() for result in results)
    assert_matches_reference(small, [result[-1:] for result in results])
