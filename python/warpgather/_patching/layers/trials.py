"""Runs a layer's `forward` beside a formula, on a small layer whose projections are fixed."""

from __future__ import annotations

import itertools
from functools import partial
from types import SimpleNamespace
from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from warpgather._ops import projections
from warpgather._patching import functions, probe
from warpgather._patching.layers import code
from warpgather._patching.layers.formula import Formula, Given
from warpgather._patching.samplers.sampler import Sampler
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


class _Trial(NamedTuple):
    batch: int = 2
    queries: int = 5
    heads: int = 3
    points: int = 6
    shapes: Sequence[tuple[int, int]] = ((3, 5), (4, 2))
    is_batch_first: bool = True
    left_out: Collection[str] = ()
    """The arguments that are None, if they may be."""
    in_float64: Collection[str] = ()
    """Arguments, and "parts" for the results of the layer's parts."""
    renamed: Mapping[str, str] = {}


_OPTIONS = ("pixels", "mask", "positions", "identity")
_DATA = ("queries", "pixels", "points", "positions", "identity")
# With as many queries as pixels, so that the pixels may be left out.
_SQUARE = _Trial(4, 17, 2, 4, [(2, 3), (3, 2), (1, 2), (3, 1)])
_OF_SIZES = (
    _Trial(),
    _SQUARE._replace(left_out=_OPTIONS),
    _Trial(3, 4, 4, 2, [(2, 5), (3, 1), (2, 2)], is_batch_first=False),
    _Trial(1, 1, 1, 1, [(4, 3)]),
)
_OF_OPTIONS = [
    _SQUARE._replace(left_out=some)
    for count in range(len(_OPTIONS))
    for some in itertools.combinations(_OPTIONS, count)
]
# float64 stands for 16 bits, which old versions of PyTorch lack on the CPU. With these names in
# place of others, code takes its branches for 16 bits, or for a GPU.
_AS_NARROW = ({"float16": "float64", "half": "double"}, {"bfloat16": "float64"})
_AS_CUDA = {"is_cuda": "shape"}
_MIXES = [(*_DATA, "parts"), ("parts",), *((name,) for name in _DATA)]
_HEAD_DIM, _RATIO = 2, 0.5


class Trials:
    def __init__(
        self, function: Any, parameters: code.Parameters, called: Mapping[str, Sampler | Wrapper]
    ) -> None:
        self._function, self._parameters = function, parameters
        self._names = code.names_in(function)
        self._calls: list[Any] = []
        self._applied: set[Wrapper] = set()
        self._namespace = {**function.__globals__, "IS_CUDA_AVAILABLE": True}
        if self._namespace.get("torch") is torch:
            cuda = Overlay(torch.cuda, {"is_available": lambda: True})
            self._namespace["torch"] = Overlay(torch, {"cuda": cuda})
        for name, one in called.items():
            if isinstance(one, Wrapper):
                self._namespace[name] = SimpleNamespace(apply=partial(self._apply, one))
            else:
                self._namespace[name] = partial(_in_one_dtype, self._namespace[name])

    def run(self, kind: type[Formula]) -> tuple[Formula, dict[Case, Finding]]:
        """The cases in which the function has that formula."""
        formula = kind(self._names, self._projections(kind(self._names, ())))
        findings: dict[Case, Finding] = {}
        for case in itertools.starmap(Case, itertools.product((False, True), repeat=3)):
            if case.is_cuda and "is_cuda" not in self._names:
                finding = findings.get(case._replace(is_cuda=False))
            else:
                # Once for each device, since options and casts do not go by the reference points.
                is_first = all(other.is_cuda != case.is_cuda for other in findings)
                more = self._of_options_and_dtypes() if is_first else []
                finding = self._finding(formula, case, [*_OF_SIZES, *more])
            if finding:
                findings[case] = finding
        return formula, findings

    def _of_options_and_dtypes(self) -> list[_Trial]:
        """Those of them that the function could tell apart."""
        roles = self._parameters.roles._asdict()
        trials = [one for one in _OF_OPTIONS if all(roles[name] for name in one.left_out)]
        if self._names & code.CASTS:
            narrow = [one for one in _AS_NARROW if self._names & one.keys()]
            trials += [_Trial(in_float64=mix) for mix in _MIXES]
            trials += [_Trial(in_float64=mix, renamed=one) for one in narrow for mix in _MIXES[:2]]
        return trials

    def _apply(self, wrapper: Wrapper, *arguments: Any) -> Tensor:
        """An extension that is built gets no trial. It is compared at the program's first call."""
        self._applied.add(wrapper)
        if [one.dim() for one in arguments[:-1]] != [4, 2, 1, 6, 5]:
            raise TypeError("other arguments than Deformable DETR's")
        return _in_one_dtype(wrapper._function, *arguments).to(arguments[0].dtype)

    def _projections(self, formula: Formula) -> list[str]:
        trial = _Trial()
        for has_boxes, has_one_reference in itertools.product((False, True), repeat=2):
            self._calls.clear()
            given = self._given(formula, trial, Case(False, has_boxes, has_one_reference))
            if probe.attempt(self._theirs, {}, self._layer(formula, trial), given) is not None:
                break
        return [name for name, *_ in self._calls if name in projections.NAMES]

    def _finding(self, formula: Formula, case: Case, trials: Sequence[_Trial]) -> Finding | None:
        choices = [False, True]
        self._applied.clear()
        for trial in trials:
            layer, given = self._layer(formula, trial), self._given(formula, trial, case)
            renamed = {**trial.renamed, **(_AS_CUDA if case.is_cuda else {})}
            theirs, wanted = self._outcome(partial(self._theirs, renamed, layer), given)
            for uses_starts in list(choices):
                seen = given if uses_starts else given._replace(starts=None)
                ours, calls = self._outcome(partial(_ours, formula, layer), seen)
                if calls != wanted or not probe.agree(ours, theirs):
                    choices.remove(uses_starts)
            if not choices:
                return None
        return Finding(choices[0], tuple(self._applied))

    def _outcome(self, function: Callable[[Given], Tensor], given: Given) -> tuple[Any, list[Any]]:
        """The output and the gradients, and what the layer's parts and its caller got."""

        def run(*arguments: Any) -> Tensor:
            output = function(Given(*arguments))
            self._calls.append(("result", output.is_contiguous()))
            return output

        self._calls.clear()
        return probe.outcome(run, given), list(self._calls)

    def _theirs(self, renamed: Mapping[str, str], layer: Any, given: Given) -> Tensor:
        function = functions.copy_of(self._function, self._namespace)
        function.__code__ = functions.renamed(function.__code__, renamed)
        keywords = dict.fromkeys(self._parameters.required)
        for names, item in zip(self._parameters.roles, given):
            keywords.update({name: item.tolist() if name in code.LISTS else item for name in names})
        return function(layer, **keywords)

    def _layer(self, formula: Formula, trial: _Trial) -> Any:
        channels, levels = trial.heads * _HEAD_DIM, len(trial.shapes)
        samples = formula.copies * trial.heads * levels * trial.points
        widths = {"sampling_offsets": 2 * samples, "attention_weights": samples}
        dtype = torch.float64 if "parts" in trial.in_float64 else torch.float32
        parts = {n: partial(self._part, n, widths.get(n, channels), dtype) for n in code.PARTS}
        counts = {"heads": trial.heads, "levels": levels, "points": trial.points}
        # ViT-Adapter's value has only that share of the model's channels.
        width = int(channels / _RATIO) if "ratio" in self._names else channels
        return SimpleNamespace(
            **parts,
            **{f"{start}_{name}": one for name, one in counts.items() for start in ("n", "num")},
            **{"d_model": width, "embed_dims": width, "head_dim": _HEAD_DIM, "ratio": _RATIO},
            **{"batch_first": trial.is_batch_first, "im2col_step": 64, code.EXPORT_MODE: False},
            **dict.fromkeys(formula.names, formula.copies),
        )

    def _part(self, name: str, width: int, dtype: torch.dtype, input: Tensor) -> Tensor:
        """Not linear, and not zero at zero, so that no step can change places with it."""
        # A dropout keeps its input's strides, and draws its numbers by them.
        self._calls.append((name, input.dtype, name == "dropout" and input.is_contiguous()))
        mixed = input.float() @ probe.numbers(input.shape[-1], width)
        return (2 * (mixed + len(name)).sin()).to(dtype)

    def _given(self, formula: Formula, trial: _Trial, case: Case) -> Given:
        channels, batch = trial.heads * _HEAD_DIM, formula.copies * trial.batch
        shapes = torch.tensor(trial.shapes)
        areas = shapes[:, 0] * shapes[:, 1]
        rows = int(areas.sum()) if formula.has_query_per_pixel else trial.queries
        pixels = probe.numbers(batch, int(areas.sum()), channels).cos()
        queries, positions, identity = probe.numbers(3, trial.batch, rows, channels)
        if not trial.is_batch_first and "batch_first" in self._names:
            tensors = (pixels, queries, positions, identity)
            pixels, queries, positions, identity = (one.transpose(0, 1) for one in tensors)
        count = 1 if case.has_one_reference else formula.references(len(shapes), trial.points)
        points = 0.5 + 0.45 * probe.numbers(batch, rows, count, 4 if case.has_boxes else 2)
        starts = areas.sum() - areas.cumsum(0)  # The last level comes first.
        mask = probe.numbers(batch, int(areas.sum())) > 0.3
        given = Given(queries, pixels, points, shapes, starts, mask, positions, identity)
        left_out = {*trial.left_out} - ({"pixels"} if self._parameters.needs_pixels else set())
        found: list[Any] = []
        for field, item, names in zip(Given._fields, given, self._parameters.roles):
            if not names or field in left_out:
                found.append(None)
            else:
                found.append(item.double() if field in trial.in_float64 else item)
        return Given(*found)


def _ours(formula: Formula, layer: Any, given: Given) -> Tensor:
    return formula.finish(layer, given, formula.project(layer, given))


def _in_one_dtype(sample: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    """As under autocast, where a sampler takes a mix."""
    dtype = next(one.dtype for one in (*arguments, *keywords.values()) if probe.is_data(one))

    def cast(item: Any) -> Any:
        return item.to(dtype) if probe.is_data(item) else item

    return sample(*map(cast, arguments), **{name: cast(one) for name, one in keywords.items()})
