"""TensorRT-LLM's dialect: how its ranks share quantized weights, and the way back to Hugging Face's real values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from shardbook.checkpoint import Checkpoint, Dialect, Parallel, Rank
from shardbook.errors import CheckpointError, DamagedCheckpointError, some, warn
from shardbook.formats.qnemo import CONFIG, TOKENIZER_CONFIG, rank_file, tokenizer_files
from shardbook.geometry import Box
from shardbook.models import tensorrt_llm as trt
from shardbook.models.codes import dequantize
from shardbook.models.keys import Tensors
from shardbook.models.tensorrt_llm import Architecture, SplitTensor
from shardbook.tensors import (
    Computed,
    LazyTensor,
    StoredTensor,
    bytes_of,
    checked_cast,
    concatenate,
    dtype_name,
    resized,
)


def merged(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with its ranks' pieces joined, once each is known to be what the config calls for."""
    model, folder = Architecture.of(checkpoint.config), checkpoint.location
    if flaw := model.layout_flaw():
        raise DamagedCheckpointError(f"{folder}/{CONFIG} cannot be right: {flaw}.")
    tensors: Tensors = {}
    for stage in range(model.pp):
        ranks = (Rank(tp, stage) for tp in range(model.tp))
        files = [(f"{folder}/{rank_file(each, checkpoint.parallel)}", checkpoint.ranks[each][0]) for each in ranks]
        tensors.update(_stage(files, model, stage, folder))
    return replace(
        checkpoint, tensors=tensors, ranks={}, details=checkpoint.details | {"quantization": _describe(model)}
    )


def _describe(model: Architecture) -> str:
    parts = [model.scheme.quant_algo if model.scheme else "none"]
    if model.group_size > 1:
        parts.append(f"groups of {model.group_size}")
    if model.kv_cache:
        parts.append(f"{model.kv_cache.upper()} KV cache")
    return ", ".join(parts)


def _stage(
    ranks: list[tuple[str, Tensors]], model: Architecture, stage: int, folder: object
) -> Iterator[tuple[str, LazyTensor]]:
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


def _take(file: str, stored: Tensors, name: str, entry: SplitTensor, model: Architecture) -> LazyTensor:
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


def _merge(pieces: Sequence[LazyTensor], entry: SplitTensor, what: str) -> LazyTensor:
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


def _piece(tensor: LazyTensor, entry: SplitTensor, rank: int, tp: int) -> LazyTensor:
    """What a tensor-parallel rank holds of `tensor`: the reverse of `_merge`."""
    parts, start = [], 0
    for section in entry.sections:
        padded = resized(
            tensor.narrow(entry.axis, start, section.length), entry.axis, section.part_length * section.parts
        )
        parts.append(padded.split(entry.axis, section.parts)[rank * section.parts // tp])
        start += section.length
    return concatenate(parts, entry.axis)


def split(checkpoint: Checkpoint, parallel: Parallel) -> Checkpoint:
    """The inverse of `merged`, for any sizes."""
    model = replace(Architecture.of(checkpoint.config), tp=parallel.tp, pp=parallel.pp)
    if flaw := model.layout_flaw():
        raise CheckpointError(f"Cannot split the model: {flaw}.")

    def pieces(rank: Rank) -> Tensors:
        return {
            local_name: _piece(checkpoint.tensors[name], entry, rank.tp, model.tp)
            for name, local_name, entry in model.stage_entries(rank.pp, checkpoint.tensors, local=False)
            if name in checkpoint.tensors or not entry.optional
        }

    return replace(checkpoint, parallel=parallel, ranks={rank: [pieces(rank)] for rank in parallel.ranks()})


def dequantized(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Checkpoint:
    """A `.qnemo` as a lazy Hugging Face model. Every scale is applied in float32, and the result rounded once."""
    model, stored = Architecture.of(checkpoint.config), checkpoint.tensors
    dtype = dtype or model.dtype
    config = {**trt.config_to_hf(checkpoint.config, stored), "torch_dtype": dtype_name(dtype)}
    if checkpoint.config.get("rotary_base") is None:
        warn(
            f"The config of {checkpoint.location} has no rotary_base, which ModelOpt 0.49 loses under transformers 5, "
            f"so 10000 is assumed. If the source model's rope_theta differs, add it to {CONFIG} as rotary_base."
        )
    tensors = {theirs: stored[ours] for ours, theirs in trt.OUTSIDE_LAYERS.items() if ours in stored}
    for index in range(model.layers):
        for name, tensor in _layer_weights(model, stored, trt.layer_prefix(index)):
            tensors[f"model.layers.{index}.{name}"] = tensor
    tensors = {name: checked_cast(tensor, dtype, name) for name, tensor in tensors.items()}

    renamed = tokenizer_files(checkpoint.artifacts)
    artifacts = {
        renamed.get(name, name.rpartition("/")[2]): file
        for name, file in checkpoint.artifacts.items()
        if name in renamed or "/" not in name or "tokenizer" in name  # NeMo 2 keeps one in nemo_context/
    }
    artifacts.pop(TOKENIZER_CONFIG, None)
    return replace(checkpoint, dialect=Dialect.HF, tensors=tensors, config=config, artifacts=artifacts)


def _layer_weights(
    model: Architecture, stored: Mapping[str, LazyTensor], prefix: str
) -> Iterator[tuple[str, LazyTensor]]:
    for ours, theirs in model.norms.items():
        yield f"{theirs}.weight", stored[f"{prefix}{ours}.weight"]
    for linear, projections in trt.LINEARS.items():
        weight, bias, steps, smoothing = (
            stored.get(f"{prefix}{linear}.{suffix}") for suffix in ("weight", "bias", trt.WEIGHT_STEP, trt.SMOOTHING)
        )
        if weight is not None and steps is not None and model.scheme:
            weight = dequantize(weight, steps, smoothing, model.scheme.weights)
        start = 0
        for projection, section in zip(projections, model.rows(linear), strict=True):
            for suffix, tensor in (("weight", weight), ("bias", bias)):
                if tensor is not None:
                    yield f"{projection}.{suffix}", tensor.narrow(0, start, section.length)
            start += section.length
