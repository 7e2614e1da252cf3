"""onnxslim, which ultralytics runs on each file, removes whatever it takes to have no effect."""

import onnxslim
import pytest
import torch
from exporting import export_by_tracing, open_session, run
from frozen_sizes import FROZEN
from onnx_forms import assert_within_rounding


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a tensor", "discrete", "aggregation", "a window"])
def test_a_file_with_frozen_sizes_still_refuses_larger_maps(name):
    function, other = FROZEN[name], torch.randn(3, 4, 4, 6)
    model = export_by_tracing(function, [torch.randn(2, 4, 4, 6)], None, [[0, 2, 3]], 11)
    session = open_session(onnxslim.slim(model))
    assert_within_rounding(*run(session, [other]), function(other))
    with pytest.raises(Exception, match="running Gather node"):
        run(session, [torch.randn(2, 4, 8, 12)])
