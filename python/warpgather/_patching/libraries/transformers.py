"""The layer around transformers' `MultiScaleDeformableAttention`, with its projections.

Replacing its `forward` moves the step from offsets to locations into the kernel.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from warpgather import _torch, reference
from warpgather._ops.geometry import miscounts
from warpgather._ops.ms_deform_attn import around_reference_points
from warpgather._patching import functions, instance, ledger, methods, obstacles, probe
from warpgather._patching.methods import Method

_PLACE = "the layer around transformers' MultiScaleDeformableAttention"
_PARAMETERS = [
    "hidden_states",
    "attention_mask",
    "encoder_hidden_states",
    "encoder_attention_mask",
    "position_embeddings",
    "reference_points",
    "spatial_shapes",
    "spatial_shapes_list",
    "level_start_index",
]


def forward(original: Any, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    given = {**dict(zip(_PARAMETERS, arguments)), **keywords}
    names = ("hidden_states", "encoder_hidden_states", "reference_points")
    queries, pixels, points = (given.get(name) for name in names)
    shapes = given.get("spatial_shapes_list")
    reason = obstacles.of_context(exports_ours=True, samples=True) or obstacles.of_tensors(
        queries, pixels, points
    )
    if reason is None and (_torch.has_hooks(layer.attn) or not instance.runs_patch(layer.attn)):
        reason = obstacles.HOOK
    if reason is None and not _fit(layer, pixels, points, shapes):
        reason = "the shapes of its arguments do not fit each other"
    if reason:
        obstacles.hand_back(_PLACE, reason)
        return original(layer, *arguments, **keywords)
    ledger.ran(_PLACE)
    extras = (given.get("attention_mask"), given.get("position_embeddings"))
    return _fused(layer, queries, pixels, points, shapes, *extras)


def _fit(layer: Any, pixels: Any, points: Any, shapes: Any) -> bool:
    if shapes is None or len(shapes) != layer.n_levels or miscounts(shapes, pixels.shape[1]):
        return False
    return points.dim() == 4 and points.shape[3] in (2, 4)


def _fused(
    layer: Any, queries: Any, pixels: Any, points: Any, shapes: Any, mask: Any, positions: Any
) -> tuple[Tensor, Tensor]:
    queries = queries if positions is None else queries + positions
    value = layer.value_proj(pixels)
    if mask is not None:
        value = _torch.where(mask[..., None], value, 0)
    samples = (layer.n_heads, layer.n_levels, layer.n_points)
    offsets = _torch.unflatten(layer.sampling_offsets(queries), 2, (*samples, 2))
    logits = _torch.unflatten(layer.attention_weights(queries), 2, samples)
    weights = logits.flatten(3).softmax(-1).view_as(logits)
    # The caller gets the weights, and may ask for the output's gradient with respect to them.
    takes_logits = not (torch.is_grad_enabled() and weights.requires_grad)
    attended = around_reference_points(
        _torch.unflatten(value, 2, (layer.n_heads, layer.d_model // layer.n_heads)),
        shapes,
        points.expand(*queries.shape[:2], -1, -1),
        offsets,
        logits if takes_logits else weights,
        softmax=takes_logits,
    )
    return layer.output_proj(attended), weights


def is_its_own(function: Any) -> bool:
    """Whether transformers defines it, with no one's decorator or patch around it."""
    module = functions.unredirected(function).__globals__.get("__name__", "")
    return module.startswith("transformers.models.")


def parameters_of(function: Any) -> list[str]:
    """The names after `self`."""
    return list(inspect.signature(function).parameters)[1:]


def _has_known_formula(kind: Any, function: Any) -> bool:
    """Tries it on a layer of that class, whose projections are fixed matrices."""
    layer = object.__new__(kind)
    nn.Module.__init__(layer)
    sizes = {"d_model": 6, "n_heads": 2, "n_levels": 2, "n_points": 3, "im2col_step": 64}
    vars(layer).update(sizes, disable_custom_kernels=False, attn=_sample)
    widths = {"value_proj": 6, "output_proj": 6, "sampling_offsets": 24, "attention_weights": 12}
    for name, width in widths.items():
        vars(layer)[name] = functools.partial(nn.functional.linear, weight=probe.numbers(width, 6))
    shapes, mask = [(3, 5), (4, 2)], probe.numbers(2, 23) > -0.7

    def theirs(queries: Tensor, positions: Tensor, pixels: Tensor, points: Tensor) -> Any:
        geometry = (torch.tensor(shapes), shapes, torch.tensor([0, 15]))
        return function(layer, queries, mask, pixels, None, positions, points, *geometry)

    def ours(queries: Tensor, positions: Tensor, pixels: Tensor, points: Tensor) -> Any:
        return _fused(layer, queries, pixels, points, shapes, mask, positions)

    def outcome(one: Any, numbers: int) -> Any:
        points = 0.5 + 0.4 * probe.numbers(2, 5, 2, numbers)
        inputs = (*probe.numbers(2, 2, 5, 6), probe.numbers(2, 23, 6), points)
        return probe.outcome(lambda *x: torch.cat([y.flatten() for y in one(*x)]), inputs)

    return all(probe.agree(outcome(ours, numbers), outcome(theirs, numbers)) for numbers in (2, 4))


def _sample(value: Tensor, _: Any, shapes: Any, starts: Any, *rest: Any) -> Tensor:
    return reference.ms_deform_attn(value, shapes, *rest[:2])


def _obstacle(layer: Any) -> str | None:
    inner = getattr(layer, "attn", None)
    is_sampler = isinstance(methods.replacement(type(inner), "forward"), Method)
    if is_sampler and ("forward" not in vars(inner) or instance.runs_patch(layer.attn)):
        return None
    return "its inner layer is left alone"


_METHOD = Method(methods.FUSED, forward, _obstacle)


@functools.lru_cache(maxsize=None)
def _recognise(kind: type, function: Any) -> Method | None:
    if not is_its_own(function) or "attn" not in function.__code__.co_names:
        return None
    if parameters_of(function)[:-1] != _PARAMETERS:
        return None
    with probe.undisturbed():
        return _METHOD if _has_known_formula(kind, function) else None


LAYERS = [_recognise]
