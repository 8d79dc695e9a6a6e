"""Checkpoints that Megatron-LM and Megatron-Bridge wrote, against the weights and logits that are known to be right."""

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import BUNDLED, cases
from real_models import assert_same, published, tensors_of
from shardbook import convert
from tiny_models import DTYPE, TRANSFORMERS

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")
_BY_NAME = {folder.name: folder for folder in (*sorted((BUNDLED / "models").iterdir()), *cases("models"))}
CASES = [folder for name, folder in _BY_NAME.items() if not name.startswith("lora")]


def for_each(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


@for_each(CASES)
def test_no_flag_is_needed_for_the_published_weights(folder, tmp_path):
    report = convert(folder / "checkpoint", tmp_path / "hf", to="hf")
    assert_same(load_file(tmp_path / "hf/model.safetensors"), load_file(folder / "hf_weights.safetensors"))
    assert report.notes == []
    assert shardbook.diff(folder / "checkpoint", published(folder, tmp_path / "theirs")).equal
    assert shardbook.verify(tmp_path / "hf").ok and shardbook.verify(folder / "checkpoint").ok


@pytest.mark.skipif(TRANSFORMERS < (4, 57), reason="older versions lack some of these families")
@for_each([folder for folder in CASES if (folder / "logits.safetensors").exists()])
def test_transformers_gives_megatrons_logits(folder, tmp_path):
    from transformers import AutoModelForCausalLM

    convert(folder / "checkpoint", tmp_path / "hf", to="hf")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", attn_implementation="eager", **{DTYPE: torch.float32})
    reference = load_file(folder / "logits.safetensors")
    torch.testing.assert_close(model(reference["input_ids"]).logits, reference["logits"], rtol=0, atol=1e-5)


@for_each([folder for folder in CASES if any(folder.glob("checkpoint/*/.metadata"))])
def test_the_way_back_has_every_key_that_megatron_saved(folder, tmp_path):
    report = convert(published(folder, tmp_path / "hf"), tmp_path / "back", to="torch_dist")
    theirs, ours = shardbook.open(folder / "checkpoint"), tensors_of(tmp_path / "back")
    weights = {name: each.read() for name, each in theirs.tensors.items() if "optimizer" not in name}
    for name in weights.keys() & {"embedding.word_embeddings.weight", "output_layer.weight"}:
        weights[name] = weights[name][: len(ours[name])]  # without padding
    assert_same({name: ours[name] for name in weights}, weights)
    assert all("norm" in name for name in ours.keys() - weights.keys())  # the other layer spec's names
    assert {name for name in theirs.objects if "_extra_state" in name} <= shardbook.open(
        tmp_path / "back"
    ).objects.keys()
    needs_a_class = folder.name.startswith(("gemma", "olmoe"))
    assert ["plain GPTModel" in note for note in report.notes if "--load" not in note] == [True] * needs_a_class


@for_each([folder for folder in CASES if "optim" not in folder.name])
def test_a_ckpt_holds_the_model_even_if_nemo_cannot_build_it(folder, tmp_path):
    convert(folder / "checkpoint", tmp_path / "model.ckpt", to="ckpt")
    convert(tmp_path / "model.ckpt", tmp_path / "hf", to="hf")
    assert_same(tensors_of(tmp_path / "hf"), load_file(folder / "hf_weights.safetensors"))


@for_each([folder for folder in CASES if "ranks" in folder.name])
def test_rank_files_become_the_distributed_checkpoint_that_their_hugging_face_model_does(folder, tmp_path):
    convert(folder / "checkpoint", tmp_path / "direct", to="torch_dist")
    convert(published(folder, tmp_path / "hf"), tmp_path / "by_hf", to="torch_dist")
    direct, by_hf = (shardbook.open(tmp_path / name) for name in ("direct", "by_hf"))
    assert direct.tensors.keys() == by_hf.tensors.keys()
    assert direct.objects.keys() - {"output_layer._extra_state/shard_0_1"} == by_hf.objects.keys()


@for_each([folder for folder in CASES if "optim" not in folder.name])
def test_an_average_of_both_dialects_is_the_model(folder, tmp_path):
    source = published(folder, tmp_path / "hf")
    for older, newest in ((folder / "checkpoint", source), (source, folder / "checkpoint")):
        report = shardbook.average([older, newest], tmp_path / "mean", to="hf", overwrite=True)
        assert_same(tensors_of(tmp_path / "mean"), tensors_of(source))
        assert not [note for note in report.notes if "settings" in note]
