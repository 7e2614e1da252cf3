"""Reads a layer's `forward` for its parameters, and for whatever a trial could miss."""

from __future__ import annotations

import dis
import inspect
import re
from typing import Any, Collection, Mapping, Sequence

from warpgather._ops import projections
from warpgather._patching import functions
from warpgather._patching.layers.formula import Given

# In the order of `Given`. The shapes in a list come first, since they need no device.
_ALIASES = (
    ("query",),
    ("input_flatten", "value"),
    ("reference_points", "refer_bbox"),
    ("input_spatial_shapes_hw", "input_spatial_shapes", "spatial_shapes", "value_shapes"),
    ("input_level_start_index", "level_start_index"),
    ("input_padding_mask", "key_padding_mask", "value_mask"),
    ("query_pos",),
    ("identity",),
)
LISTS = ("input_spatial_shapes_hw", "value_shapes")
PARTS = (*projections.NAMES, projections.OUTPUT, "dropout")
CASTS = {"to", "type_as", "dtype", "float", "half", "float16", "float32", "bfloat16"}
EXPORT_MODE = "_export"  # rfdetr's, in which a layer runs unfused.
# None of them has an effect, or bends a number beyond the range of a trial.
_NAMES = """
    batch_first im2col_step d_model embed_dims head_dim ratio apply
    n_heads n_levels n_points num_heads num_levels num_points
    torch F nn functional softmax stack sum masked_fill as_tensor tensor flip
    shape size view reshape permute transpose flatten unsqueeze contiguous expand repeat_interleave
    device int cast Tensor cuda is_available is_cuda is_mlu IS_CUDA_AVAILABLE IS_MLU_AVAILABLE
    _assert ValueError AssertionError Exception format
"""
_EFFECTS = re.compile(r"(STORE|DELETE)_(ATTR|GLOBAL|SUBSCR|SLICE)|IMPORT_\w+")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_COMPARISONS = ("COMPARE_OP", "CONTAINS_OP", "IS_OP")
_LAST_AXIS = 6  # A larger integer may be a size or a bound that no trial reaches.


class Parameters:
    """Of a function that has a name for the queries, the pixels, the points and the shapes."""

    def __init__(self, function: Any) -> None:
        _, *given = inspect.signature(function).parameters.values()
        self.names = [one.name for one in given if one.kind is one.POSITIONAL_OR_KEYWORD]
        self.required = [one.name for one in given[: len(self.names)] if one.default is one.empty]
        self.takes_any_keyword = any(one.kind is one.VAR_KEYWORD for one in given)
        self.roles = Given(*([name for name in one if name in self.names] for one in _ALIASES))
        self.needs_pixels = any(name in self.required for name in self.roles.pixels[:1])
        known = [name for names in self.roles for name in names]
        self.others = {one.name for one in given} - set(known)
        self.are_known = (
            all(self.roles[:4])
            and len(given) == len(self.names) + self.takes_any_keyword
            and all(one.default in (None, one.empty) for one in given if one.name in known)
        )

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Given | None:
        """None for a call that the function would refuse."""
        given = {**dict(zip(self.names, arguments)), **keywords}
        if len(given) != len(arguments) + len(keywords):
            return None
        for name in keywords:
            if not self.takes_any_keyword and name not in self.names:
                return None
        for name in self.required:
            if name not in given:
                return None
        found = []
        for names in self.roles:
            item = None
            for name in names:
                item = given.get(name) if item is None else item
            found.append(item)
        return Given(*found)


def names_in(function: Any) -> set[str]:
    return {name for code in functions.codes_in(function.__code__) for name in code.co_names}


def is_plain(function: Any, parameters: Parameters, more_names: Collection[str]) -> bool:
    """Whether it has no effect, reads no other setting, and branches only where trials go."""
    if not names_in(function) <= {*_NAMES.split(), *PARTS, *CASTS, EXPORT_MODE, *more_names}:
        return False
    for code in functions.codes_in(function.__code__):
        steps = list(dis.get_instructions(code))
        for before, step in zip(steps, steps[1:]):
            if _variables(step) & parameters.others:
                return False
            if step.opname in _COMPARISONS and not _is_tried(before, step):
                return False
    return has_no_effect_or_bound(function)


def has_no_effect_or_bound(function: Any) -> bool:
    codes = functions.codes_in(function.__code__)
    steps = [step for code in codes for step in dis.get_instructions(code)]
    constants = tuple(step.argval for step in steps if step.opname in _CONSTANTS)
    return all(abs(number) <= _LAST_AXIS for number in _integers(constants)) and not any(
        _EFFECTS.fullmatch(step.opname) for step in steps
    )


def _integers(constant: Any) -> list[int]:
    if isinstance(constant, slice):
        constant = (constant.start, constant.stop, constant.step)
    if isinstance(constant, (tuple, frozenset)):
        return [number for one in constant for number in _integers(one)]
    return [constant] if isinstance(constant, int) else []


def _variables(step: dis.Instruction) -> set[str]:
    if not re.search("FAST|DEREF|CLOSURE", step.opname):
        return set()
    return set(step.argval) if isinstance(step.argval, tuple) else {step.argval}


def _is_tried(before: dis.Instruction, comparison: dis.Instruction) -> bool:
    """The trials have sizes that equal these numbers, and sizes that do not."""
    operator = {"CONTAINS_OP": "in", "IS_OP": "is"}.get(comparison.opname, comparison.argval)
    if before.opname not in _CONSTANTS:
        return operator in ("==", "!=", "in", "not in")
    options = before.argval if isinstance(before.argval, (tuple, frozenset)) else (before.argval,)
    return operator[0] not in "<>" and all(one in (None, 1, 2, 4) for one in options)
