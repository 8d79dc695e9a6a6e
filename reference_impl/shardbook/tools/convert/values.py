"""The steps of a conversion that change values and not names: applying quantization scales, and casting."""

import re
from dataclasses import replace

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.models import quantized
from shardbook.models.dialects import trtllm
from shardbook.models.dialects.nemo import PRECISIONS
from shardbook.models.hf_config import dtype_fields
from shardbook.models.model import Request
from shardbook.models.optimizer import is_optimizer_state
from shardbook.models.tables import all_families
from shardbook.tensors import LazyTensor, checked_cast


def real_values(source: Checkpoint, request: Request) -> Checkpoint:
    """The checkpoint with each quantized weight multiplied by its scales."""
    if source.dialect is Dialect.TENSORRT_LLM:
        request.ledger.drop((name for name in source.tensors if "scaling_factor" in name), quantized.APPLIED)
        return trtllm.dequantized(source, request.dtype)
    if request.config and quantized.quantized_names(source):
        source = replace(source, config=source.config | request.config)
    return quantized.dequantized(source, request.dtype, request.ledger)


def cast(source: Checkpoint, request: Request) -> Checkpoint:
    """Cast the weights. Optimizer state keeps its precision, and tied weights stay one tensor."""
    dtype, ledger = request.dtype, request.ledger
    if dtype is None:
        return source
    rows = [row for family in all_families() for row in family.weights if row.float32]
    precise = tuple(re.sub(r".*\}", "", name) for row in rows for name in (row.megatron, *row.hf_names))
    tensors, done = dict(source.tensors), dict[int, LazyTensor]()
    for name, tensor in source.tensors.items():
        if not tensor.dtype.is_floating_point or is_optimizer_state(name):
            continue
        if tensor.dtype.itemsize == 1:
            ledger.note("FP8 tensors were not cast, since there are no scales to give them their values.")
        elif name.endswith(precise) and dtype.itemsize < tensor.dtype.itemsize == 4:
            ledger.note(f"Each {name.rpartition('.')[2]} stays float32, as the model needs it.")
        else:
            tensors[name] = done.setdefault(id(tensor), checked_cast(tensor, dtype, name))
    config = source.config
    if "model_type" in config:
        config = ledger.update(config, dtype_fields(config, dtype))
    elif "precision" in config:
        config = ledger.update(config, {"precision": PRECISIONS.get(dtype, 32)})
    return replace(source, tensors=tensors, config=config)
