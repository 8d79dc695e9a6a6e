"""Find where boxes fail to cover a tensor exactly once."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardbook.geometry import Box, Shape

_MOST_FLAWS = 1000


class Flaw(NamedTuple):
    """A region that is not covered exactly once, and the indices of the boxes that hold it: none for a gap."""

    region: Box
    holders: tuple[int, ...]


def find_flaws(shape: Sequence[int], boxes: Iterable[Box]) -> list[Flaw]:
    """The gaps and overlaps among boxes that fit inside `shape`. There are none if they cover it exactly once."""
    if not math.prod(shape):
        return []
    numbered = [(index, box) for index, box in enumerate(boxes) if 0 not in box.shape]
    return list(itertools.islice(_sweep(tuple(shape), numbered, 0), _MOST_FLAWS))


def _sweep(shape: Shape, boxes: list[tuple[int, Box]], axis: int) -> Iterator[Flaw]:
    """Cut `axis` wherever a box starts or ends, and check each slab along the next axis, with the boxes that cross it.

    After the last axis exactly one box should be left. A grid of boxes takes about linear time.
    """
    if len(boxes) == 1 and boxes[0][1].shape[axis:] == shape[axis:]:
        return
    if not boxes or axis == len(shape):
        yield Flaw(Box.whole(shape[axis:]), tuple(sorted(index for index, _ in boxes)))
        return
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
        for region, holders in _sweep(shape, crossing, axis + 1):
            yield Flaw(Box((start, *region.offset), (stop - start, *region.shape)), holders)
