"""The tools, on checkpoints that real DeepSpeed wrote."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardbook
from corpus import case, cases, same_bits
from shardbook import dist_checkpointing
from shardbook.errors import CheckpointError
from shardbook.training import GPT, GPTConfig

every_case = pytest.mark.parametrize("folder", cases("deepspeed", "*zero*_ws*"), ids=lambda folder: folder.name)
KINDS = ("exp_avg", "exp_avg_sq")
STAGE_1, STAGE_3 = case("deepspeed", "zero1_ws2_fp32"), case("deepspeed", "zero3_ws3_bf16_subgroups")
SMALL_GPT = case("deepspeed", "gpt_zero3")


def adamw_step(state, groups, shard):
    """One step on seeded gradients. `state` has the names that Shardbook gives."""
    parameters = {name: torch.nn.Parameter(state[name]) for group in groups for name in group["params"]}
    optimizer = torch.optim.AdamW([group | {"params": [parameters[n] for n in group["params"]]} for group in groups])
    seeded = torch.Generator().manual_seed(0)
    for name in sorted(parameters):
        parameters[name].grad = shard(torch.randn(parameters[name].shape, generator=seeded))
    for group in groups:
        for name in group["params"]:
            moments = {kind: state[f"optimizer.state.{kind}.{name}"] for kind in KINDS}
            optimizer.state[parameters[name]] = {"step": torch.tensor(float(group["step"])), **moments}
    optimizer.step()
    return {name: parameter.detach().to_local().cpu() for name, parameter in parameters.items()}


def step_from_both(path, expected, expected_groups):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh(shardbook.device().type, (dist.get_world_size(),))

    def shard(tensor):
        return distribute_tensor(tensor.clone(), mesh, [Shard(0)])

    loaded = dist_checkpointing.load({name: shard(torch.zeros_like(each)) for name, each in expected.items()}, path)
    ours = adamw_step(loaded, loaded["optimizer"]["param_groups"], shard)
    return ours, adamw_step({name: shard(each) for name, each in expected.items()}, expected_groups, shard)


@every_case
def test_an_adamw_step_on_another_world_size_equals_one_from_the_expected_files(folder, tmp_path):
    about, weights = json.loads((folder / "about.json").read_text()), load_file(folder / "expected.safetensors")
    expected, trained = {}, set()
    for key, moment in load_file(folder / "expected_optimizer.safetensors").items():
        name, _, kind = key.rpartition(".")
        expected |= {name: weights[name], f"optimizer.state.{kind}.{name}": moment}
        trained.add(name)
    settings = {"lr": 0.01, "step": about["steps"]}
    if "scheduler" in about["config"]:  # OneCycle sets the rate and the betas
        file = next((folder / "checkpoint").glob("*/*rank_0_*optim_states.pt"))
        with torch.serialization.safe_globals(stand_ins()):
            stored = torch.load(file)["optimizer_state_dict"]["base_optimizer_state"]["param_groups"][0]
        settings |= {"lr": stored["lr"], "betas": stored["betas"]}
    groups = [
        {"params": [name for name in trained if weights[name].ndim > 1], "weight_decay": 0.1, **settings},
        {"params": [name for name in trained if weights[name].ndim <= 1], "weight_decay": 0.0, **settings},
    ]

    shardbook.convert(folder / "checkpoint", tmp_path / "moved", to="torch_dist")
    world_size = {2: 3, 3: 2}[about["world_size"]]
    for ours, theirs in shardbook.launch(step_from_both, world_size, tmp_path / "moved", expected, groups):
        assert ours.keys() == trained
        assert [name for name in trained if not same_bits(ours[name], theirs[name])] == []


def stand_ins():
    """What PyTorch's own loader needs for an optimizer file."""
    return [
        (type("LossScaler", (), {}), "deepspeed.runtime.fp16.loss_scaler.LossScaler"),
        (type("Fragment", (), {}), "deepspeed.utils.tensor_fragment.fragment_address"),
        (int, "deepspeed.runtime.zero.config.ZeroStageEnum"),
    ]


@every_case
def test_consolidated_weights_include_frozen_tied_and_buffers(folder, tmp_path):
    shardbook.convert(folder / "checkpoint", tmp_path / "model.safetensors", to="safetensors", no_optimizer=True)
    written, expected = load_file(tmp_path / "model.safetensors"), load_file(folder / "expected.safetensors")
    assert written.keys() == expected.keys()
    assert [name for name in expected if not same_bits(written[name], expected[name])] == []
    report = shardbook.verify(folder / "checkpoint")
    assert report.ok and not report.unchecked


def test_pytorch_s_own_loader_reads_the_conversion(tmp_path):
    import torch.distributed.checkpoint as dcp

    shardbook.convert(STAGE_3 / "checkpoint", tmp_path / "moved", to="torch_dist")
    state = {"head.weight": torch.zeros(37, 13), "optimizer.state.exp_avg.conv.weight": torch.zeros(13, 13, 3)}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=tmp_path / "moved")
    moments = load_file(STAGE_3 / "expected_optimizer.safetensors")
    assert same_bits(state["head.weight"], load_file(STAGE_3 / "expected.safetensors")["embed.weight"])
    assert same_bits(state["optimizer.state.exp_avg.conv.weight"], moments["conv.weight.exp_avg"])
    assert shardbook.open(tmp_path / "moved").step == 3
    assert shardbook.diff(tmp_path / "moved", STAGE_3 / "checkpoint").equal


@pytest.mark.filterwarnings("ignore:.*tokenizer")
def test_transformers_gives_the_small_gpt_s_logits(tmp_path):
    transformers = pytest.importorskip("transformers")
    with pytest.raises(CheckpointError, match="--config"):
        shardbook.convert(SMALL_GPT / "checkpoint", tmp_path / "hf", to="hf")
    shardbook.convert(SMALL_GPT / "checkpoint", tmp_path / "hf", to="hf", config=SMALL_GPT / "config.json")
    model = GPT(GPTConfig(**json.loads((SMALL_GPT / "about.json").read_text())["sizes"]))
    stored = shardbook.open(SMALL_GPT / "checkpoint").tensors
    model.load_state_dict({name: stored[name].read() for name in model.state_dict()})
    theirs, report = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    tokens = torch.arange(16)[None]
    torch.testing.assert_close(theirs(tokens).logits, model(tokens), rtol=0, atol=1e-5)


def test_an_average_of_two_stages(tmp_path):
    sources = [STAGE_1, STAGE_3]
    shardbook.average([each / "checkpoint" for each in sources], tmp_path / "mean", no_optimizer=True)
    first, second = (load_file(each / "expected.safetensors")["conv.weight"].double() for each in sources)
    assert same_bits(shardbook.open(tmp_path / "mean").tensors["conv.weight"].read(), ((first + second) / 2).float())


@pytest.fixture
def run(tmp_path):
    """Steps 1 to 4, of which the last was cut off before DeepSpeed moved `latest`."""
    for step in (1, 2, 3, 4):
        shutil.copytree(STAGE_3 / "checkpoint/global_step3", tmp_path / f"global_step{step}")
    (tmp_path / "global_step4/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    (tmp_path / "latest").write_text("global_step3")
    (tmp_path / "zero_to_fp32.py").touch()
    return tmp_path


def test_latest_passes_over_a_tag_with_a_missing_rank(run):
    report = shardbook.latest(run)
    assert report.path == str(run / "global_step3")
    assert "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt" in str(report)


def test_prune_keeps_what_deepspeed_would_resume_from_and_what_we_cannot_read(run):
    shutil.copytree(run / "global_step1", run / "global_step0")
    (run / "global_step0/mp_rank_01_model_states.pt").touch()
    (run / "latest").write_text("global_step2")
    shardbook.prune(run, keep=1)
    kept = {"global_step0", "global_step2", "global_step3", "global_step4", "latest", "zero_to_fp32.py"}
    assert {path.name for path in run.iterdir()} == kept


def test_latest_orders_tags_of_any_name_by_their_step(tmp_path):
    shutil.copytree(SMALL_GPT / "checkpoint/global_step15", tmp_path / "after_warm_up")
    shutil.copytree(STAGE_3 / "checkpoint/global_step3", tmp_path / "start")
    assert shardbook.latest(tmp_path).path == str(tmp_path / "after_warm_up")
