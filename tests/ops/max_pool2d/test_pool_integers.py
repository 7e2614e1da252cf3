import pytest
import torch

import warpgather as wg


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
@pytest.mark.parametrize("window", [(3, 2, 1), (2, 1, 0, 2, True), ((1, 9),)], ids=str)
def test_integers_are_exact(device, dtype, layout, window):
    limits = torch.iinfo(dtype)
    # Neighbours at both ends of the range, which a float would not tell apart.
    ends = torch.tensor([limits.min, limits.min + 1, limits.max - 2, limits.max - 1, limits.max])
    input = ends[torch.randint(5, (2, 3, 8, 9))].to(dtype, memory_format=layout)
    want = torch.nn.functional.max_pool2d(input.contiguous(), *window, return_indices=True)
    for package in (wg, wg.reference):
        got = package.max_pool2d(input.to(device), *window, return_indices=True)
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)
        assert got[0].is_contiguous(memory_format=layout)
    assert torch.equal(wg.max_pool2d(input[0].to(device), *window).cpu(), want[0][0])
