"""Autograd, tracing, streams and graphs."""

import io
import itertools

import pytest
import torch
from lsh_cases import Sums, assert_matches_reference, make_case, make_sums, random_codes
from tensors import assert_same_bits
from torch.utils.checkpoint import checkpoint
from versions import later, zip_equal

import warpgather as wg
from warpgather._backend.libraries import ops

peak_bytes = later("benchmarks.memory", "peak_bytes", "2.10")

CompileCounterWithBackend = later("torch._dynamo.testing", "CompileCounterWithBackend")
TorchDispatchMode = later("torch.utils._python_dispatch", "TorchDispatchMode")


@pytest.mark.parametrize("normalize", [False, True])
def test_gradcheck_of_the_value(backend, normalize):
    sizes = {"queries": 5, "keys": 6, "value_channels": 3, "code_bits": 2}
    case = make_case(backend, torch.float64, normalize=normalize, **sizes)
    torch.use_deterministic_algorithms(True)
    assert torch.autograd.gradcheck(
        lambda value: case.attend(case.query, case.key, value), [case.value.requires_grad_()]
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "wanted", [*itertools.combinations(range(3), 2), (0,), (1,), (2,)], ids=str
)
def test_some_gradients_alone(backend, wanted, dtype):
    case = make_case(backend, dtype, queries=150, keys=170, code_bits=2).masked()
    results = case.results()
    inputs = [tensor.detach().requires_grad_(i in wanted) for i, tensor in enumerate(case.inputs)]
    found = torch.autograd.grad(case.attend(*inputs), [inputs[i] for i in wanted], case.grad_output)
    for index, gradient in zip_equal(wanted, found):
        results[1 + index] = gradient
    assert_matches_reference(case, results)


def test_gradients_that_nobody_needs_take_no_memory(device):
    case = make_case(device, queries=500, keys=500, channels=1024, value_channels=4)
    output = case.attend(case.query, case.key, case.value.requires_grad_())
    assert 0 < peak_bytes(lambda: output.backward(case.grad_output), device) < case.query.nbytes


def test_the_gradient_of_a_sum(device):
    case = make_case(device)
    leaves = [tensor.clone().requires_grad_() for tensor in case.inputs]
    output = case.attend(*leaves)
    output.sum().backward()
    results = [output.detach(), *(leaf.grad for leaf in leaves)]
    assert_matches_reference(case.but(grad_output=torch.ones_like(output)), results)


def test_backward_can_run_again(device):
    case = make_case(device)
    leaves = [tensor.clone().requires_grad_() for tensor in case.inputs]
    output = case.attend(*leaves)
    for _ in range(2):
        gradients = torch.autograd.grad(output, leaves, case.grad_output, retain_graph=True)
        assert_matches_reference(case, [output.detach(), *gradients])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_signs_again(device, reentrant):
    case = make_case(device).but(signs=None)
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(1)
    expected = case.results()
    leaves = [tensor.clone().requires_grad_() for tensor in case.inputs]
    torch.manual_seed(1)
    output = checkpoint(case.attend, *leaves, use_reentrant=reentrant)
    output.backward(case.grad_output)
    assert_same_bits([output.detach(), *(leaf.grad for leaf in leaves)], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_autocast_and_inference_mode_change_nothing(device, dtype):
    case = make_case(device, dtype, channels=32)
    sums = make_sums(device, dtype, *random_codes(), 16)

    def everything():
        return [case.forward(), *case.codes(), *sums.results()]

    with torch.autocast(device.type, torch.bfloat16):
        assert_matches_reference(case)
        with torch.inference_mode():
            found = everything()
    assert_same_bits(found, everything())


class Attention(torch.nn.Module):
    def forward(self, query, key, value, query_mask, key_mask, signs):
        masks = {"query_mask": query_mask, "key_mask": key_mask}
        return wg.lsh_attention(query, key, value, **masks, num_hashes=8, code_bits=4, signs=signs)


class Primitives(torch.nn.Module):
    def forward(self, query, key, value, query_mask, key_mask, signs):
        masks = {"query_mask": query_mask, "key_mask": key_mask}
        codes = wg.lsh.fast_hash(query, key, **masks, num_hashes=8, code_bits=4, signs=signs)
        return (
            wg.lsh.cumulation(*codes, value, **masks, capacity=16),
            wg.lsh.weighted_cumulation(*codes, query, key, value, **masks, capacity=16),
        )


def two_cases(device, module):
    heads = (4,) if module is Attention else ()
    return [
        make_case(device, batch=(batch, *heads), queries=queries, keys=keys, channels=32).masked()
        for batch, queries, keys in [(5, 37, 45), (6, 50, 19)]
    ]


def arguments_of(case, *inputs):
    return *(inputs or case.inputs), case.query_mask, case.key_mask, case.signs


def assert_module_matches(module, traced, case):
    if module is Attention:
        assert_matches_reference(case, case.results(lambda *i: traced(*arguments_of(case, *i))))
    else:
        sums = Sums(*case.codes(wg.reference), *case.inputs, 16, **case.masks)
        assert_matches_reference(sums, traced(*arguments_of(case)))


@pytest.mark.parametrize("module", [Attention, Primitives])
def test_compiles_once_for_all_sizes(device, module):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(module(), fullgraph=True, dynamic=True, backend=counter)
    for case in two_cases(device, module):
        assert_module_matches(module, compiled, case)
    assert counter.frame_count == 1


def test_a_compiled_call_draws_its_own_signs(device):
    torch.compiler.reset()
    case = make_case(device).but(signs=None)
    compiled = torch.compile(case.attend, fullgraph=True, backend="aot_eager")
    torch.manual_seed(1)
    expected = [case.forward(), case.forward()]
    assert not torch.equal(*expected)
    torch.manual_seed(1)
    assert_same_bits([compiled(*case.inputs), compiled(*case.inputs)], expected)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("module", [Attention, Primitives])
def test_an_exported_program_is_saved_loaded_and_takes_other_sizes(device, module, strict):
    first, second = two_cases(device, module)
    dynamic = torch.export.Dim.DYNAMIC
    tokens = dict.fromkeys((0, first.query.dim() - 2), dynamic)
    program = torch.export.export(
        module(), arguments_of(first), dynamic_shapes=[*[tokens] * 5, {0: dynamic}], strict=strict
    )
    public = [ops.lsh_attention] if module is Attention else [ops.lsh_hash, ops.lsh_cumulation]
    assert {op.default for op in public} <= {node.target for node in program.graph.nodes}
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    assert_module_matches(module, torch.export.load(file).module(), second)


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "warpgather":
            self.calls.append((function, arguments, keywords or {}))
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize("module", [Attention, Primitives])
def test_opcheck(device, module):
    """Of each call that an exported program makes, and that eager autograd does."""
    case = two_cases(device, module)[0].each(lambda tensor: tensor.nan_to_num(1))
    program = torch.export.export(module(), arguments_of(case)).module()
    with OurCalls() as seen:
        program(*arguments_of(case))
        if module is Attention:
            case.results()
    assert len(seen.calls) >= 3
    torch.use_deterministic_algorithms(True)
    for operator, arguments, keywords in seen.calls:
        arguments = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
        if operator is ops.lsh_attention.default:
            arguments[:3] = [tensor.requires_grad_() for tensor in arguments[:3]]
        outcomes = torch.library.opcheck(operator, tuple(arguments), keywords)
        assert set(outcomes.values()) == {"SUCCESS"}


def test_the_schemas_that_stored_programs_name_only_gain_defaults():
    hashing = "Tensor? query_mask, Tensor? key_mask, Tensor signs, int num_hashes, int code_bits"
    public = (ops.lsh_attention, ops.lsh_hash, ops.lsh_cumulation)
    assert [str(operator.default._schema) for operator in public] == [
        f"warpgather::lsh_attention(Tensor query, Tensor key, Tensor value, {hashing}, "
        "bool normalize, bool keeps_sums) -> (Tensor, Tensor)",
        f"warpgather::lsh_hash(Tensor query, Tensor key, {hashing}) -> (Tensor, Tensor)",
        "warpgather::lsh_cumulation(Tensor query_codes, Tensor key_codes, Tensor value, "
        "Tensor? query_weight, Tensor? key_weight, Tensor? query_mask, Tensor? key_mask, "
        "int capacity) -> Tensor",
    ]


def test_meta_tensors_get_a_shape():
    output = make_case("meta", torch.bfloat16, batch=(2, 3)).forward()
    assert (output.shape, output.dtype, output.is_meta) == ((2, 3, 37, 40), torch.bfloat16, True)


@pytest.mark.parametrize("module", [Attention, Primitives])
def test_a_device_without_a_kernel_uses_the_reference_and_warns_once(lazy_device, module, recwarn):
    case = two_cases("cpu", module)[0]
    for _ in range(2):
        found = module()(*arguments_of(case.to(lazy_device)))
    messages = [str(w.message) for w in recwarn if "kernel for lazy tensors" in str(w.message)]
    assert len(messages) == len(set(messages)) == (1 if module is Attention else 3)
    expected = module()(*arguments_of(case))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)


def gpu_case(gpu, code_bits):
    sizes = {"queries": 300, "keys": 5000, "channels": 32, "value_channels": 8}
    case = make_case(gpu, batch=(1,), code_bits=code_bits, **sizes)
    # Near one another, so that long codes collide too.
    return case.but(query=case.query + 3, key=case.key + 3).masked()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("code_bits", [9, 20])
def test_work_is_queued_on_the_current_stream(gpu, code_bits, deterministic):
    case = gpu_case(gpu, code_bits)
    torch.use_deterministic_algorithms(deterministic)
    late = case.each(torch.zeros_like)
    late.results()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during the wait, and read zeros.
        torch.cuda._sleep(200_000_000)
        for name, source in case.tensors().items():
            getattr(late, name).copy_(source)
        results = late.results()
    torch.cuda.synchronize()
    assert_matches_reference(case, results)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("code_bits", [9, 20])
def test_a_captured_graph_replays_on_new_inputs(gpu, code_bits, deterministic):
    case, later = gpu_case(gpu, code_bits), gpu_case(gpu, code_bits)
    torch.use_deterministic_algorithms(deterministic)
    case.results()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = case.results()
    for name, source in later.tensors().items():
        getattr(case, name).copy_(source)
    graph.replay()
    graph.replay()
    assert_matches_reference(later, captured)


def test_each_replay_draws_new_signs(gpu):
    case = make_case(gpu).but(signs=None)
    case.forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = case.forward()
    graph.replay()
    first = captured.clone()
    graph.replay()
    assert captured.isfinite().all()
    assert not torch.equal(captured, first)


def test_a_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_matches_reference(make_case("cuda:1"))
    assert_matches_reference(make_sums("cuda:1", torch.float32, *random_codes(), 16))
    assert torch.cuda.current_device() == 0
