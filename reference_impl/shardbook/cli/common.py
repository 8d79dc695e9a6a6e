"""What the commands share. Nothing here, or at the top of a command's module, may import torch."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from shardbook.errors import printable

FINDING, BAD_INPUT, NONE_USABLE = 1, 2, 3

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the checkpoint that is there. Other files stay.")]
MaxMemory = Annotated[str, typer.Option(metavar="SIZE", help="The most memory to use for tensor data.")]


def leads() -> bool:
    """Whether this process prints: it is alone, or rank 0 under torchrun."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def under_torchrun() -> bool:
    return {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= set(os.environ) and os.environ.get("WORLD_SIZE", "1") != "1"


def say(text: object = "", error: bool = False) -> None:
    """Print text that may come from a file."""
    if leads():
        print(printable(text, keep="\n"), file=sys.stderr if error else sys.stdout)


def show(report: Any, as_json: bool) -> None:
    """Print a report: a dataclass whose ``str`` is its text form."""
    say(json.dumps(dataclasses.asdict(report), indent=2, default=str) if as_json else report)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A ``progress(done, total)`` callback that draws a bar, or None when there is no terminal to draw on."""
    if not (sys.stderr.isatty() and leads()):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextlib.contextmanager
def torchrun_team() -> Iterator[Any]:
    """The ranks that torchrun started, or this process alone."""
    import torch.distributed as dist

    from shardbook.team import Team

    if not under_torchrun() or dist.is_initialized():
        yield Team()
        return
    dist.init_process_group("gloo")
    try:
        yield Team.current()
    finally:
        dist.destroy_process_group()
