import gc
import os
import threading

import pytest
import torch
import torch.distributed as dist

import shardbook
from shardbook import dist_checkpointing as dc
from shardbook.dist_checkpointing.strategies.async_utils import AsyncCallsQueue, AsyncRequest
from shardbook.errors import CheckpointWarning


def state(weight, log=None):
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return {
        "w": dc.ShardedTensor.from_rank_offsets("w", weight, (0, rank, world)),
        "o": dc.ShardedObject("o", log, (world,), (rank,)),
        "log": log,
    }


def test_changes_after_the_call_never_reach_the_file_and_saves_commit_in_order(tmp_path):
    def train():
        weight, log, queue, events, gate = torch.zeros(2), [], AsyncCallsQueue(), [], threading.Event()
        queue.schedule_async_request(AsyncRequest(gate.wait, (), []))
        for step in range(3):
            request = dc.save(state(weight, log), tmp_path / str(step), async_sharded_save=True)
            request.add_finalize_fn(
                lambda step=step: events.append(dc.check_is_distributed_checkpoint(tmp_path / str(step)))
            )
            queue.schedule_async_request(request)
            weight += 1
            log.append(step)
        assert (queue.maybe_finalize_async_calls(), queue.get_num_unfinalized_calls()) == ([], 4)
        assert not (tmp_path / "0").exists()
        dist.barrier()
        gate.set()
        return queue.maybe_finalize_async_calls(blocking=True), events

    assert shardbook.launch(train, 2) == [([0, 1, 2, 3], [True] * 3)] * 2
    for step in range(3):
        saved = shardbook.open(tmp_path / str(step))
        assert saved.tensors["w"].read().tolist() == [step] * 4
        assert saved.common["log"] == saved.objects["o/shard_1_2"] == list(range(step))


def test_a_background_failure_reaches_every_rank_and_keeps_the_old_checkpoint(tmp_path):
    def train():
        import resource
        import signal

        dc.save(state(torch.zeros(9000)), tmp_path / "c")
        request = dc.save(state(torch.ones(9000)), tmp_path / "c", async_sharded_save=True, overwrite=True)
        if dist.get_rank() == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(shardbook.CheckpointError) as caught:
            request.execute_sync()
        return str(caught.value)

    for message in shardbook.launch(train, 2, timeout=120):
        assert "On rank 1: Cannot write" in message
    assert os.listdir(tmp_path) == ["c"]
    assert not shardbook.open(tmp_path / "c").tensors["w"].read().any()


def test_a_pending_save_finishes_at_exit_after_the_process_group_is_gone(tmp_path):
    def train():
        queue, gate = AsyncCallsQueue(), threading.Event()
        queue.schedule_async_request(AsyncRequest(gate.wait, (), []))
        request = dc.save(state(torch.ones(2)), tmp_path / "c", async_sharded_save=True)
        request.add_finalize_fn((tmp_path / "finalized").touch)
        queue.schedule_async_request(request)
        dist.destroy_process_group()
        threading.Timer(0.2, gate.set).start()

    shardbook.launch(train, 2, timeout=120)
    assert shardbook.open(tmp_path / "c").tensors["w"].read().tolist() == [1] * 4
    assert (tmp_path / "finalized").exists()


def test_snapshot_buffers_are_reused(tmp_path):
    from shardbook.dist_checkpointing import snapshot

    def buffers_after_saving(value):
        dc.save(state(torch.full((3,), value)), tmp_path / "c", async_sharded_save=True, overwrite=True).execute_sync()
        return [buffer for buffers in snapshot._spare[0].values() for buffer in buffers]

    (first,), (second,) = buffers_after_saving(1.0), buffers_after_saving(2.0)
    assert first is second
    assert dc.load_plain_tensors(tmp_path / "c")["w"].tolist() == [2] * 3


def test_a_forgotten_request_warns_and_cleans_up(tmp_path):
    with pytest.warns(CheckpointWarning, match="never scheduled"):
        dc.save(state(torch.ones(1)), tmp_path / "c", async_sharded_save=True)
        gc.collect()
    assert os.listdir(tmp_path) == []
