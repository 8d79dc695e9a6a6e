"""Our exports beside those of the real ModelOpt, from the same models and the same tokens."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardbook
from corpus import same_bits
from peers import peer_python
from shardbook.checkpoint import Parallel
from shardbook.formats import registry
from shardbook.models.codes import nearest_code, unpack_int4
from shardbook.models.dialects import trtllm
from shardbook.models.tensorrt_llm import LINEARS, SCHEMES
from tiny_models import save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*no tokenizer")
SIZES = {"vocab_size": 97, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": ("llama", {}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
}
ALGORITHMS = ("fp8", "int8_sq", "int4_awq", "int8_wo")
#: Model, algorithm, whether the KV cache is quantized, and layouts.
JOBS = {
    **{algorithm: ("llama", algorithm, False, [(1, 1), (2, 1)]) for algorithm in ALGORITHMS},
    "kv_cache": ("mistral", "fp8", True, [(1, 1), (2, 2), (4, 1)]),
    "biased": ("biased", "int8_sq", False, [(1, 1), (2, 1)]),
    "qwen2": ("qwen2", "int4_awq", False, [(1, 1), (2, 1)]),
    "qwen3": ("qwen3", "fp8", False, [(1, 1), (2, 1)]),
}
EXPORTS = [(name, *layout) for name, job in JOBS.items() for layout in job[3]]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = tmp_path_factory.mktemp("modelopt")
    for name, (family, fields) in MODELS.items():
        save_model(work / "source" / name, family, torch.float16, **SIZES, **fields)
    calibration, text = torch.randint(97, (2, 16, 64), generator=torch.Generator().manual_seed(0))
    save_file({"calibration": calibration.clone(), "text": text.clone()}, work / "tokens.safetensors")
    for name, tokens in (("calibration", calibration), ("text", text)):
        (work / f"{name}.jsonl").write_text(json.dumps({"input_ids": tokens.flatten().tolist()}))
    jobs = [
        {
            "source": str(work / "source" / model),
            "decoder": "qwen" if model.startswith("qwen") else "llama",
            "algorithm": algorithm,
            "group_size": 16,
            "kv_cache": kv_cache,
            "layouts": layouts,
            "tokens": str(work / "tokens.safetensors"),
            "output": str(work / name),
        }
        for name, (model, algorithm, kv_cache, layouts) in JOBS.items()
    ]
    (work / "jobs.json").write_text(json.dumps(jobs))
    subprocess.run(
        [peer_python("modelopt"), Path(__file__).with_name("run_modelopt.py"), work / "jobs.json"], check=True
    )
    return work


@pytest.mark.parametrize(("name", "tp", "pp"), EXPORTS)
def test_same_files_names_shapes_dtypes_and_config(work, name, tp, pp, tmp_path):
    model, algorithm, kv_cache, _ = JOBS[name]
    options = {"group_size": 16 if algorithm == "int4_awq" else None, "kv_cache": "fp8" if kv_cache else None}
    shardbook.quantize(
        work / "source" / model,
        tmp_path,
        algorithm=algorithm,
        tp=tp,
        pp=pp,
        calibration=work / "calibration.jsonl",
        **options,
    )
    theirs = work / name / f"tp{tp}pp{pp}"
    ours_only = {"shardbook.json", "generation_config.json"}
    assert {path.name for path in tmp_path.iterdir()} - ours_only == {path.name for path in theirs.iterdir()}
    for file in theirs.glob("rank*"):
        found, expected = load_file(tmp_path / file.name), load_file(file)
        assert {n: (t.shape, t.dtype) for n, t in found.items()} == {n: (t.shape, t.dtype) for n, t in expected.items()}
        unquantized = [n for n in expected if n.endswith((".bias", "norm.weight", "ln_f.weight", "embedding.weight"))]
        assert all(same_bits(found[n], expected[n]) for n in unquantized)
    found, expected = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path, theirs))
    assert {field for field, value in expected.items() if found.get(field) != value} == {"producer", "rank"}


@pytest.mark.parametrize(("name", "tp", "pp"), [export for export in EXPORTS if export[1] > 1])
def test_we_split_their_tensors_as_they_do(work, name, tp, pp, tmp_path):
    registry.write(trtllm.split(shardbook.open(work / name / "tp1pp1"), Parallel(tp, pp)), tmp_path, "qnemo")
    for file in (work / name / f"tp{tp}pp{pp}").glob("rank*"):
        ours = load_file(tmp_path / file.name)
        assert all(same_bits(ours[key], tensor) for key, tensor in load_file(file).items())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_with_their_scales_and_plain_rounding_the_codes_agree(work, algorithm):
    kind, source = SCHEMES[algorithm].weights, load_file(work / "source" / "llama" / "model.safetensors")
    stored = load_file(work / algorithm / "tp1pp1" / "rank0.safetensors")
    for layer in range(2):
        for linear, projections in LINEARS.items():
            prefix = f"transformer.layers.{layer}.{linear}."
            weight = torch.cat([source[f"model.layers.{layer}.{name}.weight"] for name in projections]).float()
            steps = stored[prefix + "weights_scaling_factor"]
            steps = steps.repeat_interleave(16, dim=1) if kind == "int4" else steps[:, None]
            ours = nearest_code(weight / stored.get(prefix + "prequant_scaling_factor", 1) / steps, kind)
            theirs = (unpack_int4(stored[prefix + "weight"]) if kind == "int4" else stored[prefix + "weight"]).float()
            assert ((ours - theirs).abs() <= (theirs.abs() / 8 + 2**-9 if kind == "fp8" else 1)).all()
            assert (ours == theirs).float().mean() > 0.95
