"""A LoRA in a form that belongs to no library, and the arithmetic of merging it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardbook.errors import CheckpointError, some
from shardbook.geometry import Box
from shardbook.models.keys import Tensors
from shardbook.models.weights import MismatchError
from shardbook.tensors import Computed, LazyTensor

#: The name of a weight and, if only one of the matrices that are fused in it is meant, the number of that one.
Target = tuple[str, int | None]


class Update(NamedTuple):
    """Adds ``scale * up @ down`` to a weight. `down`, peft's A, is [rank, in], and `up`, its B, is [out, rank]."""

    down: LazyTensor
    up: LazyTensor
    scale: float
    #: Whether the weight is stored as [in, out]. With None, that depends on the kind of layer.
    transposed: bool | None = False

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    def added_to(self, weight: LazyTensor, name: str) -> LazyTensor:
        """The merged weight, unrounded. A box of it needs only the same rows of `up` and columns of `down`."""
        shape = (self.up.shape[0], *self.down.shape[1:])  # a convolution has further axes
        if weight.shape != (shape[::-1] if self.transposed else shape):
            raise CheckpointError(
                f"The adapter is for another model: its factors for {name} make a weight of shape {shape}, "
                f"but the base has {weight.shape}."
            )
        left, right = self.up.reshape((shape[0], self.rank)), self.down.reshape((self.rank, math.prod(shape[1:])))
        if self.transposed:
            left, right = right.permute(1, 0), left.permute(1, 0)
        matrix, dtype = weight.reshape((left.shape[0], right.shape[1])), wide(weight.dtype)

        def compute(box: Box) -> torch.Tensor:
            rows = left.read_box(Box((box.offset[0], 0), (box.shape[0], self.rank))).to(dtype)
            columns = right.read_box(Box((0, box.offset[1]), (self.rank, box.shape[1]))).to(dtype)
            return matrix.read_box(box).to(dtype).addmm_(rows, columns, alpha=self.scale)

        return Computed(matrix.shape, dtype, compute, [matrix, left, right]).reshape(weight.shape)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which a weight is merged."""
    return torch.float64 if dtype == torch.float64 else torch.float32


@dataclass(frozen=True)
class Lora:
    """A decoded LoRA."""

    updates: dict[Target, Update]
    #: Tensors that were saved in full. They replace the base's, and any update is added to them.
    whole: Tensors
    has_megatron_names: bool
    #: What the adapter calls its base model, which is often a path on another machine.
    base: str = ""
    #: For each bias of the base, what is added to it, and the scale of that.
    shifts: dict[str, tuple[LazyTensor, float]] = field(default_factory=dict)


def paired(downs: Mapping[Any, LazyTensor], ups: Mapping[Any, LazyTensor]) -> dict[Any, tuple[LazyTensor, LazyTensor]]:
    """The two factors of each weight, which must fit one another."""
    if not downs and not ups:
        raise MismatchError("The adapter holds no LoRA factors.")
    if alone := sorted(downs.keys() ^ ups.keys()):
        raise MismatchError(f"The adapter has only one of the two factors for {some(alone)}.")
    for name, down in downs.items():
        up = ups[name]
        is_real = all(each.dtype.is_floating_point and each.dtype.itemsize > 1 and each.numel for each in (down, up))
        if not is_real or min(down.ndim, up.ndim) < 2 or up.numel != up.shape[0] * down.shape[0] != 0:
            raise MismatchError(f"The adapter's factors for {name}, {down} and {up}, do not multiply to a weight.")
    return {name: (down, ups[name]) for name, down in downs.items()}


def number(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise CheckpointError(f"The adapter's scale is not known: expected a number for {what}, found {value!r:.80}.")
    return value
