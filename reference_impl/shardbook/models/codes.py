"""The arithmetic of quantized numbers. A value is a code times a step, and the code is FP8, FP4, INT8 or INT4."""

import functools
import math

import numpy as np
import torch

from shardbook.geometry import Box
from shardbook.tensors import Computed, LazyTensor

#: The lowest and highest code.
CODE_RANGE = {"fp8": (-448, 448), "int8": (-128, 127), "int4": (-8, 7)}
_FP4 = [sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
#: For each byte its two FP4 values, the low half's first. They are kept as one word, so that one look-up gets both.
_FP4_PAIRS = np.array([(_FP4[byte & 15], _FP4[byte >> 4]) for byte in range(256)], np.float32).view(np.uint64).ravel()


def fp4_values(packed: torch.Tensor) -> torch.Tensor:
    """The float32 values of bytes that hold two E2M1 codes each. The last axis doubles."""
    return torch.from_numpy(_FP4_PAIRS.take(packed.numpy(), mode="wrap").view(np.float32))


def float_values(stored: torch.Tensor) -> torch.Tensor:
    """Codes or scales as float32. For FP8, a table is three times as fast as PyTorch's cast."""
    if stored.dtype.itemsize > 1 or stored.dtype == torch.int8:
        return stored.float()
    return torch.from_numpy(_byte_values(stored.dtype).numpy().take(stored.view(torch.uint8).numpy(), mode="wrap"))


@functools.cache
def _byte_values(dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.uint8:  # E8M0: an exponent with no sign and no mantissa
        return torch.tensor(
            [*(2.0 ** (byte - 127) for byte in range(255)), math.nan], dtype=torch.float32, device="cpu"
        )
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()


def nearest_code(values: torch.Tensor, kind: str) -> torch.Tensor:
    """Round to the nearest code, ties to even. The codes stay floats."""
    clamped = values.clamp(*CODE_RANGE[kind])
    return clamped.to(torch.float8_e4m3fn).to(values.dtype) if kind == "fp8" else clamped.round_()


def rounded(values: torch.Tensor, step: torch.Tensor, kind: str) -> torch.Tensor:
    """What `values` come back as after quantization."""
    return nearest_code(values / step, kind).mul_(step)


def stored_codes(codes: torch.Tensor, kind: str) -> torch.Tensor:
    """A matrix of codes in its own type, or for INT4 as a rank file holds it."""
    if kind == "fp8":
        return codes.to(torch.float8_e4m3fn)
    return pack_int4(codes.to(torch.int8)) if kind == "int4" else codes.to(torch.int8)


def pack_int4(codes: torch.Tensor) -> torch.Tensor:
    """Put row 2r in the low half and row 2r + 1 in the high half of the bytes of row r."""
    return (codes[0::2] & 0x0F) | (codes[1::2] << 4)


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    """Undo `pack_int4`. Shifting a signed byte to the right repeats its sign."""
    return torch.stack([packed << 4 >> 4, packed >> 4], dim=1).flatten(0, 1)


def dequantize(codes: LazyTensor, steps: LazyTensor, smoothing: LazyTensor | None, kind: str) -> LazyTensor:
    """``code * step * smoothing``, computed in float32. There is one step in all, for each row, or for each group."""
    rows_in_one = 2 if kind == "int4" else 1
    shape = (codes.shape[0] * rows_in_one, codes.shape[1])

    def compute(box: Box) -> torch.Tensor:
        (top, left), (bottom, right) = box.offset, box.end
        first, last = top // rows_in_one, -(-bottom // rows_in_one)
        block = codes.read_box(Box((first, left), (last - first, right - left)))
        if kind == "int4":
            values = unpack_int4(block)[top % 2 :][: bottom - top].float()
            group_of_column = torch.arange(left, right) // (shape[1] // steps.shape[1])
            values *= steps[top:bottom][:, group_of_column]
        else:
            values = block.float() * (steps[:] if kind == "fp8" else steps[top:bottom][:, None])
        return values if smoothing is None else values * smoothing[left:right]

    return Computed(shape, torch.float32, compute, [codes, steps] if smoothing is None else [codes, steps, smoothing])
