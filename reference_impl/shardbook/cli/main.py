"""The ``shardbook`` command. Each subcommand is the function of its name in the module of its name."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

import typer

from shardbook.cli.common import BAD_INPUT, say
from shardbook.errors import CheckpointError, CheckpointWarning, describe_os_error

COMMANDS = ("inspect", "verify", "diff", "convert", "average", "quantize", "perplexity", "join", "latest", "prune")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def shardbook() -> None:
    """Open, check, convert and reshard the checkpoints of large models, on any CPU."""


for name in COMMANDS:
    module = importlib.import_module(f"shardbook.cli.{name}")
    app.command(name, **getattr(module, "SETTINGS", {}))(getattr(module, name))


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit with its status. A refusal is one message, with no traceback."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", CheckpointWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", error=True)
        try:
            app(arguments, prog_name="shardbook")
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (CheckpointError, OSError) as error:
            say(f"error: {describe_os_error(error) if isinstance(error, OSError) else error}", error=True)
            sys.exit(BAD_INPUT)
