"""The arithmetic of averaging: a lazy weighted mean, summed in float64 and rounded once."""

import math
from collections.abc import Sequence

import torch

from shardbook.errors import CheckpointError
from shardbook.geometry import Box
from shardbook.tensors import LazyTensor, finish_checks
from shardbook.tools.scanning import finite_and_zero, first_where

# Clearing these leaves 13 significant bits: two more than float16 has, and few enough for any float32 to hold.
_LOW_BITS = (1 << 40) - 1
#: How many values are summed at a time by each of PyTorch's threads, so that all steps stay in a core's own cache.
_CACHED_ELEMENTS = 1 << 16
#: The inputs share the room of this many blocks.
_BLOCKS_HELD = 8


def round_into(out: torch.Tensor, values: torch.Tensor, scratch: torch.Tensor) -> None:
    """Round float64 `values` into `out`, once. It spoils `values` and `scratch`, a float64 tensor of that shape.

    PyTorch goes to 16 bits by way of float32, and the first rounding can make a tie of what was not one. So cut the
    value short first, and set its last bit if anything was cut: "round to odd" can never land on a tie.
    """
    if out.dtype.itemsize == 2 and values.dtype == torch.float64:
        bits, sticky = values.view(torch.int64), scratch.view(torch.int64)
        torch.bitwise_and(bits, _LOW_BITS, out=sticky).add_(_LOW_BITS)
        bits.bitwise_or_(sticky).bitwise_and_(~_LOW_BITS)
    out.copy_(values)


class Mean(LazyTensor):
    """The weighted sum of `sources` over `divisor`. The more there are, the less of each it holds at a time."""

    def __init__(
        self,
        name: str,
        sources: Sequence[LazyTensor],
        labels: Sequence[str],
        weights: Sequence[float],
        divisor: float,
        dtype: torch.dtype,
        block_elements: int,
    ) -> None:
        self.sources, self.shape, self.dtype, self._divisor = sources, sources[0].shape, dtype, divisor
        self._name, self._labels, self._weights, self._block_elements = name, labels, weights, block_elements
        self._wide = torch.complex128 if dtype.is_complex else torch.float64
        if dtype.itemsize == 2 and [*weights] == [divisor / 2] * 2 and all(each.dtype == dtype for each in sources):
            # Float32 has over twice their bits, so one addition in it rounds to the same value as the exact sum.
            self._wide, self._weights, self._divisor = torch.float32, [0.5, 0.5], 1

    def read_into(self, box: Box, out: torch.Tensor, sparse: bool = False) -> None:
        elements = min(box.numel, max(1, _BLOCKS_HELD * self._block_elements // len(self.sources)))
        dtypes = [self.dtype, *(source.dtype for source in self.sources)]
        # malloc keeps one large block for the next call. It would give several back, to be paged in afresh.
        room = torch.empty(
            (len(dtypes), elements * max(each.itemsize for each in dtypes)), dtype=torch.uint8, device="cpu"
        )
        buffers = [row.view(dtype) for row, dtype in zip(room, dtypes, strict=True)]
        for block in self.pieces(box, elements):
            mean, *inputs = (buffer[: block.numel].view(block.shape) for buffer in buffers)
            for source, values in zip(self.sources, inputs, strict=True):
                source.read_into(block, values)
            self._sum_into(mean, inputs)
            # NaN and Inf survive any sum, so one look at the result serves for all the inputs.
            if not finite_and_zero(mean)[0]:
                self._keep_shared_infinities(block, mean)
            out[block.relative_to(box).slices].copy_(mean)

    def _sum_into(self, mean: torch.Tensor, inputs: list[torch.Tensor]) -> None:
        length = min(mean.numel(), self._block_elements, _CACHED_ELEMENTS * torch.get_num_threads())
        total, term = torch.empty((2, length), dtype=self._wide, device="cpu")
        for part, first, *others in zip(*(each.view(-1).split(length) for each in (mean, *inputs)), strict=True):
            if len(part) < length:
                total, term = total[: len(part)], term[: len(part)]
            total.copy_(first)
            if self._weights[0] != 1:
                total.mul_(self._weights[0])
            for values, weight in zip(others, self._weights[1:], strict=True):
                total.add_(term.copy_(values), alpha=weight)
            if math.frexp(self._divisor)[0] != 0.5:
                total.div_(self._divisor)
            elif self._divisor != 1:  # multiplying is quicker, and by a power of two it is exact
                total.mul_(1 / self._divisor)
            round_into(part, total, term)

    def _keep_shared_infinities(self, block: Box, mean: torch.Tensor) -> None:
        """Where all the inputs hold the same infinity, as masks do, so does `mean`. Refuse any other NaN or Inf."""
        first = self.sources[0].read_box(block)
        shared = first.isinf()
        for source in self.sources[1:]:
            shared &= source.read_box(block) == first
        if not (mean.isfinite() | shared).all():
            raise self._refusal(block, shared)
        mean[shared] = first[shared].to(self.dtype)  # an input with a weight of 0 has left NaN there

    def _refusal(self, block: Box, shared: torch.Tensor) -> CheckpointError:
        finish_checks(self.sources)  # if a flipped bit is the cause, say so
        for source, label in zip(self.sources, self._labels, strict=True):
            bad = ~(source.read_box(block).isfinite() | shared)
            if bad.any():
                return CheckpointError(
                    f"{self._name!r} in {label} holds NaN or Inf at index {first_where(bad, block.offset)}. "
                    "Leave that checkpoint out of the average."
                )
        return CheckpointError(f"The average of {self._name!r} is too large for {self.dtype}.")
