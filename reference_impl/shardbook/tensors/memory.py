"""A real tensor's memory, as bytes."""

import ctypes

import torch

from shardbook.tensors.subclass import is_opaque


def dtype_name(dtype: torch.dtype) -> str:
    """``bfloat16`` for ``torch.bfloat16``."""
    return str(dtype).removeprefix("torch.")


def is_packed(dtype: torch.dtype) -> bool:
    """Whether PyTorch stores this dtype but cannot cast it or compute with it, as with two FP4 values in a byte."""
    return dtype_name(dtype).startswith(("float4", "bits"))


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are its bytes, in order, in host memory."""
    return (
        not is_opaque(tensor)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a tensor that `is_plain_memory`, shared and writable."""
    if not (length := tensor.nbytes):
        return memoryview(bytearray())
    memory = (ctypes.c_ubyte * length).from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")
