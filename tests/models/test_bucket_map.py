"""Megatron's nameless optimizer buckets get the names of their weights, or a refusal that says why not."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import BUNDLED, case, cases, same_bits
from shardbook.errors import CheckpointError, CheckpointWarning
from shardbook.formats import registry
from shardbook.models.bucket_map import with_named_state
from shardbook.models.ledger import Ledger
from shardbook.models.optimizer import optimizer_format
from shardbook.models.placement import places
from shardbook.tensors import Computed, in_memory

DENSE = case("models", "optim_qwen3_te_dp3_buckets") / "checkpoint"
MOE = case("models", "optim_mixtral_te_ep2") / "checkpoint"
TIED = case("models", "optim_llama_local_pp2_dp2_tied") / "checkpoint"
MISPLACED = case("faulty", "padded_fully_reshardable") / "checkpoint"
BRIDGE = BUNDLED.parent / "runs" / "bridge" / "iter_0000002"
FC2 = "decoder.layers.mlp.linear_fc2.weight"
Q_NORM, K_NORM = (f"decoder.layers.self_attention.{each}_layernorm.weight" for each in "qk")
every_case = pytest.mark.parametrize("folder", cases("models", "optim_*"), ids=lambda each: each.name)


def state(checkpoint):
    """The named state, under the keys of expected_optimizer.safetensors."""
    names = (name.split(".", 3) for name in checkpoint.tensors if name.startswith("optimizer."))
    return {f"{key}.{kind}": checkpoint.tensors[f"optimizer.state.{kind}.{key}"].read() for _, _, kind, key in names}


def assert_expected(checkpoint, folder):
    found, expected = state(checkpoint), load_file(folder / "expected_optimizer.safetensors")
    assert found.keys() == expected.keys()
    assert [name for name in found if not same_bits(found[name], expected[name])] == []


def with_args(checkpoint, **changes):
    args = copy.copy(checkpoint.common["args"])
    vars(args).update(changes)
    return replace(checkpoint, common=checkpoint.common | {"args": args})


def with_tensors(checkpoint, changes):
    return replace(checkpoint, tensors={**checkpoint.tensors, **{k: in_memory(v) for k, v in changes.items()}})


def with_weights(checkpoint, changes):
    """Other weights, with master weights to match."""
    buckets = {name: each.read() for name, each in checkpoint.tensors.items() if name.endswith(".param")}
    for key, box, bucket, start in places(checkpoint):
        if key in changes:
            buckets[f"{bucket}.param"][start : start + box.numel] = changes[key][box.slices].flatten()
    return with_tensors(checkpoint, changes | buckets)


def written(checkpoint, path):
    registry.write(checkpoint, path, "torch_dist")
    return path


@every_case
def test_the_state_is_the_live_optimizers(folder, tmp_path):
    report = shardbook.convert(folder / "checkpoint", tmp_path / "out", to="torch_dist", tp=1, max_memory="1MiB")
    result = shardbook.open(tmp_path / "out")
    assert_expected(result, folder)
    assert "rewritten from dp_reshardable" in str(report) and not report.dropped
    assert optimizer_format(result).name == result.common["content_metadata"]["distrib_optim_sharding_type"]
    assert optimizer_format(result).can_change == ("TP", "PP", "DP")
    assert not [name for name in result.objects if "optimizer" in name]
    assert shardbook.verify(tmp_path / "out").ok


@every_case
def test_the_places_are_megatrons(folder):
    ranges = json.loads((folder / "about.json").read_text())["bucket_ranges"]
    found = places(shardbook.open(folder / "checkpoint"))
    ours = {(each.bucket.split(".dtype_")[0], each.bucket[-1], each.start) for each in found}
    theirs = {(*name.split(".bucket_idx_"), start) for name in ranges for start, _ in ranges[name].values()}
    assert theirs <= ours  # the up rows of a gated layer have a place of their own


def test_a_save_of_megatron_bridge(tmp_path):
    shardbook.convert(BRIDGE, tmp_path / "out", to="torch_dist", pp=1)
    result = shardbook.open(tmp_path / "out")
    assert same_bits(state(result)[f"{FC2}.param"], result.tensors[FC2].read())
    assert [group["step"] for group in result.common["optimizer"]["optimizer"]["param_groups"]] == [2, 2]


def test_a_plain_conversion_keeps_the_buckets(tmp_path):
    shardbook.convert(DENSE, tmp_path / "kept", to="torch_dist")
    assert shardbook.open(tmp_path / "kept").tensors.keys() == shardbook.open(DENSE).tensors.keys()
    assert "--to megatron_lm" in " ".join(str(shardbook.inspect(tmp_path / "kept")).split())
    assert_expected(with_named_state(shardbook.open(tmp_path / "kept"), Ledger()), DENSE.parent)


@pytest.mark.parametrize("path", [MISPLACED, case("models", "qwen3_bridge") / "checkpoint"])
def test_other_checkpoints_are_left_alone(path):
    checkpoint = shardbook.open(path)
    assert with_named_state(checkpoint, Ledger()) is checkpoint


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_weights_may_be_cast(dtype, tmp_path):
    shardbook.convert(DENSE, tmp_path / "out", to="torch_dist", tp=1, dtype=dtype)
    assert_expected(shardbook.open(tmp_path / "out"), DENSE.parent)
    assert shardbook.verify(tmp_path / "out").ok


def test_the_chain_of_optimizers_follows_ep():
    def flags(checkpoint):
        saved = checkpoint.common["optimizer"]
        chain = saved.values() if 0 in saved else [saved]
        return [[group["is_expert_parallel"] for group in each["optimizer"]["param_groups"]] for each in chain]

    source, ledger = shardbook.open(MOE), Ledger()
    assert flags(with_named_state(source, ledger)) == [[False, False], [True]]
    assert "with an EP above 1" in ledger.notes[-1]
    assert flags(one := with_named_state(source, ledger, ep=1)) == [[False, False]]
    assert flags(with_named_state(one, ledger, ep=4)) == [[False, False], [True, True]]
    assert flags(with_named_state(shardbook.open(DENSE), ledger, ep=2)) == [[False, False]]


def test_only_the_box_that_is_asked_for_is_read():
    source, sizes = shardbook.open(DENSE), []

    def counted(tensor):
        return Computed(tensor.shape, tensor.dtype, lambda box: sizes.append(box.numel) or tensor.read_box(box))

    named = with_named_state(replace(source, tensors={k: counted(v) for k, v in source.tensors.items()}), Ledger())
    assert sum(sizes) < 1200
    sizes.clear()
    named.tensors[f"optimizer.state.param.{FC2}"][1, :2]
    assert sizes == [56, 56]


@pytest.mark.parametrize("key", [name for name in shardbook.open(TIED).tensors if "optimizer" not in name])
def test_one_wrong_element_of_any_weight_stops_the_write(key, tmp_path):
    source = shardbook.open(TIED)
    weight = source.tensors[key].read()
    weight.view(-1)[-1] += 1
    changed = written(with_tensors(source, {key: weight}), tmp_path / "changed")
    with pytest.raises(CheckpointError, match=f"place of {key} do not round.*--no-optimizer"):
        shardbook.convert(changed, tmp_path / "out", to="torch_dist", tp=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 2}, "did not have the layout"),
        ({"pipeline_model_parallel_size": 1 << 30}, "stages, but the model has 2 layers"),
        ({"pipeline_model_parallel_layout": "Et*3L"}, r"stages of \[3\] layers"),
        ({"fp8_param_gather": True}, "FP8"),
        ({"optimizer": "dist_muon"}, "Muon"),
        ({"use_precision_aware_optimizer": True}, "precision-aware"),
        ({"overlap_param_gather_with_optimizer_step": True}, "overlap_param_gather_with_optimizer_step"),
    ],
)
def test_refusals_by_the_record(changes, message):
    with pytest.raises(CheckpointError, match=f"{message}.*plain --to torch_dist.*--no-optimizer"):
        with_named_state(with_args(shardbook.open(DENSE), **changes), Ledger())


def test_refusals_by_the_tensors():
    source = shardbook.open(DENSE)
    bucket = next(name for name in source.tensors if name.endswith(".param"))
    frozen = {"embedding.position_embeddings.weight": torch.zeros(8, 20)}
    for changed, message in [
        (
            with_tensors(source, frozen),
            "has no room for embedding.*. Some weights were frozen",
        ),
        (with_tensors(source, {"decoder.adapter.weight": torch.zeros(2)}), "registers decoder.adapter.weight"),
        (with_tensors(source, {bucket: source.tensors[bucket].read().short()}), "remainders"),
        (with_tensors(source, {bucket: torch.zeros(3)}), "flat tensors of one length"),
        (replace(source, common=source.common | {"args": None}), "neither Megatron-LM's arguments"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            with_named_state(changed, Ledger())


def test_the_values_outrank_the_recorded_layer_spec():
    source = with_args(shardbook.open(DENSE), transformer_impl="local", spec=["my_layers", "spec"])
    assert_expected(with_named_state(source, Ledger()), DENSE.parent)


def test_equal_weights_need_a_known_layer_spec():
    ones = torch.ones(2, 6, dtype=torch.bfloat16)
    source = with_weights(shardbook.open(DENSE), {Q_NORM: ones, K_NORM: ones})
    expected = load_file(DENSE.parent / "expected_optimizer.safetensors")
    assert same_bits(state(with_named_state(source, Ledger()))[f"{Q_NORM}.exp_avg"], expected[f"{Q_NORM}.exp_avg"])
    with pytest.raises(CheckpointError, match=f"{K_NORM} and {Q_NORM} are equal"):
        with_named_state(with_args(source, spec=["my_layers", "spec"]), Ledger())


@every_case
def test_norms_that_are_still_all_ones_are_no_obstacle_to_a_known_layer_spec(folder):
    source = shardbook.open(folder / "checkpoint")
    norms = {name: torch.ones_like(each.read()) for name, each in source.tensors.items() if "norm" in name}
    assert places(with_weights(source, norms)) == places(source)


def test_verify_finds_what_megatron_misplaced(tmp_path):
    report = shardbook.verify(MISPLACED)
    assert not report.ok and "megatron-core 0.19.2 misplaces" in report.errors[0]
    assert shardbook.verify(MISPLACED, quick=True).ok
    shardbook.convert(MISPLACED, tmp_path / "weights", to="torch_dist", no_optimizer=True)
    assert shardbook.verify(tmp_path / "weights").ok


def test_verify_excuses_master_weights_that_need_not_match(tmp_path):
    source = shardbook.open(MISPLACED)
    assert shardbook.verify(written(with_args(source, fp8_param_gather=True), tmp_path / "fp8")).ok
    report = shardbook.verify(written(replace(source, notes={"average": []}), tmp_path / "average"))
    assert report.ok and any("would undo the average" in each for each in report.warnings)


@every_case
@pytest.mark.parametrize("by_name", [False, True])
def test_an_average_has_its_own_master_weights(folder, by_name, tmp_path):
    newest = shardbook.open(folder / "checkpoint")
    weights = {name: each.read() for name, each in newest.tensors.items() if "optimizer" not in name}
    older = written(with_tensors(newest, {name: 3 * each for name, each in weights.items()}), tmp_path / "older")
    newest = written(with_named_state(newest, Ledger()) if by_name else newest, tmp_path / "newest")
    report = shardbook.average([older, newest], tmp_path / "mean")
    assert "master weights were set to the average" in str(report)

    mean = shardbook.open(tmp_path / "mean")
    assert optimizer_format(mean) == optimizer_format(shardbook.open(newest))
    assert not torch.equal(
        mean.tensors["decoder.final_layernorm.weight"].read(), weights["decoder.final_layernorm.weight"]
    )
    expected = load_file(folder / "expected_optimizer.safetensors")
    for name, found in state(with_named_state(mean, Ledger())).items():
        key, _, kind = name.rpartition(".")
        assert same_bits(found, mean.tensors[key].read().float() if kind == "param" else expected[name])
    for place in [] if by_name else places(mean):  # the replicas too
        assert torch.equal(place.state(mean.tensors).read(), place.weight(mean.tensors).read().float())


def test_an_average_says_why_it_kept_the_master_weights(tmp_path):
    muon = written(with_args(shardbook.open(DENSE), optimizer="muon"), tmp_path / "muon")
    with pytest.warns(CheckpointWarning, match="would undo the average. The run used Muon"):
        shardbook.average([DENSE, muon], tmp_path / "a")
    with pytest.warns(CheckpointWarning, match="would undo the average. Those of .* do not round"):
        shardbook.average([MISPLACED, shutil.copytree(MISPLACED, tmp_path / "copy")], tmp_path / "b")
