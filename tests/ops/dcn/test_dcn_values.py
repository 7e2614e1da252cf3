"""What DCN computes: its definition, its windows, and special numbers."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from dcn_cases import assert_matches_reference, make_case
from tensors import NARROW, assert_same_bits
from versions import needs

import warpgather as wg
from warpgather._accuracy import relative_error

WINDOWS = [
    {},
    {"padding": 0},
    {"padding": (4, 0)},
    {"kernel_size": 1, "padding": 0},
    {"kernel_size": (2, 4), "stride": (2, 3), "dilation": (3, 1)},
    {"kernel_size": 5, "dilation": 2, "padding": 4, "remove_center": True},
    {"kernel_size": (4, 3), "remove_center": True, "offset_scale": 2},
    {"stride": 2, "offset_scale": 0.5, "softmax": True},
    {"kernel_size": 9, "padding": 4, "offset_scale": -1.0, "softmax": True},
]


def test_the_reference_is_the_formula():
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "offset_scale": 1.5}
    case = make_case(
        "cpu", torch.float64, batch=1, kernel_size=(2, 3), remove_center=True, **options
    )
    image = case.input[0].unflatten(2, (3, 4))
    points = [point for point in itertools.product(range(3), range(2)) if point != (1, 1)]
    expected = torch.zeros_like(case.grad_output[0]).unflatten(2, (3, 4))
    for line, column, group, k in torch.ones_like(case.weights[0]).nonzero().tolist():
        (i, j), (dx, dy) = points[k], case.offsets[0, line, column, group, k].tolist()
        x = (column - 2 + 2) + (2 * i - 2 + dx) * 1.5
        y = (2 * line - 1 + 0) + (j - 0 + dy) * 1.5
        for row, place in itertools.product(range(7), range(9)):
            share = max(1 - abs(x - place), 0) * max(1 - abs(y - row), 0)
            if share > 0:
                factor = share * case.weights[0, line, column, group, k]
                expected[line, column, group] += factor * image[row, place, group]
    torch.testing.assert_close(case.expected()[0][0], expected.flatten(2))


@pytest.mark.parametrize("window", WINDOWS[:5], ids=str)
def test_without_offsets_it_is_a_depthwise_convolution(backend, window):
    case = make_case(backend, channels=1, **window)
    options = {name: one for name, one in case.options.items() if name != "kernel_size"}
    size = case.options["kernel_size"]
    filters = torch.randn(3, 1, *((size, size) if isinstance(size, int) else size)).double()
    weights = filters.transpose(2, 3).flatten(1).to(case.weights).expand_as(case.weights)
    got = case.forward(case.input, torch.zeros_like(case.offsets), weights)
    want = F.conv2d(case.input.cpu().double().permute(0, 3, 1, 2), filters, groups=3, **options)
    assert relative_error(got, want.permute(0, 2, 3, 1)) <= 1e-6


@pytest.mark.sanitize
@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_windows(backend, window, dtype):
    assert_matches_reference(make_case(backend, dtype, channels=16, **window))


@pytest.mark.parametrize("scale", [0.0, 1.0, 2.0])
def test_a_fresh_layer_has_the_gradient_from_the_right(backend, scale):
    """Its offsets are zero, so every sample is on a pixel."""
    case = make_case(backend, offset_scale=scale)
    assert_matches_reference(case.but(offsets=torch.zeros_like(case.offsets)))


@needs("2.4")
def test_forward_mode_takes_the_same_side_at_whole_pixels(device):
    case = make_case(device, size=(7, 49))
    case = case.but(offsets=torch.zeros_like(case.offsets))
    direction = torch.randn_like(case.offsets)
    _, tangent = torch.func.jvp(
        lambda offsets: case.forward(case.input, offsets, case.weights),
        (case.offsets,),
        (direction,),
    )
    both = [(tangent * case.grad_output).sum(), (case.results()[2] * direction).sum()]
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-3)


def test_a_wide_image_keeps_the_fractions_precise(device):
    assert_matches_reference(make_case(device, batch=1, size=(1, 70_000), groups=1))


@pytest.mark.sanitize
@pytest.mark.parametrize("offset", [math.nan, math.inf, -math.inf, 3e38, -(2.0**31), 2.0**32])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_sample_far_off_the_image_adds_nothing(backend, offset, axis):
    case = make_case(backend, offset_scale=2.0)
    case.weights[0, 3, 4, 1, 5] = 0
    want = [one.cpu() for one in case.results()]
    want[3][0, 3, 4, 1, 5] = 0
    case.offsets[0, 3, 4, 1, 5, axis], case.weights[0, 3, 4, 1, 5] = offset, math.nan
    torch.testing.assert_close([one.cpu() for one in case.results()], want)


def test_a_nan_reaches_only_its_own_group_and_image(backend):
    case = make_case(backend)
    case.input[0, 3, 4, 5] = case.grad_output[1, 0, 0, 0] = math.nan
    for got, want in zip(case.results()[:2], case.expected()):
        assert 0 < got.isnan().sum() < got.numel() / 20
        assert torch.equal(got.isnan().cpu(), want.isnan())


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_bits_repeat(device, dtype):
    case = make_case(device, dtype, size=(40, 50), groups=4, channels=16)
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    first = case.results()
    for threads in (3, 13):
        torch.set_num_threads(threads)
        assert_same_bits(case.results(), first)


@pytest.mark.sanitize
@pytest.mark.parametrize("slot", range(3))
@pytest.mark.parametrize("softmax", [False, True])
def test_one_gradient_alone(backend, slot, softmax):
    case = make_case(backend, torch.bfloat16, softmax=softmax).packed()
    want = case.expected()[1 + slot]
    tensor = case.inputs[slot].requires_grad_()
    case.forward().backward(case.grad_output)
    assert relative_error(tensor.grad, want) <= 6e-3


def test_the_defaults(device):
    case = make_case(device, padding=0)
    assert_same_bits([wg.dcn(*case.inputs)], [case.forward()])
