"""The state dicts of a real GPTModel's ranks, against our merging and our splitting."""

import io
import json
import tarfile
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file

import schedule_table
import shardbook
from corpus import case
from rank_layouts import assert_same
from real_megatron import megatron

SOURCE = case("nemo", "gpt_nemo2")


def state_dict_of_rank(path, config):
    import jobs
    import torch
    from megatron.core import dist_checkpointing, parallel_state

    model = jobs.build_gpt(config, tp=2, pp=2, dtype=torch.bfloat16)
    loaded = dist_checkpointing.load({"model": jobs.sharded_state_dict(model, "module.")}, path)["model"]
    model.load_state_dict({key.removeprefix("module."): value for key, value in loaded.items()})
    place = parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_pipeline_model_parallel_rank()
    return place, dict(model.state_dict())


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / "hf"
    shardbook.convert(SOURCE / "checkpoint", folder, to="hf")
    return json.loads((folder / "config.json").read_text())


@pytest.fixture(scope="module")
def states(config):
    return dict(megatron().run(state_dict_of_rank, 4, str(SOURCE / "checkpoint" / "weights"), config))


def test_real_ranks_merge_into_the_source_model(states, config, tmp_path):
    args = Namespace(swiglu=True, untie_embeddings_and_output_weights=True, pipeline_model_parallel_size=2)
    for (tp, pp), state in states.items():
        (folder := tmp_path / "release" / f"mp_rank_{tp:02d}_{pp:03d}").mkdir(parents=True)
        torch.save({"args": args, "checkpoint_version": 3.0, "model": state}, folder / "model_optim_rng.pt")
    (tmp_path / "config.json").write_text(json.dumps(config))
    shardbook.convert(tmp_path / "release", tmp_path / "hf", to="hf", config=tmp_path / "config.json")
    assert_same(load_file(tmp_path / "hf" / "model.safetensors"), load_file(SOURCE / "hf_weights.safetensors"))


def test_our_rank_files_hold_what_real_ranks_hold(states, tmp_path):
    def transformer_engine_name(name):
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        return "model." + name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")

    shardbook.convert(SOURCE / "checkpoint", tmp_path / "x.nemo", to="nemo", tp=2, pp=2)
    with tarfile.open(tmp_path / "x.nemo") as archive:
        for (tp, pp), state in states.items():
            member = archive.extractfile(f"./tp_rank_{tp:02d}_pp_rank_{pp:03d}/model_weights.ckpt")
            ours = {name: value for name, value in torch.load(io.BytesIO(member.read())).items() if value is not None}
            assert_same(
                ours, {transformer_engine_name(name): value for name, value in state.items() if value is not None}
            )


def test_the_schedule_that_the_guide_translates():
    def rates(settings, batch, steps, start=0):
        import torch
        from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

        optimizer = torch.optim.SGD([torch.zeros(1)])
        decay = {"start_wd": 0, "end_wd": 0, "wd_incr_steps": 1, "wd_incr_style": "constant"}
        scheduler, found = OptimizerParamScheduler(optimizer, init_lr=0.0, **settings, **decay), []
        scheduler.step(start * batch)
        for _ in range(start, steps):
            found.append(optimizer.param_groups[0]["lr"])
            scheduler.step(batch)
        return found

    for start in (0, schedule_table.MIDDLE):
        (found,) = megatron().run(
            rates, 1, schedule_table.MEGATRON, schedule_table.BATCH, len(schedule_table.RATES), start
        )
        assert found == pytest.approx(schedule_table.RATES[start:], abs=1e-6)
