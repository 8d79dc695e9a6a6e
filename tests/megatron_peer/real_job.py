"""A job made of Megatron's own objects, which calls either library. Every function runs on a rank of a peer."""

import argparse
import multiprocessing
import warnings
from pathlib import Path

import cpu
import jobs
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing as theirs
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies import async_utils, filesystem_async, fully_parallel
from megatron.core.dist_checkpointing.strategies import torch as torch_strategies
from megatron.core.dist_checkpointing.validation import StrictHandling

from shardbook import dist_checkpointing as ours
from shardbook.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

LIBRARIES = {"megatron": theirs, "shardbook": ours}
GPT = {
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": 20,
    "max_position_embeddings": 32,
    "rope_theta": 10000,
}
#: What Megatron-LM 0.19 passes and 0.12 does not know.
NEWER = {"verify_integrity": True} if cpu.VERSION >= (0, 19) else {}


def _fork_megatrons_helper():
    """Left to itself, Megatron's first save spends seconds on starting a new interpreter."""
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()


def _state(model, step):
    return {
        "model": jobs.sharded_state_dict(model),
        "loader": ShardedObject("loader", {"next": step}, (1,), (0,), replica_id=dist.get_rank()),
        "local": LocalNonpersistentObject(f"local {step}"),
        "args": argparse.Namespace(rank=dist.get_rank()),
        "iteration": step,
    }


def _weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def _without_rank(common):
    return {key: value for key, value in common.items() if key != "args"}


def save_gpt(folder, tp):
    """Save a random GPTModel with each library, into a folder of its name. Returns this rank's weights."""
    _fork_megatrons_helper()
    model = jobs.build_gpt(GPT, tp, dtype=torch.bfloat16)
    for number, (name, weight) in enumerate(model.named_parameters()):
        torch.manual_seed(number * tp + (0 if "norm" in name else dist.get_rank()))
        weight.data.normal_()
    newer = NEWER and {**NEWER, "async_strategy": "mcore", "content_metadata": {"chained_optim_avoid_prefix": True}}
    for name, library in LIBRARIES.items():
        Path(folder, name).mkdir(exist_ok=True)
        strategy = torch_strategies.TorchDistSaveShardedStrategy("torch_dist", 1, thread_count=2)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The common state differs")
            library.save(
                _state(model, 7),
                f"{folder}/{name}",
                fully_parallel.FullyParallelSaveStrategyWrapper(strategy, None, True),
                async_sharded_save=False,
                validate_access_integrity=True,
                preprocess_common_before_consistancy_check=_without_rank,
                **newer,
            )
    return _weights(model)


def load_gpt(folder, tp, pairs):
    """For each (writer, reader): this rank's weights, and the rest of the loaded state."""
    model, results = jobs.build_gpt(GPT, tp, dtype=torch.bfloat16), {}
    torch.serialization.add_safe_globals([argparse.Namespace])
    for writer, reader in pairs:
        for weight in model.parameters():
            weight.data.fill_(torch.nan)
        strategy = torch_strategies.TorchDistLoadShardedStrategy()
        if reader == "shardbook":  # Megatron's own exchange needs CUDA
            strategy = fully_parallel.FullyParallelLoadStrategyWrapper(strategy, None, exchange_algo="broadcast")
        loaded = LIBRARIES[reader].load(
            _state(model, 0),
            f"{folder}/{writer}",
            strategy,
            validate_access_integrity=True,
            strict=StrictHandling.RAISE_ALL,
            **NEWER,
        )
        model.load_state_dict(loaded["model"])
        results[writer, reader] = _weights(model), [loaded[key] for key in ("loader", "local", "iteration")]
    return results


def save_through_queue(path, library, queue):
    """Save a row for each rank asynchronously, then change it. Returns what finalizing saw, and the warnings."""
    _fork_megatrons_helper()
    Path(path).mkdir(exist_ok=True)
    row, finalized = torch.full((1, 3), dist.get_rank() + 1.0), []
    state = {"w": ShardedTensor.from_rank_offsets("w", row, (0, dist.get_rank(), dist.get_world_size()))}
    request = LIBRARIES[library].save(state, path, async_sharded_save=True, async_strategy="mcore")
    request.add_finalize_fn(lambda: finalized.append(theirs.check_is_distributed_checkpoint(path)))
    calls = {"shardbook": AsyncCallsQueue, "megatron": async_utils.AsyncCallsQueue}[queue]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calls.schedule_async_request(request)
        if library == "shardbook":  # on a CPU, Megatron's copy to the host is the tensor itself
            row.zero_()
        calls.maybe_finalize_async_calls(True, no_dist=False)
        calls.close()
    return finalized, [str(each.message) for each in caught if "Training waited" in str(each.message)]
