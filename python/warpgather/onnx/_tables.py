"""Which function translates each operator. It takes the arguments of the operator's schema."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NoReturn

from warpgather.onnx import _dcn, _fused, _pooling, _standard, _target, _tensorrt
from warpgather.onnx._calls import Aggregation, Attention

_ATTENTION: dict[str, Callable[[Attention], Any]] = {
    "standard": _standard.ms_deform_attn,
    "fused": _fused.ms_deform_attn,
    "tensorrt": partial(_tensorrt.ms_deform_attn, plugin_version=1),
    "tensorrt-plugin-2": partial(_tensorrt.ms_deform_attn, plugin_version=2),
}


def translations(target: str) -> dict[str, Callable[..., Any]]:
    others: Any = _fused if target == "fused" else _standard
    samplers = {
        "ms_deform_attn": (Attention, _ATTENTION[target]),
        "geometric_kernel_attn": (Attention, others.geometric_kernel_attn),
        "deformable_aggregation": (Aggregation, others.deformable_aggregation),
    }
    table = {
        **{name: partial(_translate, name, *steps) for name, steps in samplers.items()},
        "dcn": _dcn.through(_ATTENTION[target]),
        "max_pool2d": _pooling.max_pool2d,
    }
    return {
        **{name: partial(_reported, name, translate) for name, translate in table.items()},
        **dict.fromkeys(("lsh_attention", "lsh_hash", "lsh_cumulation"), refuse_lsh),
    }


def _reported(name: str, translate: Any, /, *arguments: Any, **options: Any) -> Any:
    result = translate(*arguments, **options)
    if _target.on_translation:
        _target.on_translation(name)
    return result


def _translate(name: str, call: Any, translate: Any, /, *arguments: Any, **options: Any) -> Any:
    return translate(call(name, *arguments, **options))


def refuse_lsh(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "warpgather's LSH attention and its primitives cannot be exported to ONNX. Leave those "
        "layers out of warpgather.accelerate, or deploy with torch.export or AOTInductor"
    )
