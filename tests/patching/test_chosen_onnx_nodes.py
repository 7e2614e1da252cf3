"""Unedited exports of other projects' code, with and without a choice of nodes."""

import importlib
import warnings
from pathlib import Path

import dcn_code
import onnx
import onnxruntime
import pytest
import torch
from exporting import custom_nodes, export_by_tracing, export_function, open_session, run
from installing import WITHOUT_WARPGATHER, python, warpgather, write_files
from onnx_forms import assert_within_rounding, make_inputs
from versions import needs

import warpgather as wg

pytestmark = pytest.mark.filterwarnings("ignore")
PLUGIN = "MultiscaleDeformableAttnPlugin_TRT"
SAMPLERS = (
    "CallsGlobal HoldsFunction MergesLevels HasChannelsFirst CountsPoints Reshapes SplitsLevels"
)
FUNCTIONS = "AroundTheSampler TrainsOnTheExtension WithoutStarts CastsItsInputs ThroughAFunction"


@pytest.fixture(autouse=True)
def own_sessions(monkeypatch):
    """Choosing the fused nodes changes this class."""
    session = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", type("Session", (session,), {}))
    wg._patching.exports._give_sessions_our_nodes.cache_clear()


def check(function, shapes, nodes, library=None, **options):
    """It is exported on inputs of the first shapes, and then run on the others."""
    first, other = ([torch.randn(shape)] for shape in shapes)
    axes = [[axis for axis, sizes in enumerate(zip(*shapes)) if sizes[0] != sizes[1]]]
    model = export_by_tracing(function, first, dynamic_axes=axes, **options)
    assert custom_nodes(model) == nodes
    assert_within_rounding(*run(open_session(model, library), other), function(*other).detach())
    return model


PIXELS = [(2, 41, 8), (3, 41, 8)]


@pytest.mark.parametrize("target", ["standard", "fused"])
@pytest.mark.parametrize("name", [*SAMPLERS.split(), "CallsExtension"])
def test_samplers(project, install, onnx_library, name, target):
    install(onnx=target)
    layer = getattr(project().research_code, name)()
    check(layer, PIXELS, ["MSDeformAttn"] if target == "fused" else [], opset=11)


@pytest.mark.parametrize("target", [None, "fused"])
@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_autograd_functions(project, install, onnx_library, name, target):
    install(onnx=target)
    layer = getattr(project().forks, f"Applies{name}")()
    check(layer, PIXELS, ["MSDeformAttn"] if target else [])


def test_discrete_samples_keep_their_quirk(project, install, onnx_library):
    install(onnx="fused")
    check(project().research_code.SplitsLevels("discrete"), PIXELS, ["MSDeformAttn"])


def test_an_accelerated_layer_has_its_own_graph_until_nodes_are_chosen(project, onnx_library):
    layer = project().research_code.CallsGlobal()
    before = check(layer, PIXELS, [])
    wg.accelerate(layer)
    kinds = [
        [node.op_type for node in one.graph.node] for one in (before, check(layer, PIXELS, []))
    ]
    assert kinds[0] == kinds[1]
    check(layer, PIXELS, ["MSDeformAttn"], onnx_library, target="fused")


EXTENSIONS = """
    import torch
    import GeometricKernelAttention as maptr
    import deformable_aggregation_ext as sparse4d

    class Pick(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, shapes, starts, locations, weights, im2col_step):
            ctx.save_for_backward(value, shapes, starts, locations, weights)
            inputs = (value, shapes, starts, locations, weights)
            return maptr.geometric_kernel_attn_cuda_forward(*inputs, im2col_step)

        @staticmethod
        def backward(ctx, gradient):
            found = maptr.geometric_kernel_attn_cuda_backward(*ctx.saved_tensors, gradient, 64)
            return found[0], None, None, None, found[1], None

    class Aggregate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, features, shapes, starts, locations, weights):
            inputs = (features.float(), shapes.int(), starts.int(), locations, weights)
            ctx.save_for_backward(*inputs)
            return sparse4d.deformable_aggregation_forward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            buffers = [torch.zeros_like(ctx.saved_tensors[slot]) for slot in (0, 3, 4)]
            sparse4d.deformable_aggregation_backward(*ctx.saved_tensors, gradient, *buffers)
            return buffers[0], None, None, *buffers[1:]
"""


@pytest.mark.parametrize("target", [None, "fused"])
def test_the_functions_of_maptr_and_sparse4d(install, tmp_path, onnx_library, target):
    write_files(tmp_path, {"driving.py": EXTENSIONS})
    install(onnx=target)
    code = importlib.import_module("driving")

    def both(value, pixels, weights, points, camera_weights, *geometry):
        picked = code.Pick.apply(value, *geometry[:2], pixels, weights, 64)
        return picked + code.Aggregate.apply(
            value.flatten(2), *geometry[2:], points, camera_weights
        )

    def inputs(x):
        return [
            x.value,
            x.pixel_locations,
            x.weights,
            x.camera_locations,
            x.camera_weights,
            *x[7:11],
        ]

    model = export_by_tracing(both, inputs(make_inputs()), None, [[0], *[[0, 1]] * 4])
    assert custom_nodes(model) == (["GeometricKernelAttn", "DeformableAggregation"] * bool(target))
    others = inputs(make_inputs(3, 9, other_geometry=True))
    assert_within_rounding(*run(open_session(model), others), both(*others))


@pytest.mark.parametrize("name", ["InPyTorch", "OnDCNv3", "OnDCNv4"])
def test_deformable_convolutions(install, tmp_path, onnx_library, name):
    write_files(tmp_path, {f"convolving_{name}.py": Path(dcn_code.__file__).read_text()})
    install(onnx="fused")
    layer = getattr(importlib.import_module(f"convolving_{name}"), name)()
    check(layer, [(2, 5, 7, 8), (3, 6, 4, 8)], ["MSDeformAttn"])


def test_a_functions_own_node_stays_until_ours_are_chosen(project, install):
    install()
    forks = project().forks
    forks.WithoutStarts.symbolic = staticmethod(lambda g, value, *_: g.op("own::Node", value))
    for target, node in ((None, "Node"), ("tensorrt", PLUGIN)):
        layer, inputs = forks.AppliesWithoutStarts(), [torch.randn(PIXELS[0])]
        assert custom_nodes(export_by_tracing(layer, inputs, target)) == [node]


@needs("2.10")
def test_the_newer_exporter(project, install, onnx_library):
    install()
    layer, inputs = project().research_code.SplitsLevels(), [torch.randn(PIXELS[0])]
    assert custom_nodes(export_function(layer, inputs)) == []
    install(onnx="fused")
    model = export_function(layer, inputs)
    assert custom_nodes(model) == ["MSDeformAttn"]
    assert_within_rounding(*run(open_session(model), inputs), layer(*inputs).detach())


def test_an_export_adds_no_warnings_and_other_traces_stay_as_they_were(project, install):
    install()
    layer, pixels = project().research_code.CountsPoints(), torch.randn(PIXELS[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        install(onnx="fused")
        export_by_tracing(layer, [pixels])
    assert [
        one.message for one in caught if Path(wg.__file__).parent in Path(one.filename).parents
    ] == []
    traced = torch.jit._trace.trace(layer, pixels, check_trace=False)
    assert "warpgather" not in str(traced.inlined_graph)


EXPORT = """
    import sys
    import torch, onnxruntime, research_code

    layer, pixels = research_code.CallsGlobal(), torch.randn(2, 41, 8)
    options = {"dynamo": False} if "dynamo" in torch.onnx.export.__code__.co_varnames else {}
    torch.onnx.export(layer, (pixels,), sys.argv[1], input_names=["x"], opset_version=16, **options)
    session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
    [output] = session.run(None, {"x": pixels.numpy()})
    assert torch.allclose(torch.from_numpy(output), layer(pixels), atol=1e-5)
"""


def test_the_command(tmp_path, onnx_library):
    code = (Path(__file__).parents[1] / "support" / "research_code.py").read_text()
    write_files(tmp_path, {"export.py": EXPORT, "research_code.py": code})
    finished = warpgather("run", "--onnx", "fused", "export.py", "fused.onnx", cwd=tmp_path)
    assert "exported ms_deform_attn to ONNX" in finished.stderr
    assert "no export" not in finished.stderr
    assert custom_nodes(onnx.load(tmp_path / "fused.onnx")) == ["MSDeformAttn"]
    without_torch = "import onnxruntime; onnxruntime.InferenceSession('fused.onnx')"
    finished = warpgather("run", "--onnx", "fused", "-c", without_torch, cwd=tmp_path)
    assert "no export to ONNX reached an operator of warpgather" in finished.stderr
    warpgather("run", "export.py", "plain.onnx", cwd=tmp_path)
    serve = "import onnxruntime; onnxruntime.InferenceSession('plain.onnx')"
    python("-c", WITHOUT_WARPGATHER + serve, cwd=tmp_path)


def test_a_choice_for_the_process_outlasts_a_block(project, install):
    with wg.onnx.exporting("standard"):
        install(onnx="tensorrt")
    layer = project().research_code.CallsGlobal()
    assert custom_nodes(export_by_tracing(layer, [torch.randn(PIXELS[0])])) == [PLUGIN]


def test_unknown_nodes_are_refused(install, capsys):
    with pytest.raises(ValueError, match=r"onnx must be one of \['standard', .*, but got 'fast'"):
        install(onnx="fast")
    with pytest.raises(SystemExit):
        importlib.import_module("warpgather._cli").main(["run", "--onnx", "export.py"])
    assert "--onnx must be one of" in capsys.readouterr().err
