"""Which GPU a rank takes. The GPUs here are make-believe."""

import types

import pytest
import torch
import torch.distributed as dist

import shardbook
from shardbook.launcher import devices


@pytest.mark.parametrize(("gpus", "backend", "taken"), [(4, "cpu:gloo,cuda:nccl", [1]), (3, "gloo", [])])
def test_nccl_is_chosen_only_with_a_gpu_for_each_rank(monkeypatch, gpus, backend, taken):
    calls = []
    monkeypatch.delenv(devices.REQUIRE_GPU, raising=False)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    assert (devices.claim_device(1, 4), calls) == (backend, taken)


def test_without_gpus_ranks_use_gloo_unless_that_is_forbidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv(devices.REQUIRE_GPU, raising=False)
    assert shardbook.launch(lambda: (dist.get_backend(), shardbook.device().type), 1) == [("gloo", "cpu")]
    monkeypatch.setenv(devices.REQUIRE_GPU, "1")
    with pytest.raises(RuntimeError, match="needs 2 GPUs and found 0"):
        shardbook.launch(int, 2)


def slurm(task, on_node):
    return {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(on_node)}


@pytest.mark.parametrize(
    ("environ", "gpus", "current", "bound", "expected"),
    [
        pytest.param({"LOCAL_RANK": "3"}, 8, 0, None, 3, id="torchrun"),
        pytest.param(slurm(13, 2), 8, 0, None, 2, id="srun"),
        pytest.param(slurm(13, 2), 1, 0, None, 0, id="srun shows each task its own GPU"),
        pytest.param(slurm(1, 0) | {"LOCAL_RANK": "3"}, 8, 0, None, 3, id="torchrun under srun"),
        pytest.param(slurm(1, 0), 8, 0, None, 5, id="spawned under srun"),
        pytest.param({"OMPI_COMM_WORLD_RANK": "13", "OMPI_COMM_WORLD_LOCAL_RANK": "6"}, 8, 0, None, 6, id="mpirun"),
        pytest.param({"LOCAL_RANK": "3"}, 8, 7, None, 7, id="set_device was called"),
        pytest.param({"LOCAL_RANK": "3"}, 8, 0, torch.device("cuda", 0), 0, id="device_id was given"),
    ],
)
def test_rank_13_takes_its_own_gpu(monkeypatch, environ, gpus, current, bound, expected):
    taken = []
    monkeypatch.setattr(devices, "os", types.SimpleNamespace(environ=environ))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_rank", lambda: 13)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(dist, "group", types.SimpleNamespace(WORLD=types.SimpleNamespace(bound_device_id=bound)))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    assert (shardbook.device(), taken) == (torch.device("cuda", expected), [expected])
