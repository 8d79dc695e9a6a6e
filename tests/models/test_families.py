"""Every family, on configs drawn at random. The interop tests hold the same tables against Megatron itself."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from drawn_models import CHOICES, draw_model, logits_of
from real_models import assert_same, tensors_of, unpacked_nemo
from shardbook import CheckpointError, convert
from shardbook.checkpoint import Checkpoint
from shardbook.models import FAMILIES
from shardbook.models.hf_config import family_of, hf_config, settings_of
from shardbook.models.ledger import Ledger
from shardbook.models.summary import summary_of
from tiny_models import TRANSFORMERS, edit_config, load_model, save_model

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*tokenizer"),
    pytest.mark.skipif(TRANSFORMERS < (4, 57), reason="older versions lack some of these families"),
]
every_family = pytest.mark.parametrize("model_type", CHOICES)
SEEDS = range(6)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def convertible(folder, model_type):
    """The first drawn model that is not refused, and its distributed checkpoint."""
    for seed in SEEDS:
        source = draw_model(folder / f"drawn{seed}", model_type, seed)
        try:
            convert(source, folder / "megatron", to="torch_dist")
            return source, folder / "megatron"
        except CheckpointError:
            continue
    raise AssertionError("Every draw was refused.")


def test_every_family_is_drawn():
    assert {family.model_type for family in FAMILIES} == {*CHOICES, "kimi_k2"}


@every_family
def test_a_drawn_model_keeps_its_logits_or_is_refused(model_type, tmp_path):
    converted = 0
    for seed in SEEDS:
        work = tmp_path / str(seed)
        source = draw_model(work / "source", model_type, seed)
        try:
            report = convert(source, work / "megatron", to="torch_dist")
        except CheckpointError as error:
            assert "Megatron" in str(error) and not (work / "megatron").exists()
            continue
        converted, expected = converted + 1, logits_of(source)
        assert not [note for note in report.notes if "not known" in note]
        convert(work / "megatron", work / "back", to="hf")
        assert_same(tensors_of(work / "back"), tensors_of(source))
        assert torch.equal(logits_of(work / "back"), expected)

        # A config that travels with the weights hides what the table loses, so write one from the settings alone.
        config = config_of(work / "back")
        config = hf_config(family_of(config), settings_of(config), {}, Ledger()) | {"pad_token_id": None}
        (work / "back/config.json").write_text(json.dumps(config))
        torch.testing.assert_close(logits_of(work / "back"), expected, rtol=0, atol=1e-5)

        try:
            nemo = unpacked_nemo(source, work / "nemo")
        except CheckpointError as error:
            assert "Convert --to torch_dist" in str(error)
            continue
        convert(nemo, work / "from_nemo", to="hf")  # perhaps as another family that computes the same
        torch.testing.assert_close(logits_of(work / "from_nemo"), expected, rtol=0, atol=1e-4)
    assert converted >= 2


@every_family
def test_the_tools_know_the_family(model_type, tmp_path):
    source, megatron = convertible(tmp_path, model_type)
    assert shardbook.diff(source, megatron).equal
    for each in (source, megatron):
        assert shardbook.verify(each).ok
        model = shardbook.inspect(each).model
        assert model.family == family_of(config_of(source)).name
        assert model.parameters == sum(tensor.numel() for tensor in load_file(source / "model.safetensors").values())
    for older, newest in ((source, megatron), (megatron, source)):
        shardbook.average([older, newest], tmp_path / "mean", overwrite=True)
        assert_same(tensors_of(tmp_path / "mean"), tensors_of(newest))


@every_family
def test_a_state_dict_converts_as_its_folder_does(model_type, tmp_path):
    """In memory, transformers 5 fuses a layer's experts."""
    source, megatron = convertible(tmp_path, model_type)
    torch.save(
        {f"module.{name}": each for name, each in load_model(source).state_dict().items()}, tmp_path / "state.pt"
    )
    convert(tmp_path / "state.pt", tmp_path / "out", to="torch_dist", config=source)
    assert_same(tensors_of(tmp_path / "out"), tensors_of(megatron))


QWEN3_235B = {"model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64}
QWEN3_235B |= {"head_dim": 128, "moe_intermediate_size": 1536, "vocab_size": 151936}
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168, "num_attention_heads": 128}
DEEPSEEK_V3 |= {"intermediate_size": 18432, "vocab_size": 129280, "num_nextn_predict_layers": 1}


@pytest.mark.parametrize(("config", "billions"), [(QWEN3_235B, (235, 22)), (DEEPSEEK_V3, (671, 37))])
def test_parameters_are_counted_as_the_models_makers_count_them(config, billions):
    model = summary_of(Checkpoint(format="hf", tensors={}, config=config))
    assert (model.parameters // 10**9, model.active_parameters // 10**9) == billions


def test_kimi_k2_is_deepseek_v3_under_its_own_type(tmp_path):
    source, megatron = convertible(tmp_path, "deepseek_v3")
    edit_config(source, model_type="kimi_k2")
    convert(source, tmp_path / "kimi", to="torch_dist")
    assert_same(tensors_of(tmp_path / "kimi"), tensors_of(megatron))
    convert(tmp_path / "kimi", tmp_path / "back", to="hf")
    assert config_of(tmp_path / "back")["model_type"] == "kimi_k2"


def test_a_ckpt_of_a_later_family_keeps_hugging_faces_names(tmp_path):
    source = save_model(tmp_path / "hf", "qwen3")
    convert(source, tmp_path / "model.ckpt", to="ckpt")
    assert_same(tensors_of(tmp_path / "model.ckpt"), tensors_of(source))


def test_a_stack_of_experts_must_have_them_all(tmp_path):
    source, _ = convertible(tmp_path, "gpt_oss")
    shutil.copytree(source, tmp_path / "edited")
    edit_config(tmp_path / "edited", num_local_experts=3)
    with pytest.raises(CheckpointError, match=r"mlp.experts.\w+ has the shape .* but the config makes it \(3, "):
        convert(tmp_path / "edited", tmp_path / "out", to="torch_dist")


@pytest.mark.parametrize(
    ("model_type", "fields", "renamed"),
    [
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}, {}),
        ("gpt_bigcode", {}, {"n_embd": "hidden_size"}),
    ],
)
def test_a_folder_that_transformers_loads_is_sound_even_if_megatron_cannot_build_it(
    model_type, fields, renamed, tmp_path
):
    source = save_model(tmp_path / "hf", model_type, **fields)
    (source / "config.json").write_text(
        json.dumps({renamed.get(name, name): each for name, each in config_of(source).items()})
    )
    load_model(source)
    assert shardbook.verify(source).ok
    assert shardbook.inspect(source).model.is_convertible == (model_type != "olmoe")


def test_what_a_model_does_not_use_is_no_difference(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 0}
    source = save_model(tmp_path / "hf", "glm4_moe", **experts, head_dim=8)
    edit_config(source, num_nextn_predict_layers=1)
    convert(source, tmp_path / "there", to="torch_dist")
    convert(tmp_path / "there", tmp_path / "back", to="hf")
    edit_config(tmp_path / "back", intermediate_size=8)
    (tmp_path / "back/shardbook.json").unlink()
    assert shardbook.diff(source, tmp_path / "back").equal


@pytest.mark.skipif(TRANSFORMERS < (5,), reason="only version 5 saves rope_parameters")
def test_a_cast_folder_states_its_rope_for_transformers_4_too(tmp_path):
    convert(save_model(tmp_path / "hf", "qwen3", rope_theta=5e5), tmp_path / "out", to="hf", dtype="bfloat16")
    assert config_of(tmp_path / "out")["rope_theta"] == 5e5
