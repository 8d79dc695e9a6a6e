"""Calibrate and quantize one decoder layer."""

from dataclasses import dataclass

import torch

from shardbook.errors import CheckpointError
from shardbook.models import tensorrt_llm as trt
from shardbook.models.codes import CODE_RANGE, rounded, stored_codes
from shardbook.models.tensorrt_llm import Architecture, Scheme
from shardbook.tensors import dtype_name
from shardbook.tools.quantize.algorithms import Quantized, quantize_matrix
from shardbook.tools.quantize.decoder import Decoder, Weights
from shardbook.tools.quantize.statistics import InputStatistics

#: Linear layers that read the same input. The runtime may fuse them, so they share every scale that is not per row.
_SAME_INPUT = (("attention.qkv",), ("attention.dense",), ("mlp.fc", "mlp.gate"), ("mlp.proj",))


@dataclass(frozen=True)
class LayerReport:
    """One decoder layer. An error is the norm of the difference over the norm of the original."""

    source_bytes: int
    bytes: int
    weight_error: float
    #: For each linear layer, on a sample of its calibration inputs, with those quantized as well. Empty without any.
    output_errors: dict[str, float]


class Observer:
    """A `Tap` that records statistics of a layer's inputs, keys and values, and changes none of them."""

    def __init__(self, tokens: int, correlations: bool) -> None:
        self.inputs = {trt.LINEARS[group[0]][0]: InputStatistics(tokens, correlations) for group in _SAME_INPUT}
        self.cache_peaks = {"k_cache": 0.0, "v_cache": 0.0}

    def __call__(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if name in self.inputs:
            self.inputs[name].add(values)
        elif name in self.cache_peaks:
            self.cache_peaks[name] = max(self.cache_peaks[name], values.abs().max().item())
        return values


def quantize_layer(
    decoder: Decoder, index: int, hidden: torch.Tensor | None, model: Architecture, scheme: Scheme, compensate: bool
) -> tuple[Weights, LayerReport]:
    """Quantize layer `index`, and return its tensors under TensorRT-LLM's names.

    `hidden` is the layer's input for the calibration text, and is overwritten with the layer's output.
    """
    weights, observer = decoder.read_layer(index), None
    if hidden is not None:
        observer = Observer(hidden.shape[0] * hidden.shape[1], compensate)
        decoder.run_layer(index, weights, hidden, observer)
        if not hidden.abs().max().isfinite():
            raise CheckpointError(f"Layer {index} gives NaN or Inf on the calibration text. Check the source model.")
    stored = {f"{ours}.weight": cast(weights[f"{theirs}.weight"], model.dtype) for ours, theirs in trt.NORMS.items()}
    squared_error, squared_size, output_errors = 0.0, 0.0, {}
    for group in _SAME_INPUT:
        projections = [projection for linear in group for projection in trt.LINEARS[linear]]
        weight = torch.cat([weights.pop(f"{projection}.weight") for projection in projections])
        inputs = observer.inputs.pop(projections[0]) if observer else None
        quantized = quantize_matrix(weight, inputs, scheme, model.group_size, model.dtype)
        for linear, original, part in zip(group, weight.chunk(len(group)), quantized.chunk(len(group)), strict=True):
            stored |= {f"{linear}.{suffix}": tensor for suffix, tensor in _tensors(part, scheme, model.dtype).items()}
            if biases := [weights[f"{name}.bias"] for name in trt.LINEARS[linear] if f"{name}.bias" in weights]:
                stored[f"{linear}.bias"] = cast(torch.cat(biases), model.dtype)
            restored = part.weight()
            squared_error += torch.dist(restored, original).item() ** 2
            squared_size += original.norm().item() ** 2
            if inputs:
                output_errors[linear] = _output_error(original, restored, part, inputs.sample, scheme)
    if observer and model.kv_cache:
        # ModelOpt never lets this step fall below 1, which costs nothing unless keys and values are tiny.
        key, value = (max(1.0, peak / CODE_RANGE["fp8"][1]) for peak in observer.cache_peaks.values())
        stored |= zip(trt.KV_STEPS, (torch.tensor([step]) for step in (max(key, value), key, value)), strict=True)

    source = sum(tensor.nbytes for name, tensor in decoder.tensors.items() if name.startswith(f"model.layers.{index}."))
    size = sum(tensor.nbytes for tensor in stored.values())
    report = LayerReport(source, size, (squared_error / (squared_size or 1)) ** 0.5, output_errors)
    return {name: tensor.cpu() for name, tensor in stored.items()}, report


def cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert a tensor that stays unquantized to `dtype`, and refuse a value that is not finite there."""
    result = values.to(dtype)
    if not result.isfinite().all():
        remedy = "Pass --dtype bfloat16" if values.isfinite().all() else "Use an earlier checkpoint"
        raise CheckpointError(
            f"The model holds {values.abs().max().item():g}, not finite in {dtype_name(dtype)}. {remedy}."
        )
    return result


def _tensors(matrix: Quantized, scheme: Scheme, dtype: torch.dtype) -> Weights:
    steps = matrix.steps if scheme.weights == "int4" else matrix.steps.flatten()
    tensors = {"weight": stored_codes(matrix.codes, scheme.weights), trt.WEIGHT_STEP: steps}
    if scheme.smooths:
        tensors[trt.SMOOTHING] = matrix.smoothing.to(dtype)
    if matrix.input_step is not None:
        tensors[trt.INPUT_STEP] = matrix.input_step.reshape(1)
    return tensors


def _output_error(
    original: torch.Tensor, restored: torch.Tensor, matrix: Quantized, sample: torch.Tensor, scheme: Scheme
) -> float:
    exact = sample @ original.T
    if scheme.inputs and matrix.input_step is not None:
        sample = rounded(sample, matrix.input_step / matrix.smoothing, scheme.inputs)
    return torch.dist(sample @ restored.T, exact).item() / (exact.norm().item() or 1)
