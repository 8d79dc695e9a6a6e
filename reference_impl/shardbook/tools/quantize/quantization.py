"""Quantize a model: check everything, then calibrate and round one layer at a time."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, some, warn
from shardbook.formats import registry
from shardbook.formats.destination import Destination
from shardbook.formats.format import Format
from shardbook.formats.safetensors import read_tensors, write_tensors
from shardbook.formats.writing import DEFAULT_MAX_MEMORY, WriteOptions
from shardbook.models import opening
from shardbook.models.ledger import Ledger
from shardbook.models.quantized import quantized_names
from shardbook.models.tensorrt_llm import DTYPES, SCHEMES, Scheme
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location, PathLike, locate
from shardbook.storage.output import Output
from shardbook.tensors import LazyTensor, in_memory
from shardbook.text import format_size, format_table, parse_size
from shardbook.tools.convert.translation import as_hf
from shardbook.tools.other_files import account_for_files, account_for_skipped, describe_dropped_files
from shardbook.tools.quantize.decoder import Decoder
from shardbook.tools.quantize.layers import LayerReport, quantize_layer
from shardbook.tools.quantize.layout import DEFAULT_GROUP_SIZE, Plan
from shardbook.tools.quantize.to_hf import HfLayout
from shardbook.tools.quantize.to_qnemo import QnemoLayout
from shardbook.tools.quantize.windows import DEFAULT_SAMPLES, read_windows
from shardbook.tools.verify.in_passing import source_problems

ALGORITHMS = ("fp8", "int8_sq", "int4_awq", "int8_wo")
_FEW_TOKENS = 512


@dataclass(frozen=True)
class QuantizeReport:
    """What `quantize` wrote. Sizes count the model's tensors once, whatever the layout."""

    output: str
    algorithm: str
    tp: int
    pp: int
    calibration_tokens: int
    source_bytes: int
    bytes: int
    layers: list[LayerReport]
    notes: list[str]
    format: str = "qnemo"

    def __str__(self) -> str:
        linears = [name.partition(".")[2].removesuffix("_proj") for name in self.layers[0].output_errors]
        rows = [["layer", "before", "after", "weight error", *(["output error:", *linears] if linears else [])]]
        for index, layer in enumerate(self.layers):
            errors = [f"{error:.2%}" for error in layer.output_errors.values()]
            sizes = format_size(layer.source_bytes), format_size(layer.bytes)
            rows.append([str(index), *sizes, f"{layer.weight_error:.2%}", *(["", *errors] if errors else [])])
        calibrated = f"calibrated on {self.calibration_tokens:,} tokens" if self.calibration_tokens else "uncalibrated"
        layout = "compressed-tensors" if self.format == "hf" else f"TP{self.tp} x PP{self.pp}"
        summary = (
            f"Wrote {self.output}: {self.algorithm}, {layout}, {calibrated}, "
            f"{format_size(self.source_bytes)} -> {format_size(self.bytes)}."
        )
        return "\n".join([format_table(rows), summary, *self.notes])


def quantize(
    src: PathLike,
    dst: PathLike,
    *,
    algorithm: str,
    to: str = "qnemo",
    tp: int = 1,
    pp: int = 1,
    calibration: PathLike | None = None,
    samples: int = DEFAULT_SAMPLES,
    sequence_length: int | None = None,
    tokenizer: PathLike | None = None,
    config: PathLike | None = None,
    group_size: int | None = None,
    kv_cache: str | None = None,
    rounding: str = "compensated",
    dtype: str | None = None,
    device: str | None = None,
    compress: bool = False,
    overwrite: bool = False,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    progress: Callable[[int, int], None] | None = None,
) -> QuantizeReport:
    """Quantize a Llama, Mistral, Qwen2 or Qwen3 checkpoint of any format.

    Args:
        src: The checkpoint to quantize.
        dst: The folder to write, or with ``compress`` the gzip tar.
        algorithm: ``fp8``, ``int8_sq``, ``int4_awq`` or ``int8_wo``. All but the last need ``calibration``.
        to: ``qnemo`` for TensorRT-LLM, or ``hf`` for the compressed-tensors layout of transformers and vLLM.
        tp: The tensor-parallel size of a ``.qnemo``. It changes the files, and never the numbers in them.
        pp: The pipeline-parallel size of a ``.qnemo``.
        calibration: A file of plain text, or of JSON Lines that each have ``text`` or ``input_ids``.
        samples: The most windows of that text to use.
        sequence_length: The tokens in a window: 512, or the model's context if that is shorter.
        tokenizer: A tokenizer file or folder, in place of the checkpoint's own.
        config: A Hugging Face ``config.json``, for a checkpoint that does not record its architecture.
        group_size: How many INT4 weights share a scale: 128 unless given.
        kv_cache: ``fp8`` to add scales for a quantized KV cache.
        rounding: ``compensated`` lets the weights not yet rounded make up for the others. ``nearest`` is quicker.
        dtype: For the tensors that stay unquantized: ``bfloat16`` if the source has any, otherwise ``float16``.
        device: Where to calibrate: a GPU if there is one.
        compress: Write a ``.qnemo`` as a gzip tar.
        overwrite: Replace ``dst`` if it exists.
        max_memory: The budget for writing. Calibration needs one layer and its statistics besides.
        progress: Called with the number of layers done, and their total.
    """
    scheme = _check_options(algorithm, calibration, group_size, kv_cache, rounding, dtype, tp, pp)
    source, target = opening.lazily(src), locate(dst)
    _check_target(to, target, {"--tp": tp > 1, "--pp": pp > 1, "--compress": compress})
    if source.dialect is Dialect.TENSORRT_LLM:
        raise CheckpointError(f"{source.location} is already a .qnemo. Start from the original weights.")
    hf = as_hf(source, config=config, tokenizer=tokenizer, ledger=(decoding := Ledger()))
    decoder = Decoder(hf, device)
    if any(not source.tensors[name].dtype.is_floating_point for name in quantized_names(source)):
        raise CheckpointError(f"{source.location} is already quantized to integers. Start from the original weights.")
    dtypes = {tensor.dtype for tensor in hf.tensors.values()}
    stored_dtype = DTYPES[dtype or ("bfloat16" if torch.bfloat16 in dtypes else "float16")]
    if dtype is None and stored_dtype not in dtypes:
        decoding.note("The model now runs in float16, whose largest value is 65,504. --dtype bfloat16 has more room.")
    plan = Plan(
        scheme, group_size or DEFAULT_GROUP_SIZE, bool(kv_cache), rounding == "compensated", stored_dtype, tp, pp
    )
    layout = HfLayout(decoder, plan) if to == "hf" else QnemoLayout(decoder, plan, source, tokenizer is not None)
    windows = None
    if calibration is not None:
        windows = read_windows(calibration, hf.artifacts, decoder.config, samples, sequence_length)
        if windows.numel() < _FEW_TOKENS:
            warn(f"{calibration} gives only {windows.numel()} tokens. Scales from so few may not suit other text.")
    inputs = tuple(locate(path) for path in (source.location, calibration, tokenizer, config) if path is not None)
    options = WriteOptions(overwrite, parse_size(max_memory), inputs=inputs, compress=compress)

    tensors, layers = dict[str, LazyTensor](), []
    with _scratch(target, layout.format, hf, options) as scratch:
        hidden = None if windows is None else decoder.embed(windows)
        for index in range(decoder.layers):
            stored, report = quantize_layer(layout, index, hidden)
            tensors |= _set_aside(stored, scratch, f"layer{index}.safetensors")
            layers.append(report)
            if progress:
                progress(index + 1, decoder.layers)
        result = layout.checkpoint(tensors)
        account_for_files(src, source, result, target, ledger := Ledger())
        account_for_skipped(registry.write(result, target, result.format, options), ledger)
    tokens = 0 if windows is None else windows.numel()
    notes = [*source_problems(source, check_config=False), *decoding.notes]
    notes += [*layout.notes(), *describe_dropped_files(ledger)]
    return QuantizeReport(str(target), algorithm, tp, pp, tokens, hf.nbytes, result.nbytes, layers, notes, to)


def _check_options(
    algorithm: str,
    calibration: PathLike | None,
    group_size: int | None,
    kv_cache: str | None,
    rounding: str,
    dtype: str | None,
    tp: int,
    pp: int,
) -> Scheme:
    for option, value, choices in (
        ("--algorithm", algorithm, ALGORITHMS),
        ("--kv-cache", kv_cache, (None, "fp8")),
        ("--rounding", rounding, ("compensated", "nearest")),
        ("--dtype", dtype, (None, "float16", "bfloat16")),
    ):
        if value not in choices:
            raise CheckpointError(f"{option} cannot be {value!r}. Choose from {some(filter(None, choices))}.")
    for option, count in (("--tp", tp), ("--pp", pp), ("--group-size", group_size)):
        if count is not None and count < 1:
            raise CheckpointError(f"{option} must be at least 1, and is {count}.")
    if group_size is not None and algorithm != "int4_awq":
        raise CheckpointError(f"--group-size applies to int4_awq, not to {algorithm}. Leave it out.")
    if calibration is None and (algorithm != "int8_wo" or kv_cache):
        raise CheckpointError(
            f"{'An FP8 KV cache' if algorithm == 'int8_wo' else algorithm} takes its scales from the model's "
            "activations. Pass --calibration with a file of the kind of text that the model will see."
        )
    return SCHEMES[algorithm]


def _check_target(to: str, target: Location, qnemo_options: Mapping[str, bool]) -> None:
    if to not in ("qnemo", "hf"):
        raise CheckpointError(f"--to cannot be {to!r}. Choose from qnemo, hf.")
    if to == "hf" and (given := [option for option, is_given in qnemo_options.items() if is_given]):
        raise CheckpointError(
            f"Only a .qnemo takes {some(given)}. --to hf writes a folder of whole tensors, which the server splits."
        )
    if to == "hf" and target.name.endswith(".qnemo"):
        raise CheckpointError(f"{target} is named like a .qnemo, but --to hf writes a Hugging Face folder.")


@contextlib.contextmanager
def _scratch(target: Location, format: Format, source: Checkpoint, options: WriteOptions) -> Iterator[Output]:
    """A temporary folder for finished layers. Making it also checks, before any work, that the target is writable."""
    stage = Destination(target, source, options, registry.FORMATS).stage(format.marker, options.compress)
    try:
        if stage.is_staged:
            yield stage.output
        else:
            with tempfile.TemporaryDirectory() as folder:
                yield Output(LocalLocation(Path(folder)))
    finally:
        stage.abandon()


def _set_aside(tensors: Mapping[str, torch.Tensor], scratch: Output, file: str) -> dict[str, LazyTensor]:
    """Move a layer from memory to the disk, where it waits until the output is written."""
    with scratch.create(file) as sink:
        write_tensors(sink, {name: in_memory(values.cpu()) for name, values in tensors.items()}, WriteOptions())
    return read_tensors((scratch.location / file).file())[0]
