"""Convert a checkpoint of any format to another, streaming."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, printable, some, warn
from shardbook.formats import registry
from shardbook.formats.format import Format, Holds
from shardbook.formats.hf import ADAPTER_CONFIG
from shardbook.formats.writing import DEFAULT_MAX_MEMORY, WriteOptions
from shardbook.gc_pause import without_collections
from shardbook.models import editing, opening
from shardbook.models.dialects import trainer
from shardbook.models.ledger import FILES, Ledger
from shardbook.models.model import Request
from shardbook.models.optimizer import without_optimizer
from shardbook.models.recipes import flags_in_words
from shardbook.models.tables import FamilyFile, tables_in
from shardbook.models.weights import SurplusError
from shardbook.storage.location import Location, PathLike, locate
from shardbook.storage.opened import noting_files
from shardbook.team import Team
from shardbook.text import format_size, parse_size
from shardbook.tools.convert import merging
from shardbook.tools.convert.cache import converting_alone, default_destination
from shardbook.tools.convert.choosing import renamed, selected
from shardbook.tools.convert.given_config import read_config
from shardbook.tools.convert.recipe import resumption_for
from shardbook.tools.convert.translation import translated
from shardbook.tools.other_files import account_for_files, account_for_skipped, name_files
from shardbook.tools.scanning import meter
from shardbook.tools.verify.in_passing import Watch, source_problems
from shardbook.tools.verify.meaning import mismatch

_DTYPES = {
    name: dtype
    for dtype, names in (
        (torch.bfloat16, ("bfloat16", "bf16")),
        (torch.float16, ("float16", "fp16", "half")),
        (torch.float32, ("float32", "fp32", "float")),
        (torch.float64, ("float64", "fp64", "double")),
    )
    for name in names
}


@dataclass(frozen=True)
class Conversion:
    """What `convert` did. Printing it gives the command's report."""

    source: str
    source_format: str
    destination: str
    format: str
    #: How many tensors the output has, and their size in bytes.
    tensors: int
    size: int
    #: Everything that was left out, by reason.
    dropped: dict[str, list[str]]
    #: The old and the new value of each config field that changed.
    changed: dict[str, tuple[Any, Any]]
    notes: list[str]
    #: Why the destination is where it is, if none was given.
    rule: str | None = None
    #: Whether the same conversion was already there.
    reused: bool = False
    #: For ``megatron_lm``, the flags by which Megatron-LM builds this model. Empty if it has none that do.
    arguments: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"{'Reused' if self.reused else 'Wrote'} {self.destination}",
            f"  {self.source_format} -> {self.format}: {self.tensors} tensors, {format_size(self.size)}",
            *([f"  It is there because {self.rule}."] if self.rule else []),
            *(f"  {note}" for note in self.notes),
        ]
        for reason, names in self.dropped.items():
            few = some(names, 2 if max(map(len, names)) > 20 else 5)
            lines += [f"Dropped {reason}:", f"  {name_files(names) if reason.startswith(FILES) else few}"]
        if self.changed:
            lines += [
                "Changed in the config:",
                *(f"  {name}: {old} -> {new}" for name, (old, new) in self.changed.items()),
            ]
        lines += flags_in_words(self.arguments)
        return "\n".join(map(printable, lines))


def convert(
    src: PathLike | Checkpoint,
    dst: PathLike | None = None,
    *,
    to: str,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    dtype: str | torch.dtype | None = None,
    no_optimizer: bool = False,
    adapter: PathLike | Checkpoint | None = None,
    select: str | Sequence[str] | None = None,
    rename: str | Sequence[str] | Mapping[str, str] | None = None,
    config: PathLike | Checkpoint | None = None,
    tokenizer: PathLike | Checkpoint | None = None,
    family: FamilyFile = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    progress: Callable[[int, int], None] | None = None,
    team: Team | None = None,
) -> Conversion:
    """Convert a checkpoint. The output is whole or absent, and memory does not depend on the size of the model.

    A long conversion to a local folder that was interrupted is continued by the same call.

    Args:
        src: Anything that :func:`shardbook.open` opens, or a checkpoint that it opened and that you have edited.
        dst: The output. With none, it goes under :func:`shardbook.default_checkpoint_dir`, where a finished
            conversion of the same source and options is reused.
        to: ``megatron_lm``, ``torch_dist``, ``zarr``, ``torchtitan``, ``nemo``, ``ckpt``, ``hf``, ``peft`` or
            ``safetensors``.
        tp: The tensor-parallel size. With this or ``pp``, a .nemo gets a file for each rank, and in a distributed
            checkpoint the optimizer state is rewritten so that any layout loads it.
        pp: The pipeline-parallel size.
        ep: The expert-parallel size that is to resume the optimizer state. Only whether it is 1 matters.
        dtype: The dtype of the weights, such as ``"bfloat16"``. Optimizer state keeps its own.
        no_optimizer: Leave the optimizer state out.
        adapter: A LoRA of peft, Megatron-Bridge or NeMo, to merge into the weights.
        select: Keep only the tensors whose whole names fit one of these patterns. ``*`` and ``?`` are wildcards.
        rename: Texts to replace in the names, after `select`: a dict, or strings of the form ``OLD=NEW``.
        config: A Hugging Face config.json, for whatever the checkpoint does not say about its architecture.
        tokenizer: A tokenizer file or folder, in place of the checkpoint's.
        family: A Python file with tables for families of your own. It is run.
        max_shard_size: The most tensor data in one file of a Hugging Face folder. The default is 5GB.
        overwrite: Replace the checkpoint at `dst`, if there is one. Other files in its folder stay.
        max_memory: The most memory to use for tensor data.
        progress: Called with the bytes that this process has written, and its share of the total.
        team: The ranks that share the work, all making the same call. By default this process works alone.

    Raises:
        CheckpointError: If the source is damaged, or the target cannot express it.
    """
    team, ledger = (team or Team()).for_long_jobs(), Ledger()
    with team.together(), tables_in(family), without_collections(lasting=True):
        target = target_named(to, tp=tp, pp=pp, ep=ep, max_shard_size=max_shard_size, tokenizer=tokenizer)
        if tp is not None or pp is not None:
            tp, pp = tp or 1, pp or 1
        is_held = any(isinstance(each, Checkpoint) for each in (src, adapter, config))
        if is_held and dst is None:
            raise CheckpointError("Give a destination. The cache cannot tell an opened checkpoint from an edited one.")
        tokenizer = None if tokenizer is None else opening.place(tokenizer)
        given = (each for each in (config, tokenizer, family) if each is not None)
        extra_inputs = [locate(opening.place(each)) for each in given]
        options = WriteOptions(
            overwrite=overwrite,
            max_memory=parse_size(max_memory),
            team=team,
            max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        )
        cast = _parse_dtype(dtype)
        with noting_files() as opened:
            if family is not None:
                locate(family).file()
            lora = None if adapter is None else opening.lazily(adapter)
            source, src = opening.lazily(src), opening.place(src)
            request = Request(ledger, read_config(config), tokenizer, cast, tp, pp, ep=ep)
            kept = without_optimizer(source, ledger, "optimizer state, as asked") if no_optimizer else source
            kept = renamed(selected(kept, select, ledger), rename, ledger)
            if is_edited := bool(is_held or select or rename):
                kept = editing.with_fitting_extra_state(kept, ledger)
            if lora:
                kept, request = merging.merged(kept, lora, target, request)
            watch = Watch(kept)
            output = translated(watch.checkpoint, target, request)
        extra_inputs += [lora.location] if lora and lora.location else []
        if is_edited:
            editing.warn_of_stale_optimizer(source, output)
            if Holds.CONFIG in target.holds:
                _require_whole_model(output)
        if rename and not output.tensors.keys() <= kept.tensors.keys():
            ledger.note(f"The names then changed again, to those that {to} needs. --to safetensors keeps them.")
        if target.dialect is Dialect.HF and dst is not None:
            _mind_adapter_in(locate(dst), is_merged=lora is not None)
        options = replace(options, inputs=tuple(extra_inputs), progress=meter(progress, output.nbytes // team.size))
        # Weights that got other names were held against their config on the way.
        was_renamed = output.tensors.keys() != kept.tensors.keys() and Dialect.HF in (kept.dialect, output.dialect)
        ledger.notes += source_problems(source, check_config=config is None and not (was_renamed or is_edited))
        ledger.notes += source_problems(lora, check_config=False) if lora else []
        account_for_files(src, source, output, dst and locate(dst), ledger)

        deciding: list[object] = [tp, pp, cast, no_optimizer, config is None, options.max_shard_size]
        deciding += [ep] if ep else []
        deciding += [select, rename, lora is None] if select or rename or lora else []
        if not is_held:
            options = replace(options, resumption=resumption_for(output, opened, [to, deciding], watch, team))

    rule, reused = None, False
    if dst is None:
        inputs, recipe = [source.location or locate(src), *extra_inputs], {"options": deciding}
        path, rule = team.from_leader(lambda: default_destination(_name(src), inputs, opened, target, recipe))
        with converting_alone(path, team):
            reused = _write_once(output, locate(path), to, options)
        dst = path
    else:
        account_for_skipped(registry.write(output, dst, to, options), ledger)
    if kept_bytes := team.agree(options.resumption.kept_bytes if options.resumption else 0, sum):
        ledger.note(f"Continued an interrupted conversion, of which {format_size(kept_bytes)} was checked and kept.")
    ledger.notes += watch.problems(team)
    sizes = len(output.tensors), output.nbytes
    return Conversion(
        str(source.location),
        source.format,
        str(locate(dst)),
        to,
        *sizes,
        ledger.dropped,
        ledger.changed,
        ledger.notes,
        rule,
        reused,
        trainer.arguments(output) if target.dialect is Dialect.MEGATRON_LM else [],
    )


def target_named(to: str, **options: Any) -> Format:
    """The format that ``--to`` names. It refuses the `options` that were given and do not apply to it."""
    targets = registry.targets()
    if to not in targets:
        raise CheckpointError(f"Cannot convert to {to!r}. Choose from {', '.join(targets)}.")

    def applies(option: str, target: Format) -> bool:
        return Holds.FILES in target.holds if option == "tokenizer" else option in target.options

    for option, value in options.items():
        flag = f"--{option.replace('_', '-')}"
        if value is not None and not applies(option, targets[to]):
            others = " or ".join(name for name, each in targets.items() if applies(option, each))
            raise CheckpointError(f"{flag} does not apply to --to {to}, only to --to {others}.")
        if value is not None and option in ("tp", "pp", "ep") and (type(value) is not int or not 0 < value <= 1 << 16):
            raise CheckpointError(f"{flag} must be a whole number from 1 to 65,536, not {value!r}.")
    return targets[to]


def _parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if dtype is not None and name not in _DTYPES:
        raise CheckpointError(
            f"--dtype may be bfloat16, float16, float32 or float64, not {name!r}. "
            "Fewer bits need scales: use `shardbook quantize`."
        )
    return _DTYPES.get(name)


def _require_whole_model(output: Checkpoint) -> None:
    """After an edit, a model that lacks weights would still load, with random ones in their place."""
    if (error := mismatch(output)) and not isinstance(error, SurplusError):
        raise error
    if error:
        warn(str(error))


def _mind_adapter_in(folder: Location, is_merged: bool) -> None:
    if (folder / ADAPTER_CONFIG).is_file():
        problem = f"{folder} holds an adapter, which transformers will apply to any model in that folder."
        if is_merged:
            raise CheckpointError(f"{problem} Write the merged model to another.")
        warn(problem)


def _name(src: PathLike) -> str:
    return (src if isinstance(src, Location) else locate(os.fspath(src))).name


def _is_finished(target: Location) -> bool:
    try:
        return target.exists() and opening.lazily(target) is not None
    except CheckpointError:
        return False


def _require_untrained(output: Checkpoint, target: Location, to: str) -> None:
    """A trainer may have saved into a run folder that we wrote, and it then stands for another model."""
    if registry.targets()[to].dialect is Dialect.MEGATRON_LM and (opening.lazily(target).step or 0) != (
        output.step or 0
    ):
        raise CheckpointError(
            f"{target} held this conversion, but a run has since saved into it. Name another folder for the output."
        )


def _write_once(output: Checkpoint, target: Location, to: str, options: WriteOptions) -> bool:
    """Write `target` unless it is there and whole. Returns whether it was."""
    team = options.team
    if not options.overwrite and team.from_leader(lambda: _is_finished(target)):
        team.from_leader(lambda: _require_untrained(output, target, to))
        return True
    replaces = options.overwrite or team.from_leader(target.exists)
    try:
        registry.write(output, target, to, replace(options, overwrite=replaces))
    except CheckpointError:
        if replaces or not team.from_leader(lambda: _is_finished(target)):
            raise
        return True  # on a file system without locks, another job got there first
    return False
