"""Streams, graphs, other GPUs and memory."""

import pytest
import torch
from backends import launched_kernels, override_cuda
from msda_cases import LEVELS, assert_matches_reference, make_case, make_geometric_case
from tensors import bytes_beyond_results

from benchmarks import workloads


def test_work_is_queued_on_the_current_stream(gpu_backend):
    case = make_case(gpu_backend, torch.bfloat16)
    late = case.but(value=torch.zeros_like(case.value))
    late.results()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during the wait, and read zeros.
        torch.cuda._sleep(200_000_000)
        late.value.copy_(case.value)
        results = late.results()
    torch.cuda.synchronize()
    assert_matches_reference(case, results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shapes", [LEVELS, [(2, 3)] * 40], ids=["few levels", "many levels"])
@pytest.mark.parametrize("where", ["list", "cpu", "cuda"])
def test_a_captured_graph_replays_on_new_inputs(gpu_backend, dtype, shapes, where):
    case, later = (make_case(gpu_backend, dtype, shapes=shapes) for _ in range(2))
    if where != "list":
        case = case.but(shapes=torch.tensor(shapes, device=where))
    case.results()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.results()
    for field in ("value", "locations", "weights", "grad_output"):
        getattr(case, field).copy_(getattr(later, field))
    graph.replay()
    graph.replay()
    assert_matches_reference(later, results)


@pytest.mark.parametrize(
    "make",
    [
        lambda gpu: make_case(gpu, torch.bfloat16, points=[3, 6, 3], softmax=True, queries=3000),
        lambda gpu: make_case(gpu, mode="discrete"),
        lambda gpu: make_geometric_case(gpu, queries=300),
    ],
    ids=["points and softmax", "discrete", "geometric"],
)
def test_variants_are_captured_on_a_side_stream(gpu_backend, make):
    case, later = make(gpu_backend), make(gpu_backend)
    case = case.but(value=case.value.transpose(1, 3).contiguous().transpose(1, 3))
    case.results()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        results = case.results()
    for field in ("value", "locations", "weights", "grad_output"):
        getattr(case, field).copy_(getattr(later, field))
    graph.replay()
    assert_matches_reference(later, results)


@pytest.mark.parametrize(
    ("workload", "dtype", "kernel"),
    [
        ("dino_encoder", torch.bfloat16, "patches_kernel"),
        ("dino_encoder", torch.float32, "scatter_kernel"),
        ("bevformer_cross", torch.float32, "sort_queries_kernel"),
        ("maptr_decoder", torch.bfloat16, "bins_kernel"),
        ("rtdetr_decoder", torch.bfloat16, "band_kernel"),
    ],
    ids=str,
)
def test_the_cost_model_picks_the_scatter_that_is_far_the_fastest(gpu, workload, dtype, kernel):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the model was fitted on architecture 9.0")
    batch, shapes, queries, points, _, heads, channels = workloads.msda_sizes(workload)
    queries = queries or sum(height * width for height, width in shapes)
    sizes = {"batch": batch, "queries": queries, "heads": heads, "channels": channels}
    case = make_case(gpu, dtype, shapes=shapes, points=points, **sizes)
    assert f"::{kernel}" in launched_kernels(case.results)


def test_a_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_matches_reference(make_case("cuda:1"))
    assert torch.cuda.current_device() == 0
    with pytest.raises(
        RuntimeError, match="weights must be on cuda:1 like value, but is on cuda:0"
    ):
        make_case("cuda:1").but(weights=make_case(gpu).weights).forward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_memory_is_the_results_and_a_float32_sum(gpu, dtype, request):
    override_cuda(request, "atomic")
    case = make_case(gpu, dtype, shapes=[(40, 50)], queries=2000)
    assert bytes_beyond_results(lambda: [case.forward()]) == 0
    sums = 0 if dtype == torch.float32 else 4 * case.value.numel()
    order = 4 * 2000
    assert sums <= bytes_beyond_results(case.results) <= sums + order + 1024


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("queries", [300, 2049, 30_000])
@pytest.mark.parametrize("side", [40, 156, 300])
def test_memory_beyond_the_results(gpu, dtype, deterministic, queries, side):
    shapes = [(side >> level, side >> level) for level in range(4)]
    case = make_case(gpu, dtype, shapes=shapes, queries=queries)
    torch.use_deterministic_algorithms(deterministic)
    assert bytes_beyond_results(lambda: [case.forward()]) == 0
    most = 4 * case.value.numel() + case.value.nbytes + 24 * case.weights.numel()
    assert bytes_beyond_results(case.results) <= most
