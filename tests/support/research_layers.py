"""Attention layers with the formulas and the arguments of the research repositories' own."""

import functools
import inspect

import torch
from research_code import MSDeformAttnFunction, ms_deform_attn_core_pytorch
from torch import nn


class Projections(nn.Module):
    """For 8 channels, with 2 heads that take 4 points on each of 2 levels."""

    def __init__(self, batch_first=True, copies=1):
        super().__init__()
        self.n_heads, self.n_levels, self.n_points, self.im2col_step = 2, 2, 4, 64
        self.num_heads, self.num_levels, self.num_points = 2, 2, 4
        self.batch_first, self.num_bev_queue = batch_first, copies
        self.value_proj, self.output_proj = nn.Linear(8, 8), nn.Linear(8, 8)
        self.sampling_offsets = nn.Linear(8 * copies, 32 * copies)
        self.attention_weights = nn.Linear(8 * copies, 16 * copies)
        self.dropout = nn.Dropout(0.25)


class DeformableDetr(Projections):
    def forward(
        self,
        query,
        reference_points,
        input_flatten,
        input_spatial_shapes,
        input_level_start_index,
        input_padding_mask=None,
    ):
        shapes, starts = input_spatial_shapes, input_level_start_index
        assert (shapes[:, 0] * shapes[:, 1]).sum() == input_flatten.shape[1]
        maps = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            maps = maps.masked_fill(input_padding_mask.unsqueeze(2), 0)
        maps = maps.view(maps.shape[0], maps.shape[1], self.n_heads, -1)
        axes = (query.shape[0], query.shape[1], self.n_heads, self.n_levels, self.n_points)
        steps = self.sampling_offsets(query).view(*axes, 2)
        shares = self.attention_weights(query).view(*axes[:3], -1).softmax(3).view(axes)
        centres = reference_points[:, :, None, :, None]
        if centres.shape[-1] == 4:
            places = centres[..., :2] + steps * centres[..., 2:] / (2 * self.n_points)
        else:
            places = centres + steps / shapes.flip(1)[:, None]
        result = MSDeformAttnFunction.apply(maps, shapes, starts, places, shares, self.im2col_step)
        return self.output_proj(result)


def by_keyword(function):
    """Like mmcv's decorators, it finds the parameters with getfullargspec, and renames one."""

    @functools.wraps(function)
    def forward(*arguments, **keywords):
        keywords.update(zip(inspect.getfullargspec(function).args, arguments))
        if "residual" in keywords:
            keywords["identity"] = keywords.pop("residual")
        return function(keywords.pop("self"), **keywords)

    return forward


class Mmcv(Projections):
    def forward(
        self,
        query,
        key=None,
        value=None,
        identity=None,
        query_pos=None,
        key_padding_mask=None,
        reference_points=None,
        spatial_shapes=None,
        level_start_index=None,
        **kwargs,
    ):
        rest, maps = query if identity is None else identity, query if value is None else value
        asking = query if query_pos is None else query + query_pos
        if not self.batch_first:
            asking, maps = asking.transpose(0, 1), maps.transpose(0, 1)
        maps = self.value_proj(maps)
        if key_padding_mask is not None:
            maps = maps.masked_fill(key_padding_mask.unsqueeze(2), 0)
        maps = maps.view(maps.shape[0], maps.shape[1], self.num_heads, -1)
        axes = (*asking.shape[:2], self.num_heads, self.num_levels, self.num_points)
        steps = self.sampling_offsets(asking).view(*axes, 2)
        shares = self.attention_weights(asking).view(*axes[:3], -1).softmax(3).view(axes)
        places = reference_points[:, :, None, :, None] + steps / spatial_shapes.flip(1)[:, None]
        if torch.cuda.is_available() and maps.is_cuda:
            geometry = (spatial_shapes, level_start_index)
            result = MSDeformAttnFunction.apply(maps, *geometry, places, shares, self.im2col_step)
        else:
            result = ms_deform_attn_core_pytorch(maps, spatial_shapes, places, shares)
        result = self.output_proj(result)
        return self.dropout(result if self.batch_first else result.transpose(0, 1)) + rest


class Decorated(Mmcv):
    forward = by_keyword(Mmcv.forward)


class Temporal(Projections):
    def __init__(self):
        super().__init__(copies=2)

    def forward(
        self, query, value=None, query_pos=None, reference_points=None, spatial_shapes=None
    ):
        batch, queries, _ = query.shape
        maps = query.repeat_interleave(self.num_bev_queue, 0) if value is None else value
        asking = torch.cat([maps[:batch], query if query_pos is None else query + query_pos], 2)
        maps = self.value_proj(maps).view(2 * batch, maps.shape[1], self.num_heads, -1)
        joint = (batch, queries, self.num_heads, 2, -1)
        axes = (2 * batch, queries, self.num_heads, self.num_levels, self.num_points)
        steps = self.sampling_offsets(asking).view(joint).permute(0, 3, 1, 2, 4).reshape(*axes, 2)
        shares = self.attention_weights(asking).view(joint).softmax(4).permute(0, 3, 1, 2, 4)
        places = reference_points[:, :, None, :, None] + steps / spatial_shapes.flip(1)[:, None]
        both = ms_deform_attn_core_pytorch(maps, spatial_shapes, places, shares.reshape(axes))
        return query + self.dropout(self.output_proj(both.reshape(batch, 2, queries, -1).mean(1)))


class Spatial(Projections):
    def forward(self, query, value=None, reference_points=None, spatial_shapes=None):
        maps = self.value_proj(query if value is None else value)
        maps = maps.view(maps.shape[0], maps.shape[1], self.num_heads, -1)
        axes = (*query.shape[:2], self.num_heads, self.num_levels, self.num_points)
        steps = self.sampling_offsets(query).view(*axes[:4], -1, reference_points.shape[2], 2)
        shares = self.attention_weights(query).view(*axes[:3], -1).softmax(3).view(axes)
        steps = steps / spatial_shapes.flip(1)[:, None, None]
        places = (reference_points[:, :, None, None, None] + steps).view(*axes, 2)
        return ms_deform_attn_core_pytorch(maps, spatial_shapes, places, shares).contiguous()
