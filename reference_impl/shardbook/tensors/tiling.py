"""A cache of box arithmetic. Most tensors of a model are cut like some other, so they share one `Tiling`."""

import operator
import weakref
from functools import cached_property

import numpy as np

from shardbook.geometry import Box, Shape
from shardbook.tensors.coverage import Flaw, find_flaws

#: A tile's number, the part of it that is wanted, and where that goes in the result (None if it is the whole result).
Overlap = tuple[int, Box, tuple[slice, ...] | None]
_FEW_TILES = _MOST_ANSWERS = 16
_BOXES_IN_A_LEAF = 256


class BoxTree:
    """Finds the boxes that meet another, without looking at them all. A branch grows when a search first enters it.

    `starts` and `ends` have a row for each axis, and a column for each of the boxes with these `numbers`.
    """

    def __init__(self, starts: np.ndarray, ends: np.ndarray, numbers: np.ndarray) -> None:
        self._starts, self._ends, self._numbers = starts, ends, numbers
        self._first, self._last = starts.min(axis=1).tolist(), ends.max(axis=1).tolist()

    @classmethod
    def of(cls, boxes: np.ndarray) -> "BoxTree":
        """From an array with an offset and a shape for each box."""
        starts, shapes = np.ascontiguousarray(boxes.transpose(1, 2, 0))
        return cls(starts, starts + shapes, np.arange(len(boxes)))

    @cached_property
    def _halves(self) -> list["BoxTree"]:
        """Divided along the axis on which the most boxes fit side by side."""
        lengths = (self._ends - self._starts).mean(axis=1)
        axis = np.argmax(np.subtract(self._last, self._first) / np.maximum(lengths, 1))
        halves = np.array_split(np.argsort(self._starts[axis], kind="stable"), 2)
        return [BoxTree(self._starts.take(at, 1), self._ends.take(at, 1), self._numbers[at]) for at in halves]

    def meeting(self, start: Shape, end: Shape) -> list[int]:
        """The numbers of the boxes that reach into the one between these corners."""
        if any(map(operator.ge, self._first, end)) or any(map(operator.le, self._last, start)):
            return []
        if len(self._numbers) > _BOXES_IN_A_LEAF and start:
            return self._halves[0].meeting(start, end) + self._halves[1].meeting(start, end)
        meets = ((end > self._starts.T) & (start < self._ends.T)).all(axis=1)
        return list(self._numbers[meets].tolist())


class Tiling:
    """One way to cut a shape into boxes: what is wrong with it, and which of its boxes a read needs."""

    _in_use: "weakref.WeakValueDictionary[tuple[Shape, tuple[Box, ...]], Tiling]" = weakref.WeakValueDictionary()

    def __init__(self, shape: Shape, boxes: tuple[Box, ...]) -> None:
        self.shape, self.boxes = shape, boxes
        #: The first box that does not lie inside the shape.
        self.stray = next((box for box in boxes if not box.fits(shape)), None)
        self._answers: dict[Box, list[Overlap]] = {}

    @classmethod
    def of(cls, shape: Shape, boxes: tuple[Box, ...]) -> "Tiling":
        tiling = cls._in_use.get((shape, boxes))
        if tiling is None:
            tiling = cls._in_use[shape, boxes] = cls(shape, boxes)
        return tiling

    @cached_property
    def flaws(self) -> list[Flaw]:
        return [] if self.stray else find_flaws(self.shape, self.boxes)

    def covers(self, wanted: Box) -> bool:
        """Whether each element of `wanted` that lies inside the shape is in exactly one tile."""
        if self.stray:
            return False
        if (inside := wanted.intersect(Box.whole(self.shape))) is None:
            return True
        parts = (part.shifted(self.boxes[tile].offset).relative_to(inside) for tile, part, _ in self.overlaps(inside))
        return not find_flaws(inside.shape, parts)

    @cached_property
    def _tree(self) -> BoxTree:
        return BoxTree.of(np.array(self.boxes))

    @cached_property
    def _corners(self) -> list[tuple[Shape, Shape]]:
        return [(box.offset, box.end) for box in self.boxes]

    def overlaps(self, wanted: Box) -> list[Overlap]:
        """Intersect `wanted` with every tile."""
        if (known := self._answers.get(wanted)) is not None:
            return known
        start, end = wanted.offset, wanted.end
        if len(self.boxes) > _FEW_TILES:
            nearby = sorted(self._tree.meeting(start, end))
        else:  # ruling a tile out is quicker than intersecting it
            nearby = [
                tile
                for tile, (first, last) in enumerate(self._corners)
                if all(map(operator.lt, first, end)) and all(map(operator.gt, last, start))
            ]
        found = []
        for tile in nearby:
            if shared := wanted.intersect(self.boxes[tile]):
                target = None if shared == wanted else shared.relative_to(wanted).slices
                found.append((tile, shared.relative_to(self.boxes[tile]), target))
        if len(self._answers) < _MOST_ANSWERS:
            self._answers[wanted] = found
        return found
