"""YOSO's extension. `use_cuda` and `version` choose among ways to one result, and are ignored."""

import importlib
from types import ModuleType

from torch import Tensor

from warpgather import lsh
from warpgather.compat._rules import Edit, Provide, export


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
    inputs = (query_hash_code, key_hash_code, value)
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
    inputs = (query_hash_code, key_hash_code, query_weight, key_weight, value)
    return lsh.weighted_cumulation(
        *inputs, query_mask=query_mask, key_mask=key_mask, capacity=hashtable_capacity
    )


EXTENSION = {
    "fast_hash": fast_hash,
    "lsh_cumulation": lsh_cumulation,
    "lsh_weighted_cumulation": lsh_weighted_cumulation,
}
# transformers keeps this one function of the hub's kernel, and looks all three up on it.
vars(lsh_cumulation).update(EXTENSION)


def _load_into_transformers(module: ModuleType) -> None:
    """It would load the extension only with a GPU, from the hub or by compiling it."""
    export(module, {"lsh_cumulation": importlib.import_module("fast_lsh_cumulation")})


RULES = [
    Provide("fast_lsh_cumulation", EXTENSION),
    Edit("transformers.models.yoso.modeling_yoso", _load_into_transformers),
]
