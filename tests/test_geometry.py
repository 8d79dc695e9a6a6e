"""Boxes against brute force on real arrays."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardbook.balancing import balance
from shardbook.geometry import Box, flat_range_boxes, span
from shardbook.tensors.coverage import find_flaws

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(1, 4), max_size=3).map(tuple)


def draw_box(data, shape):
    spans = [sorted(data.draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in shape]
    return Box(tuple(start for start, _ in spans), tuple(stop - start for start, stop in spans))


def counting(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def elements(shape, boxes):
    return [value for box in boxes for value in counting(shape)[box.slices].flatten()]


@quick
@given(shapes, st.data())
def test_intersection(shape, data):
    first, second = draw_box(data, shape), draw_box(data, shape)
    shared = set(elements(shape, [first])) & set(elements(shape, [second]))
    found = first.intersect(second)
    assert (found is None) if not shared else set(elements(shape, [found])) == shared


@quick
@given(shapes, st.data())
def test_flat_ranges(shape, data):
    (start,), (length,) = draw_box(data, (counting(shape).size,))
    boxes = flat_range_boxes(shape, start, start + length)
    assert elements(shape, boxes) == list(range(start, start + length))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@quick
@given(shapes, st.integers(1, 30), st.data())
def test_blocks(shape, most, data):
    box, strides = draw_box(data, shape), [stride // 8 for stride in counting(shape).strides]
    blocks = list(box.blocks(most, strides))
    assert elements(shape, blocks) == elements(shape, [box])
    assert all(span(block.shape, strides) <= most for block in blocks)


@quick
@given(shapes, st.integers(1, 9), st.data())
def test_flaws(shape, most, data):
    boxes = [box for box in Box.whole(shape).blocks(most) if data.draw(st.integers(0, 9))]
    boxes += [draw_box(data, shape) for _ in range(data.draw(st.integers(0, 1)))]
    counts = np.zeros(shape, dtype=int)
    for box in boxes:
        counts[box.slices] += 1
    reported = np.ones(shape, dtype=int)
    for region, holders in find_flaws(shape, boxes):
        assert region.numel and len(holders) != 1
        reported[region.slices] += len(holders) - 1
    assert (reported == counts).all()


def test_balance_serves_jobs_with_no_choice_first():
    assert balance([5, 4, 3, 6], [[0, 1], [0, 1], [0, 1], [0]]) == [1, 1, 0, 0]
