"""What an operator says about itself. Nothing here depends on how its kernel is reached."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Collection, Mapping, Optional, Sequence, Tuple

from torch import Tensor

# Gradients or tangents, by the names of the arguments that they belong to.
ByName = Mapping[str, Tensor]
Gradients = Tuple[Optional[Tensor], ...]


class _Exporters:
    """`warpgather.onnx` sets these, since operators import nothing of it."""

    on_fake_trace: Callable[[], None]
    """Called whenever one of our operators is traced on fake tensors."""
    record_for_onnx: Callable[[Operator, Callable[..., Any], Sequence[Any]], Any]
    """Makes a call under the older exporter, from the operator, its kernel and the inputs."""


exporters = _Exporters()


def tensor_slots(fields: Any) -> list[int]:
    """The positions of a NamedTuple's tensors, by its annotations."""
    return [
        slot for slot, hint in enumerate(fields.__annotations__.values()) if "Tensor" in str(hint)
    ]


@dataclass(frozen=True)
class Operator:
    """`call`, below, is an instance of `arguments`, and `kept` one of `kept`.

    The formulas may use any operators, ours or PyTorch's. Higher derivatives follow from them.
    """

    name: str
    """In `torch.ops.warpgather`."""
    arguments: Any
    """A NamedTuple with the names and defaults of the schema, and annotations."""
    fake: Callable[[Any], Any]
    """From a call, empty results. It checks only what decides them; the kernel checks the rest."""
    results: int = 1
    """How many tensors it returns. Several come as a tuple."""
    bare_name: str | None = None
    """Another name for the kernel, on which nothing is registered but its shapes."""

    backward: Callable[[Any, Gradients, Collection[str]], ByName] | None = None
    """From `kept`, the results' gradients and the names that want one, the inputs' gradients."""
    tangent: Callable[[Any, ByName], Any] | None = None
    """From `kept` and the inputs' tangents, those of the results."""
    keep: Callable[[Any, Any], tuple[Any, ...]] | None = None
    """From a call and its several results, what those two get. By default that is the call."""
    kept: Any = None
    """The NamedTuple that has the fields of that."""
    constants: Callable[[Any, Any], Sequence[Tensor]] | None = None
    """From a call and its several results, those of floats that have no derivative."""

    geometry: Collection[str] = ()
    """The tensors that have no batch axis. That of all others, and of the results, comes first."""
    shared_table: Callable[[Any], str | None] | None = None
    """From a call, a tensor that all queries only read. Axis 1 of the others is the queries'."""
    multiply_adds: Callable[[Any], int] | None = None
    """From a call that has shapes in place of its tensors."""
