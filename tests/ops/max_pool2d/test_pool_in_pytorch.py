"""Autograd, tracing, streams and graphs."""

import io

import pytest
import torch
import torch.nn.functional as F
from pool_cases import LAYOUTS, assert_identical, awkward, exact_gradient, name
from versions import later, zip_equal

import warpgather as wg
from warpgather._backend.libraries import ops

CompileCounterWithBackend = later("torch._dynamo.testing", "CompileCounterWithBackend")


each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=name)


def assert_trains_like(ours, theirs, input):
    """Theirs runs on the CPU: channels-last on CUDA, it gives a window of -inf the index 0."""
    results = []
    for layer, device in ((ours, input.device), (theirs, "cpu")):
        torch.manual_seed(1)
        leaf = input.detach().to(device).requires_grad_()
        found = layer(leaf)
        output, *indices = found if isinstance(found, tuple) else [found]
        grad_output = exact_gradient(output.cpu().contiguous()).to(device)
        [gradient] = torch.autograd.grad(output, leaf, grad_output)
        results.append([output, gradient, *indices])
    for got, want in zip_equal(*results):
        assert_identical(got, want)
    assert results[0][0].stride() == results[1][0].stride()


def both_layers(*arguments, **options):
    return wg.nn.MaxPool2d(*arguments, **options), torch.nn.MaxPool2d(*arguments, **options)


@each_layout
def test_gradcheck(backend, layout):
    input = torch.randperm(2 * 6 * 7, dtype=torch.float64, device=backend).view(1, 2, 6, 7)
    input = input.contiguous(memory_format=layout).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: wg.max_pool2d(x, 3, (2, 1), 1), [input])


@pytest.mark.parametrize("return_indices", [False, True])
def test_the_layer(device, return_indices):
    ours, theirs = both_layers((3, 2), 2, 1, 2, return_indices, True)
    assert repr(ours) == repr(theirs)
    assert_trains_like(ours, theirs, awkward((2, 3, 11, 12), device=device))


def test_indices_serve_max_unpool(device):
    input = torch.randn(2, 3, 8, 10, device=device)
    want = F.max_unpool2d(*F.max_pool2d(input, 2, return_indices=True), 2)
    assert torch.equal(F.max_unpool2d(*wg.max_pool2d(input, 2, return_indices=True), 2), want)


@pytest.mark.parametrize(("kernel", "bytes_each"), [(3, 1), (16, 1), (17, 4)])
def test_only_positions_are_saved(device, kernel, bytes_each):
    input, saved = torch.randn(2, 3, 40, 40, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes), lambda _: _):
        output = wg.max_pool2d(input, kernel, 2)
    assert saved == [output.numel() * bytes_each]


@each_layout
def test_any_gradient_in_either_layout(device, layout):
    input = torch.randn(2, 8, 9, 9, device=device).contiguous(memory_format=layout)
    ours, theirs = (pool(input.requires_grad_(), 3, 2) for pool in (wg.max_pool2d, F.max_pool2d))
    dense = exact_gradient(ours)
    for given in (dense[0, 0, 0, 0].expand_as(ours), dense.contiguous(), dense.transpose(-1, -2)):
        assert_identical(*(torch.autograd.grad(x, input, given, True)[0] for x in (ours, theirs)))


@pytest.mark.parametrize("shape", [(2, 3, 8, 8), (3, 8, 8)], ids=name)
def test_the_output_may_be_changed_in_place(device, shape):
    layers = (torch.nn.Sequential(pool, torch.nn.ReLU(inplace=True)) for pool in both_layers(2))
    assert_trains_like(*layers, torch.randn(shape, device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=name)
def test_autocast_and_inference_mode_change_nothing(device, dtype):
    input = awkward((2, 3, 9, 9), dtype, device=device)
    with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
        output = wg.max_pool2d(input, 3, 2)
    assert_identical(output, F.max_pool2d(input.cpu(), 3, 2))


@pytest.mark.parametrize(
    ("kernel", "channels_last", "wants_indices"), [(3, False, True), (17, True, False)]
)
def test_opcheck(device, kernel, channels_last, wants_indices):
    input = torch.randn(2, 3, 18, 19, device=device, requires_grad=True)
    form = [kernel] * 2, [2, 2], [1, 1], [1, 1], True, channels_last
    torch.library.opcheck(ops.max_pool2d.default, (input, *form, wants_indices, True))
    output, _, positions = ops._max_pool2d_forward(input.detach(), *form, False, True)
    torch.library.opcheck(ops._max_pool2d_gradient.default, (output, positions, 18, 19, *form))


@each_layout
@pytest.mark.parametrize("return_indices", [False, True])
def test_one_compiled_graph_serves_all_sizes(device, layout, return_indices):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    ours, theirs = both_layers(2, 3, 1, return_indices=return_indices, ceil_mode=True)
    compiled = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True)
    for shape in [(4, 5, 11, 13), (6, 7, 12, 17), (8, 9, 16, 12)]:
        assert_trains_like(compiled, theirs, awkward(shape, layout=layout, device=device))
    assert counter.frame_count == 1


def test_inductor(device):
    torch.compiler.reset()
    ours, theirs = both_layers(3, 2, 1)
    input = awkward((2, 8, 11, 13), layout=torch.channels_last, device=device)
    assert_trains_like(torch.compile(ours, fullgraph=True), theirs, input)


def test_an_exported_program_is_stored_and_then_trained(device):
    ours, theirs = both_layers(3, 2, 1, return_indices=True, ceil_mode=True)
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    example = torch.zeros(2, 3, 11, 13, device=device)
    program = torch.export.export(ours, (example,), dynamic_shapes=(free,))
    assert "warpgather.max_pool2d.default" in str(program.graph)
    stored = io.BytesIO()
    torch.export.save(program, stored)
    loaded = torch.export.load(io.BytesIO(stored.getvalue())).module()
    assert_trains_like(loaded, theirs, awkward((5, 3, 20, 9), device=device))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_jit_trace_bakes_no_size_in(device):
    ours, theirs = both_layers(3, 2, 1)
    traced = torch.jit.trace(ours, torch.randn(2, 3, 8, 8, device=device, requires_grad=True))
    assert_trains_like(traced, theirs, awkward((3, 4, 11, 9), device=device))


def test_meta_tensors_get_the_shapes_of_pytorch():
    for size in range(3, 12):
        for window in [(1, 2, 0, 1), (3, 2, 1, 1), (2, 4, 1, 1), (2, 3, 0, 2), (3, 5, 1, 2)]:
            for ceil_mode in (False, True):
                input = torch.zeros(2, 3, size, 7)
                want = F.max_pool2d(input, *window, ceil_mode).shape
                assert wg.max_pool2d(input.to("meta"), *window, ceil_mode).shape == want


def test_a_device_without_kernels_runs_the_reference(lazy_device, monkeypatch):
    monkeypatch.setattr("warpgather._ops.checks._warned_devices", set())
    input = torch.randn(1, 2, 5, 6)
    with pytest.warns(UserWarning, match="no max_pool2d kernel for lazy"):
        output = wg.max_pool2d(input.to(lazy_device), 2)
    assert_identical(output, F.max_pool2d(input, 2))


@each_layout
def test_a_graph_captured_on_a_side_stream(gpu, layout):
    input = torch.zeros(4, 8, 30, 30, device=gpu).contiguous(memory_format=layout).requires_grad_()
    grad_output = exact_gradient(torch.empty(4, 8, 15, 15, device=gpu))

    def step(pool, leaf):
        output, indices = pool(leaf, 3, 2, 1, return_indices=True)
        return output, indices, *torch.autograd.grad(output, leaf, grad_output)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        results = step(wg.max_pool2d, input)
    input.detach().normal_()
    graph.replay()
    for got, want in zip_equal(results, step(F.max_pool2d, input.detach().requires_grad_())):
        assert_identical(got, want)
