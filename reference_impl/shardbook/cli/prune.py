"""``shardbook prune``."""

from typing import Annotated

import typer

from shardbook.cli.common import Json, show
from shardbook.cli.latest import Quick, RunFolder


def prune(
    directory: RunFolder,
    keep: Annotated[int, typer.Option(metavar="N", help="How many of the newest good checkpoints to keep.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")] = False,
    quick: Quick = False,
    as_json: Json = False,
) -> None:
    """Remove a run's old saves, but never the last good one, the best, one being written, or anything unknown."""
    from shardbook.tools.runs.pruning import prune

    show(prune(directory, keep=keep, dry_run=dry_run, quick=quick), as_json)
