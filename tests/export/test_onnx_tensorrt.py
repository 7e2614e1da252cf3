"""The graph for TensorRT, with a stand-in for its plugin. Nothing here runs TensorRT."""

import pytest
import torch
from exporting import custom_nodes, export_function
from forms import ATTENTION, BILINEAR, FORMS, Inputs, export_forms, make_inputs
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import warpgather as wg
from warpgather._accuracy import TOLERANCES, relative_error


class MultiscaleDeformableAttnPlugin_TRT(OpRun):
    """Takes what the plugin's `supportsFormatCombination` and `configurePlugin` do."""

    op_domain = "trt.plugins"

    def _run(self, *arrays, plugin_version, plugin_namespace):
        assert (plugin_version, plugin_namespace) == ("1", "")
        value, shapes, starts, locations, weights = tensors = [torch.tensor(x) for x in arrays]
        assert [tensor.dim() for tensor in tensors] == [4, 2, 1, 6, 5]
        assert shapes.dtype == starts.dtype == torch.int32
        assert value.dtype == locations.dtype == weights.dtype == torch.float32
        output = wg.reference.ms_deform_attn(
            value, shapes, locations, weights, level_start_index=starts
        )
        return (output.unflatten(2, value.shape[2:]).numpy(),)


def test_every_bilinear_form_becomes_the_plugin_and_the_rest_stays_standard():
    forms = BILINEAR | {"geometric": FORMS["geometric"]}
    model = export_forms(forms, "tensorrt")
    assert custom_nodes(model) == ["MultiscaleDeformableAttnPlugin_TRT"] * len(BILINEAR)

    inputs = make_inputs(3, 7, other_geometry=True)
    feed = {one.name: x.numpy() for one, x in zip(model.graph.input, inputs, strict=True)}
    outputs = ReferenceEvaluator(model, new_ops=[MultiscaleDeformableAttnPlugin_TRT]).run(
        None, feed
    )
    for (name, form), output in zip(forms.items(), outputs, strict=True):
        want = form(inputs)
        assert output.shape == want.shape, name
        assert relative_error(torch.tensor(output), want) <= TOLERANCES[want.dtype], name


@pytest.mark.parametrize("form", ["discrete", "float64"])
def test_a_form_that_the_plugin_lacks_is_refused(form):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"TensorRT's plugin needs .*{form}"):
        export_function(lambda *x: ATTENTION[form](Inputs(*x)), make_inputs(), "tensorrt")
