"""The projects' own export calls, unedited, with each choice of nodes."""

import onnx
import pytest
import test_rfdetr
import test_ultralytics
import torch
from detectors import randomise
from exporting import custom_nodes, open_session, run
from installing import write_files
from ultralytics import RTDETR

from warpgather._accuracy import relative_error

pytestmark = pytest.mark.filterwarnings("ignore")
NODES = {
    None: [],
    "standard": [],
    "fused": ["MSDeformAttn"] * 2,
    "tensorrt-plugin-2": ["MultiscaleDeformableAttnPlugin_TRT"] * 2,
}


def check(file, target, library, images, want, scores=slice(None)):
    """It compares scores, since a new model's boxes do not depend on its attention."""
    model = onnx.load(str(file))
    assert custom_nodes(model) == NODES[target]
    if "tensorrt" not in str(target):
        session = open_session(model, library if target == "fused" else None)
        got = run(session, [images])[-1]
        assert relative_error(got[..., scores], want[..., scores]) < 2e-5


@pytest.mark.parametrize("target", NODES)
def test_ultralytics_export(install, tmp_path, monkeypatch, onnx_library, target):
    write_files(tmp_path, {"small.yaml": test_ultralytics.ARCHITECTURE})
    monkeypatch.chdir(tmp_path)
    detector, images = RTDETR("small.yaml"), torch.rand(3, 3, 64, 128)
    randomise(detector.model)
    want = detector.model.eval()(images)[0].detach()
    install(onnx=target)
    file = detector.export(format="onnx", imgsz=96, dynamic=True)
    check(file, target, onnx_library, images, want, slice(4, 5))


@pytest.mark.parametrize(("target", "opset"), [(None, 17), ("standard", 14), ("fused", 17)])
def test_rfdetr_export(install, tmp_path, onnx_library, target, opset):
    detector = test_rfdetr.RFDETRNano(**test_rfdetr.SMALL)
    model, images = test_rfdetr.shortened(detector.model.model), torch.rand(3, 3, 128, 128)
    want = model.eval()(images)["pred_logits"].detach()
    install(onnx=target)
    file = detector.export(str(tmp_path), opset_version=opset, dynamic_batch=True, verbose=False)
    check(file, target, onnx_library, images, want)
