"""Against a real S3 server."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import tracemalloc
import uuid

import psutil
import pytest
import s3fs
import torch
import torch.distributed as dist
from fsspec.asyn import sync_wrapper
from safetensors.torch import load_file, save_file

import shardbook
from corpus import case, same_bits
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.errors import CheckpointError, DamagedCheckpointError
from shardbook.storage.location import locate

GPT = case("megatron", "mcore012_torch_dist_gpt_tp2_dp2_model_space")
MIB = 1 << 20


@pytest.fixture
def store(s3_server):
    return s3fs.S3FileSystem(use_listings_cache=False)


@pytest.fixture
def url(store):
    return f"s3://tests/{uuid.uuid4().hex}"


@pytest.fixture
def requests(monkeypatch):
    """Each request as (operation, key, bytes asked for)."""
    made, call = [], s3fs.S3FileSystem._call_s3

    async def recording(self, operation, *args, **options):
        first, _, last = options.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        assert last or operation != "get_object", "a read must be ranged"
        made.append((operation, options.get("Key"), int(last or -1) - int(first) + 1))
        return await call(self, operation, *args, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", recording)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", sync_wrapper(recording))
    s3fs.S3FileSystem.clear_instance_cache()  # an instance binds its methods when it is made
    yield made
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """256 MiB in 16 tensors."""
    path = tmp_path_factory.mktemp("large") / "model.safetensors"
    save_file({f"w{i}": torch.arange(4 * MIB, dtype=torch.int32).view(2048, 2048) + i for i in range(16)}, path)
    yield path
    path.unlink()


def test_the_server_listens_on_loopback_only(s3_server):
    listening = [each for each in psutil.Process(s3_server.pid).net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


@pytest.mark.parametrize(
    "folder",
    [GPT, case("megatron", "mcore012_zarr_mixed"), case("deepspeed", "zero3_ws3_bf16_subgroups")],
    ids=lambda folder: folder.name,
)
def test_checkpoints_uploaded_by_another_client(folder, store, url):
    store.put(f"{folder}/checkpoint/", url, recursive=True)
    checkpoint = shardbook.open(url)
    for name, expected in load_file(folder / "expected.safetensors").items():
        assert same_bits(checkpoint.tensors[name].read(), expected)
    assert shardbook.verify(url).ok


@pytest.mark.filterwarnings("ignore:.*tokenizer")
@pytest.mark.parametrize("format", ["torch_dist", "zarr", "hf", "nemo", "ckpt"])
def test_what_we_upload_is_what_we_write_to_disk(format, store, url, tmp_path):
    for target in (f"{url}/out", tmp_path / "out"):
        shardbook.convert(GPT / "checkpoint", target, to=format, no_optimizer=True)
    store.get(f"{url}/out", str(tmp_path / "downloaded"), recursive=True)
    assert shardbook.verify(tmp_path / "downloaded").ok
    assert shardbook.diff(tmp_path / "downloaded", tmp_path / "out").equal
    assert shardbook.diff(f"{url}/out", tmp_path / "out").equal


def test_a_large_upload_is_multipart_with_bounded_memory(large, store, url, requests, tmp_path):
    tracemalloc.start()
    shardbook.convert(large, f"{url}/model.safetensors", to="safetensors")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(operation == "upload_part" for operation, _, _ in requests) == 33
    assert peak < 96 * MIB
    requests.clear()
    assert shardbook.verify(f"{url}/model.safetensors").ok
    assert sum(size for _, _, size in requests) < 1.1 * 256 * MIB and len(requests) < 300


def test_inspect_and_partial_loads_read_little_and_the_marker_goes_last(large, url, requests):
    shardbook.convert(large, url, to="torch_dist")
    assert requests[-1][:2] == ("put_object", f"{url.removeprefix('s3://tests/')}/metadata.json")

    requests.clear()
    shardbook.inspect(url)
    assert len(requests) <= 12 and sum(size for _, _, size in requests) < MIB / 4

    requests.clear()
    rows = ShardedTensor.from_rank_offsets("w3", torch.zeros(128, 2048, dtype=torch.int32), (0, 5, 16))
    loaded = dist_checkpointing.load({"w": rows}, url, validate_access_integrity=False, verify_integrity=False)
    assert torch.equal(loaded["w"].flatten(), torch.arange(640 * 2048, 768 * 2048, dtype=torch.int32) + 3)
    assert sum(size for _, _, size in requests) < 1.5 * MIB


def save_rows(url, kill_at_request=None, **options):
    """Each rank saves 20 MiB, which takes three parts."""
    rank, counter, call = dist.get_rank(), itertools.count(), s3fs.S3FileSystem._call_s3

    async def dying(self, operation, *args, **options):
        if (rank, next(counter)) == kill_at_request or (rank, options.get("Key", "")[-13:]) == kill_at_request:
            os.kill(os.getpid(), signal.SIGKILL)
        return await call(self, operation, *args, **options)

    s3fs.S3FileSystem._call_s3, s3fs.S3FileSystem.call_s3 = dying, sync_wrapper(dying)
    rows = torch.arange(10 * MIB, dtype=torch.int32).view(2, -1, 1024)[rank]
    return dist_checkpointing.save({"w": ShardedTensor.from_rank_offsets("w", rows, (0, rank, 2))}, url, **options)


def load_columns(url):
    columns = ShardedTensor.from_rank_offsets("w", torch.zeros(10240, 256, dtype=torch.int32), (1, dist.get_rank(), 4))
    expected = torch.arange(10 * MIB, dtype=torch.int32).view(-1, 1024).chunk(4, dim=1)[dist.get_rank()]
    return torch.equal(dist_checkpointing.load({"w": columns}, url)["w"], expected)


def test_two_ranks_save_and_four_load(url):
    shardbook.launch(save_rows, 2, url)
    assert shardbook.launch(load_columns, 4, url) == [True] * 4
    with pytest.raises(CheckpointError, match="Choose a new name"):
        shardbook.launch(lambda: save_rows(url, overwrite=True), 2)


def test_an_asynchronous_save_finishes_at_exit(url):
    def save_and_leave():
        dist_checkpointing.strategies.async_utils.AsyncCallsQueue().schedule_async_request(
            save_rows(url, async_sharded_save=True)
        )

    shardbook.launch(save_and_leave, 2)
    assert shardbook.verify(url).ok


@pytest.mark.parametrize("moment", [(1, 2), (1, 4), (0, "metadata.json")], ids=["part", "complete", "marker"])
def test_a_killed_upload_is_never_taken_for_complete(url, moment):
    shardbook.convert(GPT / "checkpoint", f"{url}/iter_0000001", to="torch_dist")
    with pytest.raises((ChildProcessError, CheckpointError)):
        shardbook.launch(save_rows, 2, f"{url}/iter_0000002", moment)
    with pytest.raises(CheckpointError):
        shardbook.open(f"{url}/iter_0000002")
    assert shardbook.latest(url).path == f"{url}/iter_0000001"


def test_a_failed_upload_leaves_no_parts_to_pay_for(store, url):
    with pytest.raises(ZeroDivisionError), locate(f"{url}/file").create() as sink:
        sink.write(bytes(20 * MIB))
        assert store.call_s3("list_multipart_uploads", Bucket="tests", Prefix=url[11:])["Uploads"]
        raise ZeroDivisionError
    assert not store.call_s3("list_multipart_uploads", Bucket="tests", Prefix=url[11:]).get("Uploads")
    assert not store.exists(f"{url}/file")


@pytest.mark.parametrize("size", [10, 9 * MIB])
def test_of_two_rival_writers_the_second_fails(store, url, size):
    with pytest.raises(CheckpointError, match="another job"), locate(f"{url}/file").create() as sink:
        sink.write(bytes(size))
        store.pipe_file(f"{url}/file", b"theirs")
    assert store.cat_file(f"{url}/file") == b"theirs"


def test_a_missing_object_or_a_flipped_bit_is_named(store, url):
    store.put(f"{GPT}/checkpoint/", url, recursive=True)
    data = bytearray(store.cat_file(f"{url}/__0_0.distcp"))
    data[data.index(b"\x80\x02]") + 4] ^= 1
    store.pipe_file(f"{url}/__0_0.distcp", bytes(data))
    assert f"{url}/__0_0.distcp" in shardbook.verify(url).errors[0]
    store.rm_file(f"{url}/__0_0.distcp")
    with pytest.raises(DamagedCheckpointError, match=r"__0_0\.distcp is missing"):
        shardbook.open(url)


def test_a_bucket_that_is_not_there(store):
    with pytest.raises(CheckpointError, match="s3://nothing/run does not exist"):
        shardbook.open("s3://nothing/run")


@pytest.mark.parametrize("mistake", ["wrong secret", "no credentials", "no server"])
def test_the_command_explains_a_wrong_set_up(url, mistake):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # ours, and not listening
        changes, advice = {
            "wrong secret": ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "credentials"),
            "no credentials": ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "credentials"),
            "no server": ({"AWS_ENDPOINT_URL": f"http://127.0.0.1:{unused.getsockname()[1]}"}, "network"),
        }[mistake]
        command = [sys.executable, "-m", "shardbook", "verify", url]
        environment = os.environ | changes | {"AWS_MAX_ATTEMPTS": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: Cannot read {url}: ") and done.stderr.count("\n") == 1
    assert advice in done.stderr.rpartition("Check")[2]
