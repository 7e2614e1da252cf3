"""`torch.autograd.grad` for trials, without the autograd engine.

That starts a thread for each GPU, after which a forked child can use neither autograd nor CUDA.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from warpgather import _torch


class Graph:
    """Of one call on the tensors that `follow` returns."""

    def __init__(self) -> None:
        self._seen: dict[Any, dict[int, Any]] = defaultdict(dict)
        self._followed = None if _torch.NODES_KNOW_THEIR_INPUTS else _followed_class(self._see)

    def follow(self, leaf: Tensor) -> Tensor:
        return leaf if self._followed is None else _as(self._followed, leaf, self._see)

    def gradients(
        self, output: Tensor, leaves: Sequence[Tensor], grad_output: Tensor
    ) -> list[Tensor]:
        """Unused leaves get zeros."""
        found = {id(leaf): torch.zeros_like(leaf) for leaf in leaves}
        arrived = {(output.grad_fn, output.output_nr): grad_output}
        with torch.no_grad():
            for node in _consumers_first(output.grad_fn):
                given = [
                    arrived.pop(
                        (node, slot), like and grad_output.new_zeros(like[0], dtype=like[1])
                    )
                    for slot, like in enumerate(self._inputs_of(node))
                ]
                if hasattr(node, "variable"):
                    found[id(node.variable)] = given[0]
                    continue
                for edge, gradient in zip(node.next_functions, _run_node(node, given)):
                    if edge[0] is not None and gradient is not None:
                        if like := self._inputs_of(edge[0])[edge[1]]:
                            gradient = gradient.sum_to_size(like[0]).to(like[1])
                        arrived[edge] = arrived.get(edge, 0) + gradient
        return [found[id(leaf)] for leaf in leaves]

    def close(self) -> None:
        """The garbage collector cannot see the cycle through the nodes' saved tensors."""
        self._seen.clear()

    def _see(self, tensor: Tensor) -> None:
        self._seen[tensor.grad_fn][tensor.output_nr] = (tuple(tensor.shape), tensor.dtype)

    def _inputs_of(self, node: Any) -> list[Any]:
        """The shape and dtype of each gradient that it takes. Those of a step inside one of
        PyTorch's functions may be None."""
        if self._followed is None:
            return _torch.inputs_of_node(node)
        seen = self._seen[node]
        return [seen.get(slot) for slot in range(max(seen, default=0) + 1)]


def _followed_class(see: Callable[[Tensor], None]) -> type:
    class Followed(Tensor):
        """Shows `see` each tensor that is computed from one."""

        @classmethod
        def __torch_function__(
            cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            with _torch.without_subclass_handlers():
                return _as(cls, operation(*args, **(kwargs or {})), see)

    return Followed


def _as(kind: type, item: Any, see: Callable[[Tensor], None]) -> Any:
    if type(item) in (tuple, list):
        return type(item)(_as(kind, part, see) for part in item)
    if isinstance(item, Tensor) and item.requires_grad:
        with _torch.without_subclass_handlers():
            see(item)
            item = item if type(item) is kind else item.as_subclass(kind)
            see(item)
    return item


def _run_node(node: Any, given: Sequence[Any]) -> Sequence[Any]:
    is_python = isinstance(node, torch.autograd.function.BackwardCFunction)
    results = node.apply(*given) if is_python else node(*given)
    results = results if isinstance(results, tuple) else (results,)
    if not is_python:
        return results
    # It has a result for each argument, but an edge only for each tensor.
    wanted = (result for result, needs in zip(results, node.needs_input_grad) if needs)
    return [None if edge is None else next(wanted) for edge, _ in node.next_functions]


def _consumers_first(root: Any) -> Iterator[Any]:
    def producers(node: Any) -> list[Any]:
        return [producer for producer, _ in node.next_functions if producer is not None]

    waiting: Counter[Any] = Counter()
    unseen = [] if root is None else [root]
    ready = list(unseen)
    while unseen:
        for producer in producers(unseen.pop()):
            waiting[producer] += 1
            unseen += [producer] if waiting[producer] == 1 else []
    while ready:
        node = ready.pop()
        yield node
        for producer in producers(node):
            waiting[producer] -= 1
            ready += [producer] if waiting[producer] == 0 else []
