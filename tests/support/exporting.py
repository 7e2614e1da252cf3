"""Exports a module to ONNX, and runs the result on tensors."""

import contextlib
import io

import onnx
import onnxruntime
import torch
from versions import is_at_least, zip_equal

import warpgather as wg


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def export(module, arguments, target="standard", **options):
    table = None if target == "standard" else wg.onnx.translations(target)
    module = module.eval() if isinstance(module, torch.nn.Module) else module
    model = torch.onnx.export(
        module, arguments, custom_translation_table=table, verbose=False, **options
    ).model_proto
    onnx.checker.check_model(model, full_check=True)
    return model


def export_function(function, inputs, target="standard", dynamic_axes=None, **options):
    """`dynamic_axes` has the axes of each input."""
    if dynamic_axes is not None:
        dynamic = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic_axes]
        options["dynamic_shapes"] = (dynamic,)
    return export(Function(function), (list(inputs),), target, **options)


def export_by_tracing(function, inputs, target=None, dynamic_axes=(), opset=None):
    """With the older exporter, which leaves out the inputs that are not used."""
    names = [f"traced{slot}" for slot in range(len(inputs))]
    axes = {
        name: {axis: f"{name}_{axis}" for axis in free} for name, free in zip(names, dynamic_axes)
    }
    with wg.onnx.exporting(target) if target else contextlib.nullcontext():
        torch.onnx.export(
            Function(function).eval(),
            (list(inputs),),
            file := io.BytesIO(),
            input_names=names,
            dynamic_axes=axes,
            opset_version=opset or 16,
            **({"dynamo": False} if is_at_least("2.5") else {}),
        )
    model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model, full_check=True)
    return model


def open_session(model, library=None, threads=2):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if library is not None:
        options.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def run(session, inputs):
    names = [declared.name for declared in session.get_inputs()]
    return [torch.from_numpy(output) for output in session.run(None, feed_for(names, inputs))]


def feed_for(names, inputs):
    if names[0].startswith("traced"):
        inputs = [inputs[int(name[len("traced") :])] for name in names]
    return {name: tensor.detach().cpu().numpy() for name, tensor in zip_equal(names, inputs)}


def custom_nodes(model):
    return [node.op_type for node in model.graph.node if node.domain]


def largest_inner_rank(model):
    """Of the tensors that nodes make. Inputs have whatever rank the caller gave them."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    types = {tensor.name: tensor.type.tensor_type for tensor in [*graph.value_info, *graph.output]}
    # Only these can make a tensor of more axes than those they read.
    growing = {"Reshape", "Unsqueeze", "Expand", "Gather", "ConstantOfShape"}
    made = [types[node.output[0]] for node in graph.node if node.op_type in growing]
    assert all(tensor.HasField("shape") for tensor in made)
    return max(len(tensor.shape.dim) for tensor in made)
