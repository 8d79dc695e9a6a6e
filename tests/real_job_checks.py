"""What both Megatron releases' tests ask of megatron_peer/real_job.py, and what it should give."""

import torch

from corpus import same_bits
from real_megatron import megatron
from shardbook import dist_checkpointing
from shardbook.formats.distributed import chunk_table
from shardbook.storage.location import locate

#: (writer, reader)
BOTH_WAYS = [("shardbook", "megatron"), ("megatron", "shardbook")]


def run(peer, name, world_size, *args):
    return megatron(peer).run_with_shardbook(_call, world_size, name, *args)


def _call(name, *args):
    import real_job

    return getattr(real_job, name)(*args)


def joined(weights_by_rank):
    """The weights of a whole GPTModel from those of its tensor-parallel ranks, worked out without either library."""
    whole = {}
    for name in weights_by_rank[0]:
        parts = [weights[name] for weights in weights_by_rank]
        if "norm" in name:
            whole[name] = parts[0]
        elif "linear_fc1" in name:  # each rank has its gate rows, then its up rows
            whole[name] = torch.cat([part.chunk(2)[half] for half in range(2) for part in parts])
        else:
            whole[name] = torch.cat(parts, 1 if "linear_proj" in name or "linear_fc2" in name else 0)
    return whole


def check_gpt_passes_both_ways(peer, folder, save_tp, load_tp):
    saved = joined(run(peer, "save_gpt", save_tp, str(folder), save_tp))
    assert saved["decoder.layers.1.mlp.linear_fc1.weight"].shape == (24, 16)
    results = run(peer, "load_gpt", load_tp, str(folder), load_tp, BOTH_WAYS)
    for pair in BOTH_WAYS:
        loaded = joined([result[pair][0] for result in results])
        assert [name for name in saved if not same_bits(loaded[name], saved[name])] == [], pair
        assert [result[pair][1] for result in results] == [[{"next": 7}, "local 0", 7]] * load_tp


def check_an_index_with_a_table_loads(peer, path):
    whole = torch.arange(4096.0 * 2).reshape(4096, 2)
    wrap = dist_checkpointing.ShardedTensor.from_rank_offsets
    dist_checkpointing.save({row: wrap("w", whole[row : row + 1], (0, row, 4096)) for row in range(4096)}, path)
    assert chunk_table.decode(locate(path / ".metadata").file())
    assert same_bits(megatron(peer).load(path).tensors["w"], whole)
