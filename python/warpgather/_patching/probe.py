"""Finds what a function computes by trying it on a few numbers.

Its name cannot tell: projects copy one another's functions, and change the layout or the formula.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._patching import backward, ledger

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
                _on_the_cpu,
                lambda: torch.inference_mode(False),
                torch.enable_grad,
                lambda: _torch.without_autocast("cpu"),
                _torch.without_saved_tensors_hooks,
                lambda: torch.random.fork_rng(devices=[]),
            ):
                stack.enter_context(context())
            warnings.simplefilter("ignore")
            yield
    finally:
        ledger.thread.is_probing = was_probing


def _on_the_cpu() -> Any:
    is_there = torch.empty(0).device.type == "cpu"
    return contextlib.nullcontext() if is_there else _torch.cpu_by_default()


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
    data = [leaf for leaf in leaves if is_data(leaf)]
    with contextlib.closing(backward.Graph()) as graph:
        output = function(*(graph.follow(one) if is_data(one) else one for one in leaves))
        with _torch.without_subclass_handlers():
            grad_output = numbers(*output.shape).to(output)
            return [output.detach(), *graph.gradients(output, data, grad_output)]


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
