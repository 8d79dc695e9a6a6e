"""URLs, on fsspec's in-memory store. tests/cluster repeats the main paths on a real S3 server."""

import errno
import pickle
import random
import sys
import uuid
from collections import Counter

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, load_file, save

import shardbook
from corpus import case, same_bits
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.errors import CheckpointError, DamagedCheckpointError
from shardbook.storage import remote, upload
from shardbook.storage.location import locate
from shardbook.storage.sink import Digest

STORE = fsspec.filesystem("memory")
GPT = case("megatron", "mcore012_torch_dist_gpt_tp2_dp2_model_space")


@pytest.fixture
def url():
    yield (folder := f"memory://{uuid.uuid4().hex}")
    if STORE.exists(folder):
        STORE.rm(folder, recursive=True)


@pytest.fixture
def traffic(monkeypatch):
    counts = Counter()

    def counted(name):
        method = getattr(MemoryFileSystem, name)

        def call(*args, **kwargs):
            result = method(*args, **kwargs)
            counts.update({name: 1, "bytes": len(result) if name == "cat_file" else 0})
            return result

        monkeypatch.setattr(MemoryFileSystem, name, call)

    for name in ("cat_file", "ls", "info"):
        counted(name)
    return counts


def put(source, target):
    for file in filter(lambda path: path.is_file(), source.rglob("*")):
        STORE.pipe_file(f"{target}/{file.relative_to(source)}", file.read_bytes())


@pytest.mark.parametrize(
    "folder",
    [GPT, case("megatron", "mcore012_zarr_mixed"), case("deepspeed", "zero3_ws3_bf16_subgroups")],
    ids=lambda folder: folder.name,
)
def test_real_checkpoints_open_and_verify(folder, url):
    put(folder / "checkpoint", url)
    checkpoint = shardbook.open(url + "/")
    for name, expected in load_file(folder / "expected.safetensors").items():
        assert same_bits(checkpoint.tensors[name].read(), expected)
    assert shardbook.verify(url).ok
    assert shardbook.inspect(url).format == checkpoint.format


@pytest.mark.parametrize("format", ["torch_dist", "zarr", "safetensors", "hf", "nemo", "ckpt"])
@pytest.mark.filterwarnings("ignore:.*tokenizer")
def test_every_writer_gives_on_a_store_what_it_gives_on_disk(format, url, tmp_path):
    for target in (f"{url}/out", tmp_path / "out"):
        shardbook.convert(GPT / "checkpoint", target, to=format, no_optimizer=True)
    assert shardbook.diff(f"{url}/out", tmp_path / "out").equal
    assert shardbook.verify(f"{url}/out").ok
    with pytest.raises(CheckpointError, match="Choose a new name"):
        shardbook.convert(GPT / "checkpoint", f"{url}/out", to=format, no_optimizer=True, overwrite=True)


def test_the_safetensors_library_reads_an_upload(url):
    folder = case("deepspeed", "zero1_ws2_fp32")
    shardbook.convert(folder / "checkpoint", f"{url}/model", to="safetensors", no_optimizer=True)
    torch.testing.assert_close(load(STORE.cat_file(f"{url}/model")), load_file(folder / "expected.safetensors"))


def save_collectively(target):
    dist_checkpointing.save({"w": ShardedTensor.from_rank_offsets("w", torch.arange(6.0)), "step": 1}, target)


@pytest.mark.filterwarnings("ignore:.*tokenizer")
@pytest.mark.parametrize("how", ["save", "torch_dist", "zarr", "hf", "join"])
def test_an_upload_cut_off_after_any_file_is_never_taken_for_complete(how, url, monkeypatch):
    def write(target):
        if how == "save":
            return save_collectively(target)
        if how == "join":
            return shardbook.join([GPT / "checkpoint"], target)
        return shardbook.convert(GPT / "checkpoint", target, to=how, no_optimizer=True)

    order, put_file = [], MemoryFileSystem.put_file
    monkeypatch.setattr(MemoryFileSystem, "put_file", lambda *args: (order.append(args[2]), put_file(*args)))
    write(f"{url}/whole")
    assert len(order) > 2
    for path in order:
        with pytest.raises(CheckpointError):
            shardbook.open(f"{url}/partial")
        STORE.pipe_file(path.replace("/whole/", "/partial/"), STORE.cat_file(path))
    assert shardbook.verify(f"{url}/partial").ok


def test_a_collective_load_reads_from_a_store(url):
    save_collectively(url)
    state = dist_checkpointing.load({"w": ShardedTensor.from_rank_offsets("w", torch.zeros(6))}, url)
    assert (state["w"].tolist(), state["step"]) == ([0, 1, 2, 3, 4, 5], 1)


def test_a_slice_of_a_large_file_costs_little_more_than_its_bytes(url, traffic):
    weight = torch.arange(2.0**22).view(2048, 2048)
    STORE.pipe_file(f"{url}/model.safetensors", save({"weight": weight}))
    assert torch.equal(shardbook.open(f"{url}/model.safetensors").tensors["weight"][1000:1002], weight[1000:1002])
    assert traffic["cat_file"] <= 3 and traffic["bytes"] < weight.nbytes / 50


def test_many_small_tensors_take_few_requests(url, traffic):
    state = {f"w{i}": ShardedTensor.from_rank_offsets(f"w{i}", torch.full((32, 32), i)) for i in range(200)}
    dist_checkpointing.save(state, url)
    traffic.clear()
    assert [int(tensor.read().max()) for tensor in shardbook.open(url).tensors.values()] == list(range(200))
    assert traffic["cat_file"] < 25 and traffic["ls"] + traffic["info"] < 5


def test_reads_of_any_range_give_its_bytes(url, monkeypatch):
    for name, value in {"_PAGE_BYTES": 16, "_REQUEST_BYTES": 256, "_MOST_PAGES": 20}.items():
        monkeypatch.setattr(remote, name, value)
    chance = random.Random(0)
    STORE.pipe_file(f"{url}/data", data := chance.randbytes(3001))
    file, end = pickle.loads(pickle.dumps(locate(f"{url}/data").file())), 0
    for _ in range(400):
        start = chance.choice([end, chance.randrange(len(data))]) % len(data)
        end = min(len(data), start + chance.choice([0, 1, 16, 40, 63, 64, 700]))
        assert file.read_bytes(start, end - start) == data[start:end]
    assert len(remote._pages) <= 20
    remote._pages.clear()


def test_clear_errors(url, monkeypatch):
    with pytest.raises(CheckpointError, match=f"{url}/nothing does not exist"):
        shardbook.open(f"{url}/nothing")
    with pytest.raises(CheckpointError, match="knows no protocol 'nonsense'"):
        shardbook.open("nonsense://user:secret@bucket/x")
    for odd in ("memory://", "simplecache::memory://x"):
        with pytest.raises(CheckpointError, match="Expected a plain URL"):
            shardbook.open(odd)
    put(GPT / "checkpoint", url)
    checkpoint = shardbook.open(url)
    for name in STORE.glob(f"{url}/*.distcp"):
        STORE.pipe_file(name, b"short")
    with pytest.raises(CheckpointError, match="changed after it was opened"):
        [tensor.read() for tensor in checkpoint.tensors.values()]
    with pytest.raises(DamagedCheckpointError, match="cut short"):
        shardbook.open(url)

    def refuse(*_, **__):
        raise PermissionError("Access Denied")

    # A store that refuses is not damage, or `latest` would pass over a good checkpoint.
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="Denied. Check your cred") as refusal:
        patch.setattr(MemoryFileSystem, "ls", refuse)
        shardbook.open(url)
    assert not isinstance(refusal.value, DamagedCheckpointError)


def test_a_password_is_never_shown():
    assert str(locate("memory://me:secret@host/run") / "a") == "memory://me:***@host/run/a"


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(CheckpointError, match="pip install s3fs"):
        locate("s3://bucket/run")


class FakeS3:
    """The multipart calls, for one object. Like Cloudflare R2, it takes only parts of one size and a smaller last."""

    def __init__(self, failing_part=None, checks_conditions=True):
        self.parts, self.stored, self.aborted = {}, None, False
        self.failing_part, self.checks_conditions = failing_part, checks_conditions

    def call_s3(self, operation, PartNumber=None, Body=None, MultipartUpload=None, IfNoneMatch=None, **_):
        if IfNoneMatch and not self.checks_conditions:
            raise OSError(errno.ENOSYS, "Not implemented")
        if operation == "upload_part":
            if PartNumber == self.failing_part:
                raise OSError("Slow down")
            self.parts[PartNumber] = bytes(Body)
        elif operation == "put_object":
            self.stored = bytes(Body)
        elif operation == "complete_multipart_upload":
            parts = [self.parts[part["ETag"]] for part in MultipartUpload["Parts"]]
            if len(parts) > 10_000 or {len(part) for part in parts[:-1]} != {max(map(len, parts))}:
                raise OSError("InvalidPart")
            self.stored = b"".join(parts)
        self.aborted |= operation == "abort_multipart_upload"
        return {"UploadId": "id", "ETag": PartNumber}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), st.binary(min_size=1, max_size=40)), max_size=10), st.booleans())
def test_parts_make_up_the_file_wherever_headers_are_reserved(writes, checks_conditions):
    store, headers = FakeS3(checks_conditions=checks_conditions), []
    with pytest.MonkeyPatch.context() as patch, upload.MultipartSink(store, "b/k", "label", lambda: None) as sink:
        patch.setattr(upload, "PART_BYTES", 16)
        for later, data in writes:
            headers.append((sink.reserve(len(data)), data)) if later else sink.write(data)
        for offset, data in reversed(headers):
            sink.fill(offset, data)
    assert store.stored == b"".join(data for _, data in writes)
    assert sink.digest == Digest.of(store.stored)


@pytest.mark.parametrize(("expected", "size"), [(0, 16 * 2500), (400_000, 440_000)])
def test_a_long_file_goes_in_equal_parts(monkeypatch, expected, size):
    monkeypatch.setattr(upload, "PART_BYTES", 16)
    data = random.Random(0).randbytes(size)
    with upload.MultipartSink(store := FakeS3(), "b/k", "label", lambda: None) as sink:
        sink.expected_bytes = expected
        sink.write(data)
    assert store.stored == data


def test_a_file_that_outgrows_its_parts_is_refused(monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 16)
    with pytest.raises(CheckpointError, match="more than the 10,000 parts"):  # noqa: SIM117
        with upload.MultipartSink(store := FakeS3(), "b/k", "label", lambda: None) as sink:
            sink.write(bytes(160_000))
            sink.write(b"!")
    assert sink.position == 160_000 and store.aborted and store.stored is None


def test_only_the_part_with_a_reserved_header_is_held_back(monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 16)
    with upload.MultipartSink(store := FakeS3(), "b/k", "label", lambda: None) as sink:
        room = sink.reserve(4)
        sink.write(bytes(16 * 50))
        assert 1 not in store.parts and len(store.parts) >= 46
        sink.fill(room, b"head")


@pytest.mark.parametrize("failing_part", [1, 10])
def test_a_failed_part_aborts_the_upload(monkeypatch, failing_part):
    monkeypatch.setattr(upload, "PART_BYTES", 16)
    store = FakeS3(failing_part)
    with pytest.raises(CheckpointError, match="Cannot write label: Slow down"):  # noqa: SIM117
        with upload.MultipartSink(store, "b/k", "label", lambda: None) as sink:
            sink.write(bytes(160))
    assert store.aborted and store.stored is None
