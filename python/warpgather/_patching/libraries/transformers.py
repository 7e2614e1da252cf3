"""transformers' layers that have Deformable DETR's formula, with their projections.

Replacing their `forward` moves the step from offsets to locations into the kernel. Most of them
sample through an inner layer. Those of Mask2Former and OneFormer call a function of their module.
"""

from __future__ import annotations

import functools
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from warpgather import _torch, reference
from warpgather._ops.geometry import miscounts
from warpgather._ops.layer import Setting, attend
from warpgather._ops.projections import project, project_output
from warpgather._patching import functions, instance, ledger, methods, obstacles, probe, reading
from warpgather._patching.methods import Method
from warpgather._patching.samplers import sampler

_SAMPLER = "multi_scale_deformable_attention"
TENSORS = ("hidden_states", "encoder_hidden_states", "reference_points")
TRIAL_SHAPES = ((3, 5), (4, 2))
_EXTRAS = ("attention_mask", "position_embeddings")
_NEEDED = {*TENSORS, *_EXTRAS, "spatial_shapes_list"}
_IGNORED = {
    "encoder_attention_mask",
    "spatial_shapes",
    "level_start_index",
    "output_attentions",
    "kwargs",
}


class _Forward:
    """One class's, and what it was found to do."""

    def __init__(self, function: Any, mask_marks_padding: bool) -> None:
        self.place, self.parameters = functions.name_of(function), parameters_of(function)
        self.mask_marks_padding = mask_marks_padding
        self.has_inner_layer = "attn" in function.__code__.co_names
        self.embeds = "with_pos_embed" in function.__code__.co_names
        self.bindings = reading.Bindings()
        if not self.has_inner_layer:
            self.bindings = reading.Reading(function.__globals__[_SAMPLER]).bindings
            self.bindings.add(function.__globals__, _SAMPLER)

    def answer(
        self, unfused: Any, exports_ours: bool, layer: Any, /, *arguments: Any, **keywords: Any
    ) -> Any:
        given = {**dict(zip(self.parameters, arguments)), **keywords}
        queries, pixels, points = (given.get(name) for name in TENSORS)
        shapes = given.get("spatial_shapes_list")
        reason = (
            obstacles.of_context(exports_ours, samples=True)
            or obstacles.of_tensors(queries, pixels, points)
            or self.bindings.obstacle()
        )
        if reason is None and self.has_inner_layer and not _runs_only_ours(layer.attn):
            reason = obstacles.HOOK
        if reason is None and not _fit(layer, pixels, points, shapes):
            reason = sampler.OTHER_SHAPES
        if reason:
            obstacles.hand_back(self.place, reason)
            return unfused(layer, *arguments, **keywords)
        ledger.ran(self.place)
        mask, positions = (given.get(name) for name in _EXTRAS)
        return self.fused(layer, queries, pixels, points, shapes, mask, positions)

    def fused(
        self,
        layer: Any,
        queries: Any,
        pixels: Any,
        points: Any,
        shapes: Any,
        mask: Any,
        positions: Any,
    ) -> tuple[Tensor, Tensor]:
        if positions is not None:
            queries = (
                layer.with_pos_embed(queries, positions) if self.embeds else queries + positions
            )
        # The caller gets the weights, and may ask for the output's gradient with respect to them.
        projected = project(layer, queries, pixels, packs=not torch.is_grad_enabled())
        samples = (layer.n_heads, layer.n_levels, layer.n_points)
        logits = _torch.unflatten(projected.logits, 2, (samples[0], samples[1] * samples[2]))
        weights = _torch.unflatten(logits.softmax(-1), 3, samples[1:])
        takes_logits = not (torch.is_grad_enabled() and weights.requires_grad)
        if not takes_logits:
            projected = projected._replace(logits=weights.flatten(2))
        marks_padding = self.mask_marks_padding
        if mask is not None and not marks_padding and torch.is_grad_enabled():
            mask, marks_padding = ~mask, True  # As theirs, which leaves the caller's mask free.
        setting = Setting(samples, shapes, None, mask, marks_padding, takes_logits)
        attended = attend(projected, points.expand(*queries.shape[:2], -1, -1), setting)
        return project_output(layer, projected, attended), weights


def _runs_only_ours(inner: Any) -> bool:
    if _torch.has_hooks(inner):
        return False
    if "forward" in inner.__dict__:
        return instance.runs_patch(inner)
    return functions.target_of(type(inner).forward) is not None


def _fit(layer: Any, pixels: Any, points: Any, shapes: Any) -> bool:
    if shapes is None or len(shapes) != layer.n_levels or miscounts(shapes, pixels.shape[1]):
        return False
    return points.dim() == 4 and points.shape[3] in (2, 4)


def is_its_own(function: Any) -> bool:
    """Whether transformers defines it, with no one's decorator or patch around it."""
    module = functions.unredirected(function).__globals__.get("__name__", "")
    return module.startswith("transformers.models.")


def parameters_of(function: Any) -> list[str]:
    """The names after `self`."""
    return list(inspect.signature(function).parameters)[1:]


def trial_layer() -> dict[str, Any]:
    """The attributes of a small layer, whose projections are fixed matrices."""
    widths = {"value_proj": 6, "output_proj": 6, "sampling_offsets": 24, "attention_weights": 12}
    layer: dict[str, Any] = {"d_model": 6, "n_heads": 2, "n_levels": 2, "n_points": 3}
    for name, width in widths.items():
        layer[name] = partial(nn.functional.linear, weight=probe.numbers(width, 6))
    return layer


def trial_inputs(references: int, numbers: int) -> tuple[Tensor, ...]:
    """Two sets of queries, the pixels and the reference points, for that layer."""
    points = 0.5 + 0.4 * probe.numbers(2, 5, references, numbers)
    return (*probe.numbers(2, 2, 5, 6), probe.numbers(2, 23, 6), points)


def _has_known_formula(kind: Any, function: Any, forward: _Forward) -> bool:
    layer = object.__new__(kind)
    nn.Module.__init__(layer)
    vars(layer).update(trial_layer(), im2col_step=64, disable_custom_kernels=False, attn=_sample)
    shapes, mask = list(TRIAL_SHAPES), probe.numbers(2, 23) > -0.3
    geometry = {"spatial_shapes": torch.tensor(shapes), "level_start_index": torch.tensor([0, 15])}
    geometry = {name: item for name, item in geometry.items() if name in forward.parameters}

    def theirs(queries: Tensor, positions: Tensor, pixels: Tensor, points: Tensor) -> Any:
        given = dict(zip((*TENSORS, *_EXTRAS), (queries, pixels, points, mask, positions)))
        return function(layer, **given, **geometry, spatial_shapes_list=shapes)

    def ours(queries: Tensor, positions: Tensor, pixels: Tensor, points: Tensor) -> Any:
        return forward.fused(layer, queries, pixels, points, shapes, mask, positions)

    def outcome(one: Any, numbers: int) -> Any:
        inputs = trial_inputs(2, numbers)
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


@functools.lru_cache(maxsize=None)
def _tried(kind: type, function: Any) -> _Forward | None:
    if not _NEEDED <= set(parameters_of(function)) <= _NEEDED | _IGNORED:
        return None
    names = function.__code__.co_names
    # A subclass or a patch could give a method another formula than the trial shows.
    if set(names) & (methods.functions_of(kind).keys() - {"with_pos_embed"}):
        return None
    called = sampler.recognise(function.__globals__.get(_SAMPLER)) if _SAMPLER in names else None
    if "attn" not in names and not isinstance(called, sampler.Sampler):
        return None
    with probe.undisturbed():
        forms = (_Forward(function, mask_marks_padding) for mask_marks_padding in (False, True))
        return next((one for one in forms if _has_known_formula(kind, function, one)), None)


def is_attention(function: Any) -> bool:
    """Whether it is the `forward` of one of transformers' layers for deformable attention."""
    own = functions.unredirected(function)
    has_offsets = "sampling_offsets" in own.__code__.co_names
    return has_offsets and own.__name__ == "forward" and is_its_own(own)


def _recognise(kind: type, function: Any) -> Method | None:
    own = functions.unredirected(function)
    forward = _tried(kind, own) if is_attention(own) else None
    if forward is None:
        return None
    if forward.has_inner_layer:
        return Method(methods.FUSED, partial(_run, forward, None), _obstacle)
    unfused = methods.calling_samplers(own)
    if not isinstance(unfused, Method):
        return None
    return Method(unfused.kind, partial(_run, forward, unfused.run), is_fused=True)


def _run(forward: _Forward, sample: Any, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    unfused = original if sample is None else partial(sample, original)
    return forward.answer(unfused, True, *arguments, **keywords)


def _replace(function: Any) -> None:
    if not is_attention(function) or function.__closure__:
        return
    kind = function.__globals__.get(function.__qualname__.partition(".")[0])
    if isinstance(kind, type) and (forward := _tried(kind, function)):
        functions.redirect(function, lambda original: partial(forward.answer, original, False))
        ledger.replaced(forward.place)


LAYERS = [_recognise]
FUNCTIONS = [_replace]
