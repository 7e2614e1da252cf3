"""A `forward` that has been found to follow a formula, and how its calls are served."""

from __future__ import annotations

import inspect
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._ops import projections
from warpgather._ops.geometry import miscounts
from warpgather._patching import (
    autograd_functions,
    functions,
    ledger,
    libraries,
    obstacles,
    probe,
    reading,
)
from warpgather._patching.layers import code
from warpgather._patching.layers.formula import Formula, Given
from warpgather._patching.layers.trials import Case, Finding, Trials
from warpgather._patching.samplers import sampler
from warpgather._patching.samplers.sampler import Sampler
from warpgather._patching.substitutes import with_results
from warpgather._patching.wrapper import Wrapper

# With those that failed their trials, which each copy of a layer would otherwise repeat.
_known: dict[Any, tuple[Fusion | None, Callable[[], bool]]] = {}
_NARROW = (torch.float16, torch.bfloat16)


class Fusion:
    def __init__(
        self,
        function: Any,
        parameters: code.Parameters,
        formula: Formula,
        findings: Mapping[Case, Finding],
        is_current: Callable[[], bool],
    ) -> None:
        self.place, self.is_current = functions.name_of(function), is_current
        self._formula, self._parameters = formula, parameters
        self._findings = {tuple(case): finding for case, finding in findings.items()}
        names = code.names_in(function)
        self._parts = tuple(name for name in code.PARTS if name in names)
        self._checks_sizes, self._has_export_mode = "sum" in names, code.EXPORT_MODE in names

    def answer(self, unfused: Any, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # The sampler of the unfused layer reports these by itself, and knows what exports want.
        if obstacles.of_context(exports_ours=False) or not self.is_current():
            return unfused(layer, *arguments, **keywords)
        given = self._parameters.bind(arguments, keywords)
        served = given and self._served(layer, given)
        if not served:
            obstacles.hand_back(self.place, obstacles.UNFUSED)
            return unfused(layer, *arguments, **keywords)
        projected = self._formula.project(layer, served)
        if obstacles.of_tensors(*projected[:3]) or not self._formula.fits(layer, served, projected):
            obstacles.hand_back(self.place, obstacles.UNFUSED)
            # The projections may have hooks or a state, so they must not run again.
            ran = with_results(layer, dict(zip(projections.NAMES, projected)))
            return unfused(ran, *arguments, **keywords)
        ledger.ran(self.place)
        return self._formula.finish(layer, served, projected)

    def _served(self, layer: Any, given: Given) -> Given | None:
        """The arguments as the kernel is to get them, or None for a call that it cannot serve."""
        if self._has_export_mode and getattr(layer, code.EXPORT_MODE):
            return None
        for name in self._parts:
            if getattr(layer, name, None) is None:
                return None
        if not self._has_known_types(layer, given):
            return None
        formula, points, shapes = self._formula, given.points, given.shapes
        finding = self._findings.get((points.is_cuda, points.shape[3] == 4, points.shape[2] == 1))
        batch, queries, maps, pixels = formula.rows(layer, given)
        if (
            finding is None
            or maps != batch
            or batch * queries * pixels == 0
            or (given.mask is not None and given.mask.shape != (maps, pixels))
            or not (_spreads(points.shape[0], batch) and _spreads(points.shape[1], queries))
            or not formula.takes(layer, points.shape[2])
            or len(shapes) != formula.sizes(layer)[1]
            or (finding.uses_starts and not _are_starts(given.starts, len(shapes)))
        ):
            return None
        # The kernel compares the levels with the pixels, but only if it has no starts.
        if self._checks_sizes and isinstance(shapes, Tensor):
            if _torch.is_compiling():
                _torch.assert_on_device((shapes[:, 0] * shapes[:, 1]).sum() == pixels)
            elif finding.uses_starts or not shapes.is_cuda:
                shapes = shapes.tolist()
        if miscounts(shapes, pixels):
            return None
        for function in finding.functions:
            if function.is_built and function.obstacle(self._like(layer, given), {}):
                return None
        return given if finding.uses_starts else given._replace(starts=None)

    def _has_known_types(self, layer: Any, given: Given) -> bool:
        queries, pixels, points, shapes, _, mask, _, _ = given
        if pixels is None:
            if self._parameters.needs_pixels or not self._formula.takes_own_pixels(layer):
                return False
            pixels = queries
        if obstacles.of_tensors(queries, pixels, points) or not sampler.are_shapes(shapes):
            return False
        if not self._formula.serves_16_bits and (
            pixels.dtype in _NARROW or _torch.is_autocast_enabled(pixels.device.type)
        ):
            return False
        return (
            (queries.dim(), pixels.dim(), points.dim()) == (3, 3, 4)
            and (points.shape[3] == 2 or points.shape[3] == 4)
            and (mask is None or (isinstance(mask, Tensor) and mask.dtype == torch.bool))
        )

    def _like(self, layer: Any, given: Given) -> Sequence[Any]:
        """Arguments of the shapes that the layer would give its extension."""
        batch, queries, _, pixels = self._formula.rows(layer, given)
        heads, *samples = self._formula.sizes(layer)
        of_value = getattr(layer, "value_proj", None)
        channels = getattr(of_value, "out_features", given.queries.shape[2])
        number, rows = given.points.new_empty(()), (batch, queries, heads, *samples)
        value = number.expand(batch, pixels, heads, channels // heads)
        weights = (number.expand(*rows, 2), number.expand(rows))
        return value, given.shapes, given.starts, *weights, getattr(layer, "im2col_step", 64)


def _are_starts(starts: Any, levels: int) -> bool:
    return isinstance(starts, Tensor) and starts.dtype == torch.int64 and starts.shape == (levels,)


def _spreads(size: int, over: int) -> bool:
    return size == over or size == 1


def recognise(function: Any) -> Fusion | None:
    """For a method, with or without decorators."""
    inner = inspect.unwrap(function)
    if type(inner) is not FunctionType or "sampling_offsets" not in inner.__code__.co_names:
        return None
    if inner not in _known or not _known[inner][1]():
        if inner.__closure__ or (outcome := _tried(inner)) is None:
            return None
        _known[inner] = outcome
    return _known[inner][0]


def _tried(function: Any) -> tuple[Fusion | None, Callable[[], bool]] | None:
    """The verdict, and whether it still holds. None for a function that needs no trial."""
    parameters, bindings = code.Parameters(function), reading.Bindings()
    if not parameters.are_known:
        return None
    called: dict[str, Any] = {}
    for name, attribute in reading.globals_in(function):
        item = bindings.add(function.__globals__, name)
        if type(item) is ModuleType and attribute in vars(item):
            bindings.add(vars(item), attribute)
        elif autograd_functions.is_function(item):
            called[name] = autograd_functions.recognise(item, exports_ours=False)
            # Whoever gives the wrapper an `apply` wants to see the calls.
            bindings.add(vars(item), "apply")
        elif found := sampler.recognise(item):
            called[name] = found
    if not called or not all(isinstance(one, (Sampler, Wrapper)) for one in called.values()):
        return None

    @_torch.constant_when_compiled
    def is_current() -> bool:
        return bindings.obstacle() is None and all(one.is_current() for one in called.values())

    for kind in (Formula, *libraries.collect("FORMULAS")):
        if code.is_plain(function, parameters, {*called, *kind.names}):
            with probe.undisturbed():
                formula, findings = Trials(function, parameters, called).run(kind)
            if findings:
                return Fusion(function, parameters, formula, findings, is_current), is_current
    return None, is_current


def replace(function: Any) -> None:
    """For a function that `install` finds, below its decorators."""
    if function.__name__ == "forward" and (fusion := recognise(function)):
        functions.redirect(function, lambda original: partial(fusion.answer, original))
        ledger.replaced(fusion.place)
