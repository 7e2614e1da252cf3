from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends import launched_kernels, override_cuda
from msda_cases import assert_matches_reference, make_case
from tensors import assert_same_bits, bytes_beyond_results
from versions import zip_equal

from warpgather._accuracy import output_and_gradients


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("sizes", "starts"),
    [
        ({"batch": 1, "heads": 1, "queries": 900}, None),
        ({"batch": 1, "heads": 5, "queries": 400}, None),
        ({"batch": 7, "heads": 3, "queries": 20}, None),
        ({"batch": 3, "heads": 8, "queries": 700, "points": 2}, None),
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


# Between them, every way to sort: each size of chunk, several chunks, and the global sort.
SORTED_SIZES = {
    "short chunk": {"queries": 300},
    "2048 samples": {"queries": 512},
    "4096 samples": {"queries": 1024},
    "6144 samples": {"queries": 1536},
    "8192 samples": {"queries": 2048},
    "two uneven chunks": {"queries": 8193, "points": 1},
    "three chunks": {"queries": 2500, "points": 7},
    "large map": {"queries": 2100, "shapes": [(190, 181), (5, 7), (2, 3)], "channels": 4},
    "most cells of a chunk": {"queries": 50, "shapes": [(1, 262_142)], "channels": 1},
    "one pixel more": {"queries": 50, "shapes": [(262_143, 1)], "channels": 1},
}


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("sizes", SORTED_SIZES)
def test_deterministic_mode_repeats_every_bit_on_cuda(gpu, dtype, sizes):
    case = make_case(gpu, dtype, heads=2, **SORTED_SIZES[sizes])
    if len(case.shapes) == 1:
        # Few bits, so that float32 coordinates are exact on so long a map.
        case.locations.mul_(16).round_().div_(16)
    torch.use_deterministic_algorithms(True)
    first = case.results()
    assert_matches_reference(case, first)
    assert_same_bits(case.results(), first)


@pytest.mark.sanitize
@pytest.mark.parametrize("queries", [512, 1024, 1536, 2048])
def test_discrete_samples_in_deterministic_mode_with_each_size_of_chunk(device, queries):
    torch.use_deterministic_algorithms(True)
    assert_matches_reference(make_case(device, heads=2, queries=queries, mode="discrete"))


@pytest.mark.parametrize("pattern", ["one pixel", "all outside", "overlapping levels"])
def test_deterministic_mode_on_lopsided_inputs(gpu_backend, pattern):
    case = make_case(gpu_backend, queries=5000)
    if pattern == "overlapping levels":
        case = case.but(starts=[0, 3, 5])
    else:
        case.locations.fill_(0.4 if pattern == "one pixel" else 3)
    torch.use_deterministic_algorithms(True)
    first = case.results()
    assert_matches_reference(case, first)
    assert_same_bits(case.results(), first)


@pytest.mark.parametrize(
    "sizes",
    [
        {"shapes": [(200, 200)] * 4, "queries": 2100, "channels": 2},
        {"shapes": [(4, 4)] * 4, "queries": 80_000, "channels": 2},
    ],
    ids=["too many cells", "too many samples"],
)
def test_a_batch_that_is_sorted_in_turns_has_the_bits_of_its_images_alone(gpu, sizes):
    case = make_case(gpu, batch=6, heads=5, **sizes)
    torch.use_deterministic_algorithms(True)
    grad_value = case.results()[1]
    fields = ("value", "locations", "weights", "grad_output")
    for image in range(6):
        alone = case.but(**{name: getattr(case, name)[image : image + 1] for name in fields})
        assert_same_bits([grad_value[image]], [alone.results()[1][0]])


def test_a_compiled_backward_follows_deterministic_mode(gpu):
    case = make_case(gpu, queries=4000)
    torch.compiler.reset()
    compiled = torch.compile(case.attend, fullgraph=True)
    output_and_gradients(compiled, case.inputs, case.grad_output)
    torch.use_deterministic_algorithms(True)
    assert_same_bits(output_and_gradients(compiled, case.inputs, case.grad_output), case.results())


def test_deterministic_mode_states_its_limit(gpu):
    case = make_case(gpu, shapes=[(1, 1)] * 256, pixels=2**22, batch=1, heads=1, channels=1)
    torch.use_deterministic_algorithms(True)
    assert_matches_reference(case)
    with pytest.raises(RuntimeError, match=r"1073741823 levels \* pixels, but got .* 1073741824"):
        case.but(shapes=torch.tensor(case.shapes, device=gpu)).results()


@pytest.mark.parametrize("gpu", ["cuda-sorted", "cuda-global"], indirect=True)
@pytest.mark.parametrize("with_starts", [False, True])
def test_its_workspace_grows_in_proportion_to_the_levels(gpu, with_starts):
    def workspace(levels):
        case = make_case(gpu, shapes=[(40, 50)] * levels, queries=300, heads=1, batch=1)
        starts = 2000 * torch.arange(levels, device=gpu) if with_starts else None
        case = case.but(shapes=torch.tensor(case.shapes, device=gpu), starts=starts)
        assert_matches_reference(case)
        return bytes_beyond_results(case.results)

    assert workspace(40) <= 10.5 * workspace(4)


@pytest.mark.parametrize(
    ("scatter", "kernel"),
    [
        ("atomic", "scatter_kernel"),
        ("ordered", "sort_queries_kernel"),
        ("bands", "band_kernel"),
        ("bins", "bins_kernel"),
        ("patches", "patches_kernel"),
        ("sorted", "chunk_sort_kernel"),
        ("global", "records_kernel"),
    ],
)
def test_a_forced_scatter_is_the_one_that_runs(gpu, request, scatter, kernel):
    override_cuda(request, scatter)
    if scatter == "patches" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs architecture 9.0")
    assert f"::{kernel}" in launched_kernels(make_case(gpu, torch.bfloat16, queries=600).results)


def test_calls_from_several_threads_at_once(device):
    cases = [make_case(device, queries=50 + 40 * index) for index in range(6)]
    with ThreadPoolExecutor(len(cases)) as pool:
        results = list(pool.map(lambda case: case.results(), cases))
    for case, found in zip_equal(cases, results):
        assert_matches_reference(case, found)
