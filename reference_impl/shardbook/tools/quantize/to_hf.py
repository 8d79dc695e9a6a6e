"""The output for transformers and vLLM: a Hugging Face folder in the compressed-tensors layout."""

import math
from collections.abc import Iterator, Mapping
from typing import ClassVar

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, warn
from shardbook.formats import hf
from shardbook.models import compressed_tensors as ct
from shardbook.models.codes import CODE_RANGE
from shardbook.models.hf_config import dtype_fields
from shardbook.models.tokenizer.contents import has_vocabulary
from shardbook.tensors import LazyTensor
from shardbook.tools.quantize.decoder import PROJECTIONS, Decoder, Weights
from shardbook.tools.quantize.layout import DEFAULT_GROUP_SIZE, Layout, Plan, QuantizedLayer

_KERNEL_GROUP_SIZES = (32, 64, 128)


class HfLayout(Layout):
    format = hf.FORMAT
    linears: ClassVar = {name: (name,) for name in PROJECTIONS}
    folds = True

    def __init__(self, decoder: Decoder, plan: Plan) -> None:
        super().__init__(decoder, plan)
        widths = {name: decoder.tensors[f"model.layers.0.{name}.weight"].shape[1] for name in PROJECTIONS}
        for name, width in widths.items():
            if plan.scheme.weights == "int4" and width % plan.group_size:
                fitting = math.gcd(*widths.values(), DEFAULT_GROUP_SIZE)
                advice = f"--group-size {fitting}" if fitting > 2 else "--algorithm int8_wo"  # which is then no larger
                raise CheckpointError(
                    f"Cannot quantize this way: {name} has {width} inputs, which do not form groups of "
                    f"{plan.group_size}. Try {advice}."
                )
        if not has_vocabulary(decoder.artifacts):
            warn("The checkpoint has no tokenizer, so the output has none either. Pass --tokenizer to add one.")

    @property
    def step_dtype(self) -> torch.dtype:
        return self.plan.dtype  # transformers would round wider steps to this type as it loads them

    def layer_tensors(self, index: int, layer: QuantizedLayer) -> Weights:
        scheme = self.plan.scheme
        stored = {name: self.cast(values) for name, values in layer.others.items()}
        for linear, matrix in layer.matrices.items():
            tensors = ct.code_tensors(matrix.codes, scheme.weights, is_packed=not scheme.inputs)
            tensors[ct.WEIGHT_STEP] = self.cast(matrix.steps.flatten() if scheme.weights == "fp8" else matrix.steps)
            if matrix.input_step is not None:
                tensors[ct.INPUT_STEP] = self.cast(matrix.input_step.reshape(1))
            stored |= {f"{linear}.{suffix}": tensor for suffix, tensor in tensors.items()}
        for name, peak in zip(ct.KV_STEPS, layer.cache_peaks or (), strict=False):
            # Room for twice the peak costs a float nothing, and a power of two is exact in any type.
            exponent = math.ceil(math.log2(max(2 * peak / CODE_RANGE["fp8"][1], 2**-14)))
            stored[name] = self.cast(torch.tensor([2.0**exponent]))
        return {f"model.layers.{index}.{name}": tensor for name, tensor in stored.items()}

    def checkpoint(self, layers: Mapping[str, LazyTensor]) -> Checkpoint:
        decoder, plan = self.decoder, self.plan
        outside = ("model.embed_tokens.weight", "model.norm.weight", decoder.head_name)
        tensors = {name: self.unquantized(name) for name in outside} | dict(layers)
        section = ct.quantization_config(plan.scheme.weights, plan.scheme.inputs, plan.group_size, plan.kv_cache)
        config = {**decoder.config, **dtype_fields(decoder.config, plan.dtype), "quantization_config": section}
        return Checkpoint(
            self.format.name, tensors, config=config, artifacts=decoder.artifacts, dialect=self.format.dialect
        )

    def notes(self) -> Iterator[str]:
        if self.plan.scheme.smooths:
            yield "The smoothing factors were multiplied into the norms and into the rows of v_proj and up_proj."
        if self.plan.scheme.weights == "int4" and self.plan.group_size not in _KERNEL_GROUP_SIZES:
            yield f"vLLM's Marlin kernels take groups of 32, 64 or 128, not {self.plan.group_size}."
