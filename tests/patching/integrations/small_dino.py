"""mmdet's DINO from its own configuration, made small. As a script, it trains on a device."""

import sys
from pathlib import Path

import mmdet
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, init_default_scope
from mmengine.structures import InstanceData

CONFIG = Path(mmdet.__file__).parent / ".mim/configs/dino/dino-4scale_r50_8xb2-12e_coco.py"


def small_dino():
    init_default_scope("mmdet")
    config = Config.fromfile(CONFIG).model
    config.backbone.update(depth=18, base_channels=8, stem_channels=8, init_cfg=None)
    config.neck.in_channels = [16, 32, 64]
    config.update(num_queries=20, test_cfg={"max_per_img": 10})
    config.dn_cfg.group_cfg.num_dn_queries = 4
    for stack in (config.encoder, config.decoder):
        stack.num_layers = stack.layer_cfg.ffn_cfg.feedforward_channels = 2
    torch.manual_seed(0)
    model = MODELS.build(config)
    model.init_weights()
    for name, layer in model.named_modules():
        if name.endswith(("sampling_offsets", "attention_weights")):
            torch.nn.init.normal_(layer.weight, std=0.05)
    return model


def batch(device="cpu"):
    """The second image is narrower, so the model masks its padding."""
    samples = []
    for width in (128, 100):
        size = {"img_shape": (96, width), "batch_input_shape": (96, 128)}
        boxes = torch.tensor([[5.0, 10, 60, 70], [30, 20, 90, 50]])
        truth = InstanceData(bboxes=boxes, labels=torch.tensor([1, 7]))
        samples.append(DetDataSample(metainfo=size, gt_instances=truth).to(device))
    return torch.arange(2 * 3 * 96 * 128.0, device=device).sin().view(2, 3, 96, 128), samples


def training_step(model, device):
    """The loss before and after it."""
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-4)
    losses = []
    for _ in range(2):
        torch.manual_seed(1)
        loss, _ = model.parse_losses(model.train()(*batch(device), mode="loss"))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    dino = small_dino()
    with torch.profiler.profile() as profiler:
        print(*training_step(dino, sys.argv[1]))
    print(*{event.key for event in profiler.key_averages()})
