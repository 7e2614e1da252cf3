"""transformers' `YosoSelfAttention`, where it hashes."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpgather._adapters import instance, transformers, yoso_options
from warpgather._lsh_attention import lsh_attention

KIND = "YOSO"


# Pickled models refer to this function and the next by their module and names.
def forward(
    layer: Any, hidden_states: Tensor, attention_mask: Any = None, output_attentions: bool = False
) -> tuple[Tensor, ...]:
    if layer.use_expectation:
        return type(layer).forward(layer, hidden_states, attention_mask, output_attentions)

    heads = (layer.num_attention_heads, layer.attention_head_size)
    query, key, value = (
        projection(hidden_states).unflatten(2, heads).transpose(1, 2)
        for projection in (layer.query, layer.key, layer.value)
    )
    if attention_mask is None:
        attention_mask = hidden_states.new_ones(hidden_states.shape[:2])
    # The layer's own arithmetic, which expects -10000 for padding. The model sends it 0.
    present = (1.0 + attention_mask / 10000.0).int().reshape(hidden_states.shape[:2])
    context = _attend(layer, query, key, value, present)
    if layer.use_conv:
        context = context + layer.conv(value * attention_mask[:, None, :, None].to(value.dtype))
    context = context.transpose(1, 2).flatten(2)
    return (context, context) if output_attentions else (context,)


def replicate(layer: Any) -> nn.Module:
    return instance.replica(layer, attributes)


def attributes(layer: nn.Module) -> dict[str, Any]:
    """What to set on a layer to replace it."""
    return instance.attributes(layer, forward, replicate)


def recognises(layer: nn.Module) -> bool:
    return transformers.derives_from(layer, "YosoSelfAttention")


def is_replaced(layer: nn.Module) -> bool:
    return instance.runs(layer, forward)


def obstacle(layer: nn.Module) -> str | None:
    """Why `forward` might not compute what this layer does, if there is a reason."""
    if "forward" in vars(layer):
        return "another library has set its forward"
    expected = list(inspect.signature(forward).parameters)[1:]
    if reason := transformers.foreign_forward(layer, expected):
        return reason
    if layer.use_expectation:
        return (
            "it computes the quadratic expectation and hashes nothing; build or load the model "
            "with use_expectation=False"
        )
    return None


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
