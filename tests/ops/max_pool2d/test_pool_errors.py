"""The forms that arguments may take, and what wrong ones are told."""

import re

import numpy as np
import pytest
import torch
from pool_cases import assert_matches, awkward, name

import warpgather as wg
from warpgather._backend.libraries import ops


@pytest.mark.parametrize(
    "window",
    [
        (3,),
        ([3], [2], [1], [1]),
        ((3, 2), ()),
        (torch.Size([2, 3]), None, (1, 0), [2, 1]),
        (np.int64(3), (np.int32(1), 2)),
    ],
    ids=name,
)
def test_the_forms_that_pytorch_takes(window):
    assert_matches(awkward((2, 3, 9, 10)), *window)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((8, 8), {}, "input must have shape [batch, channels, height, width] or"),
        ((1, 1, 1, 8, 8), {}, "but got [1, 1, 1, 8, 8]"),
        ((1, 0, 8), {}, "the input's height and width must be at least 1"),
        ((1, 8, 8), {"kernel_size": (3, 0)}, "kernel_size must be at least 1, but got (3, 0)"),
        ((1, 8, 8), {"kernel_size": (3, 3, 3)}, "kernel_size must have 1 or 2 numbers, but got"),
        ((1, 8, 8), {"kernel_size": 2**70}, "kernel_size must fit in 64 bits"),
        ((1, 8, 8), {"stride": 0}, "stride must be at least 1, but got (0, 0)"),
        ((1, 8, 8), {"padding": -1}, "padding must be at least 0, but got (-1, -1)"),
        ((1, 8, 8), {"dilation": (1, 0)}, "dilation must be at least 1, but got (1, 0)"),
        ((1, 8, 8), {"padding": (1, 2)}, "at most half of kernel_size (3, 3), but got (1, 2)"),
        ((1, 8, 2), {}, "must hold a window of kernel_size (3, 3) and dilation (1, 1), but its"),
        ((1, 8, 8), {"dilation": 4}, "height and width are (8, 8) with padding (0, 0)"),
    ],
)
@pytest.mark.parametrize("where", ["kernel", "meta", "reference"])
def test_wrong_numbers(where, shape, arguments, message):
    pool = wg.reference.max_pool2d if where == "reference" else wg.max_pool2d
    input = torch.zeros(shape, device="meta" if where == "meta" else "cpu")
    with pytest.raises(RuntimeError, match=f"max_pool2d: .*{re.escape(message)}"):
        pool(input, **{"kernel_size": 3, **arguments})


@pytest.mark.parametrize(
    ("size", "arguments", "message"),
    [
        ((8, 8), {"stride": 2**40}, "stride must be at most 1073741823"),
        ((8, 8), {"kernel_size": 2**16, "padding": 2**15}, "must have at most 2^31 elements"),
        ((8, 2**30), {}, "with padding and stride at most 1073741823, but got (8, 1073741824)"),
        ((8, 2**29), {}, "the rows under one window must have at most 1073741823 elements"),
    ],
)
def test_the_limits(device, size, arguments, message):
    input = torch.zeros(1, device=device).expand(1, 1, *size)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        wg.max_pool2d(input, **{"kernel_size": 3, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": [[1.0]]}, "input must be a tensor, but got list"),
        ({"kernel_size": 2.0}, "kernel_size must be one or two ints, but has float"),
        ({"stride": (1, "2")}, "stride must be one or two ints, but has str"),
        ({"padding": None}, "padding must be one or two ints, but has NoneType"),
        ({"dilation": True}, "dilation must be one or two ints, but has bool"),
        ({"ceil_mode": "yes"}, "ceil_mode must be a bool, but got str"),
    ],
)
def test_wrong_types(arguments, message):
    with pytest.raises(TypeError, match=message):
        wg.max_pool2d(**{"input": torch.zeros(1, 4, 4), "kernel_size": 2, **arguments})


@pytest.mark.parametrize(
    "dtype", [torch.bool, getattr(torch, "uint16", torch.complex128), torch.complex64], ids=name
)
def test_wrong_dtypes(dtype):
    with pytest.raises(RuntimeError, match=f"input must be float16, .*, but got {dtype}"):
        wg.max_pool2d(torch.zeros(1, 4, 4, dtype=dtype), 2)


def gradient_of(grad_output, positions, size, kernel, stride=1, channels_last=False):
    window = [kernel] * 2, [stride] * 2, [kernel // 2] * 2, [1, 1], False
    return ops._max_pool2d_gradient(grad_output, positions, *size, *window, channels_last)


def test_the_backward_operator_checks_what_it_is_given(device):
    grad_output = torch.zeros(1, 2, 4, 5, device=device)
    positions = torch.zeros_like(grad_output, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match=r"grad_output must have shape .*height=6, width=5"):
        gradient_of(grad_output, positions, (6, 5), 3)
    for wrong in (positions[..., 1:], positions.int()):
        with pytest.raises(RuntimeError, match="positions must be those that the forward pass"):
            gradient_of(grad_output, wrong, (4, 5), 3)


@pytest.mark.sanitize
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (5, 1), (7, 1)])
def test_positions_outside_the_window_send_nothing_far(backend, kernel, stride, channels_last):
    grad_output = torch.ones(2, 16, 11 // stride + 1, 11 // stride + 1, device=backend)
    positions = torch.randint_like(grad_output, 256, dtype=torch.uint8)
    grad_output[1] = 0
    gradient = gradient_of(grad_output, positions, (12, 12), kernel, stride, channels_last)
    assert gradient[0].any()
    assert gradient[0].max() <= grad_output[0, 0].numel()
    assert not gradient[1].any()
