"""A cache of box arithmetic. Most tensors of a model are cut like some other, so they share one `Tiling`."""

import weakref
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from shardbook.geometry import Box, Shape, find_flaws

#: A tile's number, the part of it that is wanted, and where that goes in the result (None if it is the whole result).
Overlap = tuple[int, Box, tuple[slice, ...] | None]
_FEW_TILES = _MOST_ANSWERS = 16


class Tiling:
    """One way to cut a shape into boxes: what is wrong with it, and which of its boxes a read needs."""

    _in_use: "weakref.WeakValueDictionary[tuple[Shape, tuple[Box, ...]], Tiling]" = weakref.WeakValueDictionary()

    def __init__(self, shape: Shape, boxes: tuple[Box, ...]) -> None:
        self.boxes = boxes
        #: The first box that does not lie inside the shape.
        self.stray = next((box for box in boxes if not box.fits(shape)), None)
        self.flaws = [] if self.stray else find_flaws(shape, boxes)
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
        """Intersect `wanted` with every tile."""
        if (known := self._answers.get(wanted)) is not None:
            return known
        nearby: Iterable[int] = range(len(self.boxes))
        if len(self.boxes) > _FEW_TILES:
            starts, ends = self._corners
            nearby = np.flatnonzero(((starts < wanted.end) & (ends > wanted.offset)).all(axis=1)).tolist()
        found = []
        for tile in nearby:
            if shared := wanted.intersect(self.boxes[tile]):
                target = None if shared == wanted else shared.relative_to(wanted).slices
                found.append((tile, shared.relative_to(self.boxes[tile]), target))
        if len(self._answers) < _MOST_ANSWERS:
            self._answers[wanted] = found
        return found
