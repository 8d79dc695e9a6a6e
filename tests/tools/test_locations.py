"""Where a conversion with no destination goes, and when it is reused."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import shardbook
from shardbook import CheckpointError, convert
from shardbook.team import Team

VARIABLE = "NRL_MEGATRON_CHECKPOINT_DIR"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "cache"))
    save_file({"w": torch.arange(8.0)}, tmp_path / "my model.safetensors")
    return tmp_path / "my model.safetensors"


@pytest.mark.parametrize(
    ("own", "hf_home", "expected"),
    [
        ("/shared/", "/hf", "/shared"),
        ("~/converted", None, "/home/me/converted"),
        (None, "/hf", "/hf/nemo_rl"),
        (" \t", "/hf\r", "/hf/nemo_rl"),
        ("", "", "/home/me/.cache/huggingface/nemo_rl"),
        (None, None, "/home/me/.cache/huggingface/nemo_rl"),
    ],
)
def test_the_first_variable_that_is_not_blank_decides(own, hf_home, expected, monkeypatch):
    for name, value in {VARIABLE: own, "HF_HOME": hf_home, "HOME": "/home/me"}.items():
        monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, value)
    assert shardbook.default_checkpoint_dir() == Path(expected)


@pytest.mark.parametrize("to", ["torch_dist", "safetensors"])
def test_the_same_source_and_options_are_converted_once(source, to, tmp_path):
    first, again = convert(source, to=to), convert(f"{tmp_path}/./{source.name}", to=to, max_memory="1MiB")
    assert Path(first.destination).parent == tmp_path / "cache" / "shardbook--converted"
    assert (first.reused, again.reused, again.destination) == (False, True, first.destination)
    assert f"${VARIABLE} is set" in str(first)
    assert not convert(source, to=to, overwrite=True).reused

    other_options = convert(source, to=to, dtype="bf16")
    save_file({"w": torch.zeros(8)}, source)
    os.utime(source, ns=(0, 0))
    other_source = convert(source, to=to)
    assert len({first.destination, other_options.destination, other_source.destination}) == 3
    assert not shardbook.open(other_source.destination).tensors["w"].read().any()


@pytest.mark.parametrize("lost", ["metadata.json", "__0_0.distcp"])
def test_a_damaged_conversion_is_made_again(source, lost):
    (Path(convert(source, to="torch_dist").destination) / lost).unlink()
    again = convert(source, to="torch_dist")
    assert not again.reused
    assert shardbook.open(again.destination).tensors["w"].read().tolist() == list(range(8))


def test_a_conversion_in_a_read_only_folder_is_reused(source, monkeypatch):
    def open_read_only(path, flags, *args, open=os.open, **options):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
        return open(path, flags, *args, **options)

    convert(source, to="torch_dist")
    monkeypatch.setattr(os, "open", open_read_only)
    assert convert(source, to="torch_dist").reused
    with pytest.raises(CheckpointError, match=f"Read-only file system. Set {VARIABLE}"):
        convert(source, to="zarr")


def test_jobs_that_race_convert_once(source):
    def separate_job():
        import time

        wrote = []

        def slowly(done, total):
            wrote.append(done)
            time.sleep(0.3)

        torch.distributed.barrier()
        return convert(source, to="torch_dist", progress=slowly).reused, bool(wrote)

    assert sorted(shardbook.launch(separate_job, 3)) == [(False, True), (True, False), (True, False)]


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs a path that differs between processes")
@pytest.mark.parametrize("already_converted", [False, True])
def test_a_folder_that_is_not_shared_fails_on_every_rank(source, already_converted, tmp_path):
    if already_converted:
        convert(source, to="torch_dist")
        shutil.copytree(tmp_path / "cache", tmp_path / "disk0" / "cache")

    def node():
        import socket

        rank = torch.distributed.get_rank()
        (tmp_path / f"disk{rank}").mkdir(exist_ok=True)
        os.chdir(tmp_path / f"disk{rank}")
        os.environ[VARIABLE] = "/proc/self/cwd/cache"  # one path, and another folder on each node
        socket.gethostname = lambda: f"node{rank}"
        try:
            convert(source, to="torch_dist", team=Team.current())
        except CheckpointError as error:
            return str(error)

    for message in shardbook.launch(node, 3):
        assert "node1, node2 cannot see it" in message
        assert VARIABLE in message
