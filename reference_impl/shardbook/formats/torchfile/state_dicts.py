"""Turn the nested dicts that ``torch.save`` was given into a checkpoint's flat names, and back."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from shardbook import limits
from shardbook.errors import CheckpointError, DamagedCheckpointError, some, warn
from shardbook.formats.torchfile.loading import SMALL_BYTES, OneRanksPart, Storage, torch_load
from shardbook.objects import Objects
from shardbook.storage.location import Location
from shardbook.storage.unpickle import Placeholder, levels
from shardbook.tensors import LazyTensor, StoredTensor, Unreadable, checked_shape

#: The key of ``common`` that keeps the module versions which ``load_state_dict`` consults.
MODULE_VERSIONS = "state_dict_metadata"


def flatten(state: Any, source: object, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts, and of lists of tensors or dicts, under their keys joined by dots."""

    def branches(value: Any) -> dict[Any, Any] | None:
        if isinstance(value, list | tuple) and any(isinstance(item, dict) or _is_tensor(item) for item in value):
            return dict(enumerate(value))
        return value if isinstance(value, dict) else None

    def entered(value: Any) -> list[Any]:
        return [item for key, item in (branches(value) or {}).items() if not str(key).endswith("_extra_state")]

    def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
        if name.endswith("_extra_state.") or (inside := branches(value)) is None:
            yield name[:-1], value
        else:
            for key, item in inside.items():
                yield from leaves(item, f"{name}{key}.")

    limits.enforce(f"The number of entries in {source}", limits.expanded_size(state, entered), limits.YAML_NODES)
    flat: dict[str, Any] = {}
    for name, value in leaves(state, prefix):
        if name in flat:
            raise CheckpointError(f"Two entries of {source} are both named {name!r} once their keys are joined.")
        flat[name] = _entry(name, value, source)
    return flat


def _is_tensor(value: Any) -> bool:
    """Whether `value` is a tensor, or the placeholder for one that only PyTorch's own code could rebuild."""
    if isinstance(value, Placeholder):
        return value.made_by == "call" and value.module.startswith("torch.") and value.qualname.startswith("_rebuild")
    return isinstance(value, LazyTensor | OneRanksPart)


def _entry(name: str, value: Any, source: object) -> Any:
    """One value of a state dict. Tensors that we cannot interpret must not pass for a setting or a counter."""
    if isinstance(value, LazyTensor | OneRanksPart) or name.endswith("_extra_state"):
        return value
    if _is_tensor(value):
        return _unreadable(value, f"{name!r} in {source}")
    inside = itertools.chain.from_iterable(levels(value))
    if any(isinstance(each, Storage) or (_is_tensor(each) and getattr(each, "ndim", 1)) for each in inside):
        kind = value.name if isinstance(value, Placeholder) else type(value).__name__
        warn(
            f"{name!r} in {source} is a {kind} with tensors inside, which are not compared, averaged or converted. "
            "If they are weights, save them in a dict, such as the one from state_dict()."
        )
    return value


def _unreadable(tensor: Placeholder, what: str) -> Unreadable:
    """A sparse, nested or meta tensor, or a subclass. Its shape and dtype are among the arguments that rebuild it."""
    kind, arguments = f"{tensor.qualname.removeprefix('_rebuild_').partition('_')[0]} tensor", tensor.args
    if tensor.qualname == "_rebuild_from_type_v2":
        kind, arguments = getattr(arguments[1], "name", kind), arguments[2]
    inside = list(itertools.chain.from_iterable(levels(arguments)))
    stored = sorted((x for x in inside if isinstance(x, LazyTensor)), key=lambda x: not x.dtype.is_floating_point)
    shapes = [x for x in inside if isinstance(x, tuple) and all(type(length) is int for length in x)]
    dtypes = [x for x in inside if isinstance(x, torch.dtype)]
    return Unreadable(
        checked_shape([*shapes, *(x.shape for x in stored), ()][0], what),
        [*dtypes, *(x.dtype for x in stored), torch.uint8][0],
        f"{what} was saved as a {kind}, whose values cannot be read. Save it as an ordinary, dense tensor.",
        tensor,
    )


def load_dict(file: Location, lazy: bool = True) -> dict[Any, Any]:
    if not isinstance(value := torch_load(file.file(), lazy), dict):
        raise DamagedCheckpointError(f"{file} should hold a state dict, but holds a {type(value).__name__}.")
    return value


def with_small_tensors_read(value: Any, seen: dict[int, Any] | None = None) -> Any:
    """Read the counters and scores inside `value`, in place. Large tensors stay lazy, and can be saved as they are."""
    seen = {} if seen is None else seen
    if id(value) in seen:
        return seen[id(value)][1]
    result = value
    seen[id(value)] = value, value
    if isinstance(value, LazyTensor) and value.nbytes <= SMALL_BYTES:
        result = value.read()
    elif isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = with_small_tensors_read(value[key], seen)
    elif type(value) is tuple:
        result = tuple(with_small_tensors_read(item, seen) for item in value)
    seen[id(value)] = value, result
    return result


def is_weight(name: str, value: Any) -> bool:
    """Whether a state dict entry is a tensor of the model. Extra state is opaque, even when it is stored as bytes."""
    return isinstance(value, LazyTensor) and not name.endswith("_extra_state")


def tensors_and_objects(entries: Mapping[str, Any]) -> tuple[dict[str, LazyTensor], Objects]:
    """Sort a flat state dict into the model's tensors and all the rest."""
    entries = {name: _entry(name, each, "the model") if _is_tensor(each) else each for name, each in entries.items()}
    tensors = {name: value for name, value in entries.items() if is_weight(name, value)}
    for name, tensor in tensors.items():
        if tensor.record is not None and tensor.record.length == tensor.nbytes:
            tensor.record.name = name
    return tensors, Objects(with_small_tensors_read({name: entries[name] for name in entries if name not in tensors}))


def known_to_differ(first: LazyTensor, second: LazyTensor, read: bool = False) -> bool:
    """Compare by the stored CRCs, which costs nothing. Where they do not tell, compare the bytes only if `read`."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    if isinstance(first, StoredTensor) and isinstance(second, StoredTensor) and first.strides == second.strides:
        records = first.record, second.record
        if all(record.crc is not None and record.length == first.nbytes for record in records):
            return first.record.crc != second.record.crc
        if first.record.crc is not None and (first.record.crc, first.start) == (second.record.crc, second.start):
            return False  # the same view of the same bytes, such as a shard and its padding
    pairs = zip(first.blocks(), second.blocks(), strict=True) if read else ()
    return not all(
        torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8)) for (_, a), (_, b) in pairs
    )


def module_versions(state: Any) -> dict[str, Any]:
    """The entry of ``common`` for a state dict's ``_metadata``, or none if every module is at its first version."""
    stored = getattr(state, "_metadata", None)
    versions = {name: each for name, each in stored.items() if each != {"version": 1}} if stored else {}
    return {MODULE_VERSIONS: versions} if versions else {}


def as_state_dict(entries: Mapping[str, Any], common: Mapping[Any, Any]) -> dict[str, Any]:
    """`entries` as ``Module.state_dict`` would return them."""
    state = collections.OrderedDict(entries)
    if MODULE_VERSIONS in common:
        vars(state)["_metadata"] = common[MODULE_VERSIONS]
    return state


def recorded_step(state: Mapping[Any, Any]) -> int | None:
    return next(
        (state[key] for key in ("global_step", "global_steps", "iteration", "step") if type(state.get(key)) is int),
        None,
    )


def require_one_step(states: Iterable[Mapping[Any, Any]], source: object) -> None:
    if len(steps := set(map(recorded_step, states))) > 1:
        raise DamagedCheckpointError(f"The ranks' files of {source} come from different steps: {some(steps)}.")


def model_chunks(state: Mapping[Any, Any]) -> list[Any]:
    """The entries ``model0``, ``model1`` and so on, in which a rank of a virtual pipeline saves its stages."""
    return [state[key] for key in itertools.takewhile(state.__contains__, map("model{}".format, itertools.count()))]
