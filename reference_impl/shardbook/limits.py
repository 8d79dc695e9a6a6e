"""Bounds on what a file may ask of us, set well above the needs of a trillion-parameter job."""

from collections.abc import Callable, Iterable
from typing import Any

from shardbook.errors import CheckpointError

PICKLE_BYTES = 4 << 30
PICKLE_DEPTH = 200
PICKLE_TUPLE_ITEMS = 1 << 24  # counted through nested tuples, as hashing one would
TEXT_BYTES = 256 << 20  # JSON and YAML files, and safetensors headers
YAML_NODES = 1_000_000  # with aliases and interpolations expanded
TAR_MEMBERS = 10_000_000
DECOMPRESSION_RATIO = 1_000
CHUNKS = 100_000_000
RANKS = 1_000_000
TENSOR_AXES = 32
TENSOR_ELEMENTS = 1 << 46


def enforce(what: str, found: int, limit: int) -> None:
    """Refuse when `found` is past `limit`. `what` names the quantity and its file."""
    if found > limit:
        raise CheckpointError(f"{what} is {found:,}, past the limit of {limit:,}.")


def expanded_size(root: Any, inside: Callable[[Any], Iterable[Any]]) -> int:
    """How many values a walk from `root` would meet. A shared one counts each time, but is entered only once."""
    sizes: dict[int, int] = {}

    def size(value: Any) -> int:
        if id(value) not in sizes:
            sizes[id(value)] = 1 + sum(map(size, inside(value)))
        return sizes[id(value)]

    return size(root)
