"""A lazy tensor that is pieced together from others."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from shardbook.errors import CheckpointError, DamagedCheckpointError, some
from shardbook.geometry import Box, Shape
from shardbook.tensors.coverage import Flaw
from shardbook.tensors.lazy import LazyTensor
from shardbook.tensors.tiling import Tiling
from shardbook.tensors.values import as_lazy, zeros


class Tile(NamedTuple):
    """A lazy tensor, and the box it fills in a larger one."""

    box: Box
    tensor: LazyTensor


class Mosaic(LazyTensor):
    """A tensor made of tiles, such as the chunks that each rank saved.

    The tiles must cover it exactly once. `name` says which tensor it is in the message if they do not.
    """

    def __init__(self, shape: Shape, dtype: torch.dtype, tiles: Iterable[Tile], name: str = "a tensor") -> None:
        self.shape, self.dtype = shape, dtype
        self.tiles = [tile for tile in tiles if 0 not in tile.box.shape]
        self.sources = [tile.tensor for tile in self.tiles]
        self._tiling = Tiling.of(shape, tuple(self.boxes))
        for box, tensor in self.tiles:
            if tensor.shape != box.shape or tensor.dtype != dtype or box == self._tiling.stray:
                raise DamagedCheckpointError(f"A piece of {name}, {tensor} at {box.offset}, does not fit in {self}.")
        if self._tiling.flaws:
            raise DamagedCheckpointError(_describe(self._tiling.flaws, name))

    @property
    def boxes(self) -> list[Box]:
        return [tile.box for tile in self.tiles]

    def reads(self, box: Box, out: torch.Tensor) -> list[tuple[LazyTensor, Box, torch.Tensor]]:
        """For each tile that `box` intersects: the tile, the box to read from it, and the part of `out` to fill."""
        overlaps = self._tiling.overlaps(box)
        return [(self.sources[tile], source, out if part is None else out[part]) for tile, source, part in overlaps]

    def read_into(self, box: Box, out: torch.Tensor, sparse: bool = False) -> None:
        for tile, source, target in self.reads(box, out):
            tile.read_into(source, target, sparse)


def _describe(flaws: list[Flaw], name: str) -> str:
    sentences = []
    for state, is_overlap in (("is not stored", False), ("is stored more than once", True)):
        if regions := [flaw.region for flaw in flaws if bool(flaw.holders) == is_overlap]:
            others = f", and the same goes for {some(regions[1:], 3)}" if regions[1:] else ""
            sentences.append(f"The region {regions[0]} of {name} {state}{others}.")
    return " ".join(sentences)


def concatenate(tensors: Sequence[LazyTensor | torch.Tensor], axis: int = 0, name: str = "a tensor") -> LazyTensor:
    """Join lazy or real tensors, as ``torch.cat`` does, without reading them. They must have the same dtype.

    `name` says in an error message what was being put together.
    """
    parts = [as_lazy(each, name) for each in tensors]
    if not parts:
        raise CheckpointError(f"There are no pieces to make {name} from.")
    first = parts[0]
    if not -first.ndim <= axis < first.ndim:
        raise DamagedCheckpointError(f"A piece of {name}, {first}, has no axis {axis} to join on.")
    if len(parts) == 1:
        return first
    axis %= first.ndim
    tiles, offset, before, after = [], [0] * first.ndim, first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        is_alike = part.ndim == first.ndim and part.shape[:axis] == before and part.shape[axis + 1 :] == after
        if not is_alike or part.dtype != first.dtype:
            raise DamagedCheckpointError(f"The pieces of {name}, {first} and {part}, cannot join on axis {axis}.")
        tiles.append(Tile(Box(tuple(offset), part.shape), part))
        offset[axis] += part.shape[axis]
    return Mosaic((*before, offset[axis], *after), first.dtype, tiles, name)


def stack(parts: Sequence[LazyTensor], axis: int = 0, name: str = "a tensor") -> LazyTensor:
    """`torch.stack` for lazy tensors."""
    return concatenate([part.unsqueeze(axis) for part in parts], axis, name)


def resized(tensor: LazyTensor, axis: int, length: int) -> LazyTensor:
    """Crop an axis to `length`, or pad it with zeros."""
    if length <= tensor.shape[axis]:
        return tensor.narrow(axis, 0, length)
    padding = list(tensor.shape)
    padding[axis] = length - tensor.shape[axis]
    return concatenate([tensor, zeros(tuple(padding), tensor.dtype)], axis)
