"""Work grows no faster than the job, and a limit is refused before its cost is paid. Work is counted, never timed."""

import io
import json
import os
import pickle
import sys
import tracemalloc
import zipfile

import pytest
import torch

import shardbook
from benchmarks.bench_growth import write_model
from damage import find, flip, write
from shardbook import CheckpointError, limits
from shardbook import dist_checkpointing as dc
from shardbook.dist_checkpointing import ShardedObject, ShardedTensor
from shardbook.formats.torchfile import loading
from shardbook.models import weights
from shardbook.storage.local import LocalFile
from shardbook.storage.unpickle import Unpickler
from shardbook.tensors.tiling import BoxTree

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")


def calls(work):
    """How many functions `work` calls in this thread."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def refused(work, message):
    def run():
        with pytest.raises(CheckpointError, match=message):
            work()

    return run


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.fixture
def reads(monkeypatch):
    """The length of each read from a local file."""
    lengths, read_into = [], LocalFile.read_into

    def noting(file, offset, buffer):
        lengths.append(len(buffer))
        read_into(file, offset, buffer)

    monkeypatch.setattr(LocalFile, "read_into", noting)
    return lengths


class WithState:
    def __init__(self, number):
        self.number = number


class WithArguments(WithState):
    def __reduce__(self):
        return WithArguments, (self.number,)


def loads(data):
    return Unpickler(io.BytesIO(data), "file").load()


@pytest.mark.parametrize(
    "key",
    [
        WithState,
        WithArguments,
        lambda n: WithArguments([n]),
        lambda n: WithArguments({"n": n}),
        lambda n: WithArguments((((((n,),),),),)),
        lambda n: (WithState(n), 0),
    ],
    ids=["state", "argument", "list", "dict", "deep tuple", "in a tuple"],
)
def test_keys_of_a_foreign_class(key):
    small, large = (pickle.dumps({key(n): n for n in range(count)}) for count in (50, 500))
    assert calls(lambda: loads(large)) < 12 * calls(lambda: loads(small))
    table = loads(large)
    assert [table[each] for each in table] == list(range(500))


def test_a_key_in_a_cycle_is_found_again():
    owner = WithState(1)
    owner.table, owner._hash = {owner: "mine"}, None
    inert = loads(pickle.dumps(owner))
    assert inert.table[inert] == "mine"


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_a_load_of_many_shards(backend, tmp_path, monkeypatch):
    compared, meeting = [], BoxTree.meeting

    def noting(tree, start, end):
        found = meeting(tree, start, end)
        compared.append(len(tree._numbers) if found and "_halves" not in vars(tree) else 1)
        return found

    monkeypatch.setattr("shardbook.tensors.tiling._BOXES_IN_A_LEAF", 4)
    monkeypatch.setattr(BoxTree, "meeting", noting)

    def work(count):
        def rows(values):
            return {n: ShardedTensor.from_rank_offsets("w", values[n : n + 1], (0, n, count)) for n in range(count)}

        dc.save(rows(saved := torch.rand(count, 2)), tmp_path / str(count), (backend, 1))
        compared.clear()
        dc.load(rows(loaded := torch.zeros(count, 2)), tmp_path / str(count))
        assert torch.equal(saved, loaded)
        return sum(compared)

    assert work(500) < 20 * work(50)


LARGE = torch.rand(1 << 20)


@pytest.fixture(params=["torch_dist", "zarr"])
def large_state(request, tmp_path, monkeypatch):
    """A checkpoint with a large tensor in its common state, and another in an object."""
    monkeypatch.setattr(loading, "_SMALL_FILE_BYTES", 1 << 20)
    state = {"w": ShardedTensor.from_rank_offsets("w", torch.ones(2)), "o": ShardedObject("o", [-LARGE], (1,), (0,))}
    dc.save(state | {"ema": {"large": LARGE, "count": torch.tensor(3)}}, tmp_path / "saved", (request.param, 1))
    return tmp_path / "saved"


COMMANDS = {
    "inspect": lambda path, out: shardbook.inspect(path).format,
    "verify": lambda path, out: shardbook.verify(path, max_memory="16MiB").ok,
    "diff": lambda path, out: shardbook.diff(path, path, max_memory="16MiB").equal,
    "to torch_dist": lambda path, out: shardbook.convert(path, out, to="torch_dist", max_memory="16MiB"),
    "to zarr": lambda path, out: shardbook.convert(path, out, to="zarr", max_memory="16MiB"),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_tools_never_hold_a_large_tensor_of_the_state(command, large_state, tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(loading._Loader, "_tensor", _noting_memory(loading._Loader._tensor, sizes))
    assert COMMANDS[command](large_state, tmp_path / "out")
    assert sizes and max(sizes) <= loading.SMALL_BYTES
    if command.startswith("to "):
        loaded = dc.load({"o": ShardedObject("o", None, (1,), (0,))}, tmp_path / "out")
        assert torch.equal(loaded["ema"]["large"], LARGE) and torch.equal(loaded["o"][0], -LARGE)


def _noting_memory(rebuild, sizes):
    def noting(loader, storage, *rest):
        sizes.append(0 if storage.memory is None else storage.memory.nbytes)
        return rebuild(loader, storage, *rest)

    return noting


def test_a_program_that_opens_it_gets_real_tensors(large_state):
    opened = shardbook.open(large_state)
    assert torch.equal(opened.common["ema"]["large"], LARGE) and torch.equal(opened.objects["o/shard_0_1"][0], -LARGE)


@pytest.mark.parametrize("values", [LARGE, -LARGE], ids=["common", "object"])
def test_damage_to_lazy_state_is_found(values, large_state, tmp_path):
    (large_state / "shardbook.json").unlink()
    flip(*find(large_state, values[1000:1010]))
    assert not shardbook.verify(large_state).ok
    for to in ("torch_dist", "zarr"):
        with pytest.raises(CheckpointError, match="CRC-32"):
            shardbook.convert(large_state, tmp_path / "out", to=to)


def test_diff_compares_lazy_state(large_state, tmp_path):
    opened = shardbook.open(large_state)
    other = opened.edit(common={"ema": opened.common["ema"] | {"large": LARGE + 1}})
    shardbook.convert(other, tmp_path / "other", to="torch_dist")
    assert list(shardbook.diff(large_state, tmp_path / "other").common) == ["ema.large"]


def test_a_zarr_header_that_promises_millions_of_chunks(tmp_path):
    path = write(tmp_path / "saved", {"w": torch.ones(4)}, "zarr")
    (path / "shardbook.json").unlink()
    edit_json(path / "w/.zarray", shape=[9_999_999], chunks=[1])
    tracemalloc.start()
    try:
        refused(lambda: shardbook.open(path), "is missing")()
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("format", "name", "limit"),
    [
        ("torch_dist", ".metadata", limits.PICKLE_BYTES),
        ("torch_dist", "metadata.json", limits.TEXT_BYTES),
        ("torch_dist", "shardbook.json", limits.TEXT_BYTES),
        ("zarr", "w/.zarray", limits.TEXT_BYTES),
        ("hf", "config.json", limits.TEXT_BYTES),
    ],
)
def test_an_oversized_file_is_not_read(format, name, limit, tmp_path, reads):
    path = write(tmp_path / "saved", {"w": torch.ones(4)}, format)
    os.truncate(path / name, limit + 1)
    jobs = [lambda: shardbook.open(path), lambda: shardbook.join([path], tmp_path / "joined")]
    for job in [*jobs, lambda: dc.load_plain_tensors(path)] if format != "hf" else jobs[:1]:
        refused(job, "past the limit")()
    assert sum(reads) < 1 << 20


@pytest.mark.parametrize(
    ("config", "weights_file"), [("model_config.yaml", "model_weights.ckpt"), ("config.json", "rank0.safetensors")]
)
def test_an_oversized_config_of_an_archive_is_not_read(config, weights_file, tmp_path, reads):
    for name in (config, weights_file):
        (tmp_path / name).touch()
    os.truncate(tmp_path / config, limits.TEXT_BYTES + 1)
    refused(lambda: shardbook.open(tmp_path), "past the limit")()
    assert sum(reads) < 1 << 20


def test_zipped_records_count_together(tmp_path, monkeypatch):
    torch.save({str(n): torch.zeros(1 << 14) for n in range(20)}, plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as packed:
        for name in source.namelist():
            packed.writestr(name, source.read(name))
    monkeypatch.setattr(limits, "DECOMPRESSION_RATIO", 50)  # which each record is within
    refused(lambda: shardbook.open(tmp_path / "a.pt"), "unpacked size.*past the limit")()


@pytest.mark.parametrize("field", ["state_dict", "hyper_parameters"])
def test_shared_containers_are_counted_without_expanding_them(field, tmp_path):
    tree = {"w": torch.ones(1)}
    for _ in range(40):
        tree = {"a": tree, "b": tree}
    torch.save({"state_dict": {"w": torch.ones(1)}, field: tree}, tmp_path / "a.ckpt")
    shardbook.open(write(tmp_path / "warm.ckpt", {"w": torch.ones(1)}, "ckpt"))
    assert calls(refused(lambda: shardbook.open(tmp_path / "a.ckpt"), "past the limit")) < 100_000


@pytest.mark.parametrize("field", ["num_hidden_layers", "num_local_experts"])
def test_a_config_that_promises_far_more_weights(field, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_MOST_MISSING", 100)
    listed, placed = [], weights.Placed
    monkeypatch.setattr(weights, "Placed", lambda *fields: listed.append(fields) or placed(*fields))
    path = write_model(tmp_path / "hf", experts=2)
    edit_json(path / "config.json", **{field: 10_000})
    refused(lambda: shardbook.convert(path, tmp_path / "out", to="torch_dist"), "lacks more than 100 weights")()
    assert len(listed) < 200
    assert not shardbook.verify(path).ok


def test_a_zero_checkpoint_that_promises_a_million_ranks(tmp_path):
    (tag := tmp_path / "global_step1").mkdir()
    torch.save({"module": {}, "dp_world_size": 999_999}, tag / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    assert calls(refused(lambda: shardbook.open(tag), "999999 ranks saved it")) < 100_000


def test_too_many_chunks_are_refused_before_any_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNKS", 3)
    monkeypatch.setattr("shardbook.formats.distributed.torch_dist.write_archive", pytest.fail)
    rows = {n: ShardedTensor.from_rank_offsets("w", torch.ones(1), (0, n, 4)) for n in range(4)}
    refused(lambda: dc.save(rows, tmp_path / "saved"), "chunks is 4, past the limit")()
