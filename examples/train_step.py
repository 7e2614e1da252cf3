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
from steps import Inputs, Step, box_labels, inference, training

import warpgather as wg

TASKS: dict[str, Callable[[Any, Inputs], Step]] = {
    "inference, float32": partial(inference, in_bfloat16=False),
    "inference, bfloat16": partial(inference, in_bfloat16=True),
    "training, bfloat16": partial(training, in_bfloat16=True),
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
    inputs = {"pixel_values": images, "labels": box_labels(images, classes=91)}
    print(f"Deformable DETR, seeded weights, images {list(images.shape)}, on {describe(device)}")
    print("The result is the first loss in training, and the logits' deviation in inference.\n")
    print(f"{'':<29}{'time':>12}{'peak memory':>13}{'result':>13}")
    for name, task in TASKS.items():
        for stage in ("before", "after"):
            model = copy.deepcopy(original).to(device)
            if stage == "after":
                wg.accelerate(model)
            torch.manual_seed(1)
            print(f"{name:<21}{stage:<8}{measure(task(model, inputs), device, options.runs)}")


if __name__ == "__main__":
    main()
