"""`latest`, `prune` and `average` on the runs of real trainers, and on what goes wrong in run folders."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardbook
from damage import begin_write, command, cut, flip, killed_at, names_below, put, snapshot, weights, write
from shardbook import CheckpointError

RUNS = Path(__file__).parents[1] / "data" / "runs"
LOGGED = "lightning_logs/version_0"
pytestmark = pytest.mark.filterwarnings("ignore:.*(tokenizer|optimizer state|torch.distributed is)")


def sample(name, tmp_path):
    run = shutil.copytree(RUNS / name, tmp_path / name, symlinks=True)
    age(run, 0)
    return run / LOGGED if (run / LOGGED / "checkpoints").exists() else run


def age(path, seconds):
    moment = time.time() - seconds
    for each in (path, *path.rglob("*")):
        os.utime(each, (moment, moment), follow_symlinks=False)


def ckpt(path, step, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": {"w": torch.ones(2)}, "global_step": step, **more}, path)


#: Each sample's newest resumable save, and what `--keep 1` removes.
EXPECTED = {
    "bridge": ("iter_0000006", ["iter_0000002", "iter_0000004"]),
    "bridge_weights_only": (None, []),
    "lightning": ("last.ckpt", ["epoch=0-step=2.ckpt"]),  # step 4 is the best
    "lightning_sharded": ("last.ckpt", ["epoch=0-step=2.ckpt"]),
    "lightning_weights_only": (None, []),
    "lightning_zero2": ("last.ckpt", ["epoch=0-step=2.ckpt"]),
    "lightning_zero3": ("epoch=1-step=4.ckpt", ["epoch=0-step=2.ckpt"]),
    "torchtitan": ("step-4", ["step-2"]),  # step 6 is the model alone
    "torchtitan_hf": ("step-4", ["step-2"]),
    "trainer": ("checkpoint-6", ["checkpoint-4"]),  # step 2 is the best
    **dict.fromkeys(
        [f"trainer_{way}" for way in ("ddp", "fsdp_full", "fsdp_sharded", "lora", "module", "zero2", "zero3")],
        ("checkpoint-6", ["checkpoint-2", "checkpoint-4"]),
    ),
    "trainer_only_model": (None, []),
    "verl": ("global_step_6", []),  # verl itself has removed parts of the others
    "verl_sft": ("global_step_6", ["global_step_4"]),
}


@pytest.mark.parametrize("name", json.loads((RUNS / "about.json").read_text()))
def test_real_runs(tmp_path, capsys, name):
    run, (newest, removed) = sample(name, tmp_path), EXPECTED[name]
    before = snapshot(run)
    status, out, _ = command(capsys, "latest", run)
    assert (status, Path(out.strip()).name) == ((0, newest) if newest else (3, ""))
    assert list(shardbook.prune(run, keep=1, dry_run=True).removed) == removed and snapshot(run) == before
    assert list(shardbook.prune(run, keep=1).removed) == removed
    assert snapshot(run) == {file: data for file, data in before.items() if set(removed).isdisjoint(file.parts)}
    assert not any(each.name in removed for each in run.rglob("*"))


@pytest.mark.parametrize(
    ("name", "file", "older"),
    [
        *[("trainer", f"checkpoint-6/{each}", "checkpoint-4") for each in ("trainer_state.json", "scheduler.pt")],
        ("trainer", "checkpoint-6/optimizer.pt", "checkpoint-4"),
        ("trainer", "checkpoint-6/model.safetensors", "checkpoint-4"),
        ("trainer_lora", "checkpoint-6/adapter_model.safetensors", "checkpoint-4"),
        ("trainer_lora", "checkpoint-6/optimizer.pt", "checkpoint-4"),
        ("trainer_fsdp_full", "checkpoint-6/optimizer.bin", "checkpoint-4"),
        ("trainer_fsdp_sharded", "checkpoint-6/optimizer_0/.metadata", "checkpoint-4"),
        ("trainer_zero3", "checkpoint-6/global_step6/zero_pp_rank_1_mp_rank_00_optim_states.pt", "checkpoint-4"),
        ("lightning_sharded", "checkpoints/epoch=1-step=6.ckpt/meta.pt", "epoch=1-step=4.ckpt"),
        ("torchtitan", "checkpoint/step-4/.metadata", "step-2"),
        ("bridge", "iter_0000006/metadata.json", "iter_0000004"),
        ("verl_sft", "global_step_6/optim_world_size_1_rank_0.pt", "global_step_4"),
    ],
)
@pytest.mark.parametrize("harm", [Path.unlink, cut])
def test_the_save_before_a_broken_one_is_chosen_and_kept(tmp_path, name, file, older, harm):
    run = sample(name, tmp_path)
    harm(run / file)
    for quick in (True, False):
        path = Path(shardbook.latest(run, quick=quick).path)
        assert path.name == older and older not in shardbook.prune(run, keep=1, quick=quick).removed


def test_a_flipped_bit_in_a_trainers_own_file(tmp_path):
    run = sample("verl_sft", tmp_path)
    file = run / "global_step_6" / "optim_world_size_1_rank_0.pt"
    flip(file, 200)
    assert shardbook.latest(run).step == 4


def test_verl_without_one_ranks_file_has_nothing_usable(tmp_path):
    run = sample("verl", tmp_path)
    (run / "global_step_6" / "critic" / "model_world_size_2_rank_1.pt").unlink()
    with pytest.raises(CheckpointError, match="(?s)not all 2 ranks.*lacks the critic"):
        shardbook.latest(run)


def test_bridge_resumes_from_its_own_tracker(tmp_path):
    run = sample("bridge", tmp_path)
    shutil.copyfile(run / "iter_0000002" / "train_state.pt", run / "latest_train_state.pt")
    assert shardbook.prune(run, keep=1).kept["iter_0000002"] == "latest_train_state.pt names it"


def test_a_save_of_step_0_is_committed_by_a_tracker_that_says_0(tmp_path):
    run = sample("verl", tmp_path)
    for name in ("global_step_2", "global_step_4"):
        shutil.rmtree(run / name, ignore_errors=True)
    save = (run / "global_step_6").rename(run / "global_step_0")
    (save / "data.pt").unlink()  # so only the tracker can show that the save was finished
    put(run / "latest_checkpointed_iteration.txt", "0")
    assert shardbook.latest(run).path == str(save)
    (run / "latest_checkpointed_iteration.txt").unlink()
    with pytest.raises(CheckpointError, match="data.pt, which is written after the weights, is missing"):
        shardbook.latest(run)


def read_hf(save):
    return load_file(save / "model.safetensors")


def read_dcp(save):
    stored = dcp.FileSystemReader(save).read_metadata().state_dict_metadata
    state = {key: torch.zeros(each.size) for key, each in stored.items() if key.startswith("state_dict.")}
    dcp.load(state, checkpoint_id=save)
    return state


@pytest.mark.parametrize(
    ("name", "saves", "read"),
    [
        ("trainer", "checkpoint-*", read_hf),
        ("trainer_only_model", "checkpoint-*", read_hf),
        ("trainer_module", "checkpoint-*", read_hf),
        ("verl_sft", "global_step_*/huggingface", read_hf),
        ("lightning", "checkpoints/epoch*", lambda file: torch.load(file, weights_only=False)["state_dict"]),
        ("lightning_sharded", "checkpoints/epoch*", read_dcp),
    ],
)
def test_the_average_of_a_real_run(tmp_path, name, saves, read):
    run = sample(name, tmp_path)
    inputs = [read(save) for save in run.glob(saves)]
    shardbook.average(checkpoint_dir=run, output=tmp_path / "mean", no_optimizer=True)
    found = {key: tensor.read() for key, tensor in shardbook.open(tmp_path / "mean").tensors.items()}
    expected = {
        key: torch.stack([each[key].double() for each in inputs]).mean(0).to(found[key].dtype) for key in inputs[0]
    }
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("name", "steps"),
    [(name, [2, 4, 6]) for name in ("bridge", "lightning_zero2", "torchtitan", "trainer_fsdp_sharded", "trainer_zero3")]
    + [("torchtitan_hf", [2, 4])],
)
def test_the_steps_that_an_average_takes(tmp_path, name, steps):
    report = shardbook.average(checkpoint_dir=sample(name, tmp_path), output=tmp_path / "mean")
    assert [source.step for source in report.sources] == steps


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("bert_step={}", "gpt_step={}"),
        ("bert_epoch=0-step={}", "gpt_epoch=0-step={}"),
        ("seed=1-step={}", "seed=2-step={}"),
        ("lr=0.1-step={}", "lr=0.01-step={}"),
        ("best_step={}", "step={}"),
        ("epoch=0-step={}-v1", "epoch=0-step={}"),
    ],
)
def test_runs_that_differ_in_their_names(tmp_path, first, second):
    for pattern, steps in ((first, (10, 20)), (second, (100, 200))):
        for step in steps:
            ckpt(tmp_path / f"{pattern.format(step)}.ckpt", step)
    removed = shardbook.prune(tmp_path, keep=1).removed
    assert removed == (f"{first.format(10)}.ckpt", f"{second.format(100)}.ckpt")


@pytest.mark.parametrize(
    "difference",
    [{"state_dict": {"w": torch.ones(3)}}, {"hyper_parameters": {"lr": 0.5}}, {"args": {"seed": 2}}, "started again"],
)
def test_runs_whose_names_are_alike(tmp_path, difference):
    for step in (100, 200):
        ckpt(tmp_path / f"step_{step}.ckpt", step)
    if difference == "started again":
        age(tmp_path, 600)
    for step in (10, 20):
        ckpt(tmp_path / f"step_{step}.ckpt", step, **({} if difference == "started again" else difference))
    report = shardbook.prune(tmp_path, keep=1)
    assert report.removed == ("step_10.ckpt", "step_100.ckpt") and "another run" in report.kept["step_20.ckpt"]


def test_a_trainer_run_with_another_history(tmp_path):
    run = sample("trainer_ddp", tmp_path)
    state = json.loads((run / "checkpoint-2" / "trainer_state.json").read_text())
    put(run / "checkpoint-2" / "trainer_state.json", json.dumps(state | {"log_history": [{"loss": 9.9, "step": 1}]}))
    with pytest.warns(UserWarning, match="checkpoint-2 and checkpoint-6 may be from different runs"):
        shardbook.average(checkpoint_dir=run, output=tmp_path / "mean")
    assert shardbook.prune(run, keep=1).removed == ("checkpoint-4",)


def test_a_metric_that_only_the_checkpoint_knows_and_a_list_of_the_best(tmp_path):
    names = [f"step={step}-dice={dice}.ckpt" for step, dice in enumerate((0.7, 0.2, 0.9, 0.1), 1)]
    best = {"monitor": "dice", "best_model_path": f"C:\\runs\\{names[2]}", "best_k_models": dict.fromkeys(names[::2])}
    for step, name in enumerate(names, 1):
        ckpt(tmp_path / name, step, callbacks={"ModelCheckpoint": best})
    assert shardbook.prune(tmp_path, keep=1).removed == (names[1],)


def test_whatever_is_referred_to_stays(tmp_path):
    run = tmp_path / "checkpoints"
    for step in range(1, 10):
        write(run / f"step_{step}", weights())
    (tmp_path / "best").symlink_to("checkpoints/step_1")
    (run / "exports").mkdir()
    (run / "exports" / "weights").symlink_to(run / "step_2" / "__0_0.distcp")
    (run / "best.txt").write_bytes("checkpoints/step_3\r\n".encode("utf-16"))
    (run / "step_8" / "BEST").touch()
    for sharer, holder in (("step_9", "step_5"), ("step_5", "step_4"), ("step_7", "step_6")):
        (run / sharer / "common.pt").unlink()
        (run / sharer / "common.pt").symlink_to(f"../{holder}/common.pt")
    assert shardbook.latest(tmp_path).path == str(run / "step_9")
    assert shardbook.prune(tmp_path, keep=1).removed == ("step_6", "step_7")


def test_other_files_in_a_pruned_save_stay_and_are_named(tmp_path):
    for step in (1, 2):
        write(tmp_path / f"step_{step}", weights())
    put(tmp_path / "step_1" / "eval.json")
    export = names_below(write(tmp_path / "step_1" / "hf", weights(), "hf"))
    report = shardbook.prune(tmp_path, keep=1)
    assert names_below(tmp_path / "step_1") == ["eval.json", *(f"hf/{name}" for name in export)]
    assert report.removed == ("step_1",) and "eval.json" in report.kept["step_1/"]


def test_exports_and_saves_without_their_optimizer_are_not_resumed_or_counted(tmp_path):
    write(tmp_path / "step_1", {**weights(), "optimizer.state.exp_avg.first.bias": torch.ones(12)})
    shardbook.convert(tmp_path / "step_1", tmp_path / "step_2", to="torch_dist", no_optimizer=True)
    write(tmp_path / "step_3", weights(), "hf")
    write(tmp_path / "step_4.safetensors", weights(), "safetensors")
    found = shardbook.latest(tmp_path)
    assert found.step == 1 and list(found.passed_over) == ["step_4.safetensors", "step_3", "step_2"]
    assert shardbook.prune(tmp_path, keep=1).removed == ()


@pytest.mark.parametrize(
    "name",
    [
        "lightning_logs/version_0/checkpoints/epoch=0-step=6.ckpt",
        "model_final.pt",
        "epoch_3.pth",
        "last.ckpt.part",
        "step_300/state.msgpack",
        "1000/default/_METADATA",
        "checkpoint_0/optimizer.bin",
        "run-0/checkpoint-5/trainer_state.json",
        *("ckpt_100", "snapshot_100.pkl", "last.tar", "model.PT", "epoch_3/state", ".checkpoints/step_100.pt"),
    ],
)
def test_whatever_looks_like_a_save_stops_a_fresh_start(tmp_path, capsys, name):
    logs = ("train.log", "123456/slurm.out", "eval/step_0/out.json", "wandb/latest-run/run.wandb", "checkpoints/.keep")
    for harmless in (*logs, "config.json", "model.py", "tokenizer.model", "data/train.bin", ".venv/lib/easy.pth"):
        put(tmp_path / harmless, '{"model_type": "toy"}')
    assert command(capsys, "latest", tmp_path)[0] == 1
    put(tmp_path / name)
    status, out, err = command(capsys, "latest", tmp_path)
    assert (status, out) == (3, "") and name.partition("/")[0] in err


def test_a_link_to_storage_that_is_not_there(tmp_path, capsys):
    (tmp_path / "checkpoints").symlink_to("/mnt/not-mounted")
    for folder in (tmp_path, tmp_path / "checkpoints", tmp_path / "checkpoints" / "run"):
        assert command(capsys, "latest", folder)[0] == 3


def test_prune_clears_what_dead_saves_left_and_no_living_one(tmp_path):
    def kill_saves():
        assert killed_at(8, lambda: write(tmp_path / "step_1", weights()))
        assert killed_at(12, lambda: write(tmp_path / "step_9", weights(), overwrite=True))

    for step in (2, 3, 9, 10):
        write(tmp_path / f"step_{step}", weights())
    for step in (2, 3, 10):
        (tmp_path / f"step_{step}" / "metadata.json").unlink()
    for step in (2, 10):
        age(tmp_path / f"step_{step}", 2 * 3600)
    shardbook.launch(kill_saves, 1)
    running = begin_write(tmp_path / "step_11")
    assert len(list(tmp_path.rglob("*.staging"))) == 3
    expected = shardbook.prune(tmp_path, keep=1, dry_run=True).removed
    assert shardbook.prune(tmp_path, keep=1).removed == expected and len(expected) == 3
    assert list(tmp_path.rglob("*.staging")) == [running.output.location.parent.path]
    assert sorted(each.name for each in tmp_path.glob("step_*")) == ["step_10", "step_3", "step_9"]
    running.abandon()


def test_an_old_unfinished_save_whose_weights_are_whole_stays(tmp_path):
    run = sample("trainer_ddp", tmp_path)
    (run / "checkpoint-2" / "trainer_state.json").unlink()
    age(run, 2 * 3600)
    assert shardbook.prune(run, keep=1).removed == ("checkpoint-4",)


def test_torchtitans_export_has_no_config_and_is_not_damaged():
    assert shardbook.verify(RUNS / "torchtitan_hf" / "checkpoint" / "step-6").ok


def adam():
    optimizer = torch.optim.Adam([weight := torch.ones(2, requires_grad=True)])
    weight.sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def test_a_save_that_is_written_under_two_names(tmp_path):
    for step in (100, 200, 300):
        torch.save(weights(), tmp_path / f"model_step_{step}.pt")
    for step in (100, 200):
        torch.save(adam(), tmp_path / f"optimizer_step_{step}.pt")
    assert shardbook.latest(tmp_path).path == str(tmp_path / "model_step_200.pt")
    assert sorted(shardbook.prune(tmp_path, keep=1).removed) == ["model_step_100.pt", "optimizer_step_100.pt"]


def test_a_step_that_one_rank_needs_stays_for_all(tmp_path):
    for rank, steps in enumerate([(1, 2, 3), (1, 2)]):
        for step in steps:
            torch.save(weights(), tmp_path / f"rank{rank}_step_{step}.pt")
    assert sorted(shardbook.prune(tmp_path, keep=1).removed) == ["rank0_step_1.pt", "rank1_step_1.pt"]


@pytest.mark.parametrize("format", ["torch_dist", "hf", "one file"])
def test_a_loop_that_puts_its_optimizer_beside_the_weights(tmp_path, format):
    for step in (1, 2, 3, 4):
        folder = tmp_path / f"step_{step}"
        write(
            *(
                (folder / "model.safetensors", weights(), "safetensors")
                if format == "one file"
                else (folder, weights(), format)
            )
        )
        if step < 4:
            torch.save(adam(), folder / "optimizer.pt")
    cut(tmp_path / "step_3" / "optimizer.pt")
    assert shardbook.latest(tmp_path).step == 2
    assert shardbook.prune(tmp_path, keep=1).removed == ("step_1",) and not (tmp_path / "step_1").exists()


def test_records_and_links_in_the_experiments_folder(tmp_path):
    for step in range(1, 8):
        ckpt(tmp_path / "checkpoints" / f"step_{step}00.pt", step * 100)
    put(tmp_path / "best.json", '{"best_step": 100, "loss": 0.600}')
    put(tmp_path / "checkpoints" / "best_name.txt", "step_200")
    put(tmp_path / "lora" / "adapter_config.json", '{"base_model_name_or_path": "checkpoints/step_300.pt"}')
    (tmp_path / "export" / "for-eval").mkdir(parents=True)
    (tmp_path / "export" / "for-eval" / "model.pt").symlink_to("../../checkpoints/step_400.pt")
    put(tmp_path / "metrics.json", '{"first": "step_600.pt", "best_checkpoint": "checkpoints/step_500.pt"}')
    assert shardbook.prune(tmp_path, keep=1).removed == ("step_600.pt",)


def test_latest_notes_a_run_that_was_started_again(tmp_path):
    ckpt(tmp_path / "step_200.ckpt", 200)
    age(tmp_path, 600)
    ckpt(tmp_path / "step_10.ckpt", 10)
    assert "step_10.ckpt was written after it" in shardbook.latest(tmp_path).notes[0]


def test_one_save_that_cannot_be_removed_does_not_stop_the_others(tmp_path, monkeypatch):
    def unlink(path, missing_ok, unlink=Path.unlink):
        if path.name == "step_1.ckpt":
            raise PermissionError(13, "Permission denied")
        unlink(path)

    for step in (1, 2, 3):
        ckpt(tmp_path / f"step_{step}.ckpt", step)
    monkeypatch.setattr(Path, "unlink", unlink)
    with pytest.raises(CheckpointError, match="Cannot remove step_1.ckpt: Permission denied. Removed step_2.ckpt"):
        shardbook.prune(tmp_path, keep=1)
