"""The account that a conversion keeps of everything that it did not simply copy."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

#: How every reason for dropping a file begins.
FILES = "files"


@dataclass
class Ledger:
    #: The names that were left out, by reason.
    dropped: dict[str, list[str]] = field(default_factory=dict)
    #: The config fields that changed, each with its old and new value.
    changed: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: For each tensor that was dropped as a copy, the name of its original.
    originals: dict[object, str] = field(default_factory=dict)

    def drop(self, names: Iterable[object], reason: str) -> None:
        for name in names:
            self.dropped.setdefault(reason, []).append(str(name))

    def keep(self, names: Container[str]) -> None:
        """Take back that these were dropped."""
        left = {reason: [each for each in dropped if each not in names] for reason, dropped in self.dropped.items()}
        self.dropped = {reason: dropped for reason, dropped in left.items() if dropped}

    def without(self, entries: Mapping[str, T], pattern: str, reason: str) -> dict[str, T]:
        """The entries whose names do not match `pattern`. The others are dropped for `reason`."""
        matches = re.compile(pattern).search
        self.drop((name for name in entries if matches(name)), reason)
        return {name: each for name, each in entries.items() if not matches(name)}

    def drop_files(self, names: Iterable[object], why: str) -> None:
        self.drop(names, FILES + why)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def update(self, config: Mapping[str, Any], changes: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """A copy of `config` with `changes` made and recorded."""
        made = {name: value for name, value in changes.items() if config.get(name) != value}
        self.changed.update({prefix + name: (config.get(name), value) for name, value in made.items()})
        return {**config, **made}
