import json
import shutil
import tarfile
import weakref

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import shardbook
from corpus import case, same_bits
from shardbook.cli.main import main
from shardbook.errors import CheckpointError, CheckpointWarning
from shardbook.models.dialects.trtllm import dequantized
from shardbook.tools.quantize.decoder import Decoder

REAL = case("nemo", "qnemo_int4_awq_tp2")
SOURCE, TOKENIZER = REAL / "source_hf", REAL / "checkpoint" / "tokenizer.model"
SETTINGS = {"fp8": {}, "int8_sq": {}, "int4_awq": {"group_size": 16}, "int8_wo": {}}


@pytest.fixture(scope="module")
def nemo(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "model.nemo"
    shardbook.convert(SOURCE, path, to="nemo", tokenizer=TOKENIZER, tp=2)
    return path


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(json.__doc__)
    return path


def changed_source(folder, change):
    shutil.copytree(SOURCE, folder, copy_function=shutil.copyfile)
    weights = {name: tensor.float() for name, tensor in load_file(SOURCE / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors")
    shutil.copy(TOKENIZER, folder)
    return folder


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_layout_changes_no_number(nemo, text, algorithm, tmp_path):
    options = {"algorithm": algorithm, "calibration": text, "samples": 10, **SETTINGS[algorithm]}
    report = shardbook.quantize(nemo, tmp_path / "one", **options)
    shardbook.quantize(nemo, tmp_path / "four", tp=2, pp=2, compress=True, **options)
    one, four = (dequantized(shardbook.open(tmp_path / name), torch.float32).tensors for name in ("one", "four"))
    assert all(same_bits(tensor.read(), four[name].read()) for name, tensor in one.items())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["four", "one"]
    assert shardbook.verify(tmp_path / "four").ok

    source = load_file(SOURCE / "model.safetensors")
    names = [name for name in source if name.startswith("model.layers.1.") and "_proj" in name]
    before, after = (
        torch.cat([read(name).flatten() for name in names]) for read in (source.get, lambda n: one[n].read())
    )
    error = (torch.dist(before.float(), after) / before.float().norm()).item()
    assert error < {"fp8": 0.06, "int4_awq": 0.16}.get(algorithm, 0.02)
    assert report.layers[1].weight_error == pytest.approx(error, rel=1e-3)
    assert report.bytes == sum(tensor.nbytes for tensor in load_file(tmp_path / "one" / "rank0.safetensors").values())
    assert report.calibration_tokens == 640
    assert shardbook.perplexity(tmp_path / "four", text=text, baseline=nemo, samples=8).ratio == pytest.approx(
        1, abs=0.3 if algorithm == "int4_awq" else 0.03
    )


def test_same_files_tensors_and_config_as_modelopt(nemo, text, tmp_path):
    shardbook.quantize(nemo, tmp_path / "q", algorithm="int4_awq", tp=2, group_size=16, calibration=text)
    ours, theirs = tmp_path / "q", REAL / "checkpoint"
    ours_only = {"shardbook.json", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in ours.iterdir()} - ours_only == {path.name for path in theirs.iterdir()}
    for rank in ("rank0.safetensors", "rank1.safetensors"):
        found, expected = (
            {n: (t.shape, t.dtype) for n, t in load_file(each / rank).items()} for each in (ours, theirs)
        )
        assert found == expected
    found, expected = (json.loads((each / "config.json").read_text()) for each in (ours, theirs))
    assert {name for name, value in expected.items() if found.get(name) != value} == {"producer", "rank"}
    found, expected = (yaml.safe_load((each / "tokenizer_config.yaml").read_text()) for each in (ours, theirs))
    assert found | {"delimiter": None} == expected
    assert (ours / "tokenizer.model").read_bytes() == TOKENIZER.read_bytes()


def test_scales_come_from_the_real_activations(text, tmp_path):
    def amplify(weights):
        weights["model.layers.0.self_attn.v_proj.weight"] *= 2000

    source = changed_source(tmp_path / "source", amplify)
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": [7, 9] * 256}))
    shardbook.quantize(source, tmp_path / "q", algorithm="fp8", kv_cache="fp8", calibration=tmp_path / "ids.jsonl")
    stored, weights = load_file(tmp_path / "q" / "rank0.safetensors"), load_file(source / "model.safetensors")
    embedded, gain = weights["model.embed_tokens.weight"][[7, 9]], weights["model.layers.0.input_layernorm.weight"]
    inputs = embedded * (embedded.square().mean(dim=1, keepdim=True) + 1e-5).rsqrt() * gain
    values = inputs @ weights["model.layers.0.self_attn.v_proj.weight"].T
    prefix = "transformer.layers.0.attention."
    assert 0.999 < 448 * stored[prefix + "qkv.activation_scaling_factor"].item() / inputs.abs().max().item() < 2
    assert stored[prefix + "kv_cache_scaling_factor"].item() == pytest.approx(values.abs().max().item() / 448, 1e-5)
    assert stored[prefix + "k_cache_scaling_factor"].item() == 1


def test_one_layer_is_in_memory_at_a_time(nemo, text, tmp_path, monkeypatch):
    seen, calls, read_layer = [], [], Decoder.read_layer

    def watched(self, index):
        assert not any(reference() is not None for reference in seen)
        weights = read_layer(self, index)
        seen.extend(map(weakref.ref, weights.values()))
        return weights

    monkeypatch.setattr(Decoder, "read_layer", watched)
    shardbook.quantize(
        nemo, tmp_path / "q", algorithm="fp8", calibration=text, progress=lambda *call: calls.append(call)
    )
    assert len(seen) == 18 and calls == [(1, 2), (2, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "int3"}, "Choose from fp8, int8_sq, int4_awq, int8_wo"),
        ({"calibration": None}, "fp8 takes its scales .* --calibration"),
        ({"algorithm": "int8_wo", "calibration": None, "kv_cache": "fp8"}, "KV cache takes its scales"),
        ({"calibration": "absent.txt"}, "absent.txt is not a file"),
        ({"tp": 3}, "4 attention heads .* Try --tp 4"),
        ({"pp": 3}, "2 layers .* Try --pp 2"),
        ({"tp": 0}, "at least 1"),
        ({"group_size": 16}, "applies to int4_awq"),
        ({"algorithm": "int4_awq"}, "groups of 128. Try --group-size 32"),
        ({"algorithm": "int4_awq", "group_size": 32, "tp": 2}, "Try --group-size 16 or --tp 1"),
        ({"algorithm": "int4_awq", "tp": 3, "pp": 3}, "Try --tp 1 --pp 1 --group-size 32"),
        ({"dst": "taken", "compress": True}, "already exists"),
        ({"dst": "taken", "compress": True, "overwrite": True, "calibration": "taken"}, "would replace the input"),
        ({"src": REAL / "checkpoint"}, "already a .qnemo"),
    ],
)
def test_refused_before_calibration(nemo, text, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(text, "taken")
    monkeypatch.setattr(Decoder, "read_layer", lambda *_: pytest.fail("Calibration started."))
    with pytest.raises(CheckpointError, match=message):
        shardbook.quantize(**{"src": nemo, "dst": "q", "algorithm": "fp8", "calibration": text, **options})
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.layers.1.mlp.up_proj.weight", float("nan"), "up_proj.weight holds NaN"),
        ("lm_head.weight", 1e6, "--dtype bfloat16"),
        ("model.layers.0.self_attn.q_norm.weight", 1.0, "no place for model.layers.0.self_attn.q_norm"),
    ],
)
def test_bad_weights_leave_no_output(name, value, message, tmp_path):
    source = changed_source(tmp_path / "source", lambda weights: weights.setdefault(name, torch.ones(8)).fill_(value))
    with pytest.raises(CheckpointError, match=message):
        shardbook.quantize(source, tmp_path / "q", algorithm="int8_wo")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_no_tokenizer_is_a_warning_and_leaves_no_broken_reference(tmp_path):
    with pytest.warns(CheckpointWarning, match="no tokenizer"):
        shardbook.quantize(SOURCE, tmp_path, algorithm="int8_wo")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "rank0.safetensors", "shardbook.json"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("algorithm", SETTINGS)
def test_a_gpu_does_as_well_as_the_cpu(nemo, text, algorithm, tmp_path):
    results = []
    for device in ("cpu", "cuda"):
        options = {"algorithm": algorithm, "calibration": text, "kv_cache": "fp8", **SETTINGS[algorithm]}
        shardbook.quantize(nemo, tmp_path / device, device=device, **options)
        results.append(shardbook.perplexity(tmp_path / device, text=text, device=device).perplexity)
    assert results[1] == pytest.approx(results[0], rel=0.03)


def test_commands(nemo, text, tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return stop.value.code, capsys.readouterr()

    target = tmp_path / "model.qnemo"
    status, output = run(
        "quantize", nemo, target, "--algorithm", "int8_sq", "--calibration", text, "--compress", "--json"
    )
    assert status == 0 and len(json.loads(output.out)["layers"]) == 2
    with tarfile.open(target, "r:gz") as archive:
        assert {"./config.json", "./rank0.safetensors", "./tokenizer_config.yaml"} < set(archive.getnames())
    status, output = run("perplexity", target, "--text", text, "--baseline", nemo)
    assert status == 0 and "so the ratio is" in output.out
    status, output = run("quantize", nemo, tmp_path / "other", "--algorithm", "fp8")
    assert status == 2 and "--calibration" in output.err
