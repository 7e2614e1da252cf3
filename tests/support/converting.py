"""Compiles models with OpenVINO."""

import sys

sys.modules.setdefault("openvino_telemetry", None)  # It must send nothing.


def in_openvino(model):
    """For an ONNX model or an exported program. Some processors would default to bfloat16."""
    import openvino

    core = openvino.Core()
    if hasattr(model, "SerializeToString"):
        converted = core.read_model(model.SerializeToString())
    else:
        converted = openvino.convert_model(model)
    return core.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
