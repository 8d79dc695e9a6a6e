"""`Checkpoint.edit`, changes made in place, `--select` and `--rename`: each reaches the output, or is refused."""

import argparse
import re
import warnings

import pytest
import torch
import yaml

import shardbook
from corpus import case
from damage import copy
from real_models import assert_same, tensors_of
from shardbook import CheckpointError
from shardbook.cli.main import main
from shardbook.errors import CheckpointWarning
from shardbook.tensors import concatenate
from tiny_models import edit_config, load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")
IDS = torch.arange(3, 15)[None]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def without_layers(tensors, gone):
    def number(name):
        return int(found[1]) if (found := re.search(r"layers\.(\d+)", name)) else -1

    return {
        name.replace(f".{number(name)}.", f".{number(name) - sum(each < number(name) for each in gone)}."): tensor
        for name, tensor in tensors.items()
        if number(name) not in gone
    }


@pytest.mark.parametrize("to", ["hf", "torch_dist", "nemo", "megatron_lm"])
def test_fewer_layers_and_more_tokens_give_the_model_that_transformers_would(llama, tmp_path, to):
    model, rows = load_model(llama), torch.randn(5, 32)
    del model.model.layers[1:3]
    opened = shardbook.open(llama)
    tensors = without_layers(opened.tensors, [1, 2])
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = concatenate([tensors[name], rows])
        model.get_parameter(name).data = torch.cat([model.get_parameter(name), rows])
    edited = opened.edit(tensors=tensors, config=opened.config | {"num_hidden_layers": 2, "vocab_size": 55})
    shardbook.convert(edited, tmp_path / "out", to=to)
    shardbook.convert(tmp_path / "out", tmp_path / "hf", to="hf")
    assert_same(tensors_of(tmp_path / "hf"), model.state_dict())
    assert torch.allclose(load_model(tmp_path / "hf")(IDS + 40).logits, model(IDS + 40, use_cache=False).logits)
    assert len(opened.tensors) == 39 and opened.config["vocab_size"] == 50


def test_weights_that_no_longer_fit_the_config_are_refused_before_writing(llama, tmp_path):
    opened = shardbook.open(llama)
    edited = opened.edit(tensors=without_layers(opened.tensors, [0]))
    with pytest.raises(CheckpointError, match="it lacks model.layers.3"):
        shardbook.convert(edited, tmp_path / "out", to="hf")
    assert not (tmp_path / "out").exists()
    assert shardbook.convert(edited, tmp_path / "out", to="safetensors").tensors == 30
    with pytest.warns(CheckpointWarning, match="it also has model.layers.3"):
        shardbook.convert(opened.edit(config=opened.config | {"num_hidden_layers": 3}), tmp_path / "more", to="hf")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensors": {"a": [1.0]}}, "torch.Tensor for a, found a list"),
        ({"tensors": {3: torch.ones(1)}}, "must be text, not 3"),
        ({"tensors": {"a": torch.ones(1, device="meta")}}, "a is a meta"),
        ({"tensors": {"a": torch.ones(1).to_sparse()}}, "sparse"),
        ({"config": "config.json"}, "a dict for `config`, found a str"),
    ],
)
def test_bad_edits(llama, arguments, message):
    with pytest.raises(CheckpointError, match=message):
        shardbook.open(llama).edit(**arguments)


def test_an_edit_neither_replaces_its_sources_nor_goes_to_the_cache(llama, tmp_path):
    opened, other = shardbook.open(llama), copy(llama, tmp_path)
    with pytest.raises(CheckpointError, match="Give a destination"):
        shardbook.convert(opened, to="hf")
    mixed = opened.edit(tensors=opened.tensors | {"lm_head.weight": shardbook.open(other).tensors["lm_head.weight"]})
    for target in (llama, other):
        with pytest.raises(CheckpointError, match="would replace the input"):
            shardbook.convert(mixed, target, to="hf", overwrite=True)


def test_a_checkpoint_stands_for_a_config_too(llama, tmp_path):
    shardbook.convert(llama, bare := tmp_path / "bare.safetensors", to="safetensors")
    shardbook.convert(bare, tmp_path / "out", to="hf", config=shardbook.open(llama))
    assert shardbook.diff(shardbook.open(llama), tmp_path / "out").equal


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_changes_in_place_are_written(tmp_path, backend):
    opened = shardbook.open(case("megatron", f"mcore012_{backend}_mixed") / "checkpoint")
    holder = next(name for name, each in opened.objects.items() if isinstance(each, dict))
    opened.common["iteration"], opened.config["note"], opened.objects[holder]["new"] = 7, "mine", 8
    opened.common["args"].lr = 0.5
    opened.tensors["mine"] = torch.nn.Parameter(torch.arange(6.0).view(2, 3).T)
    shardbook.convert(opened, tmp_path / "out", to=backend)
    found = shardbook.open(tmp_path / "out")
    assert (found.step, found.common["args"].lr, found.config["note"], found.objects[holder]["new"]) == (
        7,
        0.5,
        "mine",
        8,
    )
    assert found.tensors["mine"].read().tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(TypeError):
        opened.objects["other"] = 1


@pytest.mark.parametrize("nested", [False, True])
def test_either_view_of_lightnings_hyper_parameters_may_be_edited(tmp_path, nested):
    values = {"width": 2, "dtype": torch.bfloat16}
    saved = {"state_dict": {"w": torch.ones(2)}, "hyper_parameters": {"cfg": values, "seed": 1} if nested else values}
    torch.save(saved, tmp_path / "in.ckpt")
    opened = shardbook.open(tmp_path / "in.ckpt")
    shardbook.convert(opened.edit(config=opened.config | {"width": 3}), tmp_path / "a.ckpt", to="ckpt")
    found = torch.load(tmp_path / "a.ckpt")["hyper_parameters"]
    wanted = values | {"width": 3}
    assert found == ({"cfg": wanted, "seed": 1} if nested else wanted)
    shardbook.convert(opened.edit(common={"hyper_parameters": {"width": 4}}), tmp_path / "b.ckpt", to="ckpt")
    assert torch.load(tmp_path / "b.ckpt")["hyper_parameters"] == {"width": 4}


def first_layer(opened):
    return {name: each.narrow(0, 0, 1) if ".layers." in name else each for name, each in opened.tensors.items()}


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("name", ["qwen3_bridge", "qwen3_mlm_local_tp2"])
def test_both_of_a_run_folders_records_follow_an_edit(tmp_path, name, twice):
    source = case("models", name) / "checkpoint"
    if twice:  # now it has arguments and a run_config.yaml, whichever it had before
        shardbook.convert(source, source := tmp_path / "first", to="megatron_lm")
    opened = shardbook.open(source)
    if "bridge" in name:
        edited = opened.edit(tensors=first_layer(opened), config=opened.config | {"num_layers": 1})
    else:
        args = argparse.Namespace(**vars(opened.common["args"]) | {"num_layers": 1})
        edited = opened.edit(tensors=first_layer(opened), common=opened.common | {"args": args})
    shardbook.convert(edited, tmp_path / "out", to="megatron_lm")
    found = shardbook.open(tmp_path / "out")
    assert yaml.safe_load(found.artifacts["run_config.yaml"].read_bytes())["model"]["num_layers"] == 1
    assert found.common["args"].num_layers == 1
    assert {each.partition("/")[2] for each in found.objects if ".layers." in each} <= {"shard_0_1"}


def test_a_change_that_something_else_would_overrule_is_refused(llama, tmp_path):
    shardbook.convert(llama, tmp_path / "run", to="megatron_lm")
    opened = shardbook.open(tmp_path / "run")
    with pytest.raises(CheckpointError, match=r'max_position_embeddings in common\["args"\]'):
        shardbook.convert(opened.edit(config=opened.config | {"max_position_embeddings": 9}), tmp_path / "a", to="hf")
    edit_config(source := copy(llama, tmp_path), rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    opened = shardbook.open(source)
    with pytest.raises(CheckpointError, match="rope_theta in rope_parameters"):
        shardbook.convert(opened.edit(config=opened.config | {"rope_theta": 5e5}), tmp_path / "b", to="hf")


def test_a_rename_that_the_target_undoes_is_reported(llama, tmp_path):
    assert "changed again" in str(shardbook.convert(llama, tmp_path / "out", to="hf", rename="model.=backbone."))


def test_a_step_counter_under_state_is_not_an_optimizers(tmp_path):
    torch.save({"state": {"model": {"w": torch.ones(2)}, "meta": {"step": torch.tensor(3)}}}, tmp_path / "in.pt")
    assert shardbook.convert(tmp_path / "in.pt", tmp_path / "out", to="safetensors", no_optimizer=True).tensors == 2


def test_a_state_dicts_extra_state_loses_the_layers_that_went(tmp_path):
    source = case("models", "qwen3_bridge") / "checkpoint"
    shardbook.convert(source, tmp_path / "in.nemo", to="nemo", tp=1)
    opened = shardbook.open(tmp_path / "in.nemo")
    edited = opened.edit(tensors=without_layers(opened.tensors, [0]), config=opened.config | {"num_layers": 1})
    shardbook.convert(edited, tmp_path / "out.nemo", to="nemo", tp=1)
    expected = {name for name in opened.objects if ".layers.0." in name}
    assert expected and {name for name in shardbook.open(tmp_path / "out.nemo").objects if "layers" in name} == expected


def test_edited_weights_beside_their_old_master_weights_give_a_warning(tmp_path):
    opened = shardbook.open(case("models", "optim_mixtral_te_ep2") / "checkpoint")
    with warnings.catch_warnings(action="error"):
        shardbook.convert(opened, tmp_path / "same", to="torch_dist")
    name = "decoder.final_layernorm.weight"
    edited = opened.edit(tensors=opened.tensors | {name: opened.tensors[name].read() * 2})
    with pytest.warns(CheckpointWarning, match="would undo the edit"):
        shardbook.convert(edited, tmp_path / "other", to="torch_dist")


@pytest.mark.parametrize("holder", ["plain", "lightning"])
def test_exporting_the_ema_weights(llama, tmp_path, holder, capsys):
    weights = tensors_of(llama)
    ema = {name: each / 2 for name, each in weights.items()}
    state = {"model" if holder == "plain" else "state_dict": weights, "ema": ema, "step": 3}
    torch.save(state, source := tmp_path / "run.pt")
    options = ["--to", "hf", "--config", str(llama), "--select", "ema.*", "--rename", "ema.="]
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(source), str(tmp_path / "out"), *options])
    assert "Dropped tensors that were not selected" in capsys.readouterr().out
    assert_same(tensors_of(tmp_path / "out"), ema)


NAMES = ["layers.1.w", "layers.10.w", "schema.w", "ema.w", "model.model.w", "self_attn.q"]


@pytest.fixture
def named(tmp_path):
    torch.save({name: torch.tensor([index]) for index, name in enumerate(NAMES)}, tmp_path / "in.pt")
    return tmp_path / "in.pt"


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"rename": "layers.1=layers.0"}, {0: "layers.0.w"}),
        ({"rename": ["layers.1=layers.10", "layers.10=layers.1"]}, {0: "layers.10.w", 1: "layers.1.w"}),
        ({"rename": {"ema": "", "attn": r"a\1"}}, {3: "w", 5: r"self_a\1.q"}),
        ({"rename": "model.="}, {4: "model.w"}),
        ({"select": ["layers.?.w", "*a.w"]}, {1: None, 4: None, 5: None}),
    ],
)
def test_patterns_fit_whole_names_and_renames_whole_words(named, tmp_path, options, changed):
    shardbook.convert(named, tmp_path / "out", to="safetensors", **options)
    expected = {index: name for index, name in (dict(enumerate(NAMES)) | changed).items() if name}
    assert {int(each): name for name, each in tensors_of(tmp_path / "out").items()} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": ["ema.*", "ema"]}, r"'ema' fits no tensor's whole name. There are layers.\*, schema.\*"),
        ({"rename": "lay=x"}, "found 'lay' in no tensor's name"),
        ({"rename": "ema=schema"}, "both 'schema.w' and 'ema.w' would be 'schema.w'"),
        ({"rename": "ema.w="}, "with no name"),
        ({"rename": "ema"}, "takes OLD=NEW"),
        ({"rename": ["ema=a", "ema=b"]}, "two new names"),
    ],
)
def test_bad_choices(named, tmp_path, options, message):
    with pytest.raises(CheckpointError, match=message):
        shardbook.convert(named, tmp_path / "out", to="safetensors", **options)


def test_the_cache_tells_choices_apart(named, tmp_path, monkeypatch):
    monkeypatch.setenv("NRL_MEGATRON_CHECKPOINT_DIR", str(tmp_path / "cache"))
    choices = [{}, {"select": "ema.*"}, {"select": "s*"}, {"rename": "ema=x"}]
    assert len({shardbook.convert(named, to="safetensors", **each).destination for each in choices}) == 4
