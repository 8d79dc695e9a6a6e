"""Read what ``torch.save`` wrote, in its zip form or the older one, without running any of it."""

import io
import math
import re
from dataclasses import dataclass
from typing import IO, Any

import torch

from shardbook.errors import CheckpointError, parsing, some
from shardbook.objects import SavedObject
from shardbook.storage.location import File, MemoryFile
from shardbook.storage.record import Record
from shardbook.storage.unpickle import Placeholder, Unpickler
from shardbook.storage.zip import MAGIC, ZipReader
from shardbook.tensors import StoredTensor, bytes_of, checked_shape

#: A tensor up to this size among a checkpoint's other state is a counter or a score, and is read with that state.
SMALL_BYTES = 64 << 10
_SMALL_FILE_BYTES = 16 << 20
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_SHARDED_CLASS = re.compile(rb"torch\.distributed\.[\w.]+\n(DTensor|ShardedTensor)\n")
STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


def is_torch_file(file: File) -> bool:
    """Whether the file starts as ``torch.save`` starts one."""
    head = file.head(32)
    return head.startswith(MAGIC) or (head.startswith(b"\x80") and _LEGACY_MAGIC in head)


def may_be_one_ranks(file: File) -> bool:
    """Whether the file's pickle names a class that `OneRanksPart` stands for. It is searched, and not parsed."""
    if file.head(len(MAGIC)) != MAGIC or "data.pkl" not in (archive := ZipReader(file)).entries:
        return False
    return _SHARDED_CLASS.search(archive.pickle().getbuffer()) is not None


def torch_load(file: File, lazy: bool = False, verify: bool = True, of_one_rank: bool = False) -> Any:
    """The saved object, with its tensors on the CPU and foreign objects as placeholders.

    With `lazy`, tensors are `StoredTensor` and their data is not read; tied ones are one object. A lazy load
    refuses a `OneRanksPart`, unless the caller knows that the file is `of_one_rank`.
    """
    return _Loader(file, lazy, verify, of_one_rank).load()


def load_state(file: File, verify: bool = True, check_large: bool = False) -> Any:
    """As `torch_load`, but in a large file the large tensors stay lazy. Their CRCs are compared if `check_large`."""
    loader = _Loader(file, False, verify, most_bytes=SMALL_BYTES if file.size > _SMALL_FILE_BYTES else math.inf)
    value = loader.load()
    for storage in loader.storages.values() if check_large else ():
        storage.record.finish()
    return value


def dry_run(pickled: bytes, source: object) -> None:
    """Raise if `torch_load` would refuse this pickle. Each tensor is read as None, since its data is not at hand."""
    rebuilders = [f"torch._utils._rebuild_{kind}" for kind in ("tensor_v2", "tensor_v3", "parameter")]
    Unpickler(io.BytesIO(pickled), source, dict.fromkeys(rebuilders, lambda *_: None)).load()


def saved_object(file: File, in_list: bool = False, lazy: bool = False) -> SavedObject:
    """The object in `file`, to be read and checked later. With `lazy`, it is read as by `load_state`."""

    def load() -> Any:
        with parsing(file, "a sharded object"):
            saved = load_state(file, check_large=True) if lazy else torch_load(file)
            (value,) = saved if in_list else [saved]
            return value

    return SavedObject(file, load, in_list)


@dataclass
class Storage:
    """The bytes that one or more tensors are views of. `memory` holds them, unless they stay in the file."""

    record: Record
    dtype: torch.dtype
    memory: torch.Tensor | None


@dataclass(eq=False)
class OneRanksPart:
    """A ``DTensor`` or a ``ShardedTensor``, as its pickle describes it."""

    kind: str
    arguments: tuple[Any, ...]
    state: Any


class _Loader:
    """Reads one file, with methods of its own in the place of the functions that PyTorch rebuilds tensors with."""

    def __init__(
        self, file: File, lazy: bool, verify: bool, of_one_rank: bool = False, most_bytes: float = math.inf
    ) -> None:
        self._file, self._lazy, self._verify, self._of_one_rank = file, lazy, verify, of_one_rank
        self._most_bytes = -1 if lazy else most_bytes  # of a storage that is read
        self._zip: ZipReader | None = None
        self.storages: dict[str, Storage] = {}
        self._tensors: dict[tuple[Any, ...], StoredTensor] = {}
        self._stored_bytes = 0

    def load(self) -> Any:
        with parsing(self._file, "a torch.save file"):
            if not is_torch_file(self._file):
                self._file.refuse_lfs_pointer()
                raise ValueError("it does not start like one")
            return self._load_zip() if self._file.head(4) == MAGIC else self._load_legacy()

    def _load_zip(self) -> Any:
        self._zip = ZipReader(self._file)
        order = self._zip.entries.get("byteorder")
        if order and (order.file_size > SMALL_BYTES or self._zip.record("byteorder").read_bytes() != b"little"):
            raise CheckpointError(f"{self._file} was saved on a big-endian machine, which is not supported.")
        if self._zip.entries.keys().isdisjoint(("data.pkl", "byteorder", "data/0")):
            raise CheckpointError(
                f"{self._file} is a zip archive that torch.save did not write: it holds {some(self._zip.names)}. "
                "If a checkpoint is inside, unpack it first."
            )
        return self._unpickle(self._zip.pickle())

    def _load_legacy(self) -> Any:
        """Five pickles (magic, version, platform, the object, its storages' keys), then each storage."""
        stream = self._file.stream()
        _, _, _, value, keys = (self._unpickle(stream) for _ in range(5))
        if sorted(keys) != sorted(self.storages):
            raise ValueError("its storages are not the ones that it lists")
        position = stream.tell()
        for key in keys:
            storage = self.storages[key]
            elements = int.from_bytes(self._file.read_bytes(position, 8), "little")
            if elements * storage.dtype.itemsize != storage.record.length:
                raise ValueError(f"storage {key} has the wrong length")
            storage.record.offset = position + 8
            position += 8 + storage.record.length
            self._file.require(0, position)
            if storage.memory is not None:
                storage.record.read_into(0, bytes_of(storage.memory))
        return value

    def _unpickle(self, stream: IO[bytes]) -> Any:
        functions = {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor_v2,
            "torch._utils._rebuild_tensor_v3": self._tensor_v3,
            "torch._utils._rebuild_parameter": self._parameter,
            "torch._utils._rebuild_parameter_with_state": self._parameter,
            "torch._tensor._rebuild_from_type_v2": self._tensor_with_attributes,
        }
        return Unpickler(stream, self._file, functions, self._storage).load()  # type: ignore[arg-type]

    def _storage(self, reference: tuple[Any, ...]) -> Storage:
        _, kind, key, _device, elements, *view = reference
        if any(view):
            raise CheckpointError(f"{self._file} holds storage views, which PyTorch stopped writing in version 0.4.")
        if key not in self.storages:
            dtype = self._dtype(kind.qualname)
            if self._zip is None:  # its offset is known only once the pickles have ended
                record = Record(self._file, 0, checked_shape([elements], self._file)[0] * dtype.itemsize, None, key)
            else:
                record = self._zip.record(f"data/{key}")
            if not self._verify:
                record.crc = None
            if not isinstance(record.file, MemoryFile):
                self._stored_bytes += record.length
                self._file.require(0, self._stored_bytes, "its tensors")
            is_read = record.length <= self._most_bytes
            memory = torch.empty(record.length, dtype=torch.uint8, device="cpu") if is_read else None
            if memory is not None and self._zip is not None:
                record.read_into(0, bytes_of(memory))
            self.storages[key] = Storage(record, dtype, memory)
        return self.storages[key]

    def _dtype(self, storage_class: str) -> torch.dtype:
        if storage_class.startswith(("QInt", "QUInt")):
            raise CheckpointError(
                f"{self._file} holds a tensor of torch.{storage_class.removesuffix('Storage').lower()}. PyTorch's "
                "quantized dtypes are not supported. Save the result of its dequantize() instead."
            )
        if storage_class not in STORAGE_DTYPES and storage_class != "UntypedStorage":
            raise ValueError(f"{storage_class} is no known kind of storage")
        return STORAGE_DTYPES.get(storage_class, torch.uint8)

    def _tensor(self, storage: Storage, start: int, shape: Any, strides: Any, dtype: Any = None) -> Any:
        what = f"A tensor in {self._file}"
        shape, dtype = checked_shape(shape, what), dtype or storage.dtype
        if type(start) is not int or len(strides) != len(shape) or not all(type(each) is int for each in strides):
            raise ValueError("a tensor has impossible strides")
        stored = StoredTensor(storage.record, shape, dtype, start, tuple(strides))
        if storage.memory is None:
            return self._tensors.setdefault((id(storage), start, shape, stored.strides, dtype), stored)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage.memory.untyped_storage(), start, shape, strides)

    def _tensor_v2(self, storage: Storage, start: int, shape: Any, strides: Any, *rest: Any) -> Any:
        return self._tensor_v3(storage, start, shape, strides, *rest[:2], None, *rest[2:])

    def _tensor_v3(self, storage: Storage, start: int, shape: Any, strides: Any, *rest: Any) -> Any:
        _requires_grad, _hooks, dtype, *flags = rest
        if any(flags):
            raise CheckpointError(f"{self._file} holds a lazily negated or conjugated tensor, which is not supported.")
        return self._tensor(storage, start, shape, strides, dtype)

    def _parameter(self, data: Any, requires_grad: bool, *_: Any) -> Any:
        return torch.nn.Parameter(data, requires_grad) if isinstance(data, torch.Tensor) else data

    def _tensor_with_attributes(self, rebuild: Any, kind: Any, args: tuple[Any, ...], attributes: Any) -> Any:
        """A subclass with ordinary storage is read as a plain tensor. Any other stays a placeholder."""
        if self._lazy and isinstance(kind, Placeholder) and kind.qualname in ("DTensor", "ShardedTensor"):
            if self._of_one_rank:
                return OneRanksPart(kind.qualname, args, attributes)
            raise CheckpointError(
                f"{self._file} holds {kind.qualname}s, so it has only one rank's part of each, as FSDP saves them. "
                "To join the ranks' files, put them in one folder under names that differ only in the rank, such as "
                "model_rank0.pt and model_rank1.pt, and give one of them."
            )
        known = {"_rebuild_tensor_v2": self._tensor_v2, "_rebuild_tensor_v3": self._tensor_v3}
        if isinstance(rebuild, Placeholder) and rebuild.qualname in known:
            return known[rebuild.qualname](*args)
        return NotImplemented
