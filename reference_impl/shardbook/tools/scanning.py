"""What the tools that look at every value share: threads, progress, and fast tests on raw bits."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from shardbook.errors import CheckpointError
from shardbook.formats.torchfile.saving import Advance
from shardbook.storage.threads import in_threads
from shardbook.tensors import bytes_of, dtype_name, is_packed
from shardbook.text import parse_size

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[int, int], None]

_MOST_THREADS = 4
# With the sign bit cleared, NaN and infinity are the largest bit patterns of these types. This is the first.
_FIRST_NON_FINITE = {
    torch.float64: 0x7FF0 << 48,
    torch.float32: 0x7F80 << 16,
    torch.bfloat16: 0x7F80,
    torch.float16: 0x7C00,
    torch.float8_e5m2: 0x7C,
    torch.float8_e4m3fn: 0x7F,
}
_FP4_VALUES = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def scan_bytes(max_memory: int | str) -> int:
    """The size of a block: small enough to stay in the CPU's cache, and to widen to float64 within `max_memory`."""
    return max(4096, min(1 << 20, parse_size(max_memory) // (32 * _MOST_THREADS)))


def for_each(work: Callable[[T], R], jobs: Sequence[T], size: Callable[[T], int]) -> list[R]:
    """The results of `work`, in no particular order, on as many threads as torch may use."""
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    piles = in_threads(jobs, [size(job) for job in jobs], threads, lambda _, pile: [work(job) for job in pile])
    return [result for pile in piles for result in pile]


def meter(progress: Progress | None, total: int) -> Advance:
    """Turn ``progress(done, total)`` into a function of the bytes just handled."""
    done, lock = 0, threading.Lock()

    def advance(amount: int) -> None:
        nonlocal done
        if progress:
            with lock:
                done += amount
                progress(min(done, total), total)

    return advance


def bits(block: torch.Tensor) -> np.ndarray[Any, Any]:
    """The memory of a contiguous tensor as unsigned integers, each as wide as an element (8 bytes at most)."""
    return np.frombuffer(bytes_of(block), f"u{min(8, block.dtype.itemsize)}")


def finite_and_zero(block: torch.Tensor) -> tuple[bool, bool]:
    """Whether a non-empty, contiguous tensor is free of NaN and Inf, and whether all its bytes are zero."""
    if block.is_complex():
        block = torch.view_as_real(block)
    raw = bits(block)
    largest = int(raw.max())
    if block.dtype in _FIRST_NON_FINITE:
        # Read as unsigned, the largest pattern is the worst negative value; read as signed, the worst positive one.
        first, sign = _FIRST_NON_FINITE[block.dtype], 1 << 8 * raw.itemsize - 1
        return largest < sign + first and int(raw.view(f"i{raw.itemsize}").max()) < first, largest == 0
    has_no_nan = is_packed(block.dtype) or not block.is_floating_point()
    return has_no_nan or bool(block.float().isfinite().all()), largest == 0


def first_where(mask: torch.Tensor, offset: Sequence[int]) -> list[int]:
    """The index of the largest element of `mask`, or its first true one, in a tensor where it starts at `offset`."""
    flat = int(mask.view(torch.uint8).argmax() if mask.dtype == torch.bool else mask.argmax())
    return [int(start + index) for start, index in zip(offset, np.unravel_index(flat, tuple(mask.shape)), strict=True)]


def widened(block: torch.Tensor) -> torch.Tensor:
    """The values in a type that has every operation, which the 8-bit floats and wide unsigned integers do not.

    An FP4 element holds two values. They come back as one complex number, so that the shape stays the same.
    """
    if is_packed(block.dtype):
        if not block.is_floating_point():
            raise CheckpointError(f"Tensors of {dtype_name(block.dtype)} are bare bits, with no values to compare.")
        codes, values = block.view(torch.uint8).long(), torch.tensor(_FP4_VALUES, dtype=torch.float64)
        return torch.complex(values[codes & 15], values[codes >> 4])
    if block.is_complex():
        return block.to(torch.complex128)
    return block.float() if block.is_floating_point() and block.dtype.itemsize < 4 else block.double()
