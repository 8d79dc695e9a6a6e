"""Conversions between Hugging Face and the Megatron formats, and the ways in which such conversions have gone wrong."""

import json
import tarfile

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardbook
from corpus import case, same_bits
from shardbook import CheckpointError, convert
from shardbook.cli.main import main
from shardbook.errors import CheckpointWarning
from shardbook.team import Team
from tiny_models import DTYPE, edit_config, load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")

MODEL_SPACE = case("megatron", "mcore012_torch_dist_gpt_tp2_dp2_model_space")
LLAMA3_ROPE = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
VARIANTS = {
    "llama": {},
    "llama_tied_bf16": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "llama_biases_wide_heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 6},
    "llama_linear_rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "llama_3": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3_ROPE},
        "max_position_embeddings": 131072,
    },
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "mixtral": {"num_local_experts": 8},
    "gpt2": {},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: save_model(root / name, name.partition("_")[0], **fields) for name, fields in VARIANTS.items()}


@pytest.fixture
def llama(tmp_path):
    return save_model(tmp_path / "llama")


def tensors_of(path):
    return {name: tensor.read() for name, tensor in shardbook.open(path).tensors.items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in found if not same_bits(found[name], expected[name])] == []


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    "target",
    [{"to": "torch_dist"}, {"to": "nemo"}, {"to": "nemo", "tp": 2, "pp": 2}, {"to": "ckpt"}],
    ids=lambda target: "-".join(map(str, target.values())),
)
def test_the_way_back_needs_no_flags_and_changes_nothing(models, variant, target, tmp_path):
    convert(models[variant], tmp_path / "there", **target)
    report = convert(tmp_path / "there", tmp_path / "back", to="hf")
    assert_same(load_file(tmp_path / "back/model.safetensors"), load_file(models[variant] / "model.safetensors"))
    added = {name: new for name, (old, new) in report.changed.items() if old is None}
    assert shardbook.open(tmp_path / "back").config == shardbook.open(models[variant]).config | added
    assert added.keys() == report.changed.keys() <= {"rope_theta", "rope_scaling"}  # for transformers 4


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_nemo_config_alone_describes_the_model(models, variant, tmp_path):
    convert(models[variant], tmp_path / "model.nemo", to="nemo", tp=1)
    with tarfile.open(tmp_path / "model.nemo") as tar:
        tar.extractall(tmp_path / "unpacked", filter="data")
    (tmp_path / "unpacked/shardbook.json").unlink()
    config = tmp_path / "unpacked/model_config.yaml"
    config.write_text(config.read_text().replace("hf_config:", "forgotten:"))

    convert(tmp_path / "unpacked", tmp_path / "back", to="hf")
    ids = torch.arange(20)[None]
    original, back = load_model(models[variant]), load_model(tmp_path / "back")
    assert type(back) is type(original)
    assert torch.equal(back(ids).logits, original(ids).logits)


def test_qkv_rows_go_group_by_group(tmp_path):
    source = save_model(
        tmp_path / "qwen", "qwen2", hidden_size=16, num_hidden_layers=1
    )  # 8 heads and 2 groups of 2 rows

    def number_the_rows(tensors):
        for name, first, rows in (("q", 0, 16), ("k", 100, 4), ("v", 200, 4)):
            ids = torch.arange(first, first + rows).float()
            tensors[f"model.layers.0.self_attn.{name}_proj.weight"] = ids[:, None].repeat(1, 16)
            tensors[f"model.layers.0.self_attn.{name}_proj.bias"] = ids

    edit_weights(source, number_the_rows)
    convert(source, tmp_path / "megatron", to="torch_dist")
    fused = tensors_of(tmp_path / "megatron")
    order = [0, 1, 2, 3, 4, 5, 6, 7, 100, 101, 200, 201, 8, 9, 10, 11, 12, 13, 14, 15, 102, 103, 202, 203]
    assert fused["decoder.layers.self_attention.linear_qkv.weight"][0, :, 0].tolist() == order
    assert fused["decoder.layers.self_attention.linear_qkv.bias"][0].tolist() == order


def test_each_rank_holds_its_gate_rows_then_its_up_rows_in_weight_and_bias(models, tmp_path):
    source = load_file(models["llama_biases_wide_heads"] / "model.safetensors")
    convert(models["llama_biases_wide_heads"], tmp_path / "tp2.nemo", to="nemo", tp=2)
    convert(tmp_path / "tp2.nemo", tmp_path / "tp1.nemo", to="nemo", tp=1)
    with tarfile.open(tmp_path / "tp2.nemo") as two, tarfile.open(tmp_path / "tp1.nemo") as one:
        second_rank = torch.load(two.extractfile("./mp_rank_01/model_weights.ckpt"))
        merged = torch.load(one.extractfile("./model_weights.ckpt"))
    for kind in ("weight", "bias"):
        gate, up = (source[f"model.layers.3.mlp.{name}_proj.{kind}"] for name in ("gate", "up"))
        key = f"model.decoder.layers.3.mlp.linear_fc1.{kind}"
        assert torch.equal(second_rank[key], torch.cat([gate[12:], up[12:]]))
        assert torch.equal(merged[key], torch.cat([gate, up]))


def test_experts_get_an_axis_after_the_layers(models, tmp_path):
    convert(models["mixtral"], tmp_path / "megatron", to="torch_dist")
    checkpoint, source = shardbook.open(tmp_path / "megatron"), load_file(models["mixtral"] / "model.safetensors")
    fc2 = checkpoint.tensors["decoder.layers.mlp.experts.experts.linear_fc2.weight"]
    assert fc2.shape == (4, 8, 32, 24)
    assert torch.equal(fc2[3, 5], source["model.layers.3.block_sparse_moe.experts.5.w2.weight"])
    assert "decoder.layers.mlp.experts.experts.linear_fc1._extra_state/shard_3.5_4.8" in checkpoint.objects


@pytest.mark.parametrize("tied", [False, True])
def test_padding_is_added_for_the_target_and_never_exported(tied, tmp_path):
    source = save_model(tmp_path / "hf", vocab_size=1004, tie_word_embeddings=tied, num_key_value_heads=8)
    for to, rows in (("torch_dist", 1024), ("nemo", 1024)):
        convert(source, tmp_path / to, to=to, tp=8)
        tables = [each for name, each in tensors_of(tmp_path / to).items() if "word_emb" in name or "output" in name]
        assert [table.shape[0] for table in tables] == [rows] * (1 if tied else 2)
        assert not tables[0][1004:].any()
        report = convert(tmp_path / to, tmp_path / f"{to}_hf", to="hf")
        assert_same(tensors_of(tmp_path / f"{to}_hf"), tensors_of(source))
        assert "embedding.word_embeddings.weight[1004:1024]" in report.dropped["vocabulary padding"]


def test_a_nemo_moves_between_tensor_parallel_sizes_bit_for_bit(tmp_path):
    convert(save_model(tmp_path / "hf", num_key_value_heads=8), tmp_path / "0.nemo", to="nemo", tp=1)
    for step, (tp, pp) in enumerate([(8, 1), (2, 2), (1, 1)]):
        convert(tmp_path / f"{step}.nemo", tmp_path / f"{step + 1}.nemo", to="nemo", tp=tp, pp=pp)
    assert_same(tensors_of(tmp_path / "3.nemo"), tensors_of(tmp_path / "0.nemo"))
    with pytest.raises(CheckpointError, match=r"TP=3 cannot split .*linear_qkv.weight.* TP may be 1, 2, 4, 8"):
        convert(tmp_path / "0.nemo", tmp_path / "bad.nemo", to="nemo", tp=3)
    with pytest.raises(CheckpointError, match="PP=3 cannot split 4 layers"):
        convert(tmp_path / "0.nemo", tmp_path / "bad.nemo", to="nemo", pp=3)
    assert not (tmp_path / "bad.nemo").exists()


@pytest.mark.parametrize(("size", "files"), [("1GB", 1), (50_000, 2), (15_000, 7)])
def test_output_shards_hold_the_same_weights(llama, size, files, tmp_path):
    convert(llama, tmp_path / "out", to="hf", max_shard_size=size)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == files
    assert_same(load_model(tmp_path / "out").state_dict(), load_file(llama / "model.safetensors"))
    assert_same(tensors_of(tmp_path / "out"), load_file(llama / "model.safetensors"))


def test_a_tiny_memory_budget_gives_the_same_files(models, tmp_path):
    for variant in ("gpt2", "qwen2"):
        convert(models[variant], tmp_path / f"{variant}.nemo", to="nemo", tp=2, max_memory=1)
        convert(tmp_path / f"{variant}.nemo", tmp_path / variant, to="hf", max_memory=1)
        assert_same(tensors_of(tmp_path / variant), tensors_of(models[variant]))


def convert_together(*args, **options):
    return convert(*args, **options, team=Team.current())


def test_ranks_share_the_work_and_give_the_same_result(llama, tmp_path):
    def there_and_back():
        convert_together(llama, tmp_path / "megatron", to="torch_dist")
        convert_together(tmp_path / "megatron", tmp_path / "together", to="hf", max_shard_size=20_000)

    shardbook.launch(there_and_back, 2)
    assert {path.name[:3] for path in (tmp_path / "megatron").glob("*.distcp")} == {"__0", "__1"}
    convert(tmp_path / "megatron", tmp_path / "alone", to="hf", max_shard_size=20_000)
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("together", "alone")]
    assert files[0] == files[1]


def test_the_context_length_is_not_replaced_by_the_training_length(tmp_path):
    convert(MODEL_SPACE / "checkpoint", tmp_path / "first", to="hf")
    edit_config(tmp_path / "first", max_position_embeddings=4096, rope_theta=123.0, bos_token_id=7)
    report = convert(MODEL_SPACE / "checkpoint", tmp_path / "second", to="hf", config=tmp_path / "first/config.json")
    config = shardbook.open(tmp_path / "second").config
    assert (config["max_position_embeddings"], config["rope_theta"], config["bos_token_id"]) == (4096, 10000, 7)
    assert report.changed == {"rope_theta": (123.0, 10000.0)}
    assert "rope_theta: 123.0 -> 10000.0" in str(report)


def test_every_source_tensor_is_written_or_dropped_with_a_reason(tmp_path):
    source = shardbook.open(MODEL_SPACE / "checkpoint")
    report = convert(MODEL_SPACE / "checkpoint", tmp_path / "model.nemo", to="nemo")
    written = {name.removeprefix("model.") for name in shardbook.open(tmp_path / "model.nemo").tensors}
    dropped = {name for names in report.dropped.values() for name in names}
    assert written | dropped == {*source.tensors, *source.common}
    assert not written & dropped


def test_old_optimizer_state_becomes_fully_reshardable(tmp_path):
    convert(MODEL_SPACE / "checkpoint", tmp_path / "new", to="torch_dist")
    expected = load_file(MODEL_SPACE / "expected.safetensors")
    assert_same(tensors_of(tmp_path / "new"), {name.replace("fp32_param", "param"): t for name, t in expected.items()})
    common = shardbook.open(tmp_path / "new").common
    assert common["optimizer"]["param_state_sharding_type"] == "fully_reshardable"
    assert common["content_metadata"]["distrib_optim_sharding_type"] == "fully_reshardable"
    assert "param_state" not in common["optimizer"]
    assert [group["step"] for group in common["optimizer"]["optimizer"]["param_groups"]] == [5, 5]


def test_zarr_migrates_bit_for_bit_with_its_objects(tmp_path):
    old = case("megatron", "mcore012_zarr_mixed")
    convert(old / "checkpoint", tmp_path / "new", to="torch_dist")
    assert_same(tensors_of(tmp_path / "new"), load_file(old / "expected.safetensors"))
    assert set(shardbook.open(tmp_path / "new").objects) == set(shardbook.open(old / "checkpoint").objects)
    assert (tmp_path / "new/common.pt").read_bytes() == (old / "checkpoint/common.pt").read_bytes()


def test_dtype_casts_the_weights_and_spares_the_optimizer(tmp_path):
    convert(MODEL_SPACE / "checkpoint", tmp_path / "half.safetensors", to="safetensors", dtype="fp16")
    expected = load_file(MODEL_SPACE / "expected.safetensors")
    halved = {name: each if name.startswith("optimizer.") else each.half() for name, each in expected.items()}
    assert_same(load_file(tmp_path / "half.safetensors"), halved)


def test_no_optimizer_keeps_the_schedule(tmp_path):
    convert(MODEL_SPACE / "checkpoint", tmp_path / "light", to="zarr", no_optimizer=True)
    light = shardbook.open(tmp_path / "light")
    assert len(light.tensors) == 9
    assert "optimizer" not in light.common
    assert light.common["opt_param_scheduler"]["num_steps"] == 1120


def test_a_cast_that_overflows_leaves_no_output(llama, tmp_path):
    edit_weights(llama, lambda tensors: tensors["model.norm.weight"].fill_(70_000))
    with pytest.raises(CheckpointError, match="model.norm.weight has values too large for float16"):
        convert(llama, tmp_path / "out", to="hf", dtype="float16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llama"]
    assert convert(llama, tmp_path / "out", to="hf", dtype=torch.bfloat16).changed == {DTYPE: ("float32", "bfloat16")}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 5}, "it lacks model.layers.4"),
        ({"num_hidden_layers": 3}, "it also has model.layers.3"),
        ({"num_hidden_layers": 10**9}, "past the limit"),
        ({"num_key_value_heads": 4}, r"k_proj.weight has the shape \(8, 32\), but the config makes it \(16, 32\)"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"hidden_size": "wide"}, "Expected a positive number for hidden_size"),
        ({"intermediate_size": None}, "gate_proj.weight has the shape"),
        ({"vocab_size": None}, "vocab_size"),
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"hidden_act": ["silu"]}, "hidden_act="),
        ({"mlp_bias": True}, "attention_bias and mlp_bias differ"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "cannot express the RoPE scaling"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"model_type": "bert"}, "no table for the model type 'bert'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(llama, fields, message, tmp_path):
    edit_config(llama, **fields)
    with pytest.raises(CheckpointError, match=message):
        convert(llama, tmp_path / "out.nemo", to="nemo")
    assert not (tmp_path / "out.nemo").exists()


def test_a_head_that_differs_from_its_tied_embedding_is_kept(llama, tmp_path):
    edit_config(llama, tie_word_embeddings=True)
    assert convert(llama, tmp_path / "out", to="torch_dist").changed == {"tie_word_embeddings": (True, False)}
    assert "output_layer.weight" in shardbook.open(tmp_path / "out").tensors


def test_a_state_dict_with_hugging_face_names_needs_only_its_config(models, tmp_path):
    for variant in ("llama_tied_bf16", "mixtral"):  # in memory, transformers 5 stacks Mixtral's experts
        model = load_model(models[variant])
        torch.save({f"model.{name}": each for name, each in model.state_dict().items()}, tmp_path / "weights.pt")
        with pytest.raises(CheckpointError, match="--config"):
            convert(tmp_path / "weights.pt", tmp_path / variant, to="hf")
        with pytest.raises(CheckpointError, match="is not the Qwen2"):
            convert(tmp_path / "weights.pt", tmp_path / variant, to="hf", config=models["qwen2"])
        convert(tmp_path / "weights.pt", tmp_path / variant, to="hf", config=models[variant] / "config.json")
        assert_same(
            tensors_of(tmp_path / variant), {name: t.float() for name, t in tensors_of(models[variant]).items()}
        )
        assert shardbook.open(tmp_path / variant).config[DTYPE] == "float32"


def quantize_attention(folder):
    """Store layer 0's Q, K and V as FP8 in blocks of 5 x 16, each with scales of its own. Returns their values."""
    values = {}

    def change(tensors):
        for magnitude, name in enumerate(f"model.layers.0.self_attn.{each}_proj.weight" for each in "qkv"):
            codes = tensors[name].to(torch.float8_e4m3fn)
            scales = torch.rand(-(-len(codes) // 5), 2) + magnitude
            tensors[name], tensors[f"{name}_scale_inv"] = codes, scales
            values[name] = codes.float() * scales.repeat_interleave(5, 0).repeat_interleave(16, 1)[: len(codes)]

    edit_weights(folder, change)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [5, 16]})
    return values


def test_fp8_weights_are_never_cast_without_their_scales(llama, tmp_path):
    expected = load_file(llama / "model.safetensors") | quantize_attention(llama)
    convert(llama, tmp_path / "cast", to="hf", dtype="bfloat16")
    assert_same(tensors_of(tmp_path / "cast"), {name: each.bfloat16() for name, each in expected.items()})
    convert(llama, tmp_path / "megatron", to="torch_dist")
    convert(tmp_path / "megatron", tmp_path / "back", to="hf")
    assert_same(tensors_of(tmp_path / "back"), expected)
    assert all("quantization_config" not in shardbook.open(tmp_path / name).config for name in ("cast", "back"))
    convert(llama, tmp_path / "copy", to="hf")
    assert_same(tensors_of(tmp_path / "copy"), tensors_of(llama))

    edit_weights(llama, lambda tensors: tensors.pop("model.layers.0.self_attn.k_proj.weight_scale_inv"))
    with pytest.raises(CheckpointError, match="k_proj.weight holds FP8 codes, but their scale is missing"):
        convert(llama, tmp_path / "broken", to="safetensors", dtype="bfloat16")


def test_integer_codes_are_refused(llama, tmp_path):
    edit_weights(llama, lambda tensors: tensors.update({"lm_head.qweight": torch.ones(4, 50, dtype=torch.int32)}))
    edit_config(llama, quantization_config={"quant_method": "gptq"})
    with pytest.raises(CheckpointError, match="'gptq'"):
        convert(llama, tmp_path / "out", to="hf", dtype="float16")


@pytest.fixture
def tokenizer(tmp_path):
    """A real SentencePiece model of 96 pieces."""
    artifacts = shardbook.open(case("nemo", "nemo_tokenizer") / "checkpoint.nemo").artifacts
    (tmp_path / "my.model").write_bytes(next(each for name, each in artifacts.items() if ".model" in name).read_bytes())
    return tmp_path / "my.model"


def test_the_tokenizer_travels_with_the_model(tokenizer, tmp_path):
    source = save_model(tmp_path / "hf", vocab_size=96)
    with pytest.warns(CheckpointWarning, match="holds no tokenizer.*--tokenizer"):
        convert(source, tmp_path / "bare.nemo", to="nemo")
    convert(tmp_path / "bare.nemo", tmp_path / "full.nemo", to="nemo", tp=2, tokenizer=tokenizer)
    config = shardbook.open(tmp_path / "full.nemo").config
    assert (config["tokenizer"]["library"], config["tokenizer"]["model"]) == ("sentencepiece", "nemo:tokenizer.model")
    convert(tmp_path / "full.nemo", tmp_path / "megatron", to="torch_dist")
    convert(tmp_path / "megatron", tmp_path / "back", to="hf")
    assert (tmp_path / "back/tokenizer.model").read_bytes() == tokenizer.read_bytes()
    assert json.loads((tmp_path / "back/tokenizer_config.json").read_text())["eos_token"] == "</s>"
    assert_same(tensors_of(tmp_path / "back"), tensors_of(source))


def test_a_ckpt_gives_up_its_tokenizer_but_no_other_file(tokenizer, tmp_path):
    def pack(path):
        config = {"target": "my.Model", "tokenizer": {"library": "sentencepiece", "model": str(path)}}
        saved = {"state_dict": {"w": torch.ones(2)}, "hyper_parameters": {"cfg": config}, "global_step": 1}
        torch.save(saved | {"pytorch-lightning_version": "2.4.0"}, tmp_path / "run.ckpt")
        convert(tmp_path / "run.ckpt", tmp_path / "out.nemo", to="nemo", overwrite=True)
        return shardbook.open(tmp_path / "out.nemo")

    assert pack(tokenizer).artifacts["my.model"].read_bytes() == tokenizer.read_bytes()
    assert pack("/gone/with/the/cluster/my.model").config["tokenizer"]["model"] == "nemo:my.model"
    (tmp_path / "private.txt").write_text("not a tokenizer")
    for path in (tmp_path / "private.txt", tmp_path / "absent.model"):
        with pytest.warns(CheckpointWarning, match=f"{path.name}, which is not there.*--tokenizer"):
            packed = pack(path)
        assert (packed.config["tokenizer"]["model"], dict(packed.artifacts)) == (None, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "gguf"}, "Choose from .*torch_dist"),
        ({"to": "hf", "tp": 2}, "--tp does not apply"),
        ({"to": "nemo", "tp": 0}, "--tp must be a whole number"),
        ({"to": "nemo", "max_shard_size": "1GB"}, "only to --to hf"),
        ({"to": "hf", "max_shard_size": "big"}, "Expected a size"),
        ({"to": "hf", "dtype": "int8"}, "shardbook quantize"),
        ({"to": "hf", "config": "nowhere.json"}, "does not exist"),
        ({"to": "hf", "config": MODEL_SPACE / "about.json"}, "has no model_type"),
        ({"to": "hf", "tokenizer": "owner/name"}, "Give a local file or folder"),
        ({"to": "hf", "tokenizer": MODEL_SPACE / "expected.safetensors"}, "is not a SentencePiece model"),
    ],
)
def test_bad_options_are_named(options, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        convert(MODEL_SPACE / "checkpoint", tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_command(tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["convert", str(MODEL_SPACE / "checkpoint"), str(tmp_path / "out"), "--to", "hf", *arguments])
        return exit.value.code, *capsys.readouterr()

    status, out, _ = run("--json", "--dtype", "fp32")
    assert (status, json.loads(out)["tensors"]) == (0, 21)
    status, _, error = run()
    assert (status, "--overwrite" in error) == (2, True)
    status, out, _ = run("--overwrite")
    assert (status, "Dropped optimizer state" in out) == (0, True)


def test_progress_reaches_the_total(llama, tmp_path):
    calls = []
    report = convert(llama, tmp_path / "out", to="torch_dist", progress=lambda *call: calls.append(call))
    assert calls[-1] == (report.size, report.size)
