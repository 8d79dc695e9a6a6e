"""Each family's table against the real GPTModel, since two wrong mappings cancel in a round trip."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import cases
from real_megatron import megatron
from shardbook.models import FAMILIES
from tiny_models import load_model, save_model

LLAMA = {"normalization": "RMSNorm", "gated_linear_unit": True, "add_bias_linear": False, "layernorm_epsilon": 1e-6}
LLAMA |= {"hidden_size": 32, "ffn_hidden_size": 24, "num_attention_heads": 8, "num_query_groups": 2}
ROPE = {"position_embedding_type": "rope", "max_sequence_length": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
#: Hugging Face's fields, then Megatron's config and GPTModel's arguments for the same model.
MODELS = {
    "llama_biases": (
        {"attention_bias": True, "mlp_bias": True, "head_dim": 6},
        LLAMA | {"add_bias_linear": True, "kv_channels": 6},
        ROPE,
    ),
    "llama_3": (
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "max_position_embeddings": 65536},
        LLAMA,
        ROPE | {"rotary_base": 500000, "rope_scaling": True},
    ),
    "mistral": ({"sliding_window": 8}, LLAMA, ROPE),
    "qwen3": ({"head_dim": 6}, LLAMA | {"qk_layernorm": True, "kv_channels": 6}, ROPE),
    "qwen2": (
        {"tie_word_embeddings": True},
        LLAMA | {"add_qkv_bias": True},
        ROPE | {"share_embeddings_and_output_weights": True},
    ),
    "mixtral": (
        {"num_local_experts": 4},
        LLAMA | {"num_moe_experts": 4, "moe_router_topk": 2, "layernorm_epsilon": 1e-5},
        ROPE | {"rotary_base": 1000000},
    ),
    "gpt2": (
        {},
        {"hidden_size": 16, "num_attention_heads": 4},
        {"max_sequence_length": 32, "share_embeddings_and_output_weights": True},
    ),
}


def forward(path, fields, arguments, ids, tp):
    import cpu
    import jobs
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.utils import openai_gelu

    cpu.prepare_model()
    ones = torch.ones  # the mask of a sliding window is made on "cuda"
    torch.ones = lambda *shape, device=None, **options: ones(*shape, **options)
    parallel_state.initialize_model_parallel(tp, 1)
    config = TransformerConfig(
        num_layers=4,
        activation_func=torch.nn.functional.silu if "gated_linear_unit" in fields else openai_gelu,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tp,
        **fields,
    )
    spec = gpt_layer_specs.get_gpt_layer_local_spec(
        config.num_moe_experts, normalization=config.normalization, qk_layernorm=config.qk_layernorm
    )
    model = GPTModel(config, spec, vocab_size=128, parallel_output=False, **arguments).eval()
    model.load_state_dict(dist_checkpointing.load({"model": jobs.sharded_state_dict(model)}, path)["model"])
    length = ids.shape[1]
    with torch.no_grad():
        return model(ids, torch.arange(length)[None], torch.ones(1, 1, length, length).triu(1).bool())[..., :50].clone()


@pytest.fixture
def table_of_the_guide():
    """Run the block in which "Writing a converter" adds Qwen3."""
    page = (Path(__file__).parents[3] / "docs/guide/writing-a-converter.md").read_text()
    (block,) = [each for each in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "QWEN3 = Family(" in each]
    exec(block, {"FAMILIES": FAMILIES})
    yield
    FAMILIES.pop()


@pytest.mark.filterwarnings("ignore:.*tokenizer")
@pytest.mark.usefixtures("table_of_the_guide")
@pytest.mark.parametrize("name", MODELS)
def test_the_real_gptmodel_gives_the_logits_of_transformers(name, tmp_path):
    hf_fields, fields, arguments = MODELS[name]
    source = save_model(tmp_path / "hf", name.partition("_")[0], **hf_fields)
    shardbook.convert(source, tmp_path / "megatron", to="torch_dist")
    shardbook.convert(source, tmp_path / "model.nemo", to="nemo")
    if window := shardbook.open(tmp_path / "model.nemo").config.get("window_size"):
        fields = fields | {"window_size": tuple(window)}
    ids, tp = torch.arange(10, 40)[None], 1 if name == "mixtral" else 2
    found = megatron().run(forward, tp, str(tmp_path / "megatron"), fields, arguments, ids, tp)[0]
    torch.testing.assert_close(found, load_model(source)(ids).logits, rtol=0, atol=1e-5)


def latent_logits(*args):
    import cpu
    import latent

    cpu.prepare_model()
    return latent.logits(*args)


@pytest.mark.parametrize(("spec", "ep"), [("local", 1), ("te", 2)])
@pytest.mark.parametrize("case", cases("models", "deepseek_v3_*"), ids=lambda case: case.name)
def test_deepseek_loads_under_either_layer_specs_keys(case, spec, ep, tmp_path):
    (tmp_path / "hf").mkdir()
    shutil.copy(case / "hf_config.json", tmp_path / "hf/config.json")
    shutil.copy(case / "hf_weights.safetensors", tmp_path / "hf/model.safetensors")
    shardbook.convert(tmp_path / "hf", tmp_path / "megatron", to="torch_dist")
    reference, config = load_file(case / "logits.safetensors"), json.loads((case / "hf_config.json").read_text())
    found = megatron().run(latent_logits, ep, str(tmp_path / "megatron"), config, reference["input_ids"], spec, ep)[0]
    torch.testing.assert_close(found, reference["logits"], rtol=0, atol=1e-5)
