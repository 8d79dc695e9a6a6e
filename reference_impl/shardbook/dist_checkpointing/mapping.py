"""The wrappers that say where a rank's tensors and objects belong in the whole."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from shardbook.dist_checkpointing.dict_utils import dict_list_map_inplace, dotted
from shardbook.errors import CheckpointError
from shardbook.geometry import Box, Shape, flat_range_boxes

StateDict = dict[Any, Any]
CommonStateDict = dict[Any, Any]
ShardedStateDict = dict[Any, Any]
ReplicaId = int | tuple[int, ...]


def is_main_replica(replica_id: ReplicaId) -> bool:
    """Whether this is the copy that gets saved: its id is 0, or a tuple of zeros."""
    return not any(replica_id) if isinstance(replica_id, (tuple, list)) else replica_id == 0


@functools.lru_cache(maxsize=4096)
def _placed(offset: Shape, local_shape: Shape, prepended: int, global_shape: Shape) -> tuple[Box, bool]:
    """A shard's box, and whether it fits. Each save and load asks this of every shard, and most are alike."""
    box = Box(offset, (1,) * prepended + local_shape)
    return box, box.fits(global_shape)


class ShardedBase:
    """What the three sharded wrappers share."""

    key: str
    data: Any
    replica_id: ReplicaId

    def validate_metadata_integrity(self) -> None:
        """Raise if the fields contradict one another."""

    def without_data(self) -> Self:
        """A copy that describes the shard and holds nothing."""
        return replace(self, data=None)  # type: ignore[type-var]


@dataclass
class ShardedTensor(ShardedBase):
    """A local tensor, and its place in a global one.

    Args:
        key: The global tensor's name in the checkpoint. It need not be the state dict's key.
        data: The local tensor. A load fills it in place, or allocates it if it is None.
        dtype: Its dtype. A load casts to it.
        local_shape: Its shape, before any flattening.
        global_shape: The shape of the global tensor.
        global_offset: Where the shard starts in the global tensor, in elements.
        axis_fragmentations: How many shards each axis is cut into, or None. Shards may be uneven either way.
        replica_id: Which copy of the shard this is. Only the copy numbered 0 is saved.
        prepend_axis_num: How many leading axes of the global tensor, such as the layer, the local one lacks.
        allow_shape_mismatch: Whether to crop, or pad with zeros, when the stored global shape is another.
        flattened_range: If set, `data` is this slice of the flattened shard.
    """

    key: str
    data: torch.Tensor | None = field(repr=False)
    dtype: torch.dtype
    local_shape: tuple[int, ...]
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    axis_fragmentations: tuple[int, ...] | None
    replica_id: ReplicaId = 0
    prepend_axis_num: int = 0
    allow_shape_mismatch: bool = False
    flattened_range: slice | None = None

    def __post_init__(self) -> None:
        self.local_shape, self.global_shape = tuple(map(int, self.local_shape)), tuple(map(int, self.global_shape))
        self.global_offset = tuple(map(int, self.global_offset))
        self.validate_metadata_integrity()

    def validate_metadata_integrity(self) -> None:
        flat, data = self.flattened_range, self.data
        if not isinstance(self.key, str) or not self.key:
            raise CheckpointError(f"A ShardedTensor's key must be some text, not {self.key!r}.")
        if not self._placement()[1]:
            raise CheckpointError(
                f"{self.key!r}: a shard of shape {self.local_shape} at offset {self.global_offset}, with "
                f"{self.prepend_axis_num} prepended axes, does not fit in the global shape {self.global_shape}."
            )
        if flat is not None:
            elements = math.prod(self.local_shape)
            is_run = flat.step in (None, 1) and None not in (flat.start, flat.stop)
            if not is_run or not 0 <= flat.start <= flat.stop <= elements:
                raise CheckpointError(f"{self.key!r}: {flat} is not a range of the shard's {elements} elements.")
        if data is not None and (data.shape != self.data_shape or data.dtype != self.dtype):
            raise CheckpointError(
                f"{self.key!r}: expected data of shape {self.data_shape} and {self.dtype}, "
                f"found {tuple(data.shape)} and {data.dtype}."
            )

    def _placement(self) -> tuple[Box, bool]:
        return _placed(
            tuple(self.global_offset), tuple(self.local_shape), self.prepend_axis_num, tuple(self.global_shape)
        )

    @property
    def box(self) -> Box:
        """The shard's place in the global tensor, before any flattening."""
        return self._placement()[0]

    @property
    def boxes(self) -> list[Box]:
        """The elements that `data` holds, as boxes of the global tensor."""
        box, flat = self.box, self.flattened_range
        if flat is None:
            return [box]
        return [part.shifted(box.offset) for part in flat_range_boxes(box.shape, int(flat.start), int(flat.stop))]

    @property
    def data_shape(self) -> Shape:
        """The shape that `data` has."""
        flat = self.flattened_range
        return tuple(self.local_shape) if flat is None else (flat.stop - flat.start,)

    def global_slice(self) -> tuple[int | slice, ...]:
        """The index that cuts the unflattened shard out of the global tensor."""
        return (*self.global_offset[: self.prepend_axis_num], *self.box.slices[self.prepend_axis_num :])

    def local_chunk_offset_in_global(self) -> tuple[int, ...]:
        """The shard's position on each axis, counted in shards."""
        return tuple(start // max(length, 1) for start, length in zip(*self.box, strict=True))

    def init_data(self, device: str | torch.device, init_fn: Callable[..., torch.Tensor] = torch.empty) -> None:
        """Allocate `data` if there is none."""
        if self.data is None:
            self.data = init_fn(self.data_shape, dtype=self.dtype, device=device)

    @classmethod
    def from_rank_offsets(
        cls,
        key: str,
        data: torch.Tensor,
        *rank_offsets: tuple[int, int, int],
        replica_id: ReplicaId = 0,
        prepend_axis_num: int = 0,
        flattened_range: None = None,
        **init_kwargs: Any,
    ) -> Self:
        """A shard of a tensor that is cut into equal parts.

        Each of `rank_offsets` is ``(axis, index, count)``: that axis of the global tensor is cut into `count`
        parts, and this is part `index`. With none, the shard is the whole tensor.
        """
        if flattened_range is not None:
            raise ValueError("For a flattened tensor, use from_rank_offsets_flat.")
        place = _place(key, tuple(data.shape), rank_offsets, prepend_axis_num)
        return cls(key, data, data.dtype, *place, replica_id, prepend_axis_num, **init_kwargs)

    @classmethod
    def from_rank_offsets_flat(
        cls,
        key: str,
        data: torch.Tensor,
        non_flat_local_shape: tuple[int, ...],
        *args: tuple[int, int, int],
        flattened_range: slice | None = None,
        **kwargs: Any,
    ) -> Self:
        """As :meth:`from_rank_offsets`, where `data` is ``shard.flatten()[flattened_range]``."""
        if flattened_range is None:
            raise CheckpointError(f"{key!r}: from_rank_offsets_flat needs a flattened_range.")
        place = _place(key, tuple(non_flat_local_shape), args, kwargs.get("prepend_axis_num", 0))
        return cls(key, data, data.dtype, *place, flattened_range=flattened_range, **kwargs)

    def __str__(self) -> str:
        return f"{type(self).__name__}(key={self.key!r})"


def _place(
    key: str, local_shape: Shape, rank_offsets: tuple[tuple[int, int, int], ...], prepended: int
) -> tuple[Shape, Shape, Shape, Shape]:
    """The local shape, global shape, global offset and fragmentation that `rank_offsets` describe."""
    extent = (1,) * prepended + local_shape
    shape, offset, counts = list(extent), [0] * len(extent), [1] * len(extent)
    for axis, index, count in rank_offsets:
        if not (0 <= axis < len(extent) and 0 <= index < count and counts[axis] == 1):
            raise CheckpointError(
                f"{key!r}: ({axis}, {index}, {count}) is not a valid (axis, index, count) for {len(extent)} axes. "
                "Name each axis once, with 0 <= index < count."
            )
        shape[axis], offset[axis], counts[axis] = extent[axis] * count, extent[axis] * index, count
    return local_shape, tuple(shape), tuple(offset), tuple(counts)


class LocalNonpersistentObject:
    """A value that is never saved. A load puts it into its result as it is."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def unwrap(self) -> Any:
        """The value."""
        return self.obj


LocalNonpersitentObject = LocalNonpersistentObject


@dataclass
class ShardedObject(ShardedBase):
    """Any picklable value, as one cell of a grid of them. It cannot be resharded.

    Args:
        key: The grid's name in the checkpoint.
        data: The value. A load ignores it.
        global_shape: The shape of the grid.
        global_offset: This cell's position.
        replica_id: Which copy of the cell this is. Only the copy numbered 0 is saved.
    """

    key: str
    data: Any
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    replica_id: ReplicaId = 0

    def __post_init__(self) -> None:
        self.validate_metadata_integrity()

    def validate_metadata_integrity(self) -> None:
        if not isinstance(self.key, str) or not self.key or "/" in self.key:
            raise CheckpointError(f"A ShardedObject's key must be some text with no slash, not {self.key!r}.")
        if not self.box.fits(self.global_shape):
            raise CheckpointError(
                f"{self.key!r}: there is no cell {self.global_offset} in a grid of {self.global_shape}."
            )

    @property
    def box(self) -> Box:
        """The cell, as a box of the grid."""
        return Box(tuple(self.global_offset), (1,) * len(self.global_offset))

    @property
    def unique_key(self) -> str:
        """The cell's name in the checkpoint, such as ``rng_state/shard_0.1_1.2``."""
        offset, shape = (".".join(map(str, numbers)) for numbers in (self.global_offset, self.global_shape))
        return f"{self.key}/shard_{offset}_{shape}"

    @classmethod
    def empty_from_unique_key(cls, unique_key: str, replica_id: ReplicaId = 0) -> Self:
        """The request for a stored cell. A plain DCP item, whose name has no cell in it, is a grid of one."""
        key, _, cell = unique_key.partition("/shard_")
        try:
            offset, shape = (tuple(map(int, filter(None, part.split(".")))) for part in (cell or "0_1").split("_"))
        except ValueError:
            raise CheckpointError(f"{unique_key!r} is not the name of a sharded object.") from None
        # Old releases left the number of expert ranks out of the name of an expert's state.
        shape += tuple(index + 1 for index in offset[len(shape) :])
        return cls(key, None, shape, offset, replica_id)

    def __str__(self) -> str:
        return f"{type(self).__name__}(key={self.key!r})"


@dataclass
class ShardedTensorFactory(ShardedBase):
    """A tensor that is stored in another form than the one it has in memory.

    Args:
        key: The name that `build_fn` is given.
        data: The tensor as the model holds it.
        build_fn: ``build_fn(key, data, replica_id, flattened_range)`` gives the shards to store: a sharded
            tensor, or a dict or list of them. It is also applied to the tensor's optimizer state.
        merge_fn: Turns those shards, once loaded, back into the tensor.
        replica_id: Passed to `build_fn`.
        flattened_range: Passed to `build_fn`.
    """

    key: str
    data: torch.Tensor
    build_fn: Callable[[str, torch.Tensor, ReplicaId, slice | None], Any]
    merge_fn: Callable[[Any], torch.Tensor]
    replica_id: ReplicaId = 0
    flattened_range: slice | None = None

    def build(self) -> Any:
        """The shards to store."""
        return self.build_fn(self.key, self.data, self.replica_id, self.flattened_range)


_WRAPPERS: dict[str, type] = {
    **{kind.__name__: kind for kind in (ShardedTensor, ShardedObject, ShardedTensorFactory, LocalNonpersistentObject)},
    "LocalNonpersitentObject": LocalNonpersistentObject,  # as Megatron 0.8 spells it
}


def wrapper_class(leaf: object) -> type | None:
    """Which of the four wrappers a leaf is. Going by name takes in Megatron's own, with no need to import them."""
    kind: type = type(leaf)
    return _wrapper_class(kind)


@functools.cache
def _wrapper_class(kind: type) -> type | None:
    if issubclass(kind, torch.Tensor):  # PyTorch has a ShardedTensor too
        return None
    return next((_WRAPPERS[base.__name__] for base in kind.__mro__ if base.__name__ in _WRAPPERS), None)


def is_wrapper(leaf: Any, *kinds: type) -> bool:
    """As ``isinstance(leaf, kinds)``, for our wrappers and Megatron's alike."""
    return issubclass(wrapper_class(leaf) or type(leaf), kinds)


def apply_factories(sharded_state_dict: ShardedStateDict) -> None:
    """Replace each factory, in place, by what it builds."""
    dict_list_map_inplace(
        lambda leaf: leaf.build() if is_wrapper(leaf, ShardedTensorFactory) else leaf, sharded_state_dict
    )


def apply_factory_merges(x1: Any, x2: Any, key: tuple[Any, ...] = ()) -> Any:
    """Apply each factory in `x2` to the same place in the loaded tree `x1`, and return the result."""
    if is_wrapper(x2, ShardedTensorFactory):
        return x2.merge_fn(x1)
    for name, inner in x2.items() if isinstance(x2, dict) else enumerate(x2):
        try:
            loaded = x1[name]
        except (LookupError, TypeError):
            raise CheckpointError(f"Nothing was loaded for the factory at {dotted((*key, name))!r}.") from None
        x1[name] = apply_factory_merges(loaded, inner, (*key, name))
    return x1
