"""Code in the manner of InternImage and DCNv4. Tests import copies of it, some of them changed."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable

try:
    import DCNv3
    from DCNv4 import ext
except ImportError:
    DCNv3 = ext = None

dcn_version = 1.1
SEEN = {}


def _axis(side, kernel, stride, dilation, device):
    """The windows' centers, and the distances of the kernel's points from them."""
    span = dilation * (kernel - 1)
    centers = torch.arange(0, side - span, stride, device=device) + span // 2
    return centers.float(), (torch.arange(kernel, device=device) * dilation - span // 2).float()


# fmt: off
def core(
    input, offset, mask, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h,
    dilation_w, group, group_channels, offset_scale, remove_center,
):
    # fmt: on
    """It has InternImage's quirks: swapped paddings, a grid in float32, and this refusal."""
    if remove_center and (kernel_h != kernel_w or kernel_h % 2 == 0):
        raise ValueError("the kernel has no center")
    maps = F.pad(input.permute(0, 3, 1, 2), [pad_h, pad_h, pad_w, pad_w])
    batch, _, height, width = maps.shape
    rows, down = _axis(height, kernel_h, stride_h, dilation_h, input.device)
    columns, across = _axis(width, kernel_w, stride_w, dilation_w, input.device)
    points = torch.stack([across.repeat_interleave(kernel_h), down.repeat(kernel_w)], 1)
    if remove_center:
        points = torch.cat([points[: len(points) // 2], points[len(points) // 2 + 1 :]])
    samples = (batch, rows.shape[0], columns.shape[0], group, points.shape[0])
    steps = (points + offset.reshape(*samples, 2)) * offset_scale
    x = (2 * (columns[:, None, None] + steps[..., 0]) + 1) / width - 1
    y = (2 * (rows[:, None, None, None] + steps[..., 1]) + 1) / height - 1
    grid = torch.stack([x, y], -1).flatten(1, 2).transpose(1, 2).flatten(0, 1)
    maps = maps.reshape(batch * group, group_channels, height, width)
    found = F.grid_sample(maps, grid, align_corners=False)
    weights = mask.reshape(samples).flatten(1, 2).transpose(1, 2).flatten(0, 1)
    sums = (found * weights[:, None]).sum(3)
    return sums.reshape(batch, -1, *samples[1:3]).permute(0, 2, 3, 1).contiguous()


# fmt: off
def first_core(
    input, offset, mask, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h,
    dilation_w, group, group_channels, offset_scale,
):
    window = (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w)
    return core(input, offset, mask, *window, group, group_channels, offset_scale, 0)


class Third(torch.autograd.Function):
    @staticmethod
    @torch.cuda.amp.custom_fwd
    def forward(ctx, x, offset, mask, kh, kw, sh, sw, ph, pw, dh, dw, g, c, scale, step, center):
        ctx.options, ctx.flags = (kh, kw, sh, sw, ph, pw, dh, dw, g, c, scale), (step, center)
        ctx.save_for_backward(x, offset, mask)
        given = [x, offset, mask, kh, kw, sh, sw, ph, pw, dh, dw, g, c, scale, step]
        if dcn_version > 1:
            given.append(center)
        return DCNv3.dcnv3_forward(*given)

    @staticmethod
    @once_differentiable
    @torch.cuda.amp.custom_bwd
    def backward(ctx, gradient):
        found = DCNv3.dcnv3_backward(*ctx.saved_tensors, *ctx.options, gradient, *ctx.flags)
        return found[0], found[1], found[2], *(None,) * 13


class FirstThird(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, offset, mask, kh, kw, sh, sw, ph, pw, dh, dw, g, c, scale, step):
        ctx.options = options = (kh, kw, sh, sw, ph, pw, dh, dw, g, c, scale)
        ctx.save_for_backward(x, offset, mask)
        return DCNv3.dcnv3_forward(x, offset, mask, *options, step)

    @staticmethod
    def backward(ctx, gradient):
        found = DCNv3.dcnv3_backward(*ctx.saved_tensors, *ctx.options, gradient, 256)
        return found[0], found[1], found[2], *(None,) * 12


def findspec(*sizes):
    return SEEN.setdefault(sizes, (8, 256))


class Fourth(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, packed, kh, kw, sh, sw, ph, pw, dh, dw, g, c, scale, step, center):
        ctx.options = options = (kh, kw, sh, sw, ph, pw, dh, dw, g, c, scale, step)
        ctx.flags = flags = (center, *findspec(x.shape[0], g, c), False)
        ctx.save_for_backward(x, packed)
        return ext.dcnv4_forward(x, packed, *options, *flags)

    @staticmethod
    def backward(ctx, gradient):
        found = ext.dcnv4_backward(*ctx.saved_tensors, *ctx.options, gradient, *ctx.flags)
        return found[0], found[1], *(None,) * 13
# fmt: on


OPTIONS = (3, 3, 1, 1, 1, 1, 1, 1, 2, 4, 1.5)


class Layer(nn.Module):
    """Each subclass samples in another way, on `[batch, height, width, 8]`."""

    def __init__(self):
        super().__init__()
        self.value, self.offset, self.mask = nn.Linear(8, 8), nn.Linear(8, 36), nn.Linear(8, 18)

    def inputs(self, x):
        return self.value(x), 2 * self.offset(x), self.mask(x)


class InPyTorch(Layer):
    def forward(self, x):
        return core(*self.inputs(x), *OPTIONS, 0)


class InPyTorchAtFirst(Layer):
    def forward(self, x):
        return first_core(*self.inputs(x), *OPTIONS)


class Holds(Layer):
    def __init__(self):
        super().__init__()
        self.sample = core

    def forward(self, x):
        return self.sample(*self.inputs(x), *OPTIONS, remove_center=False)


class OnDCNv3(Layer):
    def forward(self, x):
        return Third.apply(*self.inputs(x), *OPTIONS, 256, 0)


class OnDCNv3AtFirst(Layer):
    def forward(self, x):
        return FirstThird.apply(*self.inputs(x), *OPTIONS, 256)


class OnDCNv4(Layer):
    def forward(self, x):
        value, *samples = self.inputs(x)
        by_group = torch.cat([one.reshape(*x.shape[:3], 2, -1) for one in samples], 4)
        return Fourth.apply(value, F.pad(by_group.flatten(3), (0, 2)), *OPTIONS, 256, 0)
