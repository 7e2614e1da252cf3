"""YOSO's extension. `use_cuda` and `version` choose among ways to one result, and are ignored."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

from torch import Tensor

from warpgather import lsh
from warpgather._patching.rules import Edit, Provide


def fast_hash(
    query_mask: Tensor,
    query_vector: Tensor,
    key_mask: Tensor,
    key_vector: Tensor,
    num_hash_f: int,
    hash_code_len: int,
    use_cuda: bool,
    version: int,
) -> list[Tensor]:
    codes = lsh.fast_hash(
        query_vector,
        key_vector,
        query_mask=query_mask,
        key_mask=key_mask,
        num_hashes=num_hash_f,
        code_bits=hash_code_len,
    )
    return list(codes)


def lsh_cumulation(
    query_mask: Tensor,
    query_hash_code: Tensor,
    key_mask: Tensor,
    key_hash_code: Tensor,
    value: Tensor,
    hashtable_capacity: int,
    use_cuda: bool,
    version: int,
) -> Tensor:
    inputs = (query_hash_code, key_hash_code, *_detached(value))
    return lsh.cumulation(
        *inputs, query_mask=query_mask, key_mask=key_mask, capacity=hashtable_capacity
    )


def lsh_weighted_cumulation(
    query_mask: Tensor,
    query_hash_code: Tensor,
    query_weight: Tensor,
    key_mask: Tensor,
    key_hash_code: Tensor,
    key_weight: Tensor,
    value: Tensor,
    hashtable_capacity: int,
    use_cuda: bool,
    version: int,
) -> Tensor:
    inputs = (query_hash_code, key_hash_code, *_detached(query_weight, key_weight, value))
    return lsh.weighted_cumulation(
        *inputs, query_mask=query_mask, key_mask=key_mask, capacity=hashtable_capacity
    )


def _detached(*items: Any) -> list[Any]:
    """The extension records nothing."""
    return [item.detach() if isinstance(item, Tensor) else item for item in items]


NAME = "fast_lsh_cumulation"
EXTENSION = {
    "fast_hash": fast_hash,
    "lsh_cumulation": lsh_cumulation,
    "lsh_weighted_cumulation": lsh_weighted_cumulation,
}
# transformers keeps this one function of the hub's kernel, and looks all three up on it.
vars(lsh_cumulation).update(EXTENSION)


def _skip_the_build(module: ModuleType) -> None:
    """YOSO's repository, and older transformers, compile the extension as they are imported."""
    build = module.load

    @functools.wraps(build)
    def load(name: str, *arguments: Any, **keywords: Any) -> Any:
        return (
            importlib.import_module(name) if name == NAME else build(name, *arguments, **keywords)
        )

    vars(module)["load"] = load


RULES = [
    # The real one draws random numbers and drops the last tokens, so the two cannot be compared.
    Provide(NAME, EXTENSION, confirms=False),
    Edit("torch.utils.cpp_extension", _skip_the_build),
]
