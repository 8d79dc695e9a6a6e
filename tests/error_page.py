"""Holds docs/reference/errors.md to what the real tools say."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/reference/errors.md"


def assert_quoted(heading, message):
    """`message` must contain one of the ``text`` blocks under a heading of the page. There, ``...`` matches anything."""
    section = PAGE.read_text().partition(f"### {heading}\n")[2].partition("\n#")[0]
    quotes = re.findall(r"```text\n(.*?)```", section, re.DOTALL)
    assert quotes, f"The page quotes nothing under {heading!r}. The message is:\n{message}"
    patterns = [".*".join(map(re.escape, " ".join(quote.split()).split("..."))) for quote in quotes]
    said = " ".join(str(message).split())
    assert any(re.search(pattern, said) for pattern in patterns), f"Under {heading!r}, the page lacks:\n{message}"
