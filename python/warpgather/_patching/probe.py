"""Finds what a function computes by trying it on a few numbers.

Its name cannot tell: projects copy one another's functions, and change the layout or the formula.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections import Counter
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._patching import ledger

TOLERANCE = 2e-5


def numbers(*shape: int, device: Any = "cpu") -> Tensor:
    """From -1 to 1 without a pattern, and without drawing on the caller's random numbers."""
    count = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu") % 65521
    return (count * count * 0.37 + 1).sin().float().view(shape).to(device)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Sets the caller's modes aside, and leaves no trace."""
    was_probing, ledger.thread.is_probing = ledger.thread.is_probing, True
    try:
        with contextlib.ExitStack() as stack:
            for context in (
                _torch.without_dispatch_modes,
                warnings.catch_warnings,
                lambda: contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"),
                lambda: torch.inference_mode(False),
                torch.enable_grad,
                lambda: torch.autocast("cpu", enabled=False),
                lambda: torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
                lambda: torch.random.fork_rng(devices=[]),
            ):
                stack.enter_context(context())
            warnings.simplefilter("ignore")
            yield
    finally:
        ledger.thread.is_probing = was_probing


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """None for whatever a function raises on inputs that are not its own."""
    try:
        return function(*arguments)
    except Exception:
        return None


def outcome(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor] | None:
    return attempt(output_and_gradients, function, inputs)


def output_and_gradients(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
    """There is a gradient for each input that is a tensor of floats."""
    leaves = [one.detach().clone().requires_grad_() if is_data(one) else one for one in inputs]
    output = function(*leaves)
    data = [leaf for leaf in leaves if is_data(leaf)]
    return [output.detach(), *gradients(output, data, numbers(*output.shape).to(output))]


def is_data(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()


def agree(ours: Any, theirs: Any, tolerance: float = TOLERANCE) -> bool:
    """Tensors, or sequences of them. None, for an attempt that failed, agrees with nothing."""
    if isinstance(ours, (list, tuple)):
        is_alike = isinstance(theirs, (list, tuple)) and len(ours) == len(theirs)
        return is_alike and all(agree(*pair, tolerance) for pair in zip(ours, theirs))
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return False
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not ours.is_floating_point():
        return torch.equal(ours, theirs)
    return bool((ours - theirs).norm() <= tolerance * theirs.norm())


def gradients(output: Tensor, leaves: Sequence[Tensor], grad_output: Tensor) -> list[Tensor]:
    """`torch.autograd.grad`, with zeros for unused leaves, but without the autograd engine.

    That starts a thread for each GPU, after which a forked child can use neither autograd nor CUDA.
    """
    found = {id(leaf): torch.zeros_like(leaf) for leaf in leaves}
    arrived = {(output.grad_fn, output.output_nr): grad_output}
    with torch.no_grad():
        for node in _consumers_first(output.grad_fn):
            given = []
            for slot, (shape, dtype) in enumerate(_torch.inputs_of_node(node)):
                zeros = grad_output.new_zeros(shape, dtype=dtype)
                given.append(arrived.pop((node, slot), zeros))
            if hasattr(node, "variable"):
                found[id(node.variable)] = given[0]
                continue
            results = _run_node(node, given)
            for edge, gradient in zip(node.next_functions, results):
                if edge[0] is not None and gradient is not None:
                    shape, dtype = _torch.inputs_of_node(edge[0])[edge[1]]
                    arrived[edge] = arrived.get(edge, 0) + gradient.sum_to_size(shape).to(dtype)
    return [found[id(leaf)] for leaf in leaves]


def _run_node(node: Any, given: Sequence[Tensor]) -> Sequence[Any]:
    is_python = isinstance(node, torch.autograd.function.FunctionCtx)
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
