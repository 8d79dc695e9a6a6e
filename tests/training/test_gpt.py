"""The GPT against checkpoints and logits of the real Megatron GPTModel."""

import json
from argparse import Namespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import shardbook
from corpus import case, cases
from shardbook import CheckpointError, dist_checkpointing
from shardbook.training import GPT, GPTConfig, ParallelLayout
from shardbook.training.gpt import MLP, initializer
from shardbook.training.parallel import Axis

pytestmark = pytest.mark.filterwarnings("ignore:.*inert placeholders")  # Megatron's enums, in args

STACKED_GPT_CASES = [path for path in cases("megatron", "*_gpt_*") if "singleton" not in path.name]


def load_gpt(path, layout=None):
    config = GPTConfig.from_megatron_args(dist_checkpointing.load_common_state_dict(path / "checkpoint")["args"])
    model = GPT(config, layout).to(shardbook.device())
    prefix = json.loads((path / "about.json").read_text())["layout"]["key_prefix"]
    model.load_state_dict(
        dist_checkpointing.load({"model": model.sharded_state_dict(prefix)}, path / "checkpoint")["model"]
    )
    return model


@pytest.mark.parametrize("path", STACKED_GPT_CASES, ids=lambda path: path.name)
def test_reproduces_megatrons_logits(path):
    megatron = load_file(path / "logits.safetensors")
    torch.testing.assert_close(load_gpt(path)(megatron["input_ids"]), megatron["logits"], rtol=0, atol=1e-5)


def test_reproduces_megatrons_logits_on_four_ranks():
    path = case("megatron", "mcore012_torch_dist_gpt_tp2_dp2_model_space")
    megatron = load_file(path / "logits.safetensors")

    @torch.no_grad()
    def run():
        layout = ParallelLayout.create(tp=2, pp=2)
        model = load_gpt(path, layout)
        if layout.pp.is_first:
            return layout.pp.send(model(megatron["input_ids"].to(shardbook.device())), 1)
        return model(layout.pp.receive(torch.empty(2, 7, 16, device=shardbook.device()), 0)).cpu()

    for logits in shardbook.launch(run, 4)[2:]:
        torch.testing.assert_close(logits, megatron["logits"], rtol=0, atol=1e-5)


def test_saves_the_tensors_and_objects_that_megatron_saved(tmp_path):
    path = case("megatron", "mcore012_torch_dist_gpt_tp2_dp2_model_space")
    dist_checkpointing.save(load_gpt(path).bfloat16().sharded_state_dict(), tmp_path / "ours")
    ours = shardbook.open(tmp_path / "ours")
    expected = {key: value for key, value in load_file(path / "expected.safetensors").items() if "optimizer" not in key}
    torch.testing.assert_close({key: value.read() for key, value in ours.tensors.items()}, expected, rtol=0, atol=0)
    assert dict(ours.objects) == json.loads((path / "about.json").read_text())["sharded_objects"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(tp=st.integers(1, 3), rows=st.integers(1, 3), data=st.data())
def test_any_run_of_the_fused_swiglu_weight_lands_on_its_own_elements(tp, rows, data):
    config = GPTConfig(hidden_size=2, num_attention_heads=1, num_query_groups=1, ffn_hidden_size=tp * rows)
    rank = data.draw(st.integers(0, tp - 1))
    start = data.draw(st.integers(0, 4 * rows - 1))
    stop = data.draw(st.integers(start + 1, 4 * rows))
    stored = torch.arange(4.0 * tp * rows).reshape(-1, 2)  # all gate rows, then all up rows
    run = stored.reshape(2, tp, rows, 2)[:, rank].flatten()[start:stop]

    mlp = MLP(config, ParallelLayout(tp=Axis(rank, tp)), initializer(0))
    factory = mlp.sharded_state_dict()["linear_fc1.weight"]
    shards = factory.build_fn("key", run, 0, slice(start, stop))
    for shard in shards:
        assert shard.global_shape == stored.shape
        assert torch.equal(stored[shard.global_offset[0] :][:rows].flatten()[shard.flattened_range], shard.data)
    assert torch.equal(factory.merge_fn([shard.data for shard in shards]), run)


@pytest.mark.parametrize("config", [GPTConfig(), GPTConfig(23, 24, 3, 6, 2, 10, 7, 5e5, 1e-6, True, 0.1)])
def test_config_survives_megatrons_args(config):
    assert GPTConfig.from_megatron_args(config.to_megatron_args(tp=2)) == config


@pytest.mark.parametrize(
    "change", [{"swiglu": False}, {"rotary_percent": 0.5}, {"kv_channels": 16}, {"window_size": (8, 0)}]
)
def test_args_of_another_kind_of_model_are_refused(change):
    with pytest.raises(CheckpointError, match=f"needs {next(iter(change))}="):
        GPTConfig.from_megatron_args(Namespace(**vars(GPTConfig().to_megatron_args()) | change))


def test_args_without_an_architecture_are_refused():
    with pytest.raises(CheckpointError, match="lack hidden_size, num_layers"):
        GPTConfig.from_megatron_args(Namespace(padded_vocab_size=64))


def test_impossible_sizes_are_refused():
    for sizes in ({"num_layers": 0}, {"hidden_size": 24}, {"num_query_groups": 3}):
        with pytest.raises(CheckpointError, match=next(iter(sizes))):
            GPTConfig(**sizes)
    with pytest.raises(CheckpointError, match="TP3 x PP1 x DP1 cannot split num_query_groups=4"):
        GPT(GPTConfig(), ParallelLayout(tp=Axis(0, 3)))
