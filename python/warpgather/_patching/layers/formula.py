"""What a layer's `forward` computes, in terms of our kernel."""

from __future__ import annotations

from typing import Any, Collection, NamedTuple, Sequence

from torch import Tensor

from warpgather._ops.layer import Setting, attend
from warpgather._ops.projections import Projected, project, project_output


class Given(NamedTuple):
    """A call's arguments, by what they are for. Any may be None."""

    queries: Any
    pixels: Any
    points: Any
    shapes: Any
    starts: Any
    mask: Any
    positions: Any
    identity: Any


class Formula:
    """Deformable DETR's. mmcv's adds positions, a choice of axes, a dropout and a residual."""

    names: Collection[str] = ()
    """What code of this formula may name, beyond what all may."""
    copies = 1
    """The maps that each image has."""
    has_query_per_pixel = False
    serves_16_bits = True
    packs = True
    """Whether the kernel gets offsets and logits as they are projected."""

    def __init__(self, names: Collection[str], projections: Sequence[str]) -> None:
        """`names` are those in the layer's code. `projections` are in the order of its calls."""
        self._has_short_names, self._has_axes = "n_heads" in names, "batch_first" in names
        self._has_residual = "dropout" in names
        self._projections = tuple(projections)

    def sizes(self, layer: Any) -> tuple[int, int, int]:
        if self._has_short_names:
            return layer.n_heads, layer.n_levels, layer.n_points
        return layer.num_heads, layer.num_levels, layer.num_points

    def is_batch_first(self, layer: Any) -> bool:
        return layer.batch_first if self._has_axes else True

    def references(self, levels: int, points: int) -> int:
        """How many reference points a query has in a trial, unless it has just one."""
        return levels

    def takes(self, layer: Any, references: int) -> bool:
        return references == 1 or references == self.sizes(layer)[1]

    def takes_own_pixels(self, layer: Any) -> bool:
        """Whether a call without pixels samples the queries."""
        return True

    def rows(self, layer: Any, given: Given) -> tuple[int, int, int, int]:
        """The batch and the length of the queries' samples, and those of the pixels."""
        axis = 0 if self.is_batch_first(layer) else 1
        batch, queries = self.copies * given.queries.shape[axis], given.queries.shape[1 - axis]
        if given.pixels is None:
            return batch, queries, batch, queries
        return batch, queries, given.pixels.shape[axis], given.pixels.shape[1 - axis]

    def project(self, layer: Any, given: Given) -> Projected:
        queries = given.queries if given.positions is None else given.queries + given.positions
        pixels = self.own_pixels(given.queries) if given.pixels is None else given.pixels
        if not self.is_batch_first(layer):
            queries, pixels = queries.transpose(0, 1), pixels.transpose(0, 1)
        return project(layer, self.extended(queries, pixels), pixels, self._projections, self.packs)

    def fits(self, layer: Any, given: Given, projected: Projected) -> bool:
        batch, queries, maps, pixels = self.rows(layer, given)
        heads, levels, points = self.sizes(layer)
        rows, samples = (batch // self.copies, queries), self.copies * heads * levels * points
        value = projected.value
        return (
            value.dim() == 3
            and value.shape[:2] == (maps, pixels)
            and value.shape[2] % heads == 0
            and projected.offsets.shape == (*rows, 2 * samples)
            and projected.logits.shape == (*rows, samples)
        )

    def finish(self, layer: Any, given: Given, projected: Projected) -> Tensor:
        heads, levels, points = self.sizes(layer)
        samples = (heads, self.copies * levels, points)
        setting = Setting(samples, given.shapes, given.starts, given.mask)
        output = self.attend(layer, projected, given.points, setting)
        output = output if self.is_batch_first(layer) else output.transpose(0, 1)
        if not self._has_residual:
            return output
        return layer.dropout(output) + (given.queries if given.identity is None else given.identity)

    def own_pixels(self, queries: Tensor) -> Tensor:
        return queries

    def extended(self, queries: Tensor, pixels: Tensor) -> Tensor:
        """What the offsets and logits are projected from."""
        return queries

    def attend(self, layer: Any, projected: Projected, points: Tensor, setting: Setting) -> Tensor:
        points = points.expand(*projected.offsets.shape[:2], -1, -1)
        return project_output(layer, projected, attend(projected, points, setting))
