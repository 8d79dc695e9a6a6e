"""Save and load on each rank's own device, in every kind of process group.

Under ``nox -s gallery-gpu`` that is CUDA and NCCL. Otherwise gloo, registered for CUDA alone, stands in for NCCL.
"""

import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist

import shardbook
from damage import weights, write
from one_gpu import regroup
from shardbook.dist_checkpointing import ShardedTensor, load, save
from shardbook.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelLoadStrategyWrapper,
    FullyParallelSaveStrategyWrapper,
)
from shardbook.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy
from shardbook.team import Team

ON_GPUS = bool(os.environ.get("SHARDBOOK_REQUIRE_GPU"))
GPU_ONLY = "nccl" if ON_GPUS else "cuda:gloo"
BACKENDS = ["cpu:gloo,cuda:nccl", "nccl", "cuda:nccl", None] if ON_GPUS else ["gloo", "cuda:gloo", None]
WHOLE = torch.arange(24, dtype=torch.bfloat16).reshape(4, 6)


def state(whole, axis):
    rank, whole = dist.get_rank(), whole.to(shardbook.device())
    return {
        "split": ShardedTensor.from_rank_offsets("split", whole.chunk(2, axis)[rank], (axis, rank, 2)),
        "copied": ShardedTensor.from_rank_offsets("copied", whole.clone(), replica_id=rank),
    }


def save_columns_and_load_rows(folder, in_background):
    saver = FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy())
    if request := save(state(WHOLE, 1), folder, saver, async_sharded_save=in_background):
        request.execute_sync()
    loader = FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy())
    loaded = load(state(torch.zeros_like(WHOLE), 0), folder, loader)
    assert loaded["split"].device == loaded["copied"].device == shardbook.device()
    assert loaded["split"].is_cuda or not ON_GPUS
    assert torch.equal(loaded["split"].cpu(), WHOLE.chunk(2)[dist.get_rank()])
    assert torch.equal(loaded["copied"].cpu(), WHOLE)


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_columns_load_as_rows(tmp_path, backend, in_background):
    def reshard():
        if not ON_GPUS:  # with no backend named, PyTorch serves the machine's accelerator alone
            torch._C._get_accelerator = lambda: torch.device("cuda")
            dist.Backend.default_device_backend_map["cuda"] = "gloo"
        regroup(backend, tmp_path)
        save_columns_and_load_rows(tmp_path / "saved", in_background)

    shardbook.launch(reshard, 2, timeout=120)


@pytest.mark.parametrize("in_background", [False, True])
def test_the_default_device_does_not_matter(tmp_path, in_background):
    def reshard():
        torch.set_default_device(shardbook.device() if ON_GPUS else "meta")
        save_columns_and_load_rows(tmp_path / "saved", in_background)

    shardbook.launch(reshard, 2, timeout=120)


def test_subgroups_with_no_cpu_backend_each_share_their_reading(tmp_path):
    def load_in_pairs():
        regroup(GPU_ONLY, tmp_path)
        pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        half = dist.get_rank() % 2
        rows = torch.zeros(2, 6, dtype=WHOLE.dtype, device=shardbook.device())
        wanted = {"w": ShardedTensor.from_rank_offsets("w", rows, (0, half, 2), replica_id=dist.get_rank() // 2)}
        load(wanted, tmp_path / "saved", FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy(), pair))
        return rows.cpu()

    save({"w": ShardedTensor.from_rank_offsets("w", WHOLE)}, tmp_path / "saved")
    assert torch.equal(torch.cat(shardbook.launch(load_in_pairs, 4, timeout=120)), WHOLE.repeat(2, 1))


def test_a_tool_shares_its_work_in_a_group_with_no_cpu_backend(tmp_path):
    def convert():
        regroup(GPU_ONLY, tmp_path)
        shardbook.convert(tmp_path / "source", tmp_path / "out", to="torch_dist", team=Team.current())

    write(tmp_path / "source", weights())
    shardbook.launch(convert, 2, timeout=120)
    assert shardbook.diff(tmp_path / "source", tmp_path / "out").equal


def test_a_failure_before_the_first_message_reaches_every_rank(tmp_path):
    def fail_on_rank_1():
        regroup(GPU_ONLY, tmp_path)
        with pytest.raises(shardbook.CheckpointError) as caught, Team.current().together():
            1 / (dist.get_rank() - 1)
        return str(caught.value)

    assert shardbook.launch(fail_on_rank_1, 2, timeout=120) == ["On rank 1: ZeroDivisionError: division by zero"] * 2


def test_a_rank_that_never_calls_is_given_up_after_the_groups_timeout(tmp_path):
    def call_on_rank_0():
        impatient = dist.new_group(backend=GPU_ONLY, timeout=datetime.timedelta(seconds=2))
        if dist.get_rank() == 0:
            with pytest.raises(shardbook.CheckpointError, match="(?s)could not connect.*GLOO_SOCKET_IFNAME"):
                Team.current(impatient).from_leader(int)
        dist.all_reduce(torch.zeros(1))

    shardbook.launch(call_on_rank_0, 2, timeout=60)


def test_a_new_group_on_an_old_store_does_not_use_the_old_addresses(tmp_path):
    def meet_twice():
        regroup(GPU_ONLY, tmp_path)
        first = Team.current().agree(dist.get_rank(), sum)
        shardbook.team._connections.clear()  # as after a restart
        if dist.get_rank() == 1:
            time.sleep(1)  # so that its peer would find the old address first
        return first, Team.current().agree(dist.get_rank(), sum)

    assert shardbook.launch(meet_twice, 2, timeout=60) == [(1, 1), (1, 1)]
