"""Shows that a function does nothing to its value and weights but move, multiply and add them.

No number of trials can: a threshold, a clamp or a top-k acts only on some inputs.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from warpgather import _torch

_NARROW = (torch.float16, torch.bfloat16)
_METADATA = "as_subclass shape dtype device layout ndim dim size numel len stride is_contiguous"
_MOVES = (
    "T mT t view reshape flatten unflatten permute transpose swapaxes movedim squeeze unsqueeze "
    "expand split split_with_sizes tensor_split chunk unbind narrow select getitem setitem iter "
    "contiguous clone copy flip repeat repeat_interleave cat concat concatenate stack pad gather "
    "index_select take_along_dim embedding float double half bfloat16 type is_floating_point"
)
_SUMS = (
    "add radd iadd sub rsub isub mul rmul imul div truediv neg sum mean matmul bmm einsum addcmul "
    "where masked_fill grid_sample grid_sampler grid_sampler_2d"
)
# These take only a shape or a dtype from their other tensor.
_ADOPTIONS = frozenset(["to", "type_as", "view_as", "reshape_as", "expand_as"])
_LINEAR = frozenset(f"{_METADATA} {_MOVES} {_SUMS}".split()) | _ADOPTIONS


def follow(function: Callable[..., Any], value: Tensor, *samples: Tensor) -> tuple[Any, set[str]]:
    """The result of `function(value, locations, weights)`, and its steps that are not linear.

    Inputs of several dtypes are taken to be under autocast, even where the CPU has none.
    """
    is_mixed = any(tensor.dtype != value.dtype for tensor in samples)
    found: set[str] = set()

    class Followed(Tensor):
        """PyTorch gives this class to all that is computed from one."""

        @classmethod
        def __torch_function__(
            cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            is_property = operation.__name__ == "__get__"
            name = (operation.__self__ if is_property else operation).__name__.strip("_")
            if name == "grid_sample" and len(args) > 1 and args[0].dtype in _NARROW:
                # As on a GPU. Older versions of PyTorch cannot do it on the CPU.
                widens = is_mixed or _torch.is_autocast_enabled("cpu")
                if not widens and args[0].dtype != args[1].dtype:
                    raise RuntimeError("grid_sample takes one dtype")
                wide = operation(args[0].float(), args[1].float(), *args[2:], **(kwargs or {}))
                return wide if widens else wide.to(args[0].dtype)
            is_fresh = name.startswith("new_") or name.endswith("_like")
            ends = is_fresh or (name in _ADOPTIONS and type(args[0]) is not cls)
            found.update(() if ends else {name} - _LINEAR)
            result = super().__torch_function__(operation, types, args, kwargs or {})
            return result.as_subclass(Tensor) if ends else result

    value, weights = (tensor.clone().as_subclass(Followed) for tensor in (value, samples[1]))
    output = function(value, samples[0], weights)
    return output.as_subclass(Tensor) if isinstance(output, Tensor) else output, found
