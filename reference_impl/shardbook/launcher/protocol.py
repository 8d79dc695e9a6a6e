"""What the caller of ``launch`` and its ranks send one another: a few records, and functions and values as pickles."""

import functools
import importlib
import io
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle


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


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(obj) is torch.Tensor and obj.dtype not in torch.storage._dtype_to_storage_type_map():
            # PyTorch pickles newer dtypes, such as fp8, in a way that it cannot load again.
            same_width = getattr(torch, f"int{8 * obj.dtype.itemsize}")
            return _viewed, (obj.detach().view(same_width), obj.dtype)
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType and obj.__name__ in sys.modules:
            # cloudpickle sends along any submodule that a function might name, but knows only plain modules.
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, types.FunctionType | type):
            # Send the code itself, as cloudpickle does for __main__, when the other side could not import it.
            module = sys.modules.get(obj.__module__)
            if module and _is_loose(module.__name__):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(obj)


def _viewed(tensor: Any, dtype: Any) -> Any:
    return tensor.view(dtype)


@functools.cache
def _is_loose(module: str) -> bool:
    """Whether a module was loaded from a path, as pytest loads tests, rather than found on ``sys.path``."""
    parts = module.split(".")
    return parts[-1].startswith("test_") or not any(finder.find_spec(parts[0], None) for finder in sys.meta_path)


def pickled(value: Any) -> bytes:
    """A function, its arguments or its result, as bytes that ``pickle.loads`` reads in another process."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()
