"""Which pages and gallery scripts use each public name and command, found by reading their executed code."""

import ast
import contextlib
import doctest
import functools
import json
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
FENCE = re.compile(r"^( *)(`{3,})\{?(python|testcode|pycon|doctest|console)\}?\n(.*?)^\1\2$", re.MULTILINE | re.DOTALL)
OPTIONS = re.compile(r"(?::[\w-]+:.*\n)*")


def pages_using(thing: Any) -> list[str]:
    """The documents whose visible, executed code names this function or class."""
    return [page for page, (things, _) in _uses().items() if any(thing is used for used in things)]


def pages_running(command: str) -> list[str]:
    """The documents that run ``shardbook <command>``."""
    return [page for page, (_, commands) in _uses().items() if command in commands]


@functools.cache
def _uses() -> dict[str, tuple[list[Any], list[str]]]:
    return {
        page: (list(_named_in(python)), re.findall(r"^\$ .*?\bshardbook (\w+)", shell, re.MULTILINE))
        for page, python, shell in _executed_code()
    }


def _executed_code() -> Iterator[tuple[str, str, str]]:
    """Each document's name, Python code and shell transcripts."""
    docs = ROOT / "docs"
    for file in sorted(docs.glob("guide/*.*")) + sorted(docs.glob("reference/*.md")):
        python, shell = [], []
        if file.suffix == ".ipynb":
            cells = ["".join(c["source"]) for c in json.loads(file.read_text())["cells"] if c["cell_type"] == "code"]
            python = [re.sub(r"(?m)^[!%].*", "", cell) for cell in cells]
        for _, _, kind, block in FENCE.findall(file.read_text()) if file.suffix == ".md" else []:
            block = textwrap.dedent(block)
            options = OPTIONS.match(block)[0]
            code = block.removeprefix(options)
            if kind in ("pycon", "doctest"):
                code = "".join(example.source for example in doctest.DocTestParser().get_examples(code))
            if ":hide:" not in options:
                (shell if kind == "console" else python).append(code)
        yield file.relative_to(docs).with_suffix("").as_posix(), "\n".join(python), "\n".join(shell)
    for file in sorted(ROOT.glob("gallery/*/*.py")):
        yield file.relative_to(ROOT).with_suffix("").as_posix(), file.read_text(), ""


def _named_in(code: str) -> Iterator[Any]:
    """The package's objects that the code names, under whatever alias. An import alone is not a use."""
    tree = list(ast.walk(ast.parse(code)))
    imported = {"shardbook": "shardbook"}
    for node in tree:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    for name in {ast.unparse(node) for node in tree if isinstance(node, ast.Name | ast.Attribute)}:
        first, dot, rest = name.partition(".")
        if imported.get(first, "").startswith("shardbook"):
            with contextlib.suppress(AttributeError, ImportError, ValueError):
                yield pkgutil.resolve_name(imported[first] + dot + rest)
