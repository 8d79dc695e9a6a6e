import gzip
import io
import shutil
import tarfile
import tempfile
from dataclasses import replace

import pytest
import torch
import yaml
from safetensors.torch import load_file

import shardbook
from corpus import case
from rank_layouts import assert_same, gpt, nemo_config, nemo_ranks, pack, read_all, saved
from shardbook.checkpoint import Parallel
from shardbook.errors import CheckpointError, CheckpointWarning, DamagedCheckpointError
from shardbook.formats import registry
from shardbook.models import parallel
from shardbook.storage.manifest import Manifest
from shardbook.storage.tar import as_folder
from shardbook.tensors import in_memory

WEIGHTS = {"a": torch.arange(6.0).view(2, 3)}
TOKENIZER = case("nemo", "nemo_tokenizer") / "checkpoint.nemo"


def pack_ranks(path, config, ranks):
    return pack(path, config, {f"{folder}/model_weights.ckpt": state for folder, state in ranks.items()})


def single(path, tied=False):
    weights = {f"model.{name}": tensor for name, tensor in gpt(tied=tied).items()}
    return pack(path, nemo_config(tied=tied), {"model_weights.ckpt": weights})


def members(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


def test_config_artifacts_and_tied_weights():
    checkpoint = shardbook.open(TOKENIZER)
    assert checkpoint.config["labels"] == [" ", "a", "é", "'", "no", "on"]
    assert checkpoint.artifacts[checkpoint.config["tokenizer"]["model"].removeprefix("nemo:")].size == 1208
    tied = shardbook.open(case("nemo", "nemo_bf16_tied") / "checkpoint.nemo").tensors
    assert tied["embed.weight"] is tied["head.weight"]


@pytest.mark.parametrize("name", ["nemo_tokenizer", "gpt_sharded_torch_dist", "gpt_sharded_zarr"])
def test_gzip_opens_with_no_temporary_folder(name, tmp_path, monkeypatch):
    (tmp_path / "x.nemo").write_bytes(gzip.compress((case("nemo", name) / "checkpoint.nemo").read_bytes()))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    checkpoint = shardbook.open(tmp_path / "x.nemo")
    assert checkpoint.details["container"] == "gzip tar"
    registry.write(checkpoint, tmp_path / "x.safetensors", "safetensors")
    assert_same(load_file(tmp_path / "x.safetensors"), load_file(case("nemo", name) / "expected.safetensors"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["x.nemo", "x.safetensors"]


def test_published_files_have_the_old_torch_format_and_cuda_tags(tmp_path):
    old = saved(WEIGHTS, _use_new_zipfile_serialization=False)
    on_gpu = old.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")
    assert on_gpu != old
    path = pack(tmp_path / "x", {"model": {"size": 3}}, {"model_weights.ckpt": on_gpu}, "w:gz", prefix="")
    assert_same(read_all(shardbook.open(path)), WEIGHTS)
    assert shardbook.open(path).config == {"size": 3}


def test_problems_that_would_stop_nemo_are_listed(tmp_path):
    config = {"tokenizer": {"model": "nemo:gone.model"}}
    checkpoint = shardbook.open(pack(tmp_path / "x", config, {"model_weights.ckpt": WEIGHTS}, prefix="folder/"))
    assert "'nemo:gone.model'" in checkpoint.problems[0] and "inside the folder" in checkpoint.problems[1]
    with pytest.warns(CheckpointWarning, match="gone.model"):
        registry.write(checkpoint, tmp_path / "y", "nemo")
    assert yaml.safe_load(members(tmp_path / "y")["./model_config.yaml"]) == {"tokenizer": {"model": None}}
    assert checkpoint.config == config and not shardbook.open(tmp_path / "y").problems


def test_a_folder_gives_only_its_own_files_as_artifacts(tmp_path):
    with tarfile.open(TOKENIZER) as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copy(TOKENIZER, tmp_path)
    assert shardbook.open(tmp_path).artifacts.keys() == shardbook.open(TOKENIZER).artifacts.keys()
    with pytest.raises(CheckpointError, match="part of the nemo checkpoint"):
        shardbook.open(tmp_path / "model_weights.ckpt")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (1, 2), (4, 2), (2, 4)])
def test_rank_files_in_both_directions(tmp_path, tp, pp, tied):
    weights = gpt(tied=tied)
    ranks = nemo_ranks(weights, tp, pp)
    merged = shardbook.open(pack_ranks(tmp_path / "theirs", nemo_config(tp, pp, tied), ranks))
    assert_same(read_all(merged, "model."), weights)
    assert merged.details["layout"] == f"TP{tp} x PP{pp}" and not merged.problems

    source = shardbook.open(single(tmp_path / "single", tied))
    registry.write(parallel.split(source, Parallel(tp, pp)), tmp_path / "ours", "nemo")
    written = members(tmp_path / "ours")
    assert yaml.safe_load(written.pop("./model_config.yaml")) == nemo_config(tp, pp, tied)
    assert written.pop("./shardbook.json") and len(written) == tp * pp
    for folder, state in ranks.items():
        assert_same(torch.load(io.BytesIO(written[f"./{folder}/model_weights.ckpt"])), state)


def test_swiglu_rows_and_bias_against_a_literal_table(tmp_path):
    gate, up = [0.0, 1.0, 2.0, 3.0], [10.0, 11.0, 12.0, 13.0]
    name = "model.decoder.layers.0.mlp.linear_fc1"
    ranks = {
        folder: {f"{name}.weight": torch.tensor(rows)[:, None], f"{name}.bias": torch.tensor(rows)}
        for folder, rows in {"mp_rank_00": [0.0, 1.0, 10.0, 11.0], "mp_rank_01": [2.0, 3.0, 12.0, 13.0]}.items()
    }
    merged = read_all(shardbook.open(pack_ranks(tmp_path / "x", nemo_config(2), ranks)))
    assert [tensor.flatten().tolist() for tensor in merged.values()] == [gate + up] * 2


def test_repartitioning_keeps_every_bit(tmp_path):
    path = single(tmp_path / "start")
    for step, (tp, pp) in enumerate([(8, 1), (2, 2), (1, 1)]):
        registry.write(parallel.split(shardbook.open(path), Parallel(tp, pp)), path := tmp_path / str(step), "nemo")
    assert_same(
        torch.load(io.BytesIO(members(path)["./model_weights.ckpt"])), read_all(shardbook.open(tmp_path / "start"))
    )


@pytest.mark.parametrize(
    ("tp", "pp", "message"),
    [
        (3, 1, "word_embeddings.weight.*TP=3"),
        (1, 3, "4 layers over 3"),
        (2, 1, "'model.adapter'"),
        (1, 2, "'model.adapter'"),
    ],
)
def test_an_impossible_split_is_refused_before_writing(tmp_path, tp, pp, message):
    source = shardbook.open(single(tmp_path / "start"))
    source = replace(source, tensors={**source.tensors, "model.adapter": in_memory(torch.ones(4, 4))})
    with pytest.raises(CheckpointError, match=message):
        registry.write(parallel.split(source, Parallel(tp, pp)), tmp_path / "out" / "x.nemo", "nemo")
    assert not (tmp_path / "out").exists()


def test_a_legacy_tied_model_keeps_a_copy_on_its_last_stage(tmp_path):
    embedding, layer = "model.language_model.embedding.word_embeddings.weight", "model.language_model.encoder.layers"
    norms, table = torch.rand(2, 4), torch.rand(6, 4)
    stages = [
        {embedding: table, f"{layer}.0.input_layernorm.weight": norms[0]},
        {f"{layer}.0.input_layernorm.weight": norms[1], "model.word_embeddings.weight": table},
    ]
    ranks = {f"tp_rank_00_pp_rank_00{stage}": state for stage, state in enumerate(stages)}
    merged = shardbook.open(pack_ranks(tmp_path / "x", {"pipeline_model_parallel_size": 2, "target": "a.Model"}, ranks))
    assert_same(read_all(merged), stages[0] | {f"{layer}.1.input_layernorm.weight": norms[1]})
    shardbook.convert(tmp_path / "x", tmp_path / "y", to="nemo")
    assert_same(
        torch.load(io.BytesIO(members(tmp_path / "y")["./tp_rank_00_pp_rank_001/model_weights.ckpt"])), stages[1]
    )


def test_extra_state_follows_its_layer(tmp_path):
    ranks = nemo_ranks(gpt(), 2, 2)
    for folder, state in ranks.items():
        state["model.decoder.layers.0.mlp.linear_fc1._extra_state"] = io.BytesIO(folder[-1].encode())
    registry.write(shardbook.open(pack_ranks(tmp_path / "x", nemo_config(2, 2), ranks)), tmp_path / "y", "nemo")
    objects = shardbook.open(tmp_path / "y").objects
    assert {name.split(".")[3]: objects[name].getvalue() for name in objects} == {"0": b"0", "2": b"1"}


def test_ranks_that_do_not_fit_together(tmp_path):
    def opened(change, **config):
        ranks = nemo_ranks(gpt(tied=True), 2, 2)
        change(ranks)
        return shardbook.open(pack_ranks(tmp_path / "x", nemo_config(2, 2, tied=True) | config, ranks))

    last, norm = "tp_rank_01_pp_rank_001", "model.decoder.final_layernorm.weight"
    with pytest.raises(DamagedCheckpointError, match=f"{last}/model_weights.ckpt is missing"):
        opened(lambda ranks: ranks.pop(last))
    with pytest.raises(DamagedCheckpointError, match="tp_rank_02_pp_rank_000.*TP4 x PP2"):
        opened(len, tensor_model_parallel_size=4)
    with pytest.raises(DamagedCheckpointError, match=f"Only some ranks.*{norm}"):
        opened(lambda ranks: ranks[last].pop(norm))
    with pytest.raises(DamagedCheckpointError, match="hold 4 layers, but num_layers is 6"):
        opened(len, num_layers=6)
    with pytest.raises(CheckpointError, match="different parts of 'lora'"):
        opened(lambda ranks: [state.update(lora=torch.rand(2, 2)) for state in ranks.values()])
    with pytest.raises(CheckpointError, match="virtual pipeline"):
        opened(len, virtual_pipeline_model_parallel_size=2)
    with pytest.raises(CheckpointError, match="interleaved"):
        opened(len, moe_mlp_glu_interleave_size=32)
    assert norm in opened(lambda ranks: ranks[last].update({norm: torch.zeros(16)})).problems[0]
    drifted = opened(lambda ranks: ranks[last]["model.output_layer.weight"].add_(1))
    assert "should be a copy" in drifted.problems[0] and "model.output_layer.weight" in drifted.tensors


def test_a_flipped_bit_names_the_tensor_and_leaves_no_output(tmp_path):
    data = pack(tmp_path / "x", {}, {"model_weights.ckpt": WEIGHTS}).read_bytes()
    values = WEIGHTS["a"].numpy().tobytes()
    (tmp_path / "x").write_bytes(data.replace(values, b"\1" + values[1:]))
    with pytest.raises(DamagedCheckpointError, match="x/model_weights.ckpt is corrupt: the data of 'a'"):
        registry.write(shardbook.open(tmp_path / "x"), tmp_path / "y", "nemo")
    assert [path.name for path in tmp_path.iterdir()] == ["x"]


def test_every_member_that_we_write_has_a_checksum(tmp_path):
    source = shardbook.open(case("nemo", "gpt_sharded_torch_dist") / "checkpoint.nemo")
    registry.write(replace(source, notes={"made": "here"}), tmp_path / "x", "nemo")
    written = shardbook.open(tmp_path / "x")
    top = as_folder(written.location)
    listed = [
        *Manifest.read(top).files,
        *(f"model_weights/{name}" for name in Manifest.read(top / "model_weights").files),
    ]
    assert {f"./{name}" for name in listed} >= {
        name for name in members(tmp_path / "x") if "shardbook.json" not in name
    }
    assert written.notes == {"made": "here"}
    (tmp_path / "x").write_bytes((tmp_path / "x").read_bytes().replace(b"num_layers: 2", b"num_layers: 3"))
    with pytest.raises(DamagedCheckpointError, match="model_config.yaml is corrupt"):
        shardbook.open(tmp_path / "x")


def test_nemo2_by_its_root_its_weights_or_in_a_tar(tmp_path):
    root = case("nemo", "gpt_nemo2") / "checkpoint"
    with tarfile.open(tmp_path / "x.nemo", "w") as archive:
        archive.add(root, ".")
    for path in (root, f"{root}/weights/", tmp_path / "x.nemo"):
        checkpoint = shardbook.open(path)
        assert (checkpoint.format, checkpoint.config["config"]["num_layers"]) == ("nemo2", 2)
        assert_same(read_all(checkpoint), load_file(root.parent / "expected.safetensors"))
    for part in ("weights/common.pt", "weights/__0_0.distcp", "context/model.yaml", "context"):
        with pytest.raises(CheckpointError, match="part of the nemo2 checkpoint"):
            shardbook.open(root / part)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TOKENIZER.read_bytes()[:20_000], "cut short"),
        (gzip.compress(TOKENIZER.read_bytes(), mtime=0)[:9_000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
    ],
    ids=["tar", "gzip", "lfs"],
)
def test_a_failed_download_is_named(tmp_path, data, message):
    (tmp_path / "x.nemo").write_bytes(data)
    with pytest.raises(DamagedCheckpointError, match=message):
        shardbook.open(tmp_path / "x.nemo")
