"""Every operator with sizes that overflow, with too little memory, and from many threads."""

import contextlib
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from kernel_calls import KernelCalls
from versions import zip_equal

import warpgather as wg
from warpgather import _backend, _torch

OPERATORS = [
    "ms_deform_attn",
    "geometric_kernel_attn",
    "dcn",
    "deformable_aggregation",
    "lsh_attention",
    "max_pool2d",
]
MEGABYTE = 2**20
THREADS = 8


class Call:
    """Its table, the first of `tensors`, and its output have about `side**2 * channels` floats."""

    def __init__(self, name, device, side, channels):
        def rand(*shape):
            return torch.rand(*shape, device=device).requires_grad_()

        rows = side * side
        if name == "ms_deform_attn":
            self.tensors = [rand(1, rows, 1, channels), rand(1, rows, 1, 1, 2, 2)]
            self.tensors.append(rand(1, rows, 1, 1, 2))
            self.forward = lambda value, *rest: wg.ms_deform_attn(value, [(side, side)], *rest)
        elif name == "geometric_kernel_attn":
            pixels = torch.randint(side, (1, rows, 1, 1, 2, 2), device=device)
            self.tensors = [rand(1, rows, 1, channels), rand(1, rows, 1, 1, 2)]
            self.forward = lambda value, weights: wg.geometric_kernel_attn(
                value, [(side, side)], pixels, weights
            )
        elif name == "dcn":
            self.tensors = [rand(1, side, side, count) for count in (channels, 18, 9)]
            self.forward = lambda *tensors: wg.dcn(*tensors, padding=1)
        elif name == "deformable_aggregation":
            self.tensors = [rand(1, rows, channels), rand(1, rows, 2, 1, 2)]
            self.tensors.append(rand(1, rows, 2, 1, 1, 1))
            self.forward = lambda features, *rest: wg.deformable_aggregation(
                features, [[(side, side)]], *rest
            )
        elif name == "lsh_attention":
            signs = torch.randint(2, (1, 3, 1, 32), dtype=torch.int32, device=device)
            self.tensors = [rand(1, rows, channels), rand(1, rows, 8), rand(1, rows, 8)]
            self.forward = lambda value, query, key: wg.lsh_attention(
                query, key, value, num_hashes=2, signs=signs
            )
        else:
            self.tensors = [rand(1, channels, side, side)]
            self.forward = lambda input: wg.max_pool2d(input, 3, stride=1, padding=1)

    def output(self):
        return self.forward(*self.tensors)

    def gradients(self, output):
        return torch.autograd.grad(output, self.tensors, output.detach(), retain_graph=True)

    def results(self):
        output = self.output()
        return [output, *self.gradients(output)]


def are_equal(got, want):
    return all(torch.equal(*pair) for pair in zip_equal(got, want))


@contextlib.contextmanager
def memory_limit(device, spare_bytes):
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.empty_cache()
            share = (torch.cuda.memory_reserved(device) + spare_bytes) / total
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)
            torch.cuda.set_per_process_memory_fraction(share, device)
        else:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            before = resource.getrlimit(resource.RLIMIT_AS)
            stack.callback(resource.setrlimit, resource.RLIMIT_AS, before)
            resource.setrlimit(resource.RLIMIT_AS, (used + spare_bytes, before[1]))
        yield


@contextlib.contextmanager
def no_room_for_64_megabytes(device):
    """The blocks fill any holes that earlier tests left. One is given back, for small things."""
    blocks = []
    with memory_limit(device, 64 * MEGABYTE):
        with contextlib.suppress(RuntimeError):
            while True:
                blocks.append(torch.empty(16 * MEGABYTE, dtype=torch.uint8, device=device))
        blocks.pop()
        yield


@pytest.mark.parametrize("name", OPERATORS)
def test_running_out_of_memory_raises_and_the_next_call_works(device, name):
    torch.use_deterministic_algorithms(True)
    call = Call(name, device, side=128, channels=1024)
    want = call.results()
    message = f"{name}: {device.type.upper()} out of memory"
    if not _backend.USES_STABLE_ABI:  # PyTorch's allocator raises in its own words.
        message = "out of memory|can't allocate memory"
    kind = _torch.OutOfMemoryError if device.type == "cuda" else RuntimeError
    with no_room_for_64_megabytes(device):
        with pytest.raises(kind, match=message):
            call.output()
        with pytest.raises(kind, match=message):
            call.gradients(want[0])
    assert are_equal([call.output(), *call.gradients(want[0])], want)


@pytest.mark.parametrize("name", OPERATORS)
def test_eight_threads_at_once_agree_with_one(device, name):
    torch.use_deterministic_algorithms(True)
    # Two threads share each call's tensors.
    calls = [Call(name, device, side=24 + index, channels=40) for index in range(THREADS // 2)]
    wanted = [call.results() for call in calls]
    start = threading.Barrier(THREADS, timeout=60)

    def agrees(thread):
        call, want = calls[thread // 2], wanted[thread // 2]
        start.wait()
        return all(are_equal(call.results(), want) for _ in range(5))

    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(agrees, range(THREADS))) == [True] * THREADS


@pytest.mark.parametrize("name", OPERATORS)
def test_inputs_of_too_many_elements_are_refused_before_any_copy(device, name):
    call = Call(name, device, side=4, channels=8)
    expanded = [
        tensor.new_zeros(()).expand(*[2**18] * 3, *tensor.shape[3:]) for tensor in call.tensors
    ]
    with pytest.raises(RuntimeError, match=rf"{name}: \w+ must have at most 2\^48 elements"):
        call.forward(*expanded)


def test_no_signs_are_drawn_for_too_many_elements(device):
    tokens = torch.zeros((), device=device).expand(2**30, 2**20, 32)
    with pytest.raises(RuntimeError, match=r"query must have at most 2\^48 elements"):
        wg.lsh_attention(tokens, tokens, tokens)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_output_of_too_many_elements_is_refused(device, name):
    def empty(*shape):
        return torch.empty(shape, device=device)

    rows, channels = 2**25, 2**24
    value = empty(1).expand(1, 1, 1, channels)
    samples = empty(1, rows, 1, 1, 0, 2), empty(1, rows, 1, 1, 0)
    calls = {
        "ms_deform_attn": lambda: wg.ms_deform_attn(value, [(1, 1)], *samples),
        "geometric_kernel_attn": lambda: wg.geometric_kernel_attn(value, [(1, 1)], *samples),
        "dcn": lambda: wg.dcn(
            value, *(empty(1).expand(1, rows + 1, 1, n) for n in (2, 1)), 1, padding=(rows // 2, 0)
        ),
        "deformable_aggregation": lambda: wg.deformable_aggregation(
            empty(1, 1, channels), [[(1, 1)]], empty(1, rows, 0, 1, 2), empty(1, rows, 0, 1, 1, 1)
        ),
        "lsh_attention": lambda: wg.lsh_attention(
            empty(1).expand(1, rows, 1), empty(1, 1, 1), value[0]
        ),
        "max_pool2d": lambda: wg.max_pool2d(empty(1).expand(2**24, 2**24, 1, 1), 2, 1, 1),
    }
    with pytest.raises(RuntimeError, match=rf"{name}: the output must have at most 2\^48 elements"):
        calls[name]()


def test_running_out_of_gpu_memory_has_pytorchs_type_on_every_route(gpu):
    value, samples = (
        torch.zeros(1, 1, 1, 2**20, device=gpu),
        torch.zeros(1, 1, 1, 1, 1, 2, device=gpu),
    )
    # The first has too large an output, and the second too large a dense copy.
    for queries, points in ((2**20, 1), (2**18, 2**20)):
        locations = samples.expand(1, queries, 1, 1, points, 2)

        def attend(value, locations=locations):
            return wg.ms_deform_attn(value, [(1, 1)], locations, locations[..., 0])

        for route in (
            attend,
            torch.compile(attend, backend="aot_eager"),
            torch.func.functionalize(attend),
        ):
            with pytest.raises(torch.OutOfMemoryError, match="ms_deform_attn: CUDA out of memory"):
                route(value)


@pytest.mark.filterwarnings("ignore:.*no .* kernel for ROCm")
def test_under_rocm_the_reference_runs(gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for name in OPERATORS:
        with KernelCalls() as calls:
            Call(name, gpu, side=8, channels=32).results()
        assert calls.of_warpgather == 0
