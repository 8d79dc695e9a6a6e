"""``shardbook quantize``, and the options it shares with ``perplexity``."""

from typing import Annotated

import typer

from shardbook.cli.common import Json, MaxMemory, Overwrite, progress_bar, show

TEXT_HELP = 'Plain text, or JSON Lines that each have "text" or "input_ids".'

Samples = Annotated[int, typer.Option(metavar="N", help="The most windows of the text to use.")]
SequenceLength = Annotated[
    int | None, typer.Option(metavar="N", help="Tokens in a window. Default: 512, or the model's context if shorter.")
]
Tokenizer = Annotated[
    str | None, typer.Option(metavar="PATH", help="A tokenizer file or folder, in place of the checkpoint's own.")
]
Config = Annotated[
    str | None, typer.Option(metavar="FILE", help="A Hugging Face config.json, if the checkpoint has no architecture.")
]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Where to run. Default: a GPU if there is one.")]


def quantize(
    src: Annotated[str, typer.Argument(metavar="SRC", help="A Llama, Mistral or Qwen2 checkpoint of any format.")],
    dst: Annotated[str, typer.Argument(metavar="DST", help="The .qnemo to write.")],
    algorithm: Annotated[str, typer.Option(metavar="NAME", help="fp8, int8_sq, int4_awq or int8_wo.")],
    tp: Annotated[int, typer.Option(metavar="N", help="The tensor-parallel size to write.")] = 1,
    pp: Annotated[int, typer.Option(metavar="N", help="The pipeline-parallel size to write.")] = 1,
    calibration: Annotated[
        str | None, typer.Option(metavar="FILE", help=f"{TEXT_HELP} Only int8_wo can do without.")
    ] = None,
    samples: Samples = 64,
    sequence_length: SequenceLength = None,
    tokenizer: Tokenizer = None,
    config: Config = None,
    group_size: Annotated[
        int | None, typer.Option(metavar="N", help="How many INT4 weights share a scale. Default: 128.")
    ] = None,
    kv_cache: Annotated[str | None, typer.Option(metavar="fp8", help="Add scales for an FP8 KV cache.")] = None,
    rounding: Annotated[
        str, typer.Option(metavar="NAME", help="compensated, which is more accurate, or nearest, which is quicker.")
    ] = "compensated",
    dtype: Annotated[
        str | None,
        typer.Option(metavar="D", help="For unquantized tensors. Default: bfloat16 if the source is, else float16."),
    ] = None,
    device: Device = None,
    compress: Annotated[bool, typer.Option("--compress", help="Write a gzip tar, not a folder.")] = False,
    overwrite: Overwrite = False,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Calibrate a model on your text, and write it as a .qnemo for TensorRT-LLM."""
    from shardbook.tools.quantize.quantization import quantize

    with progress_bar("Quantizing layers") as progress:
        report = quantize(
            src,
            dst,
            algorithm=algorithm,
            tp=tp,
            pp=pp,
            calibration=calibration,
            samples=samples,
            sequence_length=sequence_length,
            tokenizer=tokenizer,
            config=config,
            group_size=group_size,
            kv_cache=kv_cache,
            rounding=rounding,
            dtype=dtype,
            device=device,
            compress=compress,
            overwrite=overwrite,
            max_memory=max_memory,
            progress=progress,
        )
    show(report, as_json)
