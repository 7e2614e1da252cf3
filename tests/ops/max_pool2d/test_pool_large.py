"""Offsets past 2^31 elements, through each kind of CUDA kernel."""

import pytest
import torch
import torch.nn.functional as F
from pool_cases import LAYOUTS, exact_gradient, name
from versions import zip_equal

import warpgather as wg

NEEDED_BYTES = 44 << 30


@pytest.fixture
def roomy_gpu(gpu):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < NEEDED_BYTES:
        pytest.skip(f"the GPU has less than {NEEDED_BYTES >> 30} GiB free")
    yield gpu
    torch.cuda.empty_cache()


def results_of(pool, input, kernel, grad_output=None, stride=1):
    leaf = input.detach().requires_grad_()
    output, indices = pool(leaf, kernel, stride, 1, return_indices=True)
    grad_output = exact_gradient(output) if grad_output is None else grad_output
    [gradient] = torch.autograd.grad(output, leaf, grad_output)
    return grad_output, (output.detach(), indices, gradient)


@pytest.mark.parametrize("layout", LAYOUTS, ids=name)
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), ((2, 3), 1), ((9, 7), 1), (9, 8)], ids=name)
def test_a_batch(roomy_gpu, kernel, stride, layout):
    shape = 2100, 64, 127, 127
    input = torch.empty(shape, dtype=torch.bfloat16, device=roomy_gpu, memory_format=layout)
    assert input.normal_().numel() > 2**31
    grad_output, results = results_of(wg.max_pool2d, input, kernel, stride=stride)
    for first in (0, 1020, 2050):
        part = slice(first, first + 50)
        _, wanted = results_of(
            F.max_pool2d, input[part].float(), kernel, grad_output[part].float(), stride
        )
        for got, want in zip_equal(results, wanted):
            assert torch.equal(got[part], want.to(got.dtype))


@pytest.mark.parametrize("width", [1000, 50000])
def test_one_plane(roomy_gpu, width):
    height = 2**31 // width + 100
    input = torch.randn(1, 1, height, width, dtype=torch.bfloat16, device=roomy_gpu)
    grad_output, (output, indices, gradient) = results_of(wg.max_pool2d, input, 3)
    _, wanted = results_of(
        F.max_pool2d, input[:, :, -200:].float(), 3, grad_output[:, :, -200:].float()
    )
    found = (
        output[:, :, -190:],
        indices[:, :, -190:] - (height - 200) * width,
        gradient[:, :, -190:],
    )
    assert indices[0, 0, -1, 0] > 2**31
    for got, want in zip_equal(found, wanted):
        assert torch.equal(got, want[:, :, -190:].to(got.dtype))
