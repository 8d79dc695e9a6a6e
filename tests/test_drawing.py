import io
import sys
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex

from shardbook import CheckpointError
from shardbook.drawing import Layout, draw, rank_colour
from shardbook.geometry import Box


@pytest.fixture(autouse=True)
def off_screen():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def colours_at(figure, *points):
    """The colours of the rendered picture at (column, row) positions in the tensor."""
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())[::-1] / 255
    return [to_hex(pixels[int(y), int(x)]) for x, y in figure.axes[0].transData.transform(points)]


def test_each_box_is_where_it_belongs_in_its_ranks_colour():
    boxes = {0: Box((0, 0), (2, 6)), 3: [Box((2, 0), (2, 2)), Box((2, 4), (2, 2))]}
    figure = draw(Layout("w", (4, 6), boxes))
    top, left, gap, right = colours_at(figure, (5.5, 0.3), (0.2, 3.7), (3, 3), (5.8, 2.3))
    assert (top, left, right) == (rank_colour(0), rank_colour(3), rank_colour(3))
    assert gap not in map(rank_colour, range(8))
    assert [text.get_text() for text in figure.legends[0].texts] == ["rank 0", "rank 3"]


def test_replicated_box_shows_every_holder():
    figure = draw(Layout("w", (4, 6), [Box.whole((4, 6))] * 3))
    seen = colours_at(figure, *[(x, 0.4) for x in np.linspace(0.1, 5.9, 40)])
    assert {rank_colour(0), rank_colour(1), rank_colour(2)} <= set(seen)


def test_leading_axes_become_panels_with_their_values():
    values = torch.arange(8).reshape(2, 2, 2)
    figure = draw(Layout("w", (2, 2, 2), [Box((layer, 0, 0), (1, 2, 2)) for layer in (1, 0)], values))
    assert colours_at(figure, (0.1, 0.2), (4.0, 0.2)) == [rank_colour(1), rank_colour(0)]
    assert [text.get_text() for text in figure.axes[0].texts] == list("01234567")


@pytest.mark.parametrize("shape", [(), (0,), (5,), (0, 3), (0, 2, 2), (126, 128, 16384, 53248)])
def test_any_shape_draws_and_its_name_stays_text(shape):
    figure = draw(Layout("<b>$\\nope$\x1b[0m", shape, [Box.whole(shape)]))
    svg = io.BytesIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    assert "<b>$\\nope$\\x1b[0m" in ElementTree.fromstring(svg.getvalue()).itertext()


def test_missing_matplotlib_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(CheckpointError, match="pip install matplotlib"):
        draw(Layout("w", (1,), []))
