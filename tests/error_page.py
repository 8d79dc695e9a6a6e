"""Holds docs/reference/errors.md to what the real tools say."""

import contextlib
import re
import traceback
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs/reference/errors.md"


def assert_quoted(heading, message):
    """`message` must contain the ``text`` block under a heading of the page. There, ``...`` matches anything."""
    section = PAGE.read_text().partition(f"### {heading}\n")[2].partition("\n#")[0]
    quotes = re.findall(r"```text\n(.*?)```", section, re.DOTALL)
    assert quotes, f"The page quotes nothing under {heading!r}. The message is:\n{message}"
    patterns = [".*".join(map(re.escape, " ".join(quote.split()).split("..."))) for quote in quotes]
    said = " ".join(str(message).split())
    assert any(re.search(pattern, said) for pattern in patterns), f"Under {heading!r}, the page lacks:\n{message}"


@contextlib.contextmanager
def quoted(heading):
    """The block must raise what the page quotes under a heading."""
    with pytest.raises(BaseException) as caught:  # DCP's exception is not an Exception
        yield
    assert_quoted(heading, "".join(traceback.format_exception_only(caught.value)))
