"""What all the commands share. Each tool's tests cover its own command."""

import inspect
import subprocess
import sys

import pytest
import typer

import shardbook
from shardbook.cli.main import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_a_keyword_of_the_function_of_the_same_name(name):
    options = {parameter.name for parameter in COMMANDS[name].params} - {"as_json"}
    assert options <= set(inspect.signature(getattr(shardbook, name)).parameters)


def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "shardbook", "convert", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--max-shard-size" in done.stdout and "typer" in imported and "torch" not in imported
