"""Megatron-Bridge's save_checkpoint, with a real GPTModel, optimizer and scheduler on one CPU rank."""

import importlib.abc
import importlib.machinery
import sys
import typing
from functools import partial
from pathlib import Path
from types import ModuleType

import tiny
import torch
import transformers.modeling_utils  # noqa: F401  (looks for its optional packages before they are faked)
import typing_extensions

sys.path.append(str(Path(__file__).resolve().parents[2] / "megatron_peer"))
import cpu


class Anything(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return Anything(name, (), {"__init__": lambda *args, **kwargs: None})


class Absent(ModuleType, importlib.abc.Loader):
    """Bridge imports GPU libraries and loggers that a save never uses. This answers for those that are missing."""

    def __getattr__(self, name):
        return Anything.__getattr__(self, name)

    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("megatron.bridge"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


cpu.prepare()
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

typing.override = typing_extensions.override  # Bridge expects Python 3.12
for logger in ("torch.utils.tensorboard", "torch.utils.tensorboard.writer"):
    sys.modules[logger] = Absent(logger)
sys.meta_path.append(Absent("finder"))
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.training import config
from megatron.bridge.training.checkpointing import save_checkpoint
from megatron.bridge.training.optim import setup_optimizer
from megatron.bridge.training.state import GlobalState

WRITER = ["megatron-bridge", "megatron-core"]


def configure(name, **options):
    sizes = {"num_layers": 1, "hidden_size": 8, "ffn_hidden_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    unfused = dict.fromkeys(["gradient_accumulation_fusion", "apply_rope_fusion", "masked_softmax_fusion"], False)
    model = GPTModelProvider(**sizes, **unfused, seq_length=4, add_bias_linear=False, use_cpu_initialization=True)
    model.finalize()
    scheduler = config.SchedulerConfig(lr_decay_style="constant", start_weight_decay=0.1, end_weight_decay=0.1)
    scheduler.lr_warmup_steps, scheduler.lr_decay_steps, scheduler.wd_incr_steps = 0, 12, 12
    return config.ConfigContainer(
        model=model,
        train=config.TrainingConfig(train_iters=tiny.STEPS, global_batch_size=2, micro_batch_size=2),
        optimizer=config.OptimizerConfig(lr=1e-2, min_lr=0.0, use_distributed_optimizer=True),
        ddp=config.DistributedDataParallelConfig(use_distributed_optimizer=True),
        scheduler=scheduler,
        dataset=None,
        logger=config.LoggerConfig(),
        tokenizer=None,
        checkpoint=config.CheckpointConfig(save=name, save_interval=tiny.EVERY, async_save=False, **options),
    )


def train(name, **options):
    parallel_state.initialize_model_parallel()
    cpu.prepare_model()
    cpu.prepare_optimizer()
    torch.cuda.get_rng_state = lambda: torch.zeros(16, dtype=torch.uint8)
    state = GlobalState()
    state.cfg = settings = configure(name, **options)
    gpt = GPTModel(settings.model, get_gpt_layer_local_spec(), 16, 4)
    model = [DistributedDataParallel(settings.model, settings.ddp, gpt)]
    settings.optimizer.finalize()
    optimizer, scheduler = setup_optimizer(settings.optimizer, settings.scheduler, model)
    for step in range(1, tiny.STEPS + 1):
        for parameter in gpt.parameters():
            parameter.main_grad.normal_()
        optimizer.step()
        scheduler.step(2)
        state.train_state.step, state.train_state.consumed_train_samples = step, 2 * step
        if step % tiny.EVERY == 0:
            save_checkpoint(state, model, optimizer, scheduler, 0)


IMITATED = [
    "Gradients are random, CUDA's generator state is zeros, and the layers are Megatron's local ones.",
    "The training loop is a stand-in, and the configuration has no dataset or tokenizer.",
]
SAMPLES = {
    "bridge": (1, train, {"holds": "A training run with the distributed optimizer", "imitated": IMITATED}),
    "bridge_weights_only": (
        1,
        partial(train, save_optim=False, save_rng=False),
        {"holds": "save_optim=False and save_rng=False", "imitated": IMITATED},
    ),
}
