"""``--to megatron_lm``: what the run folder holds, and what it may replace."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

import shardbook
from corpus import BUNDLED, case
from real_models import assert_same, published, tensors_of
from shardbook import CheckpointError, convert
from shardbook.cli.main import main
from shardbook.formats import registry
from tiny_models import TRANSFORMERS, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")
TRACKER = "latest_checkpointed_iteration.txt"
BRIDGE_RUN = Path(__file__).parents[1] / "data/runs/bridge"
QWEN3 = case("models", "qwen3_mlm_local_tp2")


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("folder", sorted((BUNDLED / "models").iterdir()), ids=lambda folder: folder.name)
def test_a_run_folder_from_either_side_is_the_model(folder, tmp_path):
    source = published(folder, tmp_path / "hf")
    for name, start in (("from_hf", source), ("from_megatron", folder / "checkpoint")):
        report = convert(start, tmp_path / name, to="megatron_lm")
        assert shardbook.verify(tmp_path / name).ok
        assert bool(report.arguments) != folder.name.startswith(("gemma", "olmoe"))
        assert shardbook.inspect(tmp_path / name).arguments == report.arguments
        assert convert(tmp_path / name, tmp_path / f"{name}_back", to="hf").notes == []
        assert_same(tensors_of(tmp_path / f"{name}_back"), tensors_of(source))


def by_flag(words):
    pairs = zip(words, [*words[1:], "--"], strict=True)
    return {flag: True if value.startswith("--") else value for flag, value in pairs if flag.startswith("--")}


@pytest.mark.parametrize("folder", sorted((BUNDLED / "models").glob("*_mlm_*")), ids=lambda folder: folder.name)
def test_the_flags_agree_with_those_that_made_a_real_checkpoint(folder):
    theirs = by_flag(json.loads((folder / "about.json").read_text())["command_line"].split())
    ours = by_flag(shardbook.inspect(folder / "checkpoint").arguments)
    shared = (ours.keys() & theirs.keys()) - {"--vocab-size", "--moe-layer-freq"}
    assert len(shared) > 8 and {flag: float(ours[flag]) for flag in shared if ours[flag] != theirs[flag]} == {
        flag: float(theirs[flag]) for flag in shared if ours[flag] != theirs[flag]
    }
    switches = {"--swiglu", "--squared-relu", "--qk-layernorm", "--disable-bias-linear", "--apply-layernorm-1p"}
    assert ours.keys() & switches == theirs.keys() & switches


def test_json_has_the_arguments(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["convert", str(QWEN3 / "checkpoint"), str(tmp_path / "run"), "--to", "megatron_lm", "--json"])
    assert by_flag(json.loads(capsys.readouterr().out)["arguments"])["--norm-epsilon"] == "1e-06"
    assert (tmp_path / "run" / TRACKER).read_text() == "release"


def test_a_run_of_bridge_keeps_its_place_in_the_data_and_its_own_files(tmp_path):
    convert(BRIDGE_RUN, tmp_path / "run", to="megatron_lm")
    assert (tmp_path / "run" / TRACKER).read_text() == "6"
    common = shardbook.open(tmp_path / "run").common
    assert (common["args"].consumed_train_samples, common["opt_param_scheduler"]["num_steps"]) == (12, 12)
    for name in ("run_config.yaml", "train_state.pt"):
        assert (tmp_path / "run/iter_0000006" / name).read_bytes() == (BRIDGE_RUN / "iter_0000006" / name).read_bytes()

    convert(BRIDGE_RUN, tmp_path / "alone", to="megatron_lm", no_optimizer=True)
    assert not (tmp_path / "alone/release/train_state.pt").exists()
    assert not hasattr(shardbook.open(tmp_path / "alone").common["args"], "consumed_train_samples")


def test_an_existing_run_gains_an_iteration_only_on_request_and_loses_nothing(tmp_path):
    run = shutil.copytree(BRIDGE_RUN, tmp_path / "run")
    with pytest.raises(CheckpointError, match="Megatron-Bridge would go on loading"):
        convert(QWEN3 / "checkpoint", run, to="megatron_lm", overwrite=True)
    (run / "latest_train_state.pt").unlink()
    before = files_in(run)
    with pytest.raises(CheckpointError, match="already exists"):
        convert(QWEN3 / "checkpoint", run, to="megatron_lm")
    with pytest.raises(CheckpointError, match="would replace the input"):
        convert(run, run, to="megatron_lm", no_optimizer=True, overwrite=True)
    assert files_in(run) == before
    for _ in range(2):
        convert(QWEN3 / "checkpoint", run, to="megatron_lm", overwrite=True)
    assert (before | {TRACKER: b"release"}).items() <= files_in(run).items()


def test_other_folders_are_left_alone(tmp_path):
    convert(QWEN3 / "checkpoint", tmp_path / "bare", to="torch_dist")
    with pytest.raises(CheckpointError, match="is a checkpoint, and a run folder holds checkpoints"):
        convert(QWEN3 / "checkpoint", tmp_path / "bare", to="megatron_lm", overwrite=True)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("mine")
    with pytest.raises(CheckpointError, match="holds other files"):
        convert(QWEN3 / "checkpoint", tmp_path / "notes", to="megatron_lm")


def test_a_damaged_source_leaves_no_tracker(tmp_path):
    source = shutil.copytree(QWEN3 / "checkpoint", tmp_path / "source")
    values = shardbook.open(source).tensors["decoder.final_layernorm.weight"].read().view(torch.uint8).numpy().tobytes()
    file = next(each for each in source.glob("*/*.distcp") if values in each.read_bytes())
    file.write_bytes(file.read_bytes().replace(values, bytes(len(values))))
    with pytest.raises(CheckpointError, match="corrupt"):
        convert(source, tmp_path / "run", to="megatron_lm")
    assert not (tmp_path / "run").exists() or not files_in(tmp_path / "run")


def test_an_average_of_runs_is_still_a_bare_checkpoint_unless_asked(tmp_path):
    steps = [BRIDGE_RUN / "iter_0000004", BRIDGE_RUN / "iter_0000006"]
    assert shardbook.average(steps, tmp_path / "bare").format == "torch_dist"
    shardbook.average(steps, tmp_path / "run", to="megatron_lm", no_optimizer=True)
    assert shardbook.diff(tmp_path / "bare", tmp_path / "run", no_optimizer=True).changed == {}


@pytest.mark.skipif(TRANSFORMERS < (4, 57), reason="older versions lack some of these families")
@pytest.mark.parametrize(
    ("model_type", "fields", "lacking", "has_run_config"),
    [
        ("gemma", {"head_dim": 8}, "apply_embedding_scaling=True", True),
        ("llama", {"hidden_act": "gelu"}, "activation='geglu'", True),
        ("starcoder2", {"use_bias": False}, "activation='openai-gelu'", True),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.5}}, "rope_scaling=", True),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_scaling=", False),
        ("mixtral", {"num_experts_per_tok": 1}, "moe_router_topk=1", False),
        ("falcon", {}, "parallel_attention=True", False),
    ],
)
def test_what_the_trainer_cannot_build_is_named_and_gets_no_flags(
    model_type, fields, lacking, has_run_config, tmp_path
):
    source = save_model(tmp_path / "hf", model_type, **fields)
    if not has_run_config:
        with pytest.raises(CheckpointError, match=f"Neither .* can build a model with .*{lacking}"):
            convert(source, tmp_path / "run", to="megatron_lm")
        return
    report = convert(source, tmp_path / "run", to="megatron_lm")
    assert report.arguments == [] and any("has no flag for" in note and lacking in note for note in report.notes)
    assert "args" not in shardbook.open(tmp_path / "run").common
    assert "_target_" in yaml.safe_load((tmp_path / "run/release/run_config.yaml").read_text())["model"]


def test_a_model_that_is_not_megatrons_is_refused(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "state.pt")
    with pytest.raises(CheckpointError, match="neither a GPT nor a distributed checkpoint"):
        convert(tmp_path / "state.pt", tmp_path / "run", to="megatron_lm")


def test_a_cached_run_folder_that_was_trained_into_is_not_reused(tmp_path, monkeypatch):
    monkeypatch.setenv("NRL_MEGATRON_CHECKPOINT_DIR", str(tmp_path))
    run = Path(convert(QWEN3 / "checkpoint", to="megatron_lm").destination)
    assert convert(QWEN3 / "checkpoint", to="megatron_lm").reused
    shutil.copytree(QWEN3 / "checkpoint", run, dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="a run has since saved into it"):
        convert(QWEN3 / "checkpoint", to="megatron_lm")
    assert list(shardbook.average(checkpoint_dir=run, name_prefix="mean").skipped) == ["release"]


def test_state_that_megatron_saved_wrongly_is_not_passed_on(tmp_path):
    with pytest.raises(CheckpointError, match="do not round to that weight"):
        convert(case("faulty", "padded_fully_reshardable") / "checkpoint", tmp_path / "run", to="megatron_lm")
    assert not (tmp_path / "run" / TRACKER).exists()


def test_optimizer_state_that_is_tied_to_its_layout_says_so(tmp_path):
    source = shardbook.open(BRIDGE_RUN)
    tied = source.common | {"optimizer": {"param_state_sharding_type": "dp_zero_gather_scatter"}}
    registry.write(replace(source, common=tied), tmp_path / "old", "torch_dist")
    assert "TP and PP may not" in str(convert(tmp_path / "old", tmp_path / "same", to="megatron_lm"))
    with pytest.raises(CheckpointError, match="dp_zero_gather_scatter.*--no-optimizer"):
        convert(tmp_path / "old", tmp_path / "other", to="megatron_lm", tp=2)


def test_ep_is_refused_where_it_cannot_be_honoured(tmp_path):
    source = shardbook.open(case("models", "optim_mixtral_te_ep2") / "checkpoint")
    tied = source.common | {"optimizer": {"param_state_sharding_type": "dp_zero_gather_scatter"}}
    registry.write(replace(source, common=tied), tmp_path / "old", "torch_dist")
    with pytest.raises(CheckpointError, match="--ep needs dp_reshardable or fully_reshardable"):
        convert(tmp_path / "old", tmp_path / "run", to="megatron_lm", ep=1)


def test_inspect_repeats_the_warning_about_the_rope_factor(tmp_path):
    rope = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    source = published(QWEN3, tmp_path / "hf", rope_scaling=rope | {"original_max_position_embeddings": 8192})
    convert(source, tmp_path / "run", to="megatron_lm")
    assert "ignores --rope-scaling-factor" in str(shardbook.inspect(tmp_path / "run"))
