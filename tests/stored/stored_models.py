"""What a release stores for these tests. `python stored_models.py FOLDER` writes it.

Run that with an old PyTorch: a later one reads its programs, but not the reverse.
"""

import functools
import re
import shutil
import sys
from pathlib import Path

import research_code
import torch
import transformers
from torch import nn
from transformers.models.deformable_detr import modeling_deformable_detr
from transformers.models.yoso import modeling_yoso

import warpgather as wg
from warpgather.compat.tileops import MaxPool2dKernel

SHAPES = research_code.SHAPES


def numbers(*shape):
    count = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (count * count * 0.37 + 1).sin().view(shape).float()


def attention_inputs():
    return numbers(2, 41, 2, 4), 0.5 + 0.6 * numbers(2, 3, 2, 2, 3, 2), numbers(2, 3, 2, 2, 3)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, first, second, third):
        return self.function(first, second, third)


def _attention(value, locations, weights):
    return wg.ms_deform_attn(value, SHAPES, locations, weights)


def _attention_variants(value, locations, weights):
    options = {"points_per_level": [4, 2], "mode": "discrete", "softmax": True}
    return wg.ms_deform_attn(value, SHAPES, locations.flatten(3, 4), weights.flatten(3), **options)


def _geometric(value, locations, weights):
    return wg.geometric_kernel_attn(value, SHAPES, locations * 7, weights)


def _aggregation(value, locations, weights):
    samples = (locations[:, :, :, :1, 0], weights[:, :, :, None, :, :2])
    return wg.deformable_aggregation(value.flatten(2), [SHAPES], *samples)


def _lsh(value, locations, weights):
    tokens, hashing = value.flatten(2), {"num_hashes": 4, "code_bits": 2}
    output = wg.lsh_attention(tokens, tokens, tokens, **hashing, signs=numbers(2, 3, 1, 32))
    codes = wg.lsh.fast_hash(tokens, tokens, **hashing, signs=numbers(2, 3, 1, 8))
    return output + wg.lsh.cumulation(*codes, tokens.detach())


def _pooling(value, locations, weights):
    return wg.max_pool2d(value, 2, 1)


def _sampling(*inputs):
    return _attention(*inputs) + _geometric(*inputs) + _aggregation(*inputs)


PROGRAMS = {
    "ms_deform_attn": _attention,
    "ms_deform_attn_variants": _attention_variants,
    "geometric_kernel_attn": _geometric,
    "deformable_aggregation": _aggregation,
    "lsh": _lsh,
    "max_pool2d": _pooling,
}


def _transformers_layer():
    config = transformers.DeformableDetrConfig(
        d_model=8, num_feature_levels=2, backbone_config=transformers.ResNetConfig()
    )
    return modeling_deformable_detr.DeformableDetrMultiscaleDeformableAttention(config, 2, 3)


def _yoso_layer():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hash": 4, "hash_code_len": 2}
    return modeling_yoso.YosoSelfAttention(transformers.YosoConfig(**sizes, use_expectation=False))


ACCELERATED = {
    "global": research_code.CallsGlobal,
    "decorated": research_code.Decorated,
    "extension": research_code.CallsExtension,
    "attribute": research_code.HoldsFunction,
    "merged levels": research_code.MergesLevels,
    "channels first": research_code.HasChannelsFirst,
    "counted points": research_code.CountsPoints,
    "split levels": research_code.SplitsLevels,
    "transformers": _transformers_layer,
    "yoso": _yoso_layer,
    "pooling": functools.partial(nn.MaxPool2d, 3, 2),
}
OURS = {
    "our attention": functools.partial(wg.nn.MSDeformAttn, 8, 2, 2, 3),
    "our pooling": functools.partial(wg.nn.MaxPool2d, 3, 2),
}
FUNCTIONS = (
    "accelerate",
    "deformable_aggregation",
    "feature_maps_format",
    "geometric_kernel_attn",
    "lsh_attention",
    "max_pool2d",
    "ms_deform_attn",
    *(f"{package}lsh.{name}" for package in ("", "reference.") for name in wg.lsh.__all__),
    *(f"reference.{name}" for name in wg.reference.__all__ if name != "lsh"),
)


def function_named(name):
    return functools.reduce(getattr, name.split("."), wg)


def run_layer(name, layer):
    pixels, points = numbers(2, 41, 8).requires_grad_(), numbers(2, 41, 2, 2).abs()
    torch.manual_seed(0)
    if name == "transformers":
        geometry = {"spatial_shapes": torch.tensor(SHAPES), "spatial_shapes_list": SHAPES}
        output = layer(pixels, None, pixels, reference_points=points, **geometry)[0]
    elif name == "our attention":
        output = layer(pixels, points, pixels, SHAPES)
    else:
        output = layer(pixels)[0] if name == "yoso" else layer(pixels)
    return [output.detach(), *torch.autograd.grad(output.sin().sum(), pixels)]


def run_program(program):
    value, *samples = attention_inputs()
    output = program(value.requires_grad_(), *samples)
    return [output.detach(), *torch.autograd.grad(output.sin().sum(), value)]


def write(folder):
    from warpgather._cli import main

    folder.mkdir()
    torch.manual_seed(0)
    layers = nn.ModuleDict({name: build() for name, build in (ACCELERATED | OURS).items()})
    nn.init.normal_(layers["our attention"].sampling_offsets.weight)
    report = wg.accelerate(layers)
    assert not report.skipped
    held = {
        "layers": layers,
        "report": report,
        "functions": {name: function_named(name) for name in FUNCTIONS},
        "tileops": MaxPool2dKernel(2, 41, 2, 4, 2, 2, 1, 1, 0, 0, 1, 1, False, torch.float32),
    }
    torch.save(held, folder / "pickled.pt")

    results = {name: run_layer(name, layer) for name, layer in layers.items()}
    for name, function in PROGRAMS.items():
        program = torch.export.export(Calls(function), attention_inputs())
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"{name}.pt2")
        results[name] = run_program(function)

    table = wg.onnx.translations("fused")
    model = torch.onnx.export(
        Calls(_sampling).eval(), attention_inputs(), custom_translation_table=table
    )
    for node in model.model.graph:
        node.metadata_props.clear()
    model.save(folder / "fused.onnx")
    results["fused"] = _sampling(*attention_inputs())
    torch.save(results, folder / "results.pt")

    main(["kernels", str(folder / "kernels")])
    shutil.make_archive(folder / "kernels", "zip", folder / "kernels")
    shutil.rmtree(folder / "kernels")
    header = (Path(__file__).parents[2] / "include/warpgather/c_api.h").read_text()
    symbols = sorted(set(re.findall(r"(warpgather_\w+)\(", header)))
    (folder / "c_symbols.txt").write_text("\n".join(symbols) + "\n")
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    operators = sorted(name for space, _, name in names if space == "warpgather")
    schemas = (str(getattr(torch.ops.warpgather, name).default._schema) for name in operators)
    kept = (schema for schema in schemas if not re.match(r"\w+::_(c|\w+_backward)", schema))
    (folder / "schemas.txt").write_text("\n".join(kept) + "\n")


if __name__ == "__main__":
    import stored_models  # So that the files do not name `__main__`.

    stored_models.write(Path(sys.argv[1]))
