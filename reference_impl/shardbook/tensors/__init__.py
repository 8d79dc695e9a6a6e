"""Lazy tensors: a shape, a dtype, and a way to read any box.

A format builds them from byte ranges. A tool slices, joins or computes on them. Nothing is read until a writer
asks for a block, so memory does not depend on the size of the model.
"""

from shardbook.tensors.cast import checked_cast
from shardbook.tensors.checks import finish_checks, records_of
from shardbook.tensors.lazy import BLOCK_BYTES, Computed, LazyTensor, Strided, flat_views
from shardbook.tensors.memory import bytes_of, dtype_name, is_packed, is_plain_memory
from shardbook.tensors.mosaic import Mosaic, Tile, concatenate, resized, stack
from shardbook.tensors.stored import StoredTensor, checked_shape
from shardbook.tensors.subclass import fill_opaque, has_own_storage, is_opaque, plain_values
from shardbook.tensors.values import Unreadable, as_lazy, in_memory, zeros

__all__ = [
    "BLOCK_BYTES",
    "Computed",
    "LazyTensor",
    "Mosaic",
    "StoredTensor",
    "Strided",
    "Tile",
    "Unreadable",
    "as_lazy",
    "bytes_of",
    "checked_cast",
    "checked_shape",
    "concatenate",
    "dtype_name",
    "fill_opaque",
    "finish_checks",
    "flat_views",
    "has_own_storage",
    "in_memory",
    "is_opaque",
    "is_packed",
    "is_plain_memory",
    "plain_values",
    "records_of",
    "resized",
    "stack",
    "zeros",
]
