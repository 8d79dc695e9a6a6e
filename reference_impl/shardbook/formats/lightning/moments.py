"""Giving names to the moments in an ``Optimizer.state_dict()``, which numbers its parameters instead.

A moment that is taken out leaves its name in its place. So the rest of the state dict can be stored anywhere, in any
format, and still says how to put the moments back.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardbook.geometry import Shape

PREFIX = "optimizer.state."
_BUFFER = re.compile(r"(running_mean|running_var|inv_freq)$")


def _unwrapped(entry: Any) -> Any:
    """The optimizer's own state dict, inside those of NeMo's EMA and mixed-precision wrappers."""
    for _ in range(3):
        if isinstance(entry, dict) and isinstance(entry.get("state"), dict) and "param_groups" in entry:
            return entry
        entry = entry.get("opt", entry.get("optimizer")) if isinstance(entry, dict) else None
    return None


def _moments(state: Any) -> dict[str, Any]:
    """The tensors in one parameter's state, without counters."""
    items = state.items() if isinstance(state, dict) else ()
    tensors = {kind: value for kind, value in items if hasattr(value, "shape") and kind != "step"}
    return {kind: value for kind, value in tensors.items() if value.ndim} or tensors


def _earliest(wanted: Sequence[Shape | None], shapes: Sequence[Shape]) -> list[int] | None:
    """Where each wanted shape comes in `shapes` if each is taken as early as the order allows. None fits any."""
    remaining = iter(range(len(shapes)))
    found = [next((at for at in remaining if shape in (None, shapes[at])), -1) for shape in wanted]
    return None if -1 in found else found


def _owners(optimizer: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[Any, str]:
    """The weight of each parameter number, where only one is possible.

    A group may list its parameters' names. Otherwise it is taken to follow the state dict's order, as it does when
    built from ``parameters()``: a weight is certain when matching shapes from either end finds the same one.
    """
    first_names = {id(weight): name for name, weight in reversed(list(weights.items()))}  # tied weights count once
    names = [
        name
        for name, weight in weights.items()
        if first_names[id(weight)] == name and weight.dtype.is_floating_point and not _BUFFER.search(name)
    ]
    shapes = [tuple(weights[name].shape) for name in names]
    owners: dict[Any, str] = {}
    for group in optimizer["param_groups"]:
        numbers = group.get("params", [])
        if group.get("param_names") and all(name in weights for name in group["param_names"]):
            owners.update(zip(numbers, group["param_names"], strict=True))
            continue
        found = [{tuple(each.shape) for each in _moments(optimizer["state"].get(n)).values()} for n in numbers]
        wanted = [each.pop() if len(each) == 1 else None for each in found]
        forwards, backwards = _earliest(wanted, shapes), _earliest(wanted[::-1], shapes[::-1])
        for number, first, last in zip(numbers, forwards or (), reversed(backwards or ()), strict=False):
            if first == len(names) - 1 - last:
                owners[number] = names[first]
    return owners if len(set(owners.values())) == len(owners) else {}


def _copies(optimizer_states: Sequence[Any]) -> Iterator[tuple[Any, dict[str, Any] | None]]:
    """Each entry, copied deeply enough to replace its moments, and the optimizer's own state dict within it."""
    for entry in optimizer_states:
        entry = copy.copy(entry)
        inner: Any = entry
        if _unwrapped(entry) is None:
            yield entry, None
            continue
        while _unwrapped(inner) is not inner:
            key = "opt" if "opt" in inner else "optimizer"
            inner[key] = copy.copy(inner[key])
            inner = inner[key]
        inner["state"] = {number: copy.copy(state) for number, state in inner["state"].items()}
        yield entry, inner


def take_out(
    optimizer_states: Sequence[Any],
    weights: Mapping[str, Any],
    parameters: Sequence[Sequence[str | None]] | None = None,
) -> tuple[list[Any], dict[str, Any]]:
    """Lightning's list of optimizer states with names in place of moments, and the moments by those names.

    The name is ``optimizer.state.<kind>.<weight>``, with ``#<optimizer>.<parameter>`` for a weight that is not known.
    A caller that has the optimizers can name their `parameters`.
    """
    entries, moments = [], dict[str, Any]()
    for index, (entry, optimizer) in enumerate(_copies(optimizer_states)):
        entries.append(entry)
        if parameters is not None:
            owners: dict[Any, Any] = {number: name for number, name in enumerate(parameters[index]) if name in weights}
        else:
            owners = _owners(optimizer, weights) if optimizer else {}
        for number, state in optimizer["state"].items() if optimizer else ():
            for kind, moment in _moments(state).items():
                name = f"{PREFIX}{kind}.{owners.get(number)}"
                if number not in owners or name in moments:
                    name = f"{PREFIX}{kind}.#{index}.{number}"
                state[kind], moments[name] = name, moment
    return entries, moments


def put_back(optimizer_states: Sequence[Any], fetch: Callable[[str], Any]) -> list[Any]:
    """The inverse of `take_out`. `fetch` gives the moment of a name."""
    entries = []
    for entry, optimizer in _copies(optimizer_states):
        entries.append(entry)
        for state in optimizer["state"].values() if optimizer else ():
            for kind, name in state.items() if isinstance(state, dict) else ():
                if isinstance(name, str) and name.startswith(PREFIX):
                    state[kind] = fetch(name)
    return entries


def owner(name: str) -> str:
    """The weight's name within the name of a moment."""
    return name.removeprefix(PREFIX).partition(".")[2]
