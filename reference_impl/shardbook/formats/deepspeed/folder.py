"""The files of a DeepSpeed run: which save is meant, what it should hold, and whether we can rebuild it.

DeepSpeed puts each save in a folder whose name it calls the *tag*, such as ``global_step100``.
"""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing, some
from shardbook.formats.torchfile.loading import torch_load
from shardbook.storage.location import Location

State = dict[str, Any]
#: Text files in a run folder, each naming a tag folder.
POINTERS = ("latest", "latest_universal")
WHOLE_MODEL_FILE = "mp_rank_00_model_states.pt"
DEFAULT_TAG = re.compile(r"global_step(\d+)(_universal)?")
_MODEL_FILE = re.compile(r"zero_pp_rank_\d+_mp_rank_00_model_states\.pt")
_OPTIMIZER_FILE = re.compile(r"(bf16_|)zero_pp_rank_\d+_mp_rank_00_optim_states\.pt")
ANY_FILE = re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt|layer_\d+-.*model_states\.pt")
_MOST_NAMED = 100_000
_JOIN = "If each node saved to its own disk, put their folders together with `shardbook join`."

_CANNOT_REBUILD = {
    "a mixture-of-experts (MoE) run": r"expp_rank_.*|(layer_\d+_)?expert_\d+_mp_rank_.*",
    "a pipeline-parallel run": r"layer_\d+-.*model_states\.pt",
    "a model-parallel run": r".*mp_rank_0*[1-9]\d*_(model|optim)_states\.pt",
    "a run with NVMe offload": r"offloaded_tensors",
}


def is_tag_folder(folder: Location) -> bool:
    """Whether `folder` holds some of the files of one ``save_checkpoint`` call."""
    return folder.is_dir() and any(map(ANY_FILE.fullmatch, folder.names()))


def pointed_tags(run: Location) -> list[str]:
    """The tags that ``latest`` and ``latest_universal`` name."""
    files = [(run / name).file() for name in POINTERS if (run / name).is_file()]
    with contextlib.suppress(DamagedCheckpointError):  # a file that is not text points at nothing
        return [tag for file in files if file.size < 4096 and (tag := file.read_text().strip().rstrip("/"))]
    return []


def find_tag(folder: Location) -> Location:
    """`folder` if it is a tag folder; otherwise the tag that DeepSpeed would resume from."""
    if is_tag_folder(folder):
        return folder
    pointed = pointed_tags(folder)
    if pointed and is_tag_folder(folder / pointed[0]):
        return folder / pointed[0]
    if pointed:
        raise DamagedCheckpointError(missing_tag(folder, pointed[0]))
    present = tags_in(folder)
    if len(present) != 1:
        raise CheckpointError(
            f"{folder} has no `latest` file to choose among its tags ({some(present) or 'all are empty'}). "
            "Give a tag folder, or let `shardbook latest` find the newest whole one."
        )
    return folder / present[0]


def tags_in(run: Location) -> list[str]:
    """The names of the tag folders in `run`."""
    return [child.name for child in run.children() if is_tag_folder(child)]


def missing_tag(run: Location, tag: str) -> str:
    others = f" Give one of the tag folders that are there: {some(present)}." if (present := tags_in(run)) else ""
    return f"The `latest` file in {run} names the tag {tag!r}, which is missing or empty.{others}"


def cannot_rebuild(tag: Location, layout: str, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"{tag} is from {layout} ({evidence}), which Shardbook cannot rebuild. "
        "Load it with DeepSpeed on the layout that saved it, and save the whole model from there."
    )


def refuse_unsupported(tag: Location) -> None:
    """Refuse layouts whose tensors are cut, or kept, where the ZeRO files do not say."""
    names = tag.names()
    for layout, pattern in _CANNOT_REBUILD.items():
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            raise cannot_rebuild(tag, layout, f"it holds {some(found, 1)}")


def rank_files(kind: str, world_size: int, prefix: str = "") -> list[str]:
    """The names of each rank's ``model`` or ``optim`` file."""
    return [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for rank in range(world_size)]


def has_model_file_per_rank(tag: Location) -> bool:
    """Whether the names are those of stage 3."""
    names = tag.names()
    return WHOLE_MODEL_FILE not in names and any(map(_MODEL_FILE.fullmatch, names))


def first_model_file(tag: Location) -> str:
    """Rank 0's model file. If that is lost, any other still tells how many there should be."""
    names, of_rank_0 = tag.names(), rank_files("model", 1)[0]
    for name in (WHOLE_MODEL_FILE, of_rank_0, *filter(_MODEL_FILE.fullmatch, names)):
        if name in names:
            return name
    raise DamagedCheckpointError(
        f"{tag} is incomplete: it lacks {WHOLE_MODEL_FILE} (in stage 3, {of_rank_0}), "
        f"which names the parameters. {_JOIN}"
    )


def optimizer_files(tag: Location, world_size: int, in_bf16: bool) -> list[str]:
    """The optimizer files that there should be, with the prefix of those that are there."""
    prefixes = {match[1] for name in tag.names() if (match := _OPTIMIZER_FILE.fullmatch(name))}
    if len(prefixes) > 1:
        raise CheckpointError(
            f"{tag} holds optimizer files with and without the bf16_ prefix, so two runs saved under this tag. "
            "Move the older run's files away."
        )
    return rank_files("optim", world_size, prefixes.pop() if prefixes else "bf16_" * in_bf16)


def require_enough_files(tag: Location, world_size: int) -> None:
    """Refuse without naming the missing files, if there are so many that it would take long."""
    if world_size > (found := len(tag.names())) + _MOST_NAMED:
        raise DamagedCheckpointError(
            f"{tag} is incomplete: {world_size} ranks saved it, and it has {found} files. {_JOIN}"
        )


def require_files(tag: Location, wanted: Sequence[str], world_size: int) -> None:
    present = set(tag.names())
    if missing := [name for name in wanted if name not in present]:
        raise DamagedCheckpointError(
            f"{tag} is incomplete: {world_size} ranks saved it, and it lacks {some(missing)}. {_JOIN}"
        )


def require_same_step(tag: Location, files: Sequence[str], steps: Sequence[object]) -> None:
    for name, step in zip(files, steps, strict=True):
        if step != steps[0]:
            raise DamagedCheckpointError(
                f"{tag} mixes two saves: {files[0]} is from step {steps[0]}, but {name} is from step {step}. "
                "A save over this tag was probably cut off. Use another tag."
            )


def load_file(folder: Location, name: str) -> State:
    """The dict that a file holds, with its tensors unread."""
    file = (folder / name).file()
    with parsing(file, "a DeepSpeed file"):
        return dict(torch_load(file, lazy=True))
