"""NeMo 1's own MegatronGPTModel on CPU ranks. Every function here runs on a rank, in the peer's environment."""

import importlib.util
import os
import sys

import cpu
import placeholders
import torch
import torch.distributed as dist

#: NeMo imports these for logging, data, other kinds of model and GPU kernels.
UNUSED = """
    braceexpand causal_conv1d dateutil fftconv fiddle flashfftconv h5py matplotlib onnx onnxruntime
    pandas sklearn tiktoken transformer_engine webdataset wget
"""
#: Their ``__init__`` files only import every other model and data set that NeMo has, speech included.
CATALOGUES = ("nlp", "nlp.data", "nlp.models", "nlp.models.language_modeling")


def _import_nemo():
    os.environ.update(HF_HUB_OFFLINE="1", NVIDIA_PYTORCH_VERSION="25.03")  # NeMo fails outside NVIDIA's container
    import lightning.pytorch  # noqa: F401  these look for their optional packages before there are placeholders
    import transformers.modeling_utils  # noqa: F401

    sys.meta_path.append(placeholders.Finder("nemo", UNUSED.split()))
    for name in CATALOGUES:
        spec = importlib.util.find_spec(f"nemo.collections.{name}")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    from nemo.collections.nlp.models.language_modeling.megatron_gpt_model import MegatronGPTModel

    return MegatronGPTModel


MegatronGPTModel = _import_nemo()


def _without_apex():
    """NeMo insists on Apex, and on this path takes one function from it, of which Megatron has a copy."""
    from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes as set_defaults

    sys.modules["nemo.collections.nlp.parts.nlp_overrides"].HAVE_APEX = True
    setattr(
        sys.modules["nemo.collections.nlp.modules.common.megatron.build_model"], set_defaults.__name__, set_defaults
    )


def _restore(path, changes, kind=MegatronGPTModel):
    from lightning.pytorch import Trainer
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from nemo.collections.nlp.parts.nlp_overrides import NLPDDPStrategy, NLPSaveRestoreConnector
    from omegaconf import OmegaConf

    _without_apex()
    cpu.prepare_model()
    torch.cuda.set_device = lambda *args: None
    torch.cuda.get_rng_state = lambda *args, **kwargs: torch.zeros(16, dtype=torch.uint8)
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    # As under torchrun, Lightning starts no processes. It takes the group that is there, and so opens no port.
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    strategy = NLPDDPStrategy(cluster_environment=TorchElasticEnvironment())
    trainer = Trainer(accelerator="cpu", devices=int(ranks), strategy=strategy, logger=False)
    options = {"trainer": trainer, "save_restore_connector": NLPSaveRestoreConnector()}
    if changes:
        config = OmegaConf.to_container(MegatronGPTModel.restore_from(path, return_config=True, **options)) | changes
        options["override_config_path"] = OmegaConf.create({k: v for k, v in config.items() if v is not None})
    model = kind.restore_from(path, **options)
    strategy.setup_environment()
    return model.eval()


def token_ids(path, text):
    return _restore(path, {}).tokenizer.text_to_ids(text)


@torch.no_grad()
def logits(path, input_ids, changes):
    """The last stage's result is the logits. `changes` edit the config first, and a None removes its field."""
    return _forward(_restore(path, changes), input_ids)


@torch.no_grad()
def train_lora(path, target, input_ids):
    """As `logits`, with random LoRA factors on every kind of linear layer, which NeMo saves at `target`."""
    from nemo.collections.nlp.parts.mixins.nlp_adapter_mixins import NLPAdapterModelMixin
    from nemo.collections.nlp.parts.peft_config import LoraPEFTConfig

    class WithAdapters(NLPAdapterModelMixin, MegatronGPTModel):
        """MegatronGPTSFTModel has these two bases, and adds data sets and metrics."""

        def __init__(self, cfg, trainer):
            super().__init__(cfg, trainer=trainer)

    tuning = {"adapter_dim": 2, "alpha": 5, "adapter_dropout": 0.0, "target_modules": ["all"], "weight_tying": False}
    changes = {"peft": {"peft_scheme": "lora", "lora_tuning": tuning}, "use_cpu_initialization": True}
    changes["megatron_amp_O2"] = False
    model = _restore(path, changes, WithAdapters)
    model.add_adapter(LoraPEFTConfig(model.cfg))
    torch.manual_seed(dist.get_rank())
    for name, each in model.named_parameters():
        if ".adapter_layer." in name:
            each.copy_(torch.randn(each.shape) * 0.3)
    model.setup_complete = True  # from now on, its state dict has the adapter alone
    model.save_to(str(target))
    for layer in model.model.decoder.layers:  # NeMo's attention with adapters has megatron-core 0.11's arguments
        layer.self_attention.register_forward_pre_hook(
            lambda _, args, given: (args, {name: each for name, each in given.items() if name != "inference_context"}),
            with_kwargs=True,
        )
    return _forward(model.eval(), input_ids)


def _forward(model, input_ids):
    from megatron.core import parallel_state, tensor_parallel

    batch, length = input_ids.shape
    if not parallel_state.is_pipeline_first_stage():
        hidden = torch.empty(length, batch, model.cfg.hidden_size)
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.model.set_input_tensor(hidden)
    future = torch.ones(1, 1, length, length).triu(1).bool()
    out = model(input_ids, torch.arange(length).expand(batch, length), future, None).contiguous()
    if parallel_state.is_pipeline_last_stage():
        return tensor_parallel.gather_from_tensor_model_parallel_region(out)
    dist.send(out, parallel_state.get_pipeline_model_parallel_next_rank())
