"""nemo-toolkit 2.7.3, and the Lightning 2.4 that it brings, load what we write. One process does every job."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import schedule_table
import shardbook
from corpus import case
from error_page import assert_quoted
from peers import peer_python
from rank_layouts import assert_same, pack, read_all

NEMO, CKPT = case("nemo", "nemo_tokenizer"), case("nemo", "ckpt_last")
SHARDED = case("nemo", "gpt_sharded_torch_dist") / "checkpoint.nemo"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("nemo")


@pytest.fixture(scope="module")
def results(folder):
    def converted(source, name, **options):
        shardbook.convert(source, folder / name, to=name.rpartition(".")[2], **options)
        return folder / name

    original = shardbook.open(NEMO / "checkpoint.nemo")
    jobs = {
        "repacked": ("restore", converted(NEMO / "checkpoint.nemo", "repacked.nemo")),
        "from ckpt": ("restore", converted(CKPT / "checkpoint.ckpt", "trained.nemo")),
        "gpt": ("read_without_class", converted(SHARDED, "gpt.nemo", tp=1)),
        "their ckpt": ("resume", CKPT / "checkpoint.ckpt"),
        "our ckpt": ("resume", converted(CKPT / "checkpoint.ckpt", "copy.ckpt")),
        "from nemo": (
            "load_from_checkpoint",
            converted(case("nemo", "nemo_bf16_tied") / "checkpoint.nemo", "tied.ckpt"),
        ),
        "no artifact": (
            "restore",
            pack(folder / "lost.nemo", original.config, {"model_weights.ckpt": read_all(original)}),
        ),
        "sharded": ("read_without_class", converted(SHARDED, "sharded.nemo")),
        "ckpt as nemo": ("restore", CKPT / "checkpoint.ckpt"),
        "tokenizer elsewhere": ("load_from_checkpoint", CKPT / "checkpoint.ckpt"),
        "last_epoch": ("schedule", schedule_table.NEMO | {"peak": schedule_table.PEAK, "steps": 1, "last_epoch": 3}),
        "schedule": (
            "schedule",
            schedule_table.NEMO | {"peak": schedule_table.PEAK, "steps": len(schedule_table.RATES)},
        ),
    }
    command = [peer_python("nemo"), "-c", "import tiny_lm; tiny_lm.main()", json.dumps(jobs, default=str), "results.pt"]
    # Lightning 2.4 leaves weights_only to torch, whose default now refuses NeMo's own files.
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return torch.load(folder / "results.pt")


def succeeded(result):
    assert not isinstance(result, str), result
    return result


def test_nemo_restores_a_repacked_archive_with_its_artifacts(results):
    restored, original = succeeded(results["repacked"]), shardbook.open(NEMO / "checkpoint.nemo")
    assert_same(restored["weights"], load_file(NEMO / "expected.safetensors"))
    assert sorted(restored["files"].values()) == sorted(file.read_bytes() for file in original.artifacts.values())
    assert restored["config"]["labels"] == [" ", "a", "é", "'", "no", "on"]


def test_nemo_restores_a_packed_ckpt(results):
    assert_same(succeeded(results["from ckpt"])["weights"], load_file(CKPT / "expected.safetensors"))


def test_nemo_reads_the_config_and_weights_of_a_regular_gpt(results):
    read, stacked = succeeded(results["gpt"]), load_file(SHARDED.parent / "expected.safetensors")
    assert (read["config"]["num_layers"], read["config"]["tensor_model_parallel_size"]) == (2, 1)
    for layer in range(2):
        fc1 = read["weights"][f"model.decoder.layers.{layer}.mlp.linear_fc1.weight"]
        assert torch.equal(fc1, stacked["model.decoder.layers.mlp.linear_fc1.weight"][layer])


def test_lightning_resumes_from_our_copy_as_from_the_original(results):
    ours = succeeded(results["our ckpt"])
    assert_same(ours, succeeded(results["their ckpt"]))
    assert ours["optimizer"][0]["step"] == 8


def test_lightning_builds_a_nemo_model_from_a_ckpt_made_of_a_nemo(results):
    expected = load_file(case("nemo", "nemo_bf16_tied") / "expected.safetensors")
    found = succeeded(results["from nemo"])["weights"]
    assert_same({name: found[name].to(expected[name].dtype) for name in found}, expected)


def test_the_schedule_that_the_guide_translates(results):
    assert succeeded(results["schedule"]) == pytest.approx(schedule_table.RATES, abs=1e-6)


@pytest.mark.parametrize(
    ("job", "heading"),
    [
        ("sharded", "No model_weights.ckpt"),
        ("ckpt as nemo", "Not a gzip file"),
        ("tokenizer elsewhere", "src path does not exist"),
        ("last_epoch", "initial_lr is not specified"),
    ],
)
def test_errors_that_the_guide_quotes(results, job, heading):
    assert_quoted(heading, results[job])


def test_a_missing_artifact_is_a_bare_assertion(results):
    assert results["no artifact"] == "AssertionError: "
