"""Random inputs for deformable attention, and their comparison with the float64 reference."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

import warpgather as wg
from warpgather._accuracy import (
    TOLERANCES,
    away_from_borders,
    output_and_gradients,
    relative_error,
)

NARROW = [torch.float32, torch.float16, torch.bfloat16]
DTYPES = [*NARROW, torch.float64]
RESULTS = ["output", "grad_value", "grad_locations", "grad_weights"]
LEVELS = [(9, 13), (5, 7), (2, 3)]


@dataclass
class Case:
    value: Tensor
    locations: Tensor
    weights: Tensor
    grad_output: Tensor
    shapes: object
    starts: object = None

    but = replace

    @property
    def inputs(self):
        return self.value, self.locations, self.weights

    def attend(self, value, locations, weights, function=wg.ms_deform_attn):
        return function(value, self.shapes, locations, weights, level_start_index=self.starts)

    def forward(self):
        return self.attend(*self.inputs)

    def results(self):
        return output_and_gradients(self.attend, self.inputs, self.grad_output)

    def expected(self):
        # On the CPU: PyTorch's long sums on CUDA read memory that initcheck calls uninitialised.
        results = output_and_gradients(
            lambda *inputs: self.attend(*inputs, function=wg.reference.ms_deform_attn),
            [tensor.cpu().double() for tensor in self.inputs],
            self.grad_output,
        )
        return [result.to(self.value.device) for result in results]


def make_case(
    device,
    dtype=torch.float32,
    *,
    shapes=LEVELS,
    batch=2,
    queries=11,
    heads=3,
    channels=32,
    points=4,
    pixels=None,
    sample_dtypes=None,
):
    """About a quarter of the locations are off their map."""
    pixels = sum(height * width for height, width in shapes) if pixels is None else pixels
    samples = (batch, queries, heads, len(shapes), points)
    real = torch.promote_types(dtype, torch.float32)
    locations_dtype, weights_dtype = sample_dtypes or (real, real)
    return Case(
        value=torch.randn(batch, pixels, heads, channels, dtype=real).to(device, dtype),
        locations=(torch.rand(*samples, 2, dtype=real) * 1.3 - 0.15).to(device, locations_dtype),
        weights=torch.randn(samples, dtype=real).to(device, weights_dtype),
        grad_output=torch.randn(batch, queries, heads * channels, dtype=real).to(device, dtype),
        shapes=shapes,
    )


def assert_matches_reference(case, results=None):
    results = case.results() if results is None else results
    smooth = away_from_borders(case.locations, case.shapes)
    for name, got, want, like in zip(
        RESULTS, results, case.expected(), [case.value, *case.inputs], strict=True
    ):
        assert (got.shape, got.dtype, got.device) == (want.shape, like.dtype, like.device), name
        if name == "grad_locations":
            got, want = got * smooth, want * smooth
        assert relative_error(got, want) <= TOLERANCES[got.dtype], name


def assert_same_bits(first, second):
    for one, other in zip(first, second, strict=True):
        assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def misaligned(tensor):
    """A dense copy that starts one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def in_memory_order(tensor, order, padding=0):
    """A copy whose axes lie in memory in this order, each with unused NaNs after it."""
    sizes = [tensor.shape[axis] for axis in order]
    storage = tensor.new_full([size + padding for size in sizes], torch.nan)
    view = storage[tuple(slice(size) for size in sizes)]
    return view.permute([order.index(axis) for axis in range(len(order))]).copy_(tensor)
