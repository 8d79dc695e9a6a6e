"""Read a pickle without running it: known data comes back real, and anything else as a `Placeholder`."""

import argparse
import collections
import contextlib
import datetime
import io
import pathlib
import pickle
import signal
import types
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, Literal

import numpy as np
import torch

from shardbook import limits
from shardbook.errors import printable

_HASHED_ITEMS = 32


class Placeholder:
    """What a pickle said about an object whose class we do not run. Shardbook's writers save it back unchanged.

    Attributes of the state can be read as attributes of the placeholder.
    """

    __slots__ = ("__dict__", "__weakref__", "__kept_hash__")  # a name that `__getattr__` does not look for

    def __init__(
        self, module: str, qualname: str, made_by: Literal["name", "call", "new"] = "name", args: tuple[Any, ...] = ()
    ) -> None:
        self.module, self.qualname, self.made_by, self.args = module, qualname, made_by, args
        self.kwargs: dict[str, Any] = {}
        self.state: Any = None
        self.list_items: list[Any] = []
        self.dict_items: dict[Any, Any] = {}

    @property
    def name(self) -> str:
        """The full name of the class or function."""
        return f"{self.module}.{self.qualname}"

    def __getattr__(self, name: str) -> Any:
        state = vars(self).get("state")
        if isinstance(state, dict) and name in state and not name.startswith("__"):
            return state[name]
        raise AttributeError(name)

    def __eq__(self, other: object) -> bool:
        # States may form cycles, so only stateless placeholders, such as enum members, compare by value.
        if not isinstance(other, Placeholder) or self.state is not None or other.state is not None:
            return self is other
        return vars(self) == vars(other)

    def __hash__(self) -> int:
        # Kept, because in a cycle a placeholder becomes a key before it gets its state.
        if not hasattr(self, "__kept_hash__"):
            self.__kept_hash__ = id(self)
            if vars(self) and self.state is None:
                parts = self.qualname, self.args, self.kwargs, self.list_items, self.dict_items
                self.__kept_hash__ = hash(tuple(map(_rough_hash, parts)))
        return self.__kept_hash__

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)  # without the hash, which holds only in this process

    def __repr__(self) -> str:
        simple = all(isinstance(arg, int | float | str) for arg in self.args)
        arguments = f"({', '.join(map(repr, self.args))})" if self.args and simple else ""
        return f"<inert {printable(self.name)}{arguments}>"


def _rough_hash(value: Any, depth: int = 2) -> int:
    """A hash on which equal values agree, even lists and dicts. It looks at only so much of those."""
    with contextlib.suppress(TypeError):
        return hash(value)
    if depth and isinstance(value, dict | set) and len(value) <= _HASHED_ITEMS:
        return sum(_rough_hash(item, depth) for item in (value.items() if isinstance(value, dict) else value))
    if depth and isinstance(value, list | tuple):
        return hash(tuple(_rough_hash(item, depth - 1) for item in value[:_HASHED_ITEMS]))
    return 0


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return list(value)
    if isinstance(value, Placeholder):
        state = _children(value.state) if type(value.state) is dict else [value.state]
        return [*value.args, *state, *value.list_items, *_children(value.dict_items), *value.kwargs.values()]
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return list(vars(value).values())
    return []


def levels(value: Any) -> Iterator[list[Any]]:
    """Everything inside `value`, one level of nesting at a time, each object once."""
    seen: set[int] = set()
    level = [value]
    while level:
        yield level
        inside = {id(child): child for each in level for child in _children(each) if id(child) not in seen}
        seen.update(inside)
        level = list(inside.values())


def foreign_names(value: Any) -> list[str]:
    """The classes and functions that placeholders inside `value` stand for."""
    return sorted({each.name for level in levels(value) for each in level if isinstance(each, Placeholder)})


def _from_data(kind: Callable[..., Any], *accepted: type) -> Callable[..., Any]:
    """`kind`, callable only on data that is already in the pickle: ``bytearray(2**40)`` must not allocate."""
    return lambda *args: kind(*args) if all(isinstance(arg, accepted) for arg in args) else NotImplemented


def _latin1(text: str, encoding: str) -> Any:
    return text.encode("latin1") if encoding in ("latin1", "latin-1") else NotImplemented


def _numpy_dtype(code: str, *_: Any) -> Any:
    return np.dtype(code) if isinstance(code, str) and code[0] in "biufc" and code[1:].isdigit() else NotImplemented


def _numpy_values(data: bytes, dtype: Any, shape: Any = (), order: Any = "C") -> Any:
    return (
        np.frombuffer(data, dtype).reshape(shape, order=order).copy() if isinstance(dtype, np.dtype) else NotImplemented
    )


def _numpy_scalar(dtype: Any, data: bytes) -> Any:
    return _numpy_values(data, dtype)[()] if isinstance(dtype, np.dtype) else NotImplemented


def _default_dict(factory: Any = None) -> Any:
    return collections.defaultdict(factory if factory in (list, dict, set, int, float) else None)


_COLLECTIONS = (list, tuple, dict, set, frozenset)
_CLASSES: dict[Any, Callable[..., Any]] = {
    **{kind: _from_data(kind, *_COLLECTIONS) for kind in (*_COLLECTIONS, collections.OrderedDict, collections.Counter)},
    **{kind: _from_data(kind, int, float) for kind in (int, float, complex, bool, range, datetime.timedelta)},
    **{kind: _from_data(kind, bytes, str) for kind in (bytes, bytearray)},
    **{
        kind: _from_data(kind, str) for kind in (str, pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
    },
    **{kind: _from_data(kind, bytes, datetime.timezone) for kind in (datetime.datetime, datetime.date, datetime.time)},
    **{kind: _from_data(kind) for kind in (argparse.Namespace, types.SimpleNamespace, io.BytesIO)},
    datetime.timezone: _from_data(datetime.timezone, datetime.timedelta, str),
    collections.deque: _from_data(collections.deque, list, tuple, int, type(None)),
    collections.defaultdict: _default_dict,
    slice: slice,
    signal.Signals: _from_data(signal.Signals, int),
    torch.Size: _from_data(torch.Size, tuple, list),
    torch.device: _from_data(torch.device, str, int),
    np.dtype: _numpy_dtype,
    np.ndarray: lambda *_: NotImplemented,
}
_CLASS_NAMES = {f"{kind.__module__.removesuffix('._local')}.{kind.__qualname__}": kind for kind in _CLASSES}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _latin1,
    "torch.serialization._get_layout": lambda name: torch.strided if name == "torch.strided" else NotImplemented,
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy.core.numeric._frombuffer": _numpy_values,
}
_PYTHON_2_NAMES = {
    "builtins.long": "builtins.int",
    "builtins.unicode": "builtins.str",
    "builtins.xrange": "builtins.range",
}
_TAKES_STATE = (argparse.Namespace, types.SimpleNamespace, collections.OrderedDict)


def named_dtype(module: str, name: str) -> torch.dtype | None:
    """The dtype that a pickle means by this name, if it is one."""
    found = vars(torch).get(name) if module == "torch" else None
    return found if isinstance(found, torch.dtype) else None


def _allowed_by_caller() -> dict[str, Any]:
    """What the program passed to ``torch.serialization.add_safe_globals``, less what torch adds for itself."""
    allowed = {}
    for entry in torch.serialization.get_safe_globals():
        value, name = entry if isinstance(entry, tuple) else (entry, f"{entry.__module__}.{entry.__qualname__}")
        if not name.startswith("torch.") or name == "torch._C.Generator":
            allowed[name] = value
    return allowed


class Unpickler(pickle._Unpickler):
    """Python's own pickle machine, with every instruction that could run code replaced.

    `functions` are ours to call in the place of those that the pickle names. If one returns NotImplemented, the
    result is a placeholder. `storage` makes what a tensor's reference to its data stands for.
    """

    dispatch = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    memo: dict[int, Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(
        self,
        stream: IO[bytes],
        source: object,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        storage: Callable[[Any], Any] = lambda _: None,
    ):
        super().__init__(stream, encoding="utf-8")
        #: Every name that became a placeholder, even if the pickle then discarded it.
        self.foreign: set[str] = set()
        self.persistent_load = storage  # type: ignore[method-assign, assignment]
        self._source = source
        self._functions = {**_FUNCTIONS, **(functions or {})}
        self._allowed: dict[str, Any] | None = None
        self._trusted: list[Any] = []
        self._tuples: dict[int, tuple[Any, int, int]] = {}

    def load(self) -> Any:
        value = super().load()
        for depth, _ in enumerate(levels(value)):
            limits.enforce(f"The nesting depth of {self._source}", depth, limits.PICKLE_DEPTH)
        return value

    @staticmethod
    def _modern(name: str) -> str:
        for old, new in (
            ("__builtin__.", "builtins."),
            ("numpy._core.", "numpy.core."),
            ("pathlib._local.", "pathlib."),
        ):
            if name.startswith(old):
                name = new + name.removeprefix(old)
        return _PYTHON_2_NAMES.get(name, name)

    def find_class(self, module: str, name: str) -> Any:
        full_name = self._modern(f"{module}.{name}")
        if known := _CLASS_NAMES.get(full_name) or named_dtype(module, name):
            return known
        if full_name not in self._functions and not full_name.endswith("Storage"):
            if self._allowed is None:
                self._allowed = _allowed_by_caller()
            if full_name in self._allowed:
                self._trusted.append(self._allowed[full_name])
                return self._allowed[full_name]
        self.foreign.add(f"{module}.{name}")
        return Placeholder(module, name)

    def _make(self, maker: Any, made_by: Literal["call", "new"], args: Any, kwargs: dict[str, Any]) -> Any:
        """Answer a pickle's request to call `maker`: with real data if that is known to be safe, else a placeholder."""
        if not isinstance(args, tuple):
            raise pickle.UnpicklingError("the arguments of a call are not a tuple")
        if any(maker is trusted for trusted in self._trusted):
            return maker(*args, **kwargs) if made_by == "call" else maker.__new__(maker, *args, **kwargs)
        if isinstance(maker, Placeholder) and maker.made_by != "name":
            return Placeholder("operator", "call", "call", (maker, *args))
        if isinstance(maker, Placeholder):
            module, name, build = maker.module, maker.qualname, self._functions.get(self._modern(maker.name))
        else:
            module, name, build = maker.__module__, maker.__qualname__, _CLASSES[maker]
        made = build(*args) if build and not kwargs else NotImplemented
        if made is NotImplemented:
            made = Placeholder(module, name, made_by, args)
            made.kwargs = kwargs
        return made

    def _instantiate(self, maker: Any, args: list[Any]) -> None:
        self.stack.append(self._make(maker, "call", tuple(args), {}))
        self._measure_tuple()

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self._make(self.stack[-1], "call", args, {})
        self._measure_tuple()

    def _new(self) -> None:
        self.stack.append({})
        self._new_with_keywords()

    def _new_with_keywords(self) -> None:
        kwargs, args = self.stack.pop(), self.stack.pop()
        self.stack[-1] = self._make(self.stack[-1], "new", args, dict(kwargs))
        self._measure_tuple()

    def _build(self) -> None:
        """Give an object its saved state, without calling a ``__setstate__`` that the caller has not allowed."""
        target, state = self.stack[-2:]
        if any(type(target) is trusted for trusted in self._trusted):
            pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]
            return
        self.stack.pop()
        if isinstance(target, Placeholder):
            target.state = state
        elif type(target) in _TAKES_STATE:
            vars(target).update({name: value for name, value in state.items() if not name.startswith("__")})
        elif type(target) is io.BytesIO:
            target.write(state[0])
            target.seek(state[1])
        elif isinstance(target, np.dtype):
            if state[1] == ">":
                self._replace_top(target.newbyteorder(">"))
        elif type(target) is np.ndarray and isinstance(state[2], np.dtype):
            _numpy_values(state[4], state[2], state[1])  # raises unless the data fits the shape
            target.__setstate__(state)
        elif type(target) is np.ndarray:
            self._replace_top(Placeholder("numpy.core.multiarray", "_reconstruct", "call", (np.ndarray, (0,), b"b")))
            self.stack[-1].state = state
        else:
            raise pickle.UnpicklingError(f"it sets the state of a {type(target).__name__}")

    def _replace_top(self, value: Any) -> None:
        with contextlib.suppress(StopIteration):
            self.memo[next(slot for slot in reversed(self.memo) if self.memo[slot] is self.stack[-1])] = value
        self.stack[-1] = value

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Placeholder):
            target = target.list_items
        self._require_container(target, list | collections.deque).extend(items)

    def _update(self, items: list[Any]) -> None:
        target = self.stack[-1]
        target = self._require_container(target.dict_items if isinstance(target, Placeholder) else target, dict)
        for key, value in zip(items[::2], items[1::2], strict=True):
            target[key] = value

    def _require_container(self, target: Any, kind: Any) -> Any:
        if not isinstance(target, kind) and not any(type(target) is trusted for trusted in self._trusted):
            raise pickle.UnpicklingError(f"it adds items to a {type(target).__name__}")
        return target

    def _long_value(self) -> bytes:
        length = int.from_bytes(self.read(8), "little")
        limits.enforce(f"The size of a value in {self._source}", length, limits.PICKLE_BYTES)
        return self.read(length)

    def _measure_tuple(self) -> None:
        """Bound a tuple before it can become a key: hashing recurses through it with no limit of its own."""
        value = self.stack[-1]
        if type(value) is not tuple:
            return
        inner = [self._tuples.get(id(item), (item, 1, len(item))) for item in value if type(item) is tuple]
        if inner:
            depth, items = 1 + max(each[1] for each in inner), len(value) + sum(each[2] for each in inner)
            limits.enforce(f"The nesting depth of {self._source}", depth, limits.PICKLE_DEPTH)
            limits.enforce(f"The size of a tuple in {self._source}", items, limits.PICKLE_TUPLE_ITEMS)
            self._tuples[id(value)] = (value, depth, items)


def _measured(instruction: Callable[[Any], None]) -> Callable[[Unpickler], None]:
    def run(machine: Unpickler) -> None:
        instruction(machine)
        machine._measure_tuple()

    return run


_INSTRUCTIONS: dict[bytes, Callable[[Any], None]] = {
    pickle.REDUCE: Unpickler._reduce,
    pickle.NEWOBJ: Unpickler._new,
    pickle.NEWOBJ_EX: Unpickler._new_with_keywords,
    pickle.BUILD: Unpickler._build,
    pickle.BYTEARRAY8: lambda machine: machine.stack.append(bytearray(machine._long_value())),
    pickle.BINBYTES8: lambda machine: machine.stack.append(machine._long_value()),
    pickle.BINUNICODE8: lambda machine: machine.stack.append(machine._long_value().decode("utf-8", "surrogatepass")),
    pickle.APPEND: lambda machine: machine._extend([machine.stack.pop()]),
    pickle.APPENDS: lambda machine: machine._extend(machine.pop_mark()),
    pickle.SETITEM: lambda machine: machine._update([machine.stack.pop(-2), machine.stack.pop()]),
    pickle.SETITEMS: lambda machine: machine._update(machine.pop_mark()),
    **{
        code: _measured(Unpickler.dispatch[code[0]])
        for code in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
    },
}
Unpickler.dispatch.update({code[0]: instruction for code, instruction in _INSTRUCTIONS.items()})
