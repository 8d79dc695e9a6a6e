"""Where a checkpoint is written, and what it may replace there: the old checkpoint's own files, and nothing else."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, some
from shardbook.formats.format import WHOLE, Format, candidates, manifest_files
from shardbook.formats.writing import WriteOptions
from shardbook.storage.commit import Stage
from shardbook.storage.disk import entries, first_link, folders_above, is_real_folder
from shardbook.storage.journal import is_bookkeeping
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location, MemoryFile
from shardbook.storage.manifest import MANIFEST
from shardbook.storage.output import Output
from shardbook.storage.replacing import ExistsError, Replacement
from shardbook.storage.sink import Sink
from shardbook.tensors import finish_checks, records_of

_MOST_LINKS = 8
_ADVICE = "To replace it, pass overwrite=True, or --overwrite to a command."


class _Occupant(NamedTuple):
    """A checkpoint, or what is left of one, in the folder that is to be written."""

    name: str
    marker: str | None
    is_whole: bool
    files: list[str]


class Destination:
    """One write of `checkpoint` to `target`, and the `Policy` that tells its commit what may be replaced there.

    A folder that holds other files is refused, unless `share_folder` or the option to overwrite is set.
    """

    #: PyTorch's own loader knows no marker, and takes a folder for whole as soon as it has this file.
    indexes: Collection[str] = (".metadata",)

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
        self._marker: str | None = None
        self._single_file = False
        self._replaced_formats: list[str] = []
        #: The artifacts that were not written, because somebody else's files have their names.
        self.skipped: Sequence[str] = ()

    def inside(self, name: str) -> "Destination":
        """A file or folder in the target, for a format whose parts are committed one after another."""
        return Destination(self.target / name, self._checkpoint, self._options, self._formats)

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
        self._marker, self._single_file = marker, single_file
        return Stage(self.target, self._options.team, self, single_file, self._options.resumption)

    def check(self) -> Replacement:
        """Refuse the target before anything is written, or say what would be replaced there."""
        self._protect_input_folders()
        if self._single_file or not self._path.is_dir():
            return self.replaced_by(())
        occupants = self._occupants(())
        replaced = self._rivals(occupants, {MANIFEST}) or [each for each in occupants if each.is_whole][:1]
        self._replaced_formats = [each.name for each in replaced]
        replacement = self._replaced_in_folder((), occupants)
        others = sorted(name for name in os.listdir(self._path) if not is_bookkeeping(name))
        if others and not self._share_folder:
            raise CheckpointError(
                f"{self.target} is not a checkpoint and holds other files ({some(others)}), so it is left alone. "
                "Choose a new or empty folder, or pass --overwrite to write beside them."
            )
        return replacement

    def replaced_by(self, new: Collection[str]) -> Replacement:
        """Say what the files named `new` replace, or refuse them."""
        if not os.path.lexists(self._path):
            return Replacement()
        if not (self._path.is_file() if self._single_file else self._path.is_dir()):
            kind = "file" if self._single_file else "folder"
            raise CheckpointError(f"The output is a {kind}, but {self.target} exists and is not one.")
        if not self._single_file:
            return self._replaced_in_folder(new, self._occupants(new))
        self._require_replaceable(self._path.parent, [self._path.name], is_whole=True)
        return Replacement([self._path.name])

    def _replaced_in_folder(self, new: Collection[str], occupants: list[_Occupant]) -> Replacement:
        """Choose the old checkpoints that go, then look for other files that have one of the `new` names.

        Such a file stays. If the name is an artifact's, such as a tokenizer's, ours is left out. Otherwise we refuse.
        """
        needed = {*set(new).difference(self._checkpoint.artifacts), *filter(None, [self._marker]), MANIFEST}
        # A checkpoint that has appeared since `check`, and has none of the names we need, is not ours to replace.
        rivals = self._rivals(occupants, needed)
        replaced = [each for each in occupants if each in rivals or each.name in self._replaced_formats]
        old = list(dict.fromkeys(first_link(self._path, name) for each in replaced for name in each.files))
        is_whole = any(each.is_whole for each in replaced)
        self._require_replaceable(self._path, old, is_whole)

        going = set(old)
        blocked = {name: found for name in sorted({*needed, *new}) if (found := self._in_the_way(name, going))}
        # An old save of the same kind wrote the same names, so these files are its own even if nothing lists them.
        unlisted = needed if self._marker in going else {MANIFEST} if replaced else set()
        old += [blocked.pop(name) for name in sorted(unlisted) if blocked.get(name) and (self._path / name).is_file()]
        if strangers := sorted({found for name, found in blocked.items() if name in needed}):
            raise CheckpointError(
                f"{self.target} holds {some(strangers)}, which is not part of a checkpoint there, so it is left alone. "
                "The output needs that name. Move it away, or choose another folder."
            )
        return Replacement(old, list(blocked), is_whole)

    def _require_replaceable(self, folder: Path, old: list[str], is_whole: bool) -> None:
        """Refuse to remove the `old` files of `folder` if one is an input, or if the caller did not ask to."""
        for name in old if self._inputs else ():
            if source := self._input_paths.get(folder / name):
                raise self._refusal(source)
        if old and not self._options.overwrite:
            if is_whole:
                raise ExistsError(f"{self.target} already exists. {_ADVICE}")
            raise CheckpointError(f"{self.target} already exists, with part of a checkpoint ({some(old)}). {_ADVICE}")

    def _occupants(self, new: Collection[str]) -> list[_Occupant]:
        folder = LocalLocation(self._path)
        is_adapter = any(each.marker == self._marker and each.dialect is Dialect.PEFT for each in self._formats)
        occupants = []
        for format, found in candidates(folder, self._formats):
            files = format.files(folder, replaced_by=new) if format.is_replaceable else []
            # A model and an adapter may share a folder, and neither is a new version of the other.
            if files and (format.dialect is Dialect.PEFT) == is_adapter:
                occupants.append(_Occupant(format.name, format.marker, found == WHOLE, files))
            elif MANIFEST in files:
                raise CheckpointError(
                    f"{self.target} holds {'a model' if is_adapter else 'an adapter'}, which is left alone, and the "
                    f"output needs a {MANIFEST} of its own. Choose another folder."
                )
        if not any(MANIFEST in each.files for each in occupants) and (listed := manifest_files(folder)):
            occupants.append(_Occupant("shardbook", self._marker, False, listed))
        return occupants

    def _rivals(self, occupants: list[_Occupant], needed: set[str]) -> list[_Occupant]:
        """The checkpoints that have one of the `needed` names or, if none has, the one that owns the manifest."""
        names = needed - {MANIFEST}
        rivals = [each for each in occupants if (self._marker and each.marker == self._marker) or names & {*each.files}]
        return rivals or [each for each in occupants if MANIFEST in each.files]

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

    @cached_property
    def _input_paths(self) -> dict[Path, str]:
        """Each file that the inputs are read from, and each link on the way to one."""
        return {step: name for name in set(self._input_files()) for step in _way_to(Path(name).absolute())}

    def _input_files(self) -> Iterator[str]:
        stored = (record.file for record in records_of(self._checkpoint.tensors.values()))
        files = (*stored, *self._checkpoint.artifacts.values())
        yield from (file.origin()[0] for file in files if not isinstance(file, MemoryFile))
        for source in self._inputs:
            yield str(source / "config.json" if (source / "config.json").is_file() else source)
            for format, _ in candidates(source, self._formats):
                yield from (str(source / name) for name in format.files(source))


def _way_to(path: Path, hops: int = 0) -> Iterator[Path]:
    """The file that `path` leads to and the links that it passes, each by a path with no link before its last part."""
    yield Path(os.path.realpath(path))
    for link in filter(os.path.islink, (path, *path.parents) if hops < _MOST_LINKS else ()):
        yield (link := Path(os.path.realpath(link.parent), link.name))
        yield from _way_to(link.parent / os.readlink(link), hops + 1)
