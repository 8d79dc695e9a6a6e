"""The compressed-tensors layout: a Hugging Face folder whose config.json says how its linear layers are quantized."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from shardbook.errors import CheckpointError, some
from shardbook.geometry import Box
from shardbook.models.codes import CODE_RANGE, stored_codes
from shardbook.tensors import Computed, LazyTensor

METHOD = "compressed-tensors"
#: How the names of a linear layer's tensors end. Packed codes take the place of its ``weight``.
PACKED, SHAPE, WEIGHT_STEP, INPUT_STEP = "weight_packed", "weight_shape", "weight_scale", "input_scale"
KV_STEPS = ("self_attn.k_scale", "self_attn.v_scale")
_KINDS = {"fp8": ("float", 8), "int8": ("int", 8), "int4": ("int", 4)}


class Rounding(NamedTuple):
    """How the runtime rounds an activation: with a stored step, or with one that it finds for each token."""

    kind: str
    is_dynamic: bool
    #: How many of a token's values share a step that is found at run time, if not all.
    group_size: int | None

    def step_for(self, values: torch.Tensor) -> torch.Tensor:
        low, high = CODE_RANGE[self.kind]
        size = self.group_size or values.shape[-1]
        peaks = values.abs().unflatten(-1, (-1, size)).amax(dim=-1)
        return (peaks.clamp(min=1e-30) / ((high - low) / 2)).repeat_interleave(size, dim=-1)


def _arguments(kind: str, strategy: str, **more: int) -> dict[str, Any]:
    number, bits = _KINDS[kind]
    return {"type": number, "num_bits": bits, "strategy": strategy, "symmetric": True, "dynamic": False, **more}


def quantization_config(weights: str, inputs: str | None, group_size: int, kv_cache: bool) -> dict[str, Any]:
    """The section of config.json for a model whose linear layers are all quantized alike, except the output head."""
    # vLLM has kernels for weights that meet 16-bit inputs only if they are packed, even at 8 bits.
    format = {"fp8": "float-quantized", "int8": "int-quantized"}[weights] if inputs else "pack-quantized"
    strategy = {"fp8": "tensor", "int8": "channel", "int4": "group"}[weights]
    group = {
        "targets": ["Linear"],
        "format": format,
        "weights": _arguments(weights, strategy, **({"group_size": group_size} if strategy == "group" else {})),
        "input_activations": _arguments(inputs, "tensor") if inputs else None,
    }
    return {
        "quant_method": METHOD,
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": _arguments("fp8", "tensor") if kv_cache else None,
    }


def code_tensors(codes: torch.Tensor, kind: str, is_packed: bool) -> dict[str, torch.Tensor]:
    """A matrix of codes as the folder holds it, by the end of each tensor's name."""
    if not is_packed:
        return {"weight": stored_codes(codes, kind)}
    bits = _KINDS[kind][1]
    # Each code is counted up from the lowest. A row's codes fill 32-bit words, from the low end of each.
    fields = functional.pad((codes - CODE_RANGE[kind][0]).to(torch.uint8), (0, -codes.shape[1] % (32 // bits)))
    fields = fields[:, 0::2] | fields[:, 1::2] << 4 if bits == 4 else fields
    return {PACKED: fields.contiguous().view(torch.int32), SHAPE: torch.tensor(codes.shape)}


def integer_codes(name: str, tensors: Mapping[str, LazyTensor], scheme: Mapping[str, Any]) -> LazyTensor | None:
    """The matrix of INT8 or INT4 codes that the tensor `name` holds, if that is what it holds."""
    stored, stated = tensors[name], [group.get("weights") for group in _groups(scheme)]
    integers = [each for each in stated if isinstance(each, dict) and each.get("type", "int") == "int"]
    if not integers or stored.ndim != 2 or not all(each.get("symmetric", True) for each in integers):
        return None
    if not name.endswith(PACKED):
        return stored if stored.dtype == torch.int8 else None
    recorded = tensors.get(shape_name := name.removesuffix(PACKED) + SHAPE)
    if recorded is None or recorded.shape != (2,) or recorded.dtype not in (torch.int32, torch.int64):
        raise CheckpointError(f"{name} needs its rows and columns in {shape_name}, but found {recorded}.")
    rows, columns = recorded.read().tolist()
    widths = [bits for bits in (4, 8) if any(each.get("num_bits", 8) == bits for each in integers)]
    fitting = [bits for bits in widths if stored.shape == (rows, -(-columns * bits // 32))]
    if len(fitting) != 1 or stored.dtype != torch.int32:
        raise CheckpointError(
            f"{name}, {stored}, does not hold {rows} x {columns} codes of 4 or 8 bits. "
            f"The config states {some(str(each.get('num_bits', 8)) for each in integers)} bits."
        )
    bits, in_word = fitting[0], 32 // fitting[0]

    def compute(box: Box) -> torch.Tensor:
        first, last = box.offset[1] // in_word, -(-box.end[1] // in_word)
        words = stored.read_box(Box((box.offset[0], first), (box.shape[0], last - first)))
        fields = words.contiguous().view(torch.uint8)
        fields = torch.stack([fields & 15, fields >> 4], dim=2).flatten(1) if bits == 4 else fields
        return (fields.narrow(1, box.offset[1] % in_word, box.shape[1]) - (1 << bits - 1)).view(torch.int8)

    return Computed((rows, columns), torch.int8, compute, [stored])


def _groups(scheme: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = scheme.get("config_groups") if scheme.get("quant_method") == METHOD else None
    return [each for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []


def activation_roundings(scheme: Mapping[str, Any]) -> tuple[Rounding | None, Rounding | None]:
    """How the inputs of the quantized linear layers are rounded, and how the KV cache is. Refuses any other way."""
    groups = _groups(scheme)
    inputs = {_rounding(group.get("input_activations"), "input_activations") for group in groups}
    if len(inputs) > 1 or any(group.get("output_activations") for group in groups):
        raise CheckpointError("Its config_groups round outputs, or round the inputs of different layers differently.")
    return next(iter(inputs), None), _rounding(scheme.get("kv_cache_scheme"), "kv_cache_scheme")


def _rounding(stated: object, field: str) -> Rounding | None:
    if stated is None:
        return None
    if isinstance(stated, dict) and stated.get("scale_dtype"):
        raise CheckpointError(f"Its {field} rounds the steps too, to {stated['scale_dtype']!r:.40}.")
    if isinstance(stated, dict) and stated.get("symmetric", True):
        number = stated.get("type", "int"), stated.get("num_bits", 8)
        how, size = (stated.get("strategy"), stated.get("dynamic", False)), stated.get("group_size")
        for kind in (kind for kind, each in _KINDS.items() if each == number):
            if how in (("tensor", False), ("token", True)):
                return Rounding(kind, how[1], None)
            if how == ("group", True) and type(size) is int and size > 0:
                return Rounding(kind, True, size)
    raise CheckpointError(
        f"Its {field} is not symmetric FP8, INT8 or INT4 with one stored step, or with steps found for each token."
    )
