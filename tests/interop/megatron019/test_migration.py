"""Checkpoints that megatron-core 0.19.2 cannot use, before and after `shardbook convert`."""

import json

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import case, cases, same_bits
from error_page import quoted
from portable_script import same
from real_megatron import megatron

#: The architecture of the corpus's GPT cases.
GPT = {
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": 20,
    "max_position_embeddings": 32,
    "rope_theta": 10000,
}
LEARNING_RATE = 3e-4
MODEL_SPACE = "mcore012_torch_dist_gpt_tp2_dp2_model_space"


def by_name(folder):
    return folder.name


def migrated(folder, tmp_path, **options):
    shardbook.convert(folder / "checkpoint", tmp_path / "migrated", to="torch_dist", **options)
    return tmp_path / "migrated"


def resume(path, tp, lr=LEARNING_RATE, sharding_type=None, make_state=True):
    import jobs

    return jobs.resume_optimizer(str(path), GPT, tp, lr, sharding_type, make_state)


@pytest.mark.parametrize("folder", cases("megatron", "*zarr*") + cases("megatron", "*dist_flattened*"), ids=by_name)
def test_a_migrated_checkpoint_loads_bit_for_bit(folder, tmp_path):
    tensors, common, objects = megatron().load(migrated(folder, tmp_path))
    about = json.loads((folder / "about.json").read_text())
    assert same(tensors, load_file(folder / "expected.safetensors"))
    assert common == about["common_state"]
    assert objects == about["sharded_objects"]


def test_a_migrated_zarr_gpt_gives_its_logits_on_another_layout(tmp_path):
    folder = case("megatron", "mcore008_zarr_gpt_tp2_pp2_prefixed")
    reference = load_file(folder / "logits.safetensors")
    logits = megatron().logits(migrated(folder, tmp_path), GPT, reference["input_ids"], pp=2, prefix="model.")
    torch.testing.assert_close(logits, reference["logits"], rtol=0, atol=1e-5)


def local_part(expected, kind, name, tp_rank, tp):
    """What a rank's parameter `name` holds of a stacked tensor, worked out without Shardbook."""
    name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    parts = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_").split(".")
    layer = int(parts.pop(2)) if parts[1] == "layers" else ...
    whole = expected[f"optimizer.state.{kind}.{'.'.join(parts)}"][layer]
    if whole.ndim == 1:
        return whole
    if "linear_fc1" in name:
        return torch.cat([half.chunk(tp)[tp_rank] for half in whole.chunk(2)])
    return whole.chunk(tp, 1 if "linear_proj" in name or "linear_fc2" in name else 0)[tp_rank]


@pytest.mark.parametrize(("tp", "dp"), [(1, 3), (2, 1)])
@pytest.mark.parametrize("folder", cases("megatron", "*model_space"), ids=by_name)
def test_the_distributed_optimizer_resumes_from_migrated_state(folder, tp, dp, tmp_path):
    expected = load_file(folder / "expected.safetensors")
    results = megatron().run(resume, tp * dp, migrated(folder, tmp_path), tp)
    compared = 0
    for rank, (steps, held) in enumerate(results):
        assert len(steps) == 1 and (steps == {5} or "mcore008" in folder.name)  # that case records no step count
        for name, ((start, stop), state) in held.items():
            for kind, old_kind in [("param", "fp32_param"), ("exp_avg", "exp_avg"), ("exp_avg_sq", "exp_avg_sq")]:
                wanted = local_part(expected, old_kind, name, rank % tp, tp).flatten()[start:stop]
                assert same_bits(state[kind], wanted), f"{kind} of {name} on rank {rank}"
                compared += wanted.numel()
    assert compared >= sum(tensor.numel() for key, tensor in expected.items() if key.startswith("optimizer."))


def test_unmigrated_flattened_tensors_come_back_in_the_wrong_shape_with_no_error():
    loaded = megatron().load(case("megatron", "mcore008_torch_dist_flattened_tp2_dp3") / "checkpoint")
    assert loaded.tensors["spec_example"].tolist() == [[[0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11]]]


@pytest.mark.parametrize(
    ("sharding_type", "heading"),
    [
        ("fully_sharded_model_space", "flattened_range is not supported"),
        ("fully_reshardable", "From model not in state dict"),
    ],
)
def test_unmigrated_optimizer_state_is_refused(sharding_type, heading):
    with quoted(heading):
        megatron().run(resume, 1, case("megatron", MODEL_SPACE) / "checkpoint", 1, LEARNING_RATE, sharding_type)


def test_another_learning_rate_is_a_key_error(tmp_path):
    with quoted("KeyError with a tuple of numbers"):
        megatron().run(resume, 1, migrated(case("megatron", MODEL_SPACE), tmp_path), 1, 1e-3)


def test_pytorch_s_adam_needs_its_state_made_first(tmp_path):
    with quoted("A bare assertion about steps"):
        megatron().run(resume, 1, migrated(case("megatron", MODEL_SPACE), tmp_path), 1, LEARNING_RATE, None, False)
