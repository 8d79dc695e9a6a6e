"""Sources that once converted without a word into a model that loads and is another."""

import json
import shutil
from argparse import Namespace
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import shardbook
from corpus import case, cases
from real_models import unpacked_nemo
from shardbook import CheckpointError, convert
from shardbook.errors import CheckpointWarning
from shardbook.models import FAMILIES, LLAMA, known_settings
from shardbook.models.record import record_of
from tiny_models import edit_config, load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*holds no tokenizer", "ignore:torch.distributed is")

ARGS = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 24,
    "num_attention_heads": 8,
    "group_query_attention": True,
    "num_query_groups": 2,
    "max_position_embeddings": 64,
    "swiglu": True,
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-6,
    "position_embedding_type": "rope",
    "add_bias_linear": False,
    "untie_embeddings_and_output_weights": True,
}
IDS = torch.arange(3, 27)[None]


@pytest.fixture
def llama(tmp_path):
    return save_model(tmp_path / "llama")


def rank_state(hf, rank=0, tp=1):
    """What one tensor-parallel rank of Megatron holds of a tiny Llama."""

    def rows(name, axis=0):
        return hf[f"{name}.weight"].chunk(tp, axis)[rank].clone()

    state = {
        "embedding.word_embeddings.weight": rows("model.embed_tokens"),
        "decoder.final_layernorm.weight": hf["model.norm.weight"],
        "output_layer.weight": rows("lm_head"),
    }
    for layer in range(4):
        ours, theirs = f"decoder.layers.{layer}.", f"model.layers.{layer}."
        qkv = [rows(f"{theirs}self_attn.{each}_proj").view(2 // tp, -1, 32) for each in "qkv"]
        state |= {
            f"{ours}input_layernorm.weight": hf[f"{theirs}input_layernorm.weight"],
            f"{ours}self_attention.linear_qkv.weight": torch.cat(qkv, 1).reshape(-1, 32),
            f"{ours}self_attention.linear_proj.weight": rows(f"{theirs}self_attn.o_proj", 1),
            f"{ours}pre_mlp_layernorm.weight": hf[f"{theirs}post_attention_layernorm.weight"],
            f"{ours}mlp.linear_fc1.weight": torch.cat([rows(f"{theirs}mlp.{each}_proj") for each in ("gate", "up")]),
            f"{ours}mlp.linear_fc2.weight": rows(f"{theirs}mlp.down_proj", 1),
        }
    return state


def save_run(source, folder, tp=1, args=ARGS, change=lambda state, rank: None, **flags):
    for rank in range(tp):
        state = rank_state(load_file(source / "model.safetensors"), rank, tp)
        change(state, rank)
        (folder / f"mp_rank_0{rank}").mkdir(parents=True)
        saved = {"model": state, "checkpoint_version": 3.0, **({"args": Namespace(**args | flags)} if args else {})}
        torch.save(saved, folder / f"mp_rank_0{rank}/model_optim_rng.pt")
    return folder


def assert_same_logits(found, expected):
    torch.testing.assert_close(load_model(found)(IDS).logits, load_model(expected)(IDS).logits, rtol=0, atol=1e-5)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    "folder", [*cases("models"), *cases("nemo", "gpt_*"), *cases("trainer")], ids=lambda it: it.name
)
def test_an_ordinary_run_has_no_unknown_setting(folder):
    record = record_of(shardbook.open(next(folder.glob("checkpoint*"))))
    assert known_settings.unclassified(record.fields) == []
    assert known_settings.changes_in(record) == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ({"mcore_customization_config": {"parallel_attention": True}}, "mcore_customization_config="),
        ({"target": "nemo.collections.llm.gpt.model.llama.Llama4Model"}, "the class .*Llama4Model"),
    ],
)
def test_a_setting_that_changes_the_result_is_refused_unless_its_record_is_kept(llama, fields, message, tmp_path):
    source = unpacked_nemo(llama, tmp_path / "nemo", **fields)
    with pytest.raises(CheckpointError, match=message):
        convert(source, tmp_path / "hf", to="hf")
    for to in ("nemo", "torch_dist"):
        convert(source, tmp_path / f"to_{to}", to=to)
        assert fields.items() <= shardbook.open(tmp_path / f"to_{to}").config.items()


@pytest.mark.parametrize("to", ["hf", "nemo"])
def test_unknown_and_unclear_settings_are_named_and_harmless_ones_are_not(llama, to, tmp_path):
    source = save_run(llama, tmp_path / "run", branch_gain=0.5, spec=["my", "spec"], lr=0.1, mrope_section=None)
    (note,) = convert(source, tmp_path / "out", to=to).notes
    assert "branch_gain, spec=['my', 'spec']." in note


def test_an_unknown_field_of_a_hugging_face_config_is_named(llama, tmp_path):
    assert convert(llama, tmp_path / "plain", to="megatron_lm").notes == []
    edit_config(llama, residual_multiplier=0.2)
    assert "residual_multiplier" in convert(llama, tmp_path / "out", to="torch_dist").notes[0]


def test_a_gated_gelu_is_the_tanh_one_where_nemo_makes_it_so(tmp_path):
    source = save_model(tmp_path / "hf", hidden_act="gelu")
    convert(unpacked_nemo(source, tmp_path / "nemo", openai_gelu=True), tmp_path / "out", to="hf")
    assert config_of(tmp_path / "out")["hidden_act"] == "gelu_pytorch_tanh"


def test_gate_and_up_rows_are_told_by_their_shapes(llama, tmp_path):
    convert(save_run(llama, tmp_path / "run", tp=2, args=None), tmp_path / "out", to="hf", config=llama)
    assert_same_logits(tmp_path / "out", llama)


@pytest.mark.parametrize("to", ["hf", "nemo", "torch_dist"])
def test_the_record_outranks_the_config_and_the_report_says_so(to, tmp_path):
    base = save_model(tmp_path / "base", "mistral", sliding_window=4)
    source = save_run(base, tmp_path / "run", rotary_base=500, window_size=None)
    text = str(convert(source, tmp_path / "out", to=to, config=base))
    assert "rotary_base is 500.0 and not 10000.0" in text and "sliding_window is None and not 4" in text
    convert(tmp_path / "out", tmp_path / "back", to="hf")
    assert (config_of(tmp_path / "back")["rope_theta"], config_of(tmp_path / "back")["sliding_window"]) == (500, None)


def test_bridges_run_config_outranks_the_config_and_travels(tmp_path):
    folder = case("models", "deepseek_v3_bridge_ep2")
    (tmp_path / "base.json").write_text(
        json.dumps(json.loads((folder / "hf_config.json").read_text()) | {"rope_theta": 7})
    )
    assert "run_config.yaml" in str(convert(folder / "checkpoint", tmp_path / "copy", to="torch_dist"))
    for source in (folder / "checkpoint", tmp_path / "copy"):
        report = convert(source, tmp_path / "hf", to="hf", config=tmp_path / "base.json", overwrite=True)
        assert report.changed == {"rope_theta": (7, 10000)}


def test_a_run_config_that_cannot_be_read_is_named(tmp_path):
    run = shutil.copytree(case("models", "deepseek_v3_bridge_ep2") / "checkpoint", tmp_path / "run")
    (run / "iter_0000000/run_config.yaml").write_text("model: [")
    with pytest.raises(CheckpointError, match="run_config.yaml is damaged"):
        convert(run, tmp_path / "hf", to="hf")


@pytest.mark.parametrize(
    ("flags", "given", "rows"),
    [
        ({"vocab_size": 46}, 40, 46),
        ({"vocab_size": 46}, 64, 46),
        ({"vocab_size": 46, "tokenizer_type": "NullTokenizer"}, 40, 47),
        ({"vocab_size": 46, "tokenizer_type": "NullTokenizer", "null_tokenizer_eod_id": None}, 40, 46),
        ({"vocab_size": 46, "tokenizer_type": "NullTokenizer"}, None, 47),
        ({"vocab_size": None}, 40, 50),
        ({"vocab_size": 10, "tokenizer_type": "HuggingFaceTokenizer"}, 40, 50),
        ({"vocab_size": None}, None, 50),
    ],
)
def test_rows_that_may_have_been_trained_stay(llama, flags, given, rows, tmp_path):
    source = save_run(llama, tmp_path / "run", **flags)
    edit_config(llama, vocab_size=given)
    report = convert(source, tmp_path / "out", to="hf", config=given and llama)
    assert config_of(tmp_path / "out")["vocab_size"] == len(load_model(tmp_path / "out").lm_head.weight) == rows
    assert not given or report.changed["vocab_size"] == (given, rows)


def test_nemos_override_is_the_true_size(llama, tmp_path):
    source = unpacked_nemo(llama, tmp_path / "nemo", override_vocab_size=48)
    edit_config(llama, vocab_size=40)
    convert(source, tmp_path / "out", to="hf", config=llama)
    assert config_of(tmp_path / "out")["vocab_size"] == 48


def test_token_ids_lie_inside_the_vocabulary(llama, tmp_path):
    source = save_run(llama, tmp_path / "run", vocab_size=46)
    edit_config(llama, eos_token_id=[2, 48])
    assert convert(source, tmp_path / "out", to="hf", config=llama).changed["eos_token_id"] == ([2, 48], [2])


def test_megatrons_window_leaves_out_the_token_itself(tmp_path):
    source = save_model(tmp_path / "hf", "mistral", sliding_window=8)
    convert(save_run(source, tmp_path / "run", window_size=(7, 0)), tmp_path / "out", to="hf")
    assert_same_logits(tmp_path / "out", source)
    convert(source, tmp_path / "out.nemo", to="nemo")
    assert shardbook.open(tmp_path / "out.nemo").config["window_size"] == [7, 0]


@pytest.mark.parametrize(
    ("written", "window", "is_noted"),
    [
        ({"nemo_version": "2.0.0"}, 8, True),  # by NeMo's converter
        ({"nemo_version": "2.0.0", "ours": True}, 8, True),  # and then repartitioned by us
        ({"hf_config": "kept"}, 8, False),  # by our first release, from Hugging Face
        ({"ours": True}, 9, False),  # by our first release, from Megatron's arguments
        ({"sliding_window": 9}, 9, False),  # by us now
    ],
)
def test_a_nemo_window_of_8_gives_the_model_that_it_was_made_from(written, window, is_noted, tmp_path):
    source = save_model(tmp_path / "hf", "mistral", sliding_window=8)
    fields = {"window_size": [8, 0], "sliding_window": None} | written
    fields |= {"hf_config": config_of(source)} if "hf_config" in written else {}
    report = convert(unpacked_nemo(source, tmp_path / "nemo", **fields), tmp_path / "out", to="hf")
    assert (config_of(tmp_path / "out")["sliding_window"], bool(report.notes)) == (window, is_noted)


def test_a_table_that_stores_gains_minus_one_is_left_alone(llama, tmp_path, monkeypatch):
    centred = replace(LLAMA, model_type="centred", fixed={**LLAMA.fixed, "layernorm_zero_centered_gamma": True})
    monkeypatch.setattr("shardbook.models.tables.FAMILIES", [*FAMILIES, centred])
    edit_config(llama, model_type="centred")
    convert(llama, tmp_path / "there.nemo", to="nemo")
    convert(tmp_path / "there.nemo", tmp_path / "back", to="hf")
    assert shardbook.open(tmp_path / "there.nemo").config["layernorm_zero_centered_gamma"]
    assert shardbook.diff(llama, tmp_path / "back").equal


WRAPPED = {
    "nested": lambda name: f"app.model.{name}",
    "compiled blocks": lambda name: "module." + name.replace(".self_attn.", "._orig_mod.self_attn."),
    "checkpointed": lambda name: "_orig_mod." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
}


@pytest.mark.parametrize("model_type", ["llama", "stablelm"])  # with a table, and without
@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_wrappers_are_stripped_wherever_they_stand(model_type, wrap, tmp_path):
    source = save_model(tmp_path / "hf", model_type, tie_word_embeddings=True, partial_rotary_factor=1.0)
    state = {wrap(name): each.clone() for name, each in load_model(source).state_dict().items()}
    dcp.save(state, checkpoint_id=tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "out", to="hf", config=source)
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    assert_same_logits(tmp_path / "out", source)


@pytest.mark.parametrize("model_type", ["llama", "stablelm"])
@pytest.mark.parametrize("prefix", ["_orig_mod.", "model.module.", "pretrained_model."])
def test_a_folder_saved_from_a_wrapper_is_found_wrong_and_mended(model_type, prefix, tmp_path):
    source = save_model(tmp_path / "hf", model_type)
    assert shardbook.verify(source).ok and not shardbook.verify(source).warnings
    weights = load_file(source / "model.safetensors")
    shutil.copytree(source, saved := tmp_path / "saved")
    save_file({prefix + name: each for name, each in weights.items()}, saved / "model.safetensors")
    assert "those of a wrapper" in shardbook.verify(saved).errors[0]
    assert convert(saved, tmp_path / "out", to="hf").notes == []
    assert_same_logits(tmp_path / "out", source)
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, saved / "model.safetensors")
    assert "it lacks model.layers.1.mlp.up_proj.weight" in shardbook.verify(saved).errors[0]


def test_names_without_the_base_models_prefix_are_right_too(tmp_path):
    source = save_model(tmp_path / "hf", "stablelm", tie_word_embeddings=True)
    weights = load_file(source / "model.safetensors")
    save_file({name.removeprefix("model."): each for name, each in weights.items()}, source / "model.safetensors")
    load_model(source)
    assert shardbook.verify(source).ok and convert(source, tmp_path / "out", to="hf").notes == []


def test_a_config_that_names_a_base_model_keeps_the_head(llama, tmp_path):
    state = load_model(llama).state_dict()
    torch.save({f"_orig_mod.module.{name}": each for name, each in state.items()}, tmp_path / "state.pt")
    edit_config(llama, architectures=["LlamaModel"])
    convert(tmp_path / "state.pt", tmp_path / "out", to="hf", config=llama)
    assert_same_logits(tmp_path / "out", llama)


def test_every_tied_copy_is_averaged(tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForMaskedLM(BertConfig(vocab_size=16, **sizes))
    model.save_pretrained(tmp_path / "hf")
    torch.save({f"module.{name}": each * 3 for name, each in model.state_dict().items()}, tmp_path / "state.pt")
    shardbook.average([tmp_path / "hf", tmp_path / "state.pt"], tmp_path / "mean", to="safetensors")
    expected = {f"module.{name}": each * 2 for name, each in model.state_dict().items()}
    torch.testing.assert_close(load_file(tmp_path / "mean"), expected)


@pytest.mark.parametrize("to", ["hf", "nemo", "torch_dist"])
def test_a_config_that_replaces_the_one_carried_is_reported(llama, to, tmp_path):
    convert(llama, tmp_path / "megatron", to="torch_dist")
    edit_config(llama, rms_norm_eps=0.5)
    assert convert(tmp_path / "megatron", tmp_path / "out", to=to, config=llama).changed == {
        "rms_norm_eps": (1e-6, 0.5)
    }


def test_rope_scaling_added_by_hand_to_a_newer_config_counts(llama, tmp_path):
    edit_config(llama, rope_parameters={"rope_type": "default"}, rope_scaling={"rope_type": "linear", "factor": 2.0})
    convert(llama, tmp_path / "out.nemo", to="nemo")
    assert shardbook.open(tmp_path / "out.nemo").config["seq_len_interpolation_factor"] == 2


@pytest.mark.parametrize(
    ("flags", "scaling"),
    [
        ({"use_rope_scaling": "True"}, "llama3"),
        ({"use_rope_scaling": 1}, "llama3"),
        ({"use_rope_scaling": "false", "apply_layernorm_1p": "false", "mup_output_mult": "1.0"}, None),
        ({"moe_router_load_balancing_type": "sinkhorn", "num_experts": 0, "no_rope_freq": [0] * 4}, None),
        ({"window_size": (-1, -1), "window_attn_skip_freq": 2}, None),
    ],
)
def test_flags_mean_the_same_however_they_are_typed(llama, flags, scaling, tmp_path):
    assert convert(save_run(llama, tmp_path / "run", **flags), tmp_path / "out", to="hf").notes == []
    assert (config_of(tmp_path / "out")["rope_scaling"] or {}).get("rope_type") == scaling


def test_a_model_with_no_table_gets_exactly_the_weights_of_its_class(tmp_path):
    source = save_model(tmp_path / "hf", "stablelm")
    weights = load_file(source / "model.safetensors")

    def converted(tensors):
        save_file({name: each.clone() for name, each in tensors.items()}, tmp_path / "in.safetensors")
        return convert(tmp_path / "in.safetensors", tmp_path / "out", to="hf", config=source, overwrite=True)

    report = converted(weights | {"v_head.weight": torch.ones(2)})
    assert report.dropped["tensors that are no part of the model that the config describes"] == ["v_head.weight"]
    assert not shardbook.diff(tmp_path / "in.safetensors", source).equal
    with pytest.raises(CheckpointError, match="it lacks model.norm.bias"):
        converted({name: each for name, each in weights.items() if name != "model.norm.bias"})
    with pytest.raises(CheckpointError, match=r"model.norm.bias has the shape \(3,\)"):
        converted(weights | {"model.norm.bias": torch.ones(3)})
    with pytest.raises(CheckpointError, match="it also has model.layers.0.mlp.up_proj.scale_weight"):
        converted(weights | {"model.layers.0.mlp.up_proj.scale_weight": torch.ones(1)})
    assert converted({f"{copy}.{name}": each for copy in ("model", "ema") for name, each in weights.items()}).dropped
    with pytest.raises(CheckpointError, match=r"more than once, under ema\., net\."):
        converted({f"{copy}.{name}": each for copy in ("net", "ema") for name, each in weights.items()})


@pytest.mark.parametrize("to", ["hf", "safetensors"])
def test_a_tensor_that_was_saved_as_common_state_is_a_tensor(llama, to, tmp_path):
    from shardbook.dist_checkpointing import ShardedTensor, save

    weights = load_file(llama / "model.safetensors")
    state = {name: ShardedTensor.from_rank_offsets(f"model.{name}", each) for name, each in weights.items()}
    save(
        {"model": state | {"model.norm.weight": weights["model.norm.weight"]}, "rng": torch.ones(3)}, tmp_path / "saved"
    )
    report = convert(tmp_path / "saved", tmp_path / "out", to=to, config=llama, dtype="float64")
    found = {
        name.replace("model.model.", "model."): each for name, each in shardbook.open(tmp_path / "out").tensors.items()
    }
    assert len(found) == len(weights) and list(report.dropped.values()) == [["rng"]]
    assert torch.equal(found["model.norm.weight"].read(), weights["model.norm.weight"].double())


def test_verify_holds_weights_against_their_config(llama, tmp_path):
    run = save_run(llama, tmp_path / "run", ffn_hidden_size=12)
    assert "but the config makes it (24, 32)" in shardbook.verify(run).errors[0]
    assert "but the config makes it (24, 32)" in str(convert(run, tmp_path / "dist", to="torch_dist"))
    edit_config(llama, num_hidden_layers=3)
    report = shardbook.verify(llama)
    assert report.ok and "it also has model.layers.3" in report.warnings[0]
    edit_config(llama, num_hidden_layers=5)
    assert "it lacks model.layers.4" in shardbook.verify(llama, quick=True).errors[0]
    assert "it lacks model.layers.4" in str(convert(llama, tmp_path / "copy", to="hf"))
    assert "it lacks model.layers.4" in str(shardbook.average([llama, llama], tmp_path / "mean"))


def test_what_verify_finds_is_repeated_in_the_reports(llama, tmp_path):
    def drift(state, rank):
        state["decoder.final_layernorm.weight"] = state["decoder.final_layernorm.weight"] + rank

    run = save_run(llama, tmp_path / "run", tp=2, change=drift)
    for report in (convert(run, tmp_path / "out", to="hf"), shardbook.average([run, run], tmp_path / "mean")):
        assert "copies of decoder.final_layernorm.weight differ" in str(report)

    def diverge(state, rank):
        state["decoder.layers.2.mlp.linear_fc2.weight"][3, 4] = torch.nan

    report = convert(save_run(llama, tmp_path / "nan", change=diverge), tmp_path / "nan_hf", to="hf")
    assert "NaN or Inf in decoder.layers.2.mlp.linear_fc2.weight" in str(report)

    convert(llama, tmp_path / "ours", to="hf")
    file = tmp_path / "ours/generation_config.json"
    file.write_text(file.read_text().replace("2", "3"))
    assert "generation_config.json is corrupt" in str(convert(tmp_path / "ours", tmp_path / "again", to="hf"))


def test_a_mask_is_no_problem(tmp_path):
    save_file({"mask": torch.full((4, 4), -torch.inf).triu(1), "w": torch.ones(2)}, tmp_path / "a.safetensors")
    assert convert(tmp_path / "a.safetensors", tmp_path / "b", to="torch_dist").notes == []


def test_a_cast_that_spoils_values_is_reported(tmp_path):
    save_file({"tiny": torch.full((2,), 1e-30)}, tmp_path / "tiny.safetensors")
    with pytest.warns(CheckpointWarning, match="Every value of tiny became zero in float16"):
        convert(tmp_path / "tiny.safetensors", tmp_path / "half", to="safetensors", dtype="fp16")
    save_file({"mask": torch.tensor([torch.finfo().min])}, tmp_path / "mask.safetensors")
    with pytest.raises(CheckpointError, match="mask has values too large for bfloat16"):
        convert(tmp_path / "mask.safetensors", tmp_path / "brain", to="safetensors", dtype="bf16")


def test_average_names_settings_and_tokens_that_differ(llama, tmp_path):
    other = shutil.copytree(llama, tmp_path / "other")
    edit_config(other, rms_norm_eps=0.1, use_cache=False)
    with pytest.warns(CheckpointWarning, match="differ: rms_norm_eps is 0.1 and 1e-06. The"):
        shardbook.average([other, llama], tmp_path / "a")
    with pytest.warns(CheckpointWarning, match="differ: rotary_base is 500.0 and 10000.0. The"):
        shardbook.average([save_run(llama, tmp_path / "run", rotary_base=500), llama], tmp_path / "b")
    edit_config(other, rms_norm_eps=1e-6)
    for folder, tokens in ((llama, {"a": 0, "b": 1}), (other, {"a": 1, "b": 0})):
        (folder / "vocab.json").write_text(json.dumps(tokens))
    with pytest.warns(CheckpointWarning, match="The token 'a' has the id 1 in the first tokenizer"):
        shardbook.average([other, llama], tmp_path / "c")


@pytest.mark.parametrize("order", [1, -1])
def test_plain_and_zero_centred_norms_average_to_the_model(llama, order, tmp_path):
    def centre(state, rank):
        state.update({name: each - 1 for name, each in state.items() if "norm" in name})

    runs = [save_run(llama, tmp_path / "a"), save_run(llama, tmp_path / "b", change=centre, apply_layernorm_1p=True)]
    shardbook.average(runs[::order], tmp_path / "mean", to="hf")
    assert_same_logits(tmp_path / "mean", llama)


def test_weights_may_stay_unnormalised(tmp_path):
    inputs = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for path, value in zip(inputs, (10.0, 1.0), strict=True):
        save_file({"w": torch.full((2,), value)}, path)
    report = shardbook.average(inputs, tmp_path / "sum", weights=[0.5, -2], normalize=False)
    assert load_file(tmp_path / "sum")["w"].tolist() == [3, 3]
    assert [source.weight for source in report.sources] == [0.5, -2]
    with pytest.raises(CheckpointError, match="needs --weights"):
        shardbook.average(inputs, tmp_path / "x", normalize=False)


def test_a_model_equals_its_quantized_export_whatever_it_was_initialised_with(tmp_path):
    source = save_model(tmp_path / "hf", initializer_range=0.04)
    with pytest.warns(CheckpointWarning, match="no tokenizer"):
        shardbook.quantize(source, tmp_path / "q", algorithm="int8_wo")
    assert shardbook.diff(source, tmp_path / "q", atol=0.01).equal
