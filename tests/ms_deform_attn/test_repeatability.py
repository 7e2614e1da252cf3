from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msda_cases import assert_matches_reference, assert_same_bits, make_case


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("sizes", "starts"),
    [
        ({"batch": 1, "heads": 1, "queries": 900}, None),
        ({"batch": 1, "heads": 5, "queries": 400}, None),
        ({"batch": 7, "heads": 3, "queries": 20}, None),
        ({"batch": 1, "heads": 2, "queries": 400}, [0, 117, 152]),
        ({"batch": 1, "heads": 2, "queries": 400}, [0, 100, 110]),
    ],
)
def test_the_thread_count_changes_no_bit(cpu_backend, dtype, sizes, starts):
    case = make_case(cpu_backend, dtype, **sizes).but(starts=starts)
    torch.set_num_threads(1)
    serial = case.results()
    assert_matches_reference(case, serial)
    for threads in (2, 3, 8, 13):
        torch.set_num_threads(threads)
        assert_same_bits(case.results(), serial)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_all_but_the_value_gradient_repeat_on_cuda(gpu, dtype):
    case = make_case(gpu, dtype, queries=4000, heads=8)
    first, *later = (case.results() for _ in range(4))
    for results in later:
        assert_same_bits([results[0], *results[2:]], [first[0], *first[2:]])


def test_calls_from_several_threads_at_once(device):
    cases = [make_case(device, queries=50 + 40 * index) for index in range(6)]
    with ThreadPoolExecutor(len(cases)) as pool:
        results = list(pool.map(lambda case: case.results(), cases))
    for case, found in zip(cases, results, strict=True):
        assert_matches_reference(case, found)
