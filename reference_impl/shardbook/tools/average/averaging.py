"""Average the weights of checkpoints, and take everything else from the newest."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, printable, some, warn
from shardbook.formats import registry
from shardbook.formats.format import Holds
from shardbook.formats.writing import DEFAULT_MAX_MEMORY, WriteOptions
from shardbook.models import adapters, opening, tokenizer
from shardbook.models.ledger import Ledger
from shardbook.models.model import Request
from shardbook.models.optimizer import is_optimizer_state, optimizer_format, without_optimizer
from shardbook.models.quantized import quantized_names
from shardbook.models.tables import FamilyFile, tables_in
from shardbook.storage.location import PathLike, locate
from shardbook.team import Team
from shardbook.tensors import LazyTensor, dtype_name
from shardbook.text import count, format_table, parse_size
from shardbook.tools.alignment import unlike_settings, weights_like, weights_of
from shardbook.tools.average.choosing import choose, weights_in
from shardbook.tools.average.masters import averaged_masters
from shardbook.tools.average.mean import Mean
from shardbook.tools.convert.translation import translated
from shardbook.tools.other_files import account_for_files, account_for_skipped, describe_dropped_files
from shardbook.tools.runs.folder import step_of
from shardbook.tools.runs.latest import Run
from shardbook.tools.scanning import Progress, meter, scan_bytes
from shardbook.tools.verify.in_passing import source_problems


@dataclass(frozen=True)
class Source:
    """One input of an average. The weights of all of them add up to 1, unless they were not to be normalised."""

    path: str
    step: int | None
    weight: float


@dataclass(frozen=True)
class Average:
    """What `average` wrote. Its ``str`` is the report that the command prints."""

    output: str
    format: str
    sources: tuple[Source, ...]
    #: The input that gave everything that is not averaged.
    newest: str
    #: How many tensors were averaged.
    averaged: int
    #: What was taken from the newest input as it is.
    copied: tuple[str, ...]
    #: Each checkpoint in the run's folder that was not used, with the reason.
    skipped: dict[str, str]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        rows = [("-" if each.step is None else each.step, f"{each.weight:.4g}", each.path) for each in self.sources]
        lines = [f"skipped {name}: {reason}" for name, reason in self.skipped.items()]
        lines.append(f"Averaged {count(self.averaged, 'tensor')} into {self.output} ({self.format}).")
        if self.copied:
            lines.append(f"From the newest input, {self.newest}: {'; '.join(self.copied)}.")
        return "\n".join([format_table([("step", "weight", "source"), *rows]), *map(printable, (*lines, *self.notes))])


def average(
    sources: Sequence[PathLike] = (),
    output: PathLike | None = None,
    *,
    checkpoint_dir: PathLike | None = None,
    name_prefix: str | None = None,
    steps: Sequence[int] | None = None,
    last: int | None = None,
    weights: Sequence[float] | None = None,
    decay: float | None = None,
    normalize: bool = True,
    to: str | None = None,
    no_optimizer: bool = False,
    family: FamilyFile = None,
    overwrite: bool = False,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
    team: Team | None = None,
) -> Average:
    """Write the average of several checkpoints of one model, saved in any formats and layouts.

    Floating-point weights are summed in float64 and rounded once. All else comes from the newest input: the one with
    the highest step or, if some have no step, the last one named. An optimizer's master weights are set to
    the average, where they can be found.

    Args:
        sources: The checkpoints. Give these or `checkpoint_dir`.
        output: Where to write. With `checkpoint_dir`, the default is ``<name_prefix>-averaged`` in that folder.
        checkpoint_dir: A run's folder, whose finished checkpoints are the inputs.
        name_prefix: The start of the output's name.
        steps: Use just these steps of the run.
        last: Use just this many of the run's newest steps.
        weights: One for each input, in the order given or, with `last` or a whole run, from the oldest on.
        decay: Give each input this fraction of the weight of the next newer one.
        normalize: Scale the weights so that they add up to 1. Without that, the result is their plain weighted sum.
        to: The format to write. The default is the newest input's, or torch_dist if Shardbook does not write that.
        no_optimizer: Leave the optimizer state out.
        family: A Python file with tables for families of your own. It is run.
        overwrite: Replace the checkpoint at `output`, if there is one. Other files in its folder stay.
        max_memory: The most memory to use for tensor data.
        progress: Called with the bytes written and the bytes to write.
        team: The ranks that share the work. All must make the same call.

    Raises:
        CheckpointError: If the inputs' names or shapes differ, or one is damaged, quantized or not finite.
    """
    team = (team or Team()).for_long_jobs()
    if to is not None and to not in registry.targets():
        raise CheckpointError(f"Cannot write an average as {to!r}. Choose from {', '.join(registry.targets())}.")
    if not normalize and weights is None:
        raise CheckpointError("--no-normalize leaves --weights as they are, so it needs --weights.")
    _check_selection(sources, output, checkpoint_dir, name_prefix, steps, last)
    with team.together(), tables_in(family):
        skipped: dict[str, str] = {}
        if checkpoint_dir is None:
            inputs = [opening.lazily(source) for source in sources]
        else:
            # A running job may finish a save meanwhile, so one rank decides for all.
            chosen, skipped = team.from_leader(lambda: choose(Run(checkpoint_dir), steps, last))
            sources, inputs = list(chosen), [weights_in(locate(path), step) for path, step in chosen.items()]
        _require_real_values(inputs)
        oldest_first = _by_age(inputs)
        shares, newest = _shares(oldest_first, weights, decay, normalize), inputs[oldest_first[-1]]
        total = math.fsum(shares) if normalize else 1.0
        used = [
            Source(str(each.location), step_of(each), share / total) for each, share in zip(inputs, shares, strict=True)
        ]
        target, ledger = registry.targets()[to] if to else registry.target_like(newest), Ledger()
        means, notes = _means(inputs, newest, shares, total, scan_bytes(max_memory) // 2)
        notes += _doubts(inputs, newest)
        record = {"average": [vars(source) for source in used]}
        masters, obstacle = dict[str, LazyTensor](), ""
        if Holds.STATE in target.holds and not no_optimizer:
            masters, obstacle = averaged_masters(newest, means, scan_bytes(max_memory), team)
        result = replace(newest, tensors={**newest.tensors, **means, **masters}, notes={**newest.notes, **record})
        request = Request(keep_arrangement=True)
        result = translated(without_optimizer(result) if no_optimizer else result, target, request)
        if output is None:
            name = "-".join([str(name_prefix), *(["_".join(map(str, steps))] if steps else []), "averaged"])
            output = locate(checkpoint_dir or ".") / name
        account_for_files(opening.place(sources[oldest_first[-1]]), newest, result, locate(output), ledger)
        options = WriteOptions(
            overwrite=overwrite,
            max_memory=parse_size(max_memory),
            progress=meter(progress, result.nbytes // team.size),
            team=team,
            inputs=tuple(each.location for each in inputs if each.location is not None),
        )
    account_for_skipped(registry.write(result, output, target.name, options), ledger)
    copied, optimizer_notes = _account(newest, means, result, bool(masters), obstacle)
    notes += [*request.ledger.notes, *optimizer_notes, *describe_dropped_files(ledger)]
    if target.dialect is Dialect.MEGATRON_LM:
        notes.append("`shardbook inspect` gives the flags by which Megatron-LM builds this model.")
    return Average(
        str(output), target.name, tuple(used), str(newest.location), len(means), copied, skipped, tuple(notes)
    )


def _check_selection(
    sources: Sequence[PathLike],
    output: PathLike | None,
    checkpoint_dir: PathLike | None,
    name_prefix: str | None,
    steps: Sequence[int] | None,
    last: int | None,
) -> None:
    if isinstance(sources, str | os.PathLike):
        raise CheckpointError(f"Give a list of checkpoints to average, or checkpoint_dir={str(sources)!r} for a run.")
    if bool(sources) == (checkpoint_dir is not None):
        raise CheckpointError("Give either the checkpoints to average, or --checkpoint_dir.")
    if sources and (name_prefix is not None or steps is not None or last is not None):
        raise CheckpointError(
            "--name_prefix, --steps and --last go with --checkpoint_dir, not with listed checkpoints."
        )
    if output is None and not name_prefix:
        raise CheckpointError(f"Say where to write the average, with {'-o' if sources else '--name_prefix or -o'}.")
    if steps is not None and last is not None:
        raise CheckpointError("Give either --steps or --last.")
    if last is not None and last < 1:
        raise CheckpointError(f"--last must be 1 or more, but is {last}.")
    if steps is not None and not 0 < len(steps) == len(set(steps)):
        raise CheckpointError(f"--steps must name each step once, but is {list(steps)}. To favour one, use --weights.")


def _require_real_values(inputs: list[Checkpoint]) -> None:
    for each in inputs:
        codes = quantized_names(each) or [name for name, tensor in weights_of(each).items() if _is_codes(name, tensor)]
        if codes or each.dialect is Dialect.TENSORRT_LLM:
            raise CheckpointError(
                f"{each.location} is quantized ({some(codes, 2) or each.format}), and the mean of codes with different "
                "scales means nothing. Average the checkpoints from before quantization, and quantize the result."
            )
    if adapters.is_adapter(inputs[0]) or any("lora_A" in name for name in inputs[0].tensors):
        warn(
            "These are the factors of LoRA adapters. The product of their averages is not the average of the adapters. "
            "It is close for the saves of one run. For different runs, merge each with --adapter, and average those."
        )


def _is_codes(name: str, tensor: LazyTensor) -> bool:
    """Whether it can only be codes, even with no scales beside it: FP8, or a weight matrix of integers."""
    if _is_real(tensor):
        return tensor.dtype.itemsize == 1
    return name.endswith("weight") and tensor.ndim > 1 and tensor.dtype != torch.bool


def _by_age(inputs: list[Checkpoint]) -> list[int]:
    steps = [step_of(each) for each in inputs]
    order = list(range(len(inputs)))
    return order if None in steps else sorted(order, key=lambda index: steps[index] or 0)


def _shares(
    oldest_first: list[int], weights: Sequence[float] | None, decay: float | None, normalize: bool
) -> list[float]:
    """Each input's weight. They are not scaled to add up to 1, since a third or a tenth would not be exact."""
    if weights is not None and decay is not None:
        raise CheckpointError("Give either --weights or --decay.")
    if decay is not None:
        if not 0 < decay <= 1:
            raise CheckpointError(f"--decay must be above 0 and at most 1, but is {decay}.")
        return [decay ** oldest_first[::-1].index(index) for index in range(len(oldest_first))]
    if weights is None:
        return [1.0] * len(oldest_first)
    if len(weights) != len(oldest_first):
        raise CheckpointError(f"There are {count(len(oldest_first), 'input')} but {count(len(weights), 'weight')}.")
    if not normalize and all(map(math.isfinite, weights)):
        return list(map(float, weights))
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise CheckpointError(f"Weights must be finite, not negative and not all zero, but are {list(weights)}.")
    # Scaling by a power of two is exact, and keeps huge weights from overflowing.
    _, exponent = math.frexp(max(weights))
    return [math.ldexp(weight, -exponent) for weight in weights]


def _is_real(tensor: LazyTensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _means(
    inputs: list[Checkpoint], newest: Checkpoint, shares: list[float], total: float, block_elements: int
) -> tuple[dict[str, LazyTensor], list[str]]:
    """The lazy mean of each floating-point weight, and notes for the report."""
    labels, wanted = [str(each.location) for each in inputs], weights_of(newest)
    aligned = [weights_like(each, newest) for each in inputs]
    for label, found in zip(labels, aligned, strict=True):
        _require_match(label, found, str(newest.location), wanted)
    means: dict[str, LazyTensor] = {}
    tied: dict[tuple[int, ...], Mean] = {}
    mixed = []
    for name, tensor in wanted.items():
        if _is_real(tensor):
            parts = [found[name] for found in aligned]
            mean = Mean(name, parts, labels, shares, total, tensor.dtype, block_elements)
            means[name] = tied.setdefault(tuple(map(id, parts)), mean)
            mixed += [name] if any(part.dtype != tensor.dtype for part in parts) else []
    if not means:
        raise CheckpointError(f"{newest.location} has no floating-point weights to average.")
    return means, [f"The inputs differ in the dtype of {some(mixed, 2)}; the newest's is kept."] if mixed else []


def _doubts(inputs: list[Checkpoint], newest: Checkpoint) -> list[str]:
    """The inputs' own problems. It warns where weights of one shape mean different things."""
    tokens = tokenizer.files_of(newest, None, Ledger())
    for each in (each for each in inputs if each is not newest):
        pair = f"{each.location} and {newest.location}"
        if unlike := unlike_settings(each, newest):
            warn(f"The configs of {pair} differ: {some(unlike, 10)}. The average has the latter's, and may be useless.")
        if difference := tokenizer.token_ids_differ(tokenizer.files_of(each, None, Ledger()), tokens):
            warn(f"The tokenizers of {pair} differ, so rows of different tokens may have been averaged. {difference}")
    return [f"{each.location}: {problem}" for each in inputs for problem in source_problems(each)]


def _require_match(label: str, found: dict[str, LazyTensor], newest: str, wanted: dict[str, LazyTensor]) -> None:
    advice = "Only checkpoints of one model can be averaged; `shardbook diff` lists every difference."
    for has, lacks, names in ((newest, label, wanted.keys() - found), (label, newest, found.keys() - wanted)):
        if names:
            raise CheckpointError(f"{has} has {some(sorted(names), 3)}, which {lacks} lacks. {advice}")
    for name, tensor in wanted.items():
        other = found[name]
        kinds = [(each.dtype.is_floating_point, each.dtype.is_complex) for each in (tensor, other)]
        if other.shape != tensor.shape or kinds[0] != kinds[1]:
            ours, theirs = (f"{dtype_name(each.dtype)} {list(each.shape)}" for each in (tensor, other))
            raise CheckpointError(f"{name!r} is {theirs} in {label}, but {ours} in {newest}. {advice}")


def _has_optimizer(checkpoint: Checkpoint) -> bool:
    names = (*checkpoint.tensors, *checkpoint.objects, *checkpoint.common)
    return any(isinstance(name, str) and is_optimizer_state(name) for name in names)


def _account(
    newest: Checkpoint, means: dict[str, LazyTensor], result: Checkpoint, has_new_masters: bool, obstacle: str
) -> tuple[tuple[str, ...], list[str]]:
    """What was copied from the newest input, and what became of its optimizer state."""
    copied, notes = [], []
    if integers := [name for name in weights_of(newest) if name not in means]:
        copied.append(f"{count(len(integers), 'integer or boolean tensor')} ({some(integers, 3)})")
    if any("_extra_state" in name for name in (*result.tensors, *result.objects)):
        copied.append("_extra_state")
    if any("_extra_state" not in name and not is_optimizer_state(name) for name in result.objects):
        copied.append("sharded objects")
    if result.common:
        copied.append("common state")
    if _has_optimizer(result) and has_new_masters:
        copied.append("optimizer state other than master weights")
        notes.append("The optimizer's master weights were set to the average, so a resume keeps it.")
    elif _has_optimizer(result):
        copied.append("optimizer state")
        found = optimizer_format(result)
        masters = "Its master weights" if found and found.master_weights else "Any master weights in it"
        warn(
            f"The optimizer state is the newest input's. {masters} are not averaged, so resuming from them would undo "
            f"the average. {obstacle}{' ' * bool(obstacle)}"
            "Load the weights alone, or drop the state with --no-optimizer."
        )
    elif _has_optimizer(newest) or newest.has_unread_optimizer:
        notes.append("The optimizer state was left out.")
    return tuple(copied), notes
