"""Puts an operator's formulas into autograd functions."""

from __future__ import annotations

from itertools import compress
from operator import itemgetter
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from warpgather import _torch
from warpgather._backend.operator import Operator, tensor_slots


def _picker(slots: Sequence[int]) -> Callable[[Any], Any]:
    """From a tuple, always a tuple."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


class _Saver:
    """Tensors go through `save_for_backward`, so that hooks and version checks see them.

    It runs in every call that records, so all that can be is worked out beforehand.
    """

    def __init__(self, operator: Operator) -> None:
        self._keep, self._constants = operator.keep, operator.constants
        self._arguments, self._kept = operator.arguments, operator.kept or operator.arguments
        fields, defaults = self._arguments._fields, self._arguments._field_defaults
        self._defaults = tuple(defaults.get(name) for name in fields)
        tensors, slots = tensor_slots(self._kept), range(len(self._kept._fields))
        others = [slot for slot in slots if slot not in tensors]
        self._tensors, self._others = _picker(tensors), _picker(others)
        self._in_order = itemgetter(*map((tensors + others).index, slots))

    def save(self, ctx: Any, inputs: tuple[Any, ...], results: Any) -> Sequence[Tensor | None]:
        kept = inputs + self._defaults[len(inputs) :]
        if type(results) is tuple:
            call = tuple.__new__(self._arguments, kept)
            kept = self._keep(call, results) if self._keep else kept
            if self._constants:
                ctx.mark_non_differentiable(*self._constants(call, results))
            ctx.set_materialize_grads(False)
        tensors, ctx.others = self._tensors(kept), self._others(kept)
        _torch.save_for_backward(ctx, tensors)
        return tensors

    def restore(self, ctx: Any, tensors: tuple[Tensor | None, ...]) -> Any:
        return tuple.__new__(self._kept, self._in_order(tensors + ctx.others))


def direct_function(operator: Operator, kernel: Callable[..., Any]) -> Any:
    """For plain tensors in eager mode. Its `apply` takes the operator's arguments."""
    saver = _Saver(operator)
    save = saver.save

    def forward(ctx: Any, *inputs: Any) -> Any:
        results = kernel(*inputs)
        save(ctx, inputs, results)
        return results

    return _subclass(torch.autograd.Function, operator, saver, forward=forward)


def dispatched_function(operator: Operator) -> Any:
    """For the dispatcher. The last argument of its `apply` runs the kernel on the others."""
    saver = _Saver(operator)

    def forward(ctx: Any, *arguments: Any) -> Any:
        inputs, run = arguments[:-1], arguments[-1]
        results = run(*inputs)
        ctx.save_for_forward(*saver.save(ctx, inputs, results))
        ctx.set_materialize_grads(False)
        return results

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        given = {n: one for n, one in zip(operator.arguments._fields, tangents) if one is not None}
        assert operator.tangent is not None
        # PyTorch has turned forward mode off, which would lose the tangents of an outer `jvp`.
        with _torch.forward_mode(True):
            return operator.tangent(
                saver.restore(ctx, tuple(map(_primal, ctx.saved_tensors))), given
            )

    return _subclass(_torch.SingleLevelFunction, operator, saver, forward=forward, jvp=jvp)


def _primal(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return forward_ad.unpack_dual(tensor, level=0).primal


def _subclass(base: type, operator: Operator, saver: _Saver, **methods: Callable[..., Any]) -> Any:
    slots = [(name, slot) for slot, name in enumerate(operator.arguments._fields)]
    formula: Any = operator.backward
    restore = saver.restore

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        results: list[Tensor | None] = [None] * len(needs)
        # Plain loops, since each comprehension costs a call.
        for gradient in gradients:
            if gradient is not None:
                break
        else:
            return tuple(results)
        wanted = dict(compress(slots, needs))
        found = formula(restore(ctx, ctx.saved_tensors), gradients, wanted)
        for name in wanted:
            results[wanted[name]] = found.get(name)
        return tuple(results)

    members = {name: staticmethod(one) for name, one in {**methods, "backward": backward}.items()}
    return type(operator.name.title().replace("_", ""), (base,), members)
