"""A lazy tensor that is pieced together from others."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from shardbook.errors import DamagedCheckpointError
from shardbook.geometry import Box, Shape, Tiling
from shardbook.tensors.lazy import LazyTensor, zeros


class Tile(NamedTuple):
    """A lazy tensor, and the box it fills in a larger one."""

    box: Box
    tensor: LazyTensor


class Mosaic(LazyTensor):
    """A tensor made of tiles that cover it exactly once. `name` is for the message if they do not."""

    def __init__(self, shape: Shape, dtype: torch.dtype, tiles: Iterable[Tile], name: str = "a tensor") -> None:
        self.shape, self.dtype = shape, dtype
        self.tiles = [tile for tile in tiles if 0 not in tile.box.shape]
        self.sources = [tile.tensor for tile in self.tiles]
        self.tiling = Tiling.of(shape, tuple(self.boxes))
        for box, tensor in self.tiles:
            if tensor.shape != box.shape or tensor.dtype != dtype or box == self.tiling.stray:
                raise DamagedCheckpointError(f"A piece of {name}, {tensor} at {box.offset}, does not fit in {self}.")
        if flaw := self.tiling.flaw:
            state = "is stored more than once" if flaw.holders else "is not stored"
            raise DamagedCheckpointError(f"The region {flaw.region} of {name} {state}.")

    @property
    def boxes(self) -> list[Box]:
        return [tile.box for tile in self.tiles]

    def read_into(self, box: Box, out: torch.Tensor, sparse: bool = False) -> None:
        for tile, source, target in self.tiling.overlaps(box):
            self.sources[tile].read_into(source, out if target is None else out[target], sparse)


def concatenate(parts: Sequence[LazyTensor], axis: int = 0, name: str = "a tensor") -> LazyTensor:
    """`torch.cat` for lazy tensors."""
    if len(parts) == 1:
        return parts[0]
    tiles, offset, shape = [], [0] * parts[0].ndim, list(parts[0].shape)
    for part in parts:
        if part.ndim != len(shape) or not -part.ndim <= axis < part.ndim:
            raise DamagedCheckpointError(f"The pieces of {name}, {parts[0]} and {part}, cannot join on axis {axis}.")
        tiles.append(Tile(Box(tuple(offset), part.shape), part))
        offset[axis] += part.shape[axis]
    shape[axis] = offset[axis]
    return Mosaic(tuple(shape), parts[0].dtype, tiles, name)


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
