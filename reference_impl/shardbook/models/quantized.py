"""Weights that are codes, and the scales that give them their values."""

from dataclasses import replace

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.geometry import Box
from shardbook.models.hf_config import config_dtype, dtype_fields
from shardbook.models.ledger import Ledger
from shardbook.tensors import Computed, LazyTensor, checked_cast

#: The names of an FP8 weight's scale in Hugging Face models. Both multiply the codes, whatever `inv` suggests.
_FP8_SCALES = ("weight_scale_inv", "weight_scale")
_SCALES = (*_FP8_SCALES, "weights_scaling_factor", "per_channel_scale", "scales", "SCB", "weight.absmax")
APPLIED = "scales, which were applied to their weights or serve only quantized kernels"
_RUNTIME_SCALES = (".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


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


def dequantized(checkpoint: Checkpoint, dtype: torch.dtype | None, ledger: Ledger) -> Checkpoint:
    """The checkpoint with each FP8 weight multiplied by its own scale. Other codes are refused."""
    names = quantized_names(checkpoint)
    if not names:
        return checkpoint
    settings = checkpoint.config.get("quantization_config")
    settings = settings if isinstance(settings, dict) else {}
    dtype = dtype or config_dtype(checkpoint.config) or torch.bfloat16
    tensors = dict(checkpoint.tensors)
    for name in names:
        if not tensors[name].dtype.is_floating_point or tensors[name].ndim != 2:
            raise CheckpointError(
                f"{name} holds codes of the scheme {settings.get('quant_method', 'unknown')!r}. Only FP8 matrices and "
                ".qnemo files can be dequantized. Start from the model that it was quantized from."
            )
        candidates = [name.removesuffix("weight") + scale for scale in _FP8_SCALES]
        scale = next((each for each in candidates if each in tensors), None)
        if scale is None:
            raise CheckpointError(f"{name} holds FP8 codes, but their scale is missing: expected {some(candidates)}.")
        tensors[name] = _scaled(name, tensors[name], tensors.pop(scale), settings.get("weight_block_size"), dtype)
        ledger.drop([scale], APPLIED)
    runtime = [name for name in tensors if name.endswith(_RUNTIME_SCALES)]
    ledger.drop(runtime, APPLIED)
    config = checkpoint.config
    if config:
        config = ledger.update(config, {"quantization_config": None, **dtype_fields(config, dtype)})
        config.pop("quantization_config", None)
    return replace(checkpoint, tensors={name: tensors[name] for name in tensors if name not in runtime}, config=config)


def _scaled(name: str, codes: LazyTensor, scale: LazyTensor, block: object, dtype: torch.dtype) -> LazyTensor:
    """`codes` times a scale for the tensor, for each row, or for each block."""
    rows, columns = codes.shape
    if scale.numel == 1:
        scale, height, width = scale.reshape((1, 1)), rows, columns
    elif scale.shape in ((rows,), (rows, 1)):
        scale, height, width = scale.reshape((rows, 1)), 1, columns
    elif isinstance(block, list) and len(block) == 2 and all(type(each) is int and each > 0 for each in block):
        height, width = block
    else:
        raise CheckpointError(
            f"The scale of {name} has the shape {scale.shape}, and no quantization_config.weight_block_size says "
            "which block each entry covers. Give the model's config.json with --config."
        )
    if scale.shape != (-(-rows // height), -(-columns // width)) or not scale.dtype.is_floating_point:
        raise CheckpointError(f"The scale of {name}, {scale}, does not fit {codes} in blocks of {height} x {width}.")

    def compute(box: Box) -> torch.Tensor:
        row, column = (torch.arange(start, stop) for start, stop in zip(box.offset, box.end, strict=True))
        scales = scale.read().float()[row // height][:, column // width]
        return scales.mul_(codes.read_box(box).float())

    return checked_cast(Computed(codes.shape, torch.float32, compute, [codes, scale]), dtype, name)
