"""Check all that a single GPU can show, within five minutes, and print a table for docs/guide/gpus.md.

It needs the package and this clone, and no test tools. With --rehearse the same steps run on the CPU, with gloo in
place of NCCL. That shows that the script works, and nothing about GPUs.
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

import shardbook
from shardbook.dist_checkpointing import ShardedObject, ShardedTensor, load, save
from shardbook.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
from shardbook.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelLoadStrategyWrapper,
    FullyParallelSaveStrategyWrapper,
)
from shardbook.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy
from shardbook.team import Team

MODEL = Path(__file__).resolve().parent / "data/corpus/nemo/qnemo_int4_awq_tp2"
SECONDS_IN_ALL, SECONDS_FOR_A_JOB = 280, 100
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64, torch.bool)


@dataclass(frozen=True)
class Setting:
    """Where one check runs."""

    device: torch.device
    folder: Path
    deadline: float
    mebibytes: int

    @property
    def on_gpu(self):
        return self.device.type == "cuda"

    def launch(self, function, ranks, *args):
        """Only ranks touch CUDA, so a crash in one check cannot spoil the next."""
        seconds = min(SECONDS_FOR_A_JOB, self.deadline - time.monotonic())
        if seconds <= 0:
            raise TimeoutError("The earlier checks used up the time.")
        return shardbook.launch(function, ranks, self, *args, timeout=seconds)

    def wait(self):
        if self.on_gpu:
            torch.cuda.synchronize()


def regroup(backend, folder):
    """Swap the group that `launch` made for the one that a training script would ask for."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    Team.current().from_leader(lambda: None)  # so that no rank hangs up on one that is still connecting
    dist.destroy_process_group()
    store = dist.FileStore(str(folder / f"store-{os.getppid()}"), ranks)  # the ranks of one job share a parent
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu")


def whole(tensors):
    return {key: ShardedTensor.from_rank_offsets(key, tensor) for key, tensor in tensors.items()}


def require_same(found, expected):
    for key, tensor in expected.items():
        ours, theirs = (each.detach().cpu().contiguous().view(-1).view(torch.uint8) for each in (found[key], tensor))
        assert found[key].shape == tensor.shape and torch.equal(ours, theirs), f"{key} differs"


def save_now(state, path, strategy=None, in_background=False):
    if request := save(state, path, strategy, async_sharded_save=in_background):
        request.execute_sync()


def tensors_of_every_kind(setting):
    """Six dtypes, strided views, parameters and objects go through both backends and both kinds of save."""

    def on_rank(setting, backend, in_background, default_device):
        expected = {str(dtype): (noise(33, 17) * 3).trunc().to(dtype) for dtype in DTYPES}
        expected |= {"large": noise(setting.mebibytes * 16, 1024), "strided": noise(40, 30), "parameter": noise(5, 3)}

        def placed(values):
            tensors = {key: tensor.to(setting.device, copy=True) for key, tensor in values.items()}
            tensors["strided"] = tensors["strided"].T.contiguous().T
            return tensors | {"parameter": torch.nn.Parameter(tensors["parameter"])}

        if backend == "zarr":
            del expected[str(torch.float8_e4m3fn)]  # the format has no name for it
        path, step = setting.folder / f"{backend}-{in_background}", torch.tensor([7], device=setting.device)
        source = placed(expected)
        targets = placed({key: torch.zeros_like(tensor) for key, tensor in expected.items()})
        torch.set_default_device(default_device)
        rest = {"object": ShardedObject("object", {"step": step}, (1,), (0,))}
        save_now(whole(source) | rest | {"step": step}, path, (backend, 1), in_background)
        loaded = load(whole(targets) | rest, path)
        torch.set_default_device("cpu")

        require_same(targets, expected)
        assert all(loaded[key].data_ptr() == tensor.data_ptr() for key, tensor in targets.items()), "not in place"
        assert loaded["step"].item() == loaded["object"]["step"].item() == 7
        require_same({key: tensor.read() for key, tensor in shardbook.open(path).tensors.items()}, expected)
        assert shardbook.verify(path).ok

    setting.launch(on_rank, 1, "torch_dist", False, "cpu")
    away_from_the_host = setting.device if setting.on_gpu else "meta"
    setting.launch(on_rank, 1, "torch_dist", True, away_from_the_host)
    setting.launch(on_rank, 1, "zarr", False, away_from_the_host)


def subclasses_and_common_tensors(setting):
    """A tensor subclass is saved and loaded by value, and plain tensors are compared between ranks."""

    def on_rank(setting):
        from opaque_tensors import Scaled

        regroup("gloo", setting.folder)
        rank, values = dist.get_rank(), torch.arange(64.0).reshape(8, 8)
        source, target = (Scaled(each.to(setting.device)) for each in (values, torch.zeros(8, 8)))
        plain = {"same": torch.ones(3, device=setting.device), "differs": torch.full((3,), rank, device=setting.device)}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            save_now(whole({f"w{rank}": source}) | plain, setting.folder / "saved", in_background=True)
        told = " ".join(str(each.message) for each in caught)
        assert "'differs' on rank 1" in told and "'same'" not in told, told
        load(whole({f"w{rank}": target}), setting.folder / "saved")
        require_same({"w": target.held()}, {"w": values})

    setting.launch(on_rank, 2)


def work_still_queued(setting):
    """A save sees the work queued before it on a side stream, and none of the work after it."""

    def on_rank(setting):
        weight, queue = torch.zeros(setting.mebibytes * 16, 1024, device=setting.device), AsyncCallsQueue()
        setting.wait()
        if setting.on_gpu:
            torch.cuda.set_stream(torch.cuda.Stream())
        # Twice in the background, because the first allocates pinned memory, which waits for the GPU anyway.
        for value, in_background in enumerate((False, True, True), start=1):
            path = setting.folder / str(value)
            if setting.on_gpu:
                torch.cuda._sleep(10**9)  # clock cycles
            weight.fill_(value)
            request = save(whole({"w": weight}), path, async_sharded_save=in_background)
            weight.fill_(-1)
            if request:
                queue.schedule_async_request(request)
                queue.close()
            assert (shardbook.open(path).tensors["w"].read() == value).all(), f"save {value} holds other values"
            load(whole({"w": weight}), path)
            assert (weight == value).all(), f"load {value} gave other values"

    setting.launch(on_rank, 1)


def one_rank_of_nccl(setting):
    """FSDP2's DTensors are saved and loaded in a one-rank NCCL group, however its backend is spelled."""

    def on_rank(setting, backend):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        regroup(backend, setting.folder)
        assert shardbook.device() == setting.device
        Team.current().broadcast(torch.ones(4, dtype=torch.uint8, device=setting.device), 0)
        mesh = init_device_mesh(setting.device.type, (1,))
        trained, fresh = (torch.nn.Linear(8, 8, device=setting.device) for _ in range(2))
        for layer in (trained, fresh):
            fully_shard(layer, mesh=mesh)
        if setting.on_gpu or hasattr(torch.cpu.Stream, "record_event"):  # in PyTorch 2.6, FSDP2 needs a GPU
            trained(torch.ones(2, 8, device=setting.device)).sum().backward()
            torch.optim.SGD(trained.parameters(), lr=0.1).step()
        path = setting.folder / f"saved-{backend}".replace(":", "-")
        save_now(trained.state_dict(), path, in_background=True)
        load(fresh.state_dict(), path)
        require_same(*({name: each.to_local() for name, each in one.state_dict().items()} for one in (fresh, trained)))

    for backend in (None, "nccl", "cuda:nccl", "cpu:gloo,cuda:nccl") if setting.on_gpu else ("gloo", "cpu:gloo"):
        setting.launch(on_rank, 1, backend)


def _shards(setting, values, axis):
    rank, ranks, values = dist.get_rank(), dist.get_world_size(), values.to(setting.device)
    return {
        "split": ShardedTensor.from_rank_offsets("split", values.chunk(ranks, axis)[rank], (axis, rank, ranks)),
        "copied": ShardedTensor.from_rank_offsets("copied", values.clone(), replica_id=rank),
    }


def _save_columns(setting, backend, in_background):
    regroup(backend, setting.folder)
    strategy = FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy())
    save_now(_shards(setting, noise(512, 1024), 1), setting.folder / "saved", strategy, in_background)


def _load_rows(setting, backend, strategy):
    regroup(backend, setting.folder)
    expected = noise(512, 1024)
    loaded = load(_shards(setting, torch.zeros_like(expected), 0), setting.folder / "saved", strategy)
    assert loaded["split"].device == loaded["copied"].device == setting.device
    require_same(loaded, {"split": expected.chunk(dist.get_world_size())[dist.get_rank()], "copied": expected})


def gloo_ranks_share_the_card(setting):
    """Four gloo ranks on the one card save columns, and two load rows, with both fully parallel wrappers."""
    setting.launch(_save_columns, 4, "gloo", False)
    setting.launch(_load_rows, 2, "gloo", FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy()))


def ranks_with_no_cpu_backend(setting):
    """Two ranks whose group has NCCL alone save in the background, and load."""
    # NCCL refuses two ranks on one card, but only at its first collective. So this also shows that we make none.
    backend = "nccl" if setting.on_gpu else "cuda:gloo"
    setting.launch(_save_columns, 2, backend, True)
    setting.launch(_load_rows, 2, backend, None)


def training_resumes(setting):
    """A GPT with dropout resumes from its checkpoint with the losses of an unbroken run."""

    def on_rank(setting):
        from shardbook.training import GPTConfig, Trainer

        unbroken = Trainer(GPTConfig(dropout=0.1))
        assert unbroken.device == setting.device
        unbroken.train(3)
        unbroken.save(setting.folder / "saved")
        expected = unbroken.train(3)
        resumed = Trainer(GPTConfig(dropout=0.1), seed=1)
        resumed.load(setting.folder / "saved")
        torch.testing.assert_close(resumed.train(3), expected, rtol=0, atol=1e-4)  # GPUs add in no fixed order

    setting.launch(on_rank, 1)


def quantizing(setting):
    """Each quantization algorithm gives a perplexity within 3% of the one that it gives on the CPU."""

    def on_rank(setting):
        text, gaps = setting.folder / "calibration.txt", []
        text.write_text(json.__doc__)
        given = {"calibration": text, "tokenizer": MODEL / "checkpoint/tokenizer.model", "kv_cache": "fp8"}
        for algorithm in ("fp8", "int8_sq", "int4_awq", "int8_wo"):
            options = {**given, "algorithm": algorithm, "group_size": 16 if algorithm == "int4_awq" else None}
            results = []
            for device in ("cpu", setting.device.type):
                shardbook.quantize(
                    MODEL / "source_hf", setting.folder / "out", device=device, overwrite=True, **options
                )
                results.append(shardbook.perplexity(setting.folder / "out", text=text, device=device).perplexity)
            gaps.append(abs(results[1] / results[0] - 1))
            assert gaps[-1] < 0.03, f"{algorithm} gives {results[0]} on the CPU and {results[1]} here"
        return f"at most {max(gaps):.2%} apart"

    return setting.launch(on_rank, 1)[0]


def stall(setting):
    """How long an asynchronous save holds up training, beside PyTorch DCP's, which must also load ours."""

    def on_rank(setting):
        import torch.distributed.checkpoint as dcp

        warnings.simplefilter("ignore")  # DCP's notes on its own options
        tensors = {f"w{index}": torch.randn(setting.mebibytes * 4, 1024, device=setting.device) for index in range(64)}
        queue, pinned = AsyncCallsQueue(), dcp.FileSystemWriter(setting.folder, cache_staged_state_dict=setting.on_gpu)

        def ours(path):
            queue.schedule_async_request(save(whole(tensors), path, async_sharded_save=True))
            return queue.close

        starters = {
            "DCP": lambda path: dcp.async_save(tensors, checkpoint_id=path).result,
            "DCP keeping pinned memory": lambda path: (
                dcp.async_save(tensors, checkpoint_id=path, storage_writer=pinned).result
            ),
            "Shardbook": ours,
        }
        stalls, path = {name: [] for name in starters}, setting.folder / "saved"
        for _ in range(4):
            for name, start in starters.items():
                shutil.rmtree(path, ignore_errors=True)
                setting.wait()
                began = time.perf_counter()
                finish = start(path)
                setting.wait()
                stalls[name].append(1000 * (time.perf_counter() - began))
                finish()
        loaded = {key: torch.zeros_like(tensor) for key, tensor in tensors.items()}
        dcp.load(loaded, checkpoint_id=path)
        require_same(loaded, tensors)
        each = [f"{name} {statistics.median(ms[1:]):.0f} ms (first {ms[0]:.0f})" for name, ms in stalls.items()]
        return f"{setting.mebibytes} MiB, median of 3: {', '.join(each)}"

    return setting.launch(on_rank, 1)[0]


CHECKS = (
    tensors_of_every_kind,
    subclasses_and_common_tensors,
    work_still_queued,
    one_rank_of_nccl,
    gloo_ranks_share_the_card,
    ranks_with_no_cpu_backend,
    training_resumes,
    quantizing,
    stall,
)


def run(check, setting):
    """Whether a check passed, and its row of the table."""
    began, passed = time.monotonic(), True
    with tempfile.TemporaryDirectory(prefix="one-gpu-", dir=setting.folder) as folder:
        try:
            result = "; ".join(filter(None, ["passed", check(replace(setting, folder=Path(folder)))]))
        except Exception as error:
            traceback.print_exc()
            passed, result = False, f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return passed, f"| {check.__doc__} | {result} | {time.monotonic() - began:.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU")
    parser.add_argument("--folder", type=Path, default=tempfile.gettempdir(), help="where to write, about 1 GiB")
    parser.add_argument("--only", nargs="+", choices=[check.__name__ for check in CHECKS], help="the checks to run")
    arguments, deadline = parser.parse_args(), time.monotonic() + SECONDS_IN_ALL

    # With one GPU in sight, `launch` gives a lone rank NCCL, and several ranks gloo.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if arguments.rehearse else first_gpu
    os.environ["SHARDBOOK_PRELOAD"] = "shardbook.dist_checkpointing shardbook.training"
    os.environ.pop("SHARDBOOK_REQUIRE_GPU", None)
    if arguments.rehearse:
        where, setting = "Rehearsal on the CPU", Setting(torch.device("cpu"), arguments.folder, deadline, 8)
    elif torch.cuda.device_count() and dist.is_nccl_available():
        setting = Setting(torch.device("cuda", 0), arguments.folder, deadline, 1024)
        [where] = setting.launch(lambda _: f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}", 1)
    else:
        parser.error("there is no GPU here, or this PyTorch has no NCCL. To try the script itself, pass --rehearse.")

    print(f"{where}, PyTorch {torch.__version__}, Python {platform.python_version()}\n")
    print("| Check | Result | Seconds |\n|---|---|---|", flush=True)
    failures = 0
    for check in CHECKS:
        if not arguments.only or check.__name__ in arguments.only:
            passed, row = run(check, setting)
            print(row, flush=True)
            failures += not passed
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
