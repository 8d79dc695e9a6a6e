"""``shardbook average``."""

import re
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shardbook.cli.common import Json, MaxMemory, Overwrite, progress_bar, show, torchrun_team

_LIST_OPTIONS = ("--steps", "--weights")
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"


class _TakesLists(TyperCommand):
    """Reads ``--steps 2 4 6``, as NeMo's script does, and ``--steps 2,4,6`` as one ``--steps`` for each number."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled_out: list[str] = []
        option = None
        for argument in args:
            name, equals, value = argument.partition("=")
            for word in (name, value) if equals and name in _LIST_OPTIONS else (argument,):
                if option and re.fullmatch(f"{_NUMBER}(,{_NUMBER})*,?", word, re.IGNORECASE):
                    if spelled_out[-1] == option:
                        spelled_out.pop()
                    spelled_out += [f"{option}={number}" for number in word.split(",") if number]
                else:
                    option = word if word in _LIST_OPTIONS else None
                    spelled_out.append(word)
        return super().parse_args(ctx, spelled_out)


SETTINGS = {"cls": _TakesLists}


def average(
    sources: Annotated[
        list[str] | None, typer.Argument(metavar="[SRC]...", help="Checkpoints of one model, in any formats.")
    ] = None,
    output: Annotated[str | None, typer.Option("-o", "--output", metavar="DST", help="Where to write.")] = None,
    checkpoint_dir: Annotated[
        str | None,
        typer.Option("--checkpoint_dir", "--checkpoint-dir", metavar="DIR", help="Average a run's checkpoints."),
    ] = None,
    name_prefix: Annotated[
        str | None,
        typer.Option("--name_prefix", "--name-prefix", metavar="NAME", help="Write DIR/NAME-averaged."),
    ] = None,
    steps: Annotated[list[int] | None, typer.Option(metavar="N ...", help="Use these steps of the run.")] = None,
    last: Annotated[int | None, typer.Option(metavar="N", help="Use the newest N steps of the run.")] = None,
    weights: Annotated[
        list[float] | None, typer.Option(metavar="W ...", help="One weight for each input, in order.")
    ] = None,
    decay: Annotated[
        float | None, typer.Option(metavar="X", help="Weigh each input X times as much as the next newer one.")
    ] = None,
    to: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="The format to write, if not the newest input's.")
    ] = None,
    no_optimizer: Annotated[bool, typer.Option("--no-optimizer", help="Leave optimizer state out.")] = False,
    overwrite: Overwrite = False,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Average the weights of several checkpoints, summing in float64 and rounding once."""
    from shardbook.tools.average.averaging import average

    with torchrun_team() as team, progress_bar("Averaging") as progress:
        report = average(
            sources or (),
            output,
            checkpoint_dir=checkpoint_dir,
            name_prefix=name_prefix,
            steps=steps,
            last=last,
            weights=weights,
            decay=decay,
            to=to,
            no_optimizer=no_optimizer,
            overwrite=overwrite,
            max_memory=max_memory,
            progress=progress,
            team=team,
        )
    show(report, as_json)
