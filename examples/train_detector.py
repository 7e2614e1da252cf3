"""Trains a small deformable detector twice for each seed: with warpgather, and with grid_sample.

On a GPU it trains in bfloat16, where the backward pass runs on tensor cores. The queries know
nothing of the image, so all that the detector sees, and all that its backbone learns, passes
through deformable attention.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import scenes
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor, nn

import warpgather as wg

WIDTH = 128
HEADS = 4
POINTS = 4
SHAPES = [(scenes.SIDE // stride,) * 2 for stride in (4, 8, 16)]
EVALUATIONS = 10


class GridSampleAttention(wg.nn.MSDeformAttn):
    """The same layer, as models write it without an extension."""

    def forward(self, query: Tensor, points: Tensor, pixels: Tensor, shapes: Any) -> Tensor:  # type: ignore[override]
        batch, queries, _ = query.shape
        samples = (batch, queries, HEADS, len(shapes), POINTS)
        offsets = self.sampling_offsets(query).view(*samples, 2).float()
        weights = self.attention_weights(query).view(*samples[:3], -1).float().softmax(-1)
        maps = self.value_proj(pixels).mT.split([height * width for height, width in shapes], -1)
        found = []
        for level, (height, width) in enumerate(shapes):
            locations = points[:, :, None] + offsets[:, :, :, level] / width  # Maps are square.
            grid = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
            images = maps[level].reshape(batch * HEADS, -1, height, width)
            found.append(F.grid_sample(images.float(), grid, align_corners=False))
        summed = (torch.cat(found, -1) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
        return self.output_proj(summed.view(batch, WIDTH, queries).mT)


ATTENTIONS = {"warpgather": wg.nn.MSDeformAttn, "grid_sample": GridSampleAttention}
COLORS = {"warpgather": "#1f77ff", "grid_sample": "#f28e2b"}


def centers(side: int) -> Tensor:
    steps = (torch.arange(side) + 0.5) / side
    return torch.cartesian_prod(steps, steps).flip(1)


class Block(nn.Module):
    def __init__(self, attention: type[nn.Module]) -> None:
        super().__init__()
        self.attention = attention(WIDTH, len(SHAPES), HEADS, POINTS)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))

    def forward(self, query: Tensor, points: Tensor, pixels: Tensor) -> Tensor:
        points = points[None, :, None].expand(len(query), -1, 1, 2)
        query = self.norms[0](query + self.attention(query, points, pixels, SHAPES))
        return self.norms[1](query + self.mlp(query))


class Detector(nn.Module):
    """A query for each cell of the scenes' grid finds the object whose center is there."""

    pixel_centers: Tensor
    cell_centers: Tensor

    def __init__(self, attention: type[nn.Module]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(before, after, 4, 2, 1), nn.GroupNorm(8, after), nn.ReLU())
            for before, after in [(3, 32), (32, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH)]
        )
        self.encoder = Block(attention)
        self.decoder = nn.ModuleList(Block(attention) for _ in range(2))
        self.query = nn.Parameter(0.1 * torch.randn(WIDTH))
        self.classes, self.boxes = nn.Linear(WIDTH, len(scenes.CLASSES)), nn.Linear(WIDTH, 4)
        nn.init.constant_(self.classes.bias, -3)
        nn.init.zeros_(self.boxes.weight)
        self.register_buffer("pixel_centers", torch.cat([centers(side) for side, _ in SHAPES]))
        self.register_buffer("cell_centers", centers(scenes.GRID))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
            maps = [images]
            for stage in self.stages:
                maps.append(stage(maps[-1]))
            pixels = torch.cat([level.flatten(2).mT for level in maps[2:]], 1)
            pixels = self.encoder(pixels, self.pixel_centers, pixels)
            queries = self.query.expand(len(images), len(self.cell_centers), -1)
            for block in self.decoder:
                queries = block(queries, self.cell_centers, pixels)
        shifts, sizes = (0.2 * self.boxes(queries.float())).split(2, -1)
        boxes = torch.cat([self.cell_centers + shifts / scenes.GRID, 0.2 * sizes.exp()], -1)
        return self.classes(queries.float()), boxes


def loss_of(logits: Tensor, boxes: Tensor, truth: scenes.Scenes) -> Tensor:
    wanted = torch.zeros_like(logits).flatten(1)
    wanted.scatter_(1, truth.cells * len(scenes.CLASSES) + truth.classes, 1)
    own_boxes = boxes.gather(1, truth.cells[..., None].expand_as(truth.boxes))
    naming = F.binary_cross_entropy_with_logits(logits.flatten(1), wanted, reduction="sum")
    return (naming + 10 * (own_boxes - truth.boxes).abs().sum()) / truth.cells.numel()


def train(
    name: str, seed: int, options: argparse.Namespace, held_out: scenes.Scenes
) -> tuple[Detector, list[float], float]:
    """The model, its average precision after each tenth of the steps, and its last loss."""
    torch.manual_seed(seed)
    model = Detector(ATTENTIONS[name]).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / 20, (1 + math.cos(math.pi * step / options.steps)) / 2),
    )
    generator = torch.Generator(options.device).manual_seed(seed)
    curve: list[float] = []
    for step in range(1, options.steps + 1):
        batch = scenes.generate(options.batch, generator)
        logits, boxes = model(batch.images)
        loss = loss_of(logits, boxes, batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step * EVALUATIONS // options.steps > len(curve):
            with torch.no_grad():
                logits, boxes = model(held_out.images)
            curve.append(scenes.average_precision(logits, boxes, held_out))
    return model, curve, loss.item()


@torch.no_grad()
def draw(
    curves: dict[str, list[list[float]]], steps: int, model: Detector, images: Tensor, file: Path
) -> None:
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(1, 1.25), squeeze=False)[0]
    axes = left.subplots()
    for name, runs in curves.items():
        times = [steps * (tenth + 1) / EVALUATIONS for tenth in range(EVALUATIONS)]
        lines = axes.plot(times, torch.tensor(runs).T, color=COLORS[name], lw=1.2)
        lines[0].set_label(name)
    axes.set(
        title="held-out scenes, a line for each seed", xlabel="step", ylabel="average precision"
    )
    axes.legend(frameon=False, loc="lower right")
    right.suptitle("boxes of the detector that was trained with warpgather")
    logits, boxes = (result.cpu() for result in model(images))
    for index, axes in enumerate(right.subplots(2, 3).flat):
        axes.imshow(images[index].permute(1, 2, 0).cpu(), extent=(0, 1, 1, 0))
        axes.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[])
        for query, kind in (logits[index] > 0).nonzero().tolist():
            x, y, width, height = boxes[index, query].tolist()
            corner = (x - width / 2, y - height / 2)
            axes.add_patch(Rectangle(corner, width, height, fill=False, color="white", lw=1))
            axes.text(
                *corner, scenes.CLASSES[kind], color="white", size=8, va="bottom", clip_on=True
            )
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=devices, default=devices[0])
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("out/detector.png"))
    options = parser.parse_args()
    for name, least in {"steps": EVALUATIONS, "batch": 1, "seeds": 1}.items():
        if getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}, but is {getattr(options, name)}")
    if options.out.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--out must end in .png, .svg or .pdf, but is {options.out}")
    options.out.parent.mkdir(parents=True, exist_ok=True)

    generator = torch.Generator(options.device).manual_seed(2**31)
    held_out = scenes.generate(16 * options.batch, generator)
    curves: dict[str, list[list[float]]] = {name: [] for name in ATTENTIONS}
    models = {}
    for seed in range(options.seeds):
        for name, runs in curves.items():
            models[name], curve, loss = train(name, seed, options, held_out)
            runs.append(curve)
            print(
                f"seed {seed}, {name:<12}loss {loss:.3f}, average precision {curve[-1]:.1f}",
                flush=True,
            )
    for name, runs in curves.items():
        print(f"mean,   {name:<12}{sum(curve[-1] for curve in runs) / len(runs):.1f}")
    draw(curves, options.steps, models["warpgather"], held_out.images[:6], options.out)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
