"""What every format is read into, and written from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardbook.storage.location import File, Location
from shardbook.tensors import LazyTensor


class SavedObject(NamedTuple):
    """An object still in its ``torch.save`` file, so that it can be copied byte for byte."""

    file: File
    load: Callable[[], Any]
    in_list: bool = False  # as torch_dist wraps it


class Objects(Mapping[str, Any]):
    """Sharded objects by name, each read when it is asked for. `entries` holds them unread."""

    def __init__(self, entries: Mapping[str, Any] | None = None) -> None:
        self.entries = dict(entries or {})

    def __getitem__(self, name: str) -> Any:
        entry = self.entries[name]
        return entry.load() if isinstance(entry, SavedObject) else entry

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<{len(self)} objects>"


@dataclass(frozen=True, repr=False, eq=False)
class Checkpoint:
    """Named lazy tensors, and the small things stored with them.

    Tools never change one: they make another with ``dataclasses.replace``.
    """

    #: The name of the format, such as ``torch_dist`` or ``nemo``.
    format: str
    #: The tensors by stored name, in their logical, global shapes.
    tensors: Mapping[str, LazyTensor]
    #: The state that is not sharded: arguments, counters, schedules.
    common: dict[Any, Any] = field(default_factory=dict)
    #: The sharded objects, by names like ``rng_state/shard_0_2``.
    objects: Objects = field(default_factory=Objects)
    #: The model's configuration as the format stores it, or an empty dict.
    config: dict[str, Any] = field(default_factory=dict)
    #: Files that travel with the model, such as its tokenizer. Each has ``size`` and ``read_bytes()``.
    artifacts: Mapping[str, File] = field(default_factory=dict)
    #: The training step, if it is recorded.
    step: int | None = None
    #: Where the checkpoint was read from.
    location: Location | None = None
    #: Facts about the layout and the writer, for ``inspect`` to show.
    details: dict[str, str] = field(default_factory=dict)
    #: What Shardbook recorded when it wrote the checkpoint, such as the sources of an average.
    notes: dict[str, Any] = field(default_factory=dict)
    #: What is wrong but does not stop the tensors being read, such as a missing artifact.
    problems: tuple[str, ...] = ()
    #: Files of its own, by relative name, whose content is in none of the fields above.
    unread: Sequence[str] = ()
    #: `common` and the file it came from. While `common` is that same object, writers copy the file.
    saved_common: tuple[dict[Any, Any], File] | None = None

    @property
    def nbytes(self) -> int:
        """The size of all the tensors."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint with {len(self.tensors)} tensors>"
