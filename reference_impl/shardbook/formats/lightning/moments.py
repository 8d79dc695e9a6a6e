"""Giving names to the moments in an ``Optimizer.state_dict()``, which numbers its parameters instead.

A moment that is taken out leaves its name in its place. So the rest of the state dict can be stored anywhere, in any
format, and still says how to put the moments back.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardbook.geometry import Shape

PREFIX = "optimizer.state."
_BUFFER = re.compile(r"(running_mean|running_var|inv_freq)$")


def _moments(state: Any) -> dict[str, Any]:
    """The tensors in one parameter's state, without counters."""
    items = state.items() if isinstance(state, dict) else ()
    tensors = {kind: value for kind, value in items if hasattr(value, "shape") and kind != "step"}
    return {kind: value for kind, value in tensors.items() if value.ndim} or tensors


def _earliest(wanted: Sequence[Shape | None], shapes: Sequence[Shape]) -> list[int] | None:
    """The earliest places in `shapes` at which the `wanted` shapes occur in order. A wanted None matches any shape."""
    remaining = iter(range(len(shapes)))
    found = [next((at for at in remaining if shape in (None, shapes[at])), -1) for shape in wanted]
    return None if -1 in found else found


def _owners(optimizer: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[Any, str]:
    """For each parameter number, the name of its weight, where only one weight is possible.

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


def _copied(entry: Any, depth: int = 3) -> tuple[Any, dict[str, Any] | None]:
    """A copy of `entry` that is deep enough to replace its moments, and the optimizer's own state dict within it.

    NeMo's EMA and mixed-precision wrappers each put that state dict inside one of their own.
    """
    if not (depth and isinstance(entry, dict)):
        return entry, None
    entry = copy.copy(entry)
    if isinstance(entry.get("state"), dict) and "param_groups" in entry:
        entry["state"] = {number: copy.copy(state) for number, state in entry["state"].items()}
        return entry, entry
    key = "opt" if "opt" in entry else "optimizer"
    wrapped, optimizer = _copied(entry.get(key), depth - 1)
    if optimizer:
        entry[key] = wrapped
    return entry, optimizer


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
    for index, (entry, optimizer) in enumerate(map(_copied, optimizer_states)):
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
    for entry, optimizer in map(_copied, optimizer_states):
        entries.append(entry)
        for state in optimizer["state"].values() if optimizer else ():
            for kind, name in state.items() if isinstance(state, dict) else ():
                if isinstance(name, str) and name.startswith(PREFIX):
                    state[kind] = fetch(name)
    return entries


def owner(name: str) -> str:
    """The weight's name within the name of a moment."""
    return name.removeprefix(PREFIX).partition(".")[2]
