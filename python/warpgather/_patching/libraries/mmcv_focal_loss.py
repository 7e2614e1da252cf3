"""mmcv's sigmoid focal loss in plain PyTorch. On a GPU, mmdet's DETRs cannot train without it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def _losses(logits: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    """A target of as many as there are classes is the background, whose weight is 1."""
    is_target = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    margin = torch.where(is_target, wide, -wide)
    losses = -(gamma * F.logsigmoid(-margin)).exp() * F.logsigmoid(margin)
    losses = torch.where(is_target, alpha * losses, (1 - alpha) * losses)
    return losses * F.pad(weight, (0, 1), value=1)[target, None] if weight.numel() else losses


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    classes = input.shape[1]
    if (target > classes).any():
        raise RuntimeError(
            f"sigmoid_focal_loss: a target must be at most the number of classes, {classes}, "
            f"but got {int(target.max())}"
        )
    with torch.no_grad():
        output.copy_(_losses(input, target, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    with torch.enable_grad():
        logits = input.detach().requires_grad_()
        [gradient] = torch.autograd.grad(
            _losses(logits, target, weight, gamma, alpha).sum(), logits
        )
    with torch.no_grad():
        grad_input.copy_(gradient)
