"""The GPTModel that judges our tables must accept what Megatron wrote, and notice what is wrong."""

import json

import pytest
import torch
from safetensors.torch import load_file

from corpus import case, cases
from real_megatron import PeerError, gpt_logits, megatron

LOCAL, ENGINE = case("models", "deepseek_v3_mlm_local_tp2"), case("models", "deepseek_v3_mlm_te_mtp")


def about(folder):
    return json.loads((folder / "about.json").read_text())


def error_of(folder, spec, checkpoint=None, **fields):
    """How far the judge's logits are from those of the run that wrote a case."""
    config = json.loads((folder / "hf_config.json").read_text()) | fields
    reference = load_file(folder / "logits.safetensors")
    found = gpt_logits(checkpoint or folder / about(folder)["iteration_dir"], config, reference["input_ids"], spec)
    return (found - reference["logits"]).abs().max()


def save_changed(target, change):
    """Save a model's own checkpoint again, after `change` has had the sharded state dict."""

    def job(source, config, target):
        import queue

        import jobs
        from megatron.core import dist_checkpointing
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        filesystem_async._results_queue = queue.Queue()
        model = jobs.build_gpt(config, spec="te").requires_grad_(False)
        jobs.load_weights(model, source)
        state = jobs.sharded_state_dict(model)
        change(state)
        dist_checkpointing.save(state, target)

    config = json.loads((ENGINE / "hf_config.json").read_text())
    megatron(spec="te").run(job, 1, str(ENGINE / about(ENGINE)["iteration_dir"]), config, str(target))
    return target


@pytest.mark.parametrize("folder", cases("models", "*_mlm_*"), ids=lambda folder: folder.name)
def test_it_gives_the_logits_of_a_real_run(folder):
    assert error_of(folder, "local" if about(folder)["layer_spec"] == "local" else "te") < 1e-5


def test_swapped_rows_change_the_logits(tmp_path):
    def swap_gate_and_up(state):
        weight = state["decoder.layers.1.mlp.experts.linear_fc1.weight0"].data
        weight.copy_(torch.cat(weight.chunk(2)[::-1]))

    assert error_of(ENGINE, "te", save_changed(tmp_path, swap_gate_and_up)) > 1e-2


def test_a_missing_extra_state_fails(tmp_path):
    save_changed(tmp_path, lambda state: state.pop("decoder.final_layernorm._extra_state"))
    with pytest.raises(PeerError, match=r"decoder\.final_layernorm\._extra_state"):
        error_of(ENGINE, "te", tmp_path)


def test_the_keys_of_the_other_layer_spec_fail():
    with pytest.raises(PeerError, match="layer_norm_weight"):
        error_of(LOCAL, "te")


def test_a_weight_with_no_place_fails():
    with pytest.raises(PeerError, match=r"no place for \['mtp\."):
        error_of(ENGINE, "te", num_nextn_predict_layers=0)
