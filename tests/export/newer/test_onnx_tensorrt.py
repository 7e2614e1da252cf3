"""The graph for TensorRT, with a stand-in for its plugin."""

import pytest
import torch
from exporting import export_function
from onnx_forms import ATTENTION, Inputs, make_inputs
from tensorrt_plugin import check_every_form


def test_every_bilinear_form_becomes_the_plugin_and_the_rest_stays_standard():
    check_every_form("tensorrt")


@pytest.mark.parametrize("form", ["discrete", "float64"])
def test_a_form_that_the_plugin_lacks_is_refused(form):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"TensorRT's plugin needs .*{form}"):
        export_function(lambda *x: ATTENTION[form](Inputs(*x)), make_inputs(), "tensorrt")
