"""``shardbook inspect``."""

from typing import Annotated

import typer

from shardbook.cli.common import Json, show


def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A checkpoint of any format.")],
    tensors: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Only the tensors whose names contain this. * and ? are wildcards."),
    ] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the sharding into a .png, .svg or .pdf file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a checkpoint's format, step, tensors and sharding, from its metadata alone."""
    from shardbook.tools.inspect import inspect

    show(inspect(path, tensors=tensors, plot=plot), as_json)
