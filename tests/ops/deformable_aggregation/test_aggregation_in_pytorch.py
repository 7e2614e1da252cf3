"""Autograd, tracing, streams and graphs."""

import io
import itertools

import pytest
import torch
from aggregation_cases import CAMERAS, INPUTS, assert_matches_reference, make_case
from tensors import assert_same_bits
from versions import later, skip_before, zip_equal

import warpgather as wg
from warpgather._backend.libraries import ops

CompileCounterWithBackend = later("torch._dynamo.testing", "CompileCounterWithBackend")


def test_gradcheck(backend):
    sizes = {"anchors": 2, "points": 3, "groups": 2, "group_channels": 2}
    case = make_case(backend, torch.float64, shapes=[[(3, 4), (2, 2)], [(2, 3), (1, 2)]], **sizes)
    assert torch.autograd.gradcheck(case.aggregate, [t.requires_grad_() for t in case.inputs])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "wanted", [*itertools.combinations(range(3), 2), (0,), (1,), (2,)], ids=str
)
def test_some_gradients_alone(backend, wanted):
    case = make_case(backend, torch.bfloat16)
    gradients = case.results()[1:]
    leaves = [case.inputs[index].requires_grad_() for index in wanted]
    found = torch.autograd.grad(case.forward(), leaves, case.grad_output)
    assert_same_bits(found, [gradients[index] for index in wanted])


def test_the_gradient_of_a_sum(device):
    case = make_case(device)
    leaves = [tensor.clone().requires_grad_() for tensor in case.inputs]
    output = case.aggregate(*leaves)
    output.sum().backward()
    results = [output.detach(), *(leaf.grad for leaf in leaves)]
    assert_matches_reference(case.but(grad_output=torch.ones_like(output)), results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_autocast_and_inference_mode_change_nothing(device, dtype):
    case = make_case(device, dtype)
    with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
        output = case.forward()
    assert_same_bits([output], [case.forward()])


@pytest.mark.parametrize("as_lists", [False, True])
def test_opcheck(device, as_lists):
    case = make_case(device, torch.bfloat16)
    shapes, starts = torch.tensor(CAMERAS, device=device), torch.arange(6).view(3, 2)
    lists = (None, None, shapes.flatten().tolist(), starts.flatten().tolist())
    geometry = lists if as_lists else (shapes, starts, None, None)
    leaves = [tensor.clone().requires_grad_() for tensor in case.inputs]
    flags = (True, False, True, False)
    for operator, arguments in [
        (ops.deformable_aggregation, (*leaves, *geometry)),
        (ops._deformable_aggregation_forward, (*case.inputs, *geometry)),
        (
            ops._deformable_aggregation_gradients,
            (case.grad_output, *case.inputs, *geometry, *flags),
        ),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_the_schema_that_stored_programs_name_only_gains_defaults():
    assert str(ops.deformable_aggregation.default._schema) == (
        "warpgather::deformable_aggregation(Tensor features, Tensor locations, Tensor weights, "
        "Tensor? spatial_shapes, Tensor? start_index, SymInt[]? shape_list, "
        "SymInt[]? start_list) -> Tensor"
    )


class Formatted(torch.nn.Module):
    def forward(self, locations, weights, fine, coarse):
        features, shapes, starts = wg.feature_maps_format([fine, coarse])
        return wg.deformable_aggregation(features, shapes, locations, weights, start_index=starts)


class FromSizes(torch.nn.Module):
    def forward(self, locations, weights, fine, coarse):
        features = (
            torch.cat([fine.flatten(3), coarse.flatten(3)], 3).transpose(-1, -2).flatten(1, 2)
        )
        shapes = [[fine.shape[3:], coarse.shape[3:]]] * 3
        return wg.deformable_aggregation(features, shapes, locations, weights)


def two_cases(device):
    return (
        make_case(device, shapes=[[(9, 13), (5, 7)]] * 3, batch=6, anchors=11, points=12),
        make_case(device, shapes=[[(14, 8), (6, 10)]] * 3, batch=7, anchors=17, points=12),
    )


def arguments_of(case, features, locations, weights):
    [maps] = wg.feature_maps_format([features, torch.tensor(case.shapes), None], inverse=True)
    return locations, weights, *(tensor.contiguous() for tensor in maps)


def assert_module_matches(module, case):
    assert_matches_reference(case, case.results(lambda *i: module(*arguments_of(case, *i))))


@pytest.mark.parametrize("module", [Formatted, FromSizes])
def test_compiles_once_for_all_sizes(device, module):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(module(), fullgraph=True, dynamic=True, backend=counter)
    for case in two_cases(device):
        assert_module_matches(compiled, case)
    if module is Formatted:
        skip_before("2.7")  # Before that, `torch.full` may fix a size.
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("module", [Formatted, FromSizes])
def test_an_exported_program_is_saved_loaded_and_takes_other_sizes(device, module, strict):
    first, second = two_cases(device)
    samples, maps = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in [(0, 1), (0, 3, 4)])
    program = torch.export.export(
        module(),
        arguments_of(first, *first.inputs),
        dynamic_shapes=[samples, samples, maps, maps],
        strict=strict,
    )
    assert ops.deformable_aggregation.default in [node.target for node in program.graph.nodes]
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    assert_module_matches(torch.export.load(file).module(), second)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("module", [Formatted, FromSizes])
def test_a_trace_bakes_nothing_in(device, module):
    trace = pytest.importorskip("torch.jit._trace").trace
    first, second = two_cases(device)
    assert_module_matches(trace(module(), arguments_of(first, *first.inputs)), second)


def test_meta_tensors_get_a_shape():
    output = make_case("meta", torch.bfloat16).forward()
    assert (output.shape, output.dtype, output.is_meta) == ((2, 7, 64), torch.bfloat16, True)


def test_a_device_without_a_kernel_uses_the_reference(lazy_device):
    case = make_case("cpu")
    with pytest.warns(UserWarning, match="no deformable_aggregation kernel for lazy tensors"):
        output = case.aggregate(*(tensor.to(lazy_device) for tensor in case.inputs))
    torch.testing.assert_close(output.cpu(), case.forward(), rtol=1e-4, atol=1e-4)


def test_work_is_queued_on_the_current_stream(gpu_backend):
    case = make_case(gpu_backend)
    late = case.but(**{name: torch.zeros_like(getattr(case, name)) for name in INPUTS})
    late.results()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during the wait, and read zeros.
        torch.cuda._sleep(200_000_000)
        for target, source in zip_equal(late.inputs, case.inputs):
            target.copy_(source)
        results = late.results()
    torch.cuda.synchronize()
    assert_matches_reference(case, results)


@pytest.mark.parametrize("module", [Formatted, FromSizes])
def test_a_captured_graph_replays_on_new_inputs(gpu_backend, module):
    case, later = (two_cases(gpu_backend)[0] for _ in range(2))

    def results():
        return case.results(lambda *inputs: module()(*arguments_of(case, *inputs)))

    results()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = results()
    for field in (*INPUTS, "grad_output"):
        getattr(case, field).copy_(getattr(later, field))
    graph.replay()
    graph.replay()
    assert_matches_reference(later, captured)


def test_a_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_matches_reference(make_case("cuda:1"))
    assert torch.cuda.current_device() == 0
