"""Runs a layer's `forward` beside a formula, on a small layer whose projections are fixed."""

from __future__ import annotations

import itertools
from functools import partial
from types import SimpleNamespace
from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor

from warpgather._patching import functions, probe
from warpgather._patching.layers import code
from warpgather._patching.layers.formula import Formula, Given
from warpgather._patching.substitutes import Overlay
from warpgather._patching.wrapper import Wrapper


class Case(NamedTuple):
    """A kind of call. A layer may follow a formula in some and not in others."""

    is_cuda: bool
    has_boxes: bool
    has_one_reference: bool


class Finding(NamedTuple):
    uses_starts: bool
    """An extension does, but a function in plain PyTorch takes the levels one after the other."""
    functions: tuple[Wrapper, ...]
    """The autograd functions that it applies."""


class _Sizes(NamedTuple):
    batch: int
    queries: int
    heads: int
    points: int
    shapes: list[tuple[int, int]]
    is_batch_first: bool = True
    has_options: bool = True


_SIZES = (
    _Sizes(2, 5, 3, 6, [(3, 5), (4, 2)]),
    _Sizes(4, 17, 2, 4, [(2, 3), (3, 2), (1, 2), (3, 1)], has_options=False),
    _Sizes(1, 4, 4, 2, [(2, 5), (3, 1), (2, 2)], is_batch_first=False),
    _Sizes(3, 1, 1, 1, [(4, 3)]),
)
_HEAD_DIM = 2
# With these names in place of others, code takes its branches for a GPU and for 16 bits.
_AS_CUDA = {"is_cuda": "shape"}
_AS_NARROW = ({"float16": "float32", "half": "float"}, {"bfloat16": "float32"})


class Trials:
    def __init__(
        self, function: Any, parameters: code.Parameters, wrappers: Mapping[str, Wrapper]
    ) -> None:
        self._function, self._parameters = function, parameters
        self._names = code.names_in(function)
        self._calls: list[Any] = []
        self._namespace = {**function.__globals__, "IS_CUDA_AVAILABLE": True}
        if self._namespace.get("torch") is torch:
            cuda = Overlay(torch.cuda, {"is_available": lambda: True})
            self._namespace["torch"] = Overlay(torch, {"cuda": cuda})
        for name, wrapper in wrappers.items():
            self._namespace[name] = SimpleNamespace(apply=partial(self._apply, wrapper))

    def run(self, kind: type[Formula]) -> tuple[Formula, dict[Case, Finding]]:
        """The cases in which the function has that formula."""
        formula = kind(self._names, self._projections(kind(self._names, ())))
        findings: dict[Case, Finding] = {}
        for case in itertools.starmap(Case, itertools.product((False, True), repeat=3)):
            if case.is_cuda and "is_cuda" not in self._names:
                finding = findings.get(case._replace(is_cuda=False))
            else:
                finding = self._finding(formula, case)
            if finding:
                findings[case] = finding
        return formula, findings

    def _apply(self, wrapper: Wrapper, *arguments: Any) -> Tensor:
        """An extension that is built gets no trial. It is compared at the program's first call."""
        self._calls.append(wrapper)
        if [one.dim() for one in arguments[:-1]] != [4, 2, 1, 6, 5]:
            raise TypeError("other arguments than Deformable DETR's")
        return wrapper._function(*arguments)

    def _projections(self, formula: Formula) -> list[str]:
        for has_boxes, has_one_reference in itertools.product((False, True), repeat=2):
            case, sizes = Case(False, has_boxes, has_one_reference), _SIZES[0]
            self._calls.clear()
            layer = self._layer(formula, sizes)
            if (
                probe.attempt(self._theirs, {}, layer, self._given(formula, sizes, case))
                is not None
            ):
                break
        return [name for name in self._calls if name in code.PROJECTIONS]

    def _finding(self, formula: Formula, case: Case) -> Finding | None:
        device = _AS_CUDA if case.is_cuda else {}
        narrow = [one for one in _AS_NARROW if self._names & one.keys()]
        runs = [(sizes, device) for sizes in _SIZES]
        runs += [(_SIZES[0], {**device, **one}) for one in narrow]
        choices, applied = [False, True], set()
        for sizes, renamed in runs:
            layer, given = self._layer(formula, sizes), self._given(formula, sizes, case)
            theirs, calls = self._outcome(partial(self._theirs, renamed, layer), given)
            applied |= {one for one in calls if type(one) is Wrapper}
            wanted = [one for one in calls if type(one) is not Wrapper]
            for uses_starts in list(choices):
                seen = given if uses_starts else given._replace(starts=None)
                ours, calls = self._outcome(partial(formula.forward, layer), seen)
                if calls != wanted or not probe.agree(ours, theirs):
                    choices.remove(uses_starts)
            if not choices:
                return None
        return Finding(choices[0], tuple(applied))

    def _outcome(self, function: Callable[[Given], Tensor], given: Given) -> tuple[Any, list[Any]]:
        self._calls.clear()
        return probe.outcome(lambda *one: function(Given(*one)), given), list(self._calls)

    def _theirs(self, renamed: Mapping[str, str], layer: Any, given: Given) -> Tensor:
        function = functions.copy_of(self._function, self._namespace)
        function.__code__ = functions.renamed(function.__code__, renamed)
        keywords = dict.fromkeys(self._parameters.required)
        for names, item in zip(self._parameters.roles, given):
            keywords.update({name: item.tolist() if name in code.LISTS else item for name in names})
        return function(layer, **keywords)

    def _layer(self, formula: Formula, sizes: _Sizes) -> Any:
        channels, levels = sizes.heads * _HEAD_DIM, len(sizes.shapes)
        samples = formula.copies * sizes.heads * levels * sizes.points
        widths = {"sampling_offsets": 2 * samples, "attention_weights": samples}
        names = (*code.PROJECTIONS, "output_proj", "dropout")
        layer = {n: partial(self._project, n, widths.get(n, channels)) for n in names}
        counts = {"heads": sizes.heads, "levels": levels, "points": sizes.points}
        return SimpleNamespace(
            **layer,
            **{f"{start}_{name}": one for name, one in counts.items() for start in ("n", "num")},
            **{"d_model": channels, "embed_dims": channels, "head_dim": _HEAD_DIM, "ratio": 1.0},
            **{"batch_first": sizes.is_batch_first, "im2col_step": 64, code.EXPORT_MODE: False},
            **dict.fromkeys(formula.names, formula.copies),
        )

    def _project(self, name: str, width: int, input: Tensor) -> Tensor:
        """Not linear, and not zero at zero, so that no step can change places with it."""
        self._calls.append(name)
        return 2 * (input @ probe.numbers(input.shape[-1], width) + len(name)).sin()

    def _given(self, formula: Formula, sizes: _Sizes, case: Case) -> Given:
        channels, batch = sizes.heads * _HEAD_DIM, formula.copies * sizes.batch
        shapes = torch.tensor(sizes.shapes)
        areas = shapes[:, 0] * shapes[:, 1]
        if formula.has_query_per_pixel:
            sizes = sizes._replace(queries=int(areas.sum()))
        pixels = probe.numbers(batch, int(areas.sum()), channels).cos()
        queries, positions, identity = probe.numbers(3, sizes.batch, sizes.queries, channels)
        if not sizes.is_batch_first and "batch_first" in self._names:
            tensors = (pixels, queries, positions, identity)
            pixels, queries, positions, identity = (one.transpose(0, 1) for one in tensors)
        count = 1 if case.has_one_reference else formula.references(len(shapes), sizes.points)
        points = 0.5 + 0.45 * probe.numbers(batch, sizes.queries, count, 4 if case.has_boxes else 2)
        starts = areas.sum() - areas.cumsum(0)  # The last level comes first.
        mask = probe.numbers(batch, int(areas.sum())) > 0.3
        given = Given(queries, pixels, points, shapes, starts, mask, positions, identity)
        if not sizes.has_options:
            given = given._replace(mask=None, positions=None, identity=None)
            if self._parameters.roles[1][0] not in self._parameters.required:
                given = given._replace(pixels=None)
        return Given(*(one if names else None for one, names in zip(given, self._parameters.roles)))
