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


def two_levels(maps, shapes_of, starts_of=lambda sizes: None):
    levels = [maps, maps[:, :, ::2, ::2]]
    sizes = [one.shape[2:] for one in levels]
    value = torch.cat([one.flatten(2) for one in levels], 2).transpose(1, 2)[:, :, None]
    samples = maps[:, :, :3, :3].sigmoid().reshape(maps.shape[0], 3, 1, 2, 2, 3)
    geometry = {"spatial_shapes": shapes_of(sizes), "level_start_index": starts_of(sizes)}
    return wg.ms_deform_attn(value, locations=samples[..., :2], weights=samples[..., 2], **geometry)


def starts_of(shapes):
    return torch.cat([shapes.new_zeros(1), shapes.prod(1).cumsum(0)[:-1]])


def written(sizes):
    """As transformers' RT-DETR makes its shapes."""
    shapes = torch.empty(len(sizes), 2, dtype=torch.int64)
    for level, (height, width) in enumerate(sizes):
        shapes[level, 0], shapes[level, 1] = height, width
    return shapes


def taken_apart(maps):
    [[again]] = wg.feature_maps_format(wg.feature_maps_format([maps[:, None]]), inverse=True)
    return again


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
    "through the maps": lambda maps: attend(maps, as_tensor(maps).type_as(maps).long()),
    "one level": lambda maps: two_levels(maps, lambda sizes: [sizes[0], [*map(int, sizes[1])]]),
    "listed starts": lambda maps: two_levels(maps, list, lambda s: [0, int(s[0][0] * s[0][1])]),
    "a tensor of starts": lambda m: two_levels(m, list, lambda s: starts_of(torch.as_tensor(s))),
    "reversed starts": lambda maps: two_levels(maps, list, lambda s: [int(s[1][0] * s[1][1]), 0]),
    "maps taken apart": taken_apart,
    "a window": lambda maps: wg.max_pool2d(maps, maps.shape[2:]),
    "one side": lambda maps: wg.max_pool2d(maps, 2, maps.shape[3] // 2, return_indices=True)[1] / 1,
    "a stride": convolve,
}
FREE = {
    "a list": lambda maps: two_levels(maps, list),
    "written in place": lambda maps: two_levels(maps, written),
    "with starts": lambda maps: two_levels(maps, written, lambda s: starts_of(written(s))),
}
