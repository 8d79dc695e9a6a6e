"""Hugging Face folders whose weights are FP8 or MXFP4 codes, against plain torch and transformers' own dequantizers."""

import json
import math
import random
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardbook
from corpus import same_bits
from rank_layouts import assert_same, read_all
from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, CheckpointWarning
from shardbook.geometry import Box
from shardbook.models.ledger import Ledger
from shardbook.models.quantized import dequantized
from shardbook.tensors import Computed, in_memory

convert_moe_packed_tensors = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
pytestmark = pytest.mark.filterwarnings("ignore:.*holds no tokenizer")

FP8, EXPERTS = torch.float8_e4m3fn, "model.layers.0.mlp.experts."
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 16]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
SIZES = {"vocab_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_experts_per_tok": 2}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "symmetric": True, **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def values_of(tensors, scheme, dtype=torch.float32):
    lazy = {name: in_memory(each) if torch.is_tensor(each) else each for name, each in tensors.items()}
    return dequantized(Checkpoint("hf", lazy, config={"quantization_config": scheme}), dtype, Ledger()).tensors


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def spread(scales, shape, height, width):
    return scales.float().repeat_interleave(height, -2).repeat_interleave(width, -1)[..., : shape[-2], : shape[-1]]


def assert_every_box(lazy, expected):
    assert same_bits(lazy.read(), expected)
    draw = random.Random(0)
    for _ in range(40):
        box = tuple(slice(*sorted(draw.sample(range(length + 1), 2))) for length in expected.shape)
        assert same_bits(lazy[box], expected[box])


def test_mxfp4_by_a_literal_table():
    row = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2
    codes = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6] * 2
    tensors = {
        f"{EXPERTS}down_proj_blocks": torch.tensor([[[row]] * 5], dtype=torch.uint8),
        f"{EXPERTS}down_proj_scales": torch.tensor([[[127], [130], [126], [0], [255]]], dtype=torch.uint8),
    }
    with pytest.warns(CheckpointWarning, match="down_proj_blocks has a scale that is NaN"):
        found = values_of(tensors, MXFP4)[f"{EXPERTS}down_proj"].read()[0].T
    assert same_bits(found[:4], torch.tensor([[code * step for code in codes] for step in (1, 8, 0.5, 2**-127)]))
    assert found[4].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_mxfp4_in_any_box_and_either_orientation(dtype):
    blocks, scales = random_bytes(3, 10, 4, 16), random_bytes(3, 10, 4, low=100, high=150)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=dtype)
    tensors = {f"{EXPERTS}gate_up_proj_blocks": blocks, f"{EXPERTS}gate_up_proj_scales": scales}
    (found,) = values_of(tensors, MXFP4, dtype).values()
    assert_every_box(found, expected)
    assert_every_box(found.select(0, 1).permute(1, 0), expected[1].T)


def test_mxfp4_larger_than_one_piece():
    blocks, scales = random_bytes(2, 700, 15, 16), random_bytes(2, 700, 15, low=100, high=150)
    found = values_of({"down_proj_blocks": blocks, "down_proj_scales": scales}, MXFP4, torch.bfloat16)
    assert same_bits(found["down_proj"].read(), convert_moe_packed_tensors(blocks, scales))


def test_a_read_takes_only_its_own_codes_and_scales():
    taken = []

    def counted(*shape):
        return Computed(shape, torch.uint8, lambda box: taken.append(box.numel) or torch.full(box.shape, 127))

    tensors = {"down_proj_blocks": counted(128, 2880, 90, 16), "down_proj_scales": counted(128, 2880, 90)}
    expert = values_of(tensors, MXFP4)["down_proj"].select(0, 77)
    expert.read_box(Box((64, 0), (32, 2880)))
    expert.permute(1, 0).read_box(Box((5, 0), (2, 2880)))
    assert sorted(taken) == sorted([2880, 2880 * 16, 2 * 90, 2 * 90 * 16])


@pytest.mark.parametrize("experts", [(), (3,)], ids=["matrix", "fused"])
@pytest.mark.parametrize(
    ("scheme", "ending", "block"),
    [
        (BLOCKS, "_scale_inv", (8, 16)),
        (compressed(strategy="block", block_structure=[8, 16]), "_scale", (8, 16)),
        (compressed(strategy="group", group_size=8), "_scale", (1, 8)),
        (compressed(strategy="channel"), "_scale", (1, 40)),
        (compressed(strategy="tensor"), "_scale", (20, 40)),
    ],
    ids=["blocks", "compressed-blocks", "groups", "channels", "tensor"],
)
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "uint8", "float8_e8m0fnu"])
def test_fp8_with_partial_blocks(experts, scheme, ending, block, kind):
    name = f"{EXPERTS}down_proj" if experts else "lm_head.weight"
    codes, grid = torch.randn(*experts, 20, 40).to(FP8), (*experts, math.ceil(20 / block[0]), math.ceil(40 / block[1]))
    if kind in ("float32", "bfloat16"):
        scales = steps = torch.rand(grid).to(getattr(torch, kind))
    else:
        exponents = random_bytes(*grid, low=115, high=135)
        scales, steps = exponents.view(getattr(torch, kind)), 2.0 ** (exponents.double() - 127)
    found = values_of({name: codes, name + ending: scales}, scheme)
    assert list(found) == [name]
    assert_every_box(found[name], codes.float() * spread(steps, codes.shape, *block))


def test_fp8_experts_as_transformers_dequantizes_them():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    name, codes, scales = f"{EXPERTS}gate_up_proj", torch.randn(3, 32, 48).to(FP8), torch.rand(3, 4, 3)
    tensors = {name: codes, f"{name}_scale_inv": scales, f"{name}_activation_scale": torch.ones(3)}
    expected = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    assert_same(
        {name: each.read() for name, each in values_of(tensors, BLOCKS, expected.dtype).items()}, {name: expected}
    )


def test_gate_rows_that_end_inside_a_block():
    name, codes, scales = f"{EXPERTS}gate_up_proj", torch.randn(2, 20, 16).to(FP8), torch.rand(2, 4, 1)
    steps = torch.cat([spread(half, (10, 16), 8, 16) for half in scales.chunk(2, 1)], 1)
    assert_every_box(values_of({name: codes, f"{name}_scale_inv": scales}, BLOCKS)[name], codes.float() * steps)
    # 28 rows need four blocks, whether or not the second 14 start a new one.
    with pytest.raises(CheckpointError, match="14 gate rows .* end inside a block of 8"):
        values_of({name: torch.randn(2, 28, 16).to(FP8), f"{name}_scale_inv": scales}, BLOCKS)


CODES, PACKED = torch.zeros(16, 32).to(FP8), random_bytes(2, 4, 1, 16)


@pytest.mark.parametrize(
    ("tensors", "scheme", "message"),
    [
        ({"a.weight": CODES, "a.weight_scale_inv": torch.ones(4, 2)}, BLOCKS, "does not fit .* blocks of 8 x 16"),
        ({"a.weight": CODES, "a.weight_scale_inv": torch.ones(2, 2)}, None, "no quantization_config.weight_block_size"),
        ({"a.weight": CODES, "a.weight_scale": torch.ones(1).int()}, BLOCKS, "neither floats nor E8M0"),
        ({"a.weight": CODES, "a.weight_scale": torch.ones(1), "a.weight_zero_point": CODES}, BLOCKS, "zero_point"),
        ({"a.weight": CODES.view(torch.int8), "a.weight_scale_inv": torch.ones(2, 2)}, BLOCKS, "the scheme 'fp8'"),
        ({"a.down_proj_blocks": PACKED}, MXFP4, "scale is missing: expected a.down_proj_scales"),
        ({"a.down_proj_blocks": PACKED, "a.down_proj_scales": random_bytes(2, 4, 2)}, MXFP4, "does not fit its scale"),
        ({"a.down_proj_blocks": PACKED, "a.down_proj_scales": PACKED[..., 0]}, {"quant_method": "nf4"}, "'nf4'"),
    ],
)
def test_what_is_not_understood_is_refused(tensors, scheme, message):
    with pytest.raises(CheckpointError, match=message):
        values_of(tensors, scheme)


def rewrite(folder, tensors, scheme):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


def deepseek(folder, scheme, fused=False):
    """Writes a model whose projections are FP8, and returns its exact values under the published names."""
    widths = {"hidden_size": 40, "intermediate_size": 20, "moe_intermediate_size": 16, "num_key_value_heads": 4}
    latents = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
    routing = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    config = transformers.DeepseekV3Config(**SIZES, **widths, **latents, **routing, num_nextn_predict_layers=0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    values = load_file(folder / "model.safetensors")
    values["model.layers.1.mlp.gate.weight"] = torch.randn(4, 40).bfloat16()  # as published
    stored = dict(values)
    for name in [name for name in values if "_proj" in name]:
        rows, columns = shape = values[name].shape
        ending, height, width = ("_scale_inv", 8, 16) if scheme is BLOCKS else ("_scale", 1, columns)
        stored[name] = torch.randn(shape).to(FP8)
        stored[name + ending] = torch.rand(math.ceil(rows / height), math.ceil(columns / width))
        values[name] = stored[name].float() * spread(stored[name + ending], shape, height, width)
    experts = "model.layers.1.mlp.experts."
    for ending in ("", "_scale_inv") if fused else ():
        for stack, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            names = [[f"{experts}{expert}.{part}_proj.weight{ending}" for part in parts] for expert in range(4)]
            stored[experts + stack + ending] = torch.stack([torch.cat(list(map(stored.pop, each))) for each in names])
    rewrite(folder, stored, scheme)
    return values


def gpt_oss(folder):
    """Likewise with MXFP4 experts."""
    widths = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 8, "num_key_value_heads": 2}
    config = transformers.GptOssConfig(**SIZES, **widths, num_local_experts=4)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    values = load_file(folder / "model.safetensors")
    stored = dict(values)
    for name in [name for name in values if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = random_bytes(experts, outputs, inputs // 32, 16)
        stored[f"{name}_scales"] = random_bytes(experts, outputs, inputs // 32, low=118, high=126)
        values[name] = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    rewrite(folder, stored, MXFP4)
    return values


MODELS = {
    "blocks": lambda folder: deepseek(folder, BLOCKS),
    "fused": lambda folder: deepseek(folder, BLOCKS, fused=True),
    "channels": lambda folder: deepseek(folder, compressed(strategy="channel")),
    "mxfp4": gpt_oss,
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp(request.param)
    return folder, MODELS[request.param](folder)


def assert_values(folder, values, dtype):
    found = shardbook.open(folder)
    assert "quantization_config" not in found.config
    _, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    tensors = read_all(found)
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj") and name not in values]:
        experts = name.removesuffix("gate_up_proj")
        for expert, (fused, down) in enumerate(zip(tensors.pop(name), tensors.pop(f"{experts}down_proj"), strict=True)):
            parts = zip(("gate", "up", "down"), (*fused.chunk(2), down), strict=True)
            tensors |= {f"{experts}{expert}.{part}_proj.weight": each for part, each in parts}
    assert_same(tensors, {name: each if "e_score" in name else each.to(dtype) for name, each in values.items()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_folder_equals_its_dequantized_copy(model, dtype, tmp_path):
    folder, values = model
    report = shardbook.convert(folder, tmp_path / "copy", to="hf", dtype=dtype)
    assert "problem" not in str(report)
    assert_values(tmp_path / "copy", values, dtype)
    for pair in ((folder, tmp_path / "copy"), (tmp_path / "copy", folder)):
        assert str(shardbook.diff(*pair)).splitlines()[-1].startswith(("EQUAL", "IDENTICAL")), shardbook.diff(*pair)


def test_without_a_dtype_hf_keeps_the_codes(model, tmp_path):
    folder, _ = model
    shardbook.convert(folder, tmp_path / "copy", to="hf")
    source, copy = shardbook.open(folder), shardbook.open(tmp_path / "copy")
    assert copy.config == source.config and copy.tensors.keys() == source.tensors.keys()
    assert all(same_bits(each, copy.tensors[name].read()) for name, each in read_all(source).items())
    assert str(shardbook.verify(folder)).splitlines()[-1].startswith("OK")
    assert "warning" not in f"{shardbook.verify(folder)}{shardbook.inspect(folder)}"


def test_diff_sees_another_scale(model, tmp_path):
    folder, _ = model
    shardbook.convert(folder, tmp_path / "copy", to="hf", dtype="bfloat16")
    changed = shutil.copytree(folder, tmp_path / "changed")
    tensors = load_file(folder / "model.safetensors")
    tensors[next(name for name in tensors if "down_proj" in name and "scale" in name)].view(-1)[-1] += 1
    save_file(tensors, changed / "model.safetensors")
    for other in (folder, tmp_path / "copy"):
        assert str(shardbook.diff(changed, other)).splitlines()[-1].startswith("DIFFERENT")


def test_without_a_dtype_nemo_gets_the_configs(tmp_path):
    config = transformers.LlamaConfig(**SIZES, hidden_size=16, intermediate_size=20)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "source")
    values, name = load_file(tmp_path / "source" / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    codes, scales = torch.randn(20, 16).to(FP8), torch.rand(3, 1)
    rewrite(tmp_path / "source", values | {name: codes, f"{name}_scale_inv": scales}, BLOCKS)
    shardbook.convert(tmp_path / "source", tmp_path / "middle.nemo", to="nemo", tp=2)
    shardbook.convert(tmp_path / "middle.nemo", tmp_path / "back", to="hf")
    assert_values(tmp_path / "back", values | {name: codes.float() * spread(scales, (20, 16), 8, 16)}, torch.bfloat16)


def test_without_a_dtype_megatron_gets_the_configs(model, tmp_path):
    folder, values = model
    report = shardbook.convert(folder, tmp_path / "middle", to="torch_dist")
    assert "dequantized to bfloat16" in str(report)
    shardbook.convert(tmp_path / "middle", tmp_path / "back", to="hf")
    assert_values(tmp_path / "back", values, torch.bfloat16)
