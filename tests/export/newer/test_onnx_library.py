"""The custom-operator library, on graphs that are built node by node.

These graphs are version 1 of the domain. Later releases must run them unchanged.
"""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
from exporting import export_by_tracing, feed_for, open_session, run
from installing import python
from msda_cases import make_case
from onnx import helper
from onnx_forms import CAMERA_STARTS, CAMERAS, LEVELS, STARTS, make_inputs

import warpgather as wg
from warpgather._accuracy import relative_error
from warpgather.reference._sampling import locations_around

BILINEAR = {"mode": "bilinear", "softmax": 0}


def open_node(library, op_type, inputs, threads=2, **attributes):
    """An input that is None is left out."""
    names = ["" if tensor is None else f"input{slot}" for slot, tensor in enumerate(inputs)]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.numpy().dtype), None)
        for name, x in zip(names, inputs, strict=True)
        if name
    ]
    output = helper.make_tensor_value_info("output", declared[0].type.tensor_type.elem_type, None)
    node = helper.make_node(op_type, names, ["output"], domain="warpgather", **attributes)
    model = helper.make_model(
        helper.make_graph([node], "one node", declared, [output]),
        opset_imports=[helper.make_opsetid("", 18), helper.make_opsetid("warpgather", 1)],
        ir_version=8,
    )
    return open_session(model, library, threads)


def run_node(library, op_type, inputs, **options):
    session = open_node(library, op_type, inputs, **options)
    return run(session, [tensor for tensor in inputs if tensor is not None])[0]


def assert_same(got, want):
    assert got.shape == want.shape
    assert relative_error(got, want) <= 2e-5


def test_version_1_attention(onnx_library):
    x = make_inputs()
    inputs = [x.value, x.shapes, x.locations, x.weights]
    assert_same(
        run_node(onnx_library, "MSDeformAttn", inputs, **BILINEAR),
        wg.reference.ms_deform_attn(*inputs),
    )


def test_version_1_attention_with_starts_and_all_attributes(onnx_library):
    x = make_inputs()
    inputs = [x.value, x.shapes, x.locations.flatten(3, 4), x.weights.flatten(3)]
    options = {"mode": "discrete", "softmax": 1, "points_per_level": [1, 5]}
    assert_same(
        run_node(onnx_library, "MSDeformAttn", [*inputs, x.starts], **options),
        wg.reference.ms_deform_attn(*inputs, level_start_index=STARTS, **options),
    )


@pytest.mark.parametrize("numbers", [2, 4])
def test_version_1_attention_around_reference_points(onnx_library, numbers):
    x = make_inputs()
    points = x.points[..., :numbers]
    inputs = [x.value, x.shapes, x.locations, x.weights, None, points]
    locations = locations_around(LEVELS, points, x.locations)
    assert_same(
        run_node(onnx_library, "MSDeformAttn", inputs, **BILINEAR),
        wg.reference.ms_deform_attn(x.value, LEVELS, locations, x.weights),
    )


def test_version_1_geometric_attention(onnx_library):
    x = make_inputs()
    inputs = [x.value, x.shapes, x.pixel_locations, x.weights]
    assert_same(
        run_node(onnx_library, "GeometricKernelAttn", [*inputs, x.starts]),
        wg.reference.geometric_kernel_attn(*inputs, level_start_index=STARTS),
    )


def test_version_1_aggregation(onnx_library):
    x = make_inputs()
    inputs = [x.value.flatten(2), torch.tensor(CAMERAS), x.camera_locations, x.camera_weights]
    assert_same(
        run_node(onnx_library, "DeformableAggregation", [*inputs, x.camera_starts]),
        wg.reference.deformable_aggregation(*inputs, start_index=CAMERA_STARTS),
    )


@pytest.mark.parametrize(
    ("slot", "change", "message"),
    [
        (0, lambda value: value[0], r"value must have shape \[batch, pixels, heads, channels\]"),
        (0, lambda value: value[:, :40], "describes 41 pixels, but value has only 40"),
        (1, lambda shapes: -shapes, r"spatial_shapes\[0\] must be a height and a width"),
        (1, lambda shapes: shapes.float(), "spatial_shapes must be int32 or int64"),
        (2, lambda locations: locations > 0, "locations must hold floats.* element type 9"),
        (3, lambda weights: weights[:, :2], "weights must have shape"),
        (3, lambda weights: weights.sum(), "weights must have shape"),
    ],
)
def test_bad_input_is_an_error(onnx_library, slot, change, message):
    x = make_inputs()
    inputs = [x.value, x.shapes, x.locations, x.weights]
    inputs[slot] = change(inputs[slot])
    with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*{message}"):
        run_node(onnx_library, "MSDeformAttn", inputs, **BILINEAR)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": "cubic"}, "mode must be 'bilinear' or 'discrete', but got 'cubic'"),
        ({"mode": 1}, "mode must be .* but got no string"),
        ({"softmax": 2}, "softmax must be 0 or 1, but got 2"),
        ({"softmax": None}, "softmax must be 0 or 1, but got no integer"),
        ({"points_per_level": [6]}, "a count for each of the 2 levels, but has 1"),
    ],
)
def test_a_bad_attribute_is_an_error(onnx_library, change, message):
    x = make_inputs()
    inputs = [x.value, x.shapes, x.locations, x.weights]
    with pytest.raises(Exception, match=message):
        run_node(onnx_library, "MSDeformAttn", inputs, **BILINEAR | change)


@pytest.mark.parametrize("threads", [1, 3])
def test_any_pool_and_runs_side_by_side_give_our_bits(onnx_library, threads):
    cases = [make_case("cpu", queries=queries) for queries in range(300, 308)]

    def inputs(case):
        return [case.value, torch.tensor(case.shapes), case.locations, case.weights]

    session = open_node(onnx_library, "MSDeformAttn", inputs(cases[0]), threads=threads, **BILINEAR)
    with ThreadPoolExecutor(4) as callers:
        outputs = list(callers.map(lambda case: run(session, inputs(case))[0], cases))
    assert all(map(torch.equal, outputs, [case.forward() for case in cases]))


def test_it_exports_only_its_entry_point_and_needs_no_framework(onnx_library):
    def output_of(*command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    symbols = output_of("nm", "--dynamic", "--defined-only", onnx_library)
    assert [line.split()[-1] for line in symbols.splitlines()] == ["RegisterCustomOps"]
    needed = [
        line for line in output_of("readelf", "-d", onnx_library).splitlines() if "NEEDED" in line
    ]
    assert needed
    assert not [line for line in needed if "torch" in line or "onnx" in line or "cuda" in line]


SERVE = """
import sys
sys.modules["torch"] = sys.modules["warpgather"] = None
import numpy, onnxruntime, warpgather_onnxruntime
options = onnxruntime.SessionOptions()
for given in (None, options, options):
    session = warpgather_onnxruntime.session("model.onnx", given)
    numpy.save("output", session.run(None, dict(numpy.load("inputs.npz")))[0])
"""


def test_the_serving_package_needs_no_pytorch_and_takes_options_again(onnx_library, tmp_path):
    """`make check-installs` does the same with that package's own wheel."""
    source = Path(__file__).parents[3] / "serving" / "warpgather_onnxruntime"
    shutil.copy(onnx_library, shutil.copytree(source, tmp_path / source.name))

    def attend(value, locations, weights):
        return wg.ms_deform_attn(value, LEVELS, locations, weights)

    inputs = make_inputs()[:3]
    model = export_by_tracing(attend, inputs, "fused")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    numpy.savez(tmp_path / "inputs", **feed_for([one.name for one in model.graph.input], inputs))
    python("-c", SERVE, cwd=tmp_path)
    assert torch.equal(torch.from_numpy(numpy.load(tmp_path / "output.npy")), attend(*inputs))
