"""Marks up each line of a code block, so that the style sheet can fit or wrap it and the copy button can skip it."""

import html
import re
from collections.abc import Iterator
from typing import Any

from pygments.formatters.html import HtmlFormatter
from sphinx.application import Sphinx
from sphinx.highlighting import PygmentsBridge

#: A block has room for the usual number of columns. Its type shrinks to fit up to the most, and longer lines wrap.
USUAL_COLUMNS, MOST_COLUMNS = 100, 110
FLAG = re.compile(r"(?<![\w-])--?[a-z][\w-]*")
#: Pygments' classes for output, and for the parts of a traceback.
PRINTED = re.compile(r'<span class="(go|gt|gr|x)">')


class LineFormatter(HtmlFormatter):
    def wrap(self, source: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        lines = [markup.removesuffix("\n") for _, markup in source]
        texts = [html.unescape(re.sub("<.*?>", "", markup)) for markup in lines]
        columns = max([USUAL_COLUMNS, *(len(text) for text in texts if len(text) <= MOST_COLUMNS)])
        self.cssstyles = f"--columns: {columns}"
        return super().wrap((1, _line(markup, text)) for markup, text in zip(lines, texts, strict=True))


def _line(markup: str, text: str) -> str:
    indent = len(text) - len(text.lstrip())
    style = f' style="--indent: {indent}"' if indent else ""
    markup = _mark_flags(markup)
    if PRINTED.match(markup):  # the line break goes inside, to be left out of a copy with its line
        return f'<span class="printed"><span class="line"{style}>{markup}</span>\n</span>'
    return f'<span class="line"{style}>{markup}</span>\n'


def mark_inline_flags(app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: Any) -> None:
    if "body" in context:
        context["body"] = re.sub(r'<span class="pre">[^<]*', lambda word: _mark_flags(word[0]), context["body"])


def _mark_flags(markup: str) -> str:
    """A browser would otherwise break a line after one of a flag's dashes."""
    return FLAG.sub(r'<span class="flag">\g<0></span>', markup)


def setup(app: Sphinx) -> dict[str, Any]:
    PygmentsBridge.html_formatter = LineFormatter
    app.connect("html-page-context", mark_inline_flags)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
