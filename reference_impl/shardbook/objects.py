"""The objects that ranks save beside their tensors, such as random states. They stay unread until they are needed."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from shardbook.storage.location import File


class SavedObject(NamedTuple):
    """An object still in its ``torch.save`` file, so that it can be copied byte for byte."""

    file: File
    load: Callable[[], Any]
    in_list: bool = False  # as torch_dist wraps it


class Objects(Mapping[str, Any]):
    """Sharded objects by name, each read when it is asked for. `entries` holds them unread."""

    def __init__(self, entries: Mapping[str, Any] | None = None) -> None:
        self.entries = dict(entries or {})
        #: Those that have been read. Whoever read one may have changed it.
        self.loaded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        entry = self.entries[name]
        if isinstance(entry, SavedObject) and name not in self.loaded:
            self.loaded[name] = entry.load()
        return self.loaded.get(name, entry)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<{len(self)} objects>"
