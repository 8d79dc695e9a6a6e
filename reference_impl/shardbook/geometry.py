"""Boxes: the arithmetic of sharding, with no tensors and no files."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A block of a tensor: where it starts, and how long it is, on each axis."""

    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        """The box that fills a tensor of this shape."""
        return cls((0,) * len(shape), tuple(shape))

    @property
    def end(self) -> Shape:
        """The first index past the box on each axis."""
        return tuple(map(operator.add, self.offset, self.shape))

    @property
    def numel(self) -> int:
        """How many elements the box holds."""
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that cuts this box out of a tensor."""
        return tuple(map(slice, self.offset, self.end))

    def intersect(self, other: "Box") -> "Box | None":
        """The elements in both boxes, or None if there are none. This is all that resharding needs."""
        offset = tuple(map(max, self.offset, other.offset))
        end = map(min, self.end, other.end)
        shape = tuple(map(operator.sub, end, offset))
        return Box(offset, shape) if min(shape, default=1) > 0 else None

    def shifted(self, by: Sequence[int]) -> "Box":
        """The same box, moved."""
        return Box(tuple(map(operator.add, self.offset, by)), self.shape)

    def relative_to(self, outer: "Box") -> "Box":
        """The same elements, counted from the corner of `outer`."""
        return Box(tuple(map(operator.sub, self.offset, outer.offset)), self.shape)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether the box lies inside a tensor of this shape."""
        if not len(self.offset) == len(self.shape) == len(shape):
            return False
        for start, length, limit in zip(self.offset, self.shape, shape, strict=True):
            if start < 0 or length < 0 or start + length > limit:
                return False
        return True

    def blocks(self, max_span: int, strides: Sequence[int] | None = None) -> Iterator["Box"]:
        """Cut the box, in row-major order, into blocks that each fit in a buffer of `max_span` elements.

        With `strides`, the box lies inside a larger tensor, and the buffer must also hold the gaps between its rows.
        """
        if not self.numel:
            return
        strides = row_major_strides(self.shape) if strides is None else strides
        if span(self.shape, strides) <= max_span:
            yield self
            return
        # Keep the inner axes whole, cut the first axis at which that is possible, and step through the outer ones.
        axis = next(a for a in range(len(self.shape)) if span(self.shape[a + 1 :], strides[a + 1 :]) <= max_span)
        inner = self.shape[axis + 1 :]
        step = 1 + (max_span - span(inner, strides[axis + 1 :])) // max(strides[axis], 1)
        end = self.end
        for leading in grid(*map(range, self.offset[:axis], end[:axis])):
            for start in range(self.offset[axis], end[axis], step):
                offset = (*leading, start, *self.offset[axis + 1 :])
                yield Box(offset, (*(1,) * axis, min(step, end[axis] - start), *inner))

    def bands(self, max_span: int, count: int) -> Iterator["Box"]:
        """The boxes of `blocks`, with up to `count` that follow one another along an axis joined into one."""
        for _, row in itertools.groupby(self.blocks(max_span), self._line_of):
            while joined := list(itertools.islice(row, count)):
                yield Box(joined[0].offset, tuple(map(operator.sub, joined[-1].end, joined[0].offset)))

    def _line_of(self, block: "Box") -> Shape:
        """Where a block lies on the axes before the one that is cut."""
        cut = max((axis for axis, length in enumerate(block.shape) if length < self.shape[axis]), default=0)
        return block.offset[:cut]

    def permuted(self, order: Sequence[int]) -> "Box":
        """The same elements, in a tensor whose axes have been put in this order."""
        return Box(tuple(self.offset[axis] for axis in order), tuple(self.shape[axis] for axis in order))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{start}:{stop}" for start, stop in zip(self.offset, self.end, strict=True)) + "]"


def grid(*axes: range) -> Iterator[Shape]:
    """As ``itertools.product``, which would first list each axis, however long a file says that it is."""
    if not axes:
        return iter([()])
    return ((*outer, index) for outer in grid(*axes[:-1]) for index in axes[-1])


def row_major_strides(shape: Sequence[int]) -> Shape:
    """The strides, in elements, of a contiguous tensor."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a non-empty strided block to its last, counting the gaps."""
    return 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def flat_range_boxes(shape: Sequence[int], start: int, stop: int) -> list[Box]:
    """The boxes that ``tensor.flatten()[start:stop]`` is made of, in that order.

    There are at most two for each axis: the rest of a row, whole rows, and the beginning of a row.
    """
    if start >= stop:
        return []
    if not shape:
        return [Box((), ())]
    inner = tuple(shape[1:])
    row = math.prod(inner)

    def inside(index: int, begin: int, end: int) -> list[Box]:
        return [Box((index, *box.offset), (1, *box.shape)) for box in flat_range_boxes(inner, begin, end)]

    (first, head), (last, tail) = divmod(start, row), divmod(stop, row)
    if first == last:
        return inside(first, head, tail)
    boxes = inside(first, head, row) if head else []
    first += bool(head)
    if last > first:
        boxes.append(Box((first, *(0,) * len(inner)), (last - first, *inner)))
    return boxes + inside(last, 0, tail)
