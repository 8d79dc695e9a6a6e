import argparse
import collections
import datetime
import fractions
import io
import os
import pathlib
import pickle

import numpy as np
import pytest
import torch

import shardbook
from shardbook import dist_checkpointing as dc
from shardbook.errors import CheckpointError
from shardbook.formats.distributed import dcp_metadata
from shardbook.formats.torchfile.loading import torch_load
from shardbook.formats.torchfile.saving import torch_bytes
from shardbook.storage.location import MemoryFile
from shardbook.storage.unpickle import Placeholder, Unpickler, foreign_names


def loads(data):
    return Unpickler(io.BytesIO(data), "file").load()


class Calls:
    def __init__(self, function, *args):
        self.recipe = function, args

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_plain_data_comes_back_real(protocol):
    value = [
        *(2**80, 1j, b"\xff", b"", bytearray(b"a"), {1}, frozenset({2}), range(3), slice(1, None), int),
        *(collections.OrderedDict(a=1), collections.defaultdict(list, a=[1]), collections.deque([1], 3)),
        *(argparse.Namespace(a=(1, 2)), pathlib.Path("/a/b"), datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)),
        *(torch.bfloat16, torch.Size([2]), torch.device("cuda", 1), np.float32(1.5), np.dtype(">i4")),
    ]
    loaded = loads(pickle.dumps(value, protocol))
    assert loaded == value
    assert list(map(type, loaded)) == list(map(type, value))
    for array in (np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">i2"), np.zeros((0, 2))):
        assert np.array_equal(loads(pickle.dumps(array, protocol)), array)


@pytest.mark.parametrize("victim", [".metadata", "common.pt"])
@pytest.mark.parametrize("padding", [0, 100_000])
def test_a_pickle_that_would_create_a_file_creates_none(tmp_path, victim, padding, recwarn):
    trap = {
        "a": Calls(os.mkdir, str(tmp_path / "made")),
        "b": Calls(open, str(tmp_path / "made"), "w"),
        "c": " " * padding,
    }
    dc.save({}, folder := tmp_path / "c")
    (folder / "shardbook.json").unlink()
    if victim == "common.pt":
        torch.save(trap, folder / victim)
        assert "posix.mkdir" in foreign_names(shardbook.open(folder).common)
        assert dc.load({}, folder)["a"].args == (str(tmp_path / "made"),)
    else:
        (folder / victim).write_bytes(pickle.dumps(trap, 4))
        for attempt in (shardbook.open, dc.load_plain_tensors):
            with pytest.raises(CheckpointError, match=r"posix\.mkdir"):
                attempt(folder)
    assert not (tmp_path / "made").exists()


def test_placeholders_are_saved_back_as_the_objects_they_stand_for():
    loop = argparse.ArgumentTypeError("text")
    loop.itself = loop
    value = [fractions.Fraction(1, 3), loop, collections.UserList([1]), fractions.Fraction, np.array(["a", 1], object)]
    torch.save(value, stream := io.BytesIO())
    inert = torch_load(MemoryFile("file", stream.getvalue()))
    assert all(isinstance(each, Placeholder) for each in inert)
    assert inert[2].data == [1]
    third, error, *rest, array = torch.load(io.BytesIO(torch_bytes(inert)), weights_only=False)
    assert (third, error.args, rest, array.tolist()) == (value[0], ("text",), value[2:4], ["a", 1])
    assert error.itself is error


def test_known_classes_cannot_be_misused():
    assert isinstance(loads(pickle.dumps(Calls(bytearray, 1 << 40))), Placeholder)
    assert isinstance(loads(pickle.dumps(Calls(list, range(1 << 40)))), Placeholder)
    with pytest.raises(pickle.UnpicklingError, match="sets the state of a type"):
        loads(b"\x80\x02cargparse\nNamespace\nN}X\x01\x00\x00\x00aK\x01s\x86b.")


@pytest.mark.parametrize(
    "bomb",
    [
        b"]" * 300 + b"a" * 299,
        b"})" + b"\x85" * 100_000 + b"Ns",
        b"})" + b"2\x86" * 64 + b"Ns",
        b"cbuiltins\ntuple\nq\x000" + b"h\x00]" * 300 + b")" + b"a\x85\x81" * 300 + b"0N",
    ],
    ids=["deep list", "deep key", "exponential key", "deep tuple made as an object"],
)
def test_bombs_are_refused(bomb):
    with pytest.raises(CheckpointError, match="past the limit"):
        loads(b"\x80\x02" + bomb + b".")


@pytest.mark.parametrize("bomb", [b"Nr\xff\xff\xff\x7f", b"})" + b"\x85" * 100_000 + b"Ns", b"\x8e" + b"\x7f" * 8])
def test_bombs_in_large_metadata_are_refused(bomb):
    with pytest.raises(CheckpointError, match="damaged"):
        dcp_metadata.decode(b"\x80\x04" + b"N0" * 20_000 + bomb + b".", "file")
