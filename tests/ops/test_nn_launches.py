"""The layer's shortest route: one product for offsets and logits, and the mask applied in place."""

import copy
import math

import pytest
import torch
from kernel_calls import eager_kernels
from msda_cases import LEVELS
from tensors import DTYPES, gradients_or_zeros
from test_nn import make_inputs, make_layer, results
from torch import nn
from torch.utils.checkpoint import checkpoint
from versions import needs, skip_before, zip_equal

import warpgather as wg
from warpgather._accuracy import TOLERANCES, output_and_gradients, relative_error
from warpgather._ops import layer as middle
from warpgather._ops import projections

PROJECTIONS = (*projections.NAMES, projections.OUTPUT)
SHORTEST = {"mask_rows": 2, "packed_attention": 1, "packed_attention_gradients": 1}


@pytest.fixture
def always_packs(monkeypatch):
    monkeypatch.setattr(projections, "_MANY_ROWS", 0)


def step_by_step(layer):
    """A copy whose projections are all called."""
    layer = copy.deepcopy(layer)
    for name in PROJECTIONS:
        getattr(layer, name).register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "channels", "points", "numbers"), [(2, 32, 4, 2), (3, 7, 1, 4), (2, 80, 23, 4)]
)
def test_packed_samples_give_what_separate_ones_do(
    backend, dtype, heads, channels, points, numbers
):
    width, real = heads * len(LEVELS) * points, torch.promote_types(dtype, torch.float32)
    sizes = [(2, 158, heads * channels), (2, 150, 3 * width), (2, 150, heads * channels)]
    value, packed, gradient = (torch.randn(size).to(backend, dtype) for size in sizes)
    references = torch.rand(2, 150, 3, numbers).to(backend, real)
    mask = torch.rand(2, 158).to(backend) < 0.2
    setting = middle.Setting((heads, len(LEVELS), points), LEVELS, mask=mask)

    def outcome(is_direct):
        def attend(value, packed, references):
            parts = value.clone(), *packed.split([2 * width, width], 2)
            projected = projections.Projected(*parts, packed if is_direct else None, is_direct)
            return middle.attend(projected, references, setting)

        return output_and_gradients(attend, [value, packed, references], gradient)

    with eager_kernels() as counts:
        got = outcome(True)
    assert counts == SHORTEST
    for one, other in zip_equal(got, outcome(False)):
        assert relative_error(one, other.double()) <= TOLERANCES[one.dtype]
    assert not got[1][mask].any()


@pytest.mark.parametrize("numbers", [2, 4])
@pytest.mark.parametrize("sizes", [{}, {"batch": 1, "queries": 1}, {"queries": 1}], ids=str)
def test_the_whole_layer(device, always_packs, numbers, sizes):
    layer = make_layer(device, torch.float64)
    inputs, plain = make_inputs(device, torch.float64, numbers, **sizes), step_by_step(layer)
    with eager_kernels() as counts:
        want = results(plain, plain, inputs)
        assert not counts
        torch.testing.assert_close(results(layer, layer, inputs), want)
    assert counts == SHORTEST
    with torch.no_grad():
        torch.testing.assert_close(layer(*inputs), want[0])


def test_under_autocast_any_size_is_packed(device):
    skip_before("1.13")
    layer, inputs = make_layer(device), make_inputs(device)
    plain = step_by_step(layer)
    with torch.autocast(device.type, torch.bfloat16), eager_kernels() as counts:
        got, want = results(layer, layer, inputs), results(plain, plain, inputs)
    assert counts == {**SHORTEST, **({"column_sums": 3} if device.type == "cuda" else {})}
    assert [one.dtype for one in got] == [one.dtype for one in want]
    assert max(relative_error(one, other.double()) for one, other in zip(got, want)) < 1e-2


def test_inference_under_autocast_is_packed_at_any_size(device):
    skip_before("1.13")
    layer, inputs = make_layer(device), make_inputs(device)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16), eager_kernels() as counts:
        got, want = layer(*inputs), step_by_step(layer)(*inputs)
    assert counts == {"mask_rows": 1, "packed_attention": 1}
    assert got.dtype == want.dtype
    assert relative_error(got, want.double()) < 1e-2


@pytest.mark.parametrize("frozen", [*PROJECTIONS, "weight", "bias", ""])
def test_frozen_parameters(frozen):
    skip_before("1.13")
    layer, inputs = make_layer("cpu"), make_inputs("cpu")
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(frozen not in name)
    found = []
    for one in (layer, step_by_step(layer)):
        with torch.autocast("cpu", torch.bfloat16):
            one(inputs[0].detach(), inputs[1], inputs[2].detach(), *inputs[3:]).sum().backward()
        found.append([parameter.grad for parameter in one.parameters()])
    torch.testing.assert_close(*found, rtol=2e-2, atol=1e-2)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_hook(linear):
    linear.register_forward_hook(lambda _, inputs, output: 2 * output)


def with_forward(linear):
    linear.forward = lambda x: 2 * nn.Linear.forward(linear, x)


def with_class(linear):
    linear.__class__ = Doubled


@pytest.mark.parametrize("wrap", [with_hook, with_forward, with_class])
@pytest.mark.parametrize("name", PROJECTIONS)
def test_a_wrapped_projection_is_called(always_packs, name, wrap):
    layer, inputs = make_layer("cpu", torch.float64), make_inputs("cpu", torch.float64)
    doubled = copy.deepcopy(layer)
    for parameter in getattr(doubled, name).parameters():
        parameter.detach().mul_(2)
    wrap(getattr(layer, name))
    torch.testing.assert_close(layer(*inputs), doubled(*inputs))


def test_a_value_that_a_hook_has_seen_is_not_overwritten(always_packs):
    layer, seen = make_layer("cpu"), []
    layer.value_proj.register_forward_hook(lambda _, inputs, output: seen.append(output))
    layer(*make_inputs("cpu"))
    assert (seen[0] != 0).all()


def test_projections_without_a_bias(always_packs):
    layer, inputs = make_layer("cpu"), make_inputs("cpu")
    layer.value_proj.bias = layer.attention_weights.bias = None
    torch.testing.assert_close(layer(*inputs), step_by_step(layer)(*inputs))


@pytest.mark.parametrize("packs", [False, True])
def test_a_gradient_penalty(device, monkeypatch, packs):
    monkeypatch.setattr(projections, "_MANY_ROWS", 0 if packs else math.inf)
    layer, inputs = make_layer(device, torch.float64), make_inputs(device, torch.float64, 4)

    def penalised(layer):
        leaves = [*inputs[:3], *layer.parameters()]
        first = torch.autograd.grad(layer(*inputs).sin().sum(), leaves, create_graph=True)
        return gradients_or_zeros(sum(one.square().sum() for one in first), leaves)

    torch.testing.assert_close(penalised(layer), penalised(step_by_step(layer)))


@needs("2.4")
def test_batched_gradients_and_a_checkpoint(always_packs):
    layer, inputs = make_layer("cpu", torch.float64), make_inputs("cpu", torch.float64)
    gradients = torch.randn(3, 2, 11, 48, dtype=torch.float64)

    def batched(layer):
        leaves = [*inputs[:3], *layer.parameters()]
        return torch.autograd.grad(layer(*inputs), leaves, gradients, is_grads_batched=True)

    torch.testing.assert_close(batched(layer), batched(step_by_step(layer)))
    found = results(lambda *x: checkpoint(layer, *x, use_reentrant=False), layer, inputs)
    torch.testing.assert_close(found, results(layer, layer, inputs))


def test_bad_geometry_gives_nan_in_all_packed_gradients(gpu, always_packs):
    layer, (*floats, shapes, starts, _) = make_layer(gpu), make_inputs(gpu)
    layer(*floats, shapes * 9, starts).backward(torch.ones(2, 11, 48, device=gpu))
    for linear in (layer.sampling_offsets, layer.attention_weights):
        assert linear.bias.grad.isnan().all()


def test_shapes_in_a_list_may_change_before_the_backward_pass(always_packs):
    layer, inputs, shapes = make_layer("cpu"), make_inputs("cpu"), [list(one) for one in LEVELS]
    want = torch.autograd.grad(layer(*inputs[:3], LEVELS).sum(), inputs[2])
    output = layer(*inputs[:3], shapes)
    shapes[0].reverse()
    torch.testing.assert_close(torch.autograd.grad(output.sum(), inputs[2]), want)


@needs("2.10")
@pytest.mark.parametrize(("trains", "most"), [(False, 12), (True, 36)])
def test_the_launches(gpu, trains, most):
    layer, side = wg.nn.MSDeformAttn().to(gpu), 75 if trains else 15
    queries, pixels, gradient = (torch.randn(2, 4 * side**2, 256, device=gpu) for _ in range(3))
    points, gradient = torch.rand(2, 4 * side**2, 4, 2, device=gpu), gradient.bfloat16()
    inputs = (queries, points, pixels, [(side, side)] * 4, None, queries[..., 0] > 1)
    leaves = [queries.requires_grad_(), pixels.requires_grad_(), *layer.parameters()]
    activities = [torch.profiler.ProfilerActivity.CUDA]
    for _ in range(2):
        with torch.profiler.profile(activities=activities) as profile:
            with torch.set_grad_enabled(trains), torch.autocast("cuda", torch.bfloat16):
                output = layer(*inputs)
            if trains:
                torch.autograd.grad(output, leaves, gradient)
            torch.cuda.synchronize()
    assert 5 <= sum(event.device_type.name == "CUDA" for event in profile.events()) <= most
