"""Find what a figure leaves out in silence: matplotlib draws nothing for a NaN or an infinity, and does not warn."""

from collections.abc import Iterator

import numpy as np
from matplotlib.artist import Artist
from matplotlib.collections import Collection
from matplotlib.figure import Figure
from matplotlib.image import AxesImage, FigureImage
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.text import Annotation, Text
from numpy.typing import ArrayLike


def faults(figure: Figure) -> list[str]:
    """Name each artist that was given a NaN or an infinity, and each label of a point outside its axes' limits.

    Masking a finite value is the way to leave a gap on purpose. ``fill_between`` and ``hist`` drop invalid values
    before they make an artist, so those cannot be found here.
    """
    places = {"the figure": [*figure.texts, *figure.lines, *figure.patches, *figure.images, *figure.artists]}
    for number, axes in enumerate(figure.axes, start=1):
        title = f" ({axes.get_title()!r})" if axes.get_title() else ""
        places[f"axes {number}{title}"] = [
            artist
            for each in (axes, *axes.child_axes)
            for artist in (*each.lines, *each.patches, *each.collections, *each.images, *each.texts)
        ]

    found = []
    for place, artists in places.items():
        for artist in filter(Artist.get_visible, artists):
            # scatter and imshow hide invalid values under a mask.
            values = [np.asarray(np.ma.getdata(part), dtype=float) for part in _numbers(artist)]
            if any(np.isnan(part).any() for part in values):
                found.append(f"{place}: {_name(artist)} has a NaN")
            elif any(np.isinf(part).any() for part in values):
                found.append(f"{place}: {_name(artist)} has an infinity")
            elif isinstance(artist, Text) and _is_outside(artist):
                found.append(f"{place}: {_name(artist)} is placed outside the axes' limits")
    return found


def _numbers(artist: Artist) -> Iterator[ArrayLike]:
    """The coordinates, sizes and colour values of an artist, with dates and categories turned into numbers."""
    if isinstance(artist, Line2D):
        yield artist.convert_xunits(np.ma.getdata(artist.get_xdata()))
        yield artist.convert_yunits(np.ma.getdata(artist.get_ydata()))
    elif isinstance(artist, Rectangle):
        yield artist.get_bbox().get_points()
    elif isinstance(artist, Patch):
        yield artist.get_path().vertices
        yield artist.get_patch_transform().get_matrix()
    elif isinstance(artist, Text):
        yield artist.get_unitless_position()
        if isinstance(artist, Annotation):
            yield _anchor(artist)
    elif isinstance(artist, Collection):
        yield artist.get_offsets()
        yield from (path.vertices for path in artist.get_paths())
        if hasattr(artist, "get_sizes"):
            yield artist.get_sizes()
    if isinstance(artist, Collection | AxesImage | FigureImage) and artist.get_array() is not None:
        yield artist.get_array()


def _anchor(text: Text) -> tuple[float, float]:
    """The point that a text labels."""
    x, y = text.xy if isinstance(text, Annotation) else text.get_position()
    return text.convert_xunits(x), text.convert_yunits(y)


def _is_outside(text: Text) -> bool:
    """Only data coordinates count: text in other coordinates is put beside the axes on purpose."""
    if (axes := text.axes) is None:
        return False
    if not (text.xycoords == "data" if isinstance(text, Annotation) else text.get_transform() is axes.transData):
        return False
    limits = axes.get_xbound(), axes.get_ybound()
    return not all(low <= value <= high for value, (low, high) in zip(_anchor(text), limits, strict=True))


def _name(artist: Artist) -> str:
    label = artist.get_text() if isinstance(artist, Text) else str(artist.get_label() or "")
    if label and not label.startswith("_"):
        return f"{type(artist).__name__} {label!r}"
    if isinstance(artist, Rectangle):
        return f"Rectangle at ({artist.get_x()}, {artist.get_y()})"
    return type(artist).__name__
