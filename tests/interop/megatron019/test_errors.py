"""The messages of megatron-core 0.19.2 that the error page quotes. Those about optimizers are in test_migration.py."""

import fractions

import pytest
import torch

from corpus import case
from error_page import quoted
from real_megatron import megatron
from shardbook import dist_checkpointing


def ask(path, key="w", length=4):
    import torch
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    if key.endswith("_extra_state"):
        wanted = ShardedObject(key, None, (1,), (0,))
    else:
        wanted = ShardedTensor.from_rank_offsets(key, torch.zeros(length))
    dist_checkpointing.load({"wanted": wanted}, str(path))


def save(path, **common):
    dist_checkpointing.save(
        {"w": dist_checkpointing.ShardedTensor.from_rank_offsets("w", torch.ones(4))} | common, path
    )
    return path


@pytest.mark.parametrize(
    ("heading", "name"),
    [("No .metadata", "mcore012_zarr_mixed"), ("Not a distributed checkpoint", "torch213_dcp_fsdp2_uneven")],
)
def test_other_formats(heading, name):
    with quoted(heading):
        megatron().run(ask, 1, case("megatron", name) / "checkpoint")


@pytest.mark.parametrize(
    ("heading", "ranks", "arguments"),
    [
        ("From model not in state dict", 1, ["model.w"]),
        ("Missing _extra_state", 1, ["linear._extra_state"]),
        ("Global shape mismatch", 1, ["w", 8]),
        ("Invalid access pattern", 2, []),
    ],
)
def test_wrong_requests(tmp_path, heading, ranks, arguments):
    with quoted(heading):
        megatron().run(ask, ranks, save(tmp_path), *arguments)


def test_a_class_that_is_not_listed(tmp_path):
    with quoted("Weights only load failed in common.pt"):
        megatron().run(ask, 1, save(tmp_path, half=fractions.Fraction(1, 2)))
