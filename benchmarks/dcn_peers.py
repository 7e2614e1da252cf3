"""Implementations of deformable convolution, for a 3x3 kernel with a padding of 1."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

import warpgather as wg
from benchmarks import peer_calls
from benchmarks.interface import OURS, Call, Case, Peer, Prepare

_POINTS = 9


def _groups_and_channels(case: Case) -> tuple[int, int]:
    input, _, weights = case.inputs
    groups = weights.shape[3] // _POINTS
    return groups, input.shape[3] // groups


def _prepare_ours(case: Case) -> list[Call]:
    def run(input: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        return wg.dcn(input, offsets, weights, padding=1)

    return [Call(run, case.inputs)]


def _prepare_grid_sample(case: Case) -> list[Call]:
    """What InternImage falls back to: each group resampled as an image, with groups in the batch.

    Unlike InternImage, it neither pads the input nor builds the kernel's grid in each call.
    """
    batch, height, width, _ = case.inputs[0].shape
    groups, channels = _groups_and_channels(case)
    steps = torch.arange(-1, 2)
    pixels = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
    scale = 2 / torch.tensor([width, height])
    # The kernel's points go down each column in turn.
    unmoved = (pixels[:, None, None] + torch.cartesian_prod(steps, steps) + 0.5) * scale - 1
    unmoved, scale = unmoved.to(case.inputs[1]), scale.to(case.inputs[1])

    def run(input: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        images = input.float().permute(0, 3, 1, 2).reshape(-1, channels, height, width)
        grid = unmoved + offsets.view(batch, -1, groups, _POINTS, 2) * scale
        samples = F.grid_sample(images, grid.transpose(1, 2).flatten(0, 1), align_corners=False)
        factors = weights.view(batch, -1, groups, _POINTS).transpose(1, 2).flatten(0, 1)
        summed = (samples * factors[:, None]).sum(-1)
        return summed.view(batch, -1, height, width).permute(0, 2, 3, 1).contiguous()

    return [Call(run, case.inputs, peer_calls.form(case, "computes in float32, as under autocast"))]


def _extension_arguments(case: Case) -> tuple[float, ...]:
    """Pairs for the kernel, stride, padding and dilation; groups, channels, the offsets' scale."""
    return 3, 3, 1, 1, 1, 1, 1, 1, *_groups_and_channels(case), 1.0


def _in_float32_or_float16(case: Case, *tensors: Tensor) -> list[Tensor]:
    """Neither extension has a backward pass for bfloat16."""
    is_float32 = case.inputs[0].dtype == torch.float32
    return [tensor if is_float32 else tensor.half() for tensor in tensors]


def _load_original() -> Prepare:
    extension = import_module("DCNv3")

    def prepare(case: Case) -> list[Call]:
        arguments = _extension_arguments(case)
        step, remove_center = len(case.grad_output), False

        def forward(*inputs: Tensor) -> Tensor:
            return extension.dcnv3_forward(*inputs, *arguments, step, remove_center)

        def backward(*tensors: Tensor) -> Sequence[Tensor]:
            *inputs, grad_output = tensors
            return extension.dcnv3_backward(*inputs, *arguments, grad_output, step, remove_center)

        run = peer_calls.differentiable(forward, backward)
        inputs = _in_float32_or_float16(case, *case.inputs)
        return [Call(run, inputs, peer_calls.form(case, "all float16"))]

    return prepare


def _load_dcnv4() -> Prepare:
    extension = import_module("DCNv4.ext")

    def prepare(case: Case) -> list[Call]:
        input, offsets, weights = case.inputs
        batch, height, width, channels = input.shape
        arguments = (*_extension_arguments(case), batch)
        remove_center = softmax = False
        # Each group's offsets and then its weights. It aborts unless a row is a multiple of 8.
        rows = torch.cat(
            [offsets.unflatten(3, (-1, 2 * _POINTS)), weights.unflatten(3, (-1, _POINTS))], -1
        )
        used = 3 * weights.shape[3]
        inputs = _in_float32_or_float16(case, input, F.pad(rows.flatten(3), (0, -used % 8)))

        def gradients(found: Sequence[Tensor]) -> list[Tensor]:
            parts = found[1][..., :used].reshape_as(rows).split(2 * _POINTS, -1)
            return [found[0], *(part.flatten(3) for part in parts)]

        def launch(lane_channels: int, threads: int) -> tuple[bool, int, int, bool]:
            lanes = channels // lane_channels
            pixels = peer_calls.queries_for_a_block(height * width, min(threads // lanes, 64))
            return remove_center, lane_channels, pixels * lanes, softmax

        def call(forward_setting: tuple[int, int], backward_setting: tuple[int, int]) -> Call:
            forward_tail, backward_tail = launch(*forward_setting), launch(*backward_setting)

            def forward(*inputs: Tensor) -> Tensor:
                return extension.dcnv4_forward(*inputs, *arguments, *forward_tail)

            def backward(*tensors: Tensor) -> Sequence[Tensor]:
                *inputs, grad_output = tensors
                return extension.dcnv4_backward(*inputs, *arguments, grad_output, *backward_tail)

            run = peer_calls.differentiable(forward, backward)
            return Call(run, inputs, peer_calls.form(case, "all float16"), gradients)

        # Channels for a thread and most threads for a block; forward, then backward. The first
        # pair follows its own table and rule.
        return [
            call((8, 448), (1, 256)),
            call((8, 256), (1, 512)),
            call((8, 128), (2, 128)),
            call((4, 512), (2, 256)),
            call((4, 256), (4, 256)),
        ]

    return prepare


def _load_deformops() -> Prepare:
    registry = import_module("deformops.registry")

    def prepare(case: Case) -> list[Call]:
        input, offsets, weights = case.inputs
        groups, channels = _groups_and_channels(case)
        triples = torch.cat([offsets.unflatten(3, (-1, 2)), weights[..., None]], -1)

        def gradients(found: Sequence[Tensor]) -> list[Tensor]:
            parts = found[1].reshape_as(triples).split(2, -1)
            return [found[0], *(part.flatten(3) for part in parts)]

        run = partial(registry.attn, kernel_size=3, padding=1, groups=groups, group_dims=channels)
        inputs = (input, triples.flatten(3).to(input.dtype))
        return [Call(run, inputs, peer_calls.form(case, "all bfloat16"), gradients)]

    return prepare


PEERS = [
    Peer(OURS, lambda: _prepare_ours),
    Peer("original", _load_original, devices=("cuda",)),
    Peer("DCNv4", _load_dcnv4, devices=("cuda",)),
    Peer("deformops", _load_deformops),
    *peer_calls.eager_and_compiled("grid_sample", _prepare_grid_sample),
]
