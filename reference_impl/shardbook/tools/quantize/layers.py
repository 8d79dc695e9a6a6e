"""Calibrate and quantize one decoder layer."""

from dataclasses import dataclass, replace

import torch

from shardbook.errors import CheckpointError
from shardbook.models.codes import rounded
from shardbook.models.tensorrt_llm import Scheme
from shardbook.tools.quantize.algorithms import Quantized, quantize_matrix
from shardbook.tools.quantize.decoder import SAME_INPUT, Weights
from shardbook.tools.quantize.layout import Layout, QuantizedLayer
from shardbook.tools.quantize.statistics import InputStatistics
from shardbook.tools.quantize.storage import Storage

#: For each of `SAME_INPUT`, the module whose output channels scale that input in proportion.
_MADE_BY = ("input_layernorm", "self_attn.v_proj", "post_attention_layernorm", "mlp.up_proj")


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
        self.inputs = {group[0]: InputStatistics(tokens, correlations) for group in SAME_INPUT}
        #: The largest magnitude of each channel, for each batch.
        self.cache_peaks: dict[str, list[torch.Tensor]] = {"k_cache": [], "v_cache": []}

    def __call__(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if name in self.inputs:
            self.inputs[name].add(values)
        elif name in self.cache_peaks:
            self.cache_peaks[name].append(values.abs().amax(dim=(0, 2)).flatten())
        return values


def quantize_layer(layout: Layout, index: int, hidden: torch.Tensor | None) -> tuple[Weights, LayerReport]:
    """Quantize layer `index`, and return its tensors as `layout` stores them.

    `hidden` is the layer's input for the calibration text, and is overwritten with the layer's output.
    """
    decoder, plan = layout.decoder, layout.plan
    weights, observer = decoder.read_layer(index), None
    if hidden is not None:
        observer = Observer(hidden.shape[0] * hidden.shape[1], plan.compensate)
        decoder.run_layer(index, weights, hidden, observer)
        if not (peak := hidden.abs().max()).isfinite():
            raise CheckpointError(f"Layer {index} gives NaN or Inf on the calibration text. Check the source model.")
        if plan.dtype == torch.float16 and peak > torch.finfo(plan.dtype).max:
            raise CheckpointError(
                f"Layer {index} gives {peak:.3g} on the calibration text, which is too large for float16. "
                "Pass --dtype bfloat16."
            )
    folding = _Folding(layout, weights)
    matrices: dict[str, Quantized] = {}
    squared_error, squared_size, output_errors = 0.0, 0.0, {}
    # From last to first, since a matrix's steps depend on the factors that are folded into its rows.
    for group, maker in reversed(list(zip(SAME_INPUT, _MADE_BY, strict=True))):
        rows = {name: len(weights[f"{name}.weight"]) for name in group}
        # The runtime may fuse the layers of a group, so they share every scale that is not per row.
        weight = torch.cat([weights.pop(f"{name}.weight") for name in group])
        inputs = observer.inputs.pop(group[0]) if observer else None
        storage = folding.storage(rows, maker)
        quantized = quantize_matrix(weight, inputs, plan.scheme, plan.group_size, storage)
        folding.fold(quantized.smoothing, maker)

        linears = {name: sum(map(rows.__getitem__, held)) for name, held in layout.linears.items() if held[0] in rows}
        sizes = list(linears.values())
        matrices |= zip(linears, quantized.scaled(storage.row_factors).split(sizes), strict=True)
        for linear, original, part in zip(linears, weight.split(sizes), quantized.split(sizes), strict=True):
            restored = part.weight()
            squared_error += torch.dist(restored, original).item() ** 2
            squared_size += original.norm().item() ** 2
            if inputs:
                output_errors[linear] = _output_error(original, restored, part, inputs.sample, plan.scheme)
    cache_peaks = None
    if observer and plan.kv_cache:
        keys, values = map(torch.stack, observer.cache_peaks.values())
        cache_peaks = keys.max().item(), (values * folding.factors.get("self_attn.v_proj", 1)).max().item()
    others = {name: each for name, each in weights.items() if not name.endswith("inv_freq")}
    stored = layout.layer_tensors(index, QuantizedLayer(matrices, others, cache_peaks))

    source = sum(decoder.tensors[name].nbytes for name in decoder.layer_names[index].values())
    size = sum(tensor.nbytes for tensor in stored.values())
    in_order = {name: output_errors[name] for name in layout.linears if observer}
    return stored, LayerReport(source, size, (squared_error / (squared_size or 1)) ** 0.5, in_order)


class _Folding:
    """Moves smoothing factors into the modules that compute each input, for a layout that cannot store them."""

    def __init__(self, layout: Layout, weights: Weights) -> None:
        config = layout.decoder.config
        self._is_needed = layout.folds and layout.plan.scheme.smooths
        self._plain, self._weights = Storage(layout.plan.dtype, layout.step_dtype), weights
        self._heads = config["num_key_value_heads"], config["num_attention_heads"] // config["num_key_value_heads"]
        #: By module, what its output channels have been multiplied by.
        self.factors: dict[str, torch.Tensor] = {}

    def storage(self, rows: dict[str, int], maker: str) -> Storage:
        """For a matrix of these projections, whose input `maker` computes."""
        if not self._is_needed:
            return self._plain
        if maker.endswith("_proj"):
            return replace(self._plain, heads=self._heads if maker == "self_attn.v_proj" else None)
        gains = self._weights[f"{maker}.weight"]
        factors = torch.cat([self.factors.get(name, gains.new_ones(count)) for name, count in rows.items()])
        return replace(self._plain, gains=gains, row_factors=factors[:, None])

    def fold(self, smoothing: torch.Tensor, maker: str) -> None:
        """Scale a norm's gains or a projection's bias. A projection's weights get the factors through their steps."""
        if not self._is_needed:
            return
        if maker == "self_attn.v_proj":
            smoothing = smoothing.view(*self._heads, -1)[:, 0].flatten()
        self.factors[maker] = smoothing
        name = f"{maker}.bias" if maker.endswith("_proj") else f"{maker}.weight"
        if name in self._weights:
            self._weights[name] = self._weights[name] * smoothing


def _output_error(
    original: torch.Tensor, restored: torch.Tensor, matrix: Quantized, sample: torch.Tensor, scheme: Scheme
) -> float:
    exact = sample @ original.T
    if scheme.inputs and matrix.input_step is not None:
        sample = rounded(sample, matrix.input_step / matrix.smoothing, scheme.inputs)
    return torch.dist(sample @ restored.T, exact).item() / (exact.norm().item() or 1)
