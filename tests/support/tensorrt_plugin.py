"""A stand-in for TensorRT's plugin. Nothing here runs TensorRT."""

import torch
from exporting import custom_nodes, feed_for
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx_forms import BILINEAR, FORMS, export_forms, make_inputs
from versions import zip_equal

import warpgather as wg
from warpgather._accuracy import TOLERANCES, relative_error

VERSIONS = {"tensorrt": b"1", "tensorrt-plugin-2": b"2"}


class MultiscaleDeformableAttnPlugin_TRT(OpRun):
    """Takes what both versions' `supportsFormatCombination` and `configurePlugin` do."""

    op_domain = "trt.plugins"

    def _run(self, *arrays, plugin_version, plugin_namespace):
        assert plugin_version in ("1", "2")
        assert plugin_namespace == ""
        value, shapes, starts, locations, weights = tensors = [torch.tensor(x) for x in arrays]
        assert [tensor.dim() for tensor in tensors] == [4, 2, 1, 6, 5]
        assert shapes.dtype == starts.dtype == torch.int32
        assert value.dtype == locations.dtype == weights.dtype == torch.float32
        output = wg.reference.ms_deform_attn(
            value, shapes, locations, weights, level_start_index=starts
        )
        return (output.unflatten(2, value.shape[2:]).numpy(),)


def check_every_form(target, **options):
    """Every bilinear form becomes the plugin, and the rest stays standard."""
    forms = {**BILINEAR, "geometric": FORMS["geometric"]}
    model = export_forms(forms, target, **options)
    assert custom_nodes(model) == ["MultiscaleDeformableAttnPlugin_TRT"] * len(BILINEAR)
    attributes = [one for node in model.graph.node for one in node.attribute]
    assert {one.s for one in attributes if one.name == "plugin_version"} == {VERSIONS[target]}

    inputs = make_inputs(3, 7, other_geometry=True)
    evaluator = ReferenceEvaluator(model, new_ops=[MultiscaleDeformableAttnPlugin_TRT])
    outputs = evaluator.run(None, feed_for(evaluator.input_names, inputs))
    for (name, form), output in zip_equal(forms.items(), outputs):
        want = form(inputs)
        assert output.shape == want.shape, name
        assert relative_error(torch.tensor(output), want) <= TOLERANCES[want.dtype], name
