"""Prints the times of max pooling in training, with indices, and with less common windows."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import warpgather as wg
from benchmarks import machine, tables, timing, workloads
from benchmarks.max_pool2d import LAYOUTS

# Shape, and kernel, stride, padding, dilation, ceil_mode.
OTHERS = {
    "3x3, stride 1": ((128, 256, 28, 28), (3, 1, 1, 1, False)),
    "5x5, stride 1, 19 wide": ((128, 512, 19, 19), (5, 1, 2, 1, False)),
    "9x9, stride 1": ((128, 512, 20, 20), (9, 1, 4, 1, False)),
    "13x13, stride 1": ((128, 512, 20, 20), (13, 1, 6, 1, False)),
    "7x7, stride 2": ((128, 64, 112, 112), (7, 2, 3, 1, False)),
    "2x1, stride 2x1": ((128, 64, 112, 112), ((2, 1), (2, 1), 0, 1, False)),
    "14x14, the whole plane": ((128, 1024, 14, 14), (14, 14, 0, 1, False)),
    "100x1, the whole plane": ((256, 300, 100, 1), ((100, 1), 1, 0, 1, False)),
    "3x3, stride 3": ((128, 64, 112, 112), (3, 3, 0, 1, False)),
    "3x3, stride 2, dilation 2": ((128, 64, 112, 112), (3, 2, 1, 2, False)),
    "resnet_stem, one image": ((1, 64, 112, 112), (3, 2, 1, 1, False)),
    "resnet_stem, 1280 images": ((1280, 64, 112, 112), (3, 2, 1, 1, False)),
}


def _tasks(pool: Callable[..., Any], input: Tensor, window: tuple[Any, ...]) -> list[timing.Task]:
    leaf = input.detach().requires_grad_()
    output = pool(leaf, *window)
    return [
        partial(pool, input, *window),
        partial(pool, leaf, *window),
        partial(pool, input, *window, return_indices=True),
        partial(torch.autograd.grad, output, leaf, torch.randn_like(output), retain_graph=True),
    ]


def _rows(device: torch.device, dtype: torch.dtype, runs: int) -> Iterator[list[str]]:
    cases = {
        name: (shape, (kernel, stride, padding, 1, ceil_mode))
        for name, (shape, kernel, stride, padding, ceil_mode) in workloads.POOL.items()
    }
    for suffix, layout in LAYOUTS.items():
        for name, (shape, window) in (cases | OTHERS).items():
            input = torch.empty(shape, dtype=dtype, device=device, memory_format=layout).normal_()
            tasks = _tasks(wg.max_pool2d, input, window) + _tasks(F.max_pool2d, input, window)
            times = timing.median_times(tasks, device, runs)
            cells = [f"{a:.0f} / {b:.0f}" for a, b in zip(times[:4], times[4:], strict=True)]
            yield [name + suffix.replace("_", ", "), *cells]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--runs", type=int, default=11)
    options = parser.parse_args(arguments)
    device = torch.device(options.device)
    print(f"{machine.describe(device)['hardware']}: microseconds, warpgather / eager PyTorch\n")
    header = [options.dtype, "inference", "forward in training", "with indices", "backward"]
    print(tables.markdown(header, _rows(device, getattr(torch, options.dtype), options.runs)))


if __name__ == "__main__":
    main()
