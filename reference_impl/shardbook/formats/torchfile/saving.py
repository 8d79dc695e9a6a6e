"""Write what ``torch.load`` reads, streaming each tensor straight from where it lies."""

import collections
import ctypes
import functools
import io
import math
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from isal.isal_zlib import crc32

from shardbook import limits
from shardbook.errors import CheckpointError, parsing
from shardbook.formats.torchfile.loading import STORAGE_DTYPES, Storage, dry_run
from shardbook.geometry import Shape, row_major_strides
from shardbook.objects import SavedObject
from shardbook.storage.sink import Digest, MemorySink, Sink
from shardbook.storage.unpickle import Placeholder
from shardbook.storage.zip import ZipFramer
from shardbook.tensors import (
    BLOCK_BYTES,
    LazyTensor,
    Unreadable,
    bytes_of,
    checked_shape,
    in_memory,
    is_plain_memory,
    plain_values,
    zeros,
)

#: Called with the number of bytes just handled. A tool's ``progress(done, total)`` is made into one by `meter`.
Advance = Callable[[int], None]
AnyTensor = torch.Tensor | LazyTensor
_SMALL_BYTES = 16 << 10  # copying so few costs less than writing them apart from their framing
_STORAGE_NAMES = {dtype: name for name, dtype in STORAGE_DTYPES.items()}


def byte_blocks(tensor: AnyTensor, block_bytes: int = BLOCK_BYTES) -> Iterator[memoryview]:
    """The tensor's bytes in row-major order: its own memory if possible, else through one small buffer."""
    if isinstance(tensor, torch.Tensor):
        if is_plain_memory(tensor):
            yield bytes_of(tensor)
            return
        tensor = in_memory(tensor)
    for _, block in tensor.blocks(block_bytes):
        yield bytes_of(block)


def write_tensor(sink: Sink, tensor: AnyTensor, block_bytes: int = BLOCK_BYTES, progress: Advance | None = None) -> int:
    """Append the tensor's bare bytes, and return their CRC-32."""
    if (crc := sink.step_over(length := tensor.nbytes)) is not None:
        if progress:
            progress(length)
        return crc
    digests = []
    for block in byte_blocks(tensor, block_bytes):
        digests.append(Digest(len(block), sink.write(block)))
        if progress:
            progress(len(block))
    sink.note(whole := digests[0] if len(digests) == 1 else Digest.joined(digests))
    return whole.crc


class _StorageOf(NamedTuple):
    tensor: AnyTensor
    key: str


class _Pickler(pickle._Pickler):
    """Pickles lazy tensors as tensors, and placeholders as the objects they stand for."""

    save: Callable[[Any], None]
    memoize: Callable[[Any], None]
    write: Callable[[bytes], None]

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=2)
        self.tensors: list[AnyTensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _StorageOf):
            return None
        tensor = value.tensor
        if tensor.dtype in _STORAGE_NAMES:
            kind = Placeholder("torch", _STORAGE_NAMES[tensor.dtype])
            return "storage", kind, value.key, "cpu", math.prod(tensor.shape)
        return "storage", Placeholder("torch.storage", "UntypedStorage"), value.key, "cpu", tensor.nbytes

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Parameter):
            rebuild = torch._utils._rebuild_parameter
            return rebuild, (plain_values(value).detach(), value.requires_grad, collections.OrderedDict())
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_quantized or value.is_meta):
            raise TypeError("sparse, quantized and meta tensors cannot be saved")
        if isinstance(value, Storage):
            raise TypeError("a storage that belongs to no tensor cannot be saved")
        if not isinstance(value, AnyTensor) or isinstance(value, Unreadable):
            return NotImplemented
        storage = _StorageOf(value, str(len(self.tensors)))
        self.tensors.append(value)
        hooks: dict[int, Any] = collections.OrderedDict()
        args = (storage, 0, tuple(value.shape), row_major_strides(value.shape), False, hooks)
        if value.dtype in _STORAGE_NAMES:
            return torch._utils._rebuild_tensor_v2, args
        return torch._utils._rebuild_tensor_v3, (*args, value.dtype)

    def _save_placeholder(self, value: Placeholder) -> None:
        name = pickle.GLOBAL + f"{value.module}\n{value.qualname}\n".encode()
        if name.count(b"\n") != 2:
            raise ValueError(f"{value!r} is not a valid name")
        self.write(name)
        if value.made_by != "name":
            self.save(value.args)
            if value.kwargs:
                self.save(value.kwargs)
            self.write(
                pickle.REDUCE if value.made_by == "call" else pickle.NEWOBJ_EX if value.kwargs else pickle.NEWOBJ
            )
        self.memoize(value)
        for item in value.list_items:
            self.save(item)
            self.write(pickle.APPEND)
        for key, item in value.dict_items.items():
            self.save(key)
            self.save(item)
            self.write(pickle.SETITEM)
        if value.state is not None:
            self.save(value.state)
            self.write(pickle.BUILD)

    def _save_unreadable(self, value: Unreadable) -> None:
        self.save(value.pickled)

    dispatch = {**pickle._Pickler.dispatch, Placeholder: _save_placeholder, Unreadable: _save_unreadable}  # type: ignore[dict-item]


def _pickled(value: Any) -> tuple[bytes, list[AnyTensor]]:
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"The state holds something that cannot be pickled: {error}") from error
    return stream.getvalue(), pickler.tensors


def _require_loadable(pickled: bytes, tensors: list[AnyTensor]) -> None:
    """Refuse now what our loader would refuse later, when the checkpoint that this one replaces may be gone."""
    what = "the state to save"
    try:
        with parsing(what, "something that loads"):
            limits.enforce(f"The size of {what}", len(pickled), limits.PICKLE_BYTES)
            for tensor in tensors:
                checked_shape(tensor.shape, f"A tensor in {what}")
            dry_run(pickled, what)
    except CheckpointError as error:
        raise CheckpointError(f"Nothing was saved, since it could not be loaded again: {error}") from error


def _opening(framer: ZipFramer, pickled: bytes) -> bytes:
    return framer.small("data.pkl", pickled) + framer.small("byteorder", b"little") + framer.small("version", b"3\n")


def torch_save(value: Any, sink: Sink, block_bytes: int = BLOCK_BYTES, progress: Advance | None = None) -> None:
    """As ``torch.save``. `value` may hold lazy tensors and placeholders; a tensor that appears twice is tied."""
    pickled, tensors = _pickled(value)
    _require_loadable(pickled, tensors)
    framer = ZipFramer()
    sink.write(_opening(framer, pickled))
    for key, tensor in enumerate(tensors):
        sink.write(framer.header(f"data/{key}", tensor.nbytes))
        sink.write(framer.trailer(write_tensor(sink, tensor, block_bytes, progress)))
    sink.write(framer.directory())


def torch_bytes(value: Any) -> bytes:
    """The file that `torch_save` would write."""
    sink = MemorySink()
    torch_save(value, sink)
    return bytes(sink.data)


def write_object(entry: Any, in_list: bool, sink: Sink, block_bytes: int = BLOCK_BYTES) -> None:
    """Append a sharded object's file. One that is already saved in that way is checked, and copied byte for byte."""
    value = entry.load() if isinstance(entry, SavedObject) else entry
    if isinstance(entry, SavedObject) and entry.in_list == in_list:
        for block in entry.file.blocks():
            sink.write(block)
    elif value is None:
        sink.write(_saved_nothing(in_list))
    else:
        torch_save([value] if in_list else value, sink, block_bytes)


def object_bytes(value: Any) -> bytes:
    """The file of a sharded object in torch_dist, for a save that must not see later changes to `value`."""
    if type(value) is torch.Tensor and value.dtype == torch.uint8 and value.shape == (0,) and is_plain_memory(value):
        return _saved_nothing(True, as_tensor=True)
    return _saved_nothing(True) if value is None else torch_bytes([value])


@functools.cache
def _saved_nothing(in_list: bool, as_tensor: bool = False) -> bytes:
    """Megatron wants an extra state for each linear layer of each expert. Without FP8, all are None or empty."""
    value = torch.empty(0, dtype=torch.uint8, device="cpu") if as_tensor else None
    return torch_bytes([value] if in_list else value)


def write_archive(sink: Sink, tensor: AnyTensor, shape: Shape, block_bytes: int, progress: Advance | None) -> None:
    """Append what ``torch.save`` would write for this tensor alone, given `shape`."""
    head, tail = tensor_framing(shape, tensor.dtype)
    if isinstance(tensor, torch.Tensor) and tensor.nbytes <= _SMALL_BYTES and is_plain_memory(tensor) and not progress:
        data = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        sink.write(head + data + crc32(data).to_bytes(4, "little").join(tail))
    else:
        sink.write(head)
        sink.write(write_tensor(sink, tensor, block_bytes, progress).to_bytes(4, "little").join(tail))


@functools.lru_cache(maxsize=4096)
def tensor_framing(shape: Shape, dtype: torch.dtype) -> tuple[bytes, tuple[bytes, bytes, bytes]]:
    """The bytes that ``torch.save`` puts before and after the data of a lone tensor.

    Those after it contain the data's CRC twice, so they come as the three pieces around those places. All of this
    depends on shape and dtype alone, so saving a chunk takes no pickling.
    """
    stand_in = zeros(shape, dtype)
    pickled, _ = _pickled(stand_in)

    def framed(crc: int) -> tuple[bytes, bytes]:
        framer = ZipFramer()
        head = _opening(framer, pickled) + framer.header("data/0", stand_in.nbytes)
        return head, framer.trailer(crc) + framer.directory()

    (head, tail), (_, other_tail) = framed(0), framed(0xFFFFFFFF)
    first, second = [at for at in range(len(tail)) if tail[at] != other_tail[at]][::4]
    return head, (tail[:first], tail[first + 4 : second], tail[second + 4 :])
