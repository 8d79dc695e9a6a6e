"""A lazy tensor that is a byte range of a file."""

import itertools
import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch

from shardbook import limits
from shardbook.errors import DamagedCheckpointError
from shardbook.geometry import Box, Shape, row_major_strides, span
from shardbook.storage.record import Record
from shardbook.tensors.lazy import BLOCK_BYTES, Strided
from shardbook.tensors.memory import bytes_of, is_plain_memory

_LEAST_GAP_BYTES = 16 << 10


def checked_shape(shape: Iterable[Any], what: object) -> Shape:
    """A shape taken from a file, refused unless it is made of sensible whole numbers."""
    shape = tuple(itertools.islice(shape, limits.TENSOR_AXES + 1))
    if len(shape) > limits.TENSOR_AXES or not all(type(length) is int and length >= 0 for length in shape):
        raise DamagedCheckpointError(f"{what} has an impossible shape, or more than {limits.TENSOR_AXES} axes.")
    if (elements := math.prod(shape) or math.prod(filter(None, shape))) > limits.TENSOR_ELEMENTS:
        limits.enforce(f"The number of elements in {what}", elements, limits.TENSOR_ELEMENTS)
    return shape


class StoredTensor(Strided):
    """A tensor whose little-endian bytes lie in one `Record`: a byte range of a file, and its CRC-32 if it has one.

    As in PyTorch, the tensor may be a view of those bytes. `start` and `strides` count elements.
    """

    record: Record

    def __init__(
        self, record: Record, shape: Shape, dtype: torch.dtype, start: int = 0, strides: Shape | None = None
    ) -> None:
        self.record, self.shape, self.dtype, self.start = record, shape, dtype, start
        self.strides = row_major_strides(shape) if strides is None else strides
        self._block_bytes = record.file.block_bytes
        if 0 not in shape:
            needed = (start + (math.prod(shape) if strides is None else span(shape, strides))) * dtype.itemsize
            if needed > record.length or start < 0 or min(self.strides, default=0) < 0:
                raise DamagedCheckpointError(
                    f"{record.file} is damaged: {record.name!r} of shape {shape} needs {needed:,} bytes, "
                    f"but {record.length:,} are stored."
                )
            if strides is not None:  # stride 0 lets a few stored bytes stand for any number of elements
                limits.enforce(f"The expanded size of a tensor in {record.file}", self.nbytes, max(needed, 1 << 28))

    def _read_flat(self, start: int, out: torch.Tensor, sparse: bool) -> None:
        self.record.read_into(start * self.dtype.itemsize, bytes_of(out))

    @cached_property
    def is_transposed(self) -> bool:
        strides = [stride for stride, length in zip(self.strides, self.shape, strict=True) if length > 1]
        return bool(strides) and strides[-1] > min(strides)

    def read_into(self, box: Box, out: torch.Tensor, sparse: bool = False) -> None:
        if box.shape != self.shape and self.is_transposed:
            order = sorted(range(self.ndim), key=lambda axis: (self.shape[axis] > 1, -self.strides[axis]))
            shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
            as_stored = StoredTensor(self.record, shape, self.dtype, self.start, strides)
            as_stored.read_into(box.permuted(order), out.permute(order), sparse)
        elif self._is_columns(box):
            # Whoever transposes comes back for the other columns, and would hash the whole record every time.
            self._read_columns(box, out, sparse or out.stride(-1) > 1)
        else:
            super().read_into(box, out)

    def _read_columns(self, box: Box, out: torch.Tensor, sparse: bool) -> None:
        """Read a part of each row, as a rank does whose tensor is split along the last axis."""
        size = self.dtype.itemsize
        row_bytes, stride = box.shape[-1] * size, self.strides[-2] * size
        rows = max(1, min(box.shape[-2], BLOCK_BYTES // row_bytes))
        for block in box.blocks(rows * box.shape[-1]):
            part = out[block.relative_to(box).slices]
            direct = part.dtype == self.dtype and is_plain_memory(part)
            buffer = part if direct else torch.empty(block.shape, dtype=self.dtype, device="cpu")
            self.record.read_rows(self._first(block) * size, stride, row_bytes, bytes_of(buffer), sparse)
            if not direct:
                part.copy_(buffer)

    def _is_columns(self, box: Box) -> bool:
        """Whether the box takes part of each row, and leaves out enough to be worth stepping over."""
        if self.ndim < 2 or self.strides[-1] != 1:
            return False
        return (self.strides[-2] - box.shape[-1]) * box.shape[-2] * self.dtype.itemsize >= _LEAST_GAP_BYTES
