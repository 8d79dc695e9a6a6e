"""``shardbook perplexity``."""

from typing import Annotated

import typer

from shardbook.cli.common import Json, progress_bar, show
from shardbook.cli.quantize import TEXT_HELP, Config, Device, Samples, SequenceLength, Tokenizer


def perplexity(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A .qnemo, or any Llama, Mistral or Qwen2 checkpoint.")],
    text: Annotated[str, typer.Option(metavar="FILE", help=TEXT_HELP)],
    baseline: Annotated[
        str | None, typer.Option(metavar="PATH", help="A checkpoint to compare with, such as the source of PATH.")
    ] = None,
    samples: Samples = 64,
    sequence_length: SequenceLength = None,
    tokenizer: Tokenizer = None,
    config: Config = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Measure how well a model predicts a text, with a .qnemo's activations quantized as at run time."""
    from shardbook.tools.quantize.perplexity import perplexity

    with progress_bar("Running layers") as progress:
        report = perplexity(
            path,
            text=text,
            baseline=baseline,
            samples=samples,
            sequence_length=sequence_length,
            tokenizer=tokenizer,
            config=config,
            device=device,
            progress=progress,
        )
    show(report, as_json)
