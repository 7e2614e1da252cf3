"""Random inputs for the attention operators, and their comparison with the float64 reference."""

from dataclasses import dataclass, field, replace

import torch
from tensors import assert_within_tolerance
from torch import Tensor
from versions import zip_equal

import warpgather as wg
from warpgather._accuracy import away_from_borders, output_and_gradients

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
    options: dict = field(default_factory=dict)
    operator: str = "ms_deform_attn"

    but = replace

    @property
    def inputs(self):
        return self.value, self.locations, self.weights

    @property
    def is_bilinear(self):
        return self.operator == "ms_deform_attn" and self.options.get("mode") != "discrete"

    @property
    def result_names(self):
        return [name for name in RESULTS if self.is_bilinear or name != "grad_locations"]

    def attend(self, value, locations, weights, package=wg):
        return getattr(package, self.operator)(
            value, self.shapes, locations, weights, level_start_index=self.starts, **self.options
        )

    def forward(self):
        return self.attend(*self.inputs)

    def results(self, attend=None):
        """The output, and the gradients that there are."""
        attend = self.attend if attend is None else attend
        if self.is_bilinear:
            return output_and_gradients(attend, self.inputs, self.grad_output)
        return output_and_gradients(
            lambda value, weights: attend(value, self.locations, weights),
            (self.value, self.weights),
            self.grad_output,
        )

    def expected(self, device=None):
        # On the CPU: PyTorch's long sums on CUDA read memory that initcheck calls uninitialised.
        value, locations, weights = (tensor.cpu().double() for tensor in self.inputs)
        # Single pixels are picked in the locations' own precision.
        locations = locations if self.is_bilinear else self.locations.cpu()
        wide = self.but(value=value, locations=locations, weights=weights)
        results = wide.results(lambda *inputs: self.attend(*inputs, package=wg.reference))
        return [result.to(device or self.value.device) for result in results]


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
    **options,
):
    """About a quarter of the locations are off their map. `points` may be one count a level."""
    pixels = sum(height * width for height, width in shapes) if pixels is None else pixels
    if isinstance(points, int):
        samples = (batch, queries, heads, len(shapes), points)
    else:
        samples = (batch, queries, heads, sum(points))
        options["points_per_level"] = points
    real = torch.promote_types(dtype, torch.float32)
    locations_dtype, weights_dtype = sample_dtypes or (real, real)
    return Case(
        value=torch.randn(batch, pixels, heads, channels, dtype=real).to(device, dtype),
        locations=(torch.rand(*samples, 2, dtype=real) * 1.3 - 0.15).to(device, locations_dtype),
        weights=torch.randn(samples, dtype=real).to(device, weights_dtype),
        grad_output=torch.randn(batch, queries, heads * channels, dtype=real).to(device, dtype),
        shapes=shapes,
        options=options,
    )


def make_geometric_case(device, dtype=torch.float32, *, locations_dtype=torch.int64, **sizes):
    """Locations run from a few pixels before the largest map to a few past it."""
    case = make_case(device, dtype, **sizes)
    side = max((side for shape in case.shapes for side in shape), default=0)
    locations = torch.rand(case.locations.shape) * (side + 6) - 3
    return case.but(
        locations=locations.to(device, locations_dtype), operator="geometric_kernel_attn"
    )


def assert_matches_reference(case, results=None):
    results = case.results() if results is None else results
    inputs = dict(zip_equal(RESULTS, [case.value, *case.inputs]))
    for name, got, want in zip_equal(case.result_names, results, case.expected("cpu")):
        smooth = _away_from_borders(case) if name == "grad_locations" else None
        assert_within_tolerance(name, got, want, inputs[name], smooth)


def _away_from_borders(case):
    points, locations = case.options.get("points_per_level"), case.locations.cpu()
    if points is None:
        return away_from_borders(locations, case.shapes)
    # As if each sample had a level to itself.
    shapes = torch.as_tensor(case.shapes).cpu().repeat_interleave(torch.tensor(points), 0)
    return away_from_borders(locations[..., None, :], shapes)[..., 0, :]
