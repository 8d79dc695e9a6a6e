"""An overwrite replaces the old checkpoint's own files, and nothing else."""

import inspect
import itertools
import json
import os
import pickle
import stat

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import shardbook
from corpus import case
from damage import copy, names_below, put, snapshot, stored, weights, write
from shardbook import CheckpointError
from shardbook import dist_checkpointing as dc
from shardbook.dist_checkpointing import ShardedObject, ShardedTensor
from shardbook.dist_checkpointing.strategies.base import SaveShardedStrategy
from shardbook.formats import registry
from shardbook.formats.format import State
from shardbook.storage.location import MemoryFile, locate

pytestmark = pytest.mark.filterwarnings("ignore:.*(tokenizer|torch.distributed is)")
FOLDER_FORMATS = ("torch_dist", "zarr", "hf")
MINE = ("train.py", "README.md", ".git/HEAD", "logs/1.0", "data/shard_0.pt", "train.bin", "first.bias/notes.txt")


def save(path, value, **options):
    return dc.save({"w": ShardedTensor.from_rank_offsets("w", torch.full((4,), float(value)))}, path, **options)


def value_at(path):
    return shardbook.open(path).tensors["w"].read()[0].item()


def pretrained(folder, value=1):
    """A model as transformers saves one."""
    put(folder / "config.json", '{"model_type": "toy"}')
    save_file({"w": torch.full((4,), float(value))}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("folder", "name", "spoil", "inside", "state"),
    [
        ("megatron", "mcore012_torch_dist_mixed", None, "", State.WHOLE),
        ("megatron", "mcore012_torch_dist_mixed", None, "common.pt", State.PART),
        ("megatron", "mcore012_torch_dist_mixed", "metadata.json", "", State.UNFINISHED),
        ("megatron", "mcore012_zarr_mixed", "metadata.json", "", State.UNFINISHED),
        ("megatron", "torch213_dcp_fsdp2_uneven", ".metadata", "", State.UNFINISHED),
        ("nemo", "gpt_nemo2", "weights/metadata.json", "", State.UNFINISHED),
        ("nemo", "gpt_nemo2", None, "context", State.NONE),
        ("nemo", "nemo_unpacked", "model_weights.ckpt", "", State.UNFINISHED),
        ("nemo", "nemo_unpacked", None, "model_weights.ckpt", State.PART),
        ("nemo", "qnemo_int4_awq_tp2", "config.json", "", State.UNFINISHED),
        ("deepspeed", "zero1_ws2_fp32", None, "global_step3/mp_rank_00_model_states.pt", State.PART),
    ],
)
def test_none_part_unfinished_and_whole(tmp_path, folder, name, spoil, inside, state):
    path = copy(stored(case(folder, name)), tmp_path)
    if spoil:
        (path / spoil).unlink()
    assert registry.identify(locate(path / inside))[1].state is state


@pytest.mark.parametrize(
    ("folder", "name", "inside"),
    [
        ("megatron", "mcore008_zarr_flattened_tp2_dp3", ""),
        ("megatron", "mcore012_zarr_mixed", ""),
        ("megatron", "mcore019_torch_dist_mixed", ""),
        ("megatron", "torch213_dcp_fsdp2_uneven", ""),
        ("nemo", "gpt_nemo2", ""),
        ("nemo", "nemo_unpacked", ""),
        ("nemo", "qnemo_int4_awq_tp2", ""),
        ("deepspeed", "zero3_ws3_bf16_subgroups", "global_step3"),
    ],
)
def test_a_real_tools_checkpoint_goes_whole_and_alone(tmp_path, folder, name, inside):
    path = copy(stored(case(folder, name)), tmp_path) / inside
    for each in MINE:
        put(path / each)
    save(path, 2, overwrite=True)
    new = [".metadata", "__0_0.distcp", "common.pt", "metadata.json", "shardbook.json"]
    assert names_below(path) == sorted([*MINE, *new]) and value_at(path) == 2


@pytest.mark.parametrize(("old", "new"), itertools.product(FOLDER_FORMATS, repeat=2))
def test_other_files_folders_links_and_checkpoints_stay(tmp_path, old, new):
    path = write(tmp_path / "out", {**weights(), "only_in_old": torch.ones(2)}, old)
    mine = {put(path / name): b"mine" for name in MINE} | snapshot(write(path / "step_5", weights(5)))
    (path / "empty").mkdir()
    (path / "best").symlink_to("step_5")
    write(path, weights(1), new, overwrite=True)
    fresh = write(tmp_path / "fresh", weights(1), new)
    assert snapshot(path) == mine | {path / file.relative_to(fresh): data for file, data in snapshot(fresh).items()}
    assert (path / "empty").is_dir() and os.readlink(path / "best") == "step_5"
    assert shardbook.verify(path).ok and shardbook.diff(path, fresh).equal


@pytest.mark.parametrize(
    "stray", ["model_config.yaml", ".metadata/.log", "latest_checkpointed_iteration.txt", "latest"]
)
@pytest.mark.parametrize("to", ["zarr", "hf"])
def test_a_project_folder_is_written_into_from_inside(tmp_path, monkeypatch, stray, to):
    mine = {put(tmp_path / "project" / name, "global_step3"): b"global_step3" for name in (stray, *MINE)}
    monkeypatch.chdir(tmp_path / "project")
    for value in (1, 2):
        write(".", {"w": torch.full((4,), float(value))}, to, overwrite=True)
        assert value_at(".") == value
    assert mine.items() <= snapshot(tmp_path).items()


def test_a_name_that_the_output_needs_is_refused_before_writing(tmp_path):
    put(tmp_path / "project" / "config.json", '{"lr": 0.1}')
    put(tmp_path / "project" / "train.bin")
    before, written = snapshot(pretrained(tmp_path / "src").parent), []
    with pytest.raises(CheckpointError, match="holds config.json, which is not part of a checkpoint"):
        shardbook.convert(
            tmp_path / "src", tmp_path / "project", to="hf", overwrite=True, progress=lambda *done: written.append(done)
        )
    assert snapshot(tmp_path) == before and not written


def test_the_users_file_wins_over_an_artifact_and_the_report_says_so(tmp_path):
    source, out = pretrained(tmp_path / "src"), tmp_path / "out"
    for name in ("README.md", "train.py", "LICENSE"):
        put(source / name, "first")
    shardbook.convert(source, out, to="hf")
    put(out / "README.md", "edits")
    for name in ("train.py", "extra.py"):
        put(source / name, "second")
    put(out / "extra.py")
    (source / "LICENSE").unlink()
    report = shardbook.convert(source, out, to="hf", overwrite=True)
    assert [(out / name).read_text() for name in ("README.md", "train.py", "extra.py")] == ["edits", "second", "mine"]
    assert not (out / "LICENSE").exists() and list(report.dropped.values()) == [["README.md", "extra.py"]]
    assert shardbook.verify(out).ok


def test_a_tokenizer_goes_with_its_model_unless_it_was_added_later(tmp_path):
    theirs = pretrained(tmp_path / "theirs")
    ours = write(tmp_path / "ours", weights(), "hf")
    for folder in (theirs, ours):
        put(folder / "tokenizer.json", "{}")
        write(folder, weights(1), "hf", overwrite=True)
    write(ours, weights(1), "hf", overwrite=True, artifacts={"generation_config.json": MemoryFile("new", b"{}")})
    assert not (theirs / "tokenizer.json").exists() and (ours / "tokenizer.json").exists()
    write(ours, weights(2), "hf", overwrite=True, artifacts={"tokenizer.model": MemoryFile("new", b"new")})
    assert names_below(ours) == ["config.json", "model.safetensors", "shardbook.json", "tokenizer.model"]


def test_what_lies_behind_a_link_is_never_deleted(tmp_path):
    blobs = snapshot(pretrained(tmp_path / "blobs"))
    (tmp_path / "snapshot").mkdir()
    for blob in blobs:
        (tmp_path / "snapshot" / blob.name).symlink_to(blob)
    nemo2 = copy(stored(case("nemo", "gpt_nemo2")), tmp_path)
    (nemo2 / "weights").symlink_to((nemo2 / "weights").rename(tmp_path / "elsewhere"))
    elsewhere = snapshot(tmp_path / "elsewhere")
    for folder in (tmp_path / "snapshot", nemo2):
        save(folder, 2, overwrite=True)
        assert value_at(folder) == 2
    assert (snapshot(tmp_path / "blobs"), snapshot(tmp_path / "elsewhere")) == (blobs, elsewhere)


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_mode_and_the_group_stay(tmp_path, is_shared):
    group = 4321 if os.geteuid() == 0 else os.getgroups()[-1]
    folder, file = write(tmp_path / "c", weights(), "hf"), write(tmp_path / "c.ckpt", weights(), "ckpt")
    if is_shared:
        put(folder / "notes.txt")
    modes = {folder: 0o2770, folder / "config.json": 0o660, folder / "model.safetensors": 0o640, file: 0o600}
    for path, mode in modes.items():
        os.chown(path, -1, group)
        path.chmod(mode)
    write(folder, weights(1), "hf", overwrite=True)
    write(file, weights(1), "ckpt", overwrite=True)
    assert {path: (stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) for path in modes} == {
        path: (mode, group) for path, mode in modes.items()
    }


def test_without_overwrite_not_even_an_unfinished_save_is_replaced(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "metadata.json").unlink()
    before = snapshot(tmp_path)
    with pytest.raises(CheckpointError, match="part of a checkpoint.*overwrite=True"):
        save(tmp_path, 2)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("damaged", ["metadata.json", "shardbook.json", ".metadata"])
def test_a_damaged_checkpoint_can_be_replaced(tmp_path, damaged):
    save(tmp_path, 1)
    (tmp_path / damaged).write_bytes(b"\xff")
    save(tmp_path, 2, overwrite=True)
    assert value_at(tmp_path) == 2


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("exists", [False, True])
def test_files_that_appear_during_an_asynchronous_save(tmp_path, overwrite, exists):
    if exists:
        save(tmp_path / "c", 0) if overwrite else (tmp_path / "c").mkdir()
    request = save(tmp_path / "c", 2, async_sharded_save=True, overwrite=overwrite)
    put(tmp_path / "c" / "dataloader.pt")
    pretrained(tmp_path / "c")
    request.execute_sync()
    assert dc.load_plain_tensors(tmp_path / "c")["w"][0] == 2 and os.listdir(tmp_path) == ["c"]
    assert {"dataloader.pt", "config.json", "model.safetensors"} < set(os.listdir(tmp_path / "c"))


def test_a_file_that_takes_one_of_its_names_does_not_cost_the_save(tmp_path):
    request = save(tmp_path / "c", 2, async_sharded_save=True)
    put(tmp_path / "c" / "metadata.json", '{"mine": 1}')
    with pytest.raises(CheckpointError, match="The new checkpoint is whole, in") as caught:
        request.execute_sync()
    assert value_at(str(caught.value).rpartition(" in ")[2].removesuffix(".")) == 2
    assert json.loads((tmp_path / "c" / "metadata.json").read_text()) == {"mine": 1}


class OneFileEach(SaveShardedStrategy):
    def save(self, sharded_state_dict, checkpoint_dir):
        for key, shard in sharded_state_dict.items():
            torch.save(shard.data, checkpoint_dir / f"{key}.tensor")


@pytest.mark.parametrize("by_first_release", [False, True])
def test_the_files_of_a_custom_strategy_are_the_checkpoints(tmp_path, by_first_release):
    def save_keys(keys, value):
        state = {key: ShardedTensor.from_rank_offsets(key, torch.tensor([value])) for key in keys}
        dc.save(state, tmp_path, OneFileEach("mine", 1), overwrite=True)

    save_keys("ab", 1)
    if by_first_release:  # whose manifest did not list them
        (tmp_path / "shardbook.json").unlink()
    save_keys("a", 2)
    assert torch.load(tmp_path / "a.tensor") == 2 and (tmp_path / "b.tensor").exists() == by_first_release


def test_an_output_never_changes_an_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy(stored(case("nemo", "gpt_nemo2")), tmp_path).rename("n2")
    pretrained(tmp_path / "blobs")
    write("shards", weights(), "hf")
    shardbook.convert("shards", "shards2", to="hf", max_shard_size=400)
    write("run/step_1", weights())
    os.mkdir("snapshot")
    for name in os.listdir("blobs"):
        os.symlink(f"../blobs/{name}", f"snapshot/{name}")
    os.symlink("n2", "link")
    before = snapshot(tmp_path)
    for source, target, to in (
        ("n2", "n2/weights", "hf"),
        ("n2", "link/weights/deeper", "hf"),
        ("n2/weights", "n2", "hf"),
        ("n2", "link", "torch_dist"),
        ("n2", "n2/context/model.yaml", "safetensors"),
        ("snapshot", "snapshot/model.safetensors", "safetensors"),
        ("snapshot", "blobs", "hf"),
        ("shards2", "shards2/model.safetensors", "safetensors"),  # which would hide the shards
        ("run/step_1", "run", "torch_dist"),
    ):
        with pytest.raises(CheckpointError, match="the input"):
            shardbook.convert(source, target, to=to, overwrite=True)
    with pytest.raises(CheckpointError, match="the input"):
        shardbook.average(["snapshot", "blobs"], "blobs/model.safetensors", to="safetensors", overwrite=True)
    assert snapshot(tmp_path) == before
    for _ in range(2):
        assert not shardbook.convert("shards2", "shards2/export", to="hf", overwrite=True).dropped
    assert shardbook.verify("shards2").ok


def nested(depth):
    return [nested(depth - 1)] if depth else []


class SetWithState(set):
    def __reduce__(self):
        return set, ([1],), {"attribute": 1}


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
@pytest.mark.parametrize(
    "extra",
    [
        lambda: torch.ones([1] * 33),
        lambda: nested(205),
        lambda: SetWithState(),
        lambda: ShardedObject("o", nested(205), (1,), (0,)),
        lambda: ShardedObject("common_state", 1, (1,), (0,)),
        lambda: ShardedTensor.from_rank_offsets("t", torch.ones([1] * 33)),
        lambda: ShardedTensor.from_rank_offsets(7, torch.ones(2)),
    ],
)
def test_save_refuses_what_load_would(tmp_path, backend, extra):
    save(tmp_path, 1)
    before = snapshot(tmp_path)
    with pytest.raises(CheckpointError, match="could not be loaded again|key"):
        dc.save({"extra": extra()}, tmp_path, (backend, 1), overwrite=True)
    assert snapshot(tmp_path) == before


def test_lightnings_removal_spares_other_files(tmp_path):
    from shardbook.training.lightning_io import DistributedCheckpointIO

    for name in ("a.ckpt", "b.ckpt"):
        save(tmp_path / name, 1)
    put(tmp_path / "a.ckpt" / "notes.txt")
    for name in ("a.ckpt", "b.ckpt", "absent.ckpt"):
        DistributedCheckpointIO().remove_checkpoint(tmp_path / name)
    assert (os.listdir(tmp_path), names_below(tmp_path)) == (["a.ckpt"], ["a.ckpt/notes.txt"])


def test_a_strangers_damage_is_not_the_checkpoints(tmp_path):
    write(tmp_path, weights(), "zarr")
    put(tmp_path / "logs" / "1.0")
    (tmp_path / "dataloader.pt").write_bytes(b"PK\x03\x04 cut short")
    (write(tmp_path / "older", weights()) / "common.pt").write_bytes(b"")
    report = shardbook.verify(tmp_path)
    assert report.ok and "dataloader.pt" in report.warnings[0]


@pytest.mark.skipif("use_collectives" not in inspect.signature(dcp.save).parameters, reason="needs a newer PyTorch")
def test_a_dcp_saved_without_collectives(tmp_path):
    def save_halves():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        split = distribute_tensor(torch.arange(8.0), init_device_mesh("cpu", (2,)), [Shard(0)])
        state = {"split": split, "same": torch.ones(3), f"own{dist.get_rank()}": torch.zeros(2), "step": 7}
        dcp.save(state, checkpoint_id=tmp_path, use_collectives=False)

    shardbook.launch(save_halves, 2)
    assert not (tmp_path / ".metadata").exists() and pickle.loads((tmp_path / "__1.metadata").read_bytes())
    loaded = dc.load_plain_tensors(tmp_path)
    assert {key: value.tolist() for key, value in loaded.items()} == {
        "split": list(range(8)),
        "same": [1, 1, 1],
        "own0": [0, 0],
        "own1": [0, 0],
    }
    assert shardbook.verify(tmp_path).ok and shardbook.open(tmp_path).objects["step"] == 7
    (tmp_path / "__1.metadata").unlink()
    assert "unfinished" in shardbook.verify(tmp_path).errors[0]


def test_an_export_is_replaced_and_the_training_checkpoint_beside_it_stays(tmp_path):
    save(tmp_path / "out", 1)
    pretrained(tmp_path / "out", 2)
    shardbook.convert(pretrained(tmp_path / "src", 3), tmp_path / "out", to="hf", overwrite=True)
    assert (value_at(tmp_path / "out"), value_at(tmp_path / "out" / "model.safetensors")) == (1, 3)


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_look_alikes_beside_a_checkpoint_that_we_wrote(tmp_path, backend):
    mine = [put(tmp_path / name) for name in ("data/shard_01_10.pt", "backup.distcp", "x.zarr/.zarray", "x.zarr/0")]
    for value in (1, 2):
        save(tmp_path, value, sharded_strategy=(backend, 1), overwrite=True)
    assert all(file.exists() for file in mine) and shardbook.verify(tmp_path).ok


def test_a_users_metadata_json_beside_plain_dcp(tmp_path):
    path = copy(stored(case("megatron", "torch213_dcp_fsdp2_uneven")), tmp_path)
    put(path / "metadata.json", '{"mine": 1}')
    with pytest.raises(CheckpointError, match="holds metadata.json"):
        save(path, 1, overwrite=True)


def test_a_models_own_code_is_replaced_with_it(tmp_path):
    for name in ("old", "new"):
        put(pretrained(tmp_path / name) / "config.json", '{"auto_map": {"AutoModel": "modeling.Toy"}}')
        put(tmp_path / name / "modeling.py", f"from .helper import {name}")
        for file in ("helper.py", "tokenizer.tiktoken", "train.py"):
            put(tmp_path / name / file, name)
    shardbook.convert(tmp_path / "new", tmp_path / "old", to="hf", overwrite=True)
    found = [
        (tmp_path / "old" / file).read_text()[-3:]
        for file in ("modeling.py", "helper.py", "tokenizer.tiktoken", "train.py")
    ]
    assert found == ["new", "new", "new", "old"]


def test_the_old_checkpoint_may_be_moved_away_during_an_asynchronous_save(tmp_path):
    save(tmp_path / "last", 1)
    request = save(tmp_path / "last", 2, async_sharded_save=True, overwrite=True)
    (tmp_path / "last").rename(tmp_path / "previous")
    request.execute_sync()
    assert (value_at(tmp_path / "previous"), value_at(tmp_path / "last")) == (1, 2)


def test_one_snapshot_may_replace_another_that_shares_its_blobs(tmp_path):
    blobs = snapshot(pretrained(tmp_path / "blobs"))
    for name, points_at in (("a", "blobs"), ("b", "blobs"), ("c", "b")):
        (tmp_path / name).mkdir()
        for blob in blobs:
            (tmp_path / name / blob.name).symlink_to(f"../{points_at}/{blob.name}")
    with pytest.raises(CheckpointError, match="replace the input"):
        shardbook.convert(tmp_path / "c", tmp_path / "b", to="hf", overwrite=True)
    shardbook.convert(tmp_path / "a", tmp_path / "b", to="hf", dtype="bf16", overwrite=True)
    assert snapshot(tmp_path / "blobs") == blobs


@pytest.mark.parametrize("format", FOLDER_FORMATS)
def test_a_folder_that_cannot_be_listed_is_somebody_elses(tmp_path, monkeypatch, format):
    def closed(list_folder):
        def attempt(path="."):
            if str(path).rstrip("/").endswith("lost+found"):
                raise PermissionError(13, "Permission denied", str(path))
            return list_folder(path)

        return attempt

    (write(tmp_path / "c", weights(), format) / "lost+found").mkdir()
    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, closed(getattr(os, name)))
    write(tmp_path / "c", weights(1), format, overwrite=True)
    assert "lost+found/" in str(shardbook.convert(tmp_path / "c", tmp_path / "copy", to=format))
    assert shardbook.verify(tmp_path / "c").ok
