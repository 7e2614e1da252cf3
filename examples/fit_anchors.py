"""Fits 3-D boxes to what six cameras see, by gradient descent through deformable aggregation.

The scene is made up: in place of a backbone, each camera's feature maps have a channel for each
corner of each car, which peaks where that corner appears. An anchor is a car's x, y and heading.
"""

import argparse
import itertools
import math
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import warpgather as wg

CAMERAS = 6
CARS = 12
IMAGE = (704, 256)  # Width and height in pixels.
STRIDES = (4, 8, 16, 32)
# Forward, left and up, in metres from the middle of a car's footprint.
CORNERS = torch.tensor(list(itertools.product((-2.2, 2.2), (-0.9, 0.9), (0.0, 1.5))))
EDGES = [(a, b) for a, b in itertools.combinations(range(8), 2) if (a ^ b).bit_count() == 1]


def camera_matrices() -> Tensor:
    """`[N, 3, 4]`, from the world to pixels: a ring of cameras 2 m up, each 75 degrees wide."""
    focal = IMAGE[0] / 2 / math.tan(math.radians(75 / 2))
    intrinsics = torch.tensor([[focal, 0, IMAGE[0] / 2], [0, focal, IMAGE[1] / 3], [0, 0, 1]])
    poses = []
    for camera in range(CAMERAS):
        cos, sin = (f(2 * math.pi * camera / CAMERAS) for f in (math.cos, math.sin))
        poses.append([[sin, -cos, 0, 0], [0, 0, -1, 2], [cos, sin, 0, 0]])  # Right, down, ahead.
    return intrinsics @ torch.tensor(poses)


def corners_of(anchors: Tensor) -> Tensor:
    """`[A, 8, 3]` in the world, from `[A, 3]`."""
    x, y, heading = anchors[:, :, None].unbind(1)
    forward, left, up = CORNERS.to(anchors).unbind(1)
    cos, sin = heading.cos(), heading.sin()
    ground = (x + cos * forward - sin * left, y + sin * forward + cos * left)
    return torch.stack([*ground, up.expand_as(ground[0])], -1)


def project(anchors: Tensor, matrices: Tensor) -> Tensor:
    """`[A, 8, N, 2]`, from 0 to 1 across each image. A point behind a camera is far outside."""
    points = torch.nn.functional.pad(corners_of(anchors), (0, 1), value=1)
    pixels, depth = torch.einsum("nij,apj->apni", matrices, points).split(2, -1)
    locations = pixels / depth.clamp(min=0.1) / pixels.new_tensor(IMAGE)
    return torch.where(depth > 0.1, locations, -10)


def render(cars: Tensor, matrices: Tensor) -> list[Tensor]:
    """`[1, N, 8 * A, H, W]` for each scale. A peak is about two of its scale's pixels wide."""
    peaks = project(cars, matrices).permute(2, 1, 0, 3).flatten(1, 2)[..., None, None]
    maps = []
    for stride in STRIDES:
        width, height = (side // stride for side in IMAGE)
        x, y = (torch.arange(side, device=cars.device) + 0.5 for side in (width, height))
        across, down = x - peaks[:, :, 0] * width, y[:, None] - peaks[:, :, 1] * height
        maps.append(1 / (1 + (across**2 + down**2) / 4)[None])
    return maps


def fit(start: Tensor, maps: list[Tensor], matrices: Tensor, steps: int) -> Tensor:
    """The anchors before each step and after the last: `[steps + 1, A, 3]`."""
    features, shapes, starts = wg.feature_maps_format(maps)
    # Each corner reads its own group of channels, on all cameras and scales.
    own_group = torch.eye(8, device=start.device).view(8, 1, 1, 8)
    weights = own_group.expand(1, CARS, 8, CAMERAS, len(STRIDES), 8).contiguous()
    anchors = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([anchors], lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    path = [start]
    for _ in range(steps):
        locations = project(anchors, matrices)[None]
        seen = wg.deformable_aggregation(features, shapes, locations, weights, start_index=starts)
        own_corners = seen.view(CARS, 8, CARS).diagonal(dim1=0, dim2=2)
        optimizer.zero_grad()
        (-(own_corners + 1e-6).log().sum()).backward()
        optimizer.step()
        schedule.step()
        path.append(anchors.detach().clone())
    return torch.stack(path)


def draw(cars: Tensor, path: Tensor, finest: Tensor, file: Path) -> None:
    figure = Figure(figsize=(13, 6.6), layout="constrained")
    views, below = figure.subfigures(2, height_ratios=(1, 1.1), squeeze=False)[:, 0]
    above, errors = below.subplots(1, 2, width_ratios=(1, 1.6))
    boxes = {"start": (path[0], "#f28e2b", 0.8), "true": (cars, "#bab0ac", 3)}
    boxes["fitted"] = (path[-1], "#1f77ff", 1)

    def outline(axes: Any, points: Tensor, label: str) -> None:
        ends = torch.nn.functional.pad(points[:, EDGES], (0, 0, 0, 1), value=torch.nan)
        axes.plot(*ends.view(-1, 2).T, color=boxes[label][1], lw=boxes[label][2], label=label)

    for camera, axes in enumerate(views.subplots(2, 3).flat):
        peaks = finest[0, camera].amax(0).numpy()
        axes.imshow(peaks, cmap="gray_r", extent=(0, 1, 1, 0), vmin=0, vmax=1)
        for label, (anchors, *_) in boxes.items():
            points = project(anchors, camera_matrices())[:, :, camera]
            outline(axes, torch.where(points.abs() < 2, points, torch.nan), label)
        axes.set(xlim=(0, 1), ylim=(1, 0), aspect=IMAGE[1] / IMAGE[0], xticks=[], yticks=[])
        axes.set_title(f"camera {camera}", size=9)
    for label, (anchors, *_) in boxes.items():
        outline(above, corners_of(anchors)[..., :2], label)
    above.set(aspect=1, title="from above", xlabel="metres")
    above.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    errors.semilogy((path - cars)[..., :2].norm(dim=-1), color="#1f77ff", lw=0.8)
    errors.set(title="each anchor's distance from its car", xlabel="step", ylabel="metres")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/anchors.png"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, but is {options.steps}")

    torch.manual_seed(options.seed)
    bearing = (torch.arange(CARS) + 0.5 * torch.rand(CARS)) * 2 * math.pi / CARS
    distance = 11 + 7 * torch.rand(CARS)
    heading = 2 * math.pi * torch.rand(CARS)
    cars = torch.stack([distance * bearing.cos(), distance * bearing.sin(), heading], 1)
    start = cars + (2 * torch.rand(CARS, 3) - 1) * torch.tensor([2.5, 2.5, 0.8])

    matrices = camera_matrices().to(options.device)
    maps = render(cars.to(matrices), matrices)
    path = fit(start.to(matrices), maps, matrices, options.steps).cpu()
    for name, anchors in (("start", path[0]), ("fitted", path[-1])):
        metres = (anchors - cars)[:, :2].norm(dim=1)
        degrees = (anchors - cars)[:, 2].abs().rad2deg()
        print(
            f"{name:<8}mean {metres.mean():.2f} m, {degrees.mean():.1f} degrees; "
            f"worst {metres.max():.2f} m, {degrees.max():.1f} degrees"
        )
    draw(cars, path, maps[0].cpu(), options.out)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
