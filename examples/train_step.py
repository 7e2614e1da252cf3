"""Times Deformable DETR's inference and bfloat16 training, before and after `wg.accelerate`.

The weights, images and boxes are seeded random numbers.
"""

import argparse
import copy
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectors import DEFORMABLE_DETR, describe, median_milliseconds, seeded_detector
from torch import Tensor

import warpgather as wg

# Runs once, and returns a number that should be nearly the same before and after.
Step = Callable[[], Tensor]


def inference(model: Any, images: Tensor, in_bfloat16: bool) -> Step:
    model.eval()

    @torch.inference_mode()
    def step() -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=in_bfloat16):
            return model(pixel_values=images).logits.float().std()

    return step


def training(model: Any, images: Tensor) -> Step:
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    labels = [
        {
            "class_labels": torch.randint(91, (7,), device=images.device),
            "boxes": 0.2 + 0.4 * torch.rand(7, 4, device=images.device),
        }
        for _ in images
    ]

    def step() -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            loss = model(pixel_values=images, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


TASKS: dict[str, Callable[[Any, Tensor], Step]] = {
    "inference, float32": partial(inference, in_bfloat16=False),
    "inference, bfloat16": partial(inference, in_bfloat16=True),
    "training, bfloat16": training,
}


def measure(step: Step, device: torch.device, runs: int) -> str:
    first_result = float(step())
    step()
    if device.type == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats(device)
    [time] = median_milliseconds([step], device, runs)
    is_gpu = device.type == "cuda"
    memory = f"{torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB" if is_gpu else "-"
    return f"{time:>9.1f} ms{memory:>13}{first_result:>13.5f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--size", type=int, nargs=2, default=[800, 1333], metavar=("H", "W"))
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    device = torch.device(options.device)

    original, _ = seeded_detector(DEFORMABLE_DETR)
    images = torch.randn(options.batch, 3, *options.size, device=device)
    print(f"Deformable DETR, seeded weights, images {list(images.shape)}, on {describe(device)}")
    print("The result is the first loss in training, and the logits' deviation in inference.\n")
    print(f"{'':<29}{'time':>12}{'peak memory':>13}{'result':>13}")
    for name, task in TASKS.items():
        for stage in ("before", "after"):
            model = copy.deepcopy(original).to(device)
            if stage == "after":
                wg.accelerate(model)
            torch.manual_seed(1)
            print(f"{name:<21}{stage:<8}{measure(task(model, images), device, options.runs)}")


if __name__ == "__main__":
    main()
