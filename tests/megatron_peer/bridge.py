"""What the tests ask of real Megatron-Bridge. Every function here runs on a rank, in the peer's environment."""

import os
import queue
import sys
import types
import typing
import zlib

import cpu
import jobs
import placeholders
import torch
import typing_extensions
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.moe import moe_utils

#: Bridge imports these for logging, data, other kinds of model and GPU kernels.
UNUSED = """
    PIL accelerate comet_ml datasets diffusers einops fla flashinfer hydra megatron.energon mistral_common mlflow
    modelopt nvidia_resiliency_ext open_clip peft qwen_vl_utils requests six tensorboard timm torchvision
    transformer_engine transformer_engine_torch triton wandb webdataset
"""
#: Set to False for a forward pass, which computes the same without them.
GPU_ONLY = """
    apply_rope_fusion bf16 cross_entropy_loss_fusion fp16 gradient_accumulation_fusion masked_softmax_fusion
    moe_permute_fusion moe_shared_expert_overlap
"""


def _import_bridge():
    import transformers.modeling_utils  # noqa: F401  it must look for its optional packages before there are placeholders

    typing.override = typing_extensions.override  # Bridge is written for Python 3.12
    placeholders.add("torch.utils.tensorboard", "torch.utils.tensorboard.writer")
    sys.meta_path.append(placeholders.Finder("megatron.bridge", UNUSED.split()))
    import megatron.bridge.training.model_load_save

    return megatron.bridge.AutoBridge


AutoBridge = _import_bridge()


def _prepare(tp=1, ep=1):
    cpu.prepare_model()
    torch.cuda.set_device = torch.cuda.empty_cache = lambda *args: None
    torch.cuda.get_device_properties = lambda *args: types.SimpleNamespace(major=9, minor=0)
    torch.cuda.get_rng_state = lambda *args, **kwargs: torch.zeros(16, dtype=torch.uint8)
    filesystem_async._results_queue = queue.Queue()  # a synchronous save needs no manager process
    # Bridge's defaults ask for fused kernels. They must pass validation to be saved, and are never called.
    layers._grad_accum_fusion_available = True
    for module in (moe_utils, rope_utils):
        for name, value in list(vars(module).items()):
            if name.startswith(("fused_permute", "fused_unpermute", "fused_sort", "fused_apply_rotary")) and not value:
                setattr(module, name, NotImplemented)
    rank, ranks = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, CUDA_DEVICE_MAX_CONNECTIONS="1")
    parallel_state.initialize_model_parallel(tp, expert_model_parallel_size=ep)


def import_model(source, target):
    """Convert a Hugging Face folder with Bridge's own mappings, and save it with Bridge's own code."""
    _prepare()
    os.chdir(os.path.dirname(source))  # Bridge records the paths that it is given
    bridge = AutoBridge.from_hf_pretrained(os.path.basename(source))
    provider = bridge.to_megatron_provider(load_weights=True)
    provider.finalize()
    model = provider.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)
    bridge.save_megatron_model(model, os.path.relpath(target))


def export_model(path, source, target):
    """What `export_ckpt` does, in our process group. The Hugging Face folder `source` gives the config and names."""
    _prepare()
    bridge = AutoBridge.from_hf_pretrained(source)
    bridge.save_hf_pretrained(bridge.load_megatron_model(path, wrap_with_ddp=False), target, show_progress=False)


def logits_by_run_config(folder, input_ids):
    """Load an iteration's folder as `load_megatron_model` does, which builds the model from its run_config.yaml."""
    from megatron.bridge.training.model_load_save import load_megatron_model

    _prepare()
    (model,) = load_megatron_model(folder, use_cpu_init=True, mp_overrides=dict.fromkeys(GPU_ONLY.split(), False))
    return jobs.forward(model.eval(), input_ids).clone()


def logits(path, source, input_ids, tp, ep):
    """Load `path` into the float32 model that Bridge builds for the config in the Hugging Face folder `source`."""
    provider, model = _loaded(path, source, tp, ep)
    return jobs.forward(model, input_ids)[..., : provider.vocab_size].clone()


def _loaded(path, source, tp, ep):
    _prepare(tp, ep)
    provider = AutoBridge.from_hf_pretrained(source).to_megatron_provider(load_weights=False)
    settings = dict.fromkeys(GPU_ONLY.split(), False)
    settings |= dict.fromkeys(["params_dtype", "pipeline_dtype", "autocast_dtype"], torch.float32)
    settings |= {"tensor_model_parallel_size": tp, "expert_model_parallel_size": ep, "parallel_output": False}
    for name, value in settings.items():
        setattr(provider, name, value)
    provider.finalize()
    (model,) = provider.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)
    jobs.load_weights(model, path)
    return provider, model


def train_lora(path, source, target, input_ids, tp, ep, kind, options):
    """As `logits`, with random LoRA factors, which are saved at `target`. Returns the logits and Bridge's record."""
    from megatron.bridge.peft.canonical_lora import CanonicalLoRA
    from megatron.bridge.peft.lora import LoRA
    from megatron.bridge.training.checkpointing import apply_peft_adapter_filter_to_state_dict
    from megatron.core import dist_checkpointing

    provider, model = _loaded(path, source, tp, ep)
    lora = {"LoRA": LoRA, "CanonicalLoRA": CanonicalLoRA}[kind](**options)
    (model,) = lora([model], training=True)
    lora.set_params_to_save([model])
    for name, each in model.named_parameters():
        if ".adapter." in name:
            is_shared = ".experts." in name and options.get("share_expert_adapters", True)
            torch.manual_seed(zlib.crc32(name.encode()) + (0 if is_shared else torch.distributed.get_rank()))
            each.data.copy_(torch.randn(each.shape) * 0.3)
            if not is_shared and ".experts." not in name and ep > 1:  # these ranks are replicas
                torch.distributed.broadcast(each.data, 0)
    state = apply_peft_adapter_filter_to_state_dict({"model": jobs.sharded_state_dict(model)}, lora)
    os.makedirs(target, exist_ok=True)
    os.chdir(target)  # the index records the path that it is given
    dist_checkpointing.save(state, ".")
    fields = {name: value for name, value in vars(lora).items() if isinstance(value, int | float | str | list)}
    record = {"_target_": f"{type(lora).__module__}.{kind}", **fields}
    return jobs.forward(model.eval(), input_ids)[..., : provider.vocab_size].clone(), record
