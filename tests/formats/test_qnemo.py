import json
import random
import shutil
import tarfile

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardbook
from corpus import case, cases, same_bits
from shardbook.checkpoint import Parallel
from shardbook.errors import CheckpointError, CheckpointWarning, DamagedCheckpointError
from shardbook.formats import registry
from shardbook.formats.writing import WriteOptions
from shardbook.models.codes import pack_int4, unpack_int4
from shardbook.models.dialects import trtllm

every_case = pytest.mark.parametrize("folder", cases("nemo", "qnemo_*"), ids=lambda folder: folder.name)
pytestmark = pytest.mark.filterwarnings("ignore:.*rotary_base")
AWQ, FP8 = case("nemo", "qnemo_int4_awq_tp2"), case("nemo", "qnemo_fp8_kv_tp2_pp2_bf16_tar")


def checkpoint_of(folder):
    return next(folder.glob("checkpoint*"))


def unpacked(path, into):
    if path.is_dir():
        return shutil.copytree(path, into, copy_function=shutil.copyfile)
    with tarfile.open(path, "r:gz") as archive:
        archive.extractall(into, filter="data")
    return into


@pytest.fixture
def awq(tmp_path):
    return unpacked(AWQ / "checkpoint", tmp_path / "model.qnemo")


def edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps(config))


def edit_ranks(folder, change, pattern="rank*"):
    for file in folder.glob(pattern):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        change(tensors)
        save_file(tensors, file)


@every_case
def test_corpus_dequantizes_to_the_expected_weights(folder, tmp_path):
    shardbook.convert(checkpoint_of(folder), tmp_path / "hf", to="hf", dtype="float32")
    found, expected = load_file(tmp_path / "hf" / "model.safetensors"), load_file(folder / "expected.safetensors")
    recorded = json.loads((folder / "about.json").read_text())["measured"]["max_weight_error_over_tensor_absmax"]
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        rows = min(len(values), len(found[name]))
        assert (found[name][:rows] - values[:rows]).abs().max() <= max(0.005, 1.1 * recorded) * values.abs().max(), name
    stored = shardbook.open(checkpoint_of(folder)).config
    assert len(found["lm_head.weight"]) == len(found["model.embed_tokens.weight"]) == stored["vocab_size"]
    assert (tmp_path / "hf" / "tokenizer.model").exists() and not (tmp_path / "hf" / "tokenizer_config.yaml").exists()
    assert shardbook.verify(checkpoint_of(folder)).ok


@every_case
def test_rewriting_gives_modelopts_own_rank_files(folder, tmp_path):
    original = unpacked(checkpoint_of(folder), tmp_path / "original")
    opened = shardbook.open(original)
    registry.write(trtllm.split(opened, opened.parallel), tmp_path / "ours", "qnemo")
    for file in original.glob("rank*"):
        theirs, ours = load_file(file), load_file(tmp_path / "ours" / file.name)
        assert ours.keys() == theirs.keys()
        for name, values in theirs.items():
            relabelled = ours[name].view(values.dtype) if "mo013_fp8" in folder.name else ours[name]
            assert same_bits(relabelled, values), name


def test_default_dtype_is_the_configs(tmp_path):
    shardbook.convert(checkpoint_of(FP8), tmp_path / "hf", to="hf")
    assert {tensor.dtype for tensor in load_file(tmp_path / "hf" / "model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize(("folder", "tp", "pp"), [(AWQ, 1, 2), (FP8, 1, 1), (FP8, 4, 1), (FP8, 4, 2)])
@pytest.mark.parametrize("compress", [False, True])
def test_every_layout_holds_the_same_tensors(folder, tp, pp, compress, tmp_path):
    registry.write(
        trtllm.split(shardbook.open(checkpoint_of(folder)), Parallel(tp, pp)),
        tmp_path / "new",
        "qnemo",
        WriteOptions(compress=compress),
    )
    old, new = shardbook.open(checkpoint_of(folder)), shardbook.open(tmp_path / "new")
    assert new.details["layout"] == f"TP{tp} x PP{pp}"
    assert new.tensors.keys() == old.tensors.keys()
    assert all(same_bits(tensor.read(), old.tensors[name].read()) for name, tensor in new.tensors.items())


@pytest.mark.parametrize("folder", [AWQ, FP8], ids=["int4", "fp8"])
def test_any_box_dequantizes_as_the_whole_does(folder):
    choose = random.Random(0)
    for name, tensor in trtllm.dequantized(shardbook.open(checkpoint_of(folder)), torch.float32).tensors.items():
        whole = tensor.read()
        for _ in range(5):
            box = tuple(slice(*sorted(choose.sample(range(length + 1), 2))) for length in tensor.shape)
            assert torch.equal(tensor[box], whole[box]), (name, box)


def test_int4_packing():
    codes = torch.tensor([[1, -1, -8], [2, 7, -3]], dtype=torch.int8)
    assert pack_int4(codes).view(torch.uint8).tolist() == [[0x21, 0x7F, 0xD8]]
    pairs = torch.cartesian_prod(torch.arange(-8, 8), torch.arange(-8, 8)).T.to(torch.int8)
    assert torch.equal(unpack_int4(pack_int4(pairs)), pairs)


@pytest.mark.parametrize("name", ["rank0.safetensors", "rank1.safetensors", "config.json"])
def test_missing_file(awq, name):
    (awq / name).unlink()
    with pytest.raises(DamagedCheckpointError, match=f"{name} is missing"):
        shardbook.open(awq)


@pytest.mark.parametrize("scale", ["weights_scaling_factor", "prequant_scaling_factor"])
@pytest.mark.parametrize("ranks", ["rank1*", "rank*"])
def test_missing_scale(awq, scale, ranks):
    edit_ranks(awq, lambda tensors: tensors.pop(f"transformer.layers.1.mlp.fc.{scale}"), ranks)
    with pytest.raises(DamagedCheckpointError, match=rf"lacks transformer\.layers\.1\.mlp\.fc\.{scale}"):
        shardbook.open(awq)


def test_copies_that_differ_are_found(awq):
    edit_ranks(awq, lambda tensors: tensors["transformer.layers.0.mlp.fc.prequant_scaling_factor"].mul_(2), "rank1*")
    assert "copies of transformer.layers.0.mlp.fc.prequant_scaling_factor" in str(shardbook.verify(awq))
    with pytest.raises(DamagedCheckpointError, match="differ"):
        shardbook.convert(awq, awq.with_name("hf"), to="hf")
    assert not awq.with_name("hf").exists()


def test_missing_tokenizer_fails_verify_but_not_open(awq):
    (awq / "tokenizer.model").unlink()
    assert shardbook.open(awq).tensors
    assert not shardbook.verify(awq).ok


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architecture": "GPTForCausalLM"}, "GPTForCausalLM"),
        ({"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
        ({"quantization": {"quant_algo": None}}, "is <tensor int8"),
        ({"mapping": {"world_size": 3, "tp_size": 2}}, "world_size 3"),
        ({"mapping": {"tp_size": 1}}, "holds rank1.safetensors, but config.json says TP1"),
        ({"intermediate_size": 512}, "calls for"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_hidden_layers": 10**12}, "lacks transformer.layers.2"),
        ({"hidden_size": "32"}, "positive whole number"),
    ],
)
def test_config_that_does_not_describe_the_files(awq, fields, message):
    edit_config(awq, **fields)
    with pytest.raises(CheckpointError, match=message):
        shardbook.open(awq)


def test_weights_in_kernel_order_are_refused(awq):
    edit_ranks(awq, lambda tensors: tensors.update({"transformer.layers.0.mlp.fc.per_channel_scale": torch.ones(32)}))
    with pytest.raises(CheckpointError, match="TensorRT-LLM's own converter"):
        shardbook.open(awq)


def test_lost_rotary_base_is_announced(awq):
    edit_config(awq, rotary_base=None)
    with pytest.warns(CheckpointWarning, match="10000 is assumed"):
        assert trtllm.dequantized(shardbook.open(awq)).config["rope_theta"] == 10000


def test_shared_and_unsplit_embedding(awq):
    table = shardbook.open(awq).tensors["transformer.vocab_embedding.weight"].read()
    edit_config(awq, share_embedding_table=True, use_parallel_embedding=False)
    edit_ranks(awq, lambda tensors: tensors.update({"transformer.vocab_embedding.weight": table}))
    edit_ranks(awq, lambda tensors: tensors.pop("lm_head.weight"))
    model = trtllm.dequantized(shardbook.open(awq))
    assert model.config["tie_word_embeddings"]
    assert torch.equal(model.tensors["model.embed_tokens.weight"].read(), table)
