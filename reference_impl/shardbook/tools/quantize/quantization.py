"""Quantize a model to a ``.qnemo``: check everything, then calibrate and round one layer at a time."""

import contextlib
import importlib.metadata
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from shardbook.checkpoint import Checkpoint, Dialect, Parallel
from shardbook.errors import CheckpointError, some, warn
from shardbook.formats import qnemo, registry
from shardbook.formats.destination import Destination
from shardbook.formats.safetensors import read_tensors, write_tensors
from shardbook.formats.writing import DEFAULT_MAX_MEMORY, WriteOptions
from shardbook.formats.yaml_config import yaml_bytes
from shardbook.models import opening
from shardbook.models import tensorrt_llm as trt
from shardbook.models.dialects import trtllm
from shardbook.models.ledger import Ledger
from shardbook.models.tokenizer.contents import SENTENCEPIECE, has_vocabulary
from shardbook.models.tokenizer.nemo import why_nemo_differs
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import File, Location, MemoryFile, PathLike, locate
from shardbook.storage.output import Output
from shardbook.tensors import Computed, LazyTensor, in_memory, resized
from shardbook.text import format_size, format_table, parse_size
from shardbook.tools.convert.translation import as_hf
from shardbook.tools.other_files import account_for_files, account_for_skipped, describe_dropped_files
from shardbook.tools.quantize.decoder import Decoder
from shardbook.tools.quantize.layers import LayerReport, cast, quantize_layer
from shardbook.tools.quantize.windows import DEFAULT_SAMPLES, read_windows
from shardbook.tools.verify.in_passing import source_problems

ALGORITHMS = ("fp8", "int8_sq", "int4_awq", "int8_wo")
_DEFAULT_GROUP_SIZE = 128
_KERNEL_GROUP_SIZES = (64, 128)
_FEW_TOKENS = 512
_NOT_LEGACY = {"sentencepiece_legacy": False}  # NeMo's legacy tokenizer does not know its end-of-sequence id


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

    def __str__(self) -> str:
        linears = [name.partition(".")[2] for name in self.layers[0].output_errors]
        rows = [["layer", "before", "after", "weight error", *(["output error:", *linears] if linears else [])]]
        for index, layer in enumerate(self.layers):
            errors = [f"{error:.2%}" for error in layer.output_errors.values()]
            sizes = format_size(layer.source_bytes), format_size(layer.bytes)
            rows.append([str(index), *sizes, f"{layer.weight_error:.2%}", *(["", *errors] if errors else [])])
        calibrated = f"calibrated on {self.calibration_tokens:,} tokens" if self.calibration_tokens else "uncalibrated"
        summary = (
            f"Wrote {self.output}: {self.algorithm}, TP{self.tp} x PP{self.pp}, {calibrated}, "
            f"{format_size(self.source_bytes)} -> {format_size(self.bytes)}."
        )
        return "\n".join([format_table(rows), summary, *self.notes])


def quantize(
    src: PathLike,
    dst: PathLike,
    *,
    algorithm: str,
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
    """Write a Llama, Mistral or Qwen2 checkpoint of any format as a ``.qnemo``, for TensorRT-LLM.

    Args:
        src: The checkpoint to quantize.
        dst: The folder to write, or with ``compress`` the gzip tar.
        algorithm: ``fp8``, ``int8_sq``, ``int4_awq`` or ``int8_wo``. All but the last need ``calibration``.
        tp: The tensor-parallel size to write. It changes the files, and never the numbers in them.
        pp: The pipeline-parallel size to write.
        calibration: A file of plain text, or of JSON Lines that each have ``text`` or ``input_ids``.
        samples: The most windows of that text to use.
        sequence_length: The tokens in a window: 512, or the model's context if that is shorter.
        tokenizer: A tokenizer file or folder, in place of the checkpoint's own.
        config: A Hugging Face ``config.json``, for a checkpoint that does not record its architecture.
        group_size: How many INT4 weights share a scale: 128 unless given.
        kv_cache: ``fp8`` to add scales for a quantized KV cache.
        rounding: ``compensated`` lets the weights not yet rounded make up for the others. ``nearest`` is quicker.
        dtype: For the tensors that stay unquantized: ``bfloat16`` if the source is, otherwise ``float16``.
        device: Where to calibrate: a GPU if there is one.
        compress: Write a gzip tar.
        overwrite: Replace ``dst`` if it exists.
        max_memory: The budget for writing. Calibration needs one layer and its statistics besides.
        progress: Called with the number of layers done, and their total.
    """
    scheme = _check_options(algorithm, calibration, group_size, kv_cache, rounding, dtype, tp, pp)
    source, target = opening.open(src), locate(dst)
    if source.dialect is Dialect.TENSORRT_LLM:
        raise CheckpointError(f"{source.location} is already a .qnemo. Start from the original weights.")
    hf = as_hf(source, config=config, tokenizer=tokenizer, ledger=(decoding := Ledger()))
    decoder = Decoder(hf, device)
    is_bfloat16 = hf.tensors[decoder.head_name].dtype == torch.bfloat16
    stored_dtype = trt.DTYPES[dtype or ("bfloat16" if is_bfloat16 else "float16")]
    settings = trt.config_from_hf(
        decoder.config, stored_dtype, scheme, group_size or _DEFAULT_GROUP_SIZE, bool(kv_cache), tp, pp
    )
    model = trt.Architecture.of(settings)
    _check_layout(model)
    windows = None
    if calibration is not None:
        windows = read_windows(calibration, hf.artifacts, decoder.config, samples, sequence_length)
        if windows.numel() < _FEW_TOKENS:
            warn(f"{calibration} gives only {windows.numel()} tokens. Scales from so few may not suit other text.")
    artifacts = _tokenizer_artifacts(source, hf, is_replaced=tokenizer is not None)
    inputs = tuple(locate(path) for path in (source.location, calibration, tokenizer, config) if path is not None)
    options = WriteOptions(overwrite, parse_size(max_memory), inputs=inputs, compress=compress)

    tensors, layers = _outside_layers(decoder, model), []
    with _scratch(target, hf, options) as scratch:
        hidden = None if windows is None else decoder.embed(windows)
        for index in range(model.layers):
            stored, report = quantize_layer(decoder, index, hidden, model, scheme, rounding == "compensated")
            tensors |= _set_aside(stored, scratch, trt.layer_prefix(index))
            layers.append(report)
            if progress:
                progress(index + 1, model.layers)
        settings = {"producer": {"name": "shardbook", "version": _version()}, **settings}
        result = Checkpoint(
            qnemo.FORMAT.name, tensors, config=settings, artifacts=artifacts, dialect=qnemo.FORMAT.dialect
        )
        result = trtllm.split(result, Parallel(tp, pp))
        account_for_files(src, source, result, target, ledger := Ledger())
        account_for_skipped(registry.write(result, target, result.format, options), ledger)
    tokens = 0 if windows is None else windows.numel()
    notes = [*source_problems(source, check_config=False), *decoding.notes]
    notes += [*_notes(decoder.config, model), *describe_dropped_files(ledger)]
    return QuantizeReport(str(target), algorithm, tp, pp, tokens, hf.nbytes, result.nbytes, layers, notes)


def _check_options(
    algorithm: str,
    calibration: PathLike | None,
    group_size: int | None,
    kv_cache: str | None,
    rounding: str,
    dtype: str | None,
    tp: int,
    pp: int,
) -> trt.Scheme:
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
    return trt.SCHEMES[algorithm]


def _check_layout(model: trt.Architecture) -> None:
    """Refuse a layout that cannot work, and name the nearest ones that can."""
    flaw = model.layout_flaw()
    if flaw is None:
        return
    candidates = {
        "pp": range(1, model.layers + 1),
        "group_size": (128, 64, 32, 16, 8) if model.group_size > 1 else (),
        "tp": range(1, model.heads + 1),
    }

    def works(**changes: Any) -> bool:
        return not replace(model, **changes).layout_flaw()

    remedies = []
    for field, values in candidates.items():
        if working := [value for value in values if works(**{field: value})]:
            nearest = min(working, key=lambda value: abs(math.log(value / getattr(model, field))))
            remedies.append(f"--{field.replace('_', '-')} {nearest}")
    if not remedies:
        group = math.gcd(model.hidden, model.intermediate, model.heads * model.head_size, _DEFAULT_GROUP_SIZE)
        if works(tp=1, pp=1, group_size=group if model.group_size > 1 else 1):
            remedies.append("--tp 1 --pp 1" + (f" --group-size {group}" if model.group_size > 1 else ""))
    raise CheckpointError(f"Cannot quantize this way: {flaw}. Try {' or '.join(remedies) or 'another algorithm'}.")


@contextlib.contextmanager
def _scratch(target: Location, source: Checkpoint, options: WriteOptions) -> Iterator[Output]:
    """A temporary folder for finished layers. Making it also checks, before any work, that the target is writable."""
    stage = Destination(target, source, options, registry.FORMATS).stage(qnemo.CONFIG, options.compress)
    try:
        if stage.is_staged:
            yield stage.output
        else:
            with tempfile.TemporaryDirectory() as folder:
                yield Output(LocalLocation(Path(folder)))
    finally:
        stage.abandon()


def _set_aside(tensors: Mapping[str, torch.Tensor], scratch: Output, prefix: str) -> dict[str, LazyTensor]:
    """Move a layer from memory to the disk, where it waits until the rank files are written."""
    with scratch.create(f"{prefix}safetensors") as sink:
        write_tensors(sink, {prefix + name: in_memory(values) for name, values in tensors.items()}, WriteOptions())
    return read_tensors((scratch.location / f"{prefix}safetensors").file())[0]


def _outside_layers(decoder: Decoder, model: trt.Architecture) -> dict[str, LazyTensor]:
    """The embedding, the final norm and the output layer, which are cast as they are written but not quantized."""

    def stored(name: str) -> LazyTensor:
        source = decoder.tensors[name]
        tensor = Computed(source.shape, model.dtype, lambda box: cast(source.read_box(box), model.dtype), [source])
        return resized(tensor, 0, model.vocabulary) if tensor.ndim == 2 else tensor

    return {ours: stored(theirs) for ours, theirs in {**trt.OUTSIDE_LAYERS, trt.HEAD: decoder.head_name}.items()}


def _tokenizer_artifacts(source: Checkpoint, hf: Checkpoint, is_replaced: bool) -> dict[str, File]:
    """The tokenizer's files, and the tokenizer_config.yaml from which NeMo's exporter builds the tokenizer.

    That file can name only a SentencePiece model or a tokenizer on the hub. Where neither gives the same ids it is
    left out, and the exporter of NeMo 2.3 then opens the other files with transformers.
    """
    files = dict(hf.artifacts)
    original = source.config.get("tokenizer") if source.dialect in (Dialect.NEMO, Dialect.LIGHTNING) else None
    original = original if isinstance(original, dict) else {}
    section: dict[str, Any] = dict.fromkeys(("library", "type", *qnemo.TOKENIZER_FILES))
    if SENTENCEPIECE in files and not why_nemo_differs(files):
        section |= {"library": "sentencepiece", "model": SENTENCEPIECE}
        section = original | section if original.get("library") == "sentencepiece" else section | _NOT_LEGACY
    elif original.get("library") == "huggingface" and original.get("type") and not is_replaced:
        section = original | section | {"library": "huggingface", "type": original["type"]}
    else:
        if not has_vocabulary(files):
            warn("The checkpoint has no tokenizer, so the .qnemo has none either. Pass --tokenizer to add one.")
        return files
    return {**files, qnemo.TOKENIZER_CONFIG: MemoryFile(qnemo.TOKENIZER_CONFIG, yaml_bytes(section))}


def _notes(hf_config: Mapping[str, Any], model: trt.Architecture) -> Iterator[str]:
    if hf_config.get("tie_word_embeddings"):
        yield "The tied embedding is stored twice, the second time as lm_head."
    if model.vocabulary != hf_config["vocab_size"]:
        sizes = f"from {hf_config['vocab_size']} to {model.vocabulary}"
        yield f"As in ModelOpt's INT4 exports, rows of zeros pad the vocabulary {sizes}."
    if model.group_size not in (1, *_KERNEL_GROUP_SIZES):
        yield f"TensorRT-LLM's INT4 kernels take groups of 64 or 128, not {model.group_size}."


def _version() -> str:
    try:
        return importlib.metadata.version("shardbook")
    except importlib.metadata.PackageNotFoundError:  # run from a checkout
        return "unknown"
