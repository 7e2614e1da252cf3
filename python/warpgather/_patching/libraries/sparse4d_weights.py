"""`_get_weights` of Sparse4D's and SparseDrive's layer: a softmax, and in training a dropout.

Ours does both in one kernel. Its result has the same shape, but is in the order of memory into
which the layer goes on to copy it, so that copy does nothing.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from functools import partial
from types import SimpleNamespace
from typing import Any, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgather import _backend, _torch
from warpgather._ops.anchor_softmax import weights_of
from warpgather._patching import functions, ledger, methods, obstacles, probe
from warpgather._patching.layers import code
from warpgather._patching.methods import Method
from warpgather._patching.substitutes import with_results

_NAME = "_get_weights"
_PARAMETERS = "(self, instance_feature, anchor_embed, metas=None)"
_NAMES = """
    shape reshape softmax to device dtype torch rand training attn_drop
    camera_encoder weights_fc num_cams num_levels num_pts num_groups
"""


def _answer(
    place: str,
    original: Any,
    layer: Any,
    instance_feature: Any,
    anchor_embed: Any,
    metas: Any = None,
) -> Any:
    # Traced, their own steps are as good: a compiler fuses them.
    if _torch.is_compiling():
        return original(layer, instance_feature, anchor_embed, metas)
    if not (_takes_any_strides(layer) and _backend.in_memory(instance_feature)):
        obstacles.hand_back(place, obstacles.UNFUSED)
        return original(layer, instance_feature, anchor_embed, metas)
    projected = _project(layer, instance_feature, anchor_embed, metas)
    logits = projected["weights_fc"]
    if not _backend.in_memory(logits) or not _gives_wide_weights(logits):
        obstacles.hand_back(place, obstacles.UNFUSED)
        # The projections may have hooks or a state, so they must not run again.
        return original(with_results(layer, projected), instance_feature, anchor_embed, metas)
    ledger.ran(place)
    return _weights(layer, logits, instance_feature.shape[:2])


def _project(layer: Any, features: Tensor, embedding: Tensor, metas: Any) -> dict[str, Tensor]:
    if layer.camera_encoder is None:
        return {"weights_fc": layer.weights_fc(features + embedding)}
    matrices = metas["projection_mat"][:, :, :3].reshape(len(features), layer.num_cams, -1)
    cameras = layer.camera_encoder(matrices)
    logits = layer.weights_fc((features + embedding)[:, :, None] + cameras[:, None])
    return {"camera_encoder": cameras, "weights_fc": logits}


def _weights(layer: Any, logits: Tensor, rows: Sequence[int]) -> Tensor:
    logits = logits.reshape(
        *rows, layer.num_cams, layer.num_levels, layer.num_pts, layer.num_groups
    )
    factors = None
    if layer.training and layer.attn_drop > 0:
        drawn = torch.rand(*rows, layer.num_cams, layer.num_pts)
        drawn = drawn.to(logits.device, torch.promote_types(logits.dtype, torch.float32))
        factors = (drawn > layer.attn_drop).to(drawn.dtype).transpose(2, 3) / (1 - layer.attn_drop)
    return weights_of(logits.permute(0, 1, 4, 2, 3, 5), factors).permute(0, 1, 3, 4, 2, 5)


def _gives_wide_weights(logits: Tensor) -> bool:
    """Whether their softmax does. In 16 bits, their dropout compares rounded numbers."""
    return logits.element_size() > 2 or (logits.is_cuda and _torch.is_autocast_enabled("cuda"))


def _takes_any_strides(layer: Any) -> bool:
    kind: Any = type(layer)
    return bool(getattr(layer, "use_deformable_func", False)) and _has_no_views(kind)


@functools.lru_cache(maxsize=None)
def _has_no_views(kind: type) -> bool:
    """In the methods that ask for the weights."""
    members = (one for base in kind.__mro__ for one in vars(base).values())
    own = (inspect.unwrap(one) for one in members if inspect.isfunction(one))
    names = (code.names_in(one) for one in own if inspect.isfunction(one))
    return not any(_NAME in some and some & {"view", "view_as", "as_strided"} for some in names)


def _is_plain(function: Any) -> bool:
    """Whether it reads no other setting, and has no number or branch that the trials could miss."""
    steps = list(dis.get_instructions(function))
    pairs = zip(steps, steps[1:])
    comparisons = [(b.argval, a.argval) for a, b in pairs if b.opname == "COMPARE_OP"]
    return (
        str(inspect.signature(function)) == _PARAMETERS
        and not function.__closure__
        and function.__globals__.get("torch") is torch
        and code.names_in(function) == set(_NAMES.split())
        and [one for one in comparisons if one[1] is not None] == [(">", 0), (">", "attn_drop")]
        and code.has_no_effect_or_bound(function)
    )


def _outcome(function: Any, has_cameras: bool, training: bool, share: float) -> Any:
    sizes = {"num_cams": 3, "num_levels": 2, "num_pts": 5, "num_groups": 4}
    layer = SimpleNamespace(**sizes, training=training, attn_drop=share)
    layer.camera_encoder = partial(F.linear, weight=probe.numbers(6, 12)) if has_cameras else None
    layer.weights_fc = partial(F.linear, weight=probe.numbers(40 if has_cameras else 120, 6))

    def weights(features: Tensor, embedding: Tensor, matrices: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)
        found = function(layer, features, embedding, {"projection_mat": matrices})
        return found * (1 + torch.rand(())) + 0 * matrices.sum()  # With the next number drawn.

    return probe.outcome(weights, (*probe.numbers(2, 2, 7, 6), probe.numbers(2, 3, 4, 4)))


@functools.lru_cache(maxsize=None)
def _is_known(function: Any) -> bool:
    if not _is_plain(function):
        return False

    def ours(layer: Any, features: Tensor, *others: Any) -> Tensor:
        return _weights(layer, _project(layer, features, *others)["weights_fc"], features.shape[:2])

    cases = itertools.product((False, True), (False, True), (0.0, 0.15, 0.7))
    with probe.undisturbed():
        return all(probe.agree(_outcome(ours, *one), _outcome(function, *one)) for one in cases)


def _is_to_replace(function: Any) -> bool:
    is_theirs = function.__name__ == _NAME and not hasattr(function, "__wrapped__")
    return is_theirs and _is_known(function)


def _recognise(function: Any) -> Method | None:
    if not _is_to_replace(function):
        return None
    return Method(methods.FUSED, partial(_answer, functions.name_of(function)))


def _replace(function: Any) -> None:
    if _is_to_replace(function):
        place = functions.name_of(function)
        functions.redirect(function, lambda original: partial(_answer, place, original))
        ledger.replaced(place)


METHODS = [_recognise]
FUNCTIONS = [_replace]
