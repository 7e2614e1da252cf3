"""Layers around the operators."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from warpgather._ops import checks
from warpgather._ops.geometry import Shapes, Starts
from warpgather._ops.layer import Setting, attend
from warpgather._ops.max_pool2d import max_pool2d
from warpgather._ops.projections import Projected, project, project_output

__all__ = ["MSDeformAttn", "MaxPool2d"]


class MaxPool2d(nn.MaxPool2d):
    """`torch.nn.MaxPool2d`, with the same arguments and results, on `warpgather.max_pool2d`."""

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return max_pool2d(input, *window, bool(self.ceil_mode), self.return_indices)


class MSDeformAttn(nn.Module):
    """Deformable DETR's attention layer: the same arguments, parameters and initialisation.

    The softmax and the step from offsets to locations run inside the kernel.

    Args:
        d_model: channels of the queries, the feature maps and the result.
        n_levels: feature maps.
        n_heads: heads, which share the channels equally.
        n_points: samples for each head on each map.
    """

    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4
    ) -> None:
        super().__init__()
        sizes = {"d_model": d_model, "n_levels": n_levels, "n_heads": n_heads, "n_points": n_points}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"MSDeformAttn: {name} must be at least 1, but got {size}")
        if d_model % n_heads != 0:
            raise ValueError(
                f"MSDeformAttn: d_model must be a multiple of n_heads={n_heads}, but got {d_model}"
            )
        self.d_model = d_model
        self.n_levels = n_levels
        self.n_heads = n_heads
        self.n_points = n_points

        samples = n_heads * n_levels * n_points
        self.sampling_offsets = nn.Linear(d_model, 2 * samples)
        self.attention_weights = nn.Linear(d_model, samples)
        self.value_proj = nn.Linear(d_model, d_model)
        self.output_proj = nn.Linear(d_model, d_model)
        self._reset_parameters()

    # Models built on Deformable DETR call this by name.
    @torch.no_grad()
    def _reset_parameters(self) -> None:
        """Each head starts out looking one way, at equal weights, 1 to `n_points` pixels away."""
        angles = torch.arange(self.n_heads, dtype=torch.float32) * (2 * math.pi / self.n_heads)
        rays = torch.stack([angles.cos(), angles.sin()], -1)
        rays /= rays.abs().amax(-1, keepdim=True)
        distances = torch.arange(1, self.n_points + 1)[:, None]
        bias = self.sampling_offsets.bias.view(self.n_heads, self.n_levels, self.n_points, 2)
        bias.copy_(rays[:, None, None] * distances)
        self.sampling_offsets.weight.zero_()
        self.attention_weights.weight.zero_()
        self.attention_weights.bias.zero_()
        for projection in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            projection.bias.zero_()

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Shapes,
        input_level_start_index: Starts | None = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Returns `[B, Q, d_model]`.

        Args:
            query: `[B, Q, d_model]`.
            reference_points: `[B, Q, n_levels, 2]` as `(x, y)` from 0 to 1, or with 4 numbers boxes
                `(x, y, width, height)`. With 1 in place of `n_levels`, all levels share them.
            input_flatten: `[B, S, d_model]`: the pixels of all levels.
            input_spatial_shapes: `[n_levels, 2]`: each level's `(height, width)`.
            input_level_start_index: `[n_levels]`. By default each level follows the one before.
            input_padding_mask: `[B, S]`, True for the pixels that are padding.
        """
        if type(query) is Tensor or not checks.has_proxy(query):
            self._check(query, reference_points, input_flatten, input_padding_mask)
        projected = project(self, query, input_flatten)
        geometry = input_spatial_shapes, input_level_start_index, input_padding_mask
        samples = self.n_heads, self.n_levels, self.n_points
        if type(projected.value) is not Tensor and checks.has_proxy(projected.value):
            attended = _attend(*projected[:3], reference_points, *geometry, samples)
        else:
            attended = attend(projected, reference_points, Setting(samples, *geometry))
        return project_output(self, projected, attended)

    def _check(self, query: Tensor, points: Tensor, pixels: Tensor, mask: Tensor | None) -> None:
        """What the projections would report in their own terms; the operator checks the rest."""
        checks.reject_non_tensors(
            "MSDeformAttn", query=query, reference_points=points, input_flatten=pixels
        )
        if not checks.can_read_sizes():
            return
        for name, tensor, axis in (
            ("query", query, "queries"),
            ("input_flatten", pixels, "pixels"),
        ):
            if tensor.dim() != 3 or tensor.shape[2] != self.d_model:
                raise RuntimeError(
                    f"MSDeformAttn: {name} must have shape "
                    f"[batch, {axis}, d_model={self.d_model}], but got {[*tensor.shape]}"
                )
        if mask is None:
            return
        checks.reject_non_tensors("MSDeformAttn", input_padding_mask=mask)
        if mask.dtype != torch.bool or mask.shape != pixels.shape[:2]:
            raise RuntimeError(
                f"MSDeformAttn: input_padding_mask must be torch.bool with shape "
                f"{[*pixels.shape[:2]]}, but got {mask.dtype} with shape {[*mask.shape]}"
            )

    def extra_repr(self) -> str:
        return f"n_levels={self.n_levels}, n_heads={self.n_heads}, n_points={self.n_points}"


# FX graphs refer to this function by its module and name.
def _attend(
    value: Tensor,
    offsets: Tensor,
    logits: Tensor,
    points: Tensor,
    shapes: Shapes,
    starts: Starts | None,
    mask: Tensor | None,
    samples: tuple[int, int, int],
) -> Tensor:
    if type(value) is not Tensor and checks.has_proxy(value):
        return checks.as_node(
            _attend, value, offsets, logits, points, shapes, starts, mask, samples
        )
    return attend(Projected(value, offsets, logits), points, Setting(samples, shapes, starts, mask))
