"""Compare two checkpoints value by value, whatever their formats and layouts."""

import argparse
import io
import itertools
import math
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, printable, some
from shardbook.formats.torchfile.state_dicts import known_to_differ
from shardbook.formats.writing import DEFAULT_MAX_MEMORY
from shardbook.geometry import Box
from shardbook.models import opening
from shardbook.models.buckets import bucket_padding
from shardbook.models.keys import respelled
from shardbook.models.optimizer import is_optimizer_state, without_optimizer
from shardbook.models.tables import FamilyFile, tables_in
from shardbook.storage.location import PathLike
from shardbook.storage.unpickle import Placeholder
from shardbook.team import Team
from shardbook.tensors import Computed, LazyTensor, Unreadable, as_lazy, dtype_name, finish_checks
from shardbook.text import count, format_table
from shardbook.tools.alignment import aligned, is_extra_state, layers_of
from shardbook.tools.other_files import file_names, name_files
from shardbook.tools.scanning import Progress, bits, first_where, for_each, meter, scan_bytes, widened

_MOST_LINES = 20
_SAMPLE_ELEMENTS = 64
_MOST_SETTINGS, _DEEPEST_SETTING = 100_000, 8
_ARTIFACT_PREFIX = re.compile(r"(?<=^nemo:)[0-9a-f]{32}_")  # random in each .nemo
_ABSENT = "(absent)"


@dataclass(frozen=True)
class Change:
    """How one tensor differs."""

    #: How many values are outside the tolerance, and how many there are.
    values: int
    of: int
    #: The largest absolute difference among them, or None where a value is finite on one side only.
    largest_error: float | None
    at: tuple[int, ...]


@dataclass(frozen=True)
class Difference:
    """What `diff` found. Its ``str`` is the report that the command prints."""

    a: str
    b: str
    #: Whether the tensors and the configs agree. The common state and other files are listed, but do not count.
    equal: bool
    #: How many tensors were compared.
    compared: int
    #: The largest absolute difference between finite values, within the tolerance or not.
    largest_error: float
    #: Names that one side lacks, by kind: ``weights``, ``optimizer state``, ``extra state`` and ``files``.
    only_in_a: dict[str, list[str]]
    only_in_b: dict[str, list[str]]
    #: Here and below, each name has A's value and B's.
    shapes: dict[str, tuple[str, str]]
    dtypes: dict[str, tuple[str, str]]
    config: dict[str, tuple[str, str]]
    common: dict[str, tuple[str, str]]
    changed: dict[str, Change]
    #: Tensors or layers of A, each with a different one of B that holds the same values.
    moved: tuple[tuple[str, str], ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        lines = [printable(line) for line in (f"A: {self.a}", f"B: {self.b}", *self.notes)]
        for side, missing in (("A", self.only_in_a), ("B", self.only_in_b)):
            for kind, names in missing.items():
                lines.append(
                    f"Only in {side}, {kind} ({len(names)}): {(name_files if kind == 'files' else some)(names)}"
                )
        worst_first = sorted(self.changed.items(), key=lambda each: -(each[1].largest_error or math.inf))
        changes = [
            (name, f"{each.values:,} of {each.of:,}", _error(each.largest_error), list(each.at))
            for name, each in worst_first
        ]
        lines += _table(("values differ", "count", "largest error", "at"), changes)
        lines += _table(("same values in A", "and in B"), list(self.moved))
        for title, pairs in (
            ("shape differs", self.shapes),
            ("dtype differs", self.dtypes),
            ("config differs", self.config),
            ("common state differs", self.common),
        ):
            lines += _table((title, "A", "B"), [(name, *pair) for name, pair in pairs.items()])
        verdict = "DIFFERENT" if not self.equal else "EQUAL within the tolerance" if self.largest_error else "EQUAL"
        error = f", largest error {self.largest_error:.3g}" if self.largest_error else ""
        return "\n".join([*lines, f"{verdict}: {count(self.compared, 'tensor')} compared{error}."])


def _error(error: float | None) -> str:
    return "NaN or Inf" if error is None else f"{error:.3g}"


def _table(header: tuple[str, ...], rows: list[Any]) -> list[str]:
    if not rows:
        return []
    rest = [f"... and {len(rows) - _MOST_LINES} more; --json lists them all."] if len(rows) > _MOST_LINES else []
    return [format_table([header, *((f"  {name}", *cells) for name, *cells in rows[:_MOST_LINES])]), *rest]


def diff(
    a: PathLike | Checkpoint,
    b: PathLike | Checkpoint,
    *,
    atol: float = 0,
    rtol: float = 0,
    no_optimizer: bool = False,
    config: PathLike | None = None,
    family: FamilyFile = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
    team: Team | None = None,
) -> Difference:
    """Compare two checkpoints. Where their names differ, the model tables match them up.

    Values agree when ``|a - b| <= atol + rtol * |b|``. With no tolerance, the dtypes must agree too.

    Args:
        a: A checkpoint of any format.
        b: Another.
        atol: The absolute tolerance.
        rtol: The relative tolerance.
        no_optimizer: Leave the optimizer state out.
        config: A Hugging Face ``config.json``, if the names differ and neither side records its architecture.
        family: A Python file with tables for families of your own. It is run.
        max_memory: The most memory to use for tensor data.
        progress: Called with the bytes done and the bytes to do.
        team: The ranks that share the work. All must call, and all get the result.
    """
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise CheckpointError(f"Tolerances must be finite and not negative, but atol is {atol} and rtol is {rtol}.")
    team, block_bytes = (team or Team()).for_long_jobs(), scan_bytes(max_memory)
    with team.together(), tables_in(family):
        opened = [without_optimizer(each) if no_optimizer else each for each in map(opening.lazily, (a, b))]
        ours, theirs, notes = aligned(opened[0], opened[1], config)
        ours, theirs, may_hold_padding = _without_padding(ours, theirs)
        pairs = {
            name: (tensor, theirs.tensors[name]) for name, tensor in ours.tensors.items() if name in theirs.tensors
        }
        names = [name for name, (x, y) in pairs.items() if x.shape == y.shape]
        mine = team.share(names, lambda name: pairs[name][0].nbytes)
        advance = meter(progress, sum(pairs[name][0].nbytes for name in mine))
        results = for_each(
            lambda name: (name, *_compare(*pairs[name], atol, rtol, block_bytes, advance)),
            mine,
            lambda name: pairs[name][0].nbytes,
        )
        finish_checks(tensor for name in mine for tensor in pairs[name])
        results = team.agree(results, lambda shares: sorted(each for share in shares for each in share))
        changed = {name: change for name, change, _ in results if change}
        settled = set(names) - set(changed)
        moved = team.from_leader(lambda: _moved(ours.tensors, theirs.tensors, settled, block_bytes))
    if doubtful := sorted(may_hold_padding & changed.keys()):
        notes += (f"Some of what differs in {some(doubtful, 2)} may be padding between parameters.",)
    only_in_a, only_in_b = _missing(ours, theirs), _missing(theirs, ours)
    shapes = {name: (str(list(x.shape)), str(list(y.shape))) for name, (x, y) in pairs.items() if x.shape != y.shape}
    dtypes = {name: (dtype_name(x.dtype), dtype_name(y.dtype)) for name, (x, y) in pairs.items() if x.dtype != y.dtype}
    configs, common = _settings(ours.config, theirs.config), _settings(ours.common, theirs.common)
    equal = not (only_in_a or only_in_b or shapes or changed or configs or (dtypes and not atol and not rtol))
    in_a, in_b = file_names(opening.place(a), opened[0]), file_names(opening.place(b), opened[1])
    for only, files in ((only_in_a, in_a - in_b), (only_in_b, in_b - in_a)):
        only.update({"files": sorted(files)} if files else {})
    return Difference(
        a=str(opened[0].location),
        b=str(opened[1].location),
        equal=equal,
        compared=len(names),
        largest_error=max((error for _, _, error in results), default=0.0),
        only_in_a=only_in_a,
        only_in_b=only_in_b,
        shapes=shapes,
        dtypes=dtypes,
        config=configs,
        common=common,
        changed=changed,
        moved=moved,
        notes=notes,
    )


def _without_padding(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint, set[str]]:
    """Both with zeros for the padding of their optimizer buckets, and the buckets in which more may remain."""
    in_a, in_b = bucket_padding(a), bucket_padding(b)
    shared = [name for name in in_a if name in in_b and a.tensors[name].shape == b.tensors[name].shape]
    gaps = {name: {*in_a[name].certain, *in_b[name].certain} for name in shared}
    a, b = (
        replace(each, tensors={**each.tensors, **{name: _zeroed(each.tensors[name], gaps[name]) for name in shared}})
        for each in (a, b)
    )
    return a, b, {name for name in shared if in_a[name].possible and in_b[name].possible}


def _zeroed(tensor: LazyTensor, gaps: Collection[Box]) -> LazyTensor:
    def read(box: Box) -> torch.Tensor:
        values, start = tensor.read_box(box), box.offset[0]
        for gap in gaps:
            values[max(0, gap.offset[0] - start) : max(0, gap.offset[0] + gap.numel - start)] = 0
        return values

    return Computed(tensor.shape, tensor.dtype, read, [tensor]) if gaps else tensor


def _compare(
    ours: LazyTensor, theirs: LazyTensor, atol: float, rtol: float, block_bytes: int, advance: Callable[[int], None]
) -> tuple[Change | None, float]:
    """How two tensors of one shape differ, and their largest finite difference."""
    elements = block_bytes // max(ours.dtype.itemsize, theirs.dtype.itemsize)
    blocks = (tensor.blocks(elements * tensor.dtype.itemsize) for tensor in (ours, theirs))
    values, worst, at, largest = 0, -1.0, [], 0.0
    for (box, x), (_, y) in zip(*blocks, strict=True):
        advance(x.nbytes)
        if x.dtype == y.dtype and np.array_equal(bits(x), bits(y)):
            continue
        error = _errors(x, y)
        outside = error > (atol + rtol * widened(y).abs().nan_to_num(posinf=0) if rtol else atol)
        values += int(outside.count_nonzero())
        peak = float(error.max())
        largest = max(largest, peak if peak < math.inf else float(error.nan_to_num(posinf=0).max()))
        if peak > worst and outside.any():
            error.masked_fill_(~outside, 0)
            if (peak := float(error.max())) > worst:
                worst, at = peak, first_where(error, box.offset)
    return Change(values, ours.numel, worst if worst < math.inf else None, tuple(at)) if values else None, largest


def _errors(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """``|x - y|``, which is 0 where both hold the same NaN or Inf, and infinite where only one does."""
    wide_x, wide_y = widened(x), widened(y)
    error = (wide_x - wide_y).abs()
    if x.dtype == y.dtype and not (x.is_floating_point() or x.is_complex()):
        return error.maximum(x != y)  # float64 cannot tell neighbouring int64 values apart
    if error.max().isfinite():
        return error
    same = (wide_x == wide_y) | (wide_x.isnan() & wide_y.isnan())
    return error.nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _moved(
    ours: Mapping[str, LazyTensor], theirs: Mapping[str, LazyTensor], settled: set[str], block_bytes: int
) -> tuple[tuple[str, str], ...]:
    """Pairs that are equal under different names. A few values of each tensor pick the ones worth a full comparison."""
    if settled >= ours.keys() | theirs.keys():
        return ()
    sides = [
        {label: (name, layer) for name in side for label, layer in layers_of(name, side[name])}
        for side in (ours, theirs)
    ]
    by_sample: dict[Any, tuple[list[str], list[str]]] = {}
    for index, side in enumerate(sides):
        for label, (_, layer) in side.items():
            if layer.numel > 1:
                by_sample.setdefault(_sample(layer), ([], []))[index].append(label)

    def equal(label_a: str, label_b: str) -> bool:
        if label_a not in sides[0] or label_b not in sides[1]:
            return False
        x, y = sides[0][label_a][1], sides[1][label_b][1]
        return x.shape == y.shape and _compare(x, y, 0, 0, block_bytes, lambda _: None)[0] is None

    def in_place(label: str, side: int) -> bool:
        return sides[side][label][0] in settled or equal(label, label)

    # Values that many tensors share, such as the ones in a fresh norm, point at nothing.
    rare = [(in_a, in_b) for in_a, in_b in by_sample.values() if min(len(in_a), len(in_b)) == 1]
    candidates = [(x, y) for in_a, in_b in rare for x in in_a for y in in_b if x != y]
    return tuple(sorted((x, y) for x, y in candidates if not (in_place(x, 0) and in_place(y, 1)) and equal(x, y)))


def _sample(tensor: LazyTensor) -> tuple[Any, ...]:
    *rows, columns = tensor.shape
    box = Box((*(length // 2 for length in rows), 0), (*(1 for _ in rows), min(columns, _SAMPLE_ELEMENTS)))
    return tensor.shape, tensor.dtype, bits(tensor.read_box(box, sparse=True)).tobytes()


def _extra_state(checkpoint: Checkpoint) -> set[str]:
    """The modules that have extra state under any layer spec. How it is cut depends on the layout, and is left out."""
    names = list(filter(is_extra_state, (*checkpoint.tensors, *checkpoint.objects)))
    names = [name for name in names if not re.search(r"(norm|core_attention|output_layer)\._extra_state", name)]
    return {re.sub(r"(?<=layers\.)\d+\.|/shard_.*", "", respelled(name)) for name in names}


def _kind(checkpoint: Checkpoint) -> str:
    """Loaders of one kind ask for the same extra state."""
    return "sharded" if checkpoint.backend and checkpoint.dialect is not Dialect.HF else checkpoint.format


def _missing(has: Checkpoint, lacks: Checkpoint) -> dict[str, list[str]]:
    names = sorted(name for name in has.tensors if name not in lacks.tensors and not is_extra_state(name))
    kinds = {
        "weights": [name for name in names if not is_optimizer_state(name)],
        "optimizer state": [name for name in names if is_optimizer_state(name)],
        "extra state": sorted(_extra_state(has) - _extra_state(lacks)) if _kind(has) == _kind(lacks) else [],
    }
    return {kind: listed for kind, listed in kinds.items() if listed}


def _settings(ours: Mapping[Any, Any], theirs: Mapping[Any, Any]) -> dict[str, tuple[str, str]]:
    """The entries that differ, by dotted name. A side that has none at all is not compared."""
    if not (ours and theirs):
        return {}
    # A pickle's containers may be shared, or hold themselves, so a few bytes can spell endless entries.
    flat_a, flat_b = (dict(itertools.islice(_leaves(each, ()), _MOST_SETTINGS)) for each in (ours, theirs))
    pairs = {name: (flat_a.get(name, _ABSENT), flat_b.get(name, _ABSENT)) for name in sorted(flat_a | flat_b)}
    return {name: (_shown(x), _shown(y)) for name, (x, y) in pairs.items() if not _same(x, y)}


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    inside: Any = value
    if isinstance(value, argparse.Namespace):
        inside = vars(value)
    elif isinstance(value, Placeholder):
        inside = {"class": value.name, "args": value.args, "state": value.state}
    elif isinstance(value, list | tuple):
        inside = dict(enumerate(value))
    if not isinstance(inside, Mapping):
        yield ".".join(path), value
    elif not inside or len(path) == _DEEPEST_SETTING:
        yield ".".join(path), f"{len(inside)} entries"
    else:
        for key, child in inside.items():
            yield from _leaves(child, (*path, str(key)))


def _same(x: Any, y: Any) -> bool:
    if isinstance(x, LazyTensor) or isinstance(y, LazyTensor):  # too large to have been read with the rest
        if not all(isinstance(each, LazyTensor | torch.Tensor) and not isinstance(each, Unreadable) for each in (x, y)):
            return False
        return not known_to_differ(as_lazy(x, "common state"), as_lazy(y, "common state"), read=True)
    if isinstance(x, torch.Tensor | np.ndarray) or isinstance(y, torch.Tensor | np.ndarray):
        return type(x) is type(y) and x.shape == y.shape and x.tolist() == y.tolist()
    if isinstance(x, io.BytesIO) and isinstance(y, io.BytesIO):
        return x.getvalue() == y.getvalue()
    if isinstance(x, str) and isinstance(y, str):
        return _ARTIFACT_PREFIX.sub("", x) == _ARTIFACT_PREFIX.sub("", y)
    return bool(x == y) or _shown(x) == _shown(y) == "nan"


def _shown(value: Any) -> str:
    return printable(_ABSENT if value is _ABSENT else reprlib.repr(value))
