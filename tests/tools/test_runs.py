import argparse
import json
import shutil

import pytest
import torch

import shardbook
from corpus import case
from damage import begin_write, command, copy, cut, find, flip, snapshot, stored, weights, write
from shardbook import CheckpointError
from shardbook.tools.runs.folder import TRACKER, step_in_name


def nemo_name(step, ending=""):
    return f"megatron_gpt--val_loss={9 - step / 1000:.2f}-step={step}-consumed_samples={4 * step}.0{ending}"


def run_of(folder, *names):
    for name in names:
        write(folder / name, weights(), "ckpt" if name.endswith(".ckpt") else "torch_dist")
    return folder


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("megatron_gpt--val_loss=4.53-step=6-consumed_samples=24.0", 6),
        ("megatron_gpt--val_loss=4.53-step=60-consumed_samples=6.0-last.ckpt", 60),
        ("iter_0000006", 6),
        ("global_step16", 16),
        ("epoch=3-step=600-v1.ckpt", 600),
        ("checkpoint-500", 500),
        ("1000", 1000),
        ("warmup_step_5_run--step=7", 7),
        ("llama-7b", None),
        ("timestep=4", None),
        ("name--val_loss=4.6339-epoch=0.ckpt", None),
    ],
)
def test_steps_in_names(name, step):
    assert step_in_name(name) == step


def test_latest_sorts_by_number_and_prints_the_path_alone(tmp_path, capsys):
    run_of(tmp_path, "step_9", "step_100", "step_20")
    (tmp_path / "step_200.log").write_text("loss 2.3")
    (tmp_path / "step_300").mkdir()
    (tmp_path / "step_300" / "samples.txt").write_text("once upon a time")
    assert command(capsys, "latest", f"{tmp_path}/") == (0, f"{tmp_path}/step_100\n", "")


def test_of_two_last_checkpoints_the_whole_one_is_chosen(tmp_path, capsys):
    older, newer = nemo_name(100, "-last"), nemo_name(200, "-last")
    run_of(tmp_path, older, newer)
    cut(next((tmp_path / newer).glob("*.distcp")))
    before = snapshot(tmp_path)
    for flags in ((), ("--quick",)):
        status, out, err = command(capsys, "latest", tmp_path, *flags)
        assert (status, out) == (0, f"{tmp_path / older}\n")
        assert f"passed over {newer}" in err and "cut short" in err
    assert snapshot(tmp_path) == before


def test_a_flipped_bit_or_a_diverged_run_is_passed_over(tmp_path):
    run_of(tmp_path, "step_1", "step_2")
    write(tmp_path / "step_3", {"weight": torch.tensor([float("nan")])})
    flip(*find(tmp_path / "step_2", weights()["first.bias"]))
    found = shardbook.latest(tmp_path)
    assert found.step == 1 and "NaN" in found.passed_over["step_3"] and "corrupt" in found.passed_over["step_2"]
    assert shardbook.latest(tmp_path, quick=True).step == 3


def unfinished_by_marker(run):
    (run_of(run, nemo_name(5, ".ckpt")) / nemo_name(5, "-unfinished")).touch()


@pytest.mark.parametrize(
    "make",
    [
        lambda run: (run_of(run, "step_5") / "step_5" / "metadata.json").unlink(),
        lambda run: (run / "iter_0000005").mkdir(),
        lambda run: (run / ".step_5.0123abcd.staging").mkdir(),
        lambda run: (run / nemo_name(5, "-unfinished")).touch(),
        lambda run: (run / "last.ckpt").touch(),
        lambda run: (run / TRACKER).write_text("5"),
        unfinished_by_marker,
    ],
)
def test_none_usable_is_not_the_same_as_none_yet(tmp_path, capsys, make):
    assert command(capsys, "latest", tmp_path)[:2] == (1, "")
    assert command(capsys, "latest", tmp_path / "first-job")[:2] == (1, "")
    assert shardbook.latest(tmp_path).path is None
    make(tmp_path)
    assert command(capsys, "latest", tmp_path)[:2] == (3, "")
    status, out, _ = command(capsys, "latest", tmp_path, "--json")
    assert status == 3 and len(json.loads(out)["passed_over"]) == 1
    with pytest.raises(CheckpointError, match="None of the checkpoints"):
        shardbook.latest(tmp_path)


def test_a_real_nemo_run(tmp_path):
    run = copy(stored(case("nemo", "ckpt_run")), tmp_path).rename(tmp_path / "checkpoints")
    assert shardbook.latest(tmp_path).path.endswith("step=6-consumed_samples=24.0-last.ckpt")
    (oldest,) = run.glob("*step=2-*")
    shutil.copy(oldest, str(oldest).replace(".ckpt", "-EMA.ckpt"))
    assert len(shardbook.prune(run, keep=2).removed) == 2
    assert sorted(map(step_in_name, names_in(run))) == [4, 6, 6]


def test_steps_are_read_from_files_whose_names_have_none(tmp_path):
    for loss, epoch, step in ((1.5, 9, 90), (2.5, 10, 100), (0.5, 2, 20)):
        state = {"state_dict": weights(), "global_step": step}
        torch.save(state, tmp_path / f"asr--val_loss={loss}-epoch={epoch}.ckpt")
    assert shardbook.latest(tmp_path).step == 100
    assert shardbook.prune(tmp_path, keep=2).removed == ("asr--val_loss=0.5-epoch=2.ckpt",)


def test_per_rank_files_go_together(tmp_path):
    config = {"tensor_model_parallel_size": 2}
    for rank in range(2):
        (tmp_path / f"mp_rank_0{rank}").mkdir()
        for step in (1, 2, 3)[: 3 - rank]:
            state = {"state_dict": {"norm.weight": torch.ones(4)}, "hyper_parameters": {"cfg": config}}
            torch.save(state, tmp_path / f"mp_rank_0{rank}" / nemo_name(step, ".ckpt"))
    assert shardbook.latest(tmp_path).step == 2
    shardbook.prune(tmp_path, keep=1)
    assert sorted(step_in_name(file.name) for file in tmp_path.rglob("*.ckpt")) == [2, 2, 3]


def test_megatron_lm_runs(tmp_path):
    run_of(tmp_path, "iter_0000010", "iter_0000020", "iter_0000030")
    (tmp_path / "iter_0000040" / "mp_rank_00").mkdir(parents=True)
    state = {"model": weights(), "iteration": 40, "args": argparse.Namespace(), "checkpoint_version": 3.0}
    torch.save(state, tmp_path / "iter_0000040" / "mp_rank_00" / "model_optim_rng.pt")
    (tmp_path / TRACKER).write_bytes(b"\xef\xbb\xbf10\r\n")
    found = shardbook.latest(tmp_path)
    assert found.step == 30 and "still says 10" in found.passed_over["iter_0000040"]
    assert found.notes == (f"note: {TRACKER} names iter_0000010.",)
    assert shardbook.prune(tmp_path, keep=1).removed == ("iter_0000020",)
    (tmp_path / TRACKER).write_text("40")
    assert shardbook.latest(tmp_path).step == 40


def test_deepspeed_runs(tmp_path):
    tag = next(each for each in stored(case("deepspeed", "zero1_ws2_fp32")).iterdir() if each.is_dir())
    for step in (1, 2, 3, 10, 20):
        shutil.copytree(tag, tmp_path / f"global_step{step}")
    (tmp_path / "latest").write_text("global_step20")
    (tmp_path / "zero_to_fp32.py").touch()
    (tmp_path / "global_step20" / "zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
    (tmp_path / "global_step2" / "mp_rank_01_model_states.pt").touch()
    found = shardbook.latest(tmp_path)
    assert found.step == 10 and "zero_pp_rank_1_mp_rank_00_optim_states.pt" in found.passed_over["global_step20"]
    assert shardbook.prune(tmp_path, keep=1).removed == ("global_step1", "global_step3")


def test_keep_one_spares_the_whole_checkpoint_while_its_successor_is_written(tmp_path):
    run_of(tmp_path, "step_500", "step_1000")
    (tmp_path / "step_1000" / "metadata.json").unlink()
    ours = begin_write(tmp_path / "step_1500")
    before = names_in(tmp_path)
    assert shardbook.prune(tmp_path, keep=1).removed == ()
    assert names_in(tmp_path) == before and len(before) == 3
    ours.abandon()


def test_prune_counts_only_good_checkpoints(tmp_path, capsys):
    run_of(tmp_path, *(f"step_{step}" for step in range(1, 6)))
    flip(*find(tmp_path / "step_4", weights()["first.bias"]))
    before = snapshot(tmp_path)
    status, out, _ = command(capsys, "prune", tmp_path, "--keep", 2, "--dry-run")
    assert status == 0 and out.endswith("would remove step_1\nwould remove step_2\n") and snapshot(tmp_path) == before
    command(capsys, "prune", tmp_path, "--keep", 2)
    assert names_in(tmp_path) == ["step_3", "step_4", "step_5"]


def test_prune_leaves_what_it_does_not_own(tmp_path):
    run = run_of(tmp_path / "run", "step_1", "step_2", "step_3", "step_4", "step_9", "step_5_keep", "best_step_2")
    write(run / "final", weights(), common={"iteration": 3})
    shardbook.average([run / "step_1", run / "step_2"], run / "step_6")
    (run / "step_7").symlink_to(write(tmp_path / "elsewhere", weights()))
    (run / "best").symlink_to("step_2")
    (run / "step_8").mkdir()
    (run / "step_8" / "notes.txt").write_text("mine")
    overwriting = begin_write(run / "step_3", overwrite=True)
    (run / "step_4" / "metadata.json").unlink()
    before = names_in(run)
    assert shardbook.prune(run, keep=1).removed == ("step_1",)
    assert names_in(run) == [name for name in before if name != "step_1"]
    overwriting.abandon()


def test_an_average_is_not_a_place_to_resume(tmp_path):
    run_of(tmp_path, "step_1", "step_2")
    shardbook.average(checkpoint_dir=tmp_path, name_prefix="step_2")
    shardbook.average([tmp_path / "step_1", tmp_path / "step_2"], tmp_path / "step_3")
    assert shardbook.latest(tmp_path).path == str(tmp_path / "step_2")


def test_an_overwrite_killed_between_its_renames_is_seen_through(tmp_path):
    run_of(tmp_path, "step_1", "step_2")
    (tmp_path / "step_2").rename(tmp_path / ".step_2.replaced")
    assert shardbook.latest(tmp_path).path == str(tmp_path / "step_2")


def test_prune_finishes_the_work_of_one_that_was_killed(tmp_path):
    run_of(tmp_path, "step_1", ".shardbook-pruned-0123abcd/0")
    shardbook.prune(tmp_path, keep=1)
    assert names_in(tmp_path) == ["step_1"]


def test_bad_requests(tmp_path, capsys):
    run_of(tmp_path, "step_1")
    for arguments, message in (
        (("prune", tmp_path, "--keep", 0), "1 or more"),
        (("prune", tmp_path / "absent", "--keep", 1), "not a folder"),
        (("prune", tmp_path / "step_1", "--keep", 1), "itself a checkpoint"),
        (("latest", tmp_path / "step_1"), "itself a checkpoint"),
    ):
        status, _, err = command(capsys, *arguments)
        assert status == 2 and message in err
