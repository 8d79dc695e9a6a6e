"""Rules that the guide's sources must keep, checked without building it."""

import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

from shardbook.cli.main import COMMANDS

ROOT = Path(__file__).resolve().parents[2]
usage = runpy.run_path(ROOT / "docs/_ext/usage.py")
SOURCE_LINK = re.compile(
    r"https?://(?:(?:www\.)?(?:github\.com|gitlab\.com|huggingface\.co)/\S+?/(?:blob|tree|raw|blame|resolve)"
    r"|raw\.githubusercontent\.com/[^/\s]+/[^/\s]+)/([^/\s)>]+)"
)
TAG_OR_COMMIT = re.compile(r"[0-9a-f]{7,40}|([a-z]+_)?v?\d+(\.\d+)+[\w.]*")


def unpinned_links(text):
    return [link[0] for link in SOURCE_LINK.finditer(text) if not TAG_OR_COMMIT.fullmatch(link[1])]


@pytest.mark.parametrize(
    ("link", "pinned"),
    [
        ("https://github.com/NVIDIA/Megatron-LM/blob/core_v0.12.3/setup.py", True),
        ("https://github.com/pytorch/pytorch/tree/v2.13.0/torch", True),
        ("https://github.com/NVIDIA/NeMo/blob/9c138a4/setup.py", True),
        ("https://github.com/NVIDIA/NeMo/issues/1", True),
        ("https://github.com/NVIDIA/NeMo/blob/main/setup.py", False),
        ("https://github.com/NVIDIA/Megatron-LM/tree/core_r0.8.0", False),  # a release branch
        ("https://raw.githubusercontent.com/pytorch/pytorch/master/setup.py", False),
    ],
)
def test_what_counts_as_pinned(link, pinned):
    assert (unpinned_links(f"see [this]({link}).") == []) == pinned


def test_links_into_other_projects_source_are_pinned():
    files = [file for folder in ("docs", "gallery", "reference_impl") for file in (ROOT / folder).rglob("*")]
    texts = [file for file in [ROOT / "README.md", *files] if file.suffix in (".md", ".rst", ".py", ".ipynb")]
    assert [(file, links) for file in texts if (links := unpinned_links(file.read_text()))] == []


def test_every_command_has_an_executed_example():
    assert [command for command in COMMANDS if not usage["pages_running"](command)] == []


def documented(kinds):
    """The full names that the API page lists with these autodoc directives."""
    page = (ROOT / "docs/reference/api.md").read_text()
    for directive, name in re.findall(r"^\.\. (\w+):: ([\w.]+)", page, re.MULTILINE):
        if directive.endswith("module"):
            module = name
        elif directive in kinds:
            yield f"{module}.{name}"


@pytest.mark.parametrize("module", ["shardbook", "shardbook.dist_checkpointing", "shardbook.training"])
def test_every_exported_name_is_in_the_api_reference(module):
    listed = [pkgutil.resolve_name(name) for name in documented(["autofunction", "autoclass", "autoexception"])]
    module = importlib.import_module(module)
    assert [name for name in module.__all__ if getattr(module, name) not in listed] == []


def test_every_public_function_has_an_executed_example():
    functions = list(documented(["autofunction"]))
    assert "shardbook.dist_checkpointing.save" in functions
    assert [name for name in functions if not usage["pages_using"](pkgutil.resolve_name(name))] == []


def test_readme_setup_commands_are_the_tested_ones():
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    install, docs, tests = (line.partition("#")[0].strip() for block in blocks for line in block.splitlines())
    ci = (ROOT / ".ci/run").read_text()
    assert f"\n{tests} " in ci
    assert docs == tests.replace("-s tests", "-s docs") and "nox -s docs" in ci
    assert install == 'pip install -c constraints.txt ".[plot]"'
