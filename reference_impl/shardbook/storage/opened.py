"""Note every file that some work opens, to tell later whether the same work would give the same result."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

#: For each path or URL, some text that differs once the file has been written again, or None if the storage gives none.
Versions = dict[str, str | None]
_opened: ContextVar[Versions | None] = ContextVar("opened", default=None)


@contextlib.contextmanager
def noting_files() -> Iterator[Versions]:
    before = _opened.set(versions := Versions())
    try:
        yield versions
    finally:
        _opened.reset(before)


def note_file(name: str, size: int, *dates: object) -> None:
    if (versions := _opened.get()) is not None:
        versions.setdefault(name, repr((size, *dates)) if dates else None)
