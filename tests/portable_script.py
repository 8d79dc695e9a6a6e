"""Runs megatron_peer/portable.py in either library, and says what it should give."""

import argparse
import re

import torch

import shardbook
from corpus import same_bits
from real_megatron import PEER_CODE, megatron

SOURCE = (PEER_CODE / "portable.py").read_text()
OUR_SOURCE = re.sub(r"^from megatron\.core\b", "from shardbook", SOURCE, flags=re.MULTILINE)


def run(library, name, world_size, path, *args):
    """Call a function of the script on real ranks of "shardbook", "megatron019" or "megatron012"."""
    if library == "shardbook":
        return shardbook.launch(_call, world_size, OUR_SOURCE, name, str(path), *args)
    return megatron(library).run(_call, world_size, SOURCE, name, str(path), *args)


def _call(source, name, *args):
    namespace = {"__name__": "portable"}
    exec(compile(source, "portable.py", "exec"), namespace)
    return namespace[name](*args)


def counting(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def same(first, second):
    """Whether two nests of dicts, lists and tensors hold the same bits."""
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor) and same_bits(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and type(first) is type(second):
        return len(first) == len(second) and all(map(same, first, second))
    return first == second


def check_loaded(results, backend):
    """Compare what the script's `load` returned on each rank with values worked out here."""
    for rank, loaded in enumerate(results):
        part = slice(rank * 12 // len(results), (rank + 1) * 12 // len(results))
        fc1 = torch.cat([counting(24, 2)[:12][part], counting(24, 2)[12:][part]])
        dtypes = "float64 float16 bfloat16 int64 int32 int8 uint8 bool"
        dtypes += " float8_e4m3fn float8_e5m2" if backend == "torch_dist" else ""
        model = {
            "rows": counting(12, 5)[part],
            "nested": [{"columns": counting(3, 12)[:, part]}],
            "norm": counting(7),
            "embedding": counting(12, 2)[part],
            "layers": list(counting(2, 3, 12)[..., part]),
            "dtypes": {
                f"torch.{name}": (counting(12, 2) % 7)[part].to(getattr(torch, name)) for name in dtypes.split()
            },
            "fc1": fc1,
            **({"scalar": torch.tensor(2.5)} if backend == "torch_dist" else {}),
        }
        expected = {
            "model": model,
            "optimizer": {"state": {0: {"exp_avg": -fc1}}, "param_groups": [{"lr": 0.5, "params": [0]}]},
            "rng": {"seed": 100 + rank},
            "args": argparse.Namespace(hidden_size=12, params_dtype=torch.bfloat16),
            "iteration": 7,
            "local": f"rank {rank}",
        }
        assert loaded.keys() == expected.keys()
        for key in expected:
            assert same(loaded[key], expected[key]), f"{key} on rank {rank}: {loaded[key]}"


#: What the script's `save_flattened` stores.
UNFLATTENED = {"example": counting(2, 6), "cube": counting(2, 3, 4), "vector": counting(14)}
