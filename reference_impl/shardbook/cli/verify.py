"""``shardbook verify``."""

from typing import Annotated

import typer

from shardbook.cli.common import FINDING, Json, MaxMemory, progress_bar, show, torchrun_team


def verify(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A checkpoint of any format.")],
    quick: Annotated[bool, typer.Option("--quick", help="Check sizes only. This misses flipped bits.")] = False,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Check that a checkpoint is complete and undamaged. Exits with 1 if it is not."""
    from shardbook.tools.verify.verification import verify

    with torchrun_team() as team, progress_bar("Verifying") as progress:
        report = verify(path, quick=quick, max_memory=max_memory, progress=progress, team=team)
    show(report, as_json)
    raise typer.Exit(0 if report.ok else FINDING)
