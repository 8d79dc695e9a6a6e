"""The folders in which NeMo and Megatron-LM keep a file for each model-parallel rank."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardbook.checkpoint import Arrangement, Checkpoint, Parallel, Rank
from shardbook.errors import CheckpointError, DamagedCheckpointError
from shardbook.storage.location import Location

RANK_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?|tp_rank_(\d+)_pp_rank_(\d+)")
SAVE_DISTRIBUTED = "Have the trainer save it as a distributed checkpoint."


def as_parallel(sizes: Iterable[Any]) -> Parallel:
    return Parallel(*(size if type(size) is int and size > 0 else 1 for size in sizes))


def stated_parallel(fields: Mapping[str, Any]) -> Parallel:
    """The sizes that a NeMo config or Megatron's arguments state."""
    return as_parallel(fields.get(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline", "expert"))


def expert_tp(parallel: Parallel, fields: Mapping[str, Any]) -> int:
    """Into how many slices each routed expert is cut."""
    size = fields.get("expert_tensor_parallel_size")
    has_experts = fields.get("num_experts") or fields.get("num_moe_experts")
    return size if has_experts and type(size) is int and size > 0 else parallel.tp


def writers(parallel: Parallel, fields: Mapping[str, Any], stage: int) -> Iterator[tuple[Rank, int]]:
    """The ranks of a pipeline stage that write a file, and which slice of its experts each one holds.

    Megatron lays two grids over the same GPUs: TP x DP for the dense weights, and expert TP x EP x DP for the experts.
    A GPU writes if it is in the first replica of either. So unless the two TPs are equal, not every (tp, ep) exists.
    """
    slices = expert_tp(parallel, fields)
    for gpu in range(max(parallel.tp, slices * parallel.ep)):
        yield Rank(gpu % parallel.tp, stage, gpu // slices % parallel.ep), gpu % slices


def with_parallel(config: Mapping[str, Any], parallel: Parallel) -> dict[str, Any]:
    """A NeMo config that describes weights stored at these sizes."""
    cleared = {"virtual_pipeline_model_parallel_size": None, "expert_model_parallel_size": 1}
    cleared["expert_tensor_parallel_size"] = None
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
    slices = expert_tp(parallel, fields)
    # A file is named by its TP rank, and not by its slice of the experts. Context parallelism adds more writers.
    if slices > parallel.tp or (parallel.tp % slices and fields.get("context_parallel_size") not in (None, 1)):
        raise CheckpointError(
            f"{folder} lacks parts of its experts: with expert_tensor_parallel_size={slices} at TP={parallel.tp}, "
            f"ranks that hold different parts write to the same file. {SAVE_DISTRIBUTED}"
        )
    files = {}
    for rank, _ in (each for stage in range(parallel.pp) for each in writers(parallel, fields, stage)):
        files[rank] = folder / (_megatron_folder if megatron else nemo_folder)(rank, parallel) / file_name
        if not files[rank].is_file():
            cause = f" Older Megatron releases never write it if TP exceeds EP x expert TP. {SAVE_DISTRIBUTED}"
            raise DamagedCheckpointError(
                f"{files[rank]} is missing: a {parallel} checkpoint needs every rank's file."
                + cause * (megatron and rank.tp >= slices * parallel.ep)
            )
    return parallel, files


def unmerged(format: str, ranks: Mapping[Rank, Sequence[dict[str, Any]]], parallel: Parallel) -> Checkpoint:
    """A checkpoint that has no tensors until its ranks are joined."""
    details = {"weights": "per-rank", "layout": str(parallel)}
    return Checkpoint(format, {}, details=details, arrangement=Arrangement.RANK_FILES, parallel=parallel, ranks=ranks)
