"""The values that NeMo's MegatronGPTModel needs in a config of ours. tests/interop/nemo_gpt runs the class itself."""

import pytest

import shardbook
from real_models import unpacked_nemo
from shardbook import CheckpointError
from shardbook.models.dialects.nemo import nemo_config
from shardbook.models.settings import completed
from tiny_models import save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")

SIZES = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2}


@pytest.mark.parametrize("layout", [{}, {"tp": 2}])
def test_the_config_has_what_nemo_needs_to_restore(layout, tmp_path):
    shardbook.convert(save_model(tmp_path / "hf", "gpt2"), tmp_path / "model.nemo", to="nemo", **layout)
    config = shardbook.open(tmp_path / "model.nemo").config
    assert (config["optim"], config["transformer_engine"]) == ({"name": "fused_adam"}, True)
    assert (config["activation"], config["openai_gelu"], config["bias_activation_fusion"]) == ("gelu", True, False)


def test_a_config_from_nemo_gains_none_of_it(tmp_path):
    source = unpacked_nemo(save_model(tmp_path / "hf"), tmp_path / "nemo", optim=None, transformer_engine=None)
    shardbook.convert(source, tmp_path / "model.nemo", to="nemo")
    assert not {"optim", "transformer_engine"} & shardbook.open(tmp_path / "model.nemo").config.keys()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("moe_shared_expert_gate", True),
        ("no_rope_freq", [0, 1]),
        ("window_attn_skip_freq", [1, 0]),
        ("qk_l2_norm", True),
        ("apply_residual_connection_post_layernorm", True),
        ("activation", "quick-geglu"),
    ],
)
def test_a_setting_that_nemo_cannot_compute_is_refused_by_name(name, value):
    stated = SIZES | {"num_moe_experts": 4, "sliding_window": 4}
    nemo_config(completed(stated))
    with pytest.raises(CheckpointError, match=f"NeMo 1 has no layer that computes .*{name}="):
        nemo_config(completed(stated | {name: value}))


def test_a_router_that_megatron_refuses_is_warned_of(tmp_path):
    source = save_model(tmp_path / "hf", "mixtral", num_local_experts=2, num_experts_per_tok=1)
    with pytest.warns(match="NeMo will refuse to build this model.*moe_router_topk=1"):
        shardbook.convert(source, tmp_path / "model.nemo", to="nemo")
