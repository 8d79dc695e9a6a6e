"""What all the commands share. Each tool's tests cover its own command."""

import inspect
import re
import subprocess
import sys

import pytest
import typer

import shardbook
from damage import command
from shardbook.cli.main import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_a_keyword_of_the_function_of_the_same_name(name):
    options = {parameter.name for parameter in COMMANDS[name].params} - {"as_json", "no_normalize"}
    assert options <= set(inspect.signature(getattr(shardbook, name)).parameters)


@pytest.mark.parametrize(("flags", "expected"), [((), {}), (("--no-normalize",), {"normalize": False})])
def test_normalize_is_passed_only_when_it_is_switched_off(flags, expected, monkeypatch, capsys):
    passed = {}
    monkeypatch.setitem(vars(shardbook), "average", lambda **keywords: passed.update(keywords))
    assert command(capsys, "average", "a", "b", "--weights", 2, -1, *flags)[0] == 0
    assert passed["weights"] == [2, -1]
    assert {name: value for name, value in passed.items() if "normalize" in name} == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_the_usage_line_marks_optional_and_repeated_arguments_once(name, capsys):
    usage = command(capsys, name, "--help")[1].splitlines()[0]
    assert usage.startswith("Usage:") and not re.search(r"\[\[|\.\.\.\W*\.\.\.", usage)


def test_help_does_not_wait_for_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "shardbook", "convert", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--max-shard-size" in done.stdout and "typer" in imported and "torch" not in imported
