"""What the first release stored opens, and computes what it did then."""

import io
import re
import shutil
import sys
from pathlib import Path

import onnx
import pytest
import stored_models
import torch
from exporting import custom_nodes, open_session, run
from installing import python
from kernel_calls import KernelCalls

import warpgather as wg

FOLDER = Path(__file__).parent / "format_1"
RESULTS = torch.load(FOLDER / "results.pt")
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture
def pickled():
    return torch.load(FOLDER / "pickled.pt", weights_only=False)


def kernel_calls(name, layer):
    with KernelCalls() as calls:
        torch.testing.assert_close(stored_models.run_layer(name, layer), RESULTS[name], **TOLERANCE)
    return calls.of_warpgather


@pytest.mark.filterwarnings("error:warpgather")
@pytest.mark.parametrize("name", stored_models.ACCELERATED | stored_models.OURS)
def test_a_pickled_layer_runs_on_our_kernels_and_can_be_stored_again(pickled, name):
    torch.save(pickled, file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert kernel_calls(name, pickled["layers"][name]) == 2
    assert kernel_calls(name, again["layers"][name]) == 2


def test_a_pickled_model_is_known_to_be_accelerated(pickled):
    report = wg.accelerate(pickled["layers"])
    assert report.already_replaced == pickled["report"].replaced
    assert (report.replaced, report.fused, report.pooling) == ([], [], [])


def test_a_pickled_report_prints_and_undoes(pickled):
    assert "10 YOSO or deformable attention layer(s) and 1 max pooling" in str(pickled["report"])
    pickled["report"].undo()
    for name in stored_models.ACCELERATED.keys() - {"yoso", "extension"}:
        assert kernel_calls(name, pickled["layers"][name]) == 0, name


def test_pickled_functions_and_kernel_objects(pickled):
    for name, function in pickled["functions"].items():
        assert function is stored_models.function_named(name)
    value = stored_models.attention_inputs()[0]
    assert torch.equal(pickled["tileops"](value), RESULTS["max_pool2d"][0])


def test_a_pickle_opens_in_a_process_that_has_not_imported_warpgather(tmp_path):
    program = "import sys, torch; print(len(torch.load(sys.argv[1], weights_only=False)['layers']))"
    paths = ":".join(sys.path)
    finished = python("-c", program, FOLDER / "pickled.pt", cwd=tmp_path, PYTHONPATH=paths)
    assert finished.stdout.split() == ["13"]


@pytest.mark.parametrize("name", stored_models.PROGRAMS)
def test_an_exported_program_runs_and_trains(name):
    program = torch.export.load(FOLDER / f"{name}.pt2").module()
    torch.testing.assert_close(stored_models.run_program(program), RESULTS[name], **TOLERANCE)


def test_a_fused_onnx_file_runs(onnx_library):
    model = onnx.load(FOLDER / "fused.onnx")
    assert len(set(custom_nodes(model))) == 3
    [output] = run(open_session(model, onnx_library), stored_models.attention_inputs())
    torch.testing.assert_close(output, RESULTS["fused"], **TOLERANCE)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_the_kernel_folders_load(tmp_path, backend):
    kernels = pytest.importorskip("kernels")
    shutil.unpack_archive(FOLDER / "kernels.zip", tmp_path)
    if backend == "cuda" and torch.version.cuda is None:
        pytest.skip("PyTorch has no CUDA")
    attention, yoso = (
        kernels.get_local_kernel(tmp_path / name, backend=backend)
        for name in ("deformable-detr", "yoso")
    )
    value, locations, weights = stored_models.attention_inputs()
    shapes, starts = torch.tensor(stored_models.SHAPES), torch.tensor([0, 35])
    inputs = (value, shapes, starts, locations, weights)
    output, gradient = RESULTS["ms_deform_attn"]
    layer = attention.layers.MultiScaleDeformableAttention()
    for found in (
        attention.ms_deform_attn_forward(*inputs, 64),
        attention.layers.MultiScaleDeformableAttentionFunction.apply(*inputs, 64),
        layer(value, shapes, stored_models.SHAPES, *inputs[2:], 64),
    ):
        torch.testing.assert_close(found, output, **TOLERANCE)
    found = attention.ms_deform_attn_backward(*inputs, output.cos(), 64)[0]
    torch.testing.assert_close(found, gradient, **TOLERANCE)

    mask, tokens = torch.ones(2, 41).int(), value.flatten(2)
    codes, _ = yoso.fast_hash(mask, tokens, mask, tokens, 4, 2, True, 1)
    sums = yoso.lsh_cumulation(mask, codes, mask, codes, tokens, 4, True, 1)
    torch.testing.assert_close(sums, wg.reference.lsh.cumulation(codes, codes, tokens), **TOLERANCE)
    assert yoso.lsh_cumulation.lsh_weighted_cumulation is yoso.lsh_weighted_cumulation


def test_the_c_functions_are_still_declared():
    """The C++ tests hold the library's symbols to the header."""
    header = (Path(__file__).parents[2] / "include/warpgather/c_api.h").read_text()
    stored = (FOLDER / "c_symbols.txt").read_text().split()
    assert len(stored) == 14
    assert set(stored) <= set(re.findall(r"(warpgather_\w+)\(", header))


@pytest.mark.parametrize(
    "schema", (FOLDER / "schemas.txt").read_text().splitlines(), ids=lambda s: s.partition("(")[0]
)
def test_a_schema_that_programs_or_compiler_caches_name_only_gains_defaults(schema):
    stored = torch._C.parse_schema(schema)
    current = getattr(torch.ops.warpgather, stored.name.partition("::")[2]).default._schema
    assert current.is_backward_compatible_with(stored)
