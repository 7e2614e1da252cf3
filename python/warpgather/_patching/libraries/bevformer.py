"""BEVFormer's two attention layers, which MapTR, UniAD and VAD have too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._ops.layer import Setting, by_head
from warpgather._ops.ms_deform_attn import around_reference_points, ms_deform_attn
from warpgather._ops.projections import Projected, project_output
from warpgather._patching.layers.formula import Formula


class _Temporal(Formula):
    """`TemporalSelfAttention` samples the last map and this one, and takes their mean."""

    names = ("num_bev_queue", "cat", "mean")
    copies = 2
    has_query_per_pixel = True
    serves_16_bits = False  # Its mean is in float32 under autocast.
    packs = False

    def takes(self, layer: Any, references: int) -> bool:
        return layer.num_bev_queue == self.copies and super().takes(layer, references)

    def takes_own_pixels(self, layer: Any) -> bool:
        return self.is_batch_first(layer)

    def own_pixels(self, queries: Tensor) -> Tensor:
        return torch.stack([queries, queries], 1).flatten(0, 1)

    def extended(self, queries: Tensor, pixels: Tensor) -> Tensor:
        # Its first rows, which for a batch of several images are not their own.
        return torch.cat([pixels[: queries.shape[0]], queries], 2)

    def attend(self, layer: Any, projected: Projected, points: Tensor, setting: Setting) -> Tensor:
        value, offsets, logits = by_head(projected, setting)
        points = points.expand(value.shape[0], offsets.shape[1], -1, -1)
        both = around_reference_points(
            value, setting.shapes, points, _by_map(offsets), _by_map(logits), setting.starts
        )
        mean = _torch.unflatten(both, 0, (offsets.shape[0], 2)).mean(1)
        return project_output(layer, projected, mean)


def _by_map(samples: Tensor) -> Tensor:
    """From `[B, Q, M, 2 * L, ...]` to `[2 * B, Q, M, L, ...]`."""
    return _torch.unflatten(samples, 3, (2, samples.shape[3] // 2)).movedim(3, 1).flatten(0, 1)


class _Spatial(Formula):
    """`MSDeformableAttention3D` has a reference point for each height, and its samples take turns
    among them. It has no projection of its result."""

    serves_16_bits = False  # Its result is in float32 under autocast.
    packs = False

    def references(self, levels: int, points: int) -> int:
        return max(points // 2, min(points, 2))

    def takes(self, layer: Any, references: int) -> bool:
        return references > 0 and self.sizes(layer)[2] % references == 0

    def attend(self, layer: Any, projected: Projected, points: Tensor, setting: Setting) -> Tensor:
        value, offsets, logits = by_head(projected, setting)
        levels, count = offsets.shape[3:5]
        # With one long axis for a head's coordinates, since PyTorch is slow on an axis of two.
        sides = torch.as_tensor(setting.shapes, device=value.device).flip(1).repeat(1, count)
        turns = levels * count // points.shape[2]
        origins = points.flatten(2).repeat(1, 1, turns)[:, :, None].to(offsets.dtype)
        locations = torch.addcdiv(origins, offsets.flatten(3), sides.flatten().to(offsets.dtype))
        locations = _torch.unflatten(locations, 3, (levels, count, 2))
        return ms_deform_attn(
            value, setting.shapes, locations, logits, level_start_index=setting.starts, softmax=True
        )


FORMULAS = [_Temporal, _Spatial]
