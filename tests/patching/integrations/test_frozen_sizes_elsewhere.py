"""Other tools must keep the check of a file whose sizes are frozen."""

import sys

import onnxslim
import pytest
import torch
from exporting import export_by_tracing, open_session, run
from frozen_sizes import FREE, FROZEN
from onnx_forms import assert_within_rounding

pytestmark = pytest.mark.filterwarnings("ignore")
sys.modules.setdefault("openvino_telemetry", None)  # It must send nothing.
EXACTLY = {"INFERENCE_PRECISION_HINT": "f32"}


def export(name):
    return export_by_tracing(FROZEN[name], [torch.randn(2, 4, 4, 6)], None, [[0, 2, 3]], 11)


@pytest.mark.parametrize("name", FROZEN)
def test_after_onnxslim(name):
    """ultralytics runs it on each file, and it removes whatever it takes to have no effect."""
    session, other = open_session(onnxslim.slim(export(name))), torch.randn(3, 4, 4, 6)
    assert_within_rounding(*run(session, [other]), FROZEN[name](other))
    with pytest.raises(Exception, match=r"running (Gather|Reshape) node"):
        run(session, [torch.randn(2, 4, 8, 12)])


@pytest.mark.parametrize("name", FROZEN)
def test_in_openvino(name):
    """Its Gather gives zeros for an index out of range."""
    import openvino

    core, other = openvino.Core(), torch.randn(3, 4, 4, 6)
    model = core.read_model(export(name).SerializeToString())
    compiled = core.compile_model(model, "CPU", EXACTLY)
    assert_within_rounding(torch.from_numpy(compiled(other.numpy())[0]), FROZEN[name](other))
    with pytest.raises(RuntimeError, match="Reshape"):
        compiled(torch.randn(2, 4, 8, 12).numpy())


@pytest.mark.parametrize("name", FREE)
def test_sizes_that_are_not_frozen_may_change_in_both(name):
    import openvino

    model = export_by_tracing(FREE[name], [torch.randn(2, 4, 4, 6)], None, [[0, 2, 3]], 11)
    model, larger, core = onnxslim.slim(model), torch.randn(3, 4, 8, 12), openvino.Core()
    assert_within_rounding(*run(open_session(model), [larger]), FREE[name](larger))
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", EXACTLY)
    assert_within_rounding(torch.from_numpy(compiled(larger.numpy())[0]), FREE[name](larger))
