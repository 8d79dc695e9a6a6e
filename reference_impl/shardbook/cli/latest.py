"""``shardbook latest``."""

from typing import Annotated

import typer

from shardbook.cli.common import FINDING, NONE_USABLE, Json, say, show

RunFolder = Annotated[str, typer.Argument(metavar="DIR", help="The folder that a run saves its checkpoints in.")]
Quick = Annotated[bool, typer.Option("--quick", help="Trust a checkpoint whose files all have their full size.")]


def latest(directory: RunFolder, quick: Quick = False, as_json: Json = False) -> None:
    """Print the path of the newest checkpoint that is safe to resume from.

    Exits with 1 if nothing in the folder looks like a save, and with 3 if something does but none is usable.
    """
    from shardbook.tools.runs.latest import NoUsableCheckpointError, latest

    try:
        report = latest(directory, quick=quick)
        status = 0 if report.path else FINDING
    except NoUsableCheckpointError as error:
        report, status = error.report, NONE_USABLE
    if as_json:
        show(report, as_json)
    else:
        for line in report.explanation():
            say(line, error=True)
        if report.path:
            say(report.path)
    raise typer.Exit(status)
