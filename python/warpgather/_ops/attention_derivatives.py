"""Forward mode and second derivatives of deformable attention, and of DCN given its grid.

Its output is a sum of rows of the value, each times a factor. Geometric kernel attention computes
such sums, so only the factors are differentiated here, and no tensor has a row for each sample.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Collection, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgather import _torch
from warpgather._backend.operator import ByName
from warpgather._ops import geometric_kernel_attn as rows
from warpgather._ops.dcn_window import Grid
from warpgather._ops.gradients import total, widened
from warpgather.reference._sampling import clamped, flattened, levels_of_samples


class _Dual:
    """A tensor with its tangent. PyTorch's own cannot be used inside a derivative's formula."""

    def __init__(self, primal: Tensor, tangent: Tensor) -> None:
        self.primal, self.tangent = primal, tangent

    def map(self, linear: Callable[[Tensor], Tensor]) -> _Dual:
        return _Dual(linear(self.primal), linear(self.tangent))

    def where(self, condition: Tensor) -> _Dual:
        return self.map(lambda tensor: _torch.where(condition, tensor, 0))

    def __add__(self, other: Any) -> _Dual:
        if isinstance(other, _Dual):
            return _Dual(self.primal + other.primal, self.tangent + other.tangent)
        return _Dual(self.primal + other, self.tangent)

    def __mul__(self, other: Any) -> _Dual:
        if isinstance(other, _Dual):
            tangent = self.tangent * other.primal + self.primal * other.tangent
            return _Dual(self.primal * other.primal, tangent)
        return self.map(lambda tensor: tensor * other)


class _Samples(NamedTuple):
    """Tensors are `[B, Q, M, T]` and then, if they say so, the K corners or the two axes."""

    weights: _Dual  # After any softmax.
    counts: Tensor  # Whether it is not skipped.
    rows: Tensor  # K. A corner that is off the map has the row after the value's last.
    shares: _Dual  # K
    slopes: tuple[_Dual, ...] = ()  # K: of the shares, along the two axes of the locations.

    def factors(self) -> _Dual:
        return self.weights.where(self.counts).map(lambda t: t[..., None]) * self.shares


def tangent(call: Any, tangents: ByName, grid: Grid | None = None) -> Tensor:
    samples = _samples(call, tangents, grid)
    factors, terms = samples.factors(), []
    if "value" in tangents:
        terms.append(_sum_of_rows(call, tangents["value"], samples.rows, factors.primal))
    if set(tangents) != {"value"}:
        terms.append(_sum_of_rows(call, call.value, samples.rows, factors.tangent))
    return total([rows.passes.forward(*term) for term in terms], call.value)


def hessian(
    call: Any,
    grad_output: Tensor,
    tangents: ByName,
    wanted: Collection[str],
    grid: Grid | None = None,
) -> ByName:
    """The tangents of the gradients: their formulas, on dual tensors."""
    samples, grad_output = _samples(call, tangents, grid), widened(grad_output)
    factors = samples.factors().tangent

    def gradients(value: Tensor, *names: str) -> ByName:
        return rows.passes.gradients(
            _sum_of_rows(call, value, samples.rows, factors), grad_output, names
        )

    first = gradients(call.value, "weights", *({"value"} & set(wanted)))
    found = {"value": first["value"][:, :-1]} if "value" in wanted else {}
    dots = _Dual(first["weights"], torch.zeros_like(first["weights"]))
    if "value" in tangents:
        dots.tangent = gradients(tangents["value"], "weights")["weights"]
    dots = dots.map(lambda t: t.reshape(samples.rows.shape))

    def of_sample(coefficients: _Dual) -> _Dual:
        return (dots * coefficients).map(lambda t: t.sum(-1))

    of_weights = of_sample(samples.shares).where(samples.counts)
    if call.softmax:
        of_weights = _through_softmax(samples.weights, of_weights)
    found["weights"] = of_weights.tangent.reshape(call.weights.shape)
    if samples.slopes:
        x, y = ((of_sample(one) * samples.weights).where(samples.counts) for one in samples.slopes)
        of_locations = _Dual(*(torch.stack(pair, -1) for pair in zip(_parts(x), _parts(y))))
        of_locations = of_locations.map(lambda t: t.reshape(call.locations.shape))
        found.update(_through_reference_points(call, tangents, samples, of_locations))
    return {name: found[name].to(getattr(call, name).dtype) for name in wanted if name in found}


def _parts(dual: _Dual) -> tuple[Tensor, Tensor]:
    return dual.primal, dual.tangent


def _sum_of_rows(call: Any, value: Tensor, indices: Tensor, factors: Tensor) -> rows.Call:
    """The value is one map of one line, with a pixel of zeros added."""
    table = F.pad(value.to(factors.dtype), (0, 0, 0, 0, 0, 1))
    locations = F.pad(indices.flatten(3)[:, :, :, None, :, None], (0, 1))
    shape = [1, call.value.shape[1] + 1]
    return rows.Call(
        table, locations, flattened(factors, 3)[:, :, :, None], None, None, shape, None
    )


def _input(call: Any, tangents: ByName, name: str) -> _Dual:
    real = torch.promote_types(call.value.dtype, torch.float32)
    primal = getattr(call, name).to(real)
    return _Dual(primal, tangents[name].to(real) if name in tangents else torch.zeros_like(primal))


def _through_softmax(weights: _Dual, gradient: _Dual) -> _Dual:
    return weights * (gradient + (weights * gradient).map(lambda t: -t.sum(-1, keepdim=True)))


def _levels(call: Any) -> Any:
    shapes = call.shape_list if call.spatial_shapes is None else call.spatial_shapes
    starts = call.start_list if call.level_start_index is None else call.level_start_index
    counts = call.points_per_level
    if counts is None:
        counts = [call.locations.shape[4]] * call.locations.shape[3]
    return levels_of_samples(call.value, shapes, starts, counts)


def _sides(levels: Any) -> Tensor:
    return torch.stack([levels.width, levels.height], -1)


def _frames(call: Any, tangents: ByName) -> tuple[_Dual, _Dual]:
    """The origin and the scale of the offsets around reference points."""
    points = _input(call, tangents, "reference_points").map(lambda t: t[:, :, None, :, None])
    if call.reference_points.shape[3] == 4:
        scale = points.map(lambda t: t[..., 2:]) * (0.5 / max(call.locations.shape[4], 1))
    else:
        pixel = 1 / _sides(_levels(call)).view(call.locations.shape[3:]).to(points.primal.dtype)
        scale = _Dual(pixel, torch.zeros_like(pixel))
    return points.map(lambda t: t.narrow(-1, 0, 2)), scale


def _through_reference_points(
    call: Any, tangents: ByName, samples: _Samples, of_locations: _Dual
) -> ByName:
    if call.reference_points is None:
        return {"locations": of_locations.tangent}
    of_points = of_locations.tangent
    if call.reference_points.shape[3] == 4:
        counts = samples.counts.reshape(call.weights.shape)[..., None]
        of_sides = of_locations * _input(call, tangents, "locations").where(counts)
        of_points = torch.cat([of_points, of_sides.tangent * (0.5 / max(counts.shape[4], 1))], -1)
    return {
        "locations": (of_locations * _frames(call, tangents)[1]).tangent,
        "reference_points": of_points.sum((2, 4)).sum_to_size(call.reference_points.shape),
    }


def _samples(call: Any, tangents: ByName, grid: Grid | None) -> _Samples:
    levels = _levels(call)
    sides, spare_row = _sides(levels), call.value.shape[1]
    weights = _input(call, tangents, "weights").map(lambda t: flattened(t, 3))
    if call.softmax:
        shares = weights.primal.softmax(-1)
        mean = (shares * weights.tangent).sum(-1, keepdim=True)
        weights = _Dual(shares, shares * (weights.tangent - mean))
    locations = _input(call, tangents, "locations")
    if call.reference_points is not None:
        origin, scale = _frames(call, tangents)
        locations = locations * scale + origin
    locations = locations.map(lambda t: flattened(t, 3, -2))

    if call.discrete:
        x, y = clamped(locations.primal.detach() * sides + 0.5, sides).unbind(-1)
        indices = (levels.start + y * levels.width + x)[..., None]
        ones = torch.ones_like(weights.primal[..., None])
        return _Samples(weights, levels.fits, indices.int(), _Dual(ones, torch.zeros_like(ones)))

    # `pixels` is counted from whole centers, as in the kernels, so that both find the same cell.
    if grid is None:
        centers, pixels, unit = torch.zeros_like(sides), locations * sides + -0.5, sides
    else:
        centers, pixels = grid.centers, (locations + grid.points) * grid.scale
        unit = torch.full_like(sides, grid.scale, dtype=pixels.primal.dtype)
    counts = levels.fits & ((pixels.primal > -1 - centers) & (pixels.primal < sides - centers)).all(
        -1
    )
    pixels = pixels.where(counts[..., None])
    first = pixels.primal.detach().floor()
    corner = torch.arange(4, device=first.device)
    steps = (corner % 2, corner.div(2, rounding_mode="floor"))
    shares_along, slopes_along, places = [], [], []
    for axis, step in enumerate(steps):
        fraction = (pixels + -first).map(partial(torch.narrow, dim=-1, start=axis, length=1))
        shares_along.append(fraction * (2 * step - 1) + (1 - step))
        slopes_along.append((2 * step - 1) * unit[:, axis, None])
        places.append(first[..., axis, None].long() + centers[..., axis, None] + step)
    x, y = places
    width, height = levels.width[:, None], levels.height[:, None]
    is_inside = counts[..., None] & (x >= 0) & (x < width) & (y >= 0) & (y < height)
    indices = _torch.where(is_inside, levels.start[:, None] + y * width + x, spare_row)
    slopes = (shares_along[1] * slopes_along[0], shares_along[0] * slopes_along[1])
    return _Samples(weights, counts, indices.int(), shares_along[0] * shares_along[1], slopes)
