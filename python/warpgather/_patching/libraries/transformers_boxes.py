"""transformers' layers for RT-DETRv2, D-FINE and DEIMv2, which sample in boxes.

Each checks the sizes of its maps in a tensor. That waits for the GPU, and breaks the graph of
torch.compile in every layer. It also gets those sizes in a list, which the host can check.

In eager mode their projections are fused. Their locations stay outside the kernel, because they
depend on a buffer that may hold any numbers, and their softmax does because they return it.
"""

from __future__ import annotations

import functools
from functools import partial
from types import SimpleNamespace
from typing import Any, Mapping

import torch
from torch import Tensor

from warpgather import _backend
from warpgather._ops import projections
from warpgather._ops.geometry import miscounts
from warpgather._patching import functions, instance, ledger, methods, obstacles, probe, reading
from warpgather._patching.libraries import transformers
from warpgather._patching.libraries.transformers import TENSORS
from warpgather._patching.methods import Method
from warpgather._patching.samplers import sampler
from warpgather._patching.samplers.sampler import Sampler

_CHECK, _HELD = "torch_compilable_check", "ms_deformable_attn_core"
_SAMPLER = "multi_scale_deformable_attention_v2"
# A layer's points on each level, their scales, and its way to sample.
_OF_RT_DETR = ("n_points_list", "n_points_scale", "method")
_OF_D_FINE = ("num_points_list", "num_points_scale", "decoder_method")


def _pass(*_: Any) -> None:
    pass


class _Forward:
    """One class's."""

    def __init__(self, function: Any) -> None:
        names = function.__code__.co_names
        self.place = functions.name_of(function)
        self.parameters = tuple(transformers.parameters_of(function))
        self.unchecked = functions.with_globals(function, {_CHECK: _pass})
        self.holds_sampler = _HELD in names
        self._settings = _OF_RT_DETR if _OF_RT_DETR[0] in names else _OF_D_FINE
        self._projections = [name for name in projections.NAMES if name in names]
        self._projects_output = projections.OUTPUT in names
        self._embeds = "position_embeddings" in self.parameters
        self._bindings = reading.Bindings()
        self._global: Any = self._bindings.add(function.__globals__, _SAMPLER)
        self._sampler: Any = sampler.recognise(self._global)
        with probe.undisturbed():
            self.is_fused = isinstance(self._sampler, Sampler) and self._has_known_formula()

    def answer(
        self, unchecked: Any, original: Any, layer: Any, /, *arguments: Any, **keywords: Any
    ) -> Any:
        given = {**dict(zip(self.parameters, arguments)), **keywords}
        shapes, pixels = given.get("spatial_shapes_list"), given.get("encoder_hidden_states")
        if shapes is None or pixels is None or miscounts(shapes, pixels.shape[1]):
            return original(layer, *arguments, **keywords)
        # A compiler fuses their own code, and a tracer has to see it.
        if not self.is_fused or not _backend.in_memory(*map(given.get, TENSORS)):
            return unchecked(layer, *arguments, **keywords)
        if not self._serves(layer, given):
            obstacles.hand_back(self.place, obstacles.UNFUSED)
            return unchecked(layer, *arguments, **keywords)
        ledger.ran(self.place)
        if self.holds_sampler:
            return self._fused(layer, given, getattr(layer, _HELD))
        return self._fused(layer, given, partial(self._sampler.answer, self._global, True))

    def _serves(self, layer: Any, given: Mapping[str, Any]) -> bool:
        queries, pixels, boxes = (given[name] for name in TENSORS)
        return (
            given.get("attention_mask") is None
            and (queries.dim(), pixels.dim(), boxes.dim()) == (3, 3, 4)
            and boxes.shape[3] == 4
            and type(layer.offset_scale) in (int, float)
            and self._bindings.obstacle() is None
        )

    def _fused(self, layer: Any, given: Mapping[str, Any], sample: Any) -> tuple[Tensor, Tensor]:
        queries, pixels, boxes = (given[name] for name in TENSORS)
        if self._embeds and given.get("position_embeddings") is not None:
            queries = queries + given["position_embeddings"]
        counts, scales, method = (getattr(layer, name) for name in self._settings)
        # The offsets get no gradient from the weights that it returns, or from discrete sampling.
        packs = not torch.is_grad_enabled()
        projected = projections.project(layer, queries, pixels, self._projections, packs)
        samples = (*queries.shape[:2], layer.n_heads, sum(counts))
        weights = projected.logits.reshape(samples).softmax(-1)
        centres, sides = boxes.unsqueeze(2).chunk(2, 4)
        steps = scales.to(queries.dtype).unsqueeze(1) * sides
        offsets = projected.offsets.reshape(*samples, 2)
        locations = torch.addcmul(centres, offsets, steps, value=layer.offset_scale)
        value = projected.value.reshape(*pixels.shape[:2], layer.n_heads, -1)
        output = sample(value, given["spatial_shapes_list"], locations, weights, counts, method)
        if self._projects_output:
            output = projections.project_output(layer, projected, output)
        return output, weights

    def _has_known_formula(self) -> bool:
        layer = SimpleNamespace(
            **transformers.trial_layer(),
            **dict(zip(self._settings, ([2, 4], 0.4 + 0.3 * probe.numbers(6), "default"))),
            **{"offset_scale": 0.7, _HELD: self._global},
        )
        shapes = list(transformers.TRIAL_SHAPES)

        def outcome(is_ours: bool) -> Any:
            def run(positions: Tensor, *tensors: Tensor) -> Tensor:
                given: dict[str, Any] = dict(zip(TENSORS, tensors), position_embeddings=positions)
                given.update(spatial_shapes=torch.tensor(shapes), spatial_shapes_list=shapes)
                if is_ours:
                    results = self._fused(layer, given, self._global)
                else:
                    results = self.unchecked(layer, **given)
                return torch.cat([one.flatten() for one in results]) + 0 * positions.sum()

            return probe.outcome(run, transformers.trial_inputs(1, 4))

        return probe.agree(outcome(True), outcome(False))


@functools.lru_cache(maxsize=None)
def _tried(function: Any) -> _Forward | None:
    has_boxes = {_CHECK, "offset_scale"} <= set(function.__code__.co_names) and (
        "spatial_shapes_list" in transformers.parameters_of(function)
    )
    if not has_boxes or functions.obstacle_to_substitution(function, [_CHECK]):
        return None
    return _Forward(function)


def _recognise(kind: type, function: Any) -> Method | str | None:
    own = functions.unredirected(function)
    forward = _tried(own) if transformers.is_attention(own) else None
    if forward is None:
        return None
    if forward.holds_sampler:
        run = partial(_Forward.answer, forward, forward.unchecked)
        return Method(methods.DEFORMABLE, run, _obstacle, forward.is_fused)
    found = methods.calling_samplers(forward.unchecked)
    if not isinstance(found, Method):
        return found
    run = partial(_Forward.answer, forward, _with_original(found.run, own))
    return Method(found.kind, run, is_fused=forward.is_fused)


@functools.lru_cache(maxsize=None)
def _with_original(run: Any, original: Any) -> Any:
    """One object, so that the layers of a class share a function, and torch.compile its graph."""
    return partial(run, original)


def _obstacle(layer: Any) -> str | None:
    held = getattr(layer, _HELD, None)
    is_ours = instance.kind_of(held) or isinstance(instance.recognise_held(held), Sampler)
    return None if is_ours else f"its {_HELD} is no known sampler"


def _replace(function: Any) -> None:
    is_new = transformers.is_attention(function) and functions.target_of(function) is None
    if is_new and not function.__closure__ and (forward := _tried(function)):
        functions.redirect(
            function,
            lambda original: partial(_Forward.answer, forward, forward.unchecked, original),
        )
        if forward.is_fused:
            ledger.replaced(forward.place)


LAYERS = [_recognise]
FUNCTIONS = [_replace]
