"""Lazy tensors that read no file: real tensors, zeros, and those whose values cannot be had."""

import torch

from shardbook.errors import CheckpointError
from shardbook.geometry import Box, Shape
from shardbook.tensors.lazy import Computed, LazyTensor
from shardbook.tensors.subclass import plain_values


class Unreadable(LazyTensor):
    """A stored tensor whose values we cannot work out, such as a sparse one. It is listed, and refuses to be read."""

    def __init__(self, shape: Shape, dtype: torch.dtype, reason: str, pickled: object) -> None:
        self.shape, self.dtype, self.reason = shape, dtype, reason
        #: What its file said about it, which can be copied into another ``torch.save`` file.
        self.pickled = pickled

    def read_into(self, box: Box, out: torch.Tensor, sparse: bool = False) -> None:
        raise CheckpointError(self.reason)


def in_memory(values: torch.Tensor) -> LazyTensor:
    """A real tensor, in the place of a lazy one."""
    values = plain_values(values).detach()
    return Computed(tuple(values.shape), values.dtype, lambda box: values[box.slices])


def as_lazy(value: object, name: str) -> LazyTensor:
    """A tensor that the user gave, which may be lazy or real."""
    if isinstance(value, LazyTensor):
        return value
    if not isinstance(value, torch.Tensor):
        raise CheckpointError(f"Expected a lazy tensor or a torch.Tensor for {name}, found a {type(value).__name__}.")
    if value.is_meta or value.is_quantized or value.is_nested or value.layout != torch.strided:
        raise CheckpointError(f"{name} is a meta, quantized, nested or sparse tensor. Give an ordinary, dense one.")
    return in_memory(value)


def zeros(shape: Shape, dtype: torch.dtype) -> LazyTensor:
    return Computed(shape, dtype, lambda box: torch.zeros((), dtype=dtype).expand(box.shape))
