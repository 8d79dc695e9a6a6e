"""One script for two libraries. It runs as it is in real Megatron, and in Shardbook with its imports changed."""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import LocalNonpersistentObject, ShardedTensor
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensorFactory
from megatron.core.dist_checkpointing.optimizer import get_param_id_to_sharded_param_map, optim_state_to_sharding_state
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

DTYPES = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
ONLY_IN_TORCH_DIST = [torch.float8_e4m3fn, torch.float8_e5m2]


def counting(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def mine(whole, axis):
    return whole.chunk(dist.get_world_size(), axis)[dist.get_rank()].clone()


def swiglu(key, local):
    """In memory a rank's gate rows are followed by its up rows; on disk all gate rows come first."""
    rank, world = dist.get_rank(), dist.get_world_size()

    def build(key, data, replica_id, flattened_range):
        gate, up = data.chunk(2)
        return [
            ShardedTensor.from_rank_offsets(key, gate, (0, rank, 2 * world), replica_id=replica_id),
            ShardedTensor.from_rank_offsets(key, up, (0, world + rank, 2 * world), replica_id=replica_id),
        ]

    return ShardedTensorFactory(key, local, build, torch.cat)


def describe(backend, fill):
    """This rank's sharded state dict. `fill` turns the true values into those that the state dict starts with."""
    rank, world = dist.get_rank(), dist.get_world_size()

    def split(key, whole, axis, **options):
        return ShardedTensor.from_rank_offsets(key, fill(mine(whole, axis)), (axis, rank, world), **options)

    dtypes = DTYPES + (ONLY_IN_TORCH_DIST if backend == "torch_dist" else [])
    fc1 = torch.nn.Parameter(fill(torch.cat([mine(half, 0) for half in counting(24, 2).chunk(2)])))
    state = {
        "rows": split("model.rows", counting(12, 5), 0),
        "nested": [{"columns": split("model.columns", counting(3, 12), 1)}],
        "norm": ShardedTensor.from_rank_offsets("model.norm", fill(counting(7)), replica_id=(0, 0, rank)),
        "embedding": split("model.embedding", counting(12, 2), 0, allow_shape_mismatch=True),
        "layers": [
            ShardedTensor.from_rank_offsets(
                "model.layers", fill(mine(layer, 1)), (0, number, 2), (2, rank, world), prepend_axis_num=1
            )
            for number, layer in enumerate(counting(2, 3, 12))
        ],
        "dtypes": {str(dtype): split(str(dtype), (counting(12, 2) % 7).to(dtype), 0) for dtype in dtypes},
        "fc1": swiglu("model.fc1", fc1),
    }
    if backend == "torch_dist":
        state["scalar"] = ShardedTensor.from_rank_offsets("scalar", fill(torch.tensor(2.5)), replica_id=rank)
    adam = {"state": {0: {"exp_avg": fill(-fc1.detach())}}, "param_groups": [{"lr": 0.5, "params": [0]}]}
    optim_state_to_sharding_state(adam, get_param_id_to_sharded_param_map(state, [fc1]))
    return {"model": state, "optimizer": adam}


def save(path, backend, fully_parallel=False):
    os.makedirs(path, exist_ok=True)
    dist.barrier()
    state = describe(backend, fill=lambda values: values)
    state["rng"] = ShardedObject("rng", {"seed": 100 + dist.get_rank()}, (dist.get_world_size(),), (dist.get_rank(),))
    state["args"] = argparse.Namespace(hidden_size=12, params_dtype=torch.bfloat16)
    state["iteration"] = 7
    state["local"] = LocalNonpersistentObject("never saved")
    strategy = TorchDistSaveShardedStrategy(backend, 1) if backend == "torch_dist" else (backend, 1)
    dist_checkpointing.save(state, path, FullyParallelSaveStrategyWrapper(strategy) if fully_parallel else strategy)


def load(path, backend, saved_on):
    state = describe(backend, fill=torch.zeros_like)
    state["rng"] = ShardedObject("rng", None, (saved_on,), (dist.get_rank(),))
    state["local"] = LocalNonpersistentObject(f"rank {dist.get_rank()}")
    with torch.no_grad():
        # Some of the saved objects go unread on fewer ranks.
        return dist_checkpointing.load(state, path, validate_access_integrity=False)


def flat_slice(key, whole, cuts, fill):
    """Columns split over 2 ranks of TP, then each shard flattened and cut over 3 ranks of DP."""
    dp, tp = divmod(dist.get_rank(), 2)
    shard, span = whole.chunk(2, -1)[tp], slice(cuts[dp], cuts[dp + 1])
    data = fill(shard.flatten()[span].clone())
    return ShardedTensor.from_rank_offsets_flat(key, data, shard.shape, (whole.ndim - 1, tp, 2), flattened_range=span)


FLATTENED = {"example": ((2, 6), [0, 2, 4, 6]), "cube": ((2, 3, 4), [0, 1, 7, 12]), "vector": ((14,), [0, 5, 6, 7])}


def save_flattened(path, backend):
    os.makedirs(path, exist_ok=True)
    dist.barrier()
    state = {key: flat_slice(key, counting(*shape), cuts, torch.clone) for key, (shape, cuts) in FLATTENED.items()}
    dist_checkpointing.save(state, path, (backend, 1))


def load_flattened(path):
    state = {key: flat_slice(key, counting(*shape), cuts, torch.zeros_like) for key, (shape, cuts) in FLATTENED.items()}
    return dist_checkpointing.load(state, path)


def outcome(function, *args, **options):
    try:
        return function(*args, **options)
    except BaseException:  # DCP's CheckpointException is no Exception
        return "refused"


def corner_cases(path):
    """How the library answers unusual requests for a checkpoint that `save` wrote. Run it on one rank."""

    def ask(key, *shape, dtype=torch.float32, strict="assume_ok_unexpected", **options):
        wanted = {"x": ShardedTensor.from_rank_offsets(key, torch.full(shape, 9, dtype=dtype), **options)}
        wanted["known"] = ShardedTensor.from_rank_offsets("model.norm", torch.zeros(7))
        loaded = dist_checkpointing.load(wanted, path, strict=strict)
        if isinstance(loaded, tuple):
            return loaded[0].get("x"), *map(sorted, loaded[1:])
        return loaded.get("x")

    def fields(entry):
        return entry.key, entry.dtype, tuple(entry.global_shape), tuple(entry.local_shape), entry.data

    answers = {
        "cast": outcome(ask, "model.rows", 12, 5, dtype=torch.bfloat16),
        "other shape": outcome(ask, "model.rows", 12, 4),
        "padded": outcome(ask, "model.embedding", 16, 2, allow_shape_mismatch=True),
        "cropped": outcome(ask, "model.embedding", 8, 2, allow_shape_mismatch=True),
        "no main replica": outcome(ask, "model.rows", 12, 5, replica_id=1),
        "unknown strictness": outcome(ask, "model.rows", 12, 5, strict="sometimes"),
        "listing": {key: fields(entry) for key, entry in dist_checkpointing.load_tensors_metadata(path).items()},
        "plain": dist_checkpointing.load_plain_tensors(path),
        "common": dist_checkpointing.load_common_state_dict(path),
        "is one": [dist_checkpointing.check_is_distributed_checkpoint(each) for each in (path, os.path.dirname(path))],
    }
    for strict in ("assume_ok_unexpected", "ignore_all"):
        answers[f"absent key, {strict}"] = outcome(ask, "absent", 2, strict=strict)
    for strict in (f"{action}_{which}" for action in ("log", "raise", "return") for which in ("unexpected", "all")):
        answers[f"absent key, {strict}"] = outcome(ask, "absent", 2, strict=strict)
        answers[f"present key, {strict}"] = outcome(ask, "model.rows", 12, 5, strict=strict)
    return answers
