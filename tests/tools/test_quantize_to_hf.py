"""The compressed-tensors layout, against what llm-compressor wrote and what transformers computed from it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardbook
from corpus import case, same_bits
from shardbook.cli.main import main
from shardbook.errors import CheckpointError, CheckpointWarning
from shardbook.geometry import Box
from shardbook.models import compressed_tensors as ct
from shardbook.tools.quantize.decoder import Decoder
from tiny_models import load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*no tokenizer")
SAMPLES = Path(__file__).parents[1] / "data" / "compressed_tensors"
SOURCE, TOKENS = SAMPLES / "source", SAMPLES / "tokens.jsonl"
IDS = torch.tensor([json.loads(line)["input_ids"] for line in TOKENS.read_text().splitlines()])
SETTINGS = {"fp8": {"kv_cache": "fp8"}, "int8_sq": {}, "int4_awq": {"group_size": 4}, "int8_wo": {}}
DOWN = "model.layers.0.mlp.down_proj."


def quantized(source, target, algorithm, **options):
    options = {"to": "hf", "calibration": TOKENS, **SETTINGS[algorithm], **options}
    return shardbook.quantize(source, target, algorithm=algorithm, **options)


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def scheme_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def changed(source, folder, change):
    """A copy of a folder, after `change` has had its tensors and its config."""
    weights, config = weights_of(source), json.loads((source / "config.json").read_text())
    change(weights, config)
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def first_group(config):
    return config["quantization_config"]["config_groups"]["group_0"]


@pytest.mark.parametrize("name", [*SETTINGS, "int8_dynamic", "fp8_dynamic"])
def test_perplexity_is_that_of_transformers(name):
    expected = torch.tensor(json.loads((SAMPLES / f"{name}.losses.json").read_text())).mean().exp().item()
    assert shardbook.perplexity(SAMPLES / name, text=TOKENS).perplexity == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_same_names_shapes_dtypes_and_scheme_as_llm_compressor(algorithm, tmp_path):
    report = quantized(SOURCE, tmp_path, algorithm)
    folders = tmp_path, SAMPLES / algorithm
    ours, theirs = ({name: (each.shape, each.dtype) for name, each in weights_of(f).items()} for f in folders)
    assert ours == theirs
    assert report.bytes == sum(each.nbytes for each in weights_of(tmp_path).values())

    def assert_within(ours, theirs):
        for key, value in ours.items():
            if isinstance(value, dict):
                assert_within(value, theirs[key])
            else:
                assert value == theirs[key], key

    assert_within(*map(scheme_of, folders))
    assert shardbook.verify(tmp_path).ok


@pytest.mark.parametrize(("name", "kind"), [("int4_awq", "int4"), ("int8_wo", "int8")])
def test_codes_are_packed_as_theirs_and_any_box_can_be_read(name, kind):
    lazy = ct.integer_codes(DOWN + "weight_packed", shardbook.open(SAMPLES / name).tensors, scheme_of(SAMPLES / name))
    codes, stored = lazy.read(), weights_of(SAMPLES / name)
    assert all(same_bits(each, stored[DOWN + key]) for key, each in ct.code_tensors(codes.float(), kind, True).items())
    for start in range(19):
        assert torch.equal(lazy.read_box(Box((3, start), (2, 2))), codes[3:5, start : start + 2])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("algorithm", "limit"), [("int8_sq", 0.02), ("int4_awq", 0.08)])
def test_folded_smoothing_keeps_what_the_model_computes(algorithm, limit, dtype, tmp_path):
    def make_loud_channels(weights, config):
        for name, weight in weights.items():
            if name.endswith(("layernorm.weight", "v_proj.weight", "v_proj.bias", "up_proj.weight", "up_proj.bias")):
                weight[1] *= 8
        weights["model.layers.0.input_layernorm.weight"][2] = 0

    plain = save_model(
        tmp_path / "plain", dtype=torch.bfloat16, attention_bias=True, mlp_bias=True, num_hidden_layers=1
    )
    source = changed(plain, tmp_path / "source", make_loud_channels)
    report = quantized(source, tmp_path / "q", algorithm, dtype=dtype)
    shardbook.convert(tmp_path / "q", tmp_path / "back", to="hf", dtype="float32")
    before, after = (load_model(folder)(IDS).logits for folder in (source, tmp_path / "back"))
    assert torch.dist(before, after) < limit * before.norm()

    # The codes were chosen for the very gains and steps that are stored: no rounding came after the report's.
    old, new = (
        {n.removeprefix("model.layers.0."): w.float() for n, w in weights_of(f).items()}
        for f in (source, tmp_path / "back")
    )
    factors = new["post_attention_layernorm.weight"] / old["post_attention_layernorm.weight"]
    assert factors.max() > 2 * factors.min()
    if algorithm == "int4_awq":
        inputs, model = [], load_model(source)
        model.model.layers[0].mlp.register_forward_pre_hook(lambda _, given: inputs.append(given[0].flatten(0, 1)))
        model(IDS)
        exact, rounded = inputs[0] @ old["mlp.gate_proj.weight"].T, inputs[0] * factors @ new["mlp.gate_proj.weight"].T
        error = (torch.dist(exact, rounded) / exact.norm()).item()
        assert report.layers[0].output_errors["mlp.gate_proj"] == pytest.approx(error, rel=1e-4)


def test_the_cache_step_fits_the_smoothed_values(tmp_path):
    def amplify_two_values(weights, config):
        weights["model.layers.0.self_attn.v_proj.weight"][[0, 4]] *= 100

    source = changed(save_model(tmp_path / "plain", num_hidden_layers=1), tmp_path / "source", amplify_two_values)
    quantized(source, tmp_path / "q", "int8_sq", kv_cache="fp8")
    shardbook.convert(tmp_path / "q", tmp_path / "back", to="hf", dtype="float32")
    peaks, model = [], load_model(tmp_path / "back")
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda *call: peaks.append(call[2].abs().max()))
    model(IDS)
    assert 1.9 < 448 * weights_of(tmp_path / "q")["model.layers.0.self_attn.v_scale"].item() / peaks[0] < 4.1


def test_the_other_commands_take_it(tmp_path, capsys):
    real = case("nemo", "qnemo_int4_awq_tp2")
    source, folder = tmp_path / "model.nemo", tmp_path / "q"
    shardbook.convert(real / "source_hf", source, to="nemo", tokenizer=real / "checkpoint" / "tokenizer.model", tp=2)
    with pytest.raises(SystemExit) as stop:
        main(["quantize", str(source), str(folder), "--algorithm", "int8_wo", "--to", "hf"])
    assert stop.value.code == 0 and "int8_wo, compressed-tensors" in capsys.readouterr().out
    assert {"tokenizer.model", "tokenizer.json", "tokenizer_config.json"} < {file.name for file in folder.iterdir()}
    assert "Llama" in str(shardbook.inspect(folder))

    shardbook.convert(folder, tmp_path / "copy", to="hf")
    assert all(same_bits(each, weights_of(folder)[name]) for name, each in weights_of(tmp_path / "copy").items())
    shardbook.convert(folder, tmp_path / "real.nemo", to="nemo")
    assert shardbook.diff(folder, tmp_path / "real.nemo").equal
    assert not shardbook.diff(folder, source).equal


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 2, "compress": True}, "Only a .qnemo takes --tp, --compress"),
        ({"pp": 2}, "Only a .qnemo takes --pp"),
        ({"to": "gguf"}, "Choose from qnemo, hf"),
        ({"dst": "model.qnemo"}, "named like a .qnemo"),
        ({"algorithm": "int4_awq", "group_size": 8}, "down_proj has 20 inputs, .* Try --group-size 4"),
        ({"dst": "taken"}, "already"),
        ({"src": SAMPLES / "int4_awq"}, "already quantized"),
    ],
)
def test_refused_before_calibration(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SOURCE, "taken")
    monkeypatch.setattr(Decoder, "read_layer", lambda *_: pytest.fail("Calibration started."))
    with pytest.raises(CheckpointError, match=message):
        shardbook.quantize(
            **{"src": SOURCE, "dst": "q", "to": "hf", "algorithm": "fp8", "calibration": TOKENS, **options}
        )
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_a_failure_while_writing_leaves_nothing(tmp_path):
    source = changed(SOURCE, tmp_path / "source", lambda weights, _: weights["model.norm.weight"].fill_(1e6))
    with pytest.raises(CheckpointError, match="--dtype bfloat16"):
        quantized(source, tmp_path / "q", "int8_wo", dtype="float16")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("int4_awq", lambda w, c: w.update({DOWN + "weight_g_idx": torch.arange(20)}), "with .*weight_g_idx"),
        ("int4_awq", lambda w, c: first_group(c)["weights"].update(symmetric=False), "symmetric integers"),
        ("int4_awq", lambda w, c: first_group(c)["weights"].update(num_bits=3), "states 3 bits"),
        ("int4_awq", lambda w, c: w.pop(DOWN + "weight_shape"), "needs its rows and columns"),
        ("int4_awq", lambda w, c: w[DOWN + "weight_shape"].mul_(2), "does not hold 32 x 40 codes"),
        ("int8_sq", lambda w, c: w.pop(DOWN + "weight_scale"), "their scale is missing"),
        ("int8_sq", lambda w, c: w.pop(DOWN + "input_scale"), "one number in .*input_scale"),
        ("fp8", lambda w, c: c["quantization_config"].update(transform_config={"config_groups": {}}), "rotated"),
    ],
)
def test_what_is_not_understood_is_refused(name, change, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        shardbook.perplexity(changed(SAMPLES / name, tmp_path / "q", change), text=TOKENS)


def test_a_rounding_that_is_not_simulated_is_named(tmp_path):
    folder = changed(
        SAMPLES / "int8_sq", tmp_path / "q", lambda _, c: first_group(c)["input_activations"].update(symmetric=False)
    )
    with pytest.warns(CheckpointWarning, match="Only the weights .* input_activations"):
        weights_only = shardbook.perplexity(folder, text=TOKENS).perplexity
    assert weights_only != pytest.approx(shardbook.perplexity(SAMPLES / "int8_sq", text=TOKENS).perplexity, rel=2e-5)


def loud_in(dtype, head_dtype):
    def change(weights, config):
        weights.update({name: each.to(dtype) for name, each in weights.items()})
        weights[DOWN + "weight"][0] = 6e4
        weights["model.layers.0.mlp.up_proj.weight"] *= 100
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].to(head_dtype, copy=True)
        config["tie_word_embeddings"] = False

    return change


def test_a_model_that_would_overflow_in_float16_is_refused_or_kept_out_of_it(tmp_path):
    wide = changed(SOURCE, tmp_path / "wide", loud_in(torch.float32, torch.float32))
    with pytest.raises(CheckpointError, match="too large for float16. Pass --dtype bfloat16"):
        quantized(wide, tmp_path / "out", "int8_wo")
    assert "now runs in float16" in str(quantized(wide, tmp_path / "blind", "int8_wo", calibration=None))
    mixed = changed(SOURCE, tmp_path / "mixed", loud_in(torch.bfloat16, torch.float32))
    quantized(mixed, tmp_path / "out", "int8_wo")
    assert weights_of(tmp_path / "out")["lm_head.weight"].dtype == torch.bfloat16


def test_a_given_config_does_not_leave_codes_without_their_scheme(tmp_path):
    shardbook.convert(SAMPLES / "int8_sq", tmp_path / "kept", to="hf", config=SOURCE)
    assert scheme_of(tmp_path / "kept") == scheme_of(SAMPLES / "int8_sq")
    with pytest.raises(CheckpointError, match="no quantization_config to say how"):
        shardbook.convert(SAMPLES / "int8_sq/model.safetensors", tmp_path / "bare", to="hf", config=SOURCE)


def with_a_quantized_head(weights, config):
    weights["lm_head.weight"] = torch.ones_like(weights["model.embed_tokens.weight"], dtype=torch.float8_e4m3fn)
    weights["lm_head.weight_scale"], config["tie_word_embeddings"] = torch.ones(1), False


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("fp8_dynamic", with_a_quantized_head),
        ("fp8_dynamic", lambda _, config: first_group(config)["input_activations"].update(scale_dtype="torch.uint8")),
        ("fp8", lambda _, config: config.pop("quantization_config")),
        ("fp8_dynamic", lambda _, config: config.update(quantization_config={"activation_scheme": "dynamic"})),
    ],
)
def test_perplexity_says_when_it_leaves_out_a_rounding(name, change, tmp_path):
    with pytest.warns(CheckpointWarning, match="flatters"):
        shardbook.perplexity(changed(SAMPLES / name, tmp_path / "model", change), text=TOKENS)


def test_modelopts_description_goes_with_the_codes(tmp_path):
    source = changed(SAMPLES / "fp8", tmp_path / "model", lambda _, config: config.pop("quantization_config"))
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert "hf_quant_config.json" in str(shardbook.convert(source, tmp_path / "real", to="hf", dtype="bf16"))
    quantized(source, tmp_path / "again", "int8_wo")
    shardbook.convert(source, tmp_path / "kept", to="hf", config=SOURCE)
    assert {file.parent.name for file in tmp_path.glob("*/hf_quant_config.json")} == {"model", "kept"}


def test_a_mistral_slides_only_in_the_layers_that_say_so(tmp_path):
    def measured(name, **fields):
        def change(weights, config):
            del weights["model.layers.0.self_attn.q_norm.weight"], weights["model.layers.0.self_attn.k_norm.weight"]
            config.update(model_type="mistral", architectures=["MistralForCausalLM"], **fields)

        return shardbook.perplexity(changed(SOURCE, tmp_path / name, change), text=TOKENS).perplexity

    plain = measured("plain", sliding_window=None, layer_types=None)
    assert measured("full", sliding_window=2, layer_types=["full_attention"]) == plain
    assert measured("sliding", sliding_window=2, layer_types=None) != plain
