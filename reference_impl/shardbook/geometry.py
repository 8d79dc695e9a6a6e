"""Boxes: the arithmetic of sharding, with no tensors and no files."""

import itertools
import math
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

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
        """Cut the box, in row-major order, into blocks that each span at most `max_span` elements.

        With `strides`, the span is that in a buffer laid out so, the gaps between rows included.
        """
        if not self.numel:
            return
        strides = row_major_strides(self.shape) if strides is None else strides
        if span(self.shape, strides) <= max_span:
            yield self
            return
        axis = next(a for a in range(len(self.shape)) if span(self.shape[a + 1 :], strides[a + 1 :]) <= max_span)
        inner = self.shape[axis + 1 :]
        step = 1 + (max_span - span(inner, strides[axis + 1 :])) // max(strides[axis], 1)
        end = self.end
        for leading in itertools.product(*map(range, self.offset[:axis], end[:axis])):
            for start in range(self.offset[axis], end[axis], step):
                offset = (*leading, start, *self.offset[axis + 1 :])
                yield Box(offset, (*(1,) * axis, min(step, end[axis] - start), *inner))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{start}:{stop}" for start, stop in zip(self.offset, self.end, strict=True)) + "]"


def row_major_strides(shape: Sequence[int]) -> Shape:
    """The strides, in elements, of a contiguous tensor."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How far it is, in elements, from the first element of a non-empty strided block to just past its last."""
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


class Flaw(NamedTuple):
    """A region that is not covered exactly once, and the indices of the boxes that hold it: none for a gap."""

    region: Box
    holders: tuple[int, ...]


def find_flaw(shape: Sequence[int], boxes: Iterable[Box]) -> Flaw | None:
    """The first gap or overlap among boxes that fit inside `shape`, or None if they cover it exactly once.

    It sweeps one axis at a time, so a grid of boxes takes about linear time.
    """
    if not math.prod(shape):
        return None
    return _sweep(tuple(shape), [(index, box) for index, box in enumerate(boxes) if 0 not in box.shape], 0)


def _sweep(shape: Shape, boxes: list[tuple[int, Box]], axis: int) -> Flaw | None:
    if len(boxes) == 1 and boxes[0][1].shape[axis:] == shape[axis:]:
        return None
    if not boxes or axis == len(shape):
        return Flaw(Box.whole(shape[axis:]), tuple(sorted(index for index, _ in boxes)))
    starting: dict[int, list[tuple[int, Box]]] = {}
    cuts = {0, shape[axis]}
    for entry in boxes:
        start = entry[1].offset[axis]
        starting.setdefault(start, []).append(entry)
        cuts.update((start, start + entry[1].shape[axis]))
    crossing: list[tuple[int, Box]] = []
    for start, stop in itertools.pairwise(sorted(cuts)):
        crossing = [entry for entry in crossing if entry[1].offset[axis] + entry[1].shape[axis] > start]
        crossing += starting.get(start, ())
        if flaw := _sweep(shape, crossing, axis + 1):
            return Flaw(Box((start, *flaw.region.offset), (stop - start, *flaw.region.shape)), flaw.holders)
    return None


class Overlap(NamedTuple):
    """What a wanted box shares with one box of a tiling."""

    tile: int
    #: The shared region, counted from the tile's corner.
    source: Box
    #: The index that cuts it out of the wanted box, or None if it is all of that.
    target: tuple[slice, ...] | None


class Tiling:
    """A way to cut a shape into boxes. Most tensors are cut like some other, so those share one, and its answers."""

    _in_use: "weakref.WeakValueDictionary[tuple[Shape, tuple[Box, ...]], Tiling]" = weakref.WeakValueDictionary()
    _MOST_ANSWERS = 16

    def __init__(self, shape: Shape, boxes: tuple[Box, ...]) -> None:
        self.boxes = boxes
        #: The first box that does not lie inside the shape.
        self.stray = next((box for box in boxes if not box.fits(shape)), None)
        self.flaw = None if self.stray else find_flaw(shape, boxes)
        self._answers: dict[Box, list[Overlap]] = {}

    @classmethod
    def of(cls, shape: Shape, boxes: tuple[Box, ...]) -> "Tiling":
        tiling = cls._in_use.get((shape, boxes))
        if tiling is None:
            tiling = cls._in_use[shape, boxes] = cls(shape, boxes)
        return tiling

    @cached_property
    def _corners(self) -> tuple[np.ndarray, np.ndarray]:
        offsets, shapes = np.array(self.boxes).transpose(1, 0, 2)
        return offsets, offsets + shapes

    def overlaps(self, wanted: Box) -> list[Overlap]:
        """Where each part of `wanted` comes from."""
        if (known := self._answers.get(wanted)) is not None:
            return known
        nearby: Iterable[int] = range(len(self.boxes))
        if len(self.boxes) > 16:
            starts, ends = self._corners
            nearby = np.flatnonzero(((starts < wanted.end) & (ends > wanted.offset)).all(axis=1)).tolist()
        found = []
        for tile in nearby:
            if shared := wanted.intersect(self.boxes[tile]):
                target = None if shared == wanted else shared.relative_to(wanted).slices
                found.append(Overlap(tile, shared.relative_to(self.boxes[tile]), target))
        if len(self._answers) < self._MOST_ANSWERS:
            self._answers[wanted] = found
        return found


def balance(sizes: Sequence[int], candidates: Sequence[Sequence[int]]) -> list[int]:
    """Give each job to one of its candidate workers, so that the workers' totals come out about even.

    Jobs with the least choice go first, and among those the largest.
    """
    load: dict[int, int] = {}
    chosen = [0] * len(sizes)
    for job in sorted(range(len(sizes)), key=lambda job: (len(candidates[job]), -sizes[job])):
        chosen[job] = worker = min(candidates[job], key=lambda worker: load.get(worker, 0))
        load[worker] = load.get(worker, 0) + sizes[job]
    return chosen
