"""Registers a forward and a backward kernel as a pair of operators that have all derivatives.

The backward kernel computes `J(x)^T g`. With the tangent `J(x) t`, and the product `H(x, g) t` with
the Hessian of `dot(g, f(x))`, which is symmetric, it has both derivatives of its own.
"""

from __future__ import annotations

import dataclasses
from collections import namedtuple
from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from warpgather import _backend
from warpgather._backend.operator import ByName, Gradients, Operator


class Passes(NamedTuple):
    forward: Callable[..., Any]
    """Takes the schema's arguments."""
    gradients: Callable[..., ByName]
    """From a call, the output's gradient, the inputs' names, and any extras: their gradients."""


def register_passes(
    forward: Operator,
    flags: Mapping[str, str],
    tangent: Callable[[Any, ByName], Tensor],
    hessian: Callable[[Any, Tensor, ByName, Collection[str]], ByName],
    backward_multiply_adds: Callable[[Any, Collection[str]], int],
    call_type: Any = None,
    extras: Sequence[str] = (),
    defaults: Sequence[bool] = (),
) -> Passes:
    """The backward schema is `grad_output`, the extras, the call, the flags and `repeatable`.

    Args:
        forward: by default it has one result, whose derivatives are made here.
        flags: the flag that asks for each input's gradient, in the order of the results.
        tangent: from a call and tangents, that of the output.
        hessian: from a call, the output's gradient, tangents and the names that are wanted.
        backward_multiply_adds: from a call with shapes in place of tensors, and the wanted names.
        call_type: the arguments that the backward kernel shares, if not all.
        extras: what else it reads.
        defaults: of the flags and `repeatable`, if its schema has any.
    """
    call_type = call_type or forward.arguments
    first, count = 1 + len(extras), len(call_type._fields)
    tensors = dict.fromkeys(["grad_output", *extras], Tensor)
    switches = dict.fromkeys([*flags.values(), "repeatable"], bool)
    backward_type = record(
        {**tensors, **call_type.__annotations__, **switches},
        [*call_type._field_defaults.values(), *defaults] if defaults else (),
    )

    def call_in(backward: Any) -> Any:
        return call_type(*backward[first : first + count])

    def asked_by(backward: Any) -> list[str]:
        return [name for name, flag in flags.items() if getattr(backward, flag)]

    def gradients(call: Any, grad_output: Any, wanted: Collection[str], *more: Any) -> ByName:
        asks = [name in wanted for name in flags]
        repeatable = torch.are_deterministic_algorithms_enabled()
        found = run_backward(grad_output, *more, *call, *asks, repeatable)
        return {name: one for name, one, is_asked in zip(flags, found, asks) if is_asked}

    def fake(backward: Any) -> tuple[Tensor, ...]:
        asked, inputs = asked_by(backward), {name: getattr(backward, name) for name in flags}
        table = next(iter(inputs.values()))
        return tuple(
            one.new_empty(one.shape)
            if name in asked
            else (table if one is None else one).new_empty(0)
            for name, one in inputs.items()
        )

    def second_backward(backward: Any, cotangents: Gradients, wanted: Collection[str]) -> ByName:
        call, given = call_in(backward), {n: c for n, c in zip(flags, cotangents) if c is not None}
        of_inputs = [name for name in flags if name in wanted]
        found = dict(hessian(call, backward.grad_output, given, of_inputs)) if of_inputs else {}
        if "grad_output" in wanted:
            found["grad_output"] = tangent(call, given)
        return found

    def second_tangent(backward: Any, tangents: ByName) -> Gradients:
        call, asked = call_in(backward), asked_by(backward)
        given = {name: tangents[name] for name in flags if name in tangents}
        terms = [hessian(call, backward.grad_output, given, asked)] if given else []
        if "grad_output" in tangents:
            terms.append(gradients(call, tangents["grad_output"], asked, *backward[1:first]))
        return tuple(
            total([term[name] for term in terms if name in term], getattr(call, name))
            if name in asked
            else None
            for name in flags
        )

    def shared_table(backward: Any) -> str | None:
        table = forward.shared_table(call_in(backward)) if forward.shared_table else None
        return None if table in asked_by(backward) else table

    run_backward = _backend.register(
        Operator(
            f"_{forward.name}_gradients",
            backward_type,
            fake,
            results=len(flags),
            backward=second_backward,
            tangent=second_tangent,
            constants=lambda one, results: [
                r for n, r in zip(flags, results) if n not in asked_by(one)
            ],
            geometry=forward.geometry,
            shared_table=shared_table,
            multiply_adds=lambda one: backward_multiply_adds(call_in(one), asked_by(one)),
        )
    )
    run_forward = _backend.register(
        dataclasses.replace(
            forward,
            backward=forward.backward or (lambda call, of, wanted: gradients(call, of[0], wanted)),
            tangent=forward.tangent or tangent,
        )
    )
    return Passes(run_forward, gradients)


def record(fields: Mapping[str, Any], defaults: Sequence[Any] = ()) -> Any:
    """A NamedTuple with these names and annotations."""
    kind = namedtuple("Call", fields, defaults=defaults)  # type: ignore[misc]
    kind.__annotations__ = dict(fields)
    return kind


def total(terms: Sequence[Tensor], like: Tensor) -> Tensor:
    """In the dtype of `like`, whose shape it has if there are no terms."""
    return sum(terms[1:], terms[0]).to(like.dtype) if terms else torch.zeros_like(like)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
