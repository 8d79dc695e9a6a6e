"""Describe a checkpoint of any format from its metadata, without reading a tensor."""

import fnmatch
import json
import math
import os
import re
import reprlib
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.drawing import Layout, draw
from shardbook.errors import CheckpointError, describe_os_error, printable, some
from shardbook.gc_pause import without_collections
from shardbook.geometry import Box, Shape
from shardbook.models import adapters, opening
from shardbook.models.dialects import trainer
from shardbook.models.optimizer import OptimizerFormat, is_optimizer_state, optimizer_format, per_weight_state
from shardbook.models.recipes import flags_in_words
from shardbook.models.summary import ModelSummary, summary_of
from shardbook.models.tables import FamilyFile, tables_in
from shardbook.storage.location import PathLike
from shardbook.tensors import LazyTensor, dtype_name
from shardbook.text import count, format_size, format_table

_PICTURE_TYPES = (".png", ".svg", ".pdf")
_MOST_DRAWN = 6
_FACT_WIDTH = 80
#: A layer or expert number: a whole part of a dotted name.
_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")


@dataclass(frozen=True)
class TensorSummary:
    """One tensor of an :class:`Inspection`."""

    name: str
    dtype: str
    shape: Shape
    nbytes: int
    #: How many pieces it is stored in.
    chunks: int
    #: How many pieces lie along each axis, or None if they form no grid, as flattened ones do not.
    grid: Shape | None
    #: The same in words.
    sharding: str
    #: The earlier name for the same stored values, if it is tied to one.
    tied_to: str | None


@dataclass(frozen=True)
class Inspection:
    """What :func:`shardbook.inspect` found. Print it for the text of the command."""

    path: str
    format: str
    step: int | None
    #: What the format knows of its writer and layout.
    details: dict[str, str]
    #: The number of values in the tensors that are not optimizer state. Tied tensors count once.
    weight_values: int
    weight_bytes: int
    optimizer_bytes: int
    #: The optimizer state's format: its ``name``, and which of TP, PP and DP ``can_change`` with it kept.
    optimizer: OptimizerFormat | None
    #: What the tensors were picked by, or None if all are listed.
    pattern: str | None
    tensors: list[TensorSummary]
    #: How many shards each object has.
    objects: dict[str, int]
    #: The top-level keys of the common state and of the model's config.
    common: list[str]
    config: list[str]
    #: The size of each file that travels with the model.
    artifacts: dict[str, int]
    #: What Shardbook recorded when it wrote the checkpoint.
    notes: dict[str, Any]
    problems: list[str]
    #: The model's ``family``, ``parameters`` and ``active_parameters`` by its config, if a table describes it.
    model: ModelSummary | None = None
    #: For a Megatron GPT, the flags by which Megatron-LM builds it. Empty if it has none that do.
    arguments: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        size = f"{self.weight_values:,} values in {format_size(self.weight_bytes)}"
        if self.optimizer_bytes:
            size += f", and {format_size(self.optimizer_bytes)} of optimizer state"
        facts = [
            ("format", self.format),
            *self.details.items(),
            ("model", str(self.model or "")),
            ("step", "not recorded" if self.step is None else str(self.step)),
            ("size", size),
            ("optimizer", str(self.optimizer or "none")),
            ("common", some(self.common, 8)),
            ("config", some(self.config, 8)),
            *((name, _shortened(json.dumps(note, default=str), 4 * _FACT_WIDTH)) for name, note in self.notes.items()),
            *(("problem", problem) for problem in self.problems),
        ]
        tables: list[list[Sequence[object]]] = [
            [(count(len(self.tensors), "tensor"), "dtype", "shape", "size", "stored"), *self._tensor_rows()],
            [(count(len(self.objects), "object"), "shards"), *_folded({n: (str(c),) for n, c in self.objects.items()})],
            [
                (count(len(self.artifacts), "artifact"), "size"),
                *((n, format_size(c)) for n, c in self.artifacts.items()),
            ],
        ]
        parts = [format_table(_wrapped(facts)), *(format_table(table) for table in tables if len(table) > 1)]
        if self.arguments and self.pattern is None:
            parts.append("\n".join(flags_in_words(self.arguments)))
        return printable(self.path) + "\n" + "\n\n".join(parts)

    def _tensor_rows(self) -> list[tuple[str, ...]]:
        """Weights, then optimizer state. Unless tensors were picked, each kind of per-weight state takes one row."""
        kinds: dict[tuple[str, str], list[TensorSummary]] = {}
        for each in self.tensors:
            state = per_weight_state(each.name) if self.pattern is None else None
            kinds.setdefault((f"{state[0]}*{state[2]}" if state else each.name, each.dtype), []).append(each)
        rows = _folded({group[0].name: _row(group[0]) for group in kinds.values() if len(group) == 1})
        for (name, dtype), group in kinds.items():
            if len(group) > 1:
                size, chunks = sum(each.nbytes for each in group), sum(each.chunks for each in group)
                rows.append((name, dtype, f"{len(group):,} tensors", format_size(size), f"{chunks:,} pieces"))
        return sorted(rows, key=lambda row: is_optimizer_state(row[0]))


def inspect(
    path: PathLike | Checkpoint,
    *,
    tensors: str | None = None,
    plot: str | os.PathLike[str] | None = None,
    family: FamilyFile = None,
) -> Inspection:
    """Describe a checkpoint: its format, writer, model, step and optimizer state, and how each tensor is stored.

    Only metadata is read, so a flipped bit in a tensor goes unnoticed. :func:`shardbook.verify` finds those.

    Args:
        path: Anything that :func:`shardbook.open` opens.
        tensors: List and draw only the tensors whose names contain this text. ``*`` and ``?`` are wildcards.
        plot: Draw the sharding into this ``.png``, ``.svg`` or ``.pdf`` file. At most six tensors are drawn.
        family: A Python file with tables for families of your own. It is run.
    """
    if plot is not None and Path(plot).suffix.lower() not in _PICTURE_TYPES:
        raise CheckpointError(
            f"Cannot draw into {printable(plot)}: its name must end in one of {some(_PICTURE_TYPES)}."
        )
    with tables_in(family), without_collections(lasting=True):
        checkpoint = opening.lazily(path)
        model, arguments = summary_of(checkpoint), trainer.arguments(checkpoint)
        summaries = _summaries(checkpoint.tensors)
    chosen = summaries if tensors is None else _matching(summaries, tensors)
    if plot is not None:
        _plot(checkpoint, chosen, Path(plot).expanduser())
    weights = [each for each in summaries if each.tied_to is None and not is_optimizer_state(each.name)]
    weight_bytes = sum(each.nbytes for each in weights)
    return Inspection(
        path=str(checkpoint.location or path),
        format=checkpoint.format,
        step=checkpoint.step,
        details=checkpoint.details
        | ({"adapter": adapters.describe(checkpoint)} if adapters.is_adapter(checkpoint) else {}),
        weight_values=sum(math.prod(each.shape) for each in weights),
        weight_bytes=weight_bytes,
        optimizer_bytes=sum(each.nbytes for each in summaries if each.tied_to is None) - weight_bytes,
        optimizer=optimizer_format(checkpoint),
        pattern=tensors,
        tensors=chosen,
        objects=dict(Counter(name.partition("/shard_")[0] for name in checkpoint.objects)),
        common=[_key_name(key) for key in checkpoint.common],
        config=[_key_name(key) for key in checkpoint.config],
        artifacts={name: file.size for name, file in checkpoint.artifacts.items()},
        notes=checkpoint.notes,
        problems=list(checkpoint.problems),
        model=model,
        arguments=arguments,
    )


def _key_name(key: object) -> str:
    return _shortened(key) if isinstance(key, str) else reprlib.repr(key)


def _summaries(tensors: Mapping[str, LazyTensor]) -> list[TensorSummary]:
    first_names: dict[int, str] = {}
    summaries = []
    for name, tensor in tensors.items():
        owner, boxes = first_names.setdefault(id(tensor), name), tensor.boxes
        grid, sharding = _sharding(boxes, tensor.ndim)
        tied_to = None if owner == name else owner
        dtype = dtype_name(tensor.dtype)
        summaries.append(TensorSummary(name, dtype, tensor.shape, tensor.nbytes, len(boxes), grid, sharding, tied_to))
    return summaries


def _sharding(boxes: Sequence[Box], ndim: int) -> tuple[Shape | None, str]:
    """The grid that boxes form, and a description. They cover the tensor once, so their cuts are enough."""
    if len(boxes) <= 1:
        return (1,) * ndim, "whole"
    cuts = [{(box.offset[axis], box.shape[axis]) for box in boxes} for axis in range(ndim)]
    grid = tuple(map(len, cuts))
    if math.prod(grid) != len(boxes):
        return None, f"{len(boxes):,} pieces"
    even = all(box.shape == boxes[0].shape for box in boxes)
    return grid, "split " + " x ".join(map(str, grid)) + ("" if even else ", uneven")


def _matching(summaries: list[TensorSummary], pattern: str) -> list[TensorSummary]:
    found = [each for each in summaries if pattern in each.name or fnmatch.fnmatchcase(each.name, f"*{pattern}*")]
    if not found:
        raise CheckpointError(f"No tensor matches {pattern!r}. There are: {some(each.name for each in summaries)}.")
    return found


def _row(each: TensorSummary) -> tuple[str, ...]:
    stored = each.sharding if each.tied_to is None else f"tied to {each.tied_to}"
    return each.dtype, str(list(each.shape)), format_size(each.nbytes), stored


def _folded(rows: Mapping[str, tuple[str, ...]]) -> list[tuple[str, ...]]:
    """One row for those that differ only in their layer or expert numbers: ``layers.{0..31}.weight``."""
    families: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
    for name in sorted(rows, key=lambda name: _NUMBER.sub(lambda number: number[0].zfill(9), name)):
        families.setdefault((tuple(_NUMBER.split(name)[::2]), rows[name]), []).append(name)
    return [(name, *row) for (_, row), names in families.items() for name in _fold(names)]


def _fold(names: list[str]) -> list[str]:
    """The one name for all of `names`, or the names as they are if a gap in their numbers would be hidden."""
    split = [_NUMBER.split(name) for name in names]
    parts: list[str] = []
    spanned = 1
    for column in map(set, zip(*split, strict=True)):
        if len(column) == 1:
            parts += column
        else:
            first, last = min(map(int, column)), max(map(int, column))
            parts.append(f"{{{first}..{last}}}")
            spanned *= last + 1 - first
    return ["".join(parts)] if spanned == len(names) else names


def _wrapped(facts: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """A row for each line of each fact, and none for a fact that is empty."""
    for label, text in facts:
        lines = textwrap.wrap(printable(text), _FACT_WIDTH, break_long_words=False, break_on_hyphens=False)
        yield from (("" if number else label, line) for number, line in enumerate(lines))


def _shortened(text: str, most: int = _FACT_WIDTH) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[-(most // 2 - 1) :]}"


def _layout(tensor: LazyTensor, summary: TensorSummary) -> Layout:
    """Chunks take the colour of the rank that wrote them, where the format records it."""
    title = f"{printable(_shortened(summary.name, 50))}\n{list(summary.shape)}, {summary.sharding}"
    return Layout(title, tensor.shape, getattr(tensor, "boxes_by_rank", None) or {"chunk": tensor.boxes})


def _worth_drawing(summaries: Iterable[TensorSummary]) -> list[TensorSummary]:
    """A few tensors: one of each kind of sharding first, split before whole, weights before optimizer state."""
    seen: Counter[str] = Counter()
    ranked = []
    for index, each in enumerate(sorted(summaries, key=lambda each: is_optimizer_state(each.name))):
        seen[each.sharding] += 1
        ranked.append(((seen[each.sharding], each.chunks <= 1, index), each))
    return [each for _, each in sorted(ranked)[:_MOST_DRAWN]]


def _plot(checkpoint: Checkpoint, summaries: list[TensorSummary], target: Path) -> None:
    drawn = _worth_drawing(summaries)
    if not drawn:
        raise CheckpointError(f"{checkpoint.location} holds no tensor to draw.")
    layouts = [_layout(checkpoint.tensors[each.name], each) for each in drawn]
    figure = draw(*layouts, columns=2, title=f"{len(drawn)} of {count(len(checkpoint.tensors), 'tensor')}, as stored")
    import matplotlib.pyplot as plt  # `draw` has checked that it is installed

    try:
        figure.savefig(target, dpi=150)
    except OSError as error:
        raise CheckpointError(f"Cannot write the picture: {describe_os_error(error)}") from error
    finally:
        plt.close(figure)
