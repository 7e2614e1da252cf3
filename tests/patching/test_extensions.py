"""The old extensions' functions, under their own import names."""

import importlib
import pickle

import pytest
import torch
import torch.nn.functional as F
from kernel_calls import KernelCalls
from versions import zip_equal

import warpgather as wg
from warpgather._accuracy import output_and_gradients

SHAPES = [(5, 7), (3, 2)]
STARTS = [8, 1]  # Neither packed nor in order.
V5 = ("value", "spatial_shapes", "level_start_index", "sampling_loc", "attn_weight")
MMCV_V5 = (
    "value",
    "value_spatial_shapes",
    "value_level_start_index",
    "sampling_locations",
    "attention_weights",
)


@pytest.fixture
def load(install, tmp_path):
    for package in ("mmcv", "groundingdino", "plugin"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    install(stand_in=["mx_driving", "tileops"])
    return importlib.import_module


def attention(device, dtype=torch.float64):
    """The five inputs, and a gradient of the output. The batch is no multiple of im2col_step."""
    like = {"device": device, "dtype": dtype}
    value, weights = torch.randn(3, 44, 2, 6, **like), torch.randn(3, 9, 2, 2, 4, **like)
    geometry = [torch.tensor(numbers, device=device) for numbers in (SHAPES, STARTS)]
    locations = 1.2 * torch.rand(3, 9, 2, 2, 4, 2, **like) - 0.1
    return [value, *geometry, locations, weights], torch.randn(3, 9, 12, **like)


def aggregation(device, dtype=torch.float64):
    like = {"device": device, "dtype": dtype}
    geometry = [
        torch.tensor(numbers, device=device, dtype=torch.int32)
        for numbers in ([SHAPES, SHAPES], [[41, 76], [0, 35]])
    ]
    samples = [torch.rand(2, 5, 3, 2, 2, **like), torch.randn(2, 5, 3, 2, 2, 4, **like)]
    return [torch.randn(2, 82, 8, **like), *geometry, *samples], torch.randn(2, 5, 8, **like)


def through(function, inputs, grad_output):
    """The output and three gradients of a function of all five inputs."""
    table, shapes, starts, *samples = inputs
    return output_and_gradients(
        lambda table, *samples: function(table, shapes, starts, *samples),
        [table, *samples],
        grad_output,
    )


def reference_attention(value, shapes, starts, locations, weights):
    return wg.reference.ms_deform_attn(value, shapes, locations, weights, level_start_index=starts)


def reference_aggregation(features, shapes, starts, locations, weights):
    return wg.reference.deformable_aggregation(
        features, shapes, locations, weights, start_index=starts
    )


@pytest.mark.parametrize("name", ["MultiScaleDeformableAttention", "groundingdino._C"])
def test_deformable_detrs_extension(load, device, name):
    extension, (inputs, grad) = load(name), attention(device)
    inputs[0].requires_grad_()
    output = extension.ms_deform_attn_forward(*inputs, 2)
    keywords = dict(zip_equal(V5, inputs))
    gradients = extension.ms_deform_attn_backward(**keywords, grad_output=grad, im2col_step=2)
    assert type(gradients) is list
    assert not any(result.requires_grad for result in [output, *gradients])
    torch.testing.assert_close([output, *gradients], through(reference_attention, inputs, grad))


def test_mmcv_adds_to_the_values_gradient_and_overwrites_the_others(load, device):
    extension, (inputs, grad) = load("mmcv._ext"), attention(device)
    keywords = dict(zip_equal(MMCV_V5, inputs))
    want = through(reference_attention, inputs, grad)
    names = ("grad_value", "grad_sampling_loc", "grad_attn_weight")
    buffers = {name: torch.ones_like(like) for name, like in zip_equal(names, want[1:])}
    output = extension.ms_deform_attn_forward(**keywords, im2col_step=2)
    backward = extension.ms_deform_attn_backward
    assert backward(**keywords, grad_output=grad, **buffers, im2col_step=2) is None
    want[1] += 1
    torch.testing.assert_close([output, *buffers.values()], want)


def test_the_first_version_of_the_extension_takes_no_starts(load, device):
    extension, ((value, shapes, _, *samples), grad) = (
        load("MultiScaleDeformableAttention"),
        attention(device),
    )
    output = extension.ms_deform_attn_forward(value, shapes, *samples, 2)
    gradients = extension.ms_deform_attn_backward(value, shapes, *samples, grad, im2col_step=2)
    want = through(reference_attention, [value, shapes, None, *samples], grad)
    torch.testing.assert_close([output, *gradients], want)


def test_samples_for_more_levels_than_there_are_maps_are_read_flat(load, device):
    """As in UniAD's map head."""
    extension, ((value, shapes, starts, *samples), grad) = load("mmcv._ext"), attention(device)
    inputs = [value, shapes[:1], starts[:1], *samples]

    def flat(value, shapes, starts, locations, weights):
        count = weights.numel() // 2
        first = (
            locations.view(-1, 2)[:count].view(3, 9, 2, 1, 4, 2),
            weights.view(-1)[:count].view(3, 9, 2, 1, 4),
        )
        return reference_attention(value, shapes, starts, *first)

    want = through(flat, inputs, grad)
    buffers = [torch.zeros_like(gradient) for gradient in want[1:]]
    extension.ms_deform_attn_backward(*inputs, grad, *buffers, im2col_step=64)
    torch.testing.assert_close(
        [extension.ms_deform_attn_forward(*inputs, im2col_step=64), *buffers], want
    )


@pytest.mark.filterwarnings("ignore:warpgather has no")
def test_without_kernels_for_the_device_both_passes_run_the_reference(load, monkeypatch):
    extension, (inputs, grad) = load("MultiScaleDeformableAttention"), attention("cpu")
    monkeypatch.setattr("warpgather._backend.has_kernels", lambda tensor: False)
    with KernelCalls() as calls:
        got = [
            extension.ms_deform_attn_forward(*inputs, 2),
            *extension.ms_deform_attn_backward(*inputs, grad, 2),
        ]
    torch.testing.assert_close(
        (got, calls.of_warpgather), (through(reference_attention, inputs, grad), 0)
    )


def test_a_wrong_buffer_is_refused_before_any_is_written(load):
    inputs, grad = attention("cpu")
    buffers = [torch.zeros_like(inputs[slot]) for slot in (0, 3, 4)]
    buffers[2] = buffers[2].expand(2, *buffers[2].shape)
    with pytest.raises(RuntimeError, match=r"grad_attn_weight must be .*\[3, 9, 2, 2, 4\].*\[2, 3"):
        load("mmcv._ext").ms_deform_attn_backward(*inputs, grad, *buffers, im2col_step=64)
    assert not any(buffer.any() for buffer in buffers)


def test_other_operators_exist_and_raise_when_called(load):
    operator = load("mmcv._ext").softnms
    with pytest.raises(NotImplementedError, match=r"not replace mmcv._ext.softnms.*not installed"):
        operator()
    assert not hasattr(load("mmcv._ext"), "__wrapped__")


@pytest.mark.parametrize("package", ["", "plugin."])
def test_sparse4ds_extension_adds_to_all_three_buffers(load, device, package):
    extension, (inputs, grad) = load(f"{package}deformable_aggregation_ext"), aggregation(device)
    output, *gradients = through(reference_aggregation, inputs, grad)
    buffers = [torch.ones_like(gradient) for gradient in gradients]
    assert extension.deformable_aggregation_backward(*inputs, grad, *buffers) is None
    torch.testing.assert_close(extension.deformable_aggregation_forward(*inputs), output)
    torch.testing.assert_close(buffers, [gradient + 1 for gradient in gradients])


@pytest.mark.parametrize("project", ["MapTR", "mx_driving"])
def test_geometric_kernel_attention(load, device, project):
    (value, shapes, starts, locations, weights), grad = attention(device)
    pixels = (locations * 9).round()

    def on(function):
        return output_and_gradients(function, [value, weights], grad)

    want = on(
        lambda v, w: wg.reference.geometric_kernel_attn(
            v, shapes, pixels, w, level_start_index=starts
        )
    )
    if project == "MapTR":
        extension = load("GeometricKernelAttention")
        inputs = (value, shapes, starts, pixels.long(), weights)
        got = [extension.geometric_kernel_attn_cuda_forward(*inputs, 2)]
        got += extension.geometric_kernel_attn_cuda_backward(*inputs, grad, 2)
    else:
        attend = load("mx_driving").geometric_kernel_attention
        got = on(lambda v, w: attend(v, shapes.int(), starts.int(), pixels, w))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("module", ["mx_driving", "mx_driving.fused"])
def test_mx_driving(load, device, module):
    library, (inputs, grad) = load(module), attention(device)
    for function in (
        library.multi_scale_deformable_attn,
        library.npu_multi_scale_deformable_attn_function,
        library.MultiScaleDeformableAttnFunction.apply,
    ):
        want = through(reference_attention, inputs, grad)
        torch.testing.assert_close(through(function, inputs, grad), want)
    inputs, grad = aggregation(device)
    for function in (library.npu_deformable_aggregation, load("mx_driving").deformable_aggregation):
        want = through(reference_aggregation, inputs, grad)
        torch.testing.assert_close(through(function, inputs, grad), want)


def test_mx_driving_widens_only_attention_and_only_under_autocast(load, device):
    library = load("mx_driving")
    (of_attention, _), (of_anchors, _) = (
        f(device, torch.bfloat16) for f in (attention, aggregation)
    )
    assert library.multi_scale_deformable_attn(*of_attention).dtype == torch.bfloat16
    with torch.autocast(device.type, torch.bfloat16):
        assert library.multi_scale_deformable_attn(*of_attention).dtype == torch.float32
        assert library.deformable_aggregation(*of_anchors).dtype == torch.bfloat16


def test_flash_deform_attn(load, device):
    (value, shapes, starts, locations, logits), grad = attention(device)
    packed = torch.cat([locations.flatten(3), logits.flatten(3)], 3)

    def unpacking(value, packed):
        weights = packed[..., 16:].softmax(-1).view_as(logits)
        return reference_attention(
            value, shapes, starts, packed[..., :16].view_as(locations), weights
        )

    want = output_and_gradients(unpacking, [value, packed], grad)
    extension, inputs = load("DCNv4").ext, (value, shapes, starts, packed)
    got = [extension.flash_deform_attn_forward(*inputs, 64, 4, 8, 256)]
    got += extension.flash_deform_attn_backward(*inputs, grad, 64, 4, 1, 256)
    torch.testing.assert_close(got, want)
    for module in ("DCNv4", "DCNv4.functions"):
        apply = load(module).FlashDeformAttnFunction.apply
        got = output_and_gradients(
            lambda v, p, apply=apply: apply(v, shapes, starts, p, 64, 4), [value, packed], grad
        )
        torch.testing.assert_close(got, want)
    with pytest.raises(RuntimeError, match=r"sampling_loc_attn must .* 48\] for 2 levels and K=8"):
        apply(*inputs, 64)


def test_flash_deform_attn_as_a_layer_does_not_round_its_locations(load):
    layer = load("DCNv4").FlashDeformAttn(d_model=8, n_levels=2, n_heads=2).double()
    torch.nn.init.normal_(layer.sampling_offsets.weight, std=0.3)
    torch.nn.init.normal_(layer.attention_weights.weight)
    shapes, starts = torch.tensor(SHAPES), torch.tensor([0, 35])
    query, pixels, grad = torch.randn(3, 1, 41, 8, dtype=torch.float64)
    points = torch.rand(1, 41, 2, 2, dtype=torch.float64)

    def by_formula(query, pixels):
        offsets = layer.sampling_offsets(query).view(1, 41, 2, 2, 4, 2)
        locations = points[:, :, None, :, None] + offsets / shapes.flip(1)[:, None]
        weights = layer.attention_weights(query).view(1, 41, 2, 8).softmax(3).unflatten(3, (2, 4))
        value = layer.value_proj(pixels).view(1, 41, 2, 4)
        return layer.output_proj(reference_attention(value, shapes, starts, locations, weights))

    with KernelCalls() as calls:
        got = output_and_gradients(
            lambda query, pixels: layer(query, points, pixels, shapes, starts),
            [query, pixels],
            grad,
        )
    assert calls.ours == 1
    torch.testing.assert_close(got, output_and_gradients(by_formula, [query, pixels], grad))


def test_yosos_extension(load, device):
    extension = load("fast_lsh_cumulation")
    like = {"device": device, "dtype": torch.float64}
    query, key = torch.randn(2, 9, 32, **like), torch.randn(2, 13, 32, **like)
    of_query, of_key = (torch.randint(4, (2, n), device=device).int() for n in (9, 13))
    masks = {"query_mask": of_query, "key_mask": of_key}
    torch.manual_seed(1)
    codes = extension.fast_hash(of_query, query, of_key, key, 6, 3, True, 1)
    torch.manual_seed(1)
    want = wg.reference.lsh.fast_hash(query, key, **masks, num_hashes=6, code_bits=3)
    torch.testing.assert_close(codes, list(want))

    value = torch.randn(2, 13, 5, **like)
    torch.testing.assert_close(
        extension.lsh_cumulation(of_query, codes[0], of_key, codes[1], value, 8, False, 1),
        wg.reference.lsh.cumulation(*codes, value, **masks),
    )
    torch.testing.assert_close(
        extension.lsh_weighted_cumulation(
            of_query, codes[0], query, of_key, codes[1], key, value, 8, True, version=4
        ),
        wg.reference.lsh.weighted_cumulation(*codes, query, key, value, **masks),
    )


@pytest.mark.parametrize(
    "window", [(3,), (3, 2, 1), ((3, 2), (2, 3), (1, 0), (1, 2), True)], ids=str
)
def test_tileops_operators(load, device, window):
    operators = load("tileops.ops")
    plain, indexed = operators.MaxPool2dFwdOp(*window), operators.MaxPool2dIndicesFwdOp(*window)
    for shape in [(2, 3, 11, 14), (1, 2, 9, 9)]:
        input = torch.randn(shape, device=device)
        want = F.max_pool2d(input, *window, return_indices=True)
        torch.testing.assert_close(
            (plain(input), *indexed(input)), (want[0], *want), rtol=0, atol=0
        )
    torch.compiler.reset()
    compiled = torch.compile(lambda x: plain(x), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(input), want[0])


def test_tileops_builds_the_kernel_that_it_is_given(load):
    built = []

    class Recorded(load("tileops.kernels.pool.max_pool2d").MaxPool2dKernel):
        def __init__(self, **keywords):
            built.append(keywords["stride_w"])
            super().__init__(**keywords)

    operator = load("tileops").ops.MaxPool2dFwdOp(2, kernel_map={"max_pool2d_kernel": Recorded})
    for _ in range(2):
        operator(torch.zeros(1, 1, 4, 4))
    assert built == [2]
    Recorded.autotune = lambda self: built.append("tuned")
    operator.autotune()
    assert (built, operator.tune) == ([2, "tuned"], True)


def test_tileops_errors(load):
    operator = load("tileops.ops").MaxPool2dFwdOp
    with pytest.raises(ValueError, match=r"padding must be at most half .* got \(2, 2\)"):
        operator(3, padding=2)
    with pytest.raises(TypeError, match="ceil_mode must be a bool, but got int"):
        operator(3, ceil_mode=1)
    with pytest.raises(ValueError, match=r"input must have shape .* got \[1, 4, 4\]"):
        operator(3)(torch.zeros(1, 4, 4))


def test_what_a_model_may_hold_pickles_under_the_old_names(load):
    held = [
        load("mx_driving").multi_scale_deformable_attn,
        load("mx_driving").MultiScaleDeformableAttnFunction.apply,
        load("fast_lsh_cumulation").lsh_cumulation,
        load("DCNv4").FlashDeformAttn(8, 1, 1, 1),
    ]
    stored = pickle.dumps(held)
    assert b"warpgather" not in stored
    assert pickle.loads(stored)[:3] == held[:3]
