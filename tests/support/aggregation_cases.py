"""Random inputs for deformable aggregation, and their comparison with the float64 reference."""

from dataclasses import dataclass, field, replace

import torch
from tensors import assert_within_tolerance
from torch import Tensor
from versions import zip_equal

import warpgather as wg
from warpgather._accuracy import away_from_camera_borders, output_and_gradients

# Three cameras of different sizes, with two scales each: 320 pixels.
CAMERAS = [[(9, 13), (5, 7)], [(8, 11), (4, 6)], [(4, 11), (2, 6)]]
INPUTS = ["features", "locations", "weights"]


@dataclass
class Case:
    features: Tensor
    locations: Tensor
    weights: Tensor
    grad_output: Tensor
    shapes: object
    starts: object = None
    options: dict = field(default_factory=dict)

    but = replace

    @property
    def inputs(self):
        return self.features, self.locations, self.weights

    def aggregate(self, features, locations, weights, package=wg):
        return package.deformable_aggregation(
            features, self.shapes, locations, weights, start_index=self.starts, **self.options
        )

    def forward(self):
        return self.aggregate(*self.inputs)

    def results(self, aggregate=None):
        """The output and the three gradients."""
        aggregate = self.aggregate if aggregate is None else aggregate
        return output_and_gradients(aggregate, self.inputs, self.grad_output)

    def expected(self, device="cpu"):
        # On the CPU: PyTorch's long sums on CUDA read memory that initcheck calls uninitialised.
        results = output_and_gradients(
            lambda *inputs: self.aggregate(*inputs, package=wg.reference),
            [tensor.to(device).double() for tensor in self.inputs],
            self.grad_output,
        )
        return [result.to(self.features.device) for result in results]


def make_case(
    device,
    dtype=torch.float32,
    *,
    shapes=CAMERAS,
    batch=2,
    anchors=7,
    points=5,
    groups=4,
    group_channels=16,
    pixels=None,
    sample_dtypes=None,
):
    """A little under half of the pairs are in view."""
    if pixels is None:
        pixels = sum(height * width for scales in shapes for height, width in scales)
    pairs = (batch, anchors, points, len(shapes))
    channels = groups * group_channels
    real = torch.promote_types(dtype, torch.float32)
    locations_dtype, weights_dtype = sample_dtypes or (real, real)
    return Case(
        features=torch.randn(batch, pixels, channels, dtype=real).to(device, dtype),
        locations=(torch.rand(*pairs, 2, dtype=real) * 1.5 - 0.25).to(device, locations_dtype),
        weights=torch.randn(*pairs, len(shapes[0]), groups, dtype=real).to(device, weights_dtype),
        grad_output=torch.randn(batch, anchors, channels, dtype=real).to(device, dtype),
        shapes=shapes,
    )


def assert_matches_reference(case, results=None, reference_device="cpu"):
    results = case.results() if results is None else results
    names, likes = ["output", *INPUTS], [case.features, *case.inputs]
    expected = case.expected(reference_device)
    smooth = away_from_camera_borders(case.locations, case.shapes)
    for name, got, want, like in zip_equal(names, results, expected, likes):
        assert_within_tolerance(name, got, want, like, smooth if name == "locations" else None)
