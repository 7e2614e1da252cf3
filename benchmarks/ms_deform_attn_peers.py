"""Implementations of deformable attention, each given the nearest form of a case that it takes."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

import warpgather as wg
from benchmarks import peer_calls
from benchmarks.interface import OURS, Call, Case, Peer, Prepare


def _prepare_ours(case: Case) -> list[Call]:
    shapes, starts = peer_calls.geometry(case)

    def run(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return wg.ms_deform_attn(value, shapes, locations, weights, level_start_index=starts)

    return [Call(run, case.inputs)]


def grid_sample_form(
    shapes: Sequence[Sequence[int]], value: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    """What models fall back to: each level resampled as an image, with heads in the batch."""
    batch, _, heads, _ = value.shape
    images = value.permute(0, 2, 3, 1).split([height * width for height, width in shapes], -1)
    grids = (2 * locations - 1).transpose(1, 2).unbind(3)
    samples = [
        F.grid_sample(
            image.reshape(batch * heads, -1, *shape), grid.flatten(0, 1), align_corners=False
        )
        for image, grid, shape in zip(images, grids, shapes, strict=True)
    ]
    factors = weights.transpose(1, 2).flatten(3).flatten(0, 1)[:, None]
    summed = (torch.cat(samples, -1) * factors).sum(-1)
    return summed.unflatten(0, (batch, heads)).flatten(1, 2).transpose(1, 2).contiguous()


def _prepare_grid_sample(case: Case) -> list[Call]:
    shapes = case.constants["spatial_shapes"].tolist()

    def run(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return grid_sample_form(shapes, value.float(), locations, weights)

    form = peer_calls.form(case, "computes in float32, as under autocast")
    return [Call(run, case.inputs, form)]


def _load_original() -> Prepare:
    extension = import_module("MultiScaleDeformableAttention")

    def prepare(case: Case) -> list[Call]:
        kernels = extension.ms_deform_attn_forward, extension.ms_deform_attn_backward
        run = peer_calls.extension(case, *kernels, [peer_calls.BATCH_STEP], [peer_calls.BATCH_STEP])
        inputs = [tensor.to(case.inputs[0].dtype) for tensor in case.inputs]
        return [Call(run, inputs, peer_calls.form(case, "all bfloat16"))]

    return prepare


def _load_flash_deform_attn() -> Prepare:
    extension = import_module("DCNv4.ext")
    kernels = extension.flash_deform_attn_forward, extension.flash_deform_attn_backward

    def prepare(case: Case) -> list[Call]:
        value, locations, weights = case.inputs
        heads, channels = value.shape[2:]
        # Other counts abort the process, or reach a barrier that only some threads wait at.
        if channels not in (8, 16, 32, 64):
            return []
        dtype = torch.float32 if value.dtype == torch.float32 else torch.float16
        # It applies a softmax, which undoes the logarithm of weights that sum to one.
        packed = torch.cat([locations.flatten(3), weights.flatten(3).log()], -1)

        def gradients(found: Sequence[Tensor]) -> list[Tensor | None]:
            return [
                found[0],
                found[1][..., : -weights[0, 0, 0].numel()].reshape_as(locations),
                None,
            ]

        def setting(lane_channels: int, queries: int) -> list[int]:
            lane_channels = max(lane_channels, channels // 32)  # A head must fit a warp.
            queries = peer_calls.queries_for_a_block(locations.shape[1], queries)
            threads = queries * heads * channels // lane_channels
            return [peer_calls.BATCH_STEP, weights.shape[4], lane_channels, threads]

        # Channels for a thread and most queries for a block; forward, then backward.
        settings = [((8, 2), (1, 1)), ((8, 4), (2, 1)), ((8, 8), (2, 2)), ((4, 2), (4, 2))]
        return [
            Call(
                peer_calls.extension(case, *kernels, setting(*forward), setting(*backward)),
                (value.to(dtype), packed.to(dtype)),
                peer_calls.form(case, "all float16"),
                gradients,
            )
            for forward, backward in settings
        ]

    return prepare


def _load_deformops() -> Prepare:
    registry = import_module("deformops.registry")

    def prepare(case: Case) -> list[Call]:
        value, locations, weights = case.inputs
        inputs = (value, locations, weights.to(value.dtype))
        backends = [None, registry.Backend.CUDA] if value.is_cuda else [None]
        return [
            Call(
                peer_calls.with_geometry(partial(registry.msda, backend=backend), case),
                inputs,
                peer_calls.form(case, "bfloat16 weights"),
            )
            for backend in backends
        ]

    return prepare


def _load_torch_ms_deform_attn() -> Prepare:
    package = import_module("torch_ms_deform_attn")

    def prepare(case: Case) -> list[Call]:
        def run(value: Tensor, *rest: Tensor) -> Tensor:
            return package.ms_deform_attn(value.float(), *rest)

        form = peer_calls.form(case, "computes in float32, as under autocast")
        return [Call(peer_calls.with_geometry(run, case), case.inputs, form)]

    return prepare


def _load_msda_triton() -> Prepare:
    function = import_module("msda_triton").multi_scale_deformable_attention

    def prepare(case: Case) -> list[Call]:
        inputs = [tensor.to(case.inputs[0].dtype) for tensor in case.inputs]
        form = peer_calls.form(case, "all bfloat16")
        return [Call(peer_calls.with_geometry(function, case), inputs, form)]

    return prepare


PEERS = [
    Peer(OURS, lambda: _prepare_ours),
    Peer("original", _load_original, devices=("cuda",)),
    Peer("FlashDeformAttn", _load_flash_deform_attn, devices=("cuda",)),
    Peer("deformops", _load_deformops),
    Peer("torch-ms-deform-attn", _load_torch_ms_deform_attn),
    Peer("msda-triton", _load_msda_triton, devices=("cuda",)),
    *peer_calls.eager_and_compiled("grid_sample", _prepare_grid_sample),
]
