"""What a layer's `forward` computes, in terms of our kernel."""

from __future__ import annotations

from typing import Any, Collection, NamedTuple, Sequence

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

    def forward(self, layer: Any, given: Given) -> Tensor:
        queries = given.queries if given.positions is None else given.queries + given.positions
        pixels = self.own_pixels(given.queries) if given.pixels is None else given.pixels
        is_batch_first = self.is_batch_first(layer)
        if not is_batch_first:
            queries, pixels = queries.transpose(0, 1), pixels.transpose(0, 1)
        output = self.attend(layer, given, queries, pixels)
        output = output if is_batch_first else output.transpose(0, 1)
        if not self._has_residual:
            return output
        return layer.dropout(output) + (given.queries if given.identity is None else given.identity)

    def own_pixels(self, queries: Tensor) -> Tensor:
        return queries

    def attend(self, layer: Any, given: Given, queries: Tensor, pixels: Tensor) -> Tensor:
        value, offsets, logits = self.project(layer, queries, pixels, given.mask)
        return layer.output_proj(self.sample(layer, given, value, offsets, logits))

    def project(
        self, layer: Any, queries: Tensor, pixels: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The value, offsets and logits, each with an axis for the heads."""
        found = {}
        # In the layer's order, since a wrapped projection may draw random numbers.
        for name in self._projections:
            found[name] = getattr(layer, name)(pixels if name == "value_proj" else queries)
        value = found["value_proj"]
        if mask is not None:
            value = _torch.where(mask[..., None], 0, value)
        heads = self.sizes(layer)[0]
        return (
            _torch.unflatten(value, 2, (heads, value.shape[2] // heads)),
            _torch.unflatten(found["sampling_offsets"], 2, self._samples(layer, 2)),
            _torch.unflatten(found["attention_weights"], 2, self._samples(layer)),
        )

    def _samples(self, layer: Any, *rest: int) -> tuple[int, ...]:
        heads, levels, points = self.sizes(layer)
        return (heads, self.copies * levels, points, *rest)

    def sample(
        self, layer: Any, given: Given, value: Tensor, offsets: Tensor, logits: Tensor
    ) -> Tensor:
        points = given.points.expand(*offsets.shape[:2], -1, -1)
        return around_reference_points(value, given.shapes, points, offsets, logits, given.starts)
