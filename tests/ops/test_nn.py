"""`wg.nn.MSDeformAttn`, against transformers' port of Deformable DETR's layer."""

import io
import math

import pytest
import torch
from msda_cases import LEVELS
from versions import later, skip_before

import warpgather as wg
from warpgather._accuracy import relative_error

CompileCounterWithBackend = later("torch._dynamo.testing", "CompileCounterWithBackend")


SIZES = {"d_model": 48, "n_levels": 3, "n_heads": 3, "n_points": 4}


def make_layer(device, dtype=torch.float32):
    layer = wg.nn.MSDeformAttn(**SIZES)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return layer.to(device, dtype)


def make_inputs(device, dtype=torch.float32, numbers=2, batch=2, queries=11, shapes=LEVELS):
    pixels = sum(height * width for height, width in shapes)
    sizes = [(batch, queries, 48), (batch, queries, 3, numbers), (batch, pixels, 48)]
    floats = [torch.rand(size).to(device, dtype).requires_grad_() for size in sizes]
    shapes = torch.tensor(shapes, device=device)
    starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
    return (*floats, shapes, starts, torch.rand(batch, pixels).to(device) < 0.2)


def ported(layer):
    """transformers' layer with the same weights, called like ours."""
    from transformers import DeformableDetrConfig
    from transformers.models.deformable_detr import modeling_deformable_detr

    config = DeformableDetrConfig(d_model=48, num_feature_levels=3)
    theirs = modeling_deformable_detr.DeformableDetrMultiscaleDeformableAttention(config, 3, 4)
    theirs.to(layer.value_proj.weight).load_state_dict(layer.state_dict())

    def call(query, points, pixels, shapes, starts, mask):
        return theirs(query, ~mask, pixels, None, None, points, shapes, shapes.tolist(), starts)[0]

    return call, theirs


def results(call, module, inputs):
    output = call(*inputs)
    parameters = [parameter for _, parameter in sorted(module.named_parameters())]
    return [output.detach(), *torch.autograd.grad(output.sin().sum(), [*inputs[:3], *parameters])]


@pytest.mark.parametrize("numbers", [2, 4])
def test_output_and_all_gradients(device, numbers):
    layer, inputs = make_layer(device, torch.float64), make_inputs(device, torch.float64, numbers)
    expected = results(*ported(layer), inputs)
    assert max(map(relative_error, results(layer, layer, inputs), expected)) < 1e-11


@pytest.mark.parametrize("how", ["autocast", "half"])
def test_16_bits(device, how):
    layer, inputs = make_layer(device), make_inputs(device)
    expected = layer(*inputs).detach().double()
    if how == "half":
        skip_before("2.4")  # For matrix products on the CPU.
        layer.half()
        inputs = (*(tensor.detach().half().requires_grad_() for tensor in inputs[:3]), *inputs[3:])
    with torch.autocast(device.type, torch.bfloat16, enabled=how == "autocast"):
        output, *gradients = results(layer, layer, inputs)
    assert output.dtype == (torch.float16 if how == "half" else torch.bfloat16)
    assert relative_error(output, expected) < (2e-3 if how == "half" else 1e-2)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


def test_no_float32_samples_are_kept_under_autocast(device):
    layer, saved = make_layer(device), []
    watching = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
    with torch.autocast(device.type, torch.bfloat16), watching:
        layer(*make_inputs(device))
    samples = [
        tensor.dtype for tensor in saved if tensor.shape[:2] == (2, 11) and tensor.dim() != 4
    ]
    assert set(samples) == {torch.bfloat16}


def test_starts_and_mask_are_optional_and_shapes_may_be_a_list(device):
    layer, (*floats, shapes, starts, mask) = make_layer(device), make_inputs(device)
    assert torch.equal(layer(*floats, LEVELS), layer(*floats, shapes, starts, mask & False))


def test_padding_is_never_read(device):
    layer, (query, points, pixels, *rest) = make_layer(device), make_inputs(device)
    poisoned = pixels.masked_fill(rest[-1][..., None], math.nan)
    assert torch.equal(layer(query, points, poisoned, *rest), layer(query, points, pixels, *rest))


@pytest.mark.parametrize("has_mask", [False, True])
def test_points_may_change_before_the_backward_pass(has_mask):
    layer, (query, points, *rest) = make_layer("cpu"), make_inputs("cpu")
    points, rest = points.detach(), rest if has_mask else rest[:-1]
    want = torch.autograd.grad(layer(query, points, *rest).sum(), query)
    output = layer(query, points, *rest)
    points.add_(0.1)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), query), want)


def test_a_fused_layer_of_transformers_takes_inference_tensors():
    (query, points, pixels, shapes, starts, mask) = make_inputs("cpu")
    theirs = ported(make_layer("cpu"))[1]
    with torch.inference_mode():
        points, mask = points.detach().clone(), ~mask

    def gradients():
        output = theirs(query, mask, pixels, None, None, points, shapes, shapes.tolist(), starts)
        return torch.autograd.grad(output[0].sum(), [query, pixels])

    want = gradients()
    assert wg.accelerate(theirs).fused == [""]
    torch.testing.assert_close(gradients(), want, rtol=1e-4, atol=1e-4)


def test_the_checkpoint_format():
    found = [(name, [*tensor.shape]) for name, tensor in wg.nn.MSDeformAttn().state_dict().items()]
    assert found == [
        ("sampling_offsets.weight", [256, 256]),
        ("sampling_offsets.bias", [256]),
        ("attention_weights.weight", [128, 256]),
        ("attention_weights.bias", [128]),
        ("value_proj.weight", [256, 256]),
        ("value_proj.bias", [256]),
        ("output_proj.weight", [256, 256]),
        ("output_proj.bias", [256]),
    ]


def test_initialisation():
    layer = wg.nn.MSDeformAttn()
    rays = torch.tensor([(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1.0)])
    bias = rays.view(8, 1, 1, 2) * torch.arange(1, 5).view(4, 1)
    torch.testing.assert_close(layer.sampling_offsets.bias, bias.expand(8, 4, 4, 2).flatten())
    nonzero = [name for name, parameter in layer.named_parameters() if parameter.detach().any()]
    assert nonzero == ["sampling_offsets.bias", "value_proj.weight", "output_proj.weight"]
    for projection in (layer.value_proj, layer.output_proj):
        assert projection.weight.abs().max().item() == pytest.approx((6 / 512) ** 0.5, rel=1e-2)


def test_compiles_once_for_all_sizes(device):
    torch.compiler.reset()
    layer, counter = make_layer(device, torch.float64), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for sizes in ({"batch": 5}, {"batch": 6, "queries": 17, "shapes": [(7, 7), (4, 5), (1, 2)]}):
        inputs = make_inputs(device, torch.float64, 4, **sizes)
        torch.testing.assert_close(results(compiled, layer, inputs), results(layer, layer, inputs))
    assert counter.frame_count == 1


def test_an_exported_layer_is_saved_and_loaded(device):
    layer, file = make_layer(device), io.BytesIO()
    torch.export.save(torch.export.export(layer, make_inputs(device)), file)
    file.seek(0)
    inputs = make_inputs(device)
    torch.testing.assert_close(torch.export.load(file).module()(*inputs), layer(*inputs))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "error::torch.jit.TracerWarning")
def test_a_trace_bakes_nothing_in():
    trace = pytest.importorskip("torch.jit._trace").trace
    layer = make_layer("cpu")
    inputs = make_inputs("cpu", batch=3, queries=17, shapes=[(7, 7), (4, 5), (1, 2)])
    torch.testing.assert_close(trace(layer, make_inputs("cpu"))(*inputs), layer(*inputs))


def test_a_device_without_a_kernel_uses_the_reference(monkeypatch):
    layer, inputs = make_layer("cpu"), make_inputs("cpu", numbers=4)
    expected = layer(*inputs)
    monkeypatch.setattr("warpgather._ops.checks._warned_devices", set())
    for module in ("_backend", "_backend.devices"):
        monkeypatch.setattr(f"warpgather.{module}.has_kernels", lambda _: False)
    with pytest.warns(UserWarning, match="no ms_deform_attn kernel for cpu tensors"):
        torch.testing.assert_close(layer(*inputs), expected)


def test_a_captured_graph_replays(gpu):
    layer, inputs = make_layer(gpu), make_inputs(gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(*inputs)
        with torch.cuda.graph(graph):
            output = layer(*inputs)
        inputs[0].normal_()
        graph.replay()
        torch.testing.assert_close(output, layer(*inputs))


@pytest.mark.parametrize(
    ("index", "spoil", "error", "message"),
    [
        (0, lambda t: t[0], RuntimeError, r"query must have shape \[batch, queries, d_model=48\]"),
        (1, lambda t: None, TypeError, "reference_points must be a tensor, but got NoneType"),
        (
            1,
            lambda t: t[..., :1],
            RuntimeError,
            r"reference_points .*xy=2\], but got \[2, 11, 3, 1\]",
        ),
        (
            1,
            lambda t: t[:, :, :2],
            RuntimeError,
            r"reference_points .*levels=3.* got \[2, 11, 2, 2\]",
        ),
        (2, lambda t: t[..., 1:], RuntimeError, r"input_flatten .* but got \[2, 158, 47\]"),
        (3, lambda t: t.cpu() + 1, RuntimeError, "describe[s]? .* pixels, but value has only 158"),
        (5, lambda t: t.float(), RuntimeError, "input_padding_mask must be torch.bool .*float32"),
    ],
)
def test_bad_inputs(index, spoil, error, message):
    inputs = [*make_inputs("cpu")]
    inputs[index] = spoil(inputs[index])
    with pytest.raises(error, match=message):
        make_layer("cpu")(*inputs)


def test_bad_sizes():
    with pytest.raises(ValueError, match="d_model must be a multiple of n_heads=7, but got 256"):
        wg.nn.MSDeformAttn(n_heads=7)
    with pytest.raises(ValueError, match="n_heads must be at least 1, but got 0"):
        wg.nn.MSDeformAttn(n_heads=0)
