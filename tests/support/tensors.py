"""What the tests of all operators share: dtypes, layouts, comparisons and memory."""

import ctypes
import math
import os

import pytest
import torch
from versions import zip_equal

from warpgather._accuracy import TOLERANCES, relative_error

NARROW = [torch.float32, torch.float16, torch.bfloat16]
DTYPES = [*NARROW, torch.float64]
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_within_tolerance(name, got, want, like, mask=None):
    """`got` must have the dtype and device of `like`. Elements outside `mask` are left out."""
    assert (got.shape, got.dtype, got.device) == (want.shape, like.dtype, like.device), name
    got = got.to(want.device)
    if mask is not None:
        got, want = got * mask.to(want.device), want * mask.to(want.device)
    assert relative_error(got, want) <= TOLERANCES[got.dtype], name


def assert_same_bits(first, second):
    for one, other in zip_equal(first, second):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        integers = _INTEGERS[one.element_size()]
        assert torch.equal(one.view(integers), other.view(integers))


def gradients_or_zeros(loss, leaves, **options):
    found = torch.autograd.grad(loss, leaves, allow_unused=True, **options)
    return [torch.zeros_like(leaf) if one is None else one for one, leaf in zip(found, leaves)]


def misaligned(tensor):
    """A dense copy that starts one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def in_memory_order(tensor, order, padding=0):
    """A copy whose axes lie in memory in this order, each with unused NaNs after it."""
    sizes = [tensor.shape[axis] for axis in order]
    storage = tensor.new_full([size + padding for size in sizes], math.nan)
    view = storage[tuple(slice(size) for size in sizes)]
    return view.permute([order.index(axis) for axis in range(len(order))]).copy_(tensor)


def require_memory(device, gigabytes):
    if device.type == "cuda":
        torch.cuda.empty_cache()
        available = torch.cuda.mem_get_info(device)[0]
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") - (6 << 30)
    if available < gigabytes << 30:
        pytest.skip(f"needs {gigabytes} GB")


def bytes_beyond_results(compute):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = compute()
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return peak - before - sum(result.nbytes for result in results)


def printed_by_gpu(capfd):
    torch.cuda.synchronize()
    ctypes.CDLL(None).fflush(None)
    return capfd.readouterr().out
