"""What a layer's `forward` computes, in terms of our kernel."""

from __future__ import annotations

from typing import Any, Collection, Mapping, NamedTuple, Sequence

from torch import Tensor

from warpgather import _torch
from warpgather._ops.ms_deform_attn import around_reference_points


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

    def project(self, layer: Any, given: Given) -> dict[str, Any]:
        """The results of the projections that come before the sampling, by their names."""
        queries = given.queries if given.positions is None else given.queries + given.positions
        pixels = self.own_pixels(given.queries) if given.pixels is None else given.pixels
        if not self.is_batch_first(layer):
            queries, pixels = queries.transpose(0, 1), pixels.transpose(0, 1)
        queries, projected = self.extended(queries, pixels), {}
        # In the layer's order, since a wrapped projection may draw random numbers.
        for name in self._projections:
            projected[name] = getattr(layer, name)(pixels if name == "value_proj" else queries)
        return projected

    def fits(self, layer: Any, given: Given, projected: Mapping[str, Tensor]) -> bool:
        batch, queries, maps, pixels = self.rows(layer, given)
        heads, levels, points = self.sizes(layer)
        rows, samples = (batch // self.copies, queries), self.copies * heads * levels * points
        value = projected["value_proj"]
        return (
            value.dim() == 3
            and value.shape[:2] == (maps, pixels)
            and value.shape[2] % heads == 0
            and projected["sampling_offsets"].shape == (*rows, 2 * samples)
            and projected["attention_weights"].shape == (*rows, samples)
        )

    def finish(self, layer: Any, given: Given, projected: Mapping[str, Tensor]) -> Tensor:
        value = projected["value_proj"]
        if given.mask is not None:
            value = _torch.where(given.mask[..., None], 0, value)
        heads, levels, points = self.sizes(layer)
        samples = (heads, self.copies * levels, points)
        value = _torch.unflatten(value, 2, (heads, value.shape[2] // heads))
        offsets = _torch.unflatten(projected["sampling_offsets"], 2, (*samples, 2))
        logits = _torch.unflatten(projected["attention_weights"], 2, samples)
        output = self.attend(layer, given, value, offsets, logits)
        output = output if self.is_batch_first(layer) else output.transpose(0, 1)
        if not self._has_residual:
            return output
        return layer.dropout(output) + (given.queries if given.identity is None else given.identity)

    def own_pixels(self, queries: Tensor) -> Tensor:
        return queries

    def extended(self, queries: Tensor, pixels: Tensor) -> Tensor:
        """What the offsets and logits are projected from."""
        return queries

    def attend(
        self, layer: Any, given: Given, value: Tensor, offsets: Tensor, logits: Tensor
    ) -> Tensor:
        return layer.output_proj(sample(given, value, offsets, logits))


def sample(given: Given, value: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
    points = given.points.expand(*offsets.shape[:2], -1, -1)
    return around_reference_points(value, given.shapes, points, offsets, logits, given.starts)
