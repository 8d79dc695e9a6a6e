"""Casts that say when they spoil values, by overflowing or by rounding a whole tensor to zero."""

import functools
from collections.abc import Callable

import torch

from shardbook.errors import CheckpointError, warn
from shardbook.geometry import Box
from shardbook.tensors.lazy import Computed, LazyTensor
from shardbook.tensors.memory import dtype_name, is_packed


@functools.cache
def _range(dtype: torch.dtype) -> tuple[float, float, float]:
    """The lowest, the highest and the smallest positive value of a real dtype."""
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        return info.min, info.max, info.smallest_normal * info.eps
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max, 1


def is_narrowing(source: torch.dtype, target: torch.dtype, name: str) -> bool:
    """Whether `source` has values that are too large or too small for `target`. Raises if there is no such cast."""
    if source == target:
        return False
    if is_packed(source) or is_packed(target):
        raise CheckpointError(
            f"{name} cannot be cast from {dtype_name(source)} to {dtype_name(target)}. Keep its dtype."
        )
    if any(dtype.is_complex or dtype == torch.bool for dtype in (source, target)):
        return False
    (low, high, least), (new_low, new_high, new_least) = _range(source), _range(target)
    return new_low > low or new_high < high or new_least > least


class CastCheck:
    """Finds out what a narrowing cast did to a tensor, one block at a time."""

    def __init__(self) -> None:
        self.overflowed = False
        self._lost_values = self._kept_values = False

    @property
    def flushed(self) -> bool:
        """Whether the blocks so far had values other than zero, and have none left."""
        return self._lost_values and not self._kept_values

    def add(self, result: torch.Tensor, original: Callable[[], torch.Tensor]) -> None:
        """Look at a non-empty block after the cast. `original` is called only if the result gives cause for doubt."""
        dtype = result.dtype
        if not dtype.is_floating_point or dtype.itemsize == 1:  # several of these types lack `aminmax`
            result = result.double()
        low, high = map(float, result.aminmax())
        if low or high:
            self._kept_values = True
        elif not self._kept_values and not self._lost_values:
            self._lost_values = bool(original().double().any())
        # An overflow gives infinity or NaN, or in some FP8 types the largest value. Integers wrap to any value.
        lowest, highest, _ = _range(dtype)
        if not (dtype.is_floating_point and lowest < low and high < highest):
            values = original().to(result.device, torch.float64)
            rounding = highest * torch.finfo(dtype).eps if dtype.is_floating_point else 1
            self.overflowed |= bool((values.isfinite() & ~((values - result).abs() < rounding)).any())


def checked_cast(tensor: LazyTensor, dtype: torch.dtype, name: str) -> LazyTensor:
    """As ``tensor.to(dtype)``, but reading it raises if a value overflows, and warns if all values become zero."""
    if not is_narrowing(tensor.dtype, dtype, name):
        return tensor.to(dtype)
    has_looked = False

    def compute(box: Box) -> torch.Tensor:
        nonlocal has_looked
        values = tensor.read_box(box)
        result, check = values.to(dtype), CastCheck()
        check.add(result, lambda: values)
        if check.overflowed:
            raise CheckpointError(f"{name} has values too large for {dtype_name(dtype)}. Choose a wider --dtype.")
        if check.flushed and not has_looked:
            # Readers take blocks in any order, or only some, so look through the tensor here until a value survives.
            has_looked = True
            if not any(block.to(dtype).double().any() for _, block in tensor.blocks()):
                warn(f"Every value of {name} became zero in {dtype_name(dtype)}. Choose a wider --dtype.")
        return result

    return Computed(tensor.shape, dtype, compute, [tensor])
