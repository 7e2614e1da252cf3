"""Calls on `[B, 4, H, W]` in which torch.jit.trace freezes a size."""

import torch

import warpgather as wg


def attend(maps, shapes, **options):
    value = maps.flatten(2).transpose(1, 2).reshape(maps.shape[0], -1, 2, 2)
    samples = maps[:, :, :3, :3].sigmoid().reshape(maps.shape[0], 3, 2, 1, 2, 3)
    return wg.ms_deform_attn(value, shapes, samples[..., :2], samples[..., 2], **options)


def aggregate(maps, shapes):
    samples = maps[:, :, :3, :3].sigmoid().reshape(maps.shape[0], 3, 3, 1, 4)
    features, weights = maps.flatten(2).transpose(1, 2), samples[..., 2:].unsqueeze(4)
    return wg.deformable_aggregation(features, shapes, samples[..., :2], weights)


def as_tensor(maps):
    return torch.as_tensor([(maps.shape[2], maps.shape[3])])


def convolve(maps):
    samples = maps[:, :3, :1, :1].permute(0, 2, 3, 1)
    input = maps.permute(0, 2, 3, 1)
    return wg.dcn(input, samples[..., :2], samples[..., 2:], 1, stride=maps.shape[2:])


FROZEN = {
    "a tensor": lambda maps: attend(maps, as_tensor(maps)),
    "a view of a tensor": lambda maps: attend(maps, as_tensor(maps).int().view(-1, 2)),
    "integers": lambda maps: attend(maps, [(int(maps.shape[2]), int(maps.shape[3]))]),
    "starts": lambda maps: attend(maps, as_tensor(maps), level_start_index=[0]),
    "discrete": lambda maps: attend(maps, as_tensor(maps), mode="discrete"),
    "aggregation": lambda maps: aggregate(maps, as_tensor(maps)[None]),
    "a window": lambda maps: wg.max_pool2d(maps, maps.shape[2:]),
    "one side": lambda maps: wg.max_pool2d(maps, 2, maps.shape[3] // 2, return_indices=True)[1] / 1,
    "a stride": convolve,
}
