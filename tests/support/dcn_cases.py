"""Inputs for DCN, and the comparison with its reference."""

import dataclasses

import torch
from tensors import assert_within_tolerance
from versions import zip_equal

import warpgather as wg
from warpgather._accuracy import output_and_gradients
from warpgather._ops.checks import pair

RESULTS = ("output", "grad_input", "grad_offsets", "grad_weights")


@dataclasses.dataclass
class Case:
    """Offsets and weights have an axis for the groups, and one for the points."""

    input: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor
    grad_output: torch.Tensor
    options: dict

    @property
    def inputs(self):
        return self.input, self.offsets, self.weights

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def with_options(self, **options):
        return self.but(options={**self.options, **options})

    def flat(self):
        return self.but(offsets=self.offsets.flatten(3), weights=self.weights.flatten(3))

    def packed(self):
        """As slices of DCNv4's one tensor, whose padding is NaN here."""
        groups, points = self.weights.shape[3:]
        both = torch.cat([self.offsets.flatten(4), self.weights.to(self.offsets)], 4).flatten(3)
        both = torch.nn.functional.pad(both, (0, -both.shape[3] % 8 or 8), value=float("nan"))
        both = both[..., : groups * points * 3].unflatten(3, (groups, 3 * points))
        offsets, weights = both.split([2 * points, points], 4)
        return self.but(offsets=offsets.unflatten(4, (points, 2)), weights=weights)

    def forward(self, *inputs):
        return wg.dcn(*(inputs or self.inputs), **self.options)

    def results(self):
        return output_and_gradients(self.forward, self.inputs, self.grad_output)

    def expected(self):
        return output_and_gradients(
            lambda *inputs: wg.reference.dcn(*inputs, **self.options),
            [tensor.cpu().double() for tensor in self.inputs],
            self.grad_output.cpu(),
        )


def make_case(
    device,
    dtype=torch.float32,
    *,
    batch=2,
    size=(7, 9),
    groups=3,
    channels=4,
    sample_dtype=None,
    **options,
):
    """With the usual scales, no sample is near a whole pixel, where its gradient jumps."""
    options = {"kernel_size": 3, "padding": 1, **options}
    kernel, stride, padding, dilation = (
        pair("test", name, options.get(name, 1))
        for name in ("kernel_size", "stride", "padding", "dilation")
    )
    sides = [
        (size[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1
        for i in (0, 1)
    ]
    samples = (batch, *sides, groups, kernel[0] * kernel[1] - options.get("remove_center", False))
    offsets = (2 * torch.randn(*samples, 2)).round() + 0.1 + 0.3 * torch.rand(*samples, 2)
    sample_dtype = sample_dtype or torch.promote_types(dtype, torch.float32)
    return Case(
        torch.randn(batch, *size, groups * channels).to(device, dtype),
        offsets.to(device, sample_dtype),
        torch.randn(samples).to(device, sample_dtype),
        torch.randn(batch, *sides, groups * channels).to(device, dtype),
        options,
    )


def assert_matches_reference(case):
    likes = (case.input, *case.inputs)
    for name, got, want, like in zip_equal(RESULTS, case.results(), case.expected(), likes):
        assert got.is_contiguous(), name
        assert_within_tolerance(name, got, want, like)
