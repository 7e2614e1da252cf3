"""What is imported when, and what cannot be exported."""

import sys

import pytest
import torch
from exporting import export_function, open_session, run
from installing import python
from onnx_forms import LEVELS, make_inputs

import warpgather as wg
from warpgather._ops.ms_deform_attn import around_reference_points


def test_onnx_is_imported_only_by_an_export_and_the_first_needs_no_preparation(tmp_path):
    program = """if True:
        import sys, torch, warpgather as wg
        assert not {"onnx", "onnx_ir", "onnxscript", "onnxruntime"} & set(sys.modules)
        traced = torch.export.export(wg.nn.MaxPool2d(2), (torch.zeros(1, 1, 4, 4),))
        print([node.op_type for node in torch.onnx.export(traced).model.graph])
    """
    assert python("-c", program, cwd=tmp_path).stdout.endswith("['MaxPool']\n")


def test_a_missing_package_is_explained(monkeypatch):
    monkeypatch.delitem(sys.modules, "warpgather.onnx._dynamo", raising=False)
    monkeypatch.delattr(wg.onnx, "_dynamo", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs onnx\. Run `pip install"):
        wg.onnx.translations("fused")


def test_an_unknown_target_is_refused():
    with pytest.raises(ValueError, match=r"must be one of \['standard', .*, but got 'openvino'"):
        wg.onnx.translations("openvino")


def test_a_missing_library_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(sys.modules["warpgather"], "__path__", [str(tmp_path)])
    with pytest.raises(RuntimeError, match=r"without ONNX Runtime's headers.*ONNXRUNTIME_ROOT"):
        wg.onnx.runtime_library()


def test_lsh_attention_is_refused():
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"LSH attention .* cannot be exported"):
        export_function(wg.lsh_attention, torch.randn(3, 2, 8, 32).unbind())


@pytest.mark.parametrize(
    ("shapes", "change", "axes", "message"),
    [
        (LEVELS, lambda w: w.transpose(3, 4), [], r"weights must have shape \[2,5,2,2,3\]"),
        (LEVELS[:1], lambda w: w, [], r"spatial_shapes must have shape \[2, 2\]"),
        ([(5, 7), (6, 5)], lambda w: w, [], "60 pixels, but one is 6x5 from pixel 35"),
        (LEVELS, lambda w: w, [4], "needs fixed numbers of levels and points"),
    ],
)
def test_bad_shapes_are_refused(shapes, change, axes, message):
    def attend(value, locations, weights):
        return wg.ms_deform_attn(value, shapes, locations, change(weights))

    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        export_function(attend, make_inputs()[:3], dynamic_axes=[[], axes, axes])


def test_bad_reference_points_are_refused():
    def attend(value, offsets, logits, points):
        return around_reference_points(value, LEVELS, points[..., :3], offsets, logits)

    with pytest.raises(torch.onnx.OnnxExporterError, match=r"2 or 4\], but got \[2,5,2,3\]"):
        export_function(attend, make_inputs()[:4])


@pytest.mark.parametrize("opset", [18, 20, 23])
def test_grid_sample_has_no_mode_since_runtimes_disagree_on_its_names(opset):
    inputs = torch.randn(1, 6, 1, 2), torch.rand(1, 2, 1, 1, 2, 2), torch.rand(1, 2, 1, 1, 2)

    def attend(value, *samples):
        return wg.ms_deform_attn(value, [(2, 3)], *samples)

    model = export_function(attend, inputs, opset_version=opset)
    [node] = [node for node in model.graph.node if node.op_type == "GridSample"]
    assert model.opset_import[0].version == opset
    assert "mode" not in [attribute.name for attribute in node.attribute]
    torch.testing.assert_close(run(open_session(model), inputs), [attend(*inputs)])
