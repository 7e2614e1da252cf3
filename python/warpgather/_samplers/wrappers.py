"""The autograd functions that projects put around their extensions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpgather._ms_deform_attn import ms_deform_attn


class Wrapper:
    """Has the `apply` of an autograd function, but runs an operator that has its own derivative.

    It is no subclass of the original, whose `forward` torch.compile would trace instead.
    """

    def __init__(self, function: Callable[..., Tensor], original: type | None = None) -> None:
        self._function, self._original = function, original

    def apply(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self._function(*arguments, **keywords)

    def named(self, module: str, name: str, original: Any = None) -> "Wrapper":
        """One that pickles as that name."""
        wrapper = Wrapper(self._function, original if isinstance(original, type) else None)
        vars(wrapper).update(__module__=module, __name__=name, __qualname__=name)
        return wrapper

    def __reduce__(self) -> str:
        return vars(self)["__name__"]

    def __getattr__(self, name: str) -> Any:
        if name in ("forward", "backward") and self._original is not None:
            return getattr(self._original, name)
        raise AttributeError(f"warpgather's stand-in for an autograd function has no {name}")

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        """A subclass has a `forward` or `backward` of its own, so it needs the real thing."""
        return (self._original or torch.autograd.Function,)


def attend(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: Any = None,
) -> Tensor:
    tensors = (value, sampling_locations, attention_weights)
    if all(isinstance(tensor, Tensor) for tensor in tensors) and any(
        tensor.dtype == torch.float64 for tensor in tensors
    ):
        # mmcv's wrapper takes any mix of dtypes.
        real = torch.promote_types(value.dtype, torch.float32)
        sampling_locations = sampling_locations.to(real)
        attention_weights = attention_weights.to(real)
    return ms_deform_attn(
        value,
        value_spatial_shapes,
        sampling_locations,
        attention_weights,
        level_start_index=value_level_start_index,
    )


def wraps(candidate: Any, call: str, parameters: Sequence[str]) -> bool:
    """Whether it is an autograd function of those parameters that calls the extension so named."""
    if not (isinstance(candidate, type) and issubclass(candidate, torch.autograd.Function)):
        return False
    code = inspect.unwrap(candidate.forward).__code__
    return call in code.co_names and code.co_varnames[1 : code.co_argcount] == tuple(parameters)


def wraps_attention(candidate: Any) -> bool:
    return wraps(candidate, "ms_deform_attn_forward", _ATTEND_PARAMETERS)


_ATTEND_PARAMETERS = tuple(inspect.signature(attend).parameters)
