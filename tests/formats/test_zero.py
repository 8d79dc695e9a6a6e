import json
import math
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import shardbook
from corpus import case, cases, same_bits
from shardbook.errors import CheckpointError, CheckpointWarning, DamagedCheckpointError
from shardbook.tensors.coverage import find_flaws

every_case = pytest.mark.parametrize("folder", cases("deepspeed", "*zero*_ws*"), ids=lambda folder: folder.name)
KINDS = ("exp_avg", "exp_avg_sq")
STAGE_1, STAGE_2, STAGE_3 = "zero1_ws2_fp32", "zero2_ws3_fp32_round_robin", "zero3_ws3_bf16_subgroups"


def expected_tensors(folder):
    tensors = load_file(folder / "expected.safetensors")
    for key, moment in load_file(folder / "expected_optimizer.safetensors").items():
        name, _, kind = key.rpartition(".")
        tensors[f"optimizer.state.{kind}.{name}"] = moment
    return tensors


def assert_holds(checkpoint, expected):
    assert sorted(checkpoint.tensors) == sorted(expected)
    assert [name for name in expected if not same_bits(checkpoint.tensors[name].read(), expected[name])] == []


def copy_of(name, tmp_path):
    return shutil.copytree(case("deepspeed", name) / "checkpoint", tmp_path / "run") / "global_step3"


@every_case
def test_weights_and_moments_come_back_bit_for_bit(folder):
    about = json.loads((folder / "about.json").read_text())
    checkpoint = shardbook.open(folder / "checkpoint")
    assert_holds(checkpoint, expected_tensors(folder))
    assert (checkpoint.format, checkpoint.step) == ("zero", about["steps"])
    assert checkpoint.details["writer"] == f"DeepSpeed {about['deepspeed_version']}"
    assert checkpoint.details["layout"].endswith(f"stage {about['stage']} on {about['world_size']} ranks")
    for alias, owner in about["tied"].items():
        assert checkpoint.tensors[alias] is checkpoint.tensors[owner]
    for tensor in checkpoint.tensors.values():
        assert find_flaws(tensor.shape, tensor.boxes) == []
    assert_holds(shardbook.open(checkpoint.location), expected_tensors(folder))


# DeepSpeed's layouts, rebuilt here from plain tensor operations: for sizes and options that no real case has.


def padded(flat, multiple):
    return torch.cat([flat, flat.new_zeros(-len(flat) % multiple)])


def save_zero(tag, groups, stage, world_size, step=7, module=None, moments=None, **model_state):
    """Write `groups`, a list of {name: weight}. Each `exp_avg` is the weight plus one."""
    tag.mkdir(parents=True, exist_ok=True)
    weights = {name: weight for group in groups for name, weight in group.items()}
    model = {
        "module": {name: weight.new_empty(0) if stage == 3 else weight for name, weight in weights.items()},
        "buffer_names": [],
        "param_shapes": [{name: weight.shape for name, weight in group.items()} for group in groups],
        "global_steps": step,
        "dp_world_size": world_size,
        **model_state,
    }
    model["module"] |= module or {}
    for rank in range(world_size):
        if stage == 3:
            cut = [[padded(w.flatten(), world_size).view(world_size, -1)[rank] for w in g.values()] for g in groups]
            flats = [torch.cat(pieces) for pieces in cut]
            masters = {"fp32_flat_groups": flats, "partition_count": world_size}
        else:
            joined = [torch.cat([weight.flatten() for weight in group.values()]) for group in groups]
            flats = [padded(each, 2 * world_size).view(world_size, -1)[rank].clone() for each in joined]
            lean = [flat[: max(0, len(each) - rank * len(flat))] for flat, each in zip(flats, joined, strict=True)]
            masters = {"single_partition_of_fp32_groups": lean, "partition_count": [world_size] * len(groups)}
        inner = {
            "state": {i: {"step": step, "exp_avg": flat + 1, **(moments or {})} for i, flat in enumerate(flats)},
            "param_groups": [{"lr": 0.5, "params": [index]} for index in range(len(flats))],
        }
        state = {"zero_stage": stage, "optimizer_state_dict" if stage == 3 else "base_optimizer_state": inner}
        prefix = f"zero_pp_rank_{rank}_"
        torch.save({"optimizer_state_dict": state | masters}, tag / f"{prefix}mp_rank_00_optim_states.pt")
        torch.save(model, tag / f"{prefix * (stage == 3)}mp_rank_00_model_states.pt")
    return weights | {f"optimizer.state.exp_avg.{name}": weight + 1 for name, weight in weights.items()}


def one_group():
    return [{"a": torch.arange(12.0).view(3, 4), "b": torch.ones(5)}]


shapes = st.lists(st.integers(1, 5), max_size=3)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(shapes, min_size=1, max_size=3), min_size=1, max_size=2), st.integers(1, 3), st.integers(1, 12)
)
def test_any_shapes_on_any_number_of_ranks(tmp_path_factory, group_shapes, stage, world_size):
    groups = [
        {f"g{g}.p{p}": torch.arange(math.prod(shape)).view(shape) + 1e3 * p for p, shape in enumerate(group)}
        for g, group in enumerate(group_shapes)
    ]
    tag = tmp_path_factory.mktemp("tag")
    expected = save_zero(tag, groups, stage, world_size)
    checkpoint = shardbook.open(tag)
    for name, tensor in checkpoint.tensors.items():
        assert find_flaws(tensor.shape, tensor.boxes) == []
        if tensor.ndim:
            assert torch.equal(tensor[..., 1:], expected[name][..., 1:])
    assert_holds(checkpoint, expected)


def test_boxes_say_which_rank_holds_what(tmp_path):
    def holders(stage):
        save_zero(tmp_path / str(stage), one_group(), stage, 2)
        by_rank = shardbook.open(tmp_path / str(stage)).tensors["a"].boxes_by_rank
        return {rank: list(map(str, boxes)) for rank, boxes in by_rank.items()}

    assert holders(2) == {0: ["[0:2, 0:4]", "[2:3, 0:2]"], 1: ["[2:3, 2:4]"]}
    assert holders(3) == {0: ["[0:1, 0:4]", "[1:2, 0:2]"], 1: ["[1:2, 2:4]", "[2:3, 0:4]"]}


def test_the_optimizer_s_settings_name_their_parameters():
    common = shardbook.open(case("deepspeed", STAGE_3) / "checkpoint").common
    decayed, rest = common["optimizer"]["param_groups"]
    assert decayed["params"] == ["embed.weight", "conv.weight"] + [
        f"blocks.{layer}.{part}.weight" for layer in (0, 1) for part in ("up", "down")
    ]
    assert (decayed["weight_decay"], rest["weight_decay"], rest["step"], len(rest["params"])) == (0.1, 0.0, 3, 12)
    assert (common["global_samples"], common["ds_config"]["zero_optimization"]["sub_group_size"]) == (18, 200)


def test_client_state_and_extra_state_are_kept(tmp_path):
    state = {"rng": [torch.arange(3)], "ds_config": "configs/zero2.json", "module": {"a._extra_state": {"k": 1}}}
    save_zero(tmp_path, one_group(), 2, 2, **state)
    checkpoint = shardbook.open(tmp_path)
    assert torch.equal(checkpoint.common["rng"][0], torch.arange(3))
    assert dict(checkpoint.objects) == {"a._extra_state": {"k": 1}}


def test_state_that_is_not_per_weight_is_left_out_with_a_warning(tmp_path):
    save_zero(tmp_path, one_group(), 2, 2, moments={"codes": torch.zeros(10, dtype=torch.uint8)})
    with pytest.warns(CheckpointWarning, match="left out.*codes"):
        assert list(shardbook.open(tmp_path).tensors) == ["a", "b"]


def save_universal(tag, source):
    """As ds_to_universal lays out a stage 1 or 2 checkpoint."""
    expected = expected_tensors(case("deepspeed", source))
    (tag / "zero").mkdir(parents=True)
    shutil.copy(case("deepspeed", source) / "checkpoint/global_step3/mp_rank_00_model_states.pt", tag)
    torch.save({"zero_stage": 2, "param_groups": [{"params": [0]}, {"params": [1]}]}, tag / "zero/optimizer_state.pt")
    for key, tensor in expected.items():
        kind, name = key.split(".", 3)[2:] if key.startswith("optimizer.") else ("fp32", key)
        (tag / "zero" / name).mkdir(exist_ok=True)
        torch.save({"param": tensor}, tag / "zero" / name / f"{kind}.pt")
        torch.save(torch.tensor(3.0), tag / "zero" / name / "step.pt")
    return expected


def test_a_universal_checkpoint_opens_and_names_a_missing_file(tmp_path):
    expected = save_universal(tmp_path / "step_universal", STAGE_1)
    (tmp_path / "latest_universal").write_text("step_universal")
    assert_holds(checkpoint := shardbook.open(tmp_path), expected)
    assert [group["step"] for group in checkpoint.common["optimizer"]["param_groups"]] == [3, 3]
    (tmp_path / "step_universal/zero/gain/exp_avg.pt").unlink()
    with pytest.raises(DamagedCheckpointError, match=r"gain/exp_avg\.pt is missing"):
        shardbook.open(tmp_path)


def test_a_universal_checkpoint_of_a_round_robin_run_is_not_trusted(tmp_path):
    save_universal(tmp_path, STAGE_2)
    with pytest.warns(CheckpointWarning, match="round_robin_gradients"):
        assert "scrambles" in shardbook.open(tmp_path).problems[0]


@pytest.mark.parametrize("name", [STAGE_1, STAGE_3])
def test_any_missing_or_truncated_file_is_named(name, tmp_path):
    tag = copy_of(name, tmp_path)
    for file in sorted(tag.iterdir()):
        whole = file.read_bytes()
        for damage in (file.unlink, lambda file=file, whole=whole: file.write_bytes(whole[:-100])):
            damage()
            with pytest.raises(DamagedCheckpointError, match=file.name):
                shardbook.open(tag.parent)
        file.write_bytes(whole)


def test_a_folder_with_only_its_model_file_lists_what_it_lacks(tmp_path):
    tag = copy_of(STAGE_3, tmp_path)
    for file in tag.glob("*optim_states.pt"):
        file.unlink()
    with pytest.raises(DamagedCheckpointError, match="3 ranks saved it, and it lacks bf16_zero_pp_rank_0"):
        shardbook.open(tag)


def test_a_flipped_bit_is_caught_when_the_tensor_is_read(tmp_path):
    file = copy_of(STAGE_1, tmp_path) / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    weight = load_file(case("deepspeed", STAGE_1) / "expected.safetensors")["embed.weight"]
    data = bytearray(file.read_bytes())
    data[data.index(weight.numpy().tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(DamagedCheckpointError, match=f"{file.name} is corrupt.*embed.weight"):
        shardbook.open(file.parent).tensors["embed.weight"].read()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"step": 8}, "mixes two saves"),
        ({"world_size": 3}, "is cut for .*3.* ranks"),
        ({"groups": [{"a": torch.ones(40)}]}, "does not fit the other files"),
        ({"groups": one_group() * 2}, "does not hold the model's 1 parameter groups"),
    ],
)
def test_a_file_from_another_save_is_refused(tmp_path, stage, other, message):
    arguments = {"groups": one_group(), "stage": stage, "world_size": 2}
    save_zero(tmp_path / "ours", **arguments)
    save_zero(tmp_path / "other", **arguments | other)
    shutil.copy(tmp_path / "other/zero_pp_rank_1_mp_rank_00_optim_states.pt", tmp_path / "ours")
    with pytest.raises(DamagedCheckpointError, match=message):
        shardbook.open(tmp_path / "ours")


@pytest.mark.parametrize(
    ("file", "state", "message"),
    [
        ("mp_rank_01_model_states.pt", {}, "model-parallel run"),
        (None, {"mp_world_size": 2}, "model-parallel run"),
        ("layer_01-model_00-model_states.pt", {}, "pipeline-parallel run"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", {}, "MoE"),
        (None, {"num_experts": [4]}, "MoE"),
        ("offloaded_tensors", {}, "NVMe offload"),
        (None, {"ds_config": {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}}, "NVMe offload"),
        ("bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", {}, "two runs saved under this tag"),
        (None, {"module": {"frozen": torch.empty(0)}}, "only an empty placeholder for 'frozen'"),
        (None, {"dp_world_size": 10**12}, "past the limit"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_by_name(tmp_path, file, state, message):
    save_zero(tmp_path, one_group(), 3, 2, **state)
    if file:
        (tmp_path / file).touch()
    with pytest.raises(CheckpointError, match=message) as refusal:
        shardbook.open(tmp_path)
    assert not isinstance(refusal.value, DamagedCheckpointError)


@pytest.mark.parametrize("text", [b"old", b"old\r\n", b"\xef\xbb\xbfold\n", "old/".encode("utf-16")])
def test_latest_chooses_the_tag_however_it_was_typed(tmp_path, text):
    save_zero(tmp_path / "old", one_group(), 2, 1, step=1)
    save_zero(tmp_path / "new", one_group(), 2, 1, step=2)
    (tmp_path / "latest").write_bytes(text)
    assert shardbook.open(tmp_path).step == 1


def test_a_run_folder_with_no_usable_latest(tmp_path):
    save_zero(tmp_path / "global_step1", one_group(), 2, 1, step=1)
    assert shardbook.open(tmp_path).step == 1
    save_zero(tmp_path / "global_step2", one_group(), 2, 1, step=2)
    with pytest.raises(CheckpointError, match=r"no `latest` file.*global_step1, global_step2"):
        shardbook.open(tmp_path)
    (tmp_path / "latest").write_text("global_step3")
    with pytest.raises(DamagedCheckpointError, match=r"'global_step3', which is missing.*global_step2"):
        shardbook.open(tmp_path)
    (tmp_path / "latest").write_text("../elsewhere")
    with pytest.raises(CheckpointError, match="points outside"):
        shardbook.open(tmp_path)


def test_one_rank_s_file_leads_to_its_checkpoint():
    tag = case("deepspeed", STAGE_1) / "checkpoint/global_step3"
    with pytest.raises(CheckpointError, match="part of the zero checkpoint .*global_step3"):
        shardbook.open(tag / "mp_rank_00_model_states.pt")
