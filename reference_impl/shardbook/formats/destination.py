"""Where a checkpoint is written, and what it may replace there: the old checkpoint's own files, and nothing else."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.formats.format import WHOLE, Format, candidates, manifest_files
from shardbook.formats.writing import WriteOptions
from shardbook.storage.commit import ExistsError, Room, Stage
from shardbook.storage.disk import entries, first_link, folders_above, is_real_folder
from shardbook.storage.journal import is_bookkeeping
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location, MemoryFile
from shardbook.storage.output import MANIFEST, Output
from shardbook.storage.sink import Sink
from shardbook.tensors import finish_checks, records_of

_ADVICE = "To replace it, pass overwrite=True, or --overwrite to a command."


class _Occupant(NamedTuple):
    """A checkpoint, or what is left of one, in the folder that is to be written."""

    name: str
    marker: str | None
    is_whole: bool
    files: list[str]


class Destination:
    """One write of `checkpoint` to `target`. With `share_folder`, a folder may hold other files without asking."""

    def __init__(
        self,
        target: Location,
        checkpoint: Checkpoint,
        options: WriteOptions,
        formats: Sequence[Format],
        share_folder: bool = False,
    ) -> None:
        self.target, self._checkpoint, self._options, self._formats = target, checkpoint, options, formats
        self._share_folder = share_folder or options.overwrite
        self._path = Path(os.path.realpath(str(target)))
        self._inputs = [each for each in (checkpoint.location, *options.inputs) if isinstance(each, LocalLocation)]
        self._replaced_formats: list[str] = []
        #: The artifacts that were not written, because somebody else's files have their names.
        self.skipped: Sequence[str] = ()

    def write_folder(self, fill: Callable[[Output], None], marker: str | None) -> None:
        """Have every rank `fill` a new folder with its share of the checkpoint, and commit it with a manifest."""
        self._write(lambda stage: fill(stage.output), marker, single_file=False)

    def write_file(self, fill: Callable[[Sink], None]) -> None:
        """Have the leading rank `fill` a new file, and commit it."""

        def fill_stage(stage: Stage) -> None:
            if self._options.team.leads:
                with stage.output.create(stage.file_name, self._checkpoint.nbytes) as sink:
                    fill(sink)
                    finish_checks(self._checkpoint.tensors.values())  # on an object store, closing the file commits it

        self._write(fill_stage, None, single_file=True)

    def _write(self, fill: Callable[[Stage], None], marker: str | None, single_file: bool) -> None:
        stage = None
        try:
            with self._options.team.together():
                stage = self.stage(marker, single_file)
                fill(stage)
                finish_checks(self._checkpoint.tensors.values())  # nothing is committed from a damaged source
                self.skipped = stage.commit(self._checkpoint.notes)
        finally:
            if stage is not None:
                stage.abandon()

    def stage(self, marker: str | None, single_file: bool = False) -> Stage:
        """Begin the write, or refuse it. Collective."""

        def make_room(new: Collection[str]) -> Room:
            if not new:
                self._protect_input_folders()
            if not os.path.lexists(self._path):
                return Room()
            if not (self._path.is_file() if single_file else self._path.is_dir()):
                kind = "file" if single_file else "folder"
                raise CheckpointError(f"The output is a {kind}, but {self.target} exists and is not one.")
            return self._room_for_file() if single_file else self._room_in_folder(new, marker)

        return Stage(self.target, self._options.team, make_room, single_file)

    def _room_for_file(self) -> Room:
        self._protect_input_files([self._path])
        if not self._options.overwrite:
            raise ExistsError(f"{self.target} already exists. {_ADVICE}")
        return Room([self._path.name])

    def _room_in_folder(self, new: Collection[str], marker: str | None) -> Room:
        optional = self._checkpoint.artifacts.keys()
        needed = {*new, *filter(None, [marker]), MANIFEST} - (optional - {marker, MANIFEST})
        replaced = self._choose_replaced(needed, new, marker)
        old = list(dict.fromkeys(first_link(self._path, name) for each in replaced for name in each.files))
        self._protect_input_files([self._path / name for name in old])
        if replaced and not self._options.overwrite:
            if any(each.is_whole for each in replaced):
                raise ExistsError(f"{self.target} already exists. {_ADVICE}")
            raise CheckpointError(f"{self.target} already exists, with part of a checkpoint ({some(old)}). {_ADVICE}")

        going = set(old)
        blocked = {name: found for name in sorted({*needed, *new}) if (found := self._in_the_way(name, going))}
        if any(each.marker == marker for each in replaced):
            # The same kind of save writes these names, so they are the old one's, though nothing lists them.
            unlisted = [name for name in blocked if name in needed and (self._path / name).is_file()]
            old += [blocked.pop(name) for name in unlisted if blocked[name] == name]
        if strangers := sorted({found for name, found in blocked.items() if name in needed}):
            raise CheckpointError(
                f"{self.target} holds {some(strangers)}, which is not part of a checkpoint there, so it is left alone. "
                "The output needs that name. Move it away, or choose another folder."
            )
        if not (new or self._share_folder) and (others := [n for n in os.listdir(self._path) if not is_bookkeeping(n)]):
            raise CheckpointError(
                f"{self.target} is not a checkpoint and holds other files ({some(sorted(others))}), so it is left "
                "alone. Choose a new or empty folder, or pass --overwrite to write beside them."
            )
        return Room(old, list(blocked))

    def _choose_replaced(self, needed: set[str], new: Collection[str], marker: str | None) -> list[_Occupant]:
        """The checkpoints whose names the new one needs or, if there is none, the one that was there at the start."""
        folder = LocalLocation(self._path)
        occupants = [
            _Occupant(format.name, format.marker, found == WHOLE, files)
            for format, found in candidates(folder, self._formats)
            if (files := format.files(folder, replaced_by=new))
        ]
        if not any(MANIFEST in each.files for each in occupants) and (listed := manifest_files(folder)):
            occupants.append(_Occupant("shardbook", marker, False, listed))
        rivals = [each for each in occupants if (marker and each.marker == marker) or not needed.isdisjoint(each.files)]
        if not new:
            rivals = rivals or [each for each in occupants if each.is_whole][:1]
            self._replaced_formats = [each.name for each in rivals]
        return [each for each in occupants if each in rivals or each.name in self._replaced_formats]

    def _in_the_way(self, name: str, going: set[str]) -> str | None:
        """What would have to be destroyed for a file to have this name."""
        for above in folders_above(name):
            if not is_real_folder(self._path / above):
                return above if os.path.lexists(self._path / above) and above not in going else None
        if is_real_folder(self._path / name):
            inside = [f"{name}/{each}" for each in entries(self._path / name)]
            return None if inside and going.issuperset(inside) else name
        return name if os.path.lexists(self._path / name) and name not in going else None

    def _refusal(self, source: object) -> CheckpointError:
        return CheckpointError(f"Writing {self.target} would replace the input {source}. Choose another output.")

    def _protect_input_folders(self) -> None:
        """Refuse a target that is an input, holds one, or would become a part of one."""
        for source in self._inputs:
            folder = source.path.resolve()
            if folder.is_relative_to(self._path):
                raise self._refusal(source)
            if self._path.is_relative_to(folder):
                name = self._path.relative_to(folder).parts[0]
                for format, _ in candidates(source, self._formats):
                    if format.would_claim(name) or any(each.startswith(f"{name}/") for each in format.files(source)):
                        raise CheckpointError(
                            f"Writing {self.target} would change the input {source}, of which {name} is a part. "
                            "Choose another output."
                        )

    def _protect_input_files(self, replaced: Sequence[Path]) -> None:
        for path in replaced if self._inputs else ():
            if source := self._input_paths.get(os.path.realpath(path)):
                raise self._refusal(source)

    @cached_property
    def _input_paths(self) -> dict[str, str]:
        """Each file that the inputs are read from, and each folder on the way to one, by its path without links."""
        real = {os.path.realpath(name): name for name in set(self._input_files())}
        return {str(above): name for path, name in real.items() for above in Path(path).parents} | real

    def _input_files(self) -> Iterator[str]:
        stored = (record.file for record in records_of(self._checkpoint.tensors.values()))
        files = (*stored, *self._checkpoint.artifacts.values())
        yield from (file.origin()[0] for file in files if not isinstance(file, MemoryFile))
        for source in self._inputs:
            yield str(source / "config.json" if (source / "config.json").is_file() else source)
            for format, _ in candidates(source, self._formats):
                yield from (str(source / name) for name in format.files(source))
