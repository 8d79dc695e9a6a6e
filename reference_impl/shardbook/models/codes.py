"""The arithmetic of quantized numbers. A value is a code times a step, and the code is FP8, INT8 or INT4."""

import torch

from shardbook.geometry import Box
from shardbook.tensors import Computed, LazyTensor

#: The lowest and highest code.
CODE_RANGE = {"fp8": (-448, 448), "int8": (-128, 127), "int4": (-8, 7)}


def nearest_code(values: torch.Tensor, kind: str) -> torch.Tensor:
    """Round to the nearest code, ties to even. The codes stay floats."""
    clamped = values.clamp(*CODE_RANGE[kind])
    return clamped.to(torch.float8_e4m3fn).to(values.dtype) if kind == "fp8" else clamped.round_()


def rounded(values: torch.Tensor, step: torch.Tensor, kind: str) -> torch.Tensor:
    """What `values` come back as after quantization."""
    return nearest_code(values / step, kind).mul_(step)


def stored_codes(codes: torch.Tensor, kind: str) -> torch.Tensor:
    """A matrix of codes as a rank file holds it."""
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
