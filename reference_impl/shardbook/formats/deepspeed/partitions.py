"""Where each parameter lies in the flat buffers that ZeRO's ranks save."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from shardbook.errors import DamagedCheckpointError, printable
from shardbook.geometry import Box, Shape, flat_range_boxes, row_major_strides
from shardbook.tensors import BLOCK_BYTES, LazyTensor, Strided


class Partitioned(Strided):
    """A tensor that was flattened and dealt out to the ranks' `buffers`, `piece` elements to each.

    Stages 1 and 2 cut a whole group, in which this tensor begins at `start`. Stage 3 cuts the tensor alone, and each
    rank keeps its piece at `base` in its buffer.
    """

    def __init__(self, shape: Shape, buffers: Sequence[LazyTensor], piece: int, start: int = 0, base: int = 0) -> None:
        self.shape, self.dtype, self.strides = shape, buffers[0].dtype, row_major_strides(shape)
        self._buffers, self._piece, self.start, self._base = buffers, max(piece, 1), start, base
        ranks = self._ranks(start, start + self.numel)
        self.sources = buffers if len(ranks) == len(buffers) else buffers[ranks.start : ranks.stop]
        self._block_bytes = buffers[0].record.file.block_bytes if buffers[0].record else BLOCK_BYTES

    def _ranks(self, start: int, stop: int) -> range:
        return range(start // self._piece, -(-stop // self._piece)) if start < stop else range(0)

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each rank that holds part of a flat range, and where that part begins and ends."""
        for rank in self._ranks(start, stop):
            yield rank, max(start, rank * self._piece), min(stop, (rank + 1) * self._piece)

    @property
    def boxes_by_rank(self) -> dict[int, list[Box]]:
        """What each rank's file holds of this tensor."""
        return {
            rank: flat_range_boxes(self.shape, begin - self.start, end - self.start)
            for rank, begin, end in self._runs(self.start, self.start + self.numel)
        }

    @property
    def boxes(self) -> list[Box]:
        return [box for boxes in self.boxes_by_rank.values() for box in boxes]

    def _read_flat(self, start: int, out: torch.Tensor, sparse: bool) -> None:
        for rank, begin, end in self._runs(start, start + out.numel()):
            stored = Box((self._base + begin - rank * self._piece,), (end - begin,))
            self._buffers[rank].read_into(stored, out.view(-1)[begin - start : end - start], sparse)


def cut_group(
    shapes: Mapping[str, Shape], buffers: Sequence[LazyTensor], gaps: Sequence[int] | None = None
) -> dict[str, LazyTensor]:
    """The parameters of stages 1 and 2, which join them all, each with its padding, and cut that into equal slices."""
    starts, total = {}, 0
    for (name, shape), gap in zip(shapes.items(), gaps or [0] * len(shapes), strict=True):
        if type(gap) is not int or gap < 0:
            raise ValueError(f"the gap after {name} is impossible")
        starts[name] = total
        total += math.prod(shape) + gap
    piece = 2 * -(-total // (2 * len(buffers)))
    for rank in range(len(buffers)):
        # Weights are saved without the padding at the end, and moments with it.
        _check_buffer(buffers, rank, min(piece, max(0, total - rank * piece)), piece, shapes)
    return {name: Partitioned(shape, buffers, piece, start=starts[name]) for name, shape in shapes.items()}


def cut_parameters(shapes: Mapping[str, Shape], buffers: Sequence[LazyTensor]) -> dict[str, LazyTensor]:
    """The parameters of stage 3, which cuts each into equal pieces, and has each rank join the pieces it got."""
    tensors: dict[str, LazyTensor] = {}
    base = 0
    for name, shape in shapes.items():
        piece = -(-math.prod(shape) // len(buffers))
        tensors[name] = Partitioned(shape, buffers, piece, base=base)
        base += piece
    for rank in range(len(buffers)):
        _check_buffer(buffers, rank, base, base, shapes)
    return tensors


def _check_buffer(buffers: Sequence[LazyTensor], rank: int, least: int, most: int, shapes: Mapping[str, Shape]) -> None:
    """Check the length of a rank's buffer, and name its record. One CRC covers it all, so the name is a range."""
    buffer, names = buffers[rank], list(shapes)
    span = printable(" ... ".join(names[:1] + names[1:][-1:]))
    if buffer.ndim != 1 or not least <= buffer.numel <= most or buffer.dtype != buffers[0].dtype:
        raise DamagedCheckpointError(
            f"{buffer.record.file if buffer.record else f'Rank {rank}'} does not fit the other files: its part of "
            f"{span} should have {least:,} elements, but is {buffer}. Is it from another run?"
        )
    if buffer.record is not None:
        buffer.record.name = span
