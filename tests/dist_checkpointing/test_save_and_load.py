"""The entry points: what they accept, what they return and what they refuse."""

import argparse
import enum
import json
import logging
import os

import pytest
import torch
import torch.distributed as dist

import shardbook
from shardbook import CheckpointError
from shardbook import dist_checkpointing as dc
from shardbook.dist_checkpointing import LocalNonpersistentObject, ShardedObject, ShardedTensor
from shardbook.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from shardbook.dist_checkpointing.optimizer import get_param_id_to_sharded_param_map, optim_state_to_sharding_state
from shardbook.dist_checkpointing.strategies.base import LoadShardedStrategy, SaveShardedStrategy
from shardbook.dist_checkpointing.strategies.zarr import ZarrLoadShardedStrategy
from shardbook.dist_checkpointing.utils import add_prefix_for_sharding, replace_prefix_for_sharding
from shardbook.errors import CheckpointWarning


def whole(key, *values):
    return ShardedTensor.from_rank_offsets(key, torch.tensor(values))


def refusal(call, *args, **kwargs):
    with pytest.raises(CheckpointError) as caught:
        call(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_every_kind_of_leaf_comes_back_in_its_place(tmp_path, backend):
    def state(x):
        return {
            "model": {"layers": [{"w": whole("layer0", x), "name": f"n{x}"}, {"w": whole("layer1", x, x)}]},
            "mixed": [whole("first", x), x, ShardedObject("cell", {"x": x}, (1,), (0,)), "last"],
            "none": ShardedObject("none", None, (1,), (0,)),
            "local": LocalNonpersistentObject(x),
            "empty": {},
            7: (x, x),
        }

    dc.save(state(1) | {"args": argparse.Namespace(lr=0.1)}, tmp_path / "new" / "folder", (backend, 1))
    wanted = state(0)
    loaded = dc.load(wanted, str(tmp_path / "new" / "folder"))
    assert dict_list_map_outplace(lambda leaf: leaf.tolist() if torch.is_tensor(leaf) else leaf, loaded) == {
        "model": {"layers": [{"w": [1], "name": "n1"}, {"w": [1, 1]}]},
        "mixed": [[1], 1, {"x": 1}, "last"],
        "none": None,
        "local": 0,
        "empty": {},
        7: (1, 1),
        "args": argparse.Namespace(lr=0.1),
    }
    assert wanted["mixed"][0].data.tolist() == [1]
    assert "local" not in dc.load_common_state_dict(tmp_path / "new" / "folder")


def test_listing_and_plain_loading(tmp_path):
    assert not dc.check_is_distributed_checkpoint(tmp_path)
    dc.save({"a": whole("stored.a", 1.0, 2.0), "step": 3}, tmp_path, content_metadata={"flag": True})
    assert dc.check_is_distributed_checkpoint(tmp_path)
    (listed,) = dc.load_tensors_metadata(tmp_path).values()
    assert (listed.key, listed.global_shape, listed.dtype, listed.data) == ("stored.a", (2,), torch.float32, None)
    plain = dc.load_plain_tensors(tmp_path)
    assert (plain["stored.a"].tolist(), plain["step"]) == ([1, 2], 3)
    assert dc.load_content_metadata(tmp_path) == {"flag": True}


def test_strict(tmp_path, caplog):
    dc.save({"a": whole("a", 1), "b": whole("model.b", 2)}, tmp_path)
    wanted = {"a": whole("a", 0), "b": whole("b", 0)}
    assert "'b' is not in the checkpoint. The closest stored keys: model.b." in refusal(dc.load, wanted, tmp_path)
    assert "not in the checkpoint: b." in refusal(dc.load, wanted, tmp_path, strict="raise_unexpected")
    assert "by no rank: model.b." in refusal(dc.load, {"a": wanted["a"]}, tmp_path, strict="raise_all")
    assert "ignore_all" in refusal(dc.load, wanted, tmp_path, strict=True)
    assert dc.load(wanted, tmp_path, strict="return_all") == ({"a": 1}, {"model.b"}, {"b"})
    assert dc.load(wanted, tmp_path, strict="return_unexpected") == ({"a": 1}, set(), {"b"})
    with caplog.at_level(logging.WARNING):
        assert dc.load(wanted, tmp_path, strict="ignore_all") == {"a": 1}
        assert not caplog.text
        assert dc.load(wanted, tmp_path, strict="log_all") == {"a": 1}
    assert "model.b" in caplog.text


def test_bad_layouts_raise_on_every_rank_and_write_nothing(tmp_path):
    def attempts():
        rank, data = dist.get_rank(), torch.zeros(2)
        make = ShardedTensor.from_rank_offsets
        dc.save({"w": make("w", data, (0, rank, 2))}, tmp_path / "good")  # a remembered plan must not excuse the rest
        states = [
            make("w", data, (0, 2 * rank, 3)),
            make("w", data),
            make("w", data, (0, rank, 2 + rank)),
            make("w", data.to([torch.float32, torch.float16][rank]), (0, rank, 2)),
            ShardedObject("o", 1, (3,), (rank,)),
            ShardedObject("o", (lambda: 0) if rank else 1, (2,), (rank,)),
        ]
        messages = [refusal(dc.save, {"w": state}, tmp_path / "bad") for state in states]
        messages.append(refusal(dc.save, {}, tmp_path / f"bad{rank}"))
        return [*messages, refusal(dc.load, {"w": make(["w", "v"][rank], torch.zeros(4))}, tmp_path / "good")]

    first, second = shardbook.launch(attempts, 2, timeout=120)
    assert first == second
    expected = [
        "Gap in 'w': no main replica holds the region [2:4]",
        "Overlap in 'w': the region [0:2] has a main replica on each of ranks 0, 1",
        "(4,) of torch.float32 on rank 0, but (6,) of torch.float32 on rank 1",
        "torch.float16 on rank 1",
        "Gap in 'o'",
        "On rank 1: The state holds something that cannot be pickled",
        "must save to one folder",
        "On rank 1: 'v' is not in the checkpoint",
    ]
    for phrase, message in zip(expected, first, strict=True):
        assert phrase in message
    assert os.listdir(tmp_path) == ["good"]


def test_overwriting_needs_asking_and_leaves_nothing_of_the_old(tmp_path):
    dc.save({"a": whole("a", 1)}, tmp_path / "c", ("zarr", 1))
    assert "overwrite=True" in refusal(dc.save, {"b": whole("b", 2)}, tmp_path / "c")
    dc.save({"b": whole("b", 2)}, tmp_path / "c", overwrite=True)
    assert dc.load_plain_tensors(tmp_path / "c") == {"b": 2}
    assert os.listdir(tmp_path) == ["c"]
    assert not (tmp_path / "c" / "a").exists()


def test_other_files_in_the_folder_survive_a_first_save(tmp_path):
    (tmp_path / "train.log").write_text("kept")
    dc.save({"a": whole("a", 1)}, tmp_path, overwrite=True)
    assert (tmp_path / "train.log").read_text() == "kept"
    assert dc.load_plain_tensors(tmp_path) == {"a": 1}


def test_unknown_and_mismatched_backends(tmp_path):
    assert "('zarr', 1)" in refusal(dc.save, {}, tmp_path, ("hdf5", 1))
    assert "version 2" in refusal(dc.save, {}, tmp_path, ("zarr", 2))
    assert "not a distributed checkpoint" in refusal(dc.load, {}, tmp_path)
    dc.save({"a": whole("a", 1)}, tmp_path)
    assert "not 'torch_dist'" in refusal(dc.load, {}, tmp_path, ZarrLoadShardedStrategy())
    (tmp_path / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 9}))
    assert "version 9" in refusal(dc.load, {}, tmp_path)
    (tmp_path / "metadata.json").unlink()
    assert "unfinished" in refusal(dc.load, {}, tmp_path)


def test_a_strategy_of_ones_own(tmp_path):
    class SaveJson(SaveShardedStrategy):
        def save(self, shards, folder):
            (folder / "t.json").write_text(json.dumps({each.key: each.data.tolist() for each in nested_values(shards)}))

    class LoadJson(LoadShardedStrategy):
        def load(self, shards, folder):
            stored = json.loads((folder / "t.json").read_text())
            return dict_list_map_outplace(lambda shard: stored[shard.key], shards)

    state = {"x": [whole("a", 1, 2)], "o": ShardedObject("o", "value", (1,), (0,))}
    assert "asynchronously" in refusal(dc.save, state, tmp_path, SaveJson("json", 1), async_sharded_save=True)
    dc.save(state, tmp_path, SaveJson("json", 1))
    assert "'json'" in refusal(dc.load, state, tmp_path)
    assert dc.load(state, tmp_path, LoadJson()) == {"x": [[1, 2]], "o": "value"}


class Colour(enum.Enum):
    RED = 1


def test_foreign_classes_are_inert_until_allowed_and_survive_saving_again(tmp_path):
    torch.save({"colour": Colour.RED}, tmp_path / "common.pt")
    dc.save({}, tmp_path / "first")
    os.replace(tmp_path / "common.pt", tmp_path / "first" / "common.pt")
    with pytest.warns(CheckpointWarning, match="Colour.*add_safe_globals"):
        loaded = dc.load({}, tmp_path / "first")
    assert loaded["colour"].args == (1,)
    dc.save(loaded, tmp_path / "second")
    with torch.serialization.safe_globals([Colour]):
        assert dc.load({}, tmp_path / "second") == {"colour": Colour.RED}


@pytest.mark.parametrize("axis", [0, 1])
def test_a_flipped_bit_is_caught_though_no_rank_wants_the_whole_chunk(tmp_path, axis):
    full = torch.arange(8 * 1024, dtype=torch.float32).view(8, 1024)
    dc.save({"w": ShardedTensor.from_rank_offsets("w", full)}, tmp_path)
    path = tmp_path / "__0_0.distcp"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)

    def load():
        rank = dist.get_rank()
        half = torch.empty_like(full.chunk(2, axis)[0])
        wanted = {"w": ShardedTensor.from_rank_offsets("w", half, (axis, rank % 2, 2), replica_id=rank // 2)}
        wrong = (dc.load(wanted, tmp_path, verify_integrity=False)["w"] != full.chunk(2, axis)[rank % 2]).sum().item()
        return wrong, refusal(dc.load, wanted, tmp_path)

    wrong, messages = zip(*shardbook.launch(load, 4), strict=True)
    assert sum(wrong) == 2
    assert all("__0_0.distcp is corrupt: the data of 'w'" in message for message in messages)


def test_each_byte_is_hashed_once_across_the_ranks(tmp_path):
    full = torch.ones(64, 1024)
    dc.save({"w": ShardedTensor.from_rank_offsets("w", full)}, tmp_path)

    def hashed_bytes():
        from shardbook.storage import record

        counts, real, rank = [], record.crc32, dist.get_rank()
        record.crc32 = lambda data, crc: counts.append(len(data)) or real(data, crc)
        for axis in (0, 1):
            half = torch.empty_like(full.chunk(2, axis)[0])
            dc.load(
                {"w": ShardedTensor.from_rank_offsets("w", half, (axis, rank % 2, 2), replica_id=rank // 2)}, tmp_path
            )
        return sum(counts)

    assert sum(shardbook.launch(hashed_bytes, 4)) == pytest.approx(2 * full.nbytes, rel=0.02)


def test_optimizer_mistakes_say_what_to_do():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Optimizer(model.parameters(), {})
    optimizer.state[model.weight] = {"step": torch.tensor(1.0), "exp_avg": torch.ones(2, 2, dtype=torch.float64)}

    def mapping(keep_vars):
        weights = model.state_dict(keep_vars=keep_vars).items()
        sharded = {key: ShardedTensor.from_rank_offsets(key, weight) for key, weight in weights}
        return get_param_id_to_sharded_param_map(sharded, model.parameters())

    assert "keep_vars=True" in refusal(mapping, keep_vars=False)
    assert "exclude_keys=('step',)" in refusal(optim_state_to_sharding_state, optimizer.state_dict(), mapping(True))
    optim_state_to_sharding_state(state := optimizer.state_dict(), mapping(True), exclude_keys=("step",))
    (moment,) = state["state"][0].values()
    assert (moment.key, moment.dtype) == ("optimizer.state.exp_avg.weight", torch.float64)
    assert "step" in optimizer.state[model.weight]


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: ShardedTensor.from_rank_offsets("w", torch.ones(2), (0, 2, 2)), "not a valid"),
        (lambda: ShardedTensor.from_rank_offsets("w", torch.ones(2), (1, 0, 2)), "not a valid"),
        (lambda: ShardedTensor("w", None, torch.int8, (2,), (3,), (2,), None), "does not fit"),
        (lambda: ShardedTensor("w", torch.ones(2), torch.int8, (2,), (2,), (0,), None), "found (2,) and torch.float32"),
        (
            lambda: ShardedTensor.from_rank_offsets_flat("w", torch.ones(3), (2,), flattened_range=slice(0, 3)),
            "not a range",
        ),
        (lambda: ShardedObject("a/b", 0, (1,), (0,)), "no slash"),
        (lambda: ShardedObject("a", 0, (1,), (1,)), "no cell"),
    ],
)
def test_contradictory_wrappers(make, phrase):
    assert phrase in refusal(make)


def test_key_prefixes():
    state = {"x": [tied := whole("w", 1)], "y": tied}
    add_prefix_for_sharding(state, "model.")
    replace_prefix_for_sharding(state, "model.", "module.")
    assert tied.key == "module.w"
    assert "'model.'" in refusal(replace_prefix_for_sharding, state, "model.", "")
