"""The steps of a conversion that change values and not names: applying quantization scales, and casting."""

import re
from dataclasses import replace

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, some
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


def with_scheme(source: Checkpoint, request: Request) -> Request:
    """For codes that are kept: a given config has to say what they mean, or they would be loaded as weights."""
    if (
        not request.config
        or quantized.stated_scheme(request.config)
        or not (names := quantized.quantized_names(source))
    ):
        return request
    if scheme := quantized.stated_scheme(source.config):
        return replace(request, config={**request.config, "quantization_config": scheme})
    if quantized.SCHEME_FILE not in source.artifacts:
        raise CheckpointError(
            f"{some(names, 2)} are quantized, but the config has no quantization_config to say how. "
            "Give the config that they came with."
        )
    return request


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
