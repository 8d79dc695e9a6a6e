"""Several folders, read as if their files lay in one."""

from collections.abc import Iterator, Sequence

from shardbook.errors import CheckpointError, DamagedCheckpointError, some
from shardbook.storage.journal import is_bookkeeping
from shardbook.storage.location import File, Location

_DEEPEST_FOLDER = 16


class UnionLocation(Location):
    """The same name in each of `members`. A file is taken from the first member that has it."""

    def __init__(self, members: Sequence[Location], label: str | None = None) -> None:
        self.members = members
        self._label = label or f"[{some(members, 3)}]"

    @property
    def name(self) -> str:
        return self.members[0].name

    @property
    def parent(self) -> Location:
        return UnionLocation([member.parent for member in self.members])

    def _child(self, name: str) -> Location:
        children = [member / name for member in self.members]
        return next((child for child in children if child.is_file()), UnionLocation(children, f"{self}/{name}"))

    def is_file(self) -> bool:
        return False

    def is_dir(self) -> bool:
        return any(member.is_dir() for member in self.members)

    def names(self) -> list[str]:
        found = {name for member in self.members if member.is_dir() for name in member.names()}
        return sorted(name for name in found if not is_bookkeeping(name))

    def file(self) -> File:
        raise DamagedCheckpointError(f"{self} is missing.")

    def walk(self, depth: int = 0) -> Iterator[str]:
        """The relative name of every file below."""
        if depth > _DEEPEST_FOLDER:
            raise CheckpointError(
                f"{self} lies more than {_DEEPEST_FOLDER} folders deep. Does a link lead in a circle?"
            )
        for name in self.names():
            if isinstance(child := self._child(name), UnionLocation):
                yield from (f"{name}/{inner}" for inner in child.walk(depth + 1))
            else:
                yield name

    def __str__(self) -> str:
        return self._label
