"""Other tools must keep the check of a file whose sizes are frozen."""

import onnxslim
import pytest
import torch
from converting import in_openvino
from exporting import export_by_tracing, open_session, run
from frozen_sizes import FREE, FROZEN
from onnx_forms import assert_within_rounding

pytestmark = pytest.mark.filterwarnings("ignore")


def export(function):
    return export_by_tracing(function, [torch.randn(2, 4, 4, 6)], None, [[0, 2, 3]], 11)


@pytest.mark.parametrize("name", FROZEN)
def test_after_onnxslim(name):
    """ultralytics runs it on each file, and it removes whatever it takes to have no effect."""
    session, other = open_session(onnxslim.slim(export(FROZEN[name]))), torch.randn(3, 4, 4, 6)
    assert_within_rounding(*run(session, [other]), FROZEN[name](other))
    with pytest.raises(Exception, match=r"running (Gather|Reshape) node"):
        run(session, [torch.randn(2, 4, 8, 12)])


@pytest.mark.parametrize("name", FROZEN)
def test_in_openvino(name):
    """Its Gather gives zeros for an index out of range."""
    compiled, other = in_openvino(export(FROZEN[name])), torch.randn(3, 4, 4, 6)
    assert_within_rounding(torch.from_numpy(compiled(other.numpy())[0]), FROZEN[name](other))
    with pytest.raises(RuntimeError, match="Reshape"):
        compiled(torch.randn(2, 4, 8, 12).numpy())


@pytest.mark.parametrize("name", FREE)
def test_sizes_that_are_not_frozen_may_change_in_both(name):
    model, larger = onnxslim.slim(export(FREE[name])), torch.randn(3, 4, 8, 12)
    assert_within_rounding(*run(open_session(model), [larger]), FREE[name](larger))
    compiled = in_openvino(model)
    assert_within_rounding(torch.from_numpy(compiled(larger.numpy())[0]), FREE[name](larger))
