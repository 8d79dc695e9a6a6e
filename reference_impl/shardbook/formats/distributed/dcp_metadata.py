"""The ``.metadata`` pickle of PyTorch's distributed checkpoints: which bytes of which file hold each chunk."""

import functools
import itertools
import pickle
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from shardbook import limits
from shardbook.errors import CheckpointError, parsing
from shardbook.gc_pause import without_collections
from shardbook.geometry import Box, Shape
from shardbook.storage.fast_unpickle import load_records
from shardbook.tensors import checked_shape, dtype_name

#: A data file's name, an offset and a length.
Span = tuple[str, int, int]
#: A chunk's place in its tensor, and where it is stored.
Chunk = tuple[Box, Span]


class Chunks(Protocol):
    """A list of chunks, or something that stands for one."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Chunk]: ...


#: A tensor's shape, dtype and chunks.
TensorEntry = tuple[Shape, torch.dtype, Chunks]

_EXPECTED_NAMES = (
    "torch.distributed.checkpoint.",
    "torch.distributed._shard.checkpoint.",  # the package's name in PyTorch 1.13
    "torch.distributed._shard.sharded_tensor.metadata.",  # where the early versions kept TensorProperties
    "torch.serialization._get_layout",
    "pathlib.",
    "collections.OrderedDict",
    "megatron.core.dist_checkpointing.",
)


@dataclass
class Metadata:
    """What the index says."""

    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    objects: dict[str, Span] = field(default_factory=dict)
    #: The logical shapes of tensors that Megatron 0.8 to 0.15 stored flattened.
    unflattened_shapes: dict[str, Shape] = field(default_factory=dict)
    #: The optional attributes that are set, which tell the writers apart.
    attributes: set[str] = field(default_factory=set)
    #: Classes and functions that no known writer puts there.
    foreign: list[str] = field(default_factory=list)
    #: The keys of which several ranks saved the same part, each with an index of its own.
    repeated: list[str] = field(default_factory=list)


@without_collections()
def decode(data: bytes, source: object) -> Metadata:
    """Read the index that any version of PyTorch or Megatron wrote, without importing the classes that it names."""
    with parsing(source, "the metadata of a distributed checkpoint"):
        root, names = load_records(data, source)
        foreign = sorted(name for name in names if not name.startswith(_EXPECTED_NAMES) and name.count(".") > 0)
        if not hasattr(root, "state_dict_metadata"):
            raise ValueError(f"it holds no list of tensors; it names {foreign[:5]}, none of which was run")
        # Tensors can share one list of chunks, but each real chunk takes some bytes of its own.
        listed = sum(len(getattr(entry, "chunks", ())) for entry in root.state_dict_metadata.values())
        limits.enforce(
            f"The number of chunks in {source}", max(listed, len(root.storage_data)), min(limits.CHUNKS, len(data))
        )
        spans: dict[tuple[str, Any], Span] = {}
        for index, stored in root.storage_data.items():
            if getattr(stored, "transform_descriptors", None):
                raise CheckpointError(f"{source} lists compressed or encrypted items, which are not supported.")
            spans[index.fqn, getattr(index, "offset", None)] = (stored.relative_path, stored.offset, stored.length)
        metadata = Metadata(
            foreign=foreign, attributes={name for name, value in vars(root).items() if value is not None}
        )
        check_shape = functools.cache(lambda shape: checked_shape(shape, f"A tensor in {source}"))
        box = functools.cache(Box)
        for key, entry in root.state_dict_metadata.items():
            if not isinstance(key, str):
                raise TypeError("a key is not text")
            if hasattr(entry, "chunks"):
                if not isinstance(entry.properties.dtype, torch.dtype):
                    raise TypeError(f"{key} has no known dtype")
                # FSDP2 writes empty chunks, which may share their offset with a real one.
                chunks = [(box(c.offsets, c.sizes), spans[key, c.offsets]) for c in entry.chunks if 0 not in c.sizes]
                metadata.tensors[key] = (check_shape(entry.size), entry.properties.dtype, chunks)
            else:
                metadata.objects[key] = spans[key, None]
        for key, extra in (getattr(root, "mcore_data", None) or {}).items():
            if key in metadata.tensors and "nd_reformulated_orig_global_shape" in extra:
                metadata.unflattened_shapes[key] = checked_shape(extra["nd_reformulated_orig_global_shape"], key)
        return metadata


def merged(indexes: Sequence[Metadata], source: object) -> Metadata:
    """One index from those that each rank wrote of its own items, as with ``use_collectives=False``."""
    whole, repeated = Metadata(), set()
    spans: dict[str, dict[Box, Span]] = {}
    for index in indexes:
        for key, (shape, dtype, chunks) in index.tensors.items():
            known = spans.setdefault(key, {})
            if whole.tensors.setdefault(key, (shape, dtype, known.items()))[:2] != (shape, dtype):
                raise CheckpointError(f"The ranks of {source} each saved a different tensor as {key!r}.")
            for box, span in chunks:
                if box in known:
                    repeated.add(key)
                known.setdefault(box, span)
        for key, span in index.objects.items():
            if key in whole.objects:
                repeated.add(key)
            whole.objects.setdefault(key, span)
        whole.attributes |= index.attributes
        whole.foreign = sorted({*whole.foreign, *index.foreign})
    whole.repeated = sorted(repeated)
    return whole


# Encoding spells out the pickle's instructions. That is many times faster than pickling PyTorch's own classes,
# and gives only the fields that every PyTorch from 2.3 on knows, whichever one is installed.

_PACKAGE = "torch.distributed.checkpoint."
_REMEMBERED: dict[bytes, bytes] = {}
_PREAMBLE = bytearray(pickle.PROTO + b"\x04")


def _text(text: str) -> bytes:
    data = text.encode()
    if len(data) < 256:
        return pickle.SHORT_BINUNICODE + bytes([len(data)]) + data
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _number(number: int) -> bytes:
    return (
        struct.pack("<ci", pickle.BININT, number) if number < 1 << 31 else struct.pack("<cBq", pickle.LONG1, 8, number)
    )


def _global(name: str) -> bytes:
    module, _, attribute = name.rpartition(".")
    return _text(module) + _text(attribute) + pickle.STACK_GLOBAL


def _once(value: bytes) -> bytes:
    """Define a value at the start of the pickle, and return the two bytes that fetch it."""
    slot = bytes([len(_REMEMBERED)])
    if value not in _REMEMBERED:
        _PREAMBLE.extend(value + pickle.BINPUT + slot + pickle.POP)
        _REMEMBERED[value] = pickle.BINGET + slot
    return _REMEMBERED[value]


def _template(name: str, *attributes: str) -> bytes:
    """An instance of a class, with a ``%s`` for each attribute's value."""
    start = _once(_global(_PACKAGE + name)) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.EMPTY_DICT + pickle.MARK
    return start + b"".join(_once(_text(each)) + b"%s" for each in attributes) + pickle.SETITEMS + pickle.BUILD


_SIZE = _once(_global("torch.Size"))
_ROOT = _template("metadata.Metadata", "state_dict_metadata", "storage_data")
_TENSOR = _template("metadata.TensorStorageMetadata", "properties", "size", "chunks")
_BYTES = _template("metadata.BytesStorageMetadata")
_CHUNK = _template("metadata.ChunkStorageMetadata", "offsets", "sizes")
_INDEX = _template("metadata.MetadataIndex", "fqn", "offset", "index")
_SPAN = _template("filesystem._StorageInfo", "relative_path", "offset", "length")


def _call(function: bytes, argument: bytes) -> bytes:
    return function + argument + pickle.TUPLE1 + pickle.REDUCE


def _size(shape: Shape) -> bytes:
    return _call(_SIZE, pickle.MARK + b"".join(map(_number, shape)) + pickle.TUPLE)


def _properties(dtype: torch.dtype) -> bytes:
    layout = _call(_global("torch.serialization._get_layout"), _text("torch.strided"))
    contiguous = _call(_global(_PACKAGE + "metadata._MEM_FORMAT_ENCODING"), _number(0))
    state = _global(f"torch.{dtype_name(dtype)}") + layout + pickle.NEWFALSE + contiguous + pickle.NEWFALSE
    new = _global(_PACKAGE + "metadata.TensorProperties") + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    return new + pickle.MARK + state + pickle.TUPLE + pickle.BUILD


def encode(tensors: Mapping[str, TensorEntry], objects: Mapping[str, Span]) -> bytes:
    """The pickle of PyTorch's ``Metadata`` for these tensors and objects."""
    preamble, slots = bytearray(_PREAMBLE), itertools.count(len(_REMEMBERED))

    def shared(spell: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
        """Spell each distinct value once, which makes the file smaller and every rank's reading of it quicker."""

        def define(value: Any) -> bytes:
            spelled, slot = spell(value), next(slots)
            preamble.extend(spelled + pickle.MEMOIZE + pickle.POP)
            return pickle.BINGET + bytes([slot]) if slot < 256 else pickle.LONG_BINGET + struct.pack("<I", slot)

        return functools.cache(define)

    size, file_name, properties = shared(_size), shared(_text), shared(_properties)
    chunk_list = shared(
        lambda boxes: pickle.MARK + b"".join(_CHUNK % (size(at), size(shape)) for at, shape in boxes) + pickle.LIST
    )
    entries, spans = [], []

    def add_span(key: bytes, offset: bytes, span: Span) -> None:
        spans.append(
            _INDEX % (key, offset, pickle.NONE) + _SPAN % (file_name(span[0]), _number(span[1]), _number(span[2]))
        )

    for name, (shape, dtype, chunks) in tensors.items():
        key = _text(name)
        for box, span in chunks:
            add_span(key, size(box.offset), span)
        entries.append(key + _TENSOR % (properties(dtype), size(shape), chunk_list(tuple(box for box, _ in chunks))))
    for name, span in objects.items():
        entries.append(_text(name) + _BYTES)
        add_span(_text(name), pickle.NONE, span)
    dicts = tuple(pickle.MARK + b"".join(items) + pickle.DICT for items in (entries, spans))
    return bytes(preamble) + _ROOT % dicts + pickle.STOP
