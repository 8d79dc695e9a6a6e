"""The check that fails the site's build on a figure that leaves a value out."""

import json
import runpy
from datetime import date
from math import inf, nan
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Polygon

from shardbook.drawing import Layout, draw_on

INLINE = "%matplotlib inline"
DOCS = Path(__file__).resolve().parents[2] / "docs"
faults = runpy.run_path(str(DOCS / "_ext/figure_checks.py"))["faults"]

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")

PLOTS = {
    "line y": lambda axes, value: axes.plot([0, 1, 2], [0, value, 1]),
    "line x": lambda axes, value: axes.plot([0, value], [0, 1]),
    "line of a tensor": lambda axes, value: axes.plot(torch.tensor([0, value])),
    "masked line": lambda axes, value: axes.plot(np.ma.masked_invalid([0, value])),
    "bar": lambda axes, value: axes.bar(["a", "b"], [1, value]),
    "horizontal bar": lambda axes, value: axes.barh([0, 1], [1, value]),
    "polygon": lambda axes, value: axes.add_artist(Polygon([(0, 0), (1, value), (1, 0)])),
    "circle": lambda axes, value: axes.add_artist(Circle((0, 0), value)),
    "scatter position": lambda axes, value: axes.scatter([0, 1], [0, value]),
    "scatter colour": lambda axes, value: axes.scatter([0, 1], [0, 1], c=[0, value]),
    "scatter size": lambda axes, value: axes.scatter([0, 1], [0, 1], s=[1, value]),
    "broken bar": lambda axes, value: axes.broken_barh([(0, 1), (2, value)], (0, 1)),
    "error bar": lambda axes, value: axes.errorbar([0, 1], [0, 1], yerr=[1, abs(value)]),
    "mesh": lambda axes, value: axes.pcolormesh([[0, value]]),
    "image": lambda axes, value: axes.imshow([[0, value]]),
    "text": lambda axes, value: axes.text(0, value, "a"),
    "annotated point": lambda axes, value: axes.annotate("a", (0, value), (0, 0)),
    "annotation's text": lambda axes, value: axes.annotate("a", (0, 0), (0, value)),
    "figure's text": lambda axes, value: axes.figure.text(0, value, "a"),
    "inset": lambda axes, value: axes.inset_axes((0, 0, 0.5, 0.5)).plot([0, value]),
}


@pytest.fixture
def axes():
    return Figure().subplots()


@pytest.mark.parametrize("kind", PLOTS)
def test_finite_values_pass(axes, kind):
    PLOTS[kind](axes, 0.5)
    assert faults(axes.figure) == []


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize("kind", PLOTS)
def test_other_values_are_found(axes, kind, value):
    PLOTS[kind](axes, value)
    (fault,) = faults(axes.figure)
    assert fault.endswith(("has a NaN", "has an infinity"))


def test_each_fault_is_named_with_its_place():
    figure = Figure()
    left, right = figure.subplots(1, 2)
    left.plot([0, inf], label="loss")
    right.bar([30], [nan], width=1)
    right.set_title("Bits")
    assert faults(figure) == [
        "axes 1: Line2D 'loss' has an infinity",
        "axes 2 ('Bits'): Rectangle at (29.5, 0) has a NaN",
    ]


@pytest.mark.parametrize("point", [(0.5, 2), (-1, 0.5)])
def test_labels_outside_the_limits(axes, point):
    axes.set(xlim=(0, 1), ylim=(1, 0))
    axes.annotate("inside", (0.5, 1), (3, 3))
    axes.annotate("lost", point)
    axes.text(*point, "astray")
    axes.annotate("beside", point, xycoords="axes fraction")
    axes.text(*point, "beside", transform=axes.transAxes)
    assert faults(axes.figure) == [
        "axes 1: Annotation 'lost' is placed outside the axes' limits",
        "axes 1: Text 'astray' is placed outside the axes' limits",
    ]


def test_gaps_on_purpose_dates_and_categories_pass():
    figure = Figure()
    masked, dated, named, layout = figure.subplots(1, 4)
    masked.plot(np.ma.masked_equal([0, 1, 2], 1))
    masked.imshow(np.ma.masked_equal([[0, 1]], 1))
    masked.plot([nan], visible=False)
    dated.plot([date(2020, 1, 1), date(2020, 1, 2)], [0, 1])
    named.plot(["a", "b"], [0, 1])
    named.annotate("top", ("b", 1))
    named.bar_label(named.bar(["a", "b"], [1, 2]))
    draw_on(layout, Layout("A gap", (2, 2), [((0, 0), (1, 2))], torch.arange(4).reshape(2, 2)))
    assert faults(figure) == []


@pytest.mark.parametrize("notebook", sorted(DOCS.glob("guide/*.ipynb")), ids=lambda path: path.stem)
def test_the_figures_of_notebooks(notebook):
    """The build runs a notebook in a kernel of its own, and never sees its figures."""
    cells = json.loads(notebook.read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert INLINE in code, "the kernel inherits the build's MPLBACKEND=agg, and would show no figure"
    plt.switch_backend("agg")
    plt.close("all")
    try:
        exec(code.replace(INLINE, ""), {"__name__": "__main__"})
        assert plt.get_fignums()
        assert [fault for number in plt.get_fignums() for fault in faults(plt.figure(number))] == []
    finally:
        plt.close("all")
