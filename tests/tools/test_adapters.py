"""LoRA, against what peft, Megatron-Bridge and NeMo computed with the adapters that they saved."""

import contextlib
import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import shardbook
from corpus import BUNDLED, case
from damage import copy, names_below
from real_models import assert_same, tensors_of
from shardbook import CheckpointError
from shardbook.errors import CheckpointWarning
from tiny_models import load_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")
CASES = sorted((BUNDLED / "adapters").glob("*/"))
ON_A_TIED_WEIGHT = [case("adapters", "peft_tied_head"), case("adapters", "peft_tied_together")]
PEFT = [each for each in CASES if each.name.startswith("peft") and each not in ON_A_TIED_WEIGHT]
BRIDGE, PLAIN = case("adapters", "bridge_qwen3"), case("adapters", "peft_plain")
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def adapter_of(folder):
    return next(folder.glob("checkpoint*"))


def assert_logits(model, folder):
    expected = load_file(folder / "logits.safetensors")
    assert torch.allclose(load_model(model)(expected["input_ids"]).logits, expected["logits"], atol=1e-5)


def merge(base, adapter, output, **options):
    return shardbook.convert(base, output, adapter=adapter, **{"to": "hf", **options})


def changed(folder, tmp_path, tensors=lambda tensors: None, **fields):
    adapter = shutil.copytree(adapter_of(folder), tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | fields))
    tensors(stored := load_file(adapter / "adapter_model.safetensors"))
    save_file({name: each.clone() for name, each in stored.items()}, adapter / "adapter_model.safetensors")
    return adapter


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_a_merged_model_gives_the_adapters_logits(folder, tmp_path):
    merge(folder / "base", adapter_of(folder), tmp_path / "out", dtype="float32")
    assert_logits(tmp_path / "out", folder)
    assert shardbook.verify(adapter_of(folder)).ok


@pytest.mark.parametrize("folder", PEFT, ids=lambda folder: folder.name)
def test_a_merged_model_is_within_one_rounding_step_of_pefts(folder, tmp_path):
    merge(folder / "base", adapter_of(folder), tmp_path / "out")
    found, expected = tensors_of(tmp_path / "out"), load_file(folder / "expected.safetensors")
    found = {name.replace("embed_out", "lm_head"): each for name, each in found.items()}  # as transformers holds it
    assert expected.keys() - found.keys() <= {"lm_head.weight"}
    for name, ours in found.items():
        # In float32 every partial sum is rounded too, at a size of about 1, in an order that depends on the CPU.
        size = expected[name].abs().clamp(min=4 if ours.dtype == torch.float32 else 0)
        assert ours.dtype == expected[name].dtype
        assert ((ours - expected[name]).abs() <= size * torch.finfo(ours.dtype).eps).all(), name


@pytest.mark.parametrize("folder", ON_A_TIED_WEIGHT, ids=lambda folder: folder.name)
def test_on_a_tied_weight_pefts_own_merge_is_not_the_model_that_was_trained(folder, tmp_path):
    shutil.copy(folder / "expected.safetensors", tmp_path / "model.safetensors")
    shutil.copy(folder / "base/config.json", tmp_path)
    expected = load_file(folder / "logits.safetensors")
    assert (load_model(tmp_path)(expected["input_ids"]).logits - expected["logits"]).abs().max() > 0.01


def test_the_sum_is_rounded_once(tmp_path):
    """Rounded first, the update would be half a step of bfloat16, and the tie would go back to 1."""
    save_file({"x.weight": torch.ones(1, 1).bfloat16()}, tmp_path / "base.safetensors")
    factors = {"x.lora_A.weight": torch.ones(1, 1), "x.lora_B.weight": torch.full((1, 1), 2**-8 + 2**-20)}
    adapter = changed(
        PLAIN,
        tmp_path,
        lambda stored: stored.clear() or stored.update(factors),
        r=1,
        lora_alpha=1,
        target_modules=["x"],
    )
    merge(tmp_path / "base.safetensors", adapter, tmp_path / "out", to="safetensors")
    assert tensors_of(tmp_path / "out")["x.weight"].item() == 1 + 2**-7


@pytest.mark.parametrize("name", ["bridge_tp2", "bridge_canonical", "bridge_experts_ep2", "nemo1_tp2", "peft_ranks"])
@pytest.mark.parametrize("to", ["megatron_lm", "nemo"])
def test_the_base_and_the_output_may_have_megatrons_names(name, to, tmp_path):
    folder = case("adapters", name)
    shardbook.convert(folder / "base", tmp_path / "base", to=to, tp=2)
    merge(tmp_path / "base", adapter_of(folder), tmp_path / "merged", to=to, max_memory="4KiB")
    shardbook.convert(tmp_path / "merged", tmp_path / "out", to="hf")
    assert_logits(tmp_path / "out", folder)


def test_the_corpus_case_merges_to_the_expected_bits_directly_and_through_peft(tmp_path):
    shardbook.convert(BRIDGE / "checkpoint", tmp_path / "peft", to="peft")
    for index, adapter in enumerate([BRIDGE / "checkpoint", shardbook.open(tmp_path / "peft")]):
        merge(BRIDGE / "base", adapter, tmp_path / str(index), dtype="float32")
        assert_same(tensors_of(tmp_path / str(index)), load_file(BRIDGE / "hf_weights.safetensors"))
    assert shardbook.diff(BRIDGE / "checkpoint", tmp_path / "peft").equal


def test_nemo_2_states_the_scale_in_its_model_file(tmp_path):
    """Typed from NeMo 2.3.2's source, around the factors that Bridge saved."""
    folder, adapter = case("adapters", "bridge_tp2"), tmp_path / "nemo2"
    opened = shardbook.open(adapter_of(folder))
    opened.artifacts.clear()
    prefixed = opened.edit(tensors={f"module.{name}": each for name, each in opened.tensors.items()}, config={})
    shardbook.convert(prefixed, adapter / "weights", to="torch_dist")
    (adapter / "context").mkdir()
    for kind in ("lora.LoRA", "canonical_lora.CanonicalLoRA"):
        transform = {"_target_": f"nemo.collections.llm.peft.{kind}", "dim": 4, "alpha": 6}
        (adapter / "context/model.yaml").write_text(yaml.safe_dump({"model_transform": transform}))
        if kind == "lora.LoRA":
            merge(folder / "base", adapter, tmp_path / "out")
    assert_logits(tmp_path / "out", folder)
    with pytest.raises(CheckpointError, match="CanonicalLoRA"):
        merge(folder / "base", adapter, tmp_path / "other")
    with pytest.raises(CheckpointError, match="alpha of .* is not known"):
        merge(folder / "base", prefixed, tmp_path / "other")


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"use_dora": True}, {}, r"is DoRA \(use_dora\)"),
        ({"peft_type": "IA3"}, {}, "of the type 'IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "may have changed the base"),
        ({"target_parameters": ["experts.down_proj"]}, {}, "fused experts"),
        ({"target_modules": ["q_proj"]}, {}, "model.layers.0.mlp.down_proj.*does not target"),
        ({"r": 4}, {}, "the rank 4, but it has 2"),
        ({"lora_alpha": "16"}, {}, "expected a number for lora_alpha, found '16'"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({}, {f"{Q}.lora_B.weight": None}, "only one of the two factors for model.layers.0.self_attn.q_proj"),
        ({}, {f"{Q}.lora_B.weight": torch.ones(9, 2)}, r"for another model.*\(9, 8\), but the base has \(8, 8\)"),
        ({}, {f"{Q}.lora_B.other.weight": torch.ones(8, 2)}, "Save one adapter alone"),
        ({}, {"base_model.model.score.weight": torch.ones(2, 8)}, "changes score.weight, which the base does not"),
        ({}, {"base_model.model.model.norm.weight": torch.ones(9)}, r"holds model.norm.weight as .*\[9\]"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(30, 8)}, "vocabulary in only some of"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, fields, tensors, message):
    def change(stored):
        for name, each in tensors.items():
            stored.pop(name) if each is None else stored.update({name: each})

    adapter = changed(PLAIN, tmp_path, change, **fields)
    with pytest.raises(CheckpointError, match=message):
        merge(PLAIN / "base", adapter, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert shardbook.inspect(adapter).format == "peft"
    assert shardbook.verify(adapter).ok is not any(each in message for each in ("rank 4", "only one"))


def test_an_unknown_setting_is_named_and_a_nan_is_reported(tmp_path):
    adapter = changed(PLAIN, tmp_path, lambda stored: stored[f"{Q}.lora_A.weight"].fill_(torch.nan), boost=2)
    report = str(merge(PLAIN / "base", adapter, tmp_path / "out"))
    assert "none was applied: boost" in report and "NaN or Inf in model.layers.0.self_attn.q_proj.weight" in report


def test_arguments_in_the_wrong_place(tmp_path):
    base, adapter = PLAIN / "base", adapter_of(PLAIN)
    for call, message in [
        (lambda: merge(adapter, base, tmp_path / "out"), "Give the base model first"),
        (lambda: merge(base, base, tmp_path / "out"), "is not an adapter"),
        (lambda: shardbook.convert(base, tmp_path / "out", to="peft"), "is not an adapter"),
        (lambda: shardbook.convert(adapter, tmp_path / "out", to="hf"), "an adapter without its model"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()


@pytest.mark.parametrize("side", ["base", "adapter"])
def test_either_side_may_lack_the_prefix_of_a_model_with_a_head(tmp_path, side):
    folder = case("adapters", "peft_gpt2")
    inputs = {"base": shardbook.open(folder / "base"), "adapter": shardbook.open(adapter_of(folder))}
    inputs[side] = inputs[side].edit(
        tensors={n.replace("transformer.", ""): t for n, t in inputs[side].tensors.items()}
    )
    merge(*inputs.values(), tmp_path / "out")
    assert_logits(tmp_path / "out", folder)


def test_an_adapter_beside_its_base(tmp_path):
    both = shutil.copytree(adapter_of(PLAIN), copy(PLAIN / "base", tmp_path), dirs_exist_ok=True)
    merge(both, both / "adapter_model.safetensors", tmp_path / "out", dtype="float32")
    assert names_below(tmp_path / "out") == ["config.json", "model.safetensors", "shardbook.json"]
    assert_logits(tmp_path / "out", PLAIN)


@pytest.mark.filterwarnings("ignore:.*ours-hf holds an adapter")
def test_a_model_and_an_adapter_never_replace_one_another(tmp_path):
    for there, other, to in [(PLAIN / "base", adapter_of(PLAIN), "peft"), (adapter_of(PLAIN), PLAIN / "base", "hf")]:
        folder = shutil.copytree(there, tmp_path / to)
        with pytest.warns(CheckpointWarning, match="will apply") if to == "hf" else contextlib.nullcontext():
            shardbook.convert(other, folder, to=to, overwrite=True)
        assert all((folder / name).read_bytes() == (there / name).read_bytes() for name in names_below(there))
        shardbook.convert(there, ours := tmp_path / f"ours-{to}", to=shardbook.open(there).format)
        with pytest.raises(CheckpointError, match="is left alone"):
            shardbook.convert(other, ours, to=to, overwrite=True)


def test_a_merged_model_is_not_put_where_transformers_would_add_the_adapter_again(tmp_path):
    with pytest.raises(CheckpointError, match="holds an adapter"):
        merge(PLAIN / "base", adapter_of(PLAIN), changed(PLAIN, tmp_path), overwrite=True)


def test_a_square_weight_of_an_unknown_layer_is_refused(tmp_path):
    folder = case("adapters", "peft_gpt2")
    with pytest.raises(CheckpointError, match="attn.c_proj.weight is square"):
        merge(folder / "base/model.safetensors", adapter_of(folder), tmp_path / "out", to="safetensors")


def test_a_torchtitan_base(tmp_path):
    folder = case("adapters", "peft_ranks")
    shardbook.convert(folder / "base", tmp_path / "base", to="torchtitan")
    merge(tmp_path / "base", adapter_of(folder), tmp_path / "out")
    assert_logits(tmp_path / "out", folder)


def test_the_adapters_tokenizer_replaces_the_bases(tmp_path):
    from tokenizers import Tokenizer, models

    base, adapter = copy(PLAIN / "base", tmp_path), changed(PLAIN, tmp_path)
    for folder in (base, adapter):
        Tokenizer(models.WordLevel({folder.name: 0}, folder.name)).save(str(folder / "tokenizer.json"))
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    merge(base, adapter, tmp_path / "out")
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert (tmp_path / "out" / name).read_text() == (adapter / name).read_text()


def test_inspect_says_what_an_adapter_is():
    assert (
        shardbook.inspect(BRIDGE / "checkpoint")
        .details["adapter"]
        .startswith("LoRA of rank 4 and scale 2, on linear_fc1, linear_fc2, linear_proj, linear_qkv")
    )
    described = shardbook.inspect(adapter_of(case("adapters", "peft_trained_modules"))).details["adapter"]
    assert described.startswith("LoRA of rank 2 and scale 2.5, on embed_tokens, q_proj; also holds lm_head.weight")


def test_diff_sees_the_scale_and_not_the_order_of_targets(tmp_path):
    assert not shardbook.diff(adapter_of(PLAIN), changed(PLAIN, tmp_path, target_modules=["q_proj"])).equal
    targets = shardbook.open(adapter_of(PLAIN)).config["target_modules"][::-1]
    assert shardbook.diff(adapter_of(PLAIN), changed(PLAIN, tmp_path / "a", target_modules=targets)).equal
    assert shardbook.diff(adapter_of(PLAIN), changed(PLAIN, tmp_path / "b", lora_alpha=4)).config == {
        "scale": ("2.5", "2.0")
    }


@pytest.mark.parametrize("name", ["peft_plain", "bridge_tp2", "nemo1_tp2"])
def test_an_average_of_factors_is_an_adapter_again_and_comes_with_a_warning(name, tmp_path):
    folder = case("adapters", name)
    opened = shardbook.open(adapter_of(folder))
    inputs = []
    for factor in (0.5, 1.5):
        scaled = opened.edit(tensors={name: each.read() * factor for name, each in opened.tensors.items()})
        inputs.append(shardbook.convert(scaled, tmp_path / str(factor), to=opened.format).destination)
    with pytest.warns(CheckpointWarning, match="product of their averages"):
        shardbook.average(inputs, tmp_path / "mean")
    merge(folder / "base", tmp_path / "mean", tmp_path / "out", dtype="float32")
    assert_logits(tmp_path / "out", folder)


def test_averaging_adapters_of_different_scales_warns(tmp_path):
    with pytest.warns(CheckpointWarning) as caught:
        shardbook.average([adapter_of(PLAIN), changed(PLAIN, tmp_path, lora_alpha=4)], tmp_path / "mean")
    assert any("scale is 2.5 and 2.0" in str(each.message) for each in caught)


def test_prune_keeps_an_exported_adapter(tmp_path):
    run = copy(BUNDLED.parent / "runs/trainer_lora", tmp_path)
    shutil.copytree(adapter_of(PLAIN), run / "checkpoint-1")
    shardbook.prune(run, keep=1)
    assert sorted(each.name for each in run.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-6"]
