"""Have FSDP1 and FSDP2 write the cases under tests/data/corpus/fsdp, through verl, accelerate and torchtitan.

.peers/trainers/bin/python tests/interop/trainers/make_fsdp_samples.py tests/data/corpus/fsdp [CASE ...]

Each case has the logits of the model from before it was sharded, and but for torchtitan's, its state dict.
"""

import json
import shutil
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

from make_samples import run

# isort: split
import tiny
import titan
import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import save_fsdp_model
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

SIZES = {"vocab_size": 17, "hidden_size": 8, "intermediate_size": 7, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 8}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
GROUPED = {"hidden_size": 16, "num_attention_heads": 4, "rope_theta": 100.0}
#: Apertus has no table in Shardbook. It has buffers, and parameters of one element, of which most ranks get nothing.
MODELS = {
    "apertus": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
    "deepseek_v3": {"q_lora_rank": 5, "kv_lora_rank": 4, "qk_nope_head_dim": 2, "qk_rope_head_dim": 2, "v_head_dim": 2}
    | {"first_k_dense_replace": 0, "moe_intermediate_size": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"n_group": 1, "topk_group": 1},
    "llama": GROUPED | {"rms_norm_eps": 1e-5},
    "qwen3": GROUPED | {"head_dim": 6, "tie_word_embeddings": True},
}


def randomized(model):
    for each in model.state_dict().values():
        each.copy_(torch.randn(each.shape) * 0.5)
    return model.eval()


def record(case, config, logits, state=None):
    if dist.get_rank() == 0:
        config.to_json_file(case / "hf_config.json")
        save_file({"input_ids": tiny.TOKENS, "logits": logits.contiguous()}, case / "logits.safetensors")
        if state:
            save_file({name: each.clone() for name, each in state.items()}, case / "expected.safetensors")


def source(case, kind):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | MODELS[kind]), dtype=torch.float32)
    model.config.architectures = [type(model).__name__]
    randomized(model.float())
    record(case, model.config, model(tiny.TOKENS).logits.detach(), model.state_dict())
    return model


def fsdp1(model, mesh=False):
    """With a mesh its state dict holds DTensors, and without one ShardedTensors."""
    options = {"device_mesh": init_device_mesh("cpu", (dist.get_world_size(),))} if mesh else {}
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def hsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def over_tp(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    linears = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    plan = {
        name: RowwiseParallel() if name.endswith(("o_proj", "down_proj")) else ColwiseParallel() for name in linears
    }
    parallelize_module(model, mesh["tp"], plan)
    return fully_shard(model, mesh=mesh["dp"])


def verl(case, kind, shard):
    contents = {"save_contents": ["model"]}
    manager = FSDPCheckpointManager(shard(source(case, kind)), None, None, tiny.tokenizer(), checkpoint_config=contents)
    manager.save_checkpoint(str(case / "checkpoint" / "actor"))


def accelerate(case, kind, shard, state_dict_type="SHARDED_STATE_DICT", **options):
    PartialState(cpu=True)
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=1 if shard is fsdp1 else 2, state_dict_type=state_dict_type, sync_module_states=False
    )
    ranks = SimpleNamespace(num_processes=dist.get_world_size(), process_index=dist.get_rank())
    save_fsdp_model(plugin, ranks, shard(source(case, kind)), case / "checkpoint", **options)


def torchtitan(case, kind):
    config = AutoConfig.for_model(kind, **SIZES | MODELS[kind])
    model = randomized(titan.build(config))
    record(case, config, titan.logits(model, tiny.TOKENS))
    manager = titan.manager(fully_shard(model), case, last_save_model_only=True, export_dtype="float32")
    manager.save(1, last_step=True)
    manager.close()


#: Each case's writer, number of ranks, model and further arguments.
CASES = {
    "verl_fsdp1_ws2": (verl, 2, "deepseek_v3", {"shard": partial(fsdp1, mesh=True)}),
    "verl_fsdp1_ws3": (verl, 3, "apertus", {"shard": fsdp1}),
    "verl_fsdp2_ws2": (verl, 2, "apertus", {"shard": fully_shard}),
    "verl_fsdp2_ws3": (verl, 3, "deepseek_v3", {"shard": fully_shard}),
    "verl_hsdp_2x2": (verl, 4, "apertus", {"shard": hsdp}),
    "accelerate_fsdp1_ws2": (accelerate, 2, "apertus", {"shard": fsdp1}),
    "accelerate_fsdp1_local": (accelerate, 2, "apertus", {"shard": fsdp1, "state_dict_type": "LOCAL_STATE_DICT"}),
    "accelerate_fsdp2_tp_2x2": (accelerate, 4, "llama", {"shard": over_tp, "use_dcp": False}),
    "torchtitan_llama3": (torchtitan, 2, "llama", {}),
    "torchtitan_qwen3": (torchtitan, 2, "qwen3", {}),
}

if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        write, ranks, kind, options = CASES[name]
        case = Path(sys.argv[1], name)
        shutil.rmtree(case, ignore_errors=True)
        case.mkdir(parents=True)
        if not run(ranks, partial(write, kind=kind, **options), case):
            raise SystemExit(f"Not written: {name}")
        about = {
            "writer": f"{write.__name__} {version(write.__name__)} (torch {version('torch')})",
            "ranks": ranks,
            "imitated": ["The weights are random, and a script calls the trainer's saving code on CPU ranks."],
        }
        (case / "about.json").write_text(json.dumps(about, indent=1) + "\n")
