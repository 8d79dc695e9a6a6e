"""``shardbook diff``."""

from typing import Annotated

import typer

from shardbook.cli.common import FINDING, Json, MaxMemory, progress_bar, say, show, torchrun_team
from shardbook.errors import DamagedCheckpointError


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint of any format.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, in any format and layout.")],
    atol: Annotated[float, typer.Option(metavar="X", help="Accept values that differ by this much.")] = 0,
    rtol: Annotated[float, typer.Option(metavar="X", help="Accept this fraction of B's value on top of --atol.")] = 0,
    no_optimizer: Annotated[bool, typer.Option("--no-optimizer", help="Leave optimizer state out.")] = False,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="A Hugging Face config.json, for a side that has no config.")
    ] = None,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Compare two checkpoints, across formats and layouts. Exits with 1 if they differ."""
    from shardbook.tools.diff import diff

    try:
        with torchrun_team() as team, progress_bar("Comparing") as progress:
            report = diff(
                a,
                b,
                atol=atol,
                rtol=rtol,
                no_optimizer=no_optimizer,
                config=config,
                max_memory=max_memory,
                progress=progress,
                team=team,
            )
    except DamagedCheckpointError as error:
        say(f"error: {error}", error=True)
        raise typer.Exit(FINDING) from None
    show(report, as_json)
    raise typer.Exit(0 if report.equal else FINDING)
