"""``shardbook join``."""

from typing import Annotated

import typer

from shardbook.cli.common import Json, MaxMemory, Overwrite, leads, progress_bar, show


def join(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Each node's part of one checkpoint.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="DST", help="The folder to write. Without it, only check.")
    ] = None,
    overwrite: Overwrite = False,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Put together the shards that several nodes saved to their own disks."""
    from shardbook.tools.join import join

    if leads():
        with progress_bar("Joining") as progress:
            report = join(folders, output, overwrite=overwrite, max_memory=max_memory, progress=progress)
        show(report, as_json)
