"""Which function translates each operator of an exported program."""

from __future__ import annotations

from typing import Any, Callable, Dict, NoReturn

from warpgather._backend.libraries import ops
from warpgather.onnx import _dcn, _fused, _pooling, _standard, _tensorrt
from warpgather.onnx._calls import Aggregation, Attention

Table = Dict[Any, Callable[..., Any]]


def _entry(name: str, call: Callable[..., Any], translate: Callable[[Any], Any]) -> Table:
    def translation(*arguments: Any, **options: Any) -> Any:
        return translate(call(name, *arguments, **options))

    return {getattr(ops, name).default: translation}


def _sampling(graphs: Any) -> Table:
    return {
        **_entry("ms_deform_attn", Attention, graphs.ms_deform_attn),
        **_entry("geometric_kernel_attn", Attention, graphs.geometric_kernel_attn),
        ops.dcn.default: _dcn.through(graphs.ms_deform_attn),
        **_entry("deformable_aggregation", Aggregation, graphs.deformable_aggregation),
    }


def _refuse_lsh(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "warpgather's LSH attention and its primitives cannot be exported to ONNX. Leave those "
        "layers out of warpgather.accelerate, or deploy with torch.export or AOTInductor"
    )


_LSH = (ops.lsh_attention.default, ops.lsh_hash.default, ops.lsh_cumulation.default)
STANDARD: Table = {
    **_sampling(_standard),
    ops.max_pool2d.default: _pooling.max_pool2d,
    **dict.fromkeys(_LSH, _refuse_lsh),
}
FUSED = _sampling(_fused)
TENSORRT: Table = {
    **_entry("ms_deform_attn", Attention, _tensorrt.ms_deform_attn),
    ops.dcn.default: _dcn.through(_tensorrt.ms_deform_attn),
}
