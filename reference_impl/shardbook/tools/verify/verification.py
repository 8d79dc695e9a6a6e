"""Read every byte of a checkpoint once, and say what is wrong with it and what could not be checked."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import ChangedError, CheckpointError, DamagedCheckpointError, printable, some
from shardbook.formats.torchfile.saving import Advance
from shardbook.formats.writing import DEFAULT_MAX_MEMORY
from shardbook.geometry import Box
from shardbook.models import opening
from shardbook.models.buckets import Padding, bucket_padding
from shardbook.models.tables import FamilyFile, tables_in
from shardbook.models.weights import MismatchError, SurplusError
from shardbook.objects import SavedObject
from shardbook.storage.location import PathLike, locate
from shardbook.storage.manifest import Manifest
from shardbook.storage.reading import unchanged
from shardbook.storage.record import Record
from shardbook.team import Team
from shardbook.tensors import LazyTensor, Mosaic, Unreadable, records_of
from shardbook.text import count, format_size
from shardbook.tools.scanning import Progress, bits, finite_and_zero, first_where, for_each, meter, scan_bytes, widened
from shardbook.tools.verify.divergence import NonFinite, judge
from shardbook.tools.verify.file_checks import FileCheck, Hashed, Listing, foreign_classes
from shardbook.tools.verify.masters import master_findings
from shardbook.tools.verify.meaning import mismatch

_MOST_LINES = 20
_LOST_WRITE = "A lost write looks like this."
_FEWEST_SUSPICIOUS_ZEROS = 4
# Adam's second moment is above zero wherever a gradient has ever been, and only embeddings leave rows without one.
_NEVER_ZERO = re.compile(r"(?!.*(emb|wte|wpe|bucket_idx_)).*exp_avg_sq")


@dataclass(frozen=True)
class Verification:
    """What `verify` found. Its ``str`` is the report that the command prints."""

    path: str
    #: Whether there are no errors. Read `unchecked` to see how much that proves.
    ok: bool
    #: The format, or None if the checkpoint is too damaged to open.
    format: str | None = None
    tensors: int = 0
    bytes: int = 0
    files: int = 0
    #: Damage: each names the file and, where there is one, the tensor.
    errors: tuple[str, ...] = ()
    #: What is suspicious, but may be meant.
    warnings: tuple[str, ...] = ()
    #: What no checksum covers.
    unchecked: tuple[str, ...] = ()
    #: The classes and functions that the pickles would import. None of them was run.
    foreign_classes: tuple[str, ...] = ()

    def __str__(self) -> str:
        size = f"{count(self.tensors, 'tensor')}, {format_size(self.bytes)} in {count(self.files, 'file')}"
        lines = [f"{self.path}: {self.format}, {size}"] if self.format else []
        for label, messages in (("error", self.errors), ("warning", self.warnings), ("note", self.unchecked)):
            lines += [f"{label}: {message}" for message in messages[:_MOST_LINES]]
            if len(messages) > _MOST_LINES:
                lines.append(f"... and {len(messages) - _MOST_LINES} more; --json lists them all.")
        if not self.ok:
            lines.append(f"DAMAGED: {count(len(self.errors), 'error')}.")
        else:
            lines.append("OK, as far as it could be checked." if self.unchecked else "OK: every checksum matches.")
        return "\n".join(map(printable, lines))


class _Chunk(NamedTuple):
    name: str
    box: Box
    tensor: LazyTensor
    padding: Padding

    def size(self) -> int:
        return self.tensor.nbytes

    def describe(self) -> str:
        files = sorted({str(record.file) for record in records_of([self.tensor])})
        return f"'{printable(self.name)}'" + (f" in {some(files, 2)}" if files else "")


@dataclass
class _Findings:
    """One rank's share of the result."""

    errors: set[str] = field(default_factory=set)
    file_errors: dict[str, str] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)
    zero_chunks: dict[tuple[str, Box], str] = field(default_factory=dict)
    non_finite: dict[tuple[str, Box], tuple[str, NonFinite]] = field(default_factory=dict)
    with_values: set[str] = field(default_factory=set)  # tensors with a finite element that is not zero
    without_crc: set[tuple[str, str]] = field(default_factory=set)  # a tensor, and a file that holds some of it
    unreadable: set[str] = field(default_factory=set)
    holding_tensors: set[str] = field(default_factory=set)
    checked_files: set[str] = field(default_factory=set)
    foreign: set[str] = field(default_factory=set)

    @contextlib.contextmanager
    def noting_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpointError as error:
            self.errors.add(str(error))

    @classmethod
    def merged(cls, shares: list["_Findings"]) -> "_Findings":
        whole = cls()
        for share in shares:
            for name, found in vars(share).items():
                getattr(whole, name).update(found)
        return whole


def verify(
    path: PathLike | Checkpoint,
    *,
    quick: bool = False,
    family: FamilyFile = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
    team: Team | None = None,
) -> Verification:
    """Check a checkpoint of any format: completeness, checksums, NaN and Inf, zeros, and weights against config.

    Master weights that are stored by name must round to their weights. Damage is reported in the result, not raised.

    Args:
        path: The checkpoint, or what :func:`shardbook.open` made of it.
        quick: Check only that every file and chunk is there at its full size. This misses flipped bits.
        family: A Python file with tables for families of your own. It is run.
        max_memory: The most memory to use for tensor data.
        progress: Called with the bytes done and the bytes to do.
        team: The ranks that share the work. All must call, and all get the result.

    Raises:
        CheckpointError: If `path` is not a checkpoint, or cannot be read for a reason other than damage.
    """
    with tables_in(family):
        return check(path, True, quick, max_memory, progress, team)


def check(
    path: PathLike | Checkpoint,
    against_config: bool,
    quick: bool,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
    team: Team | None = None,
) -> Verification:
    """As `verify`. A trainer resumes with its own code, so a save that fits no table may still be a good one."""
    team = (team or Team()).for_long_jobs()
    try:
        with team.together(), contextlib.ExitStack() as reading:
            # A checkpoint that is replaced meanwhile would look damaged, though neither version is.
            if not isinstance(path, Checkpoint):
                reading.enter_context(unchanged(locate(path)))
            checkpoint = opening.lazily(path) if isinstance(path, Checkpoint) else _open_what_remains(path)
            if checkpoint.location is not None:
                reading.enter_context(unchanged(checkpoint.location))
            report = _verify(checkpoint, quick, scan_bytes(max_memory), progress, team)
            if not against_config:
                return report
            if report.ok and not quick:  # damage would explain any difference
                errors, warnings = master_findings(checkpoint, scan_bytes(max_memory), team)
                report = replace(report, ok=not errors, errors=tuple(errors), warnings=(*report.warnings, *warnings))
            return _with_mismatch(report, team.from_leader(lambda: mismatch(checkpoint)))
    except DamagedCheckpointError as error:
        return Verification(str(path), False, errors=(str(error),))


def _with_mismatch(report: Verification, found: MismatchError | None) -> Verification:
    if found is None or isinstance(found, SurplusError):  # loaders pass over a weight that they have no place for
        return replace(report, warnings=(*report.warnings, *[str(found)] * bool(found)))
    return replace(report, ok=False, errors=(*report.errors, str(found)))


def _open_what_remains(path: PathLike) -> Checkpoint:
    """Open as much as can be opened, so that one lost file does not hide the damage in the others."""
    try:
        return opening.lazily(path)
    except DamagedCheckpointError as error:
        if error.remains is None:
            raise
        return replace(error.remains, problems=(*error.remains.problems, str(error)))
    except CheckpointError:
        folder = locate(path)
        for name in Manifest.read(folder).files if folder.is_dir() else ():
            (folder / name).file()  # if we wrote it, a missing file may be why its format cannot be told
        raise


def _verify(
    checkpoint: Checkpoint, quick: bool, block_bytes: int, progress: Progress | None, team: Team
) -> Verification:
    """Scan the tensors, then the objects, then whatever bytes of each file those two have not covered."""
    found, listing = _Findings(), Listing()
    if checkpoint.location is not None:
        listing.add_all(checkpoint.location)
    found.errors.update(checkpoint.problems, listing.errors)

    chunks = list(_chunks(checkpoint))
    found.unreadable = {chunk.name for chunk in chunks if isinstance(chunk.tensor.innermost, Unreadable)}
    chunks = team.share([chunk for chunk in chunks if chunk.name not in found.unreadable], _Chunk.size)
    advance = meter(progress, sum(map(_Chunk.size, chunks)))
    for_each(
        lambda chunk: _touch(chunk, found) if quick else _scan(chunk, block_bytes, advance, found), chunks, _Chunk.size
    )
    for entry in team.share(list(checkpoint.objects.entries.values()), lambda _: 1):
        if isinstance(entry, SavedObject) and not quick:
            with found.noting_damage():
                entry.load()
                found.foreign |= foreign_classes(entry.file)

    files = team.share(list(listing.files.values()), _size)
    if quick:
        _check_files(files, FileCheck.check_size, found)
    else:
        hashed = _pool_hashes(chunks, listing, files, found, team)
        names = {_place(record): record.name for record in records_of(checkpoint.tensors.values())}
        _check_files(files, lambda check: _check_content(check, hashed, names, found), found)
    return team.agree(found, lambda shares: _report(checkpoint, listing, _Findings.merged(shares), quick))


def _chunks(checkpoint: Checkpoint) -> Iterator[_Chunk]:
    """Each stored piece once, under the first of its names if it is tied."""
    padding = bucket_padding(checkpoint)
    for name, tensor in {id(each[1]): each for each in reversed(list(checkpoint.tensors.items()))}.values():
        tiles = tensor.tiles if isinstance(tensor, Mosaic) else [(Box.whole(tensor.shape), tensor)]
        yield from (_Chunk(name, box, piece, padding.get(name, Padding())) for box, piece in tiles if piece.numel)


def _touch(chunk: _Chunk, found: _Findings) -> None:
    with found.noting_damage():
        chunk.tensor[(-1,) * chunk.tensor.ndim]


def _scan(chunk: _Chunk, block_bytes: int, advance: Advance, found: _Findings) -> None:
    """Read a chunk, which checks its CRC, and note NaN, Inf and zeros. They are judged once every chunk has been seen.

    Megatron saves the padding between an optimizer's parameters as uninitialised memory, where NaN means nothing.
    """
    has_values, non_finite, first_hole = False, None, None
    never_zero, may_be_padding = _NEVER_ZERO.match(chunk.name), chunk.box in chunk.padding.possible
    with found.noting_damage():
        for box, block in chunk.tensor.blocks(block_bytes):
            advance(block.nbytes)
            finite, zero = finite_and_zero(block)
            place = box.shifted(chunk.box.offset)
            if not finite and may_be_padding:
                may_be_padding = bool(widened(block[chunk.padding.never_in(place)]).isfinite().all())
            if finite:
                has_values |= not zero
            elif not (non_finite and non_finite.has_nan):  # one NaN settles it
                values = widened(block)
                is_finite = values.isfinite()
                non_finite = non_finite or NonFinite(first_where(~is_finite, place.offset))
                non_finite.add(values)
                has_values |= bool((is_finite & (values != 0)).any())
            if never_zero and first_hole is None and bits(block).min() == 0:
                first_hole = _first_run_of_zeros(block, place)
        if chunk.box in chunk.padding.certain:
            return  # read only for its checksum
        if has_values:
            found.with_values.add(chunk.name)
            if first_hole is not None:
                found.warnings.add(f"{chunk.describe()} has a run of zeros from index {first_hole}. {_LOST_WRITE}")
        if may_be_padding:
            if non_finite:
                found.warnings.add(
                    f"{chunk.describe()} holds NaN or Inf, first at index {non_finite.first}. "
                    "That may be padding between parameters."
                )
        elif non_finite:
            found.non_finite[chunk.name, chunk.box] = chunk.describe(), non_finite
        elif not has_values and chunk.tensor.dtype.is_floating_point and chunk.box.numel >= _FEWEST_SUSPICIOUS_ZEROS:
            found.zero_chunks[chunk.name, chunk.box] = chunk.describe()


def _first_run_of_zeros(block: torch.Tensor, box: Box) -> list[int] | None:
    zero = widened(block).flatten() == 0
    starts = zero.clone()
    for ahead in range(1, _FEWEST_SUSPICIOUS_ZEROS):
        starts[:-ahead] &= zero[ahead:]
        starts[-ahead:] = False
    return first_where(starts.view(box.shape), box.offset) if starts.any() else None


def _size(check: FileCheck) -> int:
    return check.location.file().size if check.location.is_file() else 0


def _place(record: Record) -> tuple[str, int]:
    label, start = record.file.origin()
    return label, start + record.offset


def _pool_hashes(
    chunks: list[_Chunk], listing: Listing, files: list[FileCheck], found: _Findings, team: Team
) -> Hashed:
    """Send the CRCs of the byte ranges that this rank has read to the ranks that check each whole file."""
    hashed, records = Hashed(), {}
    for chunk in chunks:
        for record in records_of([chunk.tensor]):
            records[id(record)] = record
            found.holding_tensors.add(record.file.label)
            if record.crc is None:
                found.without_crc.add((chunk.name, record.file.label))
    for record in records.values():
        # Other ranks may have read the rest of a record that tensors share. Its file's check puts the parts together.
        owner = listing.files.get(record.file.label)
        if not (owner and owner.is_torch and owner.digest is None):
            with found.noting_damage():
                record.finish()
        hashed.add(record)
    wanted = {check.location.file().origin()[0] for check in files if check.location.is_file()}
    return team.exchange(
        (hashed, wanted), lambda reports: [Hashed.merged([each for each, _ in reports], own) for _, own in reports]
    )


def _check_content(check: FileCheck, hashed: Hashed, names: dict[tuple[str, int], str], found: _Findings) -> None:
    if check.check_content(hashed, names):
        found.checked_files.add(str(check.location))
    if check.is_torch:
        found.foreign |= foreign_classes(check.location.file())


def _check_files(files: list[FileCheck], run: Callable[[FileCheck], object], found: _Findings) -> None:
    def attempt(check: FileCheck) -> None:
        try:
            run(check)
        except ChangedError:
            raise
        except CheckpointError as error:
            found.file_errors[str(check.location)] = str(error)

    for_each(attempt, files, _size)


def _report(checkpoint: Checkpoint, listing: Listing, found: _Findings, quick: bool) -> Verification:
    # A damaged tensor also fails its file's checksum, which is no news.
    already_named = {error.partition(" is ")[0] for error in found.errors}
    file_errors = {file: error for file, error in found.file_errors.items() if file not in already_named}
    beside = {
        f"{file_errors.pop(file)} It is no part of the checkpoint." for file in listing.strangers & set(file_errors)
    }
    errors = found.errors | set(file_errors.values())
    diverged, unclear = _judge_non_finite(checkpoint, found)
    errors |= diverged
    warnings = sorted(found.warnings | unclear | beside) + [
        f"The region {box} of {where} is all zeros, unlike the rest of the tensor. {_LOST_WRITE}"
        for (name, box), where in sorted(found.zero_chunks.items())
        if name in found.with_values
    ]
    # Biases and counters start at zero and may stay there, so only matrices are worth a word.
    blank = {name for name, _ in found.zero_chunks if name not in found.with_values and "bias" not in name}
    blank -= {name for name, _ in found.non_finite}
    if blank := {name for name in blank if checkpoint.tensors[name].ndim > 1}:
        warnings.append(f"Nothing but zeros in {count(len(blank), 'tensor')}: {some(sorted(blank))}.")
    if found.foreign:
        warnings.append(f"Loading this with pickle or torch.load would import {some(sorted(found.foreign), 12)}.")
    unchecked = ["Content not checked: a quick check looks at sizes only."] if quick else _unchecked(listing, found)
    return Verification(
        str(checkpoint.location),
        not errors,
        checkpoint.format,
        len(checkpoint.tensors),
        checkpoint.nbytes,
        len(listing.files),
        tuple(sorted(errors)),
        tuple(warnings),
        tuple(unchecked),
        tuple(sorted(found.foreign)),
    )


def _judge_non_finite(checkpoint: Checkpoint, found: _Findings) -> tuple[set[str], set[str]]:
    """Errors and warnings about NaN and Inf. A tensor is judged whole: one chunk of a mask may be all -inf."""
    by_tensor: dict[str, list[tuple[str, NonFinite]]] = {}
    for (name, _), finding in sorted(found.non_finite.items()):
        by_tensor.setdefault(name, []).append(finding)
    errors, warnings = set(), set()
    for name, chunks in by_tensor.items():
        verdict = judge(name, checkpoint.tensors[name].numel, [each for _, each in chunks], name in found.with_values)
        if verdict == "diverged":
            errors |= {f"{where} holds NaN or Inf, first at index {each.first}." for where, each in chunks}
        elif verdict == "unclear":
            where, each = chunks[0]
            warnings.add(f"{where} holds Inf, first at index {each.first}. That is fine unless this tensor is trained.")
    return errors, warnings


def _unchecked(listing: Listing, found: _Findings) -> list[str]:
    listed = {name for name, check in listing.files.items() if check.listed}
    notes = []
    if tensors := sorted({name for name, file in found.without_crc if file not in listed}):
        notes.append(
            f"Content not checked in {count(len(tensors), 'tensor')}, saved without a checksum: {some(tensors, 3)}."
        )
    if found.unreadable:
        notes.append(
            f"Not checked for NaN and Inf, since only PyTorch can read them: {some(sorted(found.unreadable))}."
        )
    accounted_for = listed | found.checked_files | found.holding_tensors | set(found.file_errors)
    bare = [check.location.name for name, check in listing.files.items() if name not in accounted_for and _size(check)]
    if bare:
        notes.append(f"No checksum covers {count(len(bare), 'file')}: {some(dict.fromkeys(bare))}.")
    return notes
