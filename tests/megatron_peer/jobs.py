"""What the tests ask of real Megatron. Every function here runs on a rank, in the peer's environment."""

import copy
import inspect
import re
import sys
from pathlib import Path

import architectures
import cpu
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedBase, ShardedObject
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from tagging import tagged


def load(path):
    """Every tensor in the shape that Megatron reports, and the common state and objects, tagged."""
    path = Path(path)
    wanted = dist_checkpointing.load_tensors_metadata(path)
    shapes = {key: tuple(entry.global_shape) for key, entry in wanted.items()}
    objects = {
        key: copy.copy(entry)
        for key, entry in serialization.load_sharded_metadata(path).items()
        if isinstance(entry, ShardedObject) and entry.key != "common_state"
    }
    loaded = dist_checkpointing.load(
        {"__tensors__": wanted, "__objects__": objects}, path, validate_access_integrity=False
    )
    # Flattened entries come back with one axis.
    tensors = {key: loaded["__tensors__"][key].detach().reshape(shape).clone() for key, shape in shapes.items()}
    return tensors, tagged(dist_checkpointing.load_common_state_dict(path)), tagged(loaded.get("__objects__", {}))


def build_gpt(hf, tp=1, pp=1, ep=1, dtype=torch.float32, spec="local", **overrides):
    """This rank's part of the GPTModel that a Hugging Face config describes.

    `spec` is "local", "te", or a layer spec. `overrides` are fields of the config or arguments of the model.
    """
    cpu.prepare_model()
    settings = architectures.settings(hf) | {
        "vocab_size": -(-hf["vocab_size"] // tp) * tp,
        "transformer_impl": "local" if spec == "local" else "transformer_engine",
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "perform_initialization": False,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "expert_model_parallel_size": ep,
    }
    if "num_moe_experts" in settings:
        settings["moe_grouped_gemm"] = spec == "te"
        settings["expert_tensor_parallel_size"] = 1 if settings["add_bias_linear"] else tp  # Megatron's own limit
    settings |= overrides
    config = _transformer_config(settings)
    parallel_state.initialize_model_parallel(
        tp, pp, expert_model_parallel_size=ep, expert_tensor_parallel_size=config.expert_tensor_parallel_size
    )
    if spec == "local":
        _complete_the_local_spec(config)
    if isinstance(spec, str):
        engine = spec == "te"
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, engine, config.normalization)
        if settings.get("mtp_num_layers"):
            settings["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, engine)
    model = GPTModel(
        config,
        spec,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        **_accepted_by(GPTModel, settings),
    )
    return model.to(dtype).eval()


def _accepted_by(kind, settings):
    return {name: settings[name] for name in settings.keys() & inspect.signature(kind).parameters.keys()}


def _transformer_config(settings):
    kind = MLATransformerConfig if settings.get("multi_latent_attention") else TransformerConfig
    fields = _accepted_by(kind, settings)
    config = kind(**fields)
    for name in settings.keys() - fields.keys() - _accepted_by(GPTModel, settings).keys():
        setattr(config, name, settings[name])  # GPTModel's YaRN and NeMo's Falcon read attributes that are no fields
    return config


class _LatentAttention(DotProductAttention):
    def __init__(self, *args, k_channels=None, v_channels=None, **kwargs):
        super().__init__(*args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition


class _ZeroCenteredNorm(torch.nn.LayerNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)

    def forward(self, x):
        return torch.nn.functional.layer_norm(x, self.normalized_shape, self.weight + 1, self.bias, self.eps)


def _complete_the_local_spec(config):
    """Its attention refuses the widths that MLA passes, and it needs Apex for a zero-centred norm. No key changes."""
    chooser = sys.modules.get("megatron.core.models.backends", gpt_layer_specs)  # 0.12 has no backends
    if config.multi_latent_attention:
        chooser.DotProductAttention = _LatentAttention
    if config.layernorm_zero_centered_gamma:
        chooser.LNImpl = gpt_layer_specs.LNImpl = _ZeroCenteredNorm


def sharded_state_dict(model, prefix=""):
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    return model.sharded_state_dict(prefix, metadata=metadata)


def load_weights(model, path, prefix=""):
    """Load as training does, so that a missing weight or `_extra_state` fails. So does a weight that is left over."""
    wanted = sharded_state_dict(model, prefix)
    keys = [None] * dist.get_world_size()
    dist.all_gather_object(keys, {entry.key for entry in nested_values(wanted) if isinstance(entry, ShardedBase)})
    places = {_either_spec(key) for key in set().union(*keys)}
    stored = [key for key in dist_checkpointing.load_tensors_metadata(path) if "optimizer." not in key]
    if left_over := sorted(key for key in stored if _either_spec(key) not in places):
        raise ValueError(f"The model has no place for {left_over}")
    loaded = dist_checkpointing.load({"model": wanted}, path)["model"]
    model.load_state_dict({key.removeprefix(prefix): value for key, value in loaded.items()}, strict=True)


def _either_spec(key):
    """One name for a norm that one layer spec fuses into the next linear layer and the other does not."""
    key = key.replace(".mlp.linear_fc1.layer_norm_", ".pre_mlp_layernorm.")
    return re.sub(r"\.linear_(q|kv)_up_proj\.layer_norm_", r".\1_layernorm.", key)


@torch.no_grad()
def forward(model, input_ids):
    """Run this rank's pipeline stage. The last one's result is the logits."""
    batch, length = input_ids.shape
    if not parallel_state.is_pipeline_first_stage():
        hidden = torch.empty(length, batch, model.config.hidden_size)
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    future = torch.ones(1, 1, length, length).triu(1).bool()
    out = model.eval()(input_ids, torch.arange(length).expand(batch, length), future).contiguous()
    if not parallel_state.is_pipeline_last_stage():
        dist.send(out, parallel_state.get_pipeline_model_parallel_next_rank())
    return out


def logits(path, hf, input_ids, prefix, options):
    model = build_gpt(hf, **options)
    load_weights(model, path, prefix)
    return forward(model, input_ids)[..., : hf["vocab_size"]].clone()


def resume_optimizer(path, hf, tp, lr, sharding_type=None, make_state=True):
    """Resume a bfloat16 GPTModel and its DistributedOptimizer as Megatron-LM does.

    Returns Adam's step counts, and for each parameter of which this rank holds state: the flat range within
    the rank's own parameter, and the master weights and moments in that range.
    """
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    cpu.prepare_optimizer()
    model = build_gpt(hf, tp, dtype=torch.bfloat16)
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    wrapped = DistributedDataParallel(model.config, ddp_config, model)
    config = OptimizerConfig(lr=lr, min_lr=0.0, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(config, [wrapped])
    (inner,) = optimizer.chained_optimizers
    if make_state:  # torch's Adam, unlike Transformer Engine's, has no step until then
        inner._init_optimizer_states_with_dummy_values()

    weights = sharded_state_dict(model)
    metadata = dist_checkpointing.load_content_metadata(path) or {}
    if sharding_type:
        metadata["distrib_optim_sharding_type"] = sharding_type
    wanted = {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, is_loading=True, metadata=metadata)}
    loaded = dist_checkpointing.load(wanted, path)
    model.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["optimizer"])

    held = {}
    for name, parameter in model.named_parameters():
        if parameter in inner.model_param_gbuf_map:
            span = inner._get_model_param_range_map(parameter)["param"]
            state = inner._get_main_param_and_optimizer_states(parameter)
            held[name] = (span.start, span.end), {kind: value.detach().clone() for kind, value in state.items()}
    return {float(state["step"]) for state in inner.optimizer.state.values()}, held
