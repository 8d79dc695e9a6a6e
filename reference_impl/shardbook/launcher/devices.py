"""Which backend and device a rank uses."""

import os

import torch
import torch.distributed as dist

REQUIRE_GPU = "SHARDBOOK_REQUIRE_GPU"
#: Where Slurm and Open MPI put a task's number in the job, and on its node.
_TASK_VARIABLES = (("SLURM_PROCID", "SLURM_LOCALID"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"))


def device() -> torch.device:
    """Return the device that this rank should compute on.

    Under gloo, or with no process group, that is the CPU. Under NCCL it is the rank's GPU, which also becomes the
    current device: the one given to ``init_process_group`` as ``device_id``, else the current one unless that is still
    GPU 0, else the one with the rank's number on its node.
    """
    if not uses_nccl():
        return torch.device("cpu")
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    index = bound.index if bound else torch.cuda.current_device() or _local_rank() % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def uses_nccl(group: dist.ProcessGroup | None = None) -> bool:
    """Whether NCCL carries the CUDA tensors of `group`, or of the default group, however its backend was spelled."""
    return dist.is_available() and dist.is_initialized() and "cuda:nccl" in dist.get_backend_config(group)


def _local_rank() -> int:
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    for task, on_node in _TASK_VARIABLES:
        # Ranks that one task started itself all inherit its numbers, which are then not theirs.
        if os.environ.get(task) == str(dist.get_rank()) and on_node in os.environ:
            return int(os.environ[on_node])
    return dist.get_rank()


def claim_device(rank: int, world_size: int) -> str:
    """Take this rank's GPU if there is one for every rank, and return the backend that goes with the choice."""
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    if gpus >= world_size:
        torch.cuda.set_device(rank)
        return "cpu:gloo,cuda:nccl"
    if os.environ.get(REQUIRE_GPU):
        raise RuntimeError(f"This job needs {world_size} GPUs and found {gpus}; {REQUIRE_GPU} forbids using the CPU.")
    return "gloo"
