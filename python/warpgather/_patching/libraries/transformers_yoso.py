"""transformers' `YosoSelfAttention`, where it hashes."""

from __future__ import annotations

import importlib
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgather._ops.lsh_attention import lsh_attention
from warpgather._patching import functions, ledger, obstacles
from warpgather._patching.libraries import transformers, yoso, yoso_options
from warpgather._patching.methods import YOSO, Method
from warpgather._patching.rules import Edit

_MODULE, _CLASS = "transformers.models.yoso.modeling_yoso", "YosoSelfAttention"
_PLACE = f"{_MODULE}.{_CLASS}.forward"
_PARAMETERS = ["hidden_states", "attention_mask", "output_attentions"]


def forward(
    original: Any,
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    output_attentions: bool = False,
) -> tuple[Tensor, ...]:
    """Nothing else is handed back, because the layer's own hashing does not run."""
    if layer.use_expectation:
        obstacles.hand_back(_PLACE, obstacles.EXPECTATION)
        return original(layer, hidden_states, attention_mask, output_attentions)

    ledger.ran(_PLACE)
    heads = (layer.num_attention_heads, layer.attention_head_size)
    query, key, value = (
        projection(hidden_states).unflatten(2, heads).transpose(1, 2)
        for projection in (layer.query, layer.key, layer.value)
    )
    if attention_mask is None:
        attention_mask = hidden_states.new_ones(hidden_states.shape[:2])
    # The model sends 1 for a token and 0 for padding. Its layer was written for 0 and -10000.
    mask = attention_mask.reshape(hidden_states.shape[:2])
    present = torch.where((mask > 0).any(), mask > 0, mask == 0).int()
    context = _attend(layer, query, key, value, present)
    if layer.use_conv:
        context = context + layer.conv(value * present[:, None, :, None].to(value.dtype))
    context = context.transpose(1, 2).flatten(2)
    return (context, context) if output_attentions else (context,)


def _attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, present: Tensor) -> Tensor:
    """The layer normalises its output always, but query and key only when it trains."""
    config = layer.lsh_config
    hashing = {"num_hashes": config["num_hash"], "code_bits": config["hash_code_len"]}
    options = {"query_mask": present, "key_mask": present, **hashing}
    needs_gradient = query.requires_grad or key.requires_grad
    is_default = config["use_fast_hash"] and (
        config["lsh_backward"] or not (needs_gradient or value.requires_grad)
    )
    # The lengths of query and key change nothing but their own gradients.
    if is_default and (layer.training or not needs_gradient):
        return lsh_attention(query, key, value, **options)

    # The bare sums and their gradients may be beyond float16's range.
    dtype, real = value.dtype, torch.promote_types(value.dtype, torch.float32)
    query, key, value = query.to(real), key.to(real), value.to(real)
    if layer.training:
        query, key = F.normalize(query, dim=-1), F.normalize(key, dim=-1)
    if is_default:
        sums = lsh_attention(query, key, value, normalize=False, **options)
    else:
        sums = yoso_options.attend(query, key, value, present, config)
    return F.normalize(sums, dim=-1).to(dtype)


def _obstacle(layer: Any) -> str | None:
    if layer.use_expectation:
        return (
            "it computes the quadratic expectation and hashes nothing; build or load the model "
            "with use_expectation=False"
        )
    return None


_METHOD = Method(YOSO, forward, _obstacle)


def _recognise(kind: type, function: Any) -> Method | str | None:
    if not any(base.__name__ == _CLASS for base in kind.__mro__):
        return None
    if not transformers.is_its_own(function):
        return "its forward is not that of transformers"
    found = transformers.parameters_of(function)
    if found != _PARAMETERS:
        return f"its forward takes ({', '.join(found)}), not ({', '.join(_PARAMETERS)})"
    return _METHOD


def _replace(module: ModuleType) -> None:
    """It would load the extension only with a GPU, from the hub or by compiling it."""
    vars(module)["lsh_cumulation"] = importlib.import_module(yoso.NAME)
    kind = getattr(module, _CLASS)
    if _recognise(kind, kind.forward) is _METHOD and functions.target_of(kind.forward) is None:
        functions.redirect(kind.forward, lambda original: partial(forward, original))
        ledger.replaced(_PLACE)


LAYERS = [_recognise]
RULES = [Edit(_MODULE, _replace)]
