"""Checkpoints that DeepSpeed 0.20.3 writes now, what its own tools make of them, and how it fails."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import shardbook
from corpus import case, same_bits
from error_page import assert_quoted
from real_deepspeed import python, run_jobs
from shardbook.errors import CheckpointError, CheckpointWarning
from shardbook.training import GPT, GPTConfig, ToyLanguage

FROZEN = "decoder.layers.0.mlp.linear_fc2.weight"
AWKWARD = {"sizes": {"tie_embeddings": True, "vocab_size": 17}, "frozen": [FROZEN], "more_steps": 2}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4}}
CONTINUED = {
    "stage_0": {"world_size": 2, "zero": {"stage": 0}, **AWKWARD},
    "stage_1": {"world_size": 3, "zero": {"stage": 1}, **AWKWARD},
    "one_rank": {"world_size": 1, "zero": {"stage": 2}, **AWKWARD},
    "round_robin": {"world_size": 3, "zero": {"stage": 2, "round_robin_gradients": True}, **AWKWARD},
    "stage_3": {"world_size": 3, "zero": {"stage": 3, "sub_group_size": 300}, **AWKWARD},
    "sgd": {"world_size": 2, "zero": {"stage": 2}, "sgd": True, **AWKWARD},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    jobs = CONTINUED | {
        "fp16": {"world_size": 2, "zero": {"stage": 2}, "config": FP16, "frozen": [FROZEN]},
        "elastic": {"world_size": 2, "zero": {"stage": 2, "elastic_checkpoint": True}},
        "not_elastic": {"world_size": 2, "zero": {"stage": 2}},
        "moe": {"world_size": 2, "zero": {"stage": 1}, "kind": "moe", "steps": 0},
        "pipeline": {"world_size": 2, "zero": {"stage": 1}, "kind": "pipeline", "steps": 0},
        "fewer_ranks": CONTINUED["stage_1"] | {"world_size": 2, "resume": folder / "stage_1/checkpoint"},
        "no_latest": CONTINUED["stage_1"] | {"world_size": 1, "resume": folder / "stage_1/checkpoint/global_step2"},
    }
    run_jobs(folder, jobs)
    return folder


@pytest.mark.parametrize("name", CONTINUED)
def test_plain_pytorch_continues_as_deepspeed_did(runs, name, tmp_path):
    theirs = torch.load(runs / name / "result.pt")
    shardbook.convert(runs / name / "checkpoint", tmp_path / "whole.safetensors", to="safetensors")
    stored, checkpoint = load_file(tmp_path / "whole.safetensors"), shardbook.open(runs / name / "checkpoint")

    model = GPT(GPTConfig(**theirs["sizes"]))
    model.load_state_dict({key: stored[key] for key in model.state_dict()})
    trained = {key: parameter for key, parameter in model.named_parameters() if key != FROZEN}
    groups = [
        {"params": [each for each in trained.values() if each.ndim > 1], "weight_decay": 0.1},
        {"params": [each for each in trained.values() if each.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9) if name == "sgd" else torch.optim.AdamW(groups, lr=1e-2)
    for key, parameter in trained.items():
        kinds = ["momentum_buffer"] if name == "sgd" else ["exp_avg", "exp_avg_sq"]
        optimizer.state[parameter] = {kind: stored[f"optimizer.state.{kind}.{key}"] for kind in kinds}
        optimizer.state[parameter]["step"] = torch.tensor(float(checkpoint.step))

    data = ToyLanguage(theirs["sizes"]["vocab_size"], theirs["sizes"]["sequence_length"])
    for step in (2, 3):
        tokens, targets = data.batch(12 * step, 12)
        model.zero_grad()
        F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)  # DeepSpeed's default
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), theirs["weights"], rtol=0, atol=2e-5)


def zero_to_fp32(run, output):
    return python("-m", "deepspeed.utils.zero_to_fp32", run, output)


@pytest.mark.parametrize(("name", "left_out"), [("stage_1", {FROZEN}), ("stage_3", set()), ("fp16", set())])
def test_zero_to_fp32_gives_our_weights_less_those_frozen_in_stage_1(runs, name, left_out, tmp_path):
    assert zero_to_fp32(runs / name / "checkpoint", tmp_path).returncode == 0
    theirs, ours = torch.load(tmp_path / "pytorch_model.bin"), shardbook.open(runs / name / "checkpoint").tensors
    assert {key for key in ours if not key.startswith("optimizer.")} - set(theirs) == left_out
    assert [key for key in theirs if not same_bits(ours[key].read(), theirs[key].float())] == []


def test_elastic_checkpoint_changes_no_tensor(runs):
    elastic, plain = (shardbook.open(runs / name / "checkpoint").tensors for name in ("elastic", "not_elastic"))
    assert list(elastic) == list(plain)
    assert all(same_bits(elastic[key].read(), plain[key].read()) for key in plain)


def to_universal(runs, name, output):
    folders = ("--input_folder", runs / name / "checkpoint/global_step2", "--output_folder", output)
    workers = ("--num_extract_workers", "1", "--num_merge_workers", "1")
    done = python("-m", "deepspeed.checkpoint.ds_to_universal", *folders, *workers)
    assert done.returncode == 0, done.stderr[-2000:]


def test_a_universal_checkpoint_equals_its_source(runs, tmp_path):
    to_universal(runs, "stage_3", tmp_path / "universal")
    assert shardbook.diff(tmp_path / "universal", runs / "stage_3/checkpoint").equal


def test_ds_to_universal_scrambles_round_robin_and_we_say_so(runs, tmp_path):
    to_universal(runs, "round_robin", tmp_path / "universal")
    with pytest.warns(CheckpointWarning, match="scrambles"):
        universal = shardbook.open(tmp_path / "universal").tensors
    source = shardbook.open(runs / "round_robin/checkpoint").tensors
    assert any(not torch.equal(universal[key].read(), source[key].read()) for key in source)


@pytest.mark.parametrize(("name", "layout"), [("moe", "mixture-of-experts"), ("pipeline", "pipeline-parallel")])
def test_real_layouts_that_we_cannot_rebuild_are_refused_by_name(runs, name, layout):
    with pytest.raises(CheckpointError, match=f"is from a {layout}"):
        shardbook.open(runs / name / "checkpoint")


def test_error_resuming_on_another_world_size(runs):
    assert_quoted("Another DP world size", (runs / "fewer_ranks/error.txt").read_text())


def test_error_loading_a_tag_folder_loads_nothing_and_raises_nothing(runs):
    assert torch.load(runs / "no_latest/result.pt") == "nothing was loaded"


def test_error_zero_to_fp32_without_latest_or_a_rank_file(tmp_path):
    run = shutil.copytree(case("deepspeed", "zero2_ws3_fp32_round_robin") / "checkpoint", tmp_path / "run")
    assert_quoted("Unable to find latest", zero_to_fp32(run / "global_step3", tmp_path / "out").stderr)
    (run / "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
    assert_quoted("Fewer optim_states files than expected", zero_to_fp32(run, tmp_path / "out").stderr)
