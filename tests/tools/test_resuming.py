"""An interrupted conversion to a folder goes on from what it had finished."""

import errno
import json
import os
import pathlib
import random
import shutil
import signal
import socket
import time
import warnings

import fsspec
import pytest
import torch
from safetensors.torch import load_file, save_file

import shardbook
from corpus import case
from damage import names_below
from shardbook.errors import CheckpointError, CheckpointWarning, DamagedCheckpointError
from shardbook.storage import resuming
from shardbook.storage.output import Output
from shardbook.storage.record import Record
from shardbook.team import Team

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")
MODEL = case("adapters", "peft_plain") / "base"


@pytest.fixture(autouse=True)
def log_every_tensor(monkeypatch):
    monkeypatch.setattr(resuming, "LOG_SECONDS", 0)


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "source")


def interrupt(source, output, at=0.6, **options):
    """Press Ctrl-C, and return the staging folder."""

    def progress(done, total):
        if done >= at * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), pytest.warns(CheckpointWarning, match="Run the same conversion"):
        shardbook.convert(source, output, progress=progress, **{"to": "hf", **options})
    (staging,) = output.parent.rglob("*.staging")
    return staging


def contents(folder):
    return {name: (folder / name).read_bytes() for name in names_below(folder)}


def finish(source, output, **options):
    """Convert, compare with a conversion that was never interrupted, and say whether anything was kept."""
    report = shardbook.convert(source, output, **{"to": "hf", **options})
    shardbook.convert(source, clean := output.with_name("clean"), **{"to": "hf", **options})
    assert contents(output) == contents(clean)
    assert not list(output.parent.rglob("*.staging"))
    return "Continued an interrupted conversion" in str(report)


@pytest.mark.parametrize(
    "options",
    [
        {"to": "hf"},
        {"to": "hf", "max_shard_size": "2KB", "dtype": "bf16"},
        {"to": "hf", "adapter": MODEL.with_name("checkpoint")},
        {"to": "torch_dist"},
        {"to": "zarr"},
        {"to": "megatron_lm"},
        {"to": "torchtitan"},
    ],
    ids=lambda options: "-".join([options["to"], *list(options)[1:]]),
)
def test_the_result_is_that_of_one_run(options, source, tmp_path):
    for at in (0.4, 0.8):
        interrupt(source, tmp_path / "out", at, **options)
        with pytest.raises(CheckpointError):
            shardbook.open(tmp_path / "out")
    assert finish(source, tmp_path / "out", **options)


def test_what_was_finished_is_not_read_from_the_source_again(source, tmp_path, monkeypatch):
    interrupt(source, tmp_path / "out", at=1)
    (source / "slurm-2.out").write_text("The job was started again.")
    read, read_into = [], Record.read_into
    monkeypatch.setattr(Record, "read_into", lambda record, *args: read.append(record.name) or read_into(record, *args))
    shardbook.convert(source, tmp_path / "out", to="hf")
    assert len(read) == 1  # the one that was being written


@pytest.mark.parametrize("seed", range(12))
def test_whatever_became_of_the_unfinished_files(seed, source, tmp_path):
    rng = random.Random(seed)
    options = {"to": rng.choice(["hf", "torch_dist", "zarr"])}
    staging = interrupt(source, tmp_path / "out", 0.9, **options)
    files = sorted(each for each in staging.rglob("*") if each.is_file() and each.name != "recipe")
    for file in rng.sample(files, rng.randint(1, len(files))):
        data = file.read_bytes()
        at = rng.randrange(len(data) + 1)
        file.write_bytes(rng.choice([data[:at], data[:at] + b"\xff" + data[at + 1 :], data + bytes(1 << 16)]))
    finish(source, tmp_path / "out", **options)


@pytest.mark.parametrize("change", ["model.safetensors", "adapter_config.json", "the options"])
def test_another_conversion_starts_again(change, source, tmp_path):
    adapter = shutil.copytree(MODEL.with_name("checkpoint"), tmp_path / "adapter")
    options = {"dtype": "bf16", "adapter": adapter / "adapter_model.safetensors"}
    interrupt(source, tmp_path / "out", **options)
    if change == "model.safetensors":  # with the same size and date, as from a reproducible archive
        values = {name: each + 1 for name, each in load_file(MODEL / change).items()}
        save_file(values, source / change, {"format": "pt"})
        shutil.copystat(MODEL / change, source / change)
    elif change == "adapter_config.json":
        with_another_alpha(adapter)
    else:
        options["dtype"] = "fp16"
    with pytest.warns(CheckpointWarning, match=f"cannot be continued.*{change}"):
        assert not finish(source, tmp_path / "out", **options)


def with_another_alpha(adapter):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_alpha": 77}))


def test_the_cache_too_minds_a_file_beside_the_one_that_is_named(source, tmp_path, monkeypatch):
    monkeypatch.setenv("NRL_MEGATRON_CHECKPOINT_DIR", str(tmp_path / "cache"))
    adapter = shutil.copytree(MODEL.with_name("checkpoint"), tmp_path / "adapter") / "adapter_model.safetensors"
    assert [shardbook.convert(source, to="hf", adapter=adapter).reused for _ in range(2)] == [False, True]
    with_another_alpha(adapter.parent)
    assert not shardbook.convert(source, to="hf", adapter=adapter).reused


def test_a_file_that_only_the_first_run_wrote_is_not_published(source, tmp_path):
    (interrupt(source, tmp_path / "out") / "new/stray.json").write_text("{}")
    assert finish(source, tmp_path / "out")


def test_a_disk_that_fills_up_at_the_end_loses_no_work(source, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        for owner, step in ((Output, "seal"), (pathlib.Path, "write_text")):
            patch.setattr(owner, step, full)
            with pytest.raises(CheckpointError, match="No space"), pytest.warns(CheckpointWarning, match="is kept"):
                shardbook.convert(source, tmp_path / "out", to="hf")
    assert finish(source, tmp_path / "out")


def test_a_source_behind_a_url(tmp_path):
    system, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/source"
    system.put(str(MODEL), url, recursive=True)
    interrupt(url, tmp_path / "first/out")
    assert finish(url, tmp_path / "first/out")
    interrupt(url, tmp_path / "second/out")
    system.put(str(MODEL / "model.safetensors"), f"{url}/model.safetensors")
    with pytest.warns(CheckpointWarning, match="cannot be continued"):
        assert not finish(url, tmp_path / "second/out")


def test_the_old_checkpoint_stays_until_the_end_and_a_refusal_loses_no_work(source, tmp_path):
    shardbook.convert(source, output := tmp_path / "out", to="hf", dtype="bf16")
    old = contents(output)
    interrupt(source, output, overwrite=True)
    with pytest.raises(CheckpointError, match="already exists"), pytest.warns(CheckpointWarning, match="is kept"):
        shardbook.convert(source, output, to="hf")
    with pytest.raises(CheckpointError, match="already exists"):
        shardbook.convert(source, output, to="hf", dtype="fp16")
    assert contents(output) == old
    assert finish(source, output, overwrite=True)


@pytest.mark.parametrize("where", ["empty", "source/exports/out"])
def test_in_a_folder_that_exists_or_inside_the_source(where, source, tmp_path):
    (tmp_path / "empty").mkdir()
    interrupt(source, tmp_path / where)
    assert "Continued" in str(shardbook.convert(source, tmp_path / where, to="hf"))
    assert shardbook.diff(source, tmp_path / where).equal


def test_nan_in_the_finished_part_is_still_reported(source, tmp_path):
    values = load_file(MODEL / "model.safetensors")
    values["model.embed_tokens.weight"][3, 3] = torch.nan
    save_file(values, source / "model.safetensors")
    interrupt(source, tmp_path / "out", at=1)
    report = str(shardbook.convert(source, tmp_path / "out", to="hf"))
    assert "Continued" in report and "NaN or Inf in model.embed_tokens.weight" in report


def test_nothing_from_a_damaged_source_is_kept(tmp_path):
    """Each output is half of a stored tensor, whose CRC is therefore not compared as it is read."""
    torch.save({"a": (stored := torch.ones(200))[:100], "b": torch.zeros(9), "c": stored[100:]}, path := tmp_path / "a")
    path.write_bytes(path.read_bytes().replace(b"\x80\x3f", b"\x80\x3e", 1))
    with pytest.raises(DamagedCheckpointError, match="CRC-32"):
        shardbook.convert(path, tmp_path / "out", to="torch_dist")
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("how", ["short", "edited", "single file"])
def test_other_conversions_leave_nothing(how, source, tmp_path, monkeypatch):
    def progress(done, total):
        if done == total:
            raise KeyboardInterrupt

    monkeypatch.setattr(resuming, "LOG_SECONDS", 1000 if how == "short" else 0)
    given, to = shardbook.open(source) if how == "edited" else source, "safetensors" if how == "single file" else "hf"
    with pytest.raises(KeyboardInterrupt):
        shardbook.convert(given, tmp_path / "out", to=to, progress=progress)
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize("is_alive", [False, True])
def test_a_writer_on_another_machine_is_waited_for(is_alive, source, tmp_path, monkeypatch):
    staging = interrupt(source, tmp_path / "out")
    (staging / "lock").write_text(f"not-{socket.gethostname()}")
    for each in (staging, *staging.rglob("*")):
        os.utime(each, (time.time() - 100,) * 2)

    def sleep(seconds):
        for each in (staging, *staging.rglob("*")):
            os.utime(each, None if is_alive else (each.stat().st_mtime - 150,) * 2)

    monkeypatch.setattr(resuming.time, "sleep", sleep)
    with pytest.warns(CheckpointWarning, match="Waiting up to 300 seconds"):
        report = shardbook.convert(source, tmp_path / "out", to="hf")
    assert ("Continued" in str(report), staging.exists()) == (not is_alive, is_alive)


def on_ranks(source, output, is_killed):
    def progress(done, total):
        if is_killed and done > 0.7 * total:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    resuming.LOG_SECONDS = 0
    warnings.simplefilter("ignore")
    return str(shardbook.convert(source, output, to="torch_dist", team=Team.current(), progress=progress))


def test_after_all_ranks_were_killed(source, tmp_path):
    with pytest.raises(Exception, match="signal 9"):
        shardbook.launch(on_ranks, 2, source, tmp_path / "out", True)
    assert not (tmp_path / "out").exists()
    assert "Continued" in shardbook.launch(on_ranks, 2, source, tmp_path / "out", False)[0]
    assert shardbook.diff(source, tmp_path / "out").equal and shardbook.verify(tmp_path / "out").ok
