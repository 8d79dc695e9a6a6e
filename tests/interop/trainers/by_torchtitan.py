"""torchtitan's CheckpointManager, with its own optimizer and scheduler containers."""

from functools import partial
from types import SimpleNamespace

import tiny
import torch
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import LRSchedulersContainer
from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer

WRITER = ["torchtitan"]


class State(SimpleNamespace):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def build(name, manager=CheckpointManager, adapter=None, **options):
    model = fully_shard(tiny.Bigram())
    optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-2)]).build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=1).build(optimizers=optimizers, training_steps=tiny.STEPS)
    loader = State(**{f"dp_rank_{torch.distributed.get_rank()}": b"position"})
    return manager.Config(interval=tiny.EVERY, **options).build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=None,
        extra_states={"train_state": State(step=0, ntokens_seen=0), "dataloader": loader},
        sd_adapter=adapter,
        base_folder=name,
    )


def train(name, **options):
    manager = build(name, **options)
    states = manager.states
    for step in range(1, tiny.STEPS + 1):
        states["optimizer"].zero_grad()
        states["model"].model[0](tiny.TOKENS, tiny.TOKENS)["loss"].backward()
        states["optimizer"].step()
        states["lr_scheduler"].step()
        states["train_state"].load_state_dict({"step": step, "ntokens_seen": step * tiny.TOKENS.numel()})
        manager.save(step, last_step=step == tiny.STEPS)
    manager.close()


def to_hf(state):
    return {name.replace("tok_embeddings", "model.embed_tokens"): value for name, value in state.items()}


LOOP = "The model, the training loop, and the train_state and dataloader objects stand in for torchtitan's."
ADAPTER = "The adapter that gives the tensors their Hugging Face names is a stand-in."
SAMPLES = {
    "torchtitan": (2, train, {"holds": "The defaults: the last step is the model only", "imitated": [LOOP]}),
    "torchtitan_hf": (
        2,
        partial(train, last_save_in_hf=True, adapter=SimpleNamespace(to_hf=to_hf, fqn_to_index_mapping=None)),
        {"holds": "last_save_in_hf=True", "imitated": [LOOP, ADAPTER]},
    ),
}
