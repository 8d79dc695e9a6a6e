"""Read a large pickle of plain records at the speed of C. Every class in it becomes a bare bag of attributes."""

import io
import pickle
import pickletools
import re
from typing import Any

from shardbook import limits
from shardbook.storage.unpickle import Unpickler, named_dtype

# Below this size the careful unpickler takes milliseconds, so it looks first.
_SMALL_BYTES = 4 << 10
_TUPLE_CODES = rb"[t\x85\x86\x87]"


def _harmless_run() -> re.Pattern[bytes]:
    """Matches instructions for as long as none could make C's unpickler allocate without bound."""
    by_length: dict[int, bytes] = {}
    for opcode in pickletools.opcodes:
        length = opcode.arg.n if opcode.arg else 0
        if length >= 0 and opcode.name not in ("STOP", "LONG_BINPUT") and not opcode.name.startswith("TUPLE"):
            by_length[length] = by_length.get(length, b"") + re.escape(opcode.code.encode("latin1"))
    fixed = [b"[%s]%s" % (codes, b"." * length) for length, codes in sorted(by_length.items())]
    counted = b"|".join(re.escape(bytes([length])) + b".{%d}" % length for length in range(256))
    shallow_tuple = _TUPLE_CODES + rb"(?!(?:\x94?%s){8})" % _TUPLE_CODES
    return re.compile(b"(?:%s)*+" % b"|".join([*fixed, shallow_tuple, rb"[\x8cUC\x8a](?:%s)" % counted]), re.DOTALL)


_HARMLESS_RUN = _harmless_run()


def _check_instructions(data: bytes) -> None:
    """Refuse a pickle that could crash C's unpickler. The pattern skips the instructions that cannot."""
    stream = io.BytesIO(data)
    while match := _HARMLESS_RUN.match(data, stream.tell()):
        stream.seek(match.end())
        opcode, argument, _ = next(pickletools.genops(stream))
        if opcode.name == "STOP":
            return
        if opcode.name.startswith("TUPLE"):
            raise pickle.UnpicklingError("its tuples nest too deeply")
        if opcode.name.endswith("PUT") and not 0 <= int(argument or 0) <= len(data):
            raise pickle.UnpicklingError("it numbers more objects than it could hold")


class _RecordUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(data), 1 << 20))
        self.names: set[str] = set()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        if dtype := named_dtype(module, name):
            return dtype
        self.names.add(f"{module}.{name}")
        # A new class each time, so that nothing a file does to it outlasts the file.
        methods: dict[str, Any] = {"__init__": lambda self, *args: None, "__setitem__": lambda self, key, value: None}
        if name == "TensorProperties":  # the one record whose state is a tuple, of which the dtype comes first
            methods["__setstate__"] = lambda self, state: setattr(
                self, "dtype", state["dtype"] if isinstance(state, dict) else state[0]
            )
        return type("Record", (), methods)


def load_records(data: bytes, source: object) -> tuple[Any, set[str]]:
    """The value, and the classes and functions that the pickle named, apart from dtypes and sizes."""
    limits.enforce(f"The size of {source}", len(data), limits.PICKLE_BYTES)
    if len(data) < _SMALL_BYTES:
        Unpickler(io.BytesIO(data), source).load()
    _check_instructions(data)
    unpickler = _RecordUnpickler(data)
    return unpickler.load(), unpickler.names
