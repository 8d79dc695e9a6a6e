"""What the launcher, the supervisor and the ranks of one job share: a folder and the records that go in it."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Job:
    """One call of ``launch``, with the surroundings that its ranks take over from the caller."""

    folder: Path
    world_size: int
    timeout: float | None
    cwd: str
    environ: dict[str, str]
    sys_path: list[str]

    @property
    def call_file(self) -> Path:
        """The pickled function and its arguments."""
        return self.folder / "call"

    def file(self, rank: int, kind: str) -> Path:
        """A rank's ``stdout``, ``stderr``, ``stack`` or ``outcome``."""
        return self.folder / f"{rank}.{kind}"


@dataclass(frozen=True)
class Outcome:
    """How the function ended on one rank. ``value`` is its pickled result or, with a traceback, its exception."""

    value: bytes
    backend: str = ""
    traceback: str | None = None


@dataclass
class Report:
    """What the supervisor saw: ranks that raised, ranks that died (with exit codes), ranks that ran out of time."""

    failed: set[int] = field(default_factory=set)
    died: dict[int, int] = field(default_factory=dict)
    timed_out: list[int] = field(default_factory=list)
