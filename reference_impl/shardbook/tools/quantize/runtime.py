"""What a runtime rounds besides the weights: the inputs of the linear layers, and the KV cache."""

from collections.abc import Callable
from functools import partial

import torch

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, warn
from shardbook.models import compressed_tensors as ct
from shardbook.models import tensorrt_llm as trt
from shardbook.models.codes import rounded
from shardbook.models.quantized import quantized_names, stated_scheme
from shardbook.tools.quantize.decoder import PROJECTIONS, Decoder, Tap, Weights

#: Given a layer's index and weights, returns the hook with which to run it.
Runtime = Callable[[int, Weights], Tap]
_CACHES = ("k_cache", "v_cache")


def is_simulated(stored: Checkpoint) -> bool:
    """Whether `stored` is quantized for a runtime that `runtime_of` knows."""
    is_compressed = stated_scheme(stored.config).get("quant_method") == ct.METHOD and quantized_names(stored)
    return stored.dialect is Dialect.TENSORRT_LLM or bool(is_compressed)


def runtime_of(stored: Checkpoint, decoder: Decoder) -> Runtime:
    if stored.dialect is Dialect.TENSORRT_LLM:
        return partial(_tensorrt_llm, stored, decoder.device)
    try:
        roundings = _activation_roundings(stored)
    except CheckpointError as error:
        warn(f"Only the weights of {stored.location} are measured, so the figure flatters it. {error}")
        roundings = None, None
    taps = [_compressed_tensors(stored, decoder, index, *roundings) for index in range(decoder.layers)]
    return lambda index, weights: taps[index]


def _activation_roundings(stored: Checkpoint) -> tuple[ct.Rounding | None, ct.Rounding | None]:
    scheme = stated_scheme(stored.config)
    if not is_simulated(stored):
        if scheme.get("activation_scheme") or any(name.endswith(ct.INPUT_STEP) for name in stored.tensors):
            raise CheckpointError("It also rounds activations, and is not in the compressed-tensors layout.")
        return None, None
    inputs, cache = ct.activation_roundings(scheme)
    if inputs and f"lm_head.{ct.WEIGHT_STEP}" in stored.tensors:
        raise CheckpointError("It rounds the input of its output layer too.")
    return inputs, cache


def _compressed_tensors(
    stored: Checkpoint, decoder: Decoder, index: int, inputs: ct.Rounding | None, cache: ct.Rounding | None
) -> Tap:
    prefix = f"model.layers.{index}."
    quantized = [name for name in PROJECTIONS if f"{prefix}{name}.{ct.WEIGHT_STEP}" in stored.tensors]
    step_names = {name: f"{name}.{ct.INPUT_STEP}" for name in quantized} | dict(zip(_CACHES, ct.KV_STEPS, strict=True))
    roundings, steps = {}, {}
    for name, step_name in step_names.items():
        if (rounding := cache if name in _CACHES else inputs) is None:
            continue
        roundings[name] = rounding
        if not rounding.is_dynamic:
            step = stored.tensors.get(prefix + step_name)
            if step is None or step.numel != 1:
                raise CheckpointError(f"The config calls for one number in {prefix}{step_name}, but found {step}.")
            steps[name] = step.read().to(decoder.device, torch.float32)

    def tap(name: str, values: torch.Tensor) -> torch.Tensor:
        if (rounding := roundings.get(name)) is None:
            return values
        return rounded(values, rounding.step_for(values) if rounding.is_dynamic else steps[name], rounding.kind)

    return tap


def _tensorrt_llm(stored: Checkpoint, device: torch.device, index: int, weights: Weights) -> Tap:
    """For W4A8 this also rounds `weights`, in place."""
    model = trt.Architecture.of(stored.config)

    def scale(name: str) -> torch.Tensor | None:
        tensor = stored.tensors.get(trt.layer_prefix(index) + name)
        return None if tensor is None else tensor.read().to(device, torch.float32)

    roundings: dict[str, tuple[torch.Tensor, str]] = {}
    if model.kv_cache and (step := scale(trt.KV_STEPS[0])) is not None:
        roundings = dict.fromkeys(_CACHES, (step, model.kv_cache))
    for linear, projections in trt.LINEARS.items():
        step, smoothing = scale(f"{linear}.{trt.INPUT_STEP}"), scale(f"{linear}.{trt.SMOOTHING}")
        if step is not None and model.scheme and model.scheme.inputs:
            # Smoothing an input and rounding it is the same as rounding it with a step of its own for each channel.
            roundings |= dict.fromkeys(
                projections, (step if smoothing is None else step / smoothing, model.scheme.inputs)
            )
        if (second := scale(f"{linear}.{trt.SECOND_WEIGHT_STEP}")) is not None and smoothing is not None:
            for name in (f"{projection}.weight" for projection in projections):  # W4A8 multiplies in FP8
                weights[name] = rounded(weights[name], second * smoothing, "fp8")
    return lambda name, values: rounded(values, *roundings[name]) if name in roundings else values
