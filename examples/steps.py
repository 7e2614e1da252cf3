"""A step of inference or of training, for a transformers model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Runs once, and returns a number that should be nearly the same before and after.
Step = Callable[[], Tensor]
# A model's keyword arguments. Those whose names end in "labels" are for training only.
Inputs = dict[str, Any]


def box_labels(images: Tensor, classes: int) -> list[dict[str, Tensor]]:
    return [
        {
            "class_labels": torch.randint(classes, (7,), device=images.device),
            "boxes": 0.2 + 0.4 * torch.rand(7, 4, device=images.device),
        }
        for _ in images
    ]


def _autocast(inputs: Inputs, in_bfloat16: bool) -> torch.autocast:
    return torch.autocast(inputs["pixel_values"].device.type, torch.bfloat16, enabled=in_bfloat16)


def inference(model: Any, inputs: Inputs, in_bfloat16: bool) -> Step:
    model.eval()
    unlabelled = {name: item for name, item in inputs.items() if not name.endswith("labels")}

    @torch.inference_mode()
    def step() -> Tensor:
        with _autocast(inputs, in_bfloat16):
            outputs = model(**unlabelled)
        logits = outputs["logits" if "logits" in outputs else "class_queries_logits"]
        return logits.float().nan_to_num(neginf=0).std()

    return step


def training(model: Any, inputs: Inputs, in_bfloat16: bool) -> Step:
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> Tensor:
        with _autocast(inputs, in_bfloat16):
            loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
