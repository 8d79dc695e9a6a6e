"""The ``shardbook`` command. Each subcommand is the function of its name in the module of its name."""

import gc
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

import typer

from shardbook.cli.common import BAD_INPUT, say
from shardbook.errors import CheckpointError, CheckpointWarning, describe_os_error
from shardbook.gc_pause import without_collections

COMMANDS = ("inspect", "verify", "diff", "convert", "average", "quantize", "perplexity", "join", "latest", "prune")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def shardbook() -> None:
    """Open, check, convert and reshard the checkpoints of large models, on any CPU."""


for name in COMMANDS:
    module = importlib.import_module(f"shardbook.cli.{name}")
    app.command(name, **getattr(module, "SETTINGS", {}))(getattr(module, name))


@without_collections()
def _import_torch_quickly() -> None:
    """A quarter of a short command's time would go on searching PyTorch's modules for garbage."""
    importlib.import_module("torch")
    gc.freeze()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit with its status. A refusal is one message, with no traceback."""
    if arguments is None and len(sys.argv) > 2 and "--help" not in sys.argv:
        _import_torch_quickly()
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
