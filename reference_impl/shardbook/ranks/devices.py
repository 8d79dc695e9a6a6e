"""Which backend and device a rank uses."""

import os

import torch
import torch.distributed as dist

REQUIRE_GPU = "SHARDBOOK_REQUIRE_GPU"


def device() -> torch.device:
    """Return the device that this rank should compute on.

    That is the rank's GPU when its process group uses NCCL. Under gloo, or with no process group, it is the CPU.
    """
    if dist.is_initialized() and "nccl" in dist.get_backend_config():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def claim_device(rank: int, world_size: int) -> str:
    """Take this rank's GPU if there is one for every rank, and return the backend that goes with the choice."""
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    if gpus >= world_size:
        torch.cuda.set_device(rank)
        return "cpu:gloo,cuda:nccl"
    if os.environ.get(REQUIRE_GPU):
        raise RuntimeError(f"This job needs {world_size} GPUs and found {gpus}; {REQUIRE_GPU} forbids using the CPU.")
    return "gloo"
