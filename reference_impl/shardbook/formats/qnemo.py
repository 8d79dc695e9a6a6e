"""A ``.qnemo``: a TensorRT-LLM checkpoint (config.json and rank files) and a tokenizer, in a folder or a gzip tar."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, DamagedCheckpointError, some, warn
from shardbook.formats import hf
from shardbook.formats.destination import Destination
from shardbook.formats.format import NONE, WHOLE, Format, Found, unfinished
from shardbook.formats.safetensors import read_tensors, write_tensors
from shardbook.formats.writing import WriteOptions
from shardbook.formats.yaml_config import read_yaml
from shardbook.geometry import Box
from shardbook.models import tensorrt_llm as trt
from shardbook.models.codes import dequantize
from shardbook.storage.location import File, Location, MemoryFile
from shardbook.storage.output import MANIFEST, Manifest, Output
from shardbook.storage.sink import Sink
from shardbook.storage.tar import as_folder, tar_output
from shardbook.tensors import Computed, LazyTensor, StoredTensor, bytes_of, concatenate, dtype_name, resized

CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.yaml"
#: The fields of tokenizer_config.yaml that name a file, and Hugging Face's name for that file.
TOKENIZER_FILES = {"model": "tokenizer.model", "vocab_file": "vocab.json", "merge_file": "merges.txt"}
_RANK_FILE = re.compile(r"rank\d+\.safetensors")


def detect(location: Location) -> Found:
    folder = as_folder(location)
    names = folder.names() if folder is not None else []
    if not any(map(_RANK_FILE.fullmatch, names)):
        return unfinished(f"{folder}/{_rank_file(0)} is missing.") if {CONFIG, TOKENIZER_CONFIG} <= set(names) else NONE
    return WHOLE if CONFIG in names else unfinished(f"{folder}/{CONFIG} is missing.")


def read(location: Location) -> Checkpoint:
    folder = as_folder(location) or location
    manifest = Manifest.read(folder)
    config = MemoryFile(str(folder / CONFIG), manifest.read_checked(folder, CONFIG)).read_json()
    model = trt.Model.of(config)
    if flaw := model.layout_flaw():
        raise DamagedCheckpointError(f"{folder / CONFIG} cannot be right: {flaw}.")
    tensors: dict[str, LazyTensor] = {}
    for stage in range(model.pp):
        tensors.update(_read_stage(folder, model, stage))

    rank_files = {_rank_file(rank) for rank in range(model.tp * model.pp)}
    artifacts = folder.files(lambda name: name in (CONFIG, MANIFEST, *rank_files) or "/." in f"/{name}", depth=2)
    if strays := [name for name in artifacts if _RANK_FILE.fullmatch(name)]:
        raise DamagedCheckpointError(f"{location} holds {some(strays)}, but {CONFIG} says TP{model.tp} x PP{model.pp}.")
    producer = config.get("producer") or {}
    details = {
        "writer": f"{producer.get('name', 'unknown')} {producer.get('version', '')}".strip(),
        "layout": f"TP{model.tp} x PP{model.pp}",
        "quantization": _describe(model),
    }
    lost = [name for name in _tokenizer_files(artifacts) if name not in artifacts]
    problems = tuple(f"{TOKENIZER_CONFIG} names {name!r}, which is missing." for name in lost)
    return Checkpoint(
        "qnemo",
        tensors,
        config=config,
        artifacts=artifacts,
        location=location,
        details=details,
        notes=manifest.notes,
        problems=problems,
    )


def _rank_file(rank: int) -> str:
    return f"rank{rank}.safetensors"


def _describe(model: trt.Model) -> str:
    parts = [model.scheme.quant_algo if model.scheme else "none"]
    if model.group_size > 1:
        parts.append(f"groups of {model.group_size}")
    if model.kv_cache:
        parts.append(f"{model.kv_cache.upper()} KV cache")
    return ", ".join(parts)


def _tokenizer_files(artifacts: Mapping[str, File]) -> dict[str, str]:
    """The files that tokenizer_config.yaml names, each with its Hugging Face name."""
    section = read_yaml(artifacts[TOKENIZER_CONFIG]) if TOKENIZER_CONFIG in artifacts else {}
    return {str(section[field]): name for field, name in TOKENIZER_FILES.items() if section.get(field)}


def _read_stage(folder: Location, model: trt.Model, stage: int) -> Iterator[tuple[str, LazyTensor]]:
    ranks = []
    for rank in range(stage * model.tp, (stage + 1) * model.tp):
        file = (folder / _rank_file(rank)).file()
        ranks.append((file, read_tensors(file)[0]))
    if any(name.endswith(".per_channel_scale") for name in ranks[0][1]):
        raise CheckpointError(
            f"{folder} is from TensorRT-LLM's own converter, which stores weights in the order of its GPU kernels. "
            "Only ModelOpt's layout can be read."
        )
    for name, local_name, entry in model.stage_entries(stage, ranks[0][1], local=True):
        if entry.optional and not any(local_name in stored for _, stored in ranks):
            continue
        pieces = [_take(file, stored, local_name, entry, model) for file, stored in ranks]
        yield name, _merge(pieces, entry, f"{name} in {folder}")
    for file, stored in ranks:
        if stored:
            raise CheckpointError(f"{file} holds {some(stored)}, for which the model in {CONFIG} has no place.")


def _take(file: File, stored: dict[str, LazyTensor], name: str, entry: trt.Entry, model: trt.Model) -> LazyTensor:
    """Remove a rank's piece from `stored`, once it is known to be what the config calls for."""
    if name not in stored:
        raise DamagedCheckpointError(f"{file} lacks {name}, without which the model would be wrong. Export it again.")
    piece = stored.pop(name)
    if piece.shape != entry.rank_shape:
        raise DamagedCheckpointError(f"{name} in {file} is {piece}, but {CONFIG} calls for {list(entry.rank_shape)}.")
    if piece.dtype.is_floating_point and piece.dtype.itemsize > 1:
        return piece
    if model.scheme and name.removesuffix(".weight").endswith(tuple(trt.LINEARS)) and piece.record:
        dtype = torch.float8_e4m3fn if model.scheme.weights == "fp8" else torch.int8
        if piece.dtype in (dtype, torch.int8):  # ModelOpt 0.13 labels FP8 bytes as int8
            return StoredTensor(piece.record, piece.shape, dtype)
    raise DamagedCheckpointError(f"{name} in {file} is {piece}, but the quantization is {_describe(model)}.")


def _merge(pieces: Sequence[LazyTensor], entry: trt.Entry, what: str) -> LazyTensor:
    if len(pieces) == 1:
        return pieces[0]
    if len({piece.dtype for piece in pieces}) > 1:
        raise DamagedCheckpointError(f"The ranks store {what} in different dtypes.")
    parts, start = [], 0
    for section in entry.sections:
        holders = len(pieces) // section.parts
        cuts = [piece.narrow(entry.axis, start, section.part_length) for piece in pieces]
        parts += [_agreed(cuts[first : first + holders], what) for first in range(0, len(pieces), holders)]
        start += section.part_length
    return concatenate(parts, entry.axis, what).narrow(entry.axis, 0, entry.shape[entry.axis])


def _agreed(copies: Sequence[LazyTensor], what: str) -> LazyTensor:
    """One of several copies. Each rank would use its own, so no single tensor can stand for copies that differ."""

    def compute(box: Box) -> torch.Tensor:
        first = copies[0].read_box(box)
        if any(bytes(bytes_of(copy.read_box(box))) != bytes(bytes_of(first)) for copy in copies[1:]):
            raise DamagedCheckpointError(f"The ranks' copies of {what} differ: a rank file is corrupt or misplaced.")
        return first

    return copies[0] if len(copies) == 1 else Computed(copies[0].shape, copies[0].dtype, compute, copies)


def _piece(tensor: LazyTensor, entry: trt.Entry, rank: int, tp: int) -> LazyTensor:
    """What a tensor-parallel rank holds of `tensor`: the reverse of `_merge`."""
    parts, start = [], 0
    for section in entry.sections:
        padded = resized(
            tensor.narrow(entry.axis, start, section.length), entry.axis, section.part_length * section.parts
        )
        parts.append(padded.split(entry.axis, section.parts)[rank * section.parts // tp])
        start += section.length
    return concatenate(parts, entry.axis)


def write(checkpoint: Checkpoint, destination: Destination, options: WriteOptions) -> None:
    """Write quantized tensors, at the layout of their config unless `options` gives another."""
    if checkpoint.format != "qnemo":
        raise CheckpointError("A .qnemo holds quantized weights. Make one with `shardbook quantize`.")
    model = trt.Model.of(checkpoint.config)
    model = dataclasses.replace(model, tp=options.tp or model.tp, pp=options.pp or model.pp)
    if flaw := model.layout_flaw():
        raise CheckpointError(f"Cannot write {destination.target}: {flaw}.")
    mapping = {"world_size": model.tp * model.pp, "tp_size": model.tp, "pp_size": model.pp}
    config = json.dumps({**checkpoint.config, "mapping": mapping}, indent=4).encode()

    def write_rank(output: Output, rank: int) -> None:
        stage, tp_rank = divmod(rank, model.tp)
        pieces = {
            local_name: _piece(checkpoint.tensors[name], entry, tp_rank, model.tp)
            for name, local_name, entry in model.stage_entries(stage, checkpoint.tensors, local=False)
            if name in checkpoint.tensors or not entry.optional
        }
        with output.create(_rank_file(rank), sum(piece.nbytes for piece in pieces.values())) as sink:
            write_tensors(sink, pieces, options)

    def fill(output: Output) -> None:
        ranks = list(range(mapping["world_size"]))
        for rank in ranks if options.compress else options.team.share(ranks, lambda rank: 1):
            write_rank(output, rank)
        if options.team.leads:
            for name, file in checkpoint.artifacts.items():
                output.copy(name, file)
            output.write_marker(CONFIG, config)

    def fill_archive(sink: Sink) -> None:
        with tar_output(sink, destination.target, checkpoint.notes, compress=True) as output:
            fill(output)

    if options.compress:
        destination.write_file(fill_archive)
    else:
        destination.write_folder(fill, CONFIG)


def dequantized(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Checkpoint:
    """A `.qnemo` as a lazy Hugging Face model. Every scale is applied in float32, and the result rounded once."""
    model, stored = trt.Model.of(checkpoint.config), checkpoint.tensors
    dtype = dtype or model.dtype
    config = {**trt.config_to_hf(checkpoint.config, stored), "torch_dtype": dtype_name(dtype)}
    if checkpoint.config.get("rotary_base") is None:
        warn(
            f"The config of {checkpoint.location} has no rotary_base, which ModelOpt 0.49 loses under transformers 5, "
            f"so 10000 is assumed. If the source model's rope_theta differs, add it to {CONFIG} as rotary_base."
        )
    tensors = {theirs: stored[ours].to(dtype) for ours, theirs in trt.OUTSIDE_LAYERS.items() if ours in stored}
    for index in range(model.layers):
        for name, tensor in _layer_weights(model, stored, trt.layer_prefix(index), dtype):
            tensors[f"model.layers.{index}.{name}"] = tensor

    renamed = _tokenizer_files(checkpoint.artifacts)
    artifacts = {
        renamed.get(name, name.rpartition("/")[2]): file
        for name, file in checkpoint.artifacts.items()
        if name in renamed or "/" not in name or "tokenizer" in name  # NeMo 2 keeps one in nemo_context/
    }
    artifacts.pop(TOKENIZER_CONFIG, None)
    return dataclasses.replace(checkpoint, format="hf", tensors=tensors, config=config, artifacts=artifacts)


def _layer_weights(
    model: trt.Model, stored: Mapping[str, LazyTensor], prefix: str, dtype: torch.dtype
) -> Iterator[tuple[str, LazyTensor]]:
    for ours, theirs in trt.NORMS.items():
        yield f"{theirs}.weight", stored[f"{prefix}{ours}.weight"].to(dtype)
    for linear, projections in trt.LINEARS.items():
        weight, bias, steps, smoothing = (
            stored.get(f"{prefix}{linear}.{suffix}") for suffix in ("weight", "bias", trt.WEIGHT_STEP, trt.SMOOTHING)
        )
        if weight is not None and steps is not None and model.scheme:
            weight = dequantize(weight, steps, smoothing, model.scheme.weights, dtype)
        start = 0
        for projection, section in zip(projections, model.rows(linear), strict=True):
            for suffix, tensor in (("weight", weight), ("bias", bias)):
                if tensor is not None:
                    yield f"{projection}.{suffix}", tensor.narrow(0, start, section.length).to(dtype)
            start += section.length


FORMAT = Format(
    "qnemo",
    detect,
    read,
    write,
    marker=CONFIG,
    owns=(re.escape(CONFIG), _RANK_FILE.pattern),
    extras=(r"tokenizer_config\.yaml|tokenizer\.(vocab|merge)_file|" + hf.EXTRAS[0], *hf.EXTRAS[1:]),
)
