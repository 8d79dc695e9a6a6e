"""Keeps old addresses working. ``docs/moved.toml`` says where each page or section went."""

import functools
import json
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import urldefrag

from sphinx.application import Sphinx

#: A server never sees the part of an address after ``#``, so the page itself must look at it.
FORWARD = """
{
  const moved = %s;
  const forward = () => {
    const address = moved[location.hash.slice(1)] ?? moved[""];
    if (address) location.replace(address);
  };
  addEventListener("hashchange", forward);
  forward();
}
"""


@functools.cache
def moves(app: Sphinx) -> dict[str, dict[str, str]]:
    """For each old page, the address to go to from each of its sections. The page as a whole has the key ``""``."""
    file = app.srcdir / "moved.toml"
    by_page: dict[str, dict[str, str]] = defaultdict(dict)
    for old, new in (tomllib.loads(file.read_text()) if file.exists() else {}).items():
        page, section = urldefrag(old)
        new_page, new_section = urldefrag(new)
        by_page[page][section] = f"{app.builder.get_relative_uri(page, new_page)}#{new_section}"
    return by_page


def stand_ins(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    for page, addresses in moves(app).items():
        if "" in addresses:
            body = f'<h1>Moved</h1><p>This is now part of <a href="{addresses[""]}">another page</a>.</p>'
            yield page, {"title": "Moved", "body": body}, "page.html"


def add_script(app: Sphinx, page: str, *_: Any) -> None:
    if addresses := moves(app).get(page):
        app.add_js_file(None, body=FORWARD % json.dumps(addresses))


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("html-collect-pages", stand_ins)
    app.connect("html-page-context", add_script)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
