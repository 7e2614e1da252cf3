"""Generated scenes for a detector, and how well its boxes match them.

A scene has a few discs, squares and crosses of any color, on noise. Each has its center in a
different cell of a grid, and boxes are (x, y, width, height) from 0 to 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

CLASSES = ("disc", "square", "cross")
SIDE = 96
GRID = 6
OBJECTS = 4


class Scenes(NamedTuple):
    images: Tensor  # [B, 3, SIDE, SIDE]
    cells: Tensor  # [B, OBJECTS], as are the classes.
    classes: Tensor
    boxes: Tensor  # [B, OBJECTS, 4]


def generate(count: int, generator: torch.Generator) -> Scenes:
    def uniform(*shape: int) -> Tensor:
        return torch.rand(count, *shape, generator=generator, device=generator.device)

    cells = uniform(GRID * GRID).argsort(1)[:, :OBJECTS]
    centers = (
        torch.stack([cells % GRID, cells // GRID], -1) + 0.1 + 0.8 * uniform(OBJECTS, 2)
    ) / GRID
    sizes = 0.12 + 0.16 * uniform(OBJECTS, 2)
    classes = (len(CLASSES) * uniform(OBJECTS)).long()
    pixels = (torch.arange(SIDE, device=generator.device) + 0.5) / SIDE
    # From each object's center, where 1 is the edge of its box.
    x, y = ((pixels - centers[..., None]).abs() / (sizes[..., None] / 2)).unbind(2)
    x, y = x[:, :, None, :], y[:, :, :, None]
    kind = classes[..., None, None]
    inside = (torch.maximum(x, y) < 1) & ((kind != 0) | (x**2 + y**2 < 1))
    inside &= (kind != 2) | (torch.minimum(x, y) < 0.3)
    colors = 0.4 + 0.6 * uniform(OBJECTS, 3, 1, 1)
    images = torch.zeros(count, 3, SIDE, SIDE, device=generator.device)
    for index in range(OBJECTS):
        images = torch.where(inside[:, index, None], colors[:, index], images)
    return Scenes(
        0.8 * images + 0.2 * uniform(3, SIDE, SIDE), cells, classes, torch.cat([centers, sizes], -1)
    )


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union."""
    low = torch.maximum(*(box[..., :2] - box[..., 2:] / 2 for box in (first, second)))
    high = torch.minimum(*(box[..., :2] + box[..., 2:] / 2 for box in (first, second)))
    sides = (high - low).clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return shared / (first[..., 2] * first[..., 3] + second[..., 2] * second[..., 3] - shared)


def average_precision(logits: Tensor, boxes: Tensor, truth: Scenes) -> float:
    """In percent, over all classes together, and averaged over overlaps from 0.5 to 0.95."""
    scores, classes = logits.float().max(-1)
    is_same_class = classes[:, :, None] == truth.classes[:, None]
    overlaps, objects = (overlap(boxes[:, :, None], truth.boxes[:, None]) * is_same_class).max(-1)
    ranks = scores.flatten().argsort(descending=True).argsort().view_as(scores)
    precisions = []
    for least in torch.linspace(0.5, 0.95, 10).tolist():
        # Only the first box that finds an object counts.
        finding = torch.where(overlaps >= least, ranks, torch.inf)
        firsts = torch.full_like(truth.boxes[..., 0], torch.inf)
        firsts = firsts.scatter_reduce(1, objects, finding, "amin").flatten().sort().values
        found = torch.arange(1, len(firsts) + 1, device=firsts.device)
        precisions.append((found / (firsts + 1)).mean())
    return 100 * float(torch.stack(precisions).mean())
