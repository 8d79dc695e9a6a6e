"""Other programs depend on the public names: they are pinned, documented, and shown at work."""

import importlib
import inspect
import pkgutil
import runpy
from pathlib import Path

import pytest
import typer

from public_api import command_lines, documented, python_names
from shardbook.cli.main import app

TESTS = Path(__file__).resolve().parent
usage = runpy.run_path(TESTS.parent / "docs/_ext/usage.py")


def test_names_arguments_and_flags_are_the_promised_ones():
    """After adding one: python tests/public_api.py > tests/public_names.txt. Removing one breaks the promise."""
    assert sorted([*command_lines(), *python_names()]) == (TESTS / "public_names.txt").read_text().splitlines()


@pytest.mark.parametrize("module", ["shardbook", "shardbook.dist_checkpointing", "shardbook.training"])
def test_every_exported_name_is_in_the_api_reference(module):
    listed = [pkgutil.resolve_name(entry.name) for entry in documented()]
    module = importlib.import_module(module)
    assert [name for name in module.__all__ if getattr(module, name) not in listed] == []


def test_every_command_has_an_executed_example():
    commands = typer.main.get_command(app).commands
    assert [command for command in commands if not usage["pages_running"](command)] == []


def test_every_public_function_has_an_executed_example():
    things = {entry.name: pkgutil.resolve_name(entry.name) for entry in documented()}
    functions = {name: thing for name, thing in things.items() if inspect.isfunction(thing)}
    assert "shardbook.dist_checkpointing.save" in functions
    assert [name for name, function in functions.items() if not usage["pages_using"](function)] == []
