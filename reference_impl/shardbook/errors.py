"""The refusals, and the helpers that word them."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any


class CheckpointError(Exception):
    """The base of every refusal. Megatron's ``CheckpointingException`` is another name for it."""


class DamagedCheckpointError(CheckpointError):
    """The files are a checkpoint, but an incomplete or corrupt one."""

    #: What is left, if only some data files are missing or short: a checkpoint whose lost chunks raise when read.
    remains: Any = None


class ChangedError(CheckpointError):
    """Another job replaced or removed the checkpoint during a read. Nothing need be wrong with it."""

    @classmethod
    def of(cls, subject: object) -> "ChangedError":
        return cls(f"{subject} changed after the checkpoint was opened. Open it again.")


class CheckpointWarning(UserWarning):
    """The job goes on, but its result may not be what the caller expects."""


def warn(message: str) -> None:
    """Issue a `CheckpointWarning`."""
    warnings.warn(printable(message, keep="\n"), CheckpointWarning, stacklevel=3)


def printable(text: object, keep: str = "") -> str:
    """Spell out control characters, so that text from a file cannot drive a terminal."""
    if (plain := str(text)).isprintable():
        return plain
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in plain)


def some(names: Iterable[object], most: int = 5) -> str:
    """Join the first few of `names` for a message, and count the rest."""
    listed = [printable(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def describe_os_error(error: OSError) -> str:
    """The system's reason and the file it concerns, without the error number."""
    reason = error.strerror or str(error)
    return f"{error.filename}: {reason}" if error.filename else reason


@contextlib.contextmanager
def parsing(source: object, expected: str) -> Iterator[None]:
    """Report any failure to make sense of `source` as damage, whichever parser noticed it."""
    try:
        yield
    except (CheckpointError, Warning):
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {source}: {describe_os_error(error)}") from error
    except Exception as error:
        cause = printable(f"{type(error).__name__}: {error}"[:300])
        raise DamagedCheckpointError(f"{source} is damaged, or is not {expected} ({cause}).") from error
