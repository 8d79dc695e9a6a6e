"""FSDP names a moment by its weight and then its kind, where Megatron puts the kind first."""

import pytest
import torch

import shardbook
from corpus import BUNDLED
from shardbook.models.optimizer import per_weight_state

RUNS = BUNDLED.parent / "runs"


@pytest.mark.parametrize(
    "parts",
    [
        ("optimizer.state.", "layers.0.weight", ".exp_avg"),
        ("optimizer.state.", "model.layers.0.mlp.experts.down_proj", ".exp_avg_sq"),
        ("optimizer.state.", "scale", ".step"),
        ("optimizer.state.", "norm.bias", ".kahan_compensation"),
        ("optimizer_0.state.", "net.state.weight", ".momentum_buffer"),
        ("app.optim.state.", "net.weight", ".exp_avg"),
        ("state.", "lm_head.weight", ".exp_avg"),
        ("optimizer.state.exp_avg.", "decoder.layers.mlp.linear_fc1.weight", ""),
        ("optimizer.state.exp_avg.", "quantizer.step", ""),
        ("chained_1.optimizer.state.fp32_param.", "output_layer.weight", ""),
    ],
    ids="".join,
)
def test_the_weight_in_a_name(parts):
    assert per_weight_state("".join(parts)) == parts


@pytest.mark.parametrize("name", ["state.model.weight", "encoder.state.proj.step", "optimizer.param_groups.0.lr"])
def test_names_that_are_no_weights_state(name):
    assert per_weight_state(name) is None


@pytest.mark.parametrize(
    ("path", "row"),
    [
        ("torchtitan/checkpoint/step-2", "optimizer.state.*.exp_avg_sq"),
        ("trainer_fsdp_sharded/checkpoint-2/optimizer_0", "optimizer.state.*.exp_avg_sq"),
        ("trainer_fsdp_full/checkpoint-2/optimizer.bin", "state.*.exp_avg_sq"),
        ("verl/global_step_6/actor/optim_world_size_2_rank_0.pt", "state.*.exp_avg_sq"),
        ("lightning_sharded/lightning_logs/version_0/checkpoints/last.ckpt", "optimizer_0.state.*.exp_avg_sq"),
    ],
)
def test_real_state_is_folded_by_kind_and_never_cast(path, row, tmp_path):
    assert f"\n{row} " in str(shardbook.inspect(RUNS / path))
    shardbook.convert(RUNS / path, tmp_path / "cast", to="safetensors", dtype="float16")
    for name, tensor in shardbook.open(tmp_path / "cast").tensors.items():
        assert tensor.dtype == (torch.float16 if name.endswith((".weight", ".bias")) else torch.float32), name


def test_no_optimizer_leaves_the_weights(tmp_path):
    shardbook.convert(RUNS / "torchtitan/checkpoint/step-2", tmp_path / "out", to="safetensors", no_optimizer=True)
    assert sorted(shardbook.open(tmp_path / "out").tensors) == ["lm_head.weight", "tok_embeddings.weight"]


def test_diff_matches_moments_under_a_wrappers_prefix(tmp_path):
    for name, prefix, moment in (("a", "", 1.0), ("b", "module.", 2.0)):
        state = {f"{prefix}fc.weight": {"exp_avg": torch.ones(2), "exp_avg_sq": torch.full((2,), moment)}}
        torch.save({f"{prefix}fc.weight": torch.ones(2), "optimizer": {"state": state}}, tmp_path / name)
    report = str(shardbook.diff(tmp_path / "a", tmp_path / "b"))
    assert "optimizer.state.fc.weight.exp_avg_sq" in report and "module" not in report
