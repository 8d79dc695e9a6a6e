"""Additions to gallery pages: the ranks and backend that produced each one, and sharp figures that have alt text."""

import ast
import logging
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.logging import getLogger
from sphinx_gallery.scrapers import matplotlib_scraper

from figure_checks import faults

logger = getLogger(__name__)


class Launches(logging.Handler):
    """Collects what ``shardbook.launch`` logs: for each script, the world sizes that ran on each backend."""

    def __init__(self) -> None:
        super().__init__()
        self.by_script: dict[str, dict[str, set[int]]] = {}
        self.current: dict[str, set[int]] = defaultdict(set)

    def emit(self, record: logging.LogRecord) -> None:
        world_size, backend = record.args
        self.current[backend].add(world_size)


launches = Launches()


def basics_first(script: str) -> tuple[bool, str]:
    """The order within a section."""
    return Path(script).stem not in ("plot_reshard", "plot_resume_on_another_layout", "plot_averaging"), script


def start_script(gallery_conf: dict[str, Any], script: str | None) -> None:
    launches.current = launches.by_script[Path(script or "").stem] = defaultdict(set)


def scrape_figures(block: Any, block_vars: dict[str, Any], gallery_conf: dict[str, Any]) -> str:
    """sphinx-gallery makes alt text from a figure's titles, so a figure must have one. It must also be sound."""
    for figure in map(plt.figure, plt.get_fignums()):
        titles = [axes.get_title(side) for axes in figure.axes for side in ("left", "center", "right")]
        if not (figure.get_suptitle() or any(titles)):
            logger.warning("%s: give each figure a title, which is its alt text", block_vars["src_file"])
        for fault in faults(figure):
            logger.warning("%s: %s", block_vars["src_file"], fault)
    return matplotlib_scraper(block, block_vars, gallery_conf, dpi=160, bbox_inches="tight")


def describe(runs: dict[str, set[int]]) -> str:
    if not runs:
        return "in one process, with no process group"
    phrases = []
    for backend, sizes in runs.items():
        *others, last = map(str, sorted(sizes))
        count = f"{', '.join(others)} and {last}" if others else last
        ranks = "rank" if sizes == {1} else "ranks"
        phrases.append(f"on {count} {ranks} with ``{backend}``, on {'GPUs' if 'nccl' in backend else 'the CPU'}")
    return " and ".join(phrases)


def add_note(app: Sphinx, docname: str, source: list[str]) -> None:
    runs = launches.by_script.get(Path(docname).name)
    if docname.startswith("gallery/") and runs is not None:
        note = f"This page was produced {describe(runs)}."
        footer = ".. _sphx_glr_download_"
        source[0] = source[0].replace(footer, f".. rst-class:: produced-by\n\n{note}\n\n{footer}", 1)


def describe_images(app: Sphinx, doctree: nodes.document) -> None:
    """Neither sphinx-gallery's thumbnails nor nbsphinx's figures come with alt text."""
    for image in doctree.findall(nodes.image):
        if thumbnail := re.search(r"sphx_glr_(\w+)_thumb", image["uri"]):
            script = next(app.srcdir.glob(f"gallery/**/{thumbnail[1]}.py"))
            title = (ast.get_docstring(ast.parse(script.read_text())) or "").partition("\n")[0]
            image["alt"] = f"The first figure of “{title}”"
        elif app.env.doc2path(app.env.docname).suffix == ".ipynb":
            section = image.parent
            while not isinstance(section, nodes.section):
                section = section.parent
            image["alt"] = f"The figure of the step “{section[0].astext()}”"


def setup(app: Sphinx) -> dict[str, Any]:
    launch_log = logging.getLogger("shardbook.launch")
    launch_log.setLevel(logging.INFO)
    launch_log.addHandler(launches)
    launch_log.propagate = False
    app.connect("source-read", add_note)
    app.connect("doctree-read", describe_images)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
