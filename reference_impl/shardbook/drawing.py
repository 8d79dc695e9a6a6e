"""Pictures of layouts: which rank holds which box of a tensor.

One notation serves the whole guide. The last axis runs across and the one before it runs down; further axes are
panels side by side. A box has its rank's colour, a replicated box is striped in its holders' colours, and what
nobody holds is hatched.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardbook.errors import CheckpointError, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colour-blind-safe hues, lightened so that dark text reads on each.
RANK_COLOURS = ("#8ecbf0", "#f5c266", "#6fcfb2", "#e3aecb", "#f5ee8a", "#f09c6b", "#a9a4e6", "#c4ccd1")
INK = "#1f2933"
MAX_PANELS = 6
MAX_VALUES = 256
MAX_LEGEND = 16
STRIPES = 6  # along each side of a replicated box
PANEL_GAP = 0.08  # as a share of a panel's width

Holder = int | str
Extent = tuple[tuple[int, ...], tuple[int, ...]]  # offset and shape, as in a geometry.Box


class Layout(NamedTuple):
    """One tensor to draw.

    Attributes:
        title: Shown above the tensor.
        shape: The tensor's global shape.
        boxes: For each rank, its box or list of boxes, each an ``(offset, shape)`` pair. A list is indexed by rank.
            A mapping may use any text in place of a rank.
        values: The whole tensor, to print in the cells when it has at most 256 elements.
    """

    title: str
    shape: Sequence[int]
    boxes: Mapping[Any, Any] | Sequence[Any]
    values: Any = None


def rank_colour(rank: int) -> str:
    """Return the colour that stands for a rank. Colours repeat after eight ranks."""
    return RANK_COLOURS[rank % len(RANK_COLOURS)]


def draw(*layouts: Layout, columns: int | None = None, title: str | None = None) -> Figure:
    """Draw layouts in a grid, with one legend of ranks, and return the matplotlib figure."""
    try:
        import matplotlib.pyplot as plt
        from matplotlib.patches import Patch
    except ImportError:
        raise CheckpointError("Drawing needs matplotlib (the extra 'plot'). Run: pip install matplotlib") from None
    if not layouts:
        raise CheckpointError("There is nothing to draw: give at least one Layout.")

    widest = max(_cells_across(layout) for layout in layouts)
    columns = min(columns or (1 if widest > 12 else 2 if widest > 6 or len(layouts) == 4 else 3), len(layouts))
    rows = [layouts[start : start + columns] for start in range(0, len(layouts), columns)]
    width = 8.0 if columns > 1 or widest > 8 else 5.5
    heights = [max(_height(layout, width / columns) for layout in row) for row in rows]
    figure, grid = plt.subplots(
        len(rows),
        columns,
        figsize=(width, sum(heights) + 0.65 * len(rows) + 0.35 + 0.3 * bool(title)),
        height_ratios=heights,
        squeeze=False,
        layout="constrained",
    )
    colours = _colours(layouts)
    for axes, layout in itertools.zip_longest(grid.flat, layouts):
        if layout is None:
            axes.set_axis_off()
        else:
            _draw(axes, layout, colours, width / columns)
    if 0 < len(colours) <= MAX_LEGEND:
        handles = [Patch(facecolor=colour, edgecolor=INK, label=_name([holder])) for holder, colour in colours.items()]
        per_row = min(8, 64 // (2 + max(len(_name([holder])) for holder in colours)) or 1)
        figure.legend(
            handles=handles, loc="outside lower center", ncols=per_row, frameon=False, fontsize=9, columnspacing=1.2
        )
    if title:
        figure.suptitle(_literal(title))
    return figure


def draw_on(axes: Axes, layout: Layout) -> None:
    """Draw one layout on axes of your own, beside other plots."""
    _draw(axes, layout, _colours([layout]), axes.bbox.width / axes.figure.dpi)


def _draw(axes: Axes, layout: Layout, colours: dict[Holder, str], inches: float) -> None:
    from matplotlib.collections import PolyCollection

    *stack, height, width = _at_least_2d(layout.shape, 1)
    panels = list(itertools.islice(itertools.product(*map(range, stack)), MAX_PANELS))
    lefts = [number * width * (1 + PANEL_GAP) for number in range(len(panels))]
    across = max(lefts, default=0) + width or 1
    holders_of = _holders(layout)
    show_values = _shows_values(layout)

    stripes: list[list[tuple[float, float]]] = []
    fills, outlines = [], []
    for panel, left in zip(panels, lefts, strict=True):
        for (offset, shape), holders in holders_of.items():
            if not all(start <= index < start + size for index, start, size in zip(panel, offset, shape, strict=False)):
                continue
            x, y, box_width, box_height = left + offset[-1], offset[-2], shape[-1], shape[-2]
            outlines.append(_rectangle(x, y, box_width, box_height))
            bands = outlines[-1:] if len(holders) == 1 else _diagonal_bands(x, y, box_width, box_height)
            stripes += bands
            fills += [colours[holder] for holder, _ in zip(itertools.cycle(holders), bands)]
            if not show_values and box_height / height * _height(layout, inches) > 0.15:
                _label(axes, holders, x + box_width / 2, y + box_height / 2, box_width / across * inches)
        if show_values:
            values = layout.values.reshape(*stack, height, width)[panel].tolist()
            for row, column in itertools.product(range(height), range(width)):
                text = f"{values[row][column]:.4g}"
                size = min(10, 95 * inches / across / max(len(text), 3))
                axes.text(left + column + 0.5, row + 0.5, text, ha="center", va="center", fontsize=size, color=INK)

    whole = [_rectangle(left, 0, width, height) for left in lefts]
    line = 1.2 if len(outlines) <= 64 else 0.2
    axes.add_collection(PolyCollection(whole, facecolor="white", edgecolor="#9aa5b1", hatch="////", linewidth=0.5))
    axes.add_collection(PolyCollection(stripes, facecolors=fills, linewidth=0))
    axes.add_collection(PolyCollection(outlines, facecolor="none", edgecolor=INK, linewidth=line, clip_on=False))
    axes.set(xlim=(0, across), ylim=(height or 1, 0), frame_on=False)
    axes.set_title(_literal(layout.title), fontsize=10, color=INK)
    axes.tick_params(length=2, labelsize=8, colors="#52606d")
    axes.set_yticks(_edges(holders_of, -2, height, 6) if len(layout.shape) > 1 else [])
    if stack:
        names = [f"[{', '.join(map(str, panel))}]" for panel in panels]
        if math.prod(stack) > len(panels):
            names[-1] += f"\n+{math.prod(stack) - len(panels)} more"
        axes.set_xticks([left + width / 2 for left in lefts], names)
    else:
        axes.set_xticks(_edges(holders_of, -1, width, 9) if len(layout.shape) else [])


def _label(axes: Axes, holders: list[Holder], x: float, y: float, inches: float) -> None:
    """Name a box's holders inside it, in full or by number alone, if there is room."""
    for text in (_name(holders), _name(holders).removeprefix("ranks ").removeprefix("rank ")):
        if len(text) * 0.085 < inches:
            axes.text(x, y, text, ha="center", va="center", fontsize=9, color=INK)
            return


def _by_holder(layout: Layout) -> Iterable[tuple[Holder, Any]]:
    return layout.boxes.items() if isinstance(layout.boxes, Mapping) else enumerate(layout.boxes)


def _holders(layout: Layout) -> dict[Extent, list[Holder]]:
    """For each distinct box that is not empty, who holds it."""
    holders = defaultdict(list)
    for holder, boxes in _by_holder(layout):
        is_one_box = len(boxes) == 2 and not any(isinstance(number, Sequence) for number in boxes[0])
        for offset, shape in [boxes] if is_one_box else boxes:
            if all(shape):
                holders[_at_least_2d(offset, 0), _at_least_2d(shape, 1)].append(holder)
    return holders


def _colours(layouts: Sequence[Layout]) -> dict[Holder, str]:
    holders = dict.fromkeys(holder for layout in layouts for holder, _ in _by_holder(layout))
    ranks = sorted(holder for holder in holders if isinstance(holder, int))
    others = [holder for holder in holders if not isinstance(holder, int)]
    # Holders that are not ranks take their colours from the far end, so as not to be mistaken for the first ranks.
    colours: dict[Holder, str] = {rank: rank_colour(rank) for rank in ranks}
    return colours | {holder: rank_colour(-1 - number) for number, holder in enumerate(others)}


def _name(holders: list[Holder]) -> str:
    names = ", ".join(map(str, holders))
    if all(isinstance(holder, int) for holder in holders):
        return f"rank {names}" if len(holders) == 1 else f"ranks {names}"
    return _literal(names)


def _literal(text: str) -> str:
    """Names come from files: keep them from being read as formulas, and control characters out of an SVG."""
    return printable(text, keep="\n").replace("$", r"\$")


def _edges(extents: Iterable[Extent], axis: int, size: int, most: int) -> list[int]:
    """Where boxes meet along an axis, thinned out so that the numbers do not collide."""
    ticks = [0]
    for edge in sorted({offset[axis] + end for offset, shape in extents for end in (0, shape[axis])}):
        if min(edge - ticks[-1], size - edge) >= size / (2 * most):
            ticks.append(edge)
    return [*ticks, size]


def _at_least_2d(numbers: Sequence[int], filler: int) -> tuple[int, ...]:
    return (filler,) * (2 - len(numbers)) + tuple(numbers)


def _rectangle(x: float, y: float, width: float, height: float) -> list[tuple[float, float]]:
    return [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]


def _diagonal_bands(x: float, y: float, width: float, height: float) -> list[list[tuple[float, float]]]:
    """Cut a rectangle on the slant, so that the stripes of a replicated box cannot be taken for a split."""
    cuts = [(min(step / STRIPES, 1), max(step / STRIPES - 1, 0)) for step in range(2 * STRIPES + 1)]
    bands = [[start, end, end[::-1], start[::-1]] for start, end in itertools.pairwise(cuts)]
    return [[(x + across * width, y + down * height) for across, down in band] for band in bands]


def _shows_values(layout: Layout) -> bool:
    return layout.values is not None and math.prod(layout.shape) <= MAX_VALUES


def _cells_across(layout: Layout) -> int:
    """How much width a layout wants, counted in printed values."""
    *stack, _, width = _at_least_2d(layout.shape, 1)
    return min(math.prod(stack), MAX_PANELS) * (width if _shows_values(layout) else 3)


def _height(layout: Layout, inches: float) -> float:
    """The height in inches that suits a layout of the given width: true to its proportions, within reason."""
    *stack, height, width = _at_least_2d(layout.shape, 1)
    if _shows_values(layout) or height == 1:
        return max(0.45, min(0.32 * height, 5.0))
    return min(max(inches * height / max(width * min(math.prod(stack), MAX_PANELS), 1), 0.9), 1.8)
