"""What the names in a DeepSpeed folder say: which tag is meant, which ranks wrote it, and whether we can rebuild it."""

import re
from collections.abc import Iterable

from shardbook.errors import CheckpointError, DamagedCheckpointError, some
from shardbook.storage.location import Location

#: Text files in a run folder, each naming a tag folder.
POINTERS = ("latest", "latest_universal")
WHOLE_MODEL_FILE = "mp_rank_00_model_states.pt"
DEFAULT_TAG = re.compile(r"global_step(\d+)(_universal)?")
RANK_FILE = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_00_(model|optim)_states\.pt")
_ANY_FILE = re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt|layer_\d+-.*model_states\.pt")

_CANNOT_REBUILD = {
    "a mixture-of-experts (MoE) run": r"expp_rank_.*|(layer_\d+_)?expert_\d+_mp_rank_.*",
    "a pipeline-parallel run": r"layer_\d+-.*model_states\.pt",
    "a model-parallel run": r".*mp_rank_0*[1-9]\d*_(model|optim)_states\.pt",
    "a run with NVMe offload": r"offloaded_tensors",
}


def is_tag_folder(folder: Location) -> bool:
    """Whether `folder` holds some of the files of one ``save_checkpoint`` call."""
    return folder.is_dir() and any(map(_ANY_FILE.fullmatch, folder.names()))


def pointed_tags(run: Location) -> list[str]:
    """The tags that ``latest`` and ``latest_universal`` name."""
    files = [(run / name).file() for name in POINTERS if (run / name).is_file()]
    return [tag for file in files if file.size < 4096 and (tag := file.read_text().strip().rstrip("/"))]


def find_tag(folder: Location) -> Location:
    """`folder` if it is a tag folder; otherwise the tag that DeepSpeed would resume from."""
    if is_tag_folder(folder):
        return folder
    pointed = pointed_tags(folder)
    if pointed and is_tag_folder(folder / pointed[0]):
        return folder / pointed[0]
    present = [child.name for child in folder.children() if is_tag_folder(child)]
    if pointed:
        others = f" Give one of the tag folders that are there: {some(present)}." if present else ""
        raise DamagedCheckpointError(
            f"The `latest` file in {folder} names the tag {pointed[0]!r}, which is missing or empty.{others}"
        )
    if len(present) != 1:
        raise CheckpointError(
            f"{folder} has no `latest` file to choose among its tags ({some(present) or 'all are empty'}). "
            "Give a tag folder, or let `shardbook latest` find the newest whole one."
        )
    return folder / present[0]


def cannot_rebuild(tag: Location, layout: str, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"{tag} is from {layout} ({evidence}), which Shardbook cannot rebuild. "
        "Load it with DeepSpeed on the layout that saved it, and save the whole model from there."
    )


def refuse_unsupported(tag: Location, names: Iterable[str]) -> None:
    """Refuse layouts whose tensors are cut, or kept, where the ZeRO files do not say."""
    for layout, pattern in _CANNOT_REBUILD.items():
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            raise cannot_rebuild(tag, layout, f"it holds {some(found, 1)}")


def rank_files(kind: str, world_size: int, prefix: str = "") -> list[str]:
    """The names of each rank's ``model`` or ``optim`` file."""
    return [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for rank in range(world_size)]
