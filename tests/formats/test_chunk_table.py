"""The table after a large index: a load that uses it gets what the pickle says, and other readers never see it."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import shardbook
from damage import flip
from shardbook import CheckpointError
from shardbook import dist_checkpointing as dc
from shardbook.dist_checkpointing import ShardedObject, ShardedTensor
from shardbook.formats.distributed import chunk_table, dcp_metadata, torch_dist
from shardbook.geometry import Box
from shardbook.storage.location import locate
from shardbook.tensors.tiling import Tiling

WHOLE = torch.arange(40.0 * 12).reshape(40, 12)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """`WHOLE` in 120 chunks, with a scalar, an empty tensor and an object."""
    monkeypatch.setattr(chunk_table, "_FEWEST_CHUNKS", 100)
    state = {
        f"{row} {part}": ShardedTensor.from_rank_offsets("w", values, (0, row, 40), (1, part, 3))
        for row in range(40)
        for part, values in enumerate(WHOLE[row : row + 1].chunk(3, 1))
    }
    state |= {key: ShardedTensor.from_rank_offsets(key, torch.ones(shape)) for key, shape in (("s", ()), ("e", (0, 2)))}
    dc.save(state | {"o": ShardedObject("o", "mine", (1,), (0,))}, tmp_path / "saved")
    return tmp_path / "saved"


def load_corner(path, **options):
    corner = ShardedTensor.from_rank_offsets("w", torch.zeros(2, 6), (0, 19, 20), (1, 1, 2))
    return dc.load({"w": corner}, path, validate_access_integrity=False, **options)["w"]


def test_it_says_what_the_pickle_says(saved):
    file = locate(saved / ".metadata").file()
    table, pickled = chunk_table.decode(file), dcp_metadata.decode(file.read_bytes(), file)
    assert {key: (*entry[:2], list(entry[2])) for key, entry in table.tensors.items()} == pickled.tensors
    assert table.objects == pickled.objects


def test_a_rank_opens_only_its_chunks_and_never_the_pickle(saved, monkeypatch):
    opened, item = [], torch_dist.Item
    monkeypatch.setattr(torch_dist, "Item", lambda *fields: opened.append(fields) or item(*fields))
    monkeypatch.setattr(dcp_metadata, "decode", pytest.fail)
    assert torch.equal(load_corner(saved), WHOLE[38:, 6:])
    assert len(opened) == 4
    assert dc.load({"o": ShardedObject("o", None, (1,), (0,))}, saved) == {"o": "mine"}
    loaded = dc.load_plain_tensors(saved)
    assert torch.equal(loaded["w"], WHOLE) and loaded["s"] == 1 and loaded["e"].shape == (0, 2)


def test_padding_that_is_not_stored(saved):
    def rows(part):
        shard = ShardedTensor.from_rank_offsets("w", torch.ones(16, 12), (0, part, 4), allow_shape_mismatch=True)
        return dc.load({"w": shard}, saved, validate_access_integrity=False)["w"]

    assert torch.equal(torch.cat([rows(part) for part in range(4)]), torch.cat([WHOLE, torch.zeros(24, 12)]))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_pytorch_and_the_tools_pass_over_it(saved):
    dcp.load(state := {"w": torch.zeros(40, 12)}, checkpoint_id=saved)
    assert torch.equal(state["w"], WHOLE)
    assert shardbook.verify(saved).ok


@pytest.mark.parametrize("from_end", [1, 20, 30, 40, 400, 4000])
def test_a_flipped_bit_in_the_index_is_refused(from_end, saved):
    flip(saved / ".metadata", (saved / ".metadata").stat().st_size - from_end)
    with pytest.raises(CheckpointError, match="corrupt|damaged"):
        load_corner(saved)


def test_a_gap_is_refused_by_the_rank_that_it_concerns(saved):
    metadata = pickle.loads((saved / ".metadata").read_bytes())
    del metadata.state_dict_metadata["w"].chunks[-1]
    (saved / ".metadata").write_bytes(pickle.dumps(metadata))
    (saved / "shardbook.json").unlink()
    with pytest.raises(CheckpointError, match="is not stored"):
        load_corner(saved)


corners = st.tuples(st.integers(0, 40), st.integers(0, 40))


@given(corners, corners)
def test_the_search_finds_what_looking_at_every_box_finds(offset, shape):
    boxes = tuple(Box((row, column), (1, 2)) for row in range(36) for column in range(0, 36, 2))
    wanted = Box(offset, shape)
    found = [tile for tile, _, _ in Tiling.of((36, 36), boxes).overlaps(wanted)]
    assert found == [number for number, box in enumerate(boxes) if box.intersect(wanted)]
