"""What every lazy tensor can do, and the views and computations that are built on any of them."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from shardbook.errors import CheckpointError
from shardbook.geometry import Box, Shape, flat_range_boxes, row_major_strides, span
from shardbook.storage.record import Record
from shardbook.tensors.checks import finish_checks
from shardbook.tensors.memory import dtype_name, is_plain_memory

BLOCK_BYTES = 4 << 20
#: A block of a transposed tensor takes a request to each stored row, so those requests serve this many blocks.
#: A block is at most 1/32 of `max_memory`, so a band and the copy that turns it both fit.
_BLOCKS_IN_A_BAND = 12
#: How many values are computed at a time, so that the steps between stay in the CPU's cache.
_CACHED_ELEMENTS = 1 << 19


class LazyTensor(ABC):
    """A tensor that stays in its files until it is read: a shape, a dtype, and a way to read any box."""

    #: The length of each axis, as a tuple.
    shape: Shape
    #: The PyTorch dtype of the values.
    dtype: torch.dtype
    #: The lazy tensors that this one reads from.
    sources: Sequence["LazyTensor"] = ()
    #: The byte range that holds this tensor, if it is read straight from a file.
    record: Record | None = None

    @abstractmethod
    def read_into(self, box: Box, out: torch.Tensor, sparse: bool = False) -> None:
        """Copy a non-empty `box` into `out`, which has its shape and any dtype, device and strides.

        A stored piece may have a checksum, a CRC-32. It is computed as the bytes pass, and compared once the whole
        piece has been read, or else by `finish_checks`. A read of some columns also reads the rest of each row for
        the checksum's sake, unless it is `sparse`.
        """

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def boxes(self) -> list[Box]:
        """The pieces that the tensor is stored in."""
        return [Box.whole(self.shape)]

    @property
    def innermost(self) -> "LazyTensor":
        """The tensor that this one is a view of, however many views lie between."""
        return self.sources[0].innermost if len(self.sources) == 1 else self

    @property
    def is_transposed(self) -> bool:
        """Whether its rows may run across the stored ones, so that reading a row takes a little of each."""
        return any(source.is_transposed for source in self.sources[:4])  # thousands of tiles would be alike

    def read(self) -> torch.Tensor:
        """Read the whole tensor, and check every CRC behind it."""
        values = self.read_box(Box.whole(self.shape))
        finish_checks([self])
        return values

    def read_box(self, box: Box, sparse: bool = False) -> torch.Tensor:
        """Read `box` into a new tensor on the CPU."""
        try:
            out = torch.empty(box.shape, dtype=self.dtype, device="cpu")
        except RuntimeError as error:
            raise CheckpointError(
                f"A tensor of shape {box.shape} does not fit in memory. Read it in slices."
            ) from error
        if box.numel:
            self.read_into(box, out, sparse)
        return out

    def blocks(self, block_bytes: int = BLOCK_BYTES) -> Iterator[tuple[Box, torch.Tensor]]:
        """Stream the tensor in row-major order. Each block reuses the memory of the one before."""
        elements = max(1, block_bytes // self.dtype.itemsize)
        if 0 < self.numel <= elements:
            yield (box := Box.whole(self.shape)), self.read_box(box)
            return
        together = _BLOCKS_IN_A_BAND if self.is_transposed else 1
        buffer = torch.empty(min(together * elements, self.numel), dtype=self.dtype, device="cpu")
        for band in Box.whole(self.shape).bands(elements, together):
            self.read_into(band, values := buffer[: band.numel].view(band.shape))
            for box in band.blocks(elements):
                yield box, values if box is band else values[box.relative_to(band).slices]

    def pieces(self, box: Box, elements: int) -> Iterator[Box]:
        """Cut `box` for reading in any order. If transposed, going down the columns takes more of each stored row."""
        if box.numel <= elements or not self.is_transposed:
            return box.blocks(elements)
        order = range(self.ndim)[::-1]
        return (each.permuted(order) for each in box.permuted(order).blocks(elements))

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Read just a part, chosen by integers, slices and ``...``. Only chunks read whole have their CRC checked."""
        items = list(index) if isinstance(index, tuple) else [index]
        at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
        rest = items[at + 1 :]
        if at + len(rest) > self.ndim:
            raise IndexError(f"Too many indices for a tensor of shape {self.shape}.")
        items = [*items[:at], *[slice(None)] * (self.ndim - at - len(rest)), *rest]
        offset, shape = [], []
        pick: list[int | slice] = []
        for item, length in zip(items, self.shape, strict=True):
            if not isinstance(item, slice) and not -length <= operator.index(item) < length:
                raise IndexError(f"Index {item} is outside an axis of length {length}.")
            chosen = range(length)[item] if isinstance(item, slice) else range(item % length, item % length + 1)
            if chosen.step < 0:
                raise IndexError("A slice's step must be positive.")
            offset.append(chosen.start)
            shape.append(chosen[-1] + 1 - chosen.start if chosen else 0)
            pick.append(slice(None, None, chosen.step) if isinstance(item, slice) else 0)
        return self.read_box(Box(tuple(offset), tuple(shape)), sparse=True)[tuple(pick)]

    def window(self, box: Box) -> "LazyTensor":
        """A box of this tensor. Like the methods below, which follow PyTorch's, this reads nothing."""
        if not box.fits(self.shape):
            raise CheckpointError(f"The region {box} lies outside a tensor of shape {self.shape}.")
        return self if box.shape == self.shape else _View(self, box.shape, range(self.ndim), box.offset)

    def narrow(self, axis: int, start: int, length: int) -> "LazyTensor":
        """`length` entries along an axis, from `start` on, as in ``torch.narrow``. Nothing is read."""
        if not -self.ndim <= axis < self.ndim:
            raise CheckpointError(f"A tensor of shape {self.shape} has no axis {axis}.")
        offset, shape = [0] * self.ndim, list(self.shape)
        offset[axis], shape[axis] = operator.index(start) + shape[axis] * (start < 0), operator.index(length)
        return self.window(Box(tuple(offset), tuple(shape)))

    def split(self, axis: int, parts: int) -> list["LazyTensor"]:
        """Equal parts along an axis."""
        length, rest = divmod(self.shape[axis], parts)
        if rest:
            raise CheckpointError(f"Axis {axis} of shape {self.shape} does not divide into {parts} equal parts.")
        return [self.narrow(axis, part * length, length) for part in range(parts)]

    def select(self, axis: int, index: int) -> "LazyTensor":
        return self.narrow(axis, index, 1).permute(*(a for a in range(self.ndim) if a != axis % self.ndim))

    def at(self, index: Shape) -> "LazyTensor":
        """The part at these places, which must exist, on the first axes."""
        inner = range(len(index), self.ndim)
        return _View(self, self.shape[len(index) :], inner, (*index, *(0 for _ in inner))) if index else self

    def unsqueeze(self, axis: int) -> "LazyTensor":
        axis = range(self.ndim + 1)[axis]
        return self.permute(*range(axis), None, *range(axis, self.ndim))

    def permute(self, *axes: int | None) -> "LazyTensor":
        """Reorder the axes. None adds an axis of length 1, and an axis of length 1 may be left out."""
        return _View(self, tuple(1 if axis is None else self.shape[axis] for axis in axes), axes, (0,) * self.ndim)

    def reshape(self, shape: Sequence[int]) -> "LazyTensor":
        if math.prod(shape) != self.numel:
            raise CheckpointError(f"A tensor of shape {self.shape} cannot take the shape {tuple(shape)}.")
        return self if tuple(shape) == self.shape else _Reshaped(self, tuple(shape))

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        if dtype == self.dtype:
            return self
        return Computed(self.shape, dtype, lambda box: self.read_box(box).to(dtype), [self])

    def __repr__(self) -> str:
        return f"<tensor {dtype_name(self.dtype)} {list(self.shape)}>"


class Strided(LazyTensor):
    """A tensor whose elements lie in a flat sequence, such as a file.

    As in PyTorch, the element at an index is at ``start + sum(index * strides)``. That turns a box into ranges.
    """

    start: int
    strides: Shape
    _block_bytes = BLOCK_BYTES

    @abstractmethod
    def _read_flat(self, start: int, out: torch.Tensor, sparse: bool) -> None:
        """Fill `out`, which is contiguous and on the CPU, with the elements of the sequence from `start` on."""

    def _first(self, box: Box) -> int:
        return self.start + sum(map(operator.mul, box.offset, self.strides))

    def _is_consecutive(self, shape: Shape) -> bool:
        expected = 1
        for length, stride in zip(reversed(shape), reversed(self.strides), strict=True):
            if length > 1 and stride != expected:
                return False
            expected *= length
        return True

    def read_into(self, box: Box, out: torch.Tensor, sparse: bool = False) -> None:
        if out.dtype == self.dtype and is_plain_memory(out) and self._is_consecutive(box.shape):
            self._read_flat(self._first(box), out, sparse)
            return
        # Pass through a small buffer, in the order of the file even if the tensor was saved transposed.
        order = sorted(range(self.ndim), key=lambda axis: -self.strides[axis])
        strides = [self.strides[axis] for axis in order]
        first, out = self._first(box), out.permute(order)
        elements = max(1, (self._block_bytes if out.is_cpu else 8 * BLOCK_BYTES) // self.dtype.itemsize)
        buffer = torch.empty(min(elements, span(out.shape, strides)), dtype=self.dtype, device="cpu")
        for block in Box.whole(out.shape).blocks(elements, strides):
            flat = buffer[: span(block.shape, strides)]
            self._read_flat(first + sum(map(operator.mul, block.offset, strides)), flat, sparse)
            out[block.slices].copy_(flat.as_strided(block.shape, strides))


class _Reshaped(Strided):
    def __init__(self, source: LazyTensor, shape: Shape) -> None:
        self.sources, self.shape, self.dtype = [source], shape, source.dtype
        self.start, self.strides = 0, row_major_strides(shape)

    def _read_flat(self, start: int, out: torch.Tensor, sparse: bool) -> None:
        for box, part in flat_views(self.sources[0].shape, start, out.view(-1)):
            self.sources[0].read_into(box, part, sparse)


def flat_views(shape: Shape, start: int, flat: torch.Tensor) -> list[tuple[Box, torch.Tensor]]:
    """Take `flat` as ``tensor.flatten()[start:stop]``, and pair each box that it covers with the view that holds it."""
    boxes = flat_range_boxes(shape, start, start + flat.numel())
    parts = flat.split([box.numel for box in boxes]) if boxes else ()
    return [(box, part.view(box.shape)) for box, part in zip(boxes, parts, strict=True)]


class _View(LazyTensor):
    """A slice or a permutation of `source` that starts at `origin`. `axes` has the source's axis, or None, for each."""

    def __init__(self, source: LazyTensor, shape: Shape, axes: Iterable[int | None], origin: Shape) -> None:
        self.sources, self.shape, self.dtype = [source], shape, source.dtype
        self._axes, self._origin = tuple(axes), origin
        if type(source) is _View:  # a view of a view is one view, so a read takes one step
            start = list(source._origin)
            for axis, offset in zip(source._axes, origin, strict=True):
                if axis is not None:
                    start[axis] += offset
            self._axes = tuple(None if axis is None else source._axes[axis] for axis in self._axes)
            self.sources, self._origin = source.sources, tuple(start)

    @property
    def is_transposed(self) -> bool:
        source = self.sources[0]
        last = [axis for axis, length in zip(self._axes, self.shape, strict=True) if length > 1][-1:]
        return any(math.prod(source.shape[axis + 1 :]) > 1 for axis in last if axis is not None) or source.is_transposed

    def read_into(self, box: Box, out: torch.Tensor, sparse: bool = False) -> None:
        offset, shape, strides = list(self._origin), [1] * len(self._origin), [1] * len(self._origin)
        for axis, start, length, stride in zip(self._axes, box.offset, box.shape, out.stride(), strict=True):
            if axis is not None:
                offset[axis], shape[axis], strides[axis] = offset[axis] + start, length, stride
        self.sources[0].read_into(Box(tuple(offset), tuple(shape)), out.as_strided(shape, strides), sparse)


class Computed(LazyTensor):
    """A tensor whose boxes come from a function. Name the `sources` it reads, so that their CRCs get checked."""

    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype,
        compute: Callable[[Box], torch.Tensor],
        sources: Sequence[LazyTensor] = (),
    ) -> None:
        self.shape, self.dtype, self._compute, self.sources = tuple(shape), dtype, compute, sources

    def read_into(self, box: Box, out: torch.Tensor, sparse: bool = False) -> None:
        for block in self.pieces(box, _CACHED_ELEMENTS if self.sources else BLOCK_BYTES):
            out[block.relative_to(box).slices].copy_(self._compute(block))
