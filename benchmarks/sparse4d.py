"""A detector with the sizes and the steps of Sparse4D v3 on ResNet-50, for one frame.

It has no temporal fusion, depth branch or matching: each anchor regresses to a fixed box.
"""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput

import warpgather as wg
from benchmarks import deformable_aggregation
from benchmarks.interface import Case

CAMERAS = 6
_WIDTH, _GROUPS, _SCALES, _POINTS, _CLASSES = 256, 8, 4, 13, 10
_BOX = 6  # A centre, and the logarithms of the sides.
_ATTENTION_DROP = 0.15


class InPyTorch:
    """How the head samples. `logits` is `[B, A, N, L, P, G]`, and `kept` `[B, A, N, P]` or None."""

    def table(self, maps: Sequence[Tensor]) -> tuple[Any, ...]:
        rows = torch.cat([one.flatten(3) for one in maps], 3).transpose(2, 3).flatten(1, 2)
        return rows, [tuple(one.shape[3:]) for one in maps]

    def aggregate(self, table: Any, locations: Tensor, logits: Tensor, kept: Any) -> Tensor:
        weights = logits.flatten(2, 4).softmax(2).view(logits.shape)
        if kept is not None:
            weights = kept[:, :, :, None, :, None] * weights / (1 - _ATTENTION_DROP)
        return self.sample(table, locations, weights.permute(0, 1, 4, 2, 3, 5).contiguous())

    def sample(self, table: Any, locations: Tensor, weights: Tensor) -> Tensor:
        return deformable_aggregation.grid_sample_form(table[1], table[0], locations, weights)


class OnExtension(InPyTorch):
    def __init__(self) -> None:
        import_module(deformable_aggregation.ORIGINAL)

    def table(self, maps: Sequence[Tensor]) -> tuple[Any, ...]:
        rows, sides = super().table(maps)
        shapes = torch.tensor([sides] * CAMERAS, dtype=torch.int32, device=rows.device)
        areas = shapes.prod(2)
        return rows, shapes, (areas.flatten().cumsum(0).view_as(areas) - areas).int()

    def sample(self, table: Any, locations: Tensor, weights: Tensor) -> Tensor:
        case = Case((), {"spatial_shapes": table[1], "level_start_index": table[2]}, table[0])
        module = import_module(deformable_aggregation.ORIGINAL)
        return deformable_aggregation.extension(module, case)(
            table[0].contiguous(), locations, weights
        )


class OnWarpgather:
    """What `warpgather run` makes of Sparse4D's own code."""

    def table(self, maps: Sequence[Tensor]) -> tuple[Any, ...]:
        return tuple(wg.feature_maps_format(maps))

    def aggregate(self, table: Any, locations: Tensor, logits: Tensor, kept: Any) -> Tensor:
        factors = None if kept is None else kept.transpose(2, 3) / (1 - _ATTENTION_DROP)
        logits = logits.permute(0, 1, 4, 2, 3, 5)
        rows, shapes, starts = table
        return wg.deformable_aggregation(
            rows, shapes, locations, logits, start_index=starts, softmax=True, factors=factors
        )


def _perceptron(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def _cameras() -> Tensor:
    """A ring of them. Each turns a point into its image's (x, y) times the depth, and the depth."""
    angles = torch.arange(CAMERAS) * 2 * math.pi / CAMERAS
    ahead = torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)
    right = torch.stack([angles.sin(), -angles.cos(), 0 * angles], 1)
    down = torch.tensor([0.0, 0, -1])
    return torch.stack([0.75 * right + ahead / 2, 2 * down + ahead / 2, ahead], 1)


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(_WIDTH, _GROUPS, batch_first=True)
        self.points, self.camera = nn.Linear(_WIDTH, 3 * _POINTS), _perceptron(9, _WIDTH, _WIDTH)
        self.logits = nn.Linear(_WIDTH, _SCALES * _POINTS * _GROUPS)
        self.output = nn.Linear(_WIDTH, _WIDTH)
        self.feed = _perceptron(2 * _WIDTH, 4 * _WIDTH, _WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(_WIDTH) for _ in range(2))
        self.refine = _perceptron(_WIDTH, _WIDTH, _BOX + _CLASSES)

    def forward(
        self, x: Tensor, boxes: Tensor, embedding: Tensor, cameras: Tensor, table: Any, how: Any
    ) -> tuple[Tensor, Tensor]:
        keys = x + embedding
        x = self.norms[0](x + self.attention(keys, keys, x, need_weights=False)[0])
        within = self.points(x).unflatten(2, (_POINTS, 3)).sigmoid() - 0.5
        points = boxes[:, :, None, :3] + within * boxes[:, :, None, 3:].exp()
        seen = torch.einsum("nij,bapj->bapni", cameras, points)
        locations = (seen[..., :2] / seen[..., 2:].clamp(min=1e-5)).contiguous()
        logits = self.logits((x + embedding)[:, :, None] + self.camera(cameras.flatten(1)))
        logits = logits.unflatten(3, (_SCALES, _POINTS, _GROUPS))
        kept = None
        if self.training:  # Drawn on the host, as Sparse4D does.
            kept = torch.rand(*logits.shape[:3], _POINTS).to(x.device) > _ATTENTION_DROP
        sampled = self.output(how.aggregate(table, locations, logits, kept))
        x = self.norms[1](self.feed(torch.cat([sampled, x], 2)))
        return x, self.refine(x + embedding)


class Sparse4D(nn.Module):
    def __init__(self, backbone: Any = None, anchors: int = 900, layers: int = 6) -> None:
        super().__init__()
        config = backbone or transformers.ResNetConfig(out_indices=[1, 2, 3, 4])
        self.backbone = transformers.ResNetBackbone(config)
        self.lateral = nn.ModuleList(nn.Conv2d(size, _WIDTH, 1) for size in config.hidden_sizes)
        self.smooth = nn.ModuleList(nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1) for _ in range(_SCALES))
        spread, offset = torch.tensor([[100, 100, 2, 1, 1, 1], [-50, -50, -2, 0.3, 0.3, 0.3]])
        self.boxes = nn.Parameter(torch.rand(anchors, _BOX) * spread + offset)
        self.embed = _perceptron(_BOX, _WIDTH, _WIDTH)
        self.layers = nn.ModuleList(_Layer() for _ in range(layers))
        self.cameras = nn.Buffer(_cameras())
        self.how: Any = InPyTorch()

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> Any:
        """`[B, N, 3, H, W]`. Only the backbone and the neck run under autocast, as in Sparse4D."""
        stages = self.backbone(pixel_values.flatten(0, 1)).feature_maps
        maps = [lateral(stage) for lateral, stage in zip(self.lateral, stages, strict=True)]
        for fine in reversed(range(_SCALES - 1)):
            maps[fine] = maps[fine] + F.interpolate(maps[fine + 1], maps[fine].shape[2:])
        maps = [smooth(one).float() for smooth, one in zip(self.smooth, maps, strict=True)]
        with torch.autocast(pixel_values.device.type, enabled=False):
            table = self.how.table([one.unflatten(0, (-1, CAMERAS)) for one in maps])
            boxes = self.boxes.expand(len(pixel_values), -1, -1)
            x, loss = boxes.new_zeros(*boxes.shape[:2], _WIDTH), boxes.new_zeros(())
            for layer in self.layers:
                x, refined = layer(x, boxes, self.embed(boxes / 50), self.cameras, table, self.how)
                boxes, logits = boxes + 0.1 * refined[..., :_BOX], refined[..., _BOX:]
                if labels is not None:
                    loss = (
                        loss
                        + (boxes - (self.boxes + labels)).abs().mean()
                        + F.softplus(logits).mean()
                    )
        return SequenceClassifierOutput(loss=loss, logits=logits)
