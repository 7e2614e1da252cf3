"""Exports a module to ONNX, and runs the result on tensors."""

import onnx
import onnxruntime
import torch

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
    feed = {name: tensor.cpu().numpy() for name, tensor in zip(names, inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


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
