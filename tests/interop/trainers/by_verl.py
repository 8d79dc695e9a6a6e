"""verl's FSDPCheckpointManager, called by the saving code of its PPO and SFT trainers, without a Ray cluster."""

from types import SimpleNamespace

import tiny
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils.checkpoint import CheckpointHandler
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

WRITER = ["verl", "transformers"]


class Worker(FSDPCheckpointManager):
    """Stands in for a worker group and for an engine, which both hand a save on to the manager."""

    def __init__(self, *more_contents):
        model = fully_shard(tiny.llama())
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
        contents = {"save_contents": ["model", "optimizer", "extra", *more_contents]}
        super().__init__(model, optimizer, scheduler, tiny.tokenizer(), checkpoint_config=contents)

    def step(self, batch):
        self.optimizer.zero_grad()
        self.model(batch, labels=batch).loss.backward()
        self.optimizer.step()
        self.lr_scheduler.step()

    def is_mp_src_rank_with_outputs(self):
        return True

    def get_data_parallel_rank(self):
        return dist.get_rank()


def saves(loader, *workers):
    for step, batch in enumerate(loader, 1):
        for worker in workers:
            worker.step(batch)
        if step % tiny.EVERY == 0:
            yield step


def ppo(name):
    actor, critic, loader = Worker(), Worker(), StatefulDataLoader(tiny.TOKENS, batch_size=2)
    keep = {"max_actor_ckpt_to_keep": 2, "max_critic_ckpt_to_keep": 1}
    config = {
        "trainer": {"default_local_dir": name, "default_hdfs_dir": None, **keep},
        "actor_rollout_ref": {"actor": {"checkpoint": {}}},
    }
    driver = SimpleNamespace(config=OmegaConf.create(config), train_dataloader=loader, use_critic=True)
    driver.actor_rollout_wg, driver.critic_wg = actor, critic
    for step in saves(loader, actor, critic):
        driver.global_steps = step
        RayPPOTrainer._save_checkpoint(driver)


def sft(name):
    engine, loader = Worker("hf_model"), StatefulDataLoader(tiny.TOKENS, batch_size=2)
    handler = CheckpointHandler(engine, loader, default_local_dir=name, max_ckpt_to_keep=2)
    for step in saves(loader, engine):
        handler.save_checkpoint(step)


LOOP = "The training loop and the workers are stand-ins, and the model is sharded by FSDP2."
SAMPLES = {
    "verl": (
        2,
        ppo,
        {
            "holds": "PPO, keeping two actors and one critic, which leaves only data.pt of the first save",
            "imitated": [LOOP, "The critic is a language model. Both ranks run RayPPOTrainer._save_checkpoint."],
        },
    ),
    "verl_sft": (1, sft, {"holds": "SFT with hf_model, keeping two saves", "imitated": [LOOP]}),
}
