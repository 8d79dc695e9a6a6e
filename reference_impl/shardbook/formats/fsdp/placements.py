"""Which boxes of a DTensor each rank holds. The ranks form a *mesh*, and each axis of it has a *placement*."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardbook.geometry import Box, Shape

#: The indices of one axis that a rank holds, in the order in which it holds them.
Strips = tuple[range, ...]


class Cut(NamedTuple):
    """A placement that shards: `axis` is cut into `strips`, each of those into `parts`, and a rank takes one of each.

    ``Shard`` has one strip. ``_StridedShard`` has its ``split_factor``.
    """

    axis: int
    parts: int
    part: int
    strips: int = 1


def _chunk(length: int, parts: int, part: int) -> range:
    """As ``torch.chunk`` cuts: the size is rounded up, so the last parts may be short or empty."""
    size = -(-length // parts)
    return range(length)[part * size : (part + 1) * size]


def _taken(held: Strips, wanted: range) -> Iterator[range]:
    """``concatenate(held)[wanted]``."""
    done = 0
    for strip in held:
        if part := strip[max(wanted.start - done, 0) : max(wanted.stop - done, 0)]:
            yield part
        done += len(strip)


@functools.lru_cache(4096)
def held_strips(shape: Shape, cuts: tuple[Cut, ...]) -> tuple[Strips, ...]:
    """What is left of each axis after the `cuts`, made one after another."""
    held: list[Strips] = [(range(length),) for length in shape]
    for axis, parts, part, strips in cuts:
        length = sum(map(len, held[axis]))
        kept: list[range] = []
        for strip in (_chunk(length, strips, number) for number in range(min(strips, length))):
            inside = _chunk(len(strip), parts, part)
            kept += _taken(held[axis], strip[inside.start : inside.stop])
        held[axis] = tuple(kept)
    return tuple(held)


def as_fsdp_cuts(cuts: Sequence[Cut]) -> tuple[Cut, ...]:
    """The cuts in the order in which FSDP2 over tensor parallelism really makes them, which is with its own last.

    It describes that with strips. The description gives the same parts, except for some lengths that do not divide.
    """
    for at, cut in enumerate(cuts):
        later = cuts[at + 1 :]
        if 1 < cut.strips == math.prod(each.parts for each in later if each.axis == cut.axis):
            return (*cuts[:at], *as_fsdp_cuts(later), cut._replace(strips=1))
    return tuple(cuts)


def local_shape(held: Sequence[Strips]) -> Shape:
    return tuple(sum(map(len, strips)) for strips in held)


def boxes(held: Sequence[Strips]) -> Iterator[tuple[Box, Box]]:
    """Each block that a rank holds: where it is in the whole tensor, and where in the rank's own."""
    by_axis = [zip(strips, itertools.accumulate(map(len, strips), initial=0), strict=False) for strips in held]
    for block in itertools.product(*by_axis):
        shape = tuple(len(strip) for strip, _ in block)
        yield Box(tuple(strip.start for strip, _ in block), shape), Box(tuple(start for _, start in block), shape)
