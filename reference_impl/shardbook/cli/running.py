"""How a command runs its tool and prints the result, in one process or under torchrun."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator
from inspect import signature
from typing import Any

from shardbook.errors import printable


def run(tool: Callable[..., Any], options: dict[str, Any], activity: str = "") -> Any:
    """Call `tool` with a command's `options` as keywords, then print its report and return it.

    A tool that can share its work is given the ranks that torchrun started. With an `activity`, a terminal shows a
    progress bar of that name.
    """
    keywords = dict(options)
    as_json = keywords.pop("as_json")
    with contextlib.ExitStack() as stack:
        if "team" in signature(tool).parameters:
            keywords["team"] = stack.enter_context(_torchrun_team())
        if activity and sys.stderr.isatty() and leads():
            keywords["progress"] = stack.enter_context(_progress_bar(activity))
        report = tool(**keywords)
    show(report, as_json)
    return report


def leads() -> bool:
    """Whether this process prints: it is alone, or rank 0 under torchrun."""
    return not _under_torchrun() or os.environ["RANK"] == "0"


def say(text: object = "", error: bool = False) -> None:
    """Print text that may come from a file."""
    if leads():
        print(printable(text, keep="\n"), file=sys.stderr if error else sys.stdout)


def show(report: Any, as_json: bool) -> None:
    """Print a report: a dataclass whose ``str`` is its text form."""
    say(json.dumps(dataclasses.asdict(report), indent=2, default=str) if as_json else report)


def _under_torchrun() -> bool:
    return {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= set(os.environ) and os.environ.get("WORLD_SIZE", "1") != "1"


@contextlib.contextmanager
def _progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextlib.contextmanager
def _torchrun_team() -> Iterator[Any]:
    """The ranks that torchrun started, or this process alone."""
    import torch.distributed as dist

    from shardbook.team import Team

    if not _under_torchrun() or dist.is_initialized():
        yield Team()
        return
    dist.init_process_group("gloo")
    try:
        yield Team.current()
    finally:
        dist.destroy_process_group()
