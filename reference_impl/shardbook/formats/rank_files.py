"""The folders in which NeMo and Megatron-LM keep a file for each model-parallel rank."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardbook.checkpoint import Arrangement, Checkpoint, Parallel, Rank
from shardbook.errors import DamagedCheckpointError
from shardbook.storage.location import Location

RANK_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?|tp_rank_(\d+)_pp_rank_(\d+)")


def as_parallel(sizes: Iterable[Any]) -> Parallel:
    return Parallel(*(size if type(size) is int and size > 0 else 1 for size in sizes))


def stated_parallel(fields: Mapping[str, Any]) -> Parallel:
    """The sizes that a NeMo config or Megatron's arguments state."""
    return as_parallel(fields.get(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline", "expert"))


def with_parallel(config: Mapping[str, Any], parallel: Parallel) -> dict[str, Any]:
    """A NeMo config that describes weights stored at these sizes."""
    cleared = {"virtual_pipeline_model_parallel_size": None, "expert_model_parallel_size": 1}
    sizes = {"tensor_model_parallel_size": parallel.tp, "pipeline_model_parallel_size": parallel.pp}
    return {**config, **sizes, **{field: value for field, value in cleared.items() if config.get(field)}}


def nemo_folder(rank: Rank, parallel: Parallel) -> str:
    return f"tp_rank_{rank.tp:02d}_pp_rank_{rank.pp:03d}" if parallel.pp > 1 else f"mp_rank_{rank.tp:02d}"


def _megatron_folder(rank: Rank, parallel: Parallel) -> str:
    return f"mp_rank_{rank.tp:02d}" + f"_{rank.pp:03d}" * (parallel.pp > 1) + f"_{rank.ep:03d}" * (parallel.ep > 1)


def rank_folders(folder: Location) -> list[str]:
    return [name for name in folder.names() if RANK_FOLDER.fullmatch(name)]


def find_rank_files(
    folder: Location, file_name: str, fields: Mapping[str, Any], megatron: bool = False
) -> tuple[Parallel, dict[Rank, Location]]:
    """Every rank's file. The grid is as large as the fields or the folders' names say, so a lost rank is noticed."""
    parallel = stated_parallel(fields)
    if not megatron:
        parallel = parallel._replace(ep=1)  # NeMo's folders have no expert rank
    stated = parallel
    for name in rank_folders(folder):
        if (folder / name / file_name).is_file():
            numbers = [int(number) + 1 for number in re.findall(r"\d+", name)]
            if len(numbers) == 2 and stated.ep > 1 and stated.pp == 1:
                numbers.insert(1, 1)
            parallel = Parallel(*map(max, parallel, Parallel(*numbers)))
    files = {}
    for rank in parallel.ranks():
        files[rank] = folder / (_megatron_folder if megatron else nemo_folder)(rank, parallel) / file_name
        if not files[rank].is_file():
            raise DamagedCheckpointError(f"{files[rank]} is missing: a {parallel} checkpoint needs every rank's file.")
    return parallel, files


def unmerged(format: str, ranks: Mapping[Rank, Sequence[dict[str, Any]]], parallel: Parallel) -> Checkpoint:
    """A checkpoint that has no tensors until its ranks are joined."""
    details = {"weights": "per-rank", "layout": str(parallel)}
    return Checkpoint(format, {}, details=details, arrangement=Arrangement.RANK_FILES, parallel=parallel, ranks=ranks)
