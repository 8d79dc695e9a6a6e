"""Sizes and tables, as people type and read them."""

import re
import shlex
from collections.abc import Iterable, Sequence

from shardbook.errors import CheckpointError, printable


def parse_size(size: str | int) -> int:
    """Bytes in ``256MiB``, ``5 GB`` or ``4096``. ``MB`` counts in thousands and ``MiB`` in 1024s."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match:
        number, prefix, binary = match.groups()
        total = int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
        if total > 0:
            return total
    raise CheckpointError(f"Expected a size such as 256MiB or 5GB, found {size!r}.")


def format_size(size: float) -> str:
    """``1.5 GiB``."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def count(number: int, noun: str) -> str:
    """``1 tensor``, ``2 tensors``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_table(rows: Iterable[Sequence[object]]) -> str:
    """Rows in aligned columns, with control characters spelled out."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def command_lines(words: Sequence[str], width: int = 80) -> list[str]:
    """Flags as a shell needs them quoted, in lines that keep each flag with its value."""
    lines = [""]
    for flag in re.split(r" (?=--)", shlex.join(words)):
        lines[-1:] = [lines[-1], flag] if len(lines[-1]) + len(flag) >= width else [f"{lines[-1]} {flag}".lstrip()]
    return [f"{line} \\" for line in lines[:-1]] + lines[-1:]
