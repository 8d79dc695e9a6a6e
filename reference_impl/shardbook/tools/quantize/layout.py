"""What differs between the outputs of `quantize`. The codes are chosen by the same code for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.formats.format import Format
from shardbook.models.tensorrt_llm import Scheme
from shardbook.tensors import Computed, LazyTensor, dtype_name
from shardbook.tools.quantize.algorithms import Quantized
from shardbook.tools.quantize.decoder import Decoder, Weights

DEFAULT_GROUP_SIZE = 128


@dataclass(frozen=True)
class Plan:
    """The options of `quantize` that decide the output, checked."""

    scheme: Scheme
    group_size: int
    kv_cache: bool
    compensate: bool
    #: The type of the tensors that stay unquantized.
    dtype: torch.dtype
    tp: int
    pp: int


@dataclass(frozen=True)
class QuantizedLayer:
    """One decoder layer, in float32."""

    #: By the names in `Layout.linears`.
    matrices: dict[str, Quantized]
    #: The norms and the biases, by Hugging Face's names.
    others: Weights
    #: The largest key and the largest value in calibration, if the KV cache is to be quantized.
    cache_peaks: tuple[float, float] | None


class Layout(ABC):
    """One kind of output. Making one refuses a model or a plan that it cannot hold."""

    format: ClassVar[Format]
    #: Its linear layers, and the Hugging Face projections whose rows each holds.
    linears: ClassVar[Mapping[str, tuple[str, ...]]]
    #: Whether it has no tensor for smoothing factors, so that they must go into whatever computes each input.
    folds: ClassVar[bool]

    def __init__(self, decoder: Decoder, plan: Plan) -> None:
        self.decoder, self.plan = decoder, plan

    @property
    def step_dtype(self) -> torch.dtype:
        return torch.float32

    @abstractmethod
    def layer_tensors(self, index: int, layer: QuantizedLayer) -> Weights:
        """A layer under the names and in the types that the files have."""

    @abstractmethod
    def checkpoint(self, layers: Mapping[str, LazyTensor]) -> Checkpoint:
        """What to write, given the tensors of all layers."""

    @abstractmethod
    def notes(self) -> Iterator[str]:
        """What the report should say about the output."""

    def cast(self, values: torch.Tensor) -> torch.Tensor:
        """Convert a tensor that stays unquantized, and refuse a value that is not finite in its new type."""
        result = values.to(self.plan.dtype)
        if not result.isfinite().all():
            remedy = "Pass --dtype bfloat16" if values.isfinite().all() else "Use an earlier checkpoint"
            raise CheckpointError(
                f"The model holds {values.abs().max().item():g}, not finite in {dtype_name(self.plan.dtype)}. {remedy}."
            )
        return result

    def unquantized(self, name: str) -> LazyTensor:
        """A tensor of the source, cast as it is written."""
        source = self.decoder.tensors[name]
        return Computed(source.shape, self.plan.dtype, lambda box: self.cast(source.read_box(box)), [source])
