"""Inputs for max pooling, and the comparison of its results."""

import math

import torch
import torch.nn.functional as F

import warpgather as wg
from warpgather._torch import where

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
LAYOUTS = [torch.contiguous_format, torch.channels_last]
# Kernel and stride of the windows that have CUDA kernels of their own.
WALKED = [(2, 2), (3, 2), (3, 1), (5, 1)]


def name(parameter):
    return str(parameter).replace("torch.", "").replace(" ", "")


def awkward(shape, dtype=torch.float32, layout=torch.contiguous_format, device="cpu"):
    """Most windows have a tie. Some planes are nearly all zeros of both signs, -inf, or NaN."""
    values = torch.randn(shape).mul(2).round().div(4)
    chance = torch.rand(shape)
    kind = torch.randint(6, (*shape[:-2], 1, 1))
    values = where((kind == 1) & (values > 0), values * 0, values)
    values = where((kind == 2) & (chance < 0.9), -math.inf, values)
    values = where((kind == 3) & (chance < 0.2), math.nan, values)
    values = where((kind == 3) & (chance > 0.9), math.inf, values)
    values = where(kind == 4, torch.randn(shape) * 1e-5, values)
    return values.to(device, dtype).contiguous(memory_format=layout)


def assert_identical(got, want):
    """Zeros must have the same sign, but any NaN will do for another."""
    got, want = got.detach().cpu(), want.detach().cpu()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() & ~got.isnan(), want.signbit() & ~want.isnan())


def exact_gradient(like):
    """Of eighths, so that sums are exact in float32 whatever their order."""
    return torch.randint_like(like, -64, 65).div(8)


def assert_matches(input, *window, oracle=F.max_pool2d, pool=wg.max_pool2d):
    """With and without indices, in inference and training, against an oracle in float64."""
    wide = input.detach().cpu().double().requires_grad_()
    want, want_indices = oracle(wide, *window, return_indices=True)
    grad_output = exact_gradient(want)
    [want_gradient] = torch.autograd.grad(want, wide, grad_output)

    assert_identical(pool(input, *window), want.to(input.dtype))
    leaf = input.detach().requires_grad_()
    output, indices = pool(leaf, *window, return_indices=True)
    assert_identical(output, want.to(input.dtype))
    assert indices.dtype == torch.int64
    assert torch.equal(indices.cpu(), want_indices)
    [gradient] = torch.autograd.grad(output, leaf, grad_output.to(output))
    assert_identical(gradient, want_gradient.to(input.dtype))
    return output, indices, gradient
