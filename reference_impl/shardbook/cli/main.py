"""The ``shardbook`` command. Each subcommand passes its options, by name, to the package's function of the same name.

Nothing here imports torch until a command runs, so that ``--help`` is quick.
"""

import gc
import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import shardbook
from shardbook.cli.running import leads, run, say, show
from shardbook.errors import CheckpointError, CheckpointWarning, DamagedCheckpointError, describe_os_error
from shardbook.gc_pause import without_collections

FINDING, BAD_INPUT, NONE_USABLE = 1, 2, 3

app = typer.Typer(
    help="Open, check, convert and reshard the checkpoints of large models, on any CPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help)


def option(metavar: str, help: str, *spellings: str) -> Any:
    return typer.Option(*spellings, metavar=metavar, help=help)


def flag(spelling: str, help: str) -> Any:
    return typer.Option(spelling, help=help)


Json = Annotated[bool, flag("--json", "Print the report as JSON.")]
Overwrite = Annotated[bool, flag("--overwrite", "Replace the checkpoint that is there. Other files stay.")]
NoOptimizer = Annotated[bool, flag("--no-optimizer", "Leave optimizer state out.")]
MaxMemory = Annotated[str, option("SIZE", "The most memory to use for tensor data.")]
Family = Annotated[str | None, option("FILE.py", "Run this file, and use the model families that it defines.")]
AnyCheckpoint = Annotated[str, argument("PATH", "A checkpoint of any format.")]


@app.command()
def inspect(
    path: AnyCheckpoint,
    tensors: Annotated[
        str | None, option("TEXT", "Only the tensors whose names contain this. * and ? are wildcards.")
    ] = None,
    plot: Annotated[str | None, option("FILE", "Draw the sharding into a .png, .svg or .pdf file.")] = None,
    family: Family = None,
    as_json: Json = False,
) -> None:
    """Show a checkpoint's format, model, step, tensors and sharding, from its metadata alone."""
    run(shardbook.inspect, locals())


@app.command()
def verify(
    path: AnyCheckpoint,
    quick: Annotated[bool, flag("--quick", "Check sizes only. This misses flipped bits.")] = False,
    family: Family = None,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Check that a checkpoint is complete and undamaged. Exits with 1 if it is not."""
    report = run(shardbook.verify, locals(), "Verifying")
    raise typer.Exit(0 if report.ok else FINDING)


@app.command()
def diff(
    a: Annotated[str, argument("A", "A checkpoint of any format.")],
    b: Annotated[str, argument("B", "Another, in any format and layout.")],
    atol: Annotated[float, option("X", "Accept values that differ by this much.")] = 0,
    rtol: Annotated[float, option("X", "Accept this fraction of B's value on top of --atol.")] = 0,
    no_optimizer: NoOptimizer = False,
    config: Annotated[str | None, option("FILE", "A Hugging Face config.json, for a side that has no config.")] = None,
    family: Family = None,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Compare two checkpoints, across formats and layouts. Exits with 1 if they differ."""
    try:
        report = run(shardbook.diff, locals(), "Comparing")
    except DamagedCheckpointError as error:
        say(f"error: {error}", error=True)
        raise typer.Exit(FINDING) from None
    raise typer.Exit(0 if report.equal else FINDING)


@app.command()
def convert(
    src: Annotated[str, argument("SRC", "A checkpoint of any format, or a Hugging Face hub name.")],
    to: Annotated[str, option("FORMAT", "The format to write, such as hf, megatron_lm, torch_dist, nemo or peft.")],
    dst: Annotated[str | None, argument("DST", "The output. By default, under $NRL_MEGATRON_CHECKPOINT_DIR.")] = None,
    tp: Annotated[int | None, option("N", "The output's tensor-parallel size, as for a .nemo's rank files.")] = None,
    pp: Annotated[int | None, option("N", "The output's pipeline-parallel size.")] = None,
    ep: Annotated[int | None, option("N", "The expert-parallel size of the job that will load the optimizer.")] = None,
    dtype: Annotated[str | None, option("D", "Cast the weights to bfloat16, float16, float32 or float64.")] = None,
    no_optimizer: Annotated[bool, flag("--no-optimizer", "Leave the optimizer state out.")] = False,
    adapter: Annotated[str | None, option("PATH", "A LoRA to merge into the weights.")] = None,
    select: Annotated[
        list[str] | None,
        option("PATTERN", "Keep only the tensors whose names match, such as `ema.*`. May be repeated."),
    ] = None,
    rename: Annotated[list[str] | None, option("OLD=NEW", "Replace a part of the names. May be repeated.")] = None,
    config: Annotated[
        str | None, option("FILE", "A Hugging Face config.json, with settings that the checkpoint lacks.")
    ] = None,
    tokenizer: Annotated[str | None, option("PATH", "A tokenizer file or folder to pack.")] = None,
    family: Family = None,
    max_shard_size: Annotated[
        str | None, option("SIZE", "The largest file of a Hugging Face folder; 5GB by default.")
    ] = None,
    overwrite: Overwrite = False,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Convert a checkpoint to another format, layout or dtype."""
    run(shardbook.convert, locals(), "Converting")


class _TakesLists(TyperCommand):
    """Reads ``--steps 2 4 6``, as NeMo's script does, and ``--steps 2,4,6`` as one ``--steps`` for each number."""

    OPTIONS = ("--steps", "--weights")
    NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled_out: list[str] = []
        listing = None  # the option whose numbers are being read
        for given in args:
            name, equals, value = given.partition("=")
            for word in (name, value) if equals and name in self.OPTIONS else (given,):
                if listing and re.fullmatch(f"{self.NUMBER}(,{self.NUMBER})*,?", word, re.IGNORECASE):
                    if spelled_out[-1] == listing:
                        spelled_out.pop()
                    spelled_out += [f"{listing}={number}" for number in word.split(",") if number]
                else:
                    listing = word if word in self.OPTIONS else None
                    spelled_out.append(word)
        return super().parse_args(ctx, spelled_out)


@app.command(cls=_TakesLists)
def average(
    sources: Annotated[list[str] | None, argument("SRC", "Checkpoints of one model, in any formats.")] = None,
    output: Annotated[str | None, option("DST", "Where to write.", "-o", "--output")] = None,
    checkpoint_dir: Annotated[
        str | None, option("DIR", "Average checkpoints from this run folder.", "--checkpoint_dir", "--checkpoint-dir")
    ] = None,
    name_prefix: Annotated[
        str | None, option("NAME", "Name the output DIR/NAME-averaged.", "--name_prefix", "--name-prefix")
    ] = None,
    steps: Annotated[list[int] | None, option("N ...", "Use these steps of the run.")] = None,
    last: Annotated[int | None, option("N", "Use the newest N steps of the run.")] = None,
    weights: Annotated[list[float] | None, option("W ...", "One weight for each input, in order.")] = None,
    no_normalize: Annotated[bool, flag("--no-normalize", "Do not scale --weights to add up to 1.")] = False,
    decay: Annotated[float | None, option("X", "Weigh each input X times as much as the next newer one.")] = None,
    to: Annotated[str | None, option("FORMAT", "The format to write, if not the newest input's.")] = None,
    no_optimizer: NoOptimizer = False,
    family: Family = None,
    overwrite: Overwrite = False,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Average the weights of several checkpoints, summing in float64 and rounding once."""
    options = locals() | {"sources": sources or ()}
    if options.pop("no_normalize"):
        options["normalize"] = False
    run(shardbook.average, options, "Averaging")


_TEXT = 'Plain text, or JSON Lines that each have "text" or "input_ids".'
Samples = Annotated[int, option("N", "The most windows of the text to use.")]
Length = Annotated[int | None, option("N", "Tokens in a window. Default: 512, or the model's context if shorter.")]
Tokenizer = Annotated[str | None, option("PATH", "A tokenizer file or folder, in place of the checkpoint's own.")]
Config = Annotated[str | None, option("FILE", "A Hugging Face config.json, if the checkpoint has no architecture.")]
Device = Annotated[str | None, option("cpu|cuda", "Where to run. Default: a GPU if there is one.")]


@app.command()
def quantize(
    src: Annotated[str, argument("SRC", "A Llama, Mistral, Qwen2 or Qwen3 checkpoint of any format.")],
    dst: Annotated[str, argument("DST", "The .qnemo or the folder to write.")],
    algorithm: Annotated[str, option("NAME", "fp8, int8_sq, int4_awq or int8_wo.")],
    to: Annotated[str, option("FORMAT", "qnemo for TensorRT-LLM, or hf for transformers and vLLM.")] = "qnemo",
    tp: Annotated[int, option("N", "The tensor-parallel size of a .qnemo.")] = 1,
    pp: Annotated[int, option("N", "The pipeline-parallel size of a .qnemo.")] = 1,
    calibration: Annotated[str | None, option("FILE", f"{_TEXT} Optional only for int8_wo.")] = None,
    samples: Samples = 64,
    sequence_length: Length = None,
    tokenizer: Tokenizer = None,
    config: Config = None,
    group_size: Annotated[int | None, option("N", "How many INT4 weights share a scale. Default: 128.")] = None,
    kv_cache: Annotated[str | None, option("fp8", "Add scales for an FP8 KV cache.")] = None,
    rounding: Annotated[
        str, option("NAME", "compensated, which is more accurate, or nearest, which is quicker.")
    ] = "compensated",
    dtype: Annotated[
        str | None, option("D", "The dtype of unquantized tensors. Default: bfloat16 if the source is, else float16.")
    ] = None,
    device: Device = None,
    compress: Annotated[bool, flag("--compress", "Write a .qnemo as a gzip tar, not a folder.")] = False,
    overwrite: Overwrite = False,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Calibrate a model on your text, and write it quantized for TensorRT-LLM, or for transformers and vLLM."""
    run(shardbook.quantize, locals(), "Quantizing layers")


@app.command()
def perplexity(
    path: Annotated[str, argument("PATH", "A Llama, Mistral, Qwen2 or Qwen3 checkpoint, quantized or not.")],
    text: Annotated[str, option("FILE", _TEXT)],
    baseline: Annotated[str | None, option("PATH", "A checkpoint to compare with, such as the source of PATH.")] = None,
    samples: Samples = 64,
    sequence_length: Length = None,
    tokenizer: Tokenizer = None,
    config: Config = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Measure how well a model predicts a text, with a quantized model's activations rounded as at run time."""
    run(shardbook.perplexity, locals(), "Running layers")


@app.command()
def join(
    folders: Annotated[list[str], argument("DIR", "Each node's part of one checkpoint.")],
    output: Annotated[
        str | None, option("DST", "The folder to write. Without it, only check.", "--output", "-o")
    ] = None,
    overwrite: Overwrite = False,
    max_memory: MaxMemory = "256MiB",
    as_json: Json = False,
) -> None:
    """Put together the shards that several nodes saved to their own disks."""
    if leads():
        run(shardbook.join, locals(), "Joining")


RunFolder = Annotated[str, argument("DIR", "The folder that a run saves its checkpoints in.")]
Quick = Annotated[bool, flag("--quick", "Trust a checkpoint whose files all have their full size.")]


@app.command()
def latest(directory: RunFolder, quick: Quick = False, as_json: Json = False) -> None:
    """Print the path of the newest checkpoint that is safe to resume from.

    Exits with 1 if nothing in the folder looks like a save, and with 3 if something does but none is usable.
    """
    from shardbook.tools.runs.latest import NoUsableCheckpointError

    try:
        report = shardbook.latest(directory, quick=quick)
        status = 0 if report.path else FINDING
    except NoUsableCheckpointError as error:
        report, status = error.report, NONE_USABLE
    if as_json:
        show(report, as_json)
    else:  # standard output has the path alone, for a script to capture
        for line in report.explanation():
            say(line, error=True)
        if report.path:
            say(report.path)
    raise typer.Exit(status)


@app.command()
def prune(
    directory: RunFolder,
    keep: Annotated[int, option("N", "How many of the newest good checkpoints to keep.")],
    dry_run: Annotated[bool, flag("--dry-run", "Say what would go, and remove nothing.")] = False,
    quick: Quick = False,
    as_json: Json = False,
) -> None:
    """Remove a run's old saves, but never the last good one, the best, one being written, or anything unknown."""
    run(shardbook.prune, locals())


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit with its status. A refusal is one message, with no traceback."""
    if arguments is None and len(sys.argv) > 2 and "--help" not in sys.argv:
        with without_collections():  # a quarter of a short command's time would go on searching torch for garbage
            importlib.import_module("torch")
            gc.freeze()
    with warnings.catch_warnings():
        warnings.simplefilter("always", CheckpointWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", error=True)
        try:
            app(arguments, prog_name="shardbook")
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (CheckpointError, OSError) as error:
            say(f"error: {describe_os_error(error) if isinstance(error, OSError) else error}", error=True)
            sys.exit(BAD_INPUT)
