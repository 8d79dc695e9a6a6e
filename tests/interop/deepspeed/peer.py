"""Runs in DeepSpeed's environment: ``python peer.py JOBS.json`` trains the small GPT with the real engine, on the CPU.

The file maps a job's name to the arguments of `train`, or of `count` if it has a tag. Each job works in the folder of
its name, beside the file, and leaves there what it returned (result.pt) or what it raised (error.txt).
"""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
sys.path.append(str(Path(__file__).resolve().parents[3] / "reference_impl"))

import deepspeed
import torch
import torch.distributed as dist
from torch.nn import functional as F

from shardbook.training import GPT, GPTConfig, ToyLanguage

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # optional, and takes minutes to compile
# Without hardware for it fp16 is only slow, but DeepSpeed refuses it.
deepspeed.get_accelerator().is_fp16_supported = lambda: True

SIZES = {
    "vocab_size": 16,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "ffn_hidden_size": 32,
    "sequence_length": 16,
}
BATCH = 12


def build(kind, sizes):
    if kind == "gpt":
        return GPT(GPTConfig(**sizes))
    layers = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)]
    if kind == "pipeline":
        return deepspeed.PipelineModule(layers, num_stages=2)
    return deepspeed.moe.layer.MoE(4, layers[0], num_experts=2, ep_size=2)


def train(folder, zero, steps=2, more_steps=0, config=None, sizes=None, kind="gpt", frozen=(), sgd=False, **options):
    """Take `steps`, save, and take `more_steps`. Return the losses and, after more steps, the weights."""
    torch.manual_seed(0)
    sizes = SIZES | (sizes or {})
    model = build(kind, sizes)
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trainable if parameter.ndim > 1], "weight_decay": 0.1},
        {"params": [parameter for parameter in trainable if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    if kind == "moe":
        groups = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer(
            {"params": trainable, "name": "all"}
        )
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9) if sgd else torch.optim.AdamW(groups, lr=1e-2)
    share = options.get("batch", BATCH) // dist.get_world_size()
    buckets = {"reduce_bucket_size": options.get("bucket", 5040), "allgather_bucket_size": options.get("bucket", 5040)}
    config = {"train_micro_batch_size_per_gpu": share, "zero_optimization": zero | buckets, **(config or {})}
    config["zero_allow_untested_optimizer"] = True  # for SGD
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if "resume" in options and engine.load_checkpoint(options["resume"]) == (None, None):
        return "nothing was loaded"

    data, losses = ToyLanguage(sizes["vocab_size"], sizes["sequence_length"]), []

    def take(count):
        for _ in range(count):
            first = (engine.global_steps * dist.get_world_size() + dist.get_rank()) * share
            tokens, targets = data.batch(first, share)
            loss = F.cross_entropy(engine(tokens).flatten(0, 1).float(), targets.flatten())
            engine.backward(loss)
            engine.step()
            dist.all_reduce(total := loss.detach())
            losses.append(total.item() / dist.get_world_size())

    take(steps)
    engine.save_checkpoint(folder / "checkpoint")
    take(more_steps)
    if not more_steps:
        return {"losses": losses}
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=zero["stage"] == 3):
        weights = {name: value.clone() for name, value in model.state_dict().items()}
    return {"losses": losses, "weights": weights, "sizes": sizes, "config": GPTConfig(**sizes).to_hf()}


def count(folder, zero, tag):
    """Save a bf16 layer whose weight and bias count from 0 to 17, after one step that leaves them so."""
    layer = torch.nn.Linear(5, 3)
    torch.nn.utils.vector_to_parameters(torch.arange(18.0), layer.parameters())
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": zero | {"reduce_bucket_size": 64, "allgather_bucket_size": 64},
        "zero_force_ds_cpu_optimizer": False,
    }
    engine, *_ = deepspeed.initialize(model=layer, optimizer=torch.optim.AdamW(layer.parameters(), lr=0), config=config)
    engine.backward(engine(torch.ones(1, 5, dtype=torch.bfloat16)).sum())
    engine.step()
    engine.save_checkpoint(folder / "checkpoint", tag)


def run_rank(rank, world_size, store, folder, arguments):
    # DeepSpeed reads these although the group is already there.
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
    os.environ |= {"LOCAL_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world_size)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    try:
        result = (count if "tag" in arguments else train)(folder, **arguments)
    except Exception as error:
        if rank == 0:
            (folder / "error.txt").write_text(f"{type(error).__name__}: {error}")
        raise
    if rank == 0:
        torch.save(result, folder / "result.pt")


def run(folder, world_size, **arguments):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as meeting:
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=run_rank, args=(rank, world_size, f"{meeting}/store", folder, arguments)
            )
            for rank in range(world_size)
        ]
        for rank in ranks:
            rank.start()
        ranks[0].join(600)
        for rank in ranks:
            rank.join(10)
            rank.kill()


if __name__ == "__main__":
    jobs = Path(sys.argv[1])
    for name, job in json.loads(jobs.read_text()).items():
        run(jobs.parent / name, **job)
