"""Save and load with tensors on each rank's own device: CUDA under ``nox -s gallery-gpu``, and otherwise the CPU."""

import os

import pytest
import torch
import torch.distributed as dist

import shardbook
from shardbook.dist_checkpointing import ShardedTensor, load, save
from shardbook.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
from shardbook.dist_checkpointing.strategies.fully_parallel import FullyParallelLoadStrategyWrapper
from shardbook.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

WHOLE = torch.arange(24, dtype=torch.bfloat16).reshape(4, 6)


def state(whole, axis):
    rank, whole = dist.get_rank(), whole.to(shardbook.device())
    return {
        "split": ShardedTensor.from_rank_offsets("split", whole.chunk(2, axis)[rank], (axis, rank, 2)),
        "copied": ShardedTensor.from_rank_offsets("copied", whole.clone(), replica_id=rank),
    }


@pytest.mark.parametrize("in_background", [False, True])
def test_columns_load_as_rows(tmp_path, in_background):
    def reshard():
        request = save(state(WHOLE, 1), tmp_path / "saved", async_sharded_save=in_background)
        if in_background:
            queue = AsyncCallsQueue()
            queue.schedule_async_request(request)
            queue.maybe_finalize_async_calls(blocking=True)
        strategy = FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy())
        loaded = load(state(torch.zeros_like(WHOLE), 0), tmp_path / "saved", strategy)
        assert loaded["split"].device == loaded["copied"].device == shardbook.device()
        assert loaded["split"].is_cuda or not os.environ.get("SHARDBOOK_REQUIRE_GPU")
        return loaded["split"].cpu(), loaded["copied"].cpu()

    rows, copies = zip(*shardbook.launch(reshard, 2), strict=True)
    assert torch.equal(torch.cat(rows), WHOLE) and all(torch.equal(copy, WHOLE) for copy in copies)
