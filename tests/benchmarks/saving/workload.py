"""The tensors that are saved and loaded. A value depends on its global position, so any layout can be checked."""

from typing import NamedTuple

import torch


class Shard(NamedTuple):
    key: str
    data: torch.Tensor
    axis: int


def shapes(workload, gibibytes=1):
    """Large is decoder layers of Llama's proportions, about 100 MiB each. Many is 5,000 tensors of 64 x 64."""
    if workload == "many":
        return {f"tensor{number}": (64, 64) for number in range(5000)}
    hidden, ffn = 2048, 6144
    layer = {"qkv": (3 * hidden, hidden), "proj": (hidden, hidden), "fc1": (2 * ffn, hidden), "fc2": (hidden, ffn)}
    layer |= {"norm1": (hidden,), "norm2": (hidden,)}
    layers = {f"layers.{number}.{name}": shape for number in range(9 * gibibytes) for name, shape in layer.items()}
    return {"embedding": (22_528 * gibibytes, hidden)} | layers


def _bits(number, shape, axis, rank, world_size):
    ranges = [torch.arange(length) for length in shape]
    ranges[axis] = ranges[axis].chunk(world_size)[rank]
    *rows, columns = ranges
    columns = (columns * 31 + number).to(torch.int16)
    return (rows[0] * 7919).to(torch.int16)[:, None] + columns if rows else columns


def shards(shapes, axis, rank, world_size):
    """This rank's part of each tensor, cut along rows (axis 0) or columns (axis -1)."""
    return [
        Shard(key, _bits(number, shape, axis, rank, world_size).view(torch.bfloat16), axis % len(shape))
        for number, (key, shape) in enumerate(shapes.items())
    ]


def check(shards, shapes, rank, world_size):
    for number, (key, data, axis) in enumerate(shards):
        if not torch.equal(data.view(torch.int16), _bits(number, shapes[key], axis, rank, world_size)):
            raise AssertionError(f"{key} was loaded wrongly on rank {rank}")
