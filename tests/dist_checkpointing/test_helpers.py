"""The helpers that Megatron's own code imports from the package."""

import numpy as np
import pytest
import torch

from shardbook import CheckpointError
from shardbook.dist_checkpointing import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
    dict_utils,
    utils,
)
from shardbook.dist_checkpointing.mapping import apply_factory_merges

FACTORY = ShardedTensorFactory("f", torch.ones(1), lambda *_: {}, sum)
STATE = {
    "tensor": ShardedTensor.from_rank_offsets("t", torch.ones(1)),
    "factory": FACTORY,
    "object": ShardedObject("o", 1, (1,), (0,)),
    "local": LocalNonpersistentObject(1),
    "plain": 1,
}


@pytest.mark.parametrize(
    ("extract", "keys"),
    [
        (utils.extract_sharded_tensors, ["tensor"]),
        (utils.extract_sharded_tensors_and_factories, ["tensor", "factory"]),
        (utils.extract_sharded_tensors_or_nonpersistent, ["tensor", "factory", "local"]),
        (utils.extract_sharded_base, ["tensor", "factory", "object"]),
        (utils.extract_nonpersistent, ["local"]),
    ],
)
def test_extracting(extract, keys):
    taken, rest = extract({"nested": STATE})
    assert list(taken["nested"]) == keys
    assert list(rest["nested"]) == [key for key in STATE if key not in keys]


def test_diff():
    def tree(last):
        values = torch.tensor([1, last])
        return {"t": values, "n": values.numpy(), "w": ShardedTensor.from_rank_offsets("w", values), "l": [(1, last)]}

    assert dict_utils.diff(tree(2), tree(2)) == ([], [], [])
    assert dict_utils.diff(tree(2) | {"a": 1}, tree(3) | {"b": 1}) == (
        [("a",)],
        [("b",)],
        [
            (("t",), torch.Tensor, torch.Tensor),
            (("n",), np.ndarray, np.ndarray),
            (("w",), torch.Tensor, torch.Tensor),
            (("l", 0, 1), int, int),
        ],
    )


def test_leaves_with_their_containers():
    tree = {"a": [5, {"b": 6}]}
    assert list(dict_utils.nested_items_iter(tree)) == [(tree["a"], 0, 5), ({"b": 6}, "b", 6)]


def test_merging_factories():
    assert apply_factory_merges({"a": [[1, 2]]}, {"a": [FACTORY]}) == {"a": [3]}
    with pytest.raises(CheckpointError, match="factory at 'a.0'"):
        apply_factory_merges({"a": []}, {"a": [FACTORY]})


def test_an_old_expert_s_object_can_be_listed():
    assert ShardedObject.empty_from_unique_key("expert/shard_0.3_2").global_offset == (0, 3)
