"""Gives an operator's count of multiply-adds to FlopCounterMode, and to fvcore and its copies."""

from __future__ import annotations

import sys
import traceback
from functools import partial
from typing import Any, Sequence

from warpgather import _torch
from warpgather._backend.operator import Operator

_ANALYSES = ("FlopCountAnalysis", "FlopAnalyzer")  # fvcore's and mmengine's


def register(operator: Operator, target: Any) -> None:
    def count(*shapes: Any, out_shape: Any = None, **named: Any) -> int:
        assert operator.multiply_adds is not None
        return 2 * operator.multiply_adds(operator.arguments(*shapes, **named))

    _torch.register_flop_formula(target.overloadpacket, count)


def offer_to_analysis(operator: Operator) -> None:
    """For a call under torch.jit.trace. An analysis copies its table when it is made, and has no
    registry that could be filled without importing it, so it is looked for among the callers."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_analyze":
            analysis, kind = frame.f_locals.get("self"), f"warpgather::{operator.name}"
            is_known = any(base.__name__ in _ANALYSES for base in type(analysis).__mro__)
            if analysis is not None and is_known and kind not in analysis._op_handles:
                analysis.set_op_handle(kind, partial(_count_node, operator))


def _count_node(operator: Operator, inputs: Sequence[Any], outputs: Any) -> int:
    assert operator.multiply_adds is not None
    return operator.multiply_adds(operator.arguments(*map(_shape_or_constant, inputs)))


def _shape_or_constant(value: Any) -> Any:
    if value.isCompleteTensor():
        return value.type().sizes()
    if value.node().kind() == "prim::ListConstruct":
        return [item.toIValue() for item in value.node().inputs()]
    return value.toIValue()
