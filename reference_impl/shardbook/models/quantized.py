"""Weights that are codes, and the scales that give them their values."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some, warn
from shardbook.geometry import Box, Shape
from shardbook.models import compressed_tensors as ct
from shardbook.models.codes import float_values, fp4_values
from shardbook.models.hf_config import config_dtype, dtype_fields
from shardbook.models.ledger import Ledger
from shardbook.tensors import Computed, LazyTensor, checked_cast, concatenate, dtype_name, is_packed

#: What a weight's name is followed by in that of its scale. Both multiply the codes, whatever `inv` suggests.
_PLAIN_SCALES = ("_scale_inv", "_scale")
#: Likewise, for tensors that would take part in the values in a way that is not implemented.
_OTHER_FACTORS = ("_zero_point", "_g_idx", "_scale_2", "_global_scale")
_SCALES = (
    *(f"{weight}{scale}" for weight in ("weight", "down_proj") for scale in (*_PLAIN_SCALES, "_scales")),
    *("weights_scaling_factor", "per_channel_scale", "scales", "SCB", "weight.absmax"),
)
APPLIED = "scales, which were applied to their weights or serve only quantized kernels"
_RUNTIME_SCALES = (
    ".input_scale",
    ".input_zero_point",
    ".input_scale_ub",
    "activation_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
)
_MX_BLOCK = 32
#: Where ModelOpt describes a folder's codes, in place of a quantization_config.
SCHEME_FILE = "hf_quant_config.json"


def _is_codes(tensor: LazyTensor) -> bool:
    return tensor.dtype != torch.bool and (tensor.dtype.itemsize == 1 or not tensor.dtype.is_floating_point)


def quantized_names(checkpoint: Checkpoint) -> list[str]:
    """The weights that are codes, if the checkpoint has scales or says that it is quantized."""
    tensors = checkpoint.tensors
    scale_endings = tuple(f".{scale}" for scale in _SCALES)
    if not checkpoint.config.get("quantization_config") and not any(
        f".{name}".endswith(scale_endings) for name in tensors
    ):
        return []
    endings = ("weight", "weight_packed", "_blocks", "_proj")
    return [name for name, tensor in tensors.items() if name.endswith(endings) and _is_codes(tensor)]


def stated_scheme(config: Mapping[str, Any]) -> dict[str, Any]:
    scheme = config.get("quantization_config")
    return scheme if isinstance(scheme, dict) else {}


def dequantized(checkpoint: Checkpoint, dtype: torch.dtype | None, ledger: Ledger) -> Checkpoint:
    """The checkpoint with each weight multiplied by its own scales. Codes that are not understood are refused."""
    names = quantized_names(checkpoint)
    if not names:
        return checkpoint
    stored, config = checkpoint.tensors, checkpoint.config
    scheme = stated_scheme(config)
    if scheme.get("transform_config"):
        raise CheckpointError(
            "The quantization_config has a transform_config, so its weights may be rotated, and that is not undone. "
            "Start from the model that it was quantized from."
        )
    if dtype is None:
        dtype = config_dtype(config) or torch.bfloat16
        ledger.note(f"The quantized weights were dequantized to {dtype_name(dtype)}. --dtype chooses another type.")
    tensors, spent = dict(stored), [name for name in stored if name.endswith(_RUNTIME_SCALES)]
    for name in names:
        if name.endswith("_proj_blocks") and scheme.get("quant_method", "mxfp4") == "mxfp4":
            weight = name.removesuffix("_blocks")
            scale = _scale_name(name, "MXFP4", [f"{weight}_scales"], stored)
            # The cast comes first, so that a reader who transposes an expert back gets it in its stored order.
            tensors[weight] = checked_cast(_mxfp4(name, tensors.pop(name), stored[scale]), dtype, name).permute(0, 2, 1)
        else:
            weight = name.removesuffix("_packed")
            codes = _plain_codes(name, weight, stored, scheme)
            kind = "FP8" if codes.dtype.is_floating_point else "integer"
            scale = _scale_name(name, kind, [weight + ending for ending in _PLAIN_SCALES], stored)
            tensors[weight] = checked_cast(_in_blocks(name, codes, stored[scale], scheme), dtype, name)
            if weight != name:
                del tensors[name]
            spent += filter(stored.__contains__, [f"{weight}_shape"])
        if weight != name and weight in stored:
            raise CheckpointError(f"Both {name} and {weight} are stored, so it is not clear which to use.")
        spent.append(scale)
    ledger.drop(spent, APPLIED)
    for name in spent:
        del tensors[name]
    if config:
        config = ledger.update(config, {"quantization_config": None, **dtype_fields(config, dtype)})
        config.pop("quantization_config", None)
    artifacts = {name: file for name, file in checkpoint.artifacts.items() if name != SCHEME_FILE}
    return replace(checkpoint, tensors=tensors, config=config, artifacts=artifacts)


def _scale_name(name: str, kind: str, candidates: list[str], tensors: Mapping[str, LazyTensor]) -> str:
    if scale := next(filter(tensors.__contains__, candidates), None):
        return scale
    raise CheckpointError(f"{name} holds {kind} codes, but their scale is missing: expected {some(candidates)}.")


def _plain_codes(name: str, weight: str, tensors: Mapping[str, LazyTensor], scheme: Mapping[str, Any]) -> LazyTensor:
    """The codes in the tensor `name`, if one set of scales is all that stands between them and `weight`."""
    stored, others = tensors[name], [weight + ending for ending in _OTHER_FACTORS if weight + ending in tensors]
    is_fp8 = dtype_name(stored.dtype).startswith("float8") and stored.ndim in (2, 3)
    codes = None if others else stored if is_fp8 else ct.integer_codes(name, tensors, scheme)
    if codes is None:
        raise CheckpointError(
            f"{name} holds codes of the scheme {scheme.get('quant_method', 'unknown')!r}"
            f"{f', with {some(others)}' * bool(others)}. Only FP8 with one set of scales, GPT-OSS's MXFP4, symmetric "
            "integers by compressed-tensors and .qnemo files can be dequantized. "
            "Start from the model that it was quantized from."
        )
    return codes


def _mxfp4(name: str, blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """[expert, out, in], from 16 bytes and one power of two for every 32 inputs."""
    if blocks.ndim != 4 or blocks.shape != (*scales.shape, _MX_BLOCK // 2) or blocks.dtype != torch.uint8:
        raise CheckpointError(
            f"{name}, {blocks}, does not fit its scale, {scales}. MXFP4 has 16 bytes for each of [expert, row, block]."
        )

    def compute(box: Box) -> torch.Tensor:
        covered = _blocks_under(box, (1, 1, _MX_BLOCK))
        values = fp4_values(blocks.read_box(Box((*covered.offset, 0), (*covered.shape, _MX_BLOCK // 2))))
        return values.flatten(2).narrow(2, box.offset[2] % _MX_BLOCK, box.shape[2])

    codes = Computed((*scales.shape[:2], scales.shape[2] * _MX_BLOCK), torch.float32, compute, [blocks])
    return _scaled(name, codes, scales, (1, 1, _MX_BLOCK))


def _in_blocks(name: str, codes: LazyTensor, scale: LazyTensor, scheme: Mapping[str, Any]) -> LazyTensor:
    """A matrix, or a stack of experts, with a scale for each block, for each row or column, or for all of it."""
    if scale.ndim < codes.ndim or scale.numel == 1:
        scale = scale.reshape((*scale.shape, 1, 1, 1)[: codes.ndim])
    stated = {(1,) * (codes.ndim - 2) + block for block in _stated_blocks(scheme)}
    fitting = [block for block in stated if _grid(codes.shape, block) == scale.shape]
    if name.endswith(".gate_up_proj") and codes.shape[1] % 2 == 0:
        # transformers appends the up scales to the gate scales, and so starts a new block where the up rows begin.
        half = codes.shape[1] // 2
        for block in (block for block in stated if codes.ndim == 3 and half % block[1]):
            experts, rows, columns = _grid((codes.shape[0], half, codes.shape[2]), block)
            if scale.shape == (experts, 2 * rows, columns):
                if block in fitting:
                    raise CheckpointError(
                        f"The {half} gate rows of {name} end inside a block of {block[1]}, and nothing says whether "
                        "the up rows start a new one. Start from the files that hold the experts one by one."
                    )
                halves = zip(codes.split(1, 2), scale.split(1, 2), strict=True)
                return concatenate([_scaled(name, *each, block) for each in halves], 1, name)
    if len(fitting) == 1:
        return _scaled(name, codes, scale, fitting[0])
    if scale.ndim == codes.ndim and all(count in (1, n) for count, n in zip(scale.shape, codes.shape, strict=True)):
        return _scaled(name, codes, scale, tuple(map(operator.floordiv, codes.shape, scale.shape)))
    if stated:
        sizes = " or ".join(f"{block[-2]} x {block[-1]}" for block in sorted(stated))
        raise CheckpointError(f"The scale of {name}, {scale}, does not fit {codes} in blocks of {sizes}.")
    raise CheckpointError(
        f"The scale of {name} has the shape {scale.shape}, and no quantization_config.weight_block_size says "
        "which block each entry covers. Give the model's config.json with --config."
    )


def _stated_blocks(scheme: Mapping[str, Any]) -> Iterator[Shape]:
    """The rows and columns that share a scale, in the words of transformers and in those of compressed-tensors."""
    blocks, groups = [scheme.get("weight_block_size")], scheme.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(weights := group.get("weights"), dict):
            blocks += [weights.get("block_structure"), [1, weights.get("group_size")]]
    for block in blocks:
        if isinstance(block, list) and len(block) == 2 and all(type(each) is int and each > 0 for each in block):
            yield tuple(block)


def _grid(shape: Shape, block: Shape) -> Shape:
    """How many blocks there are along each axis. The last may be partial."""
    return tuple(-(-length // size) for length, size in zip(shape, block, strict=True))


def _blocks_under(box: Box, block: Shape) -> Box:
    first = tuple(map(operator.floordiv, box.offset, block))
    return Box(first, tuple(map(operator.sub, _grid(box.end, block), first)))


def _scaled(name: str, codes: LazyTensor, scale: LazyTensor, block: Shape) -> LazyTensor:
    """`codes` times the scale of their `block`, in float32. A read takes only the scales that it needs."""
    if not (scale.dtype.is_floating_point or scale.dtype == torch.uint8) or is_packed(scale.dtype):
        raise CheckpointError(f"The scale of {name}, {scale}, holds neither floats nor E8M0 exponents.")
    has_warned = False

    def compute(box: Box) -> torch.Tensor:
        nonlocal has_warned
        covered = _blocks_under(box, block)
        steps = float_values(scale.read_box(covered))
        if not (has_warned or steps.isfinite().all()):
            has_warned = True
            warn(f"{name} has a scale that is NaN or Inf, and so are the values of that block.")
        # The last axis goes first, while there are few rows to spread.
        for axis in reversed(range(codes.ndim)):
            if 1 < covered.shape[axis] < box.shape[axis]:
                of_each = torch.arange(box.offset[axis], box.end[axis]) // block[axis] - covered.offset[axis]
                steps = steps.index_select(axis, of_each)
        return float_values(codes.read_box(box)).mul_(steps)

    return Computed(codes.shape, torch.float32, compute, [codes, scale])
