"""torch.compile, torch.export, torch.jit.trace, and devices that have no kernel."""

import io
import subprocess
import sys
import warnings

import pytest
import torch
from msda_cases import LEVELS, assert_matches_reference, make_case, make_geometric_case
from tensors import assert_same_bits
from versions import is_at_least, later, needs

import warpgather as wg
from warpgather._accuracy import output_and_gradients
from warpgather._backend.libraries import ops

CompileCounterWithBackend = later("torch._dynamo.testing", "CompileCounterWithBackend")


@pytest.fixture(autouse=True)
def fresh_compiler():
    if is_at_least("2.1"):
        torch.compiler.reset()


class FromTensors(torch.nn.Module):
    def forward(self, value, locations, weights, shapes):
        return wg.ms_deform_attn(value, shapes, locations, weights)


class FromSizes(torch.nn.Module):
    """Takes its geometry from the sizes of feature maps, as models do."""

    def forward(self, value, locations, weights, fine, coarse):
        shapes = [fine.shape, coarse.shape]
        starts = [0, fine.shape[0] * fine.shape[1]]
        return wg.ms_deform_attn(value, shapes, locations, weights, level_start_index=starts)


GEOMETRIES = {
    FromTensors: lambda case: [torch.tensor(case.shapes, device=case.value.device)],
    FromSizes: lambda case: [torch.empty(shape) for shape in case.shapes],
}


def two_cases(device):
    return (
        make_case(device, shapes=[(9, 13), (5, 7)], batch=6, queries=11),
        make_case(device, shapes=[(14, 8), (6, 10)], batch=7, queries=17),
    )


def assert_module_matches(module, geometry, case):
    results = output_and_gradients(
        lambda *inputs: module(*inputs, *geometry(case)), case.inputs, case.grad_output
    )
    assert_matches_reference(case, results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("as_lists", [False, True])
def test_opcheck(device, dtype, as_lists):
    case = make_case(device, dtype)
    shapes, starts = torch.tensor(LEVELS, device=device), torch.tensor([0, 117, 152], device=device)
    lists = (None, None, shapes.flatten().tolist(), starts.tolist())
    geometry = lists if as_lists else (shapes, starts, None, None)
    leaves = [tensor.clone().requires_grad_() for tensor in case.inputs]
    only_samples = (None, False, False, None, False, True, True)
    for operator, arguments in [
        (ops.ms_deform_attn, (*leaves, *geometry)),
        (ops._ms_deform_attn_forward, (*case.inputs, *geometry)),
        (ops._ms_deform_attn_gradients, (case.grad_output, *case.inputs, *geometry, *only_samples)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("module", GEOMETRIES)
def test_compiles_once_for_all_sizes(device, module):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(module(), fullgraph=True, dynamic=True, backend=counter)
    for case in two_cases(device):
        assert_module_matches(compiled, GEOMETRIES[module], case)
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("module", GEOMETRIES)
def test_an_exported_program_is_saved_loaded_and_takes_other_sizes(device, module, strict):
    first, second = two_cases(device)
    arguments = (*first.inputs, *GEOMETRIES[module](first))
    dynamic = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    dynamic_shapes = [dynamic] * 3 + ([dynamic] * 2 if module is FromSizes else [None])
    program = torch.export.export(module(), arguments, dynamic_shapes=dynamic_shapes, strict=strict)
    assert ops.ms_deform_attn.default in [node.target for node in program.graph.nodes]
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    assert_module_matches(torch.export.load(file).module(), GEOMETRIES[module], second)


def test_the_schema_that_stored_programs_name_only_gains_defaults():
    assert str(ops.ms_deform_attn.default._schema) == (
        "warpgather::ms_deform_attn(Tensor value, Tensor locations, Tensor weights, "
        "Tensor? spatial_shapes, Tensor? level_start_index, SymInt[]? shape_list, "
        "SymInt[]? start_list, int[]? points_per_level=None, bool discrete=False, "
        "bool softmax=False, Tensor? reference_points=None) -> Tensor"
    )


_EXPORT_WITH_THE_FIRST_SCHEMA = """
import sys, torch
torch.library.define(
    "warpgather::ms_deform_attn",
    "(Tensor value, Tensor locations, Tensor weights, Tensor? spatial_shapes, "
    "Tensor? level_start_index, SymInt[]? shape_list, SymInt[]? start_list) -> Tensor",
)
torch.library.register_fake("warpgather::ms_deform_attn", lambda v, *_: v.new_empty(2, 11, 96))

class Attend(torch.nn.Module):
    def forward(self, *inputs):
        return torch.ops.warpgather.ms_deform_attn(*inputs, None, None, [9, 13, 5, 7, 2, 3], None)

inputs = torch.zeros(2, 158, 3, 32), torch.zeros(2, 11, 3, 3, 4, 2), torch.zeros(2, 11, 3, 3, 4)
torch.export.save(torch.export.export(Attend(), inputs), sys.argv[1])
"""


@needs("2.4")
def test_a_program_exported_before_the_schema_had_options_loads(tmp_path):
    path = tmp_path / "program.pt2"
    subprocess.run([sys.executable, "-c", _EXPORT_WITH_THE_FIRST_SCHEMA, path], check=True)
    case = make_case("cpu")
    assert_matches_reference(case, case.results(torch.export.load(path).module()))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("module", GEOMETRIES)
def test_a_trace_bakes_nothing_in(device, module):
    # Recent versions of PyTorch keep the tracer, but no longer under its public name.
    trace = pytest.importorskip("torch.jit._trace").trace
    first, second = two_cases(device)
    traced = trace(module(), (*first.inputs, *GEOMETRIES[module](first)))
    assert_module_matches(traced, GEOMETRIES[module], second)


VARIANTS = {
    "points and softmax": lambda device: make_case(device, points=[3, 6, 3], softmax=True),
    "discrete": lambda device: make_case(device, mode="discrete"),
    "geometric": make_geometric_case,
}


@pytest.mark.parametrize("how", ["compile", "export"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_are_traced(device, variant, how):
    case = VARIANTS[variant](device)

    class Attend(torch.nn.Module):
        def forward(self, value, locations, weights):
            return case.attend(value, locations, weights)

    if how == "compile":
        traced = torch.compile(Attend(), fullgraph=True, dynamic=True)
    else:
        file = io.BytesIO()
        torch.export.save(torch.export.export(Attend(), case.inputs), file)
        file.seek(0)
        traced = torch.export.load(file).module()
    assert_matches_reference(case, case.results(traced))


def test_opcheck_of_the_variants(device):
    case = make_case(device, points=[3, 6, 3])
    leaves = [tensor.requires_grad_() for tensor in case.inputs]
    arguments = (*leaves, torch.tensor(LEVELS), None, None, None, [3, 6, 3], False, True)
    assert set(torch.library.opcheck(ops.ms_deform_attn.default, arguments).values()) == {"SUCCESS"}


def test_meta_tensors_get_a_shape():
    output = make_case("meta", torch.bfloat16).forward()
    assert (output.shape, output.dtype, output.is_meta) == ((2, 11, 96), torch.bfloat16, True)


def test_a_device_without_a_kernel_uses_the_reference_and_warns_once(lazy_device):
    case = make_case("cpu")
    lazy = [tensor.to(lazy_device) for tensor in case.inputs]
    with pytest.warns(UserWarning, match="no ms_deform_attn kernel for lazy tensors"):
        first = case.attend(*lazy).cpu()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "warpgather")
        assert_same_bits([case.attend(*lazy).cpu()], [first])
    torch.testing.assert_close(first, case.forward(), rtol=1e-4, atol=1e-4)
