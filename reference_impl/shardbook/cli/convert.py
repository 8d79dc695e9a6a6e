"""``shardbook convert``."""

from typing import Annotated

import typer

from shardbook.cli.common import Json, MaxMemory, Overwrite, progress_bar, show, torchrun_team


def convert(
    src: Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint of any format, or a Hugging Face hub name.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help="torch_dist, zarr, nemo, ckpt, hf or safetensors.")],
    dst: Annotated[
        str | None, typer.Argument(metavar="[DST]", help="The output. By default, under $NRL_MEGATRON_CHECKPOINT_DIR.")
    ] = None,
    tp: Annotated[int | None, typer.Option(metavar="N", help="Tensor-parallel size of a .nemo's rank files.")] = None,
    pp: Annotated[int | None, typer.Option(metavar="N", help="Pipeline-parallel size of a .nemo's rank files.")] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="D", help="Cast the weights to bfloat16, float16, float32 or float64.")
    ] = None,
    no_optimizer: Annotated[bool, typer.Option("--no-optimizer", help="Leave the optimizer state out.")] = False,
    config: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A Hugging Face config.json, for what the checkpoint does not say."),
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="PATH", help="A tokenizer file or folder to pack.")] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The largest file of a Hugging Face folder; 5GB by default.")
    ] = None,
    overwrite: Overwrite = False,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Convert a checkpoint to another format, layout or dtype."""
    from shardbook.tools.convert.conversion import convert

    with torchrun_team() as team, progress_bar("Converting") as progress:
        report = convert(
            src,
            dst,
            to=to,
            tp=tp,
            pp=pp,
            dtype=dtype,
            no_optimizer=no_optimizer,
            config=config,
            tokenizer=tokenizer,
            max_shard_size=max_shard_size,
            overwrite=overwrite,
            max_memory=max_memory,
            progress=progress,
            team=team,
        )
    show(report, as_json)
