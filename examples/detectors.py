"""What the examples share: detectors with seeded weights, and a stopwatch."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import nn

DEFORMABLE_DETR = "SenseTime/deformable-detr"
RT_DETR = "PekingU/rtdetr_r18vd"


def _deformable_detr() -> tuple[Any, Any]:
    config = transformers.DeformableDetrConfig(num_labels=91)
    return (
        transformers.DeformableDetrForObjectDetection(config),
        transformers.DeformableDetrImageProcessor(),
    )


def _rt_detr() -> tuple[Any, Any]:
    resnet18 = transformers.RTDetrResNetConfig(
        layer_type="basic",
        depths=[2, 2, 2, 2],
        hidden_sizes=[64, 128, 256, 512],
        out_indices=[2, 3, 4],
    )
    config = transformers.RTDetrConfig(
        backbone_config=resnet18,
        encoder_in_channels=[128, 256, 512],
        hidden_expansion=0.5,
        decoder_layers=3,
        num_labels=80,
    )
    return transformers.RTDetrForObjectDetection(config), transformers.RTDetrImageProcessor()


ARCHITECTURES = {DEFORMABLE_DETR: _deformable_detr, RT_DETR: _rt_detr}


def randomise(model: Any) -> None:
    """Changes the initial weights that would hide a fault in the attention layers."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d) or name.endswith("query_position_embeddings"):
            # transformers starts these so small that the image fades away, and all queries look
            # at its centre.
            layer.reset_parameters()
        elif isinstance(layer, nn.Conv2d) or name.endswith(
            ("sampling_offsets", "attention_weights")
        ):
            # A new attention layer has the same whole-pixel offsets and weights for all queries.
            nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)


def seeded_detector(name: str) -> tuple[Any, Any]:
    """The model and image processor of that name, with random weights."""
    torch.manual_seed(0)
    model, processor = ARCHITECTURES[name]()
    randomise(model)
    return model, processor


def median_milliseconds(
    tasks: Sequence[Callable[[], object]], device: torch.device, runs: int
) -> list[float]:
    """Takes tasks that have run before in turn. By the wall clock, so host time counts."""

    def once(task: Callable[[], object]) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        task()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) * 1e3

    rounds = [[once(task) for task in tasks] for _ in range(runs)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"
