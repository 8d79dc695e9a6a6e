"""What FSDP1 and FSDP2 saved through verl and accelerate, and per-rank files that are odd or damaged."""

import contextlib
import json
import math
import random
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardbook
from corpus import BUNDLED, case, same_bits
from damage import copy, find, flip, put, snapshot
from shardbook.errors import CheckpointError, CheckpointWarning, DamagedCheckpointError
from tiny_models import TRANSFORMERS, load_model

RUNS = BUNDLED.parent / "runs"
JOINED = [each for each in sorted((BUNDLED / "fsdp").glob("[av]*")) if not each.name.endswith("local")]
pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")


def assert_holds(path, expected, prefix=""):
    found = {name.removeprefix(prefix): each.read() for name, each in shardbook.open(path).tensors.items()}
    assert found.keys() == expected.keys()
    assert [name for name in expected if not same_bits(found[name], expected[name])] == []


def assert_logits(folder, sample):
    if TRANSFORMERS < (5,):
        pytest.skip("transformers 5 wrote the sample's config")
    recorded = load_file(sample / "logits.safetensors")
    torch.testing.assert_close(load_model(folder)(recorded["input_ids"]).logits, recorded["logits"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("sample", JOINED, ids=lambda each: each.name)
def test_a_real_save_gives_the_weights_and_the_logits_from_before_sharding(sample, tmp_path):
    prefix = "model." * (sample / "checkpoint/pytorch_model_fsdp_0").exists()
    assert_holds(sample / "checkpoint", load_file(sample / "expected.safetensors"), prefix)
    assert shardbook.verify(sample / "checkpoint").ok
    config = None if sample.name.startswith("verl") else sample / "hf_config.json"
    shardbook.convert(sample / "checkpoint", tmp_path / "hf", to="hf", config=config)
    assert (tmp_path / "hf/tokenizer.json").exists() == (config is None)
    assert_logits(tmp_path / "hf", sample)


def test_a_verl_save_goes_to_megatron_with_no_config_given(tmp_path):
    sample = case("fsdp", "verl_fsdp2_ws3")
    shardbook.convert(sample / "checkpoint", tmp_path / "megatron", to="torch_dist")
    assert "embedding.word_embeddings.weight" in shardbook.open(tmp_path / "megatron").tensors
    shardbook.convert(tmp_path / "megatron", tmp_path / "hf", to="hf")
    assert shardbook.diff(sample / "checkpoint", tmp_path / "hf").equal
    assert_logits(tmp_path / "hf", sample)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older PyTorch cannot load these files to compare")
@pytest.mark.parametrize("inside", ["", "actor", "actor/model_world_size_2_rank_1.pt"])
def test_each_path_into_a_verl_save_means_the_actor_and_names_what_is_left(inside, tmp_path):
    save = RUNS / "verl/global_step_6"
    parts = [torch.load(save / f"actor/model_world_size_2_rank_{rank}.pt", weights_only=False) for rank in (0, 1)]
    report = shardbook.convert(save / inside, tmp_path / "hf", to="hf")
    assert_holds(tmp_path / "hf", {name: torch.cat([part[name]._local_tensor for part in parts]) for name in parts[0]})
    left = {name.removeprefix("actor/") for names in report.dropped.values() for name in names}
    assert {"optim_world_size_2_rank_0.pt", "extra_state_world_size_2_rank_1.pt"} <= left
    assert "model_world_size_2_rank_0.pt" not in left
    assert ("critic/model_world_size_2_rank_0.pt" in left) == (not inside)
    assert shardbook.open(save / inside).step == 6


def test_the_average_of_a_verl_run_is_a_hugging_face_folder(tmp_path):
    shardbook.average(checkpoint_dir=RUNS / "verl", output=tmp_path / "mean")
    first, second = (shardbook.open(RUNS / f"verl/global_step_{step}").tensors for step in (4, 6))
    mean = {name: (first[name].read() + second[name].read()) / 2 for name in first}
    torch.testing.assert_close(load_file(tmp_path / "mean/model.safetensors"), mean)


@pytest.mark.parametrize("inside", ["", "pytorch_model_fsdp_0"])
def test_a_config_beside_accelerates_folder_is_found(inside, tmp_path):
    sample = case("fsdp", "accelerate_fsdp1_ws2")
    save = copy(sample / "checkpoint", tmp_path)
    with pytest.raises(CheckpointError, match="give the config.json with --config"):
        shardbook.convert(save / inside, tmp_path / "hf", to="hf")
    shutil.copyfile(sample / "hf_config.json", save / "config.json")
    shardbook.convert(save / inside, tmp_path / "hf", to="hf")
    assert_logits(tmp_path / "hf", sample)


def test_the_trainers_full_state_dict_is_the_model_that_it_exported(tmp_path):
    save = copy(RUNS / "trainer_fsdp_full/checkpoint-6", tmp_path)
    exported = load_file(save / "model.safetensors")
    assert shardbook.open(save).format == "hf"
    shardbook.convert(save / "pytorch_model_fsdp.bin", tmp_path / "from the file", to="hf")
    (save / "model.safetensors").rename(tmp_path / "model.safetensors")
    report = shardbook.convert(save, tmp_path / "from the folder", to="hf")
    assert "optimizer.bin" in str(report)
    for name in ("from the file", "from the folder"):
        assert_holds(tmp_path / name, exported)


def test_an_overwrite_leaves_the_shards_alone(tmp_path):
    save = copy(RUNS / "trainer_fsdp_sharded/checkpoint-6", tmp_path)
    before = snapshot(save)
    shardbook.convert(RUNS / "trainer/checkpoint-6", save, to="hf", overwrite=True)
    assert snapshot(save).items() >= {file: data for file, data in before.items() if file.suffix != ".json"}.items()


def test_accelerates_own_saves_are_resumed_and_pruned_whole(tmp_path):
    for number in (1, 2, 3):
        save = shutil.copytree(RUNS / "trainer_fsdp_sharded/checkpoint-2", tmp_path / f"checkpoint_{number}")
        for file in (*save.glob("*.pt*"), save / "trainer_state.json"):
            file.unlink()
        if number < 3:
            torch.save({"step": 0}, save / "random_states_0.pkl")
    assert "lacks the random states" in shardbook.latest(tmp_path).passed_over["checkpoint_3"]
    shardbook.prune(tmp_path, keep=1)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["checkpoint_2", "checkpoint_3"]


def test_a_local_state_dict_is_refused_by_name():
    with pytest.raises(CheckpointError, match="LOCAL_STATE_DICT: '_flat_param' holds many weights"):
        shardbook.open(case("fsdp", "accelerate_fsdp1_local") / "checkpoint")


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("verl_fsdp2_ws3", "actor/model_world_size_3_rank_2.pt", "lacks model_world_size_3_rank_2.pt"),
        ("accelerate_fsdp2_tp_2x2", "pytorch_model_fsdp_0_rank0.bin", "lacks pytorch_model_fsdp_0_rank0.bin"),
        ("accelerate_fsdp2_tp_2x2", "pytorch_model_fsdp_0_rank3.bin", "is not stored.* a rank's file is missing"),
        ("accelerate_fsdp1_ws2", "pytorch_model_fsdp_0/.metadata", "unfinished"),
    ],
)
def test_a_missing_file(name, file, message, tmp_path):
    save = copy(case("fsdp", name) / "checkpoint", tmp_path)
    (save / file).unlink()
    with pytest.raises(DamagedCheckpointError, match=message):
        shardbook.open(save)


@pytest.mark.parametrize("name", ["verl_fsdp1_ws3", "verl_fsdp2_ws3"])
def test_a_flipped_bit_stops_a_conversion(name, tmp_path):
    sample = case("fsdp", name)
    save = copy(sample / "checkpoint", tmp_path)
    flip(*find(save, load_file(sample / "expected.safetensors")["model.layers.0.self_attn.o_proj.weight"][-1]))
    with pytest.raises(CheckpointError, match="rank_2.pt is corrupt: the data of 'model.layers.0.self_attn.o_proj"):
        shardbook.convert(save, tmp_path / "out", to="safetensors")
    assert not shardbook.verify(save).ok and not (tmp_path / "out").exists()


def test_files_of_two_world_sizes_need_a_choice(tmp_path):
    actor = copy(case("fsdp", "verl_fsdp2_ws3") / "checkpoint/actor", tmp_path)
    for file in case("fsdp", "verl_fsdp2_ws2").glob("checkpoint/actor/*.pt"):
        copy(file, actor)
    with pytest.raises(CheckpointError, match="several models: model_world_size_2_rank_0.pt, model_world_size_3_rank"):
        shardbook.open(actor)
    report = shardbook.convert(actor / "model_world_size_3_rank_0.pt", tmp_path / "out", to="safetensors")
    assert_holds(tmp_path / "out", load_file(case("fsdp", "verl_fsdp2_ws3") / "expected.safetensors"))
    assert "model_world_size_2_rank_1.pt" in str(report)


def test_tied_weights_are_one_tensor():
    tensors = shardbook.open(case("fsdp", "verl_fsdp2_ws2") / "checkpoint").tensors
    assert tensors["lm_head.weight"] is tensors["model.embed_tokens.weight"]


@contextlib.contextmanager
def as_rank(rank, mesh_shape):
    """This process plays one rank, in a group that has no sockets."""
    dist.init_process_group("fake", rank=rank, world_size=math.prod(mesh_shape), store=FakeStore())
    try:
        yield DeviceMesh("cpu", torch.arange(math.prod(mesh_shape)).view(mesh_shape))
    finally:
        dist.destroy_process_group()


def save_ranks(folder, mesh_shape, state_of, name="rank{}.pt"):
    for rank in range(math.prod(mesh_shape)):
        with as_rank(rank, mesh_shape) as mesh:
            torch.save(state_of(mesh), folder / name.format(rank))
    return folder / name.format(0)


def dtensor(whole, mesh, placements, local=None):
    """This rank's part, as PyTorch's own placements cut it."""
    if local is None:
        local = whole
        for placement, size, index in zip(placements, mesh.shape, mesh.get_coordinate(), strict=True):
            if not placement.is_replicate():
                local = placement._split_tensor(local, size, with_padding=False)[0][index]
    return DTensor.from_local(local.clone(), mesh, placements, shape=whole.shape, stride=whole.stride())


@pytest.mark.parametrize("mesh_shape", [(1,), (5,), (2, 3), (4, 2), (2, 2, 2)], ids=str)
def test_any_placements_join_to_the_tensor_that_pytorch_cut(mesh_shape, tmp_path):
    draw, wholes, placed = random.Random(sum(mesh_shape)), {}, {}
    for name in map(str, range(40)):
        shape = [draw.randint(1, 13) for _ in range(draw.randint(1, 3))]
        axes = [draw.randrange(len(shape)) for _ in mesh_shape]
        kinds = [[Replicate(), Shard(axis), _StridedShard(axis, split_factor=draw.randint(2, 3))] for axis in axes]
        placed[name] = [draw.choice(each) for each in kinds]
        if torch.__version__ < "2.8":  # it cannot cut unequal strips
            shape = [draw.randint(1, 13)]
            placed[name] = [draw.choice([Replicate(), Shard(0)]) for _ in mesh_shape]
        wholes[name] = torch.arange(math.prod(shape)).view(shape)
    state_of = lambda mesh: {name: dtensor(wholes[name], mesh, placed[name]) for name in wholes}  # noqa: E731
    assert_holds(save_ranks(tmp_path, mesh_shape, state_of), wholes)


def test_fsdp2_over_tensor_parallelism_at_lengths_that_do_not_divide(tmp_path):
    """FSDP2 chunks what tensor parallelism left. For 9 rows, its placements describe other parts than those."""
    wholes = {str(rows): torch.arange(rows * 2).view(rows, 2) for rows in range(1, 20)}

    def chunk(values, parts, part):
        return [*values.chunk(parts), *[values[:0]] * parts][part]

    def state_of(mesh):
        (dp, tp), placements = mesh.get_coordinate(), [_StridedShard(0, split_factor=2), Shard(0)]
        return {name: dtensor(w, mesh, placements, chunk(chunk(w, 2, tp), 4, dp)) for name, w in wholes.items()}

    assert_holds(save_ranks(tmp_path, (4, 2), state_of), wholes)


WHOLE = torch.arange(12.0).view(4, 3)


def test_nested_state_pipeline_stages_and_counters(tmp_path):
    def state_of(mesh):
        stage = DeviceMesh("cpu", torch.arange(4).view(2, 2), mesh_dim_names=("pp", "dp"))["dp"]
        number = mesh.get_rank() // 2
        return {"model": {f"layer{number}": dtensor(WHOLE + number, stage, [Shard(1)])}, "step": 7}

    file = save_ranks(tmp_path, (4,), state_of, "save-rank-{}.bin")
    assert_holds(file, {"model.layer0": WHOLE, "model.layer1": WHOLE + 1})
    assert shardbook.open(file).step == 7


def test_a_peft_model_keeps_its_names_and_is_not_passed_off_as_merged(tmp_path):
    actor = copy(RUNS / "verl/global_step_6/actor", tmp_path)
    state = {f"base_model.model.{name}": each.read() for name, each in shardbook.open(actor).tensors.items()}
    query = "base_model.model.model.layers.0.self_attn.q_proj"
    state[f"{query}.base_layer.weight"] = state.pop(f"{query}.weight")
    state[f"{query}.lora_A.default.weight"] = torch.ones(2, 8)
    state_of = lambda mesh: {name: dtensor(each, mesh, [Shard(0)]) for name, each in state.items()}  # noqa: E731
    save_ranks(actor, (2,), state_of, "model_world_size_2_rank_{}.pt")
    assert_holds(actor, state)
    assert shardbook.verify(actor).ok
    with pytest.raises(CheckpointError, match="it also has .*lora_A"):
        shardbook.convert(actor, tmp_path / "hf", to="hf")


def test_a_models_own_code_travels_with_it(tmp_path):
    actor = copy(RUNS / "verl/global_step_6/actor", tmp_path)
    config = json.loads((actor / "huggingface/config.json").read_text()) | {"auto_map": {"AutoModel": "mine.Model"}}
    put(actor / "huggingface/config.json", json.dumps(config))
    put(actor / "huggingface/mine.py", "raise SystemExit")
    shardbook.convert(actor, tmp_path / "hf", to="hf")
    assert (tmp_path / "hf/mine.py").read_text() == "raise SystemExit"


def test_replicas_that_differ_are_a_finding(tmp_path):
    def state_of(mesh):
        return {"w": dtensor(WHOLE + mesh.get_coordinate()[0], mesh, [Replicate(), Shard(0)])}

    file = save_ranks(tmp_path, (2, 2), state_of)
    assert_holds(file, {"w": WHOLE})
    assert "replicas of w differ" in shardbook.verify(file).errors[0]
    assert "replicas of w differ" in str(shardbook.convert(file, tmp_path / "out", to="safetensors"))


def test_buffers_that_differ_get_a_warning(tmp_path):
    file = save_ranks(
        tmp_path, (2,), lambda mesh: {"w": dtensor(WHOLE, mesh, [Shard(0)]), "b": WHOLE + mesh.get_rank()}
    )
    with pytest.warns(CheckpointWarning, match="different values of b"):
        assert_holds(file, {"w": WHOLE, "b": WHOLE})


@pytest.mark.parametrize(
    ("value_of", "message"),
    [
        (lambda mesh: dtensor(WHOLE, mesh, [Partial()], WHOLE), "'w' in .* has the placement Partial"),
        (lambda mesh: dtensor(WHOLE, mesh, [Shard(mesh.get_rank())]), "disagree on how 'w' in .* is sharded"),
        (lambda mesh: dtensor(WHOLE[mesh.get_rank() :], mesh, [Shard(0)]), "disagree on the shape or dtype of 'w'"),
        (lambda mesh: dtensor(WHOLE, mesh, [_StridedShard(0, split_factor=10**9)], WHOLE), "past the limit"),
        (lambda mesh: WHOLE[mesh.get_rank() :], "split by hand"),
        (lambda mesh: dtensor(WHOLE, mesh, [Shard(0)], WHOLE[:3]), r"Rank 0 holds \(3, 3\) of 'w'.* be \(2, 3\)"),
        (lambda mesh: dtensor(WHOLE, mesh, [Shard(0)], WHOLE[:2].to("meta")), "not ordinary tensors"),
    ],
)
def test_parts_that_cannot_be_joined(value_of, message, tmp_path):
    file = save_ranks(tmp_path, (2,), lambda mesh: {"v": dtensor(WHOLE, mesh, [Shard(0)]), "w": value_of(mesh)})
    with pytest.raises(CheckpointError, match=message):
        shardbook.open(file)


def test_the_last_ranks_are_missed_though_no_name_counts_them(tmp_path):
    file = save_ranks(tmp_path, (3,), lambda mesh: {"w": dtensor(WHOLE, mesh, [Shard(1)])})
    (tmp_path / "rank2.pt").unlink()
    with pytest.raises(CheckpointError, match="a rank's file is missing"):
        shardbook.open(file)


def test_a_rank_file_of_whole_tensors_still_opens_alone(tmp_path):
    torch.save({"w": WHOLE}, tmp_path / "model_world_size_2_rank_1.pt")
    assert shardbook.open(tmp_path / "model_world_size_2_rank_1.pt").format == "torch"
