"""Lightning's ModelCheckpoint, in the folders of the default logger."""

from functools import partial

import lightning
import tiny
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from lightning.pytorch.strategies import deepspeed as deepspeed_strategy
from torch.distributed.fsdp import fully_shard

WRITER = ["lightning"]


class Module(lightning.LightningModule):
    def __init__(self, lr=1e-2):
        super().__init__()
        self.save_hyperparameters()
        self.model = tiny.Bigram()

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        # Lowest at step 4, so that the best save is neither the oldest nor the newest.
        self.log("score", abs(self.global_step - 3.0))
        return self.model(batch, batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


def fit(name, strategy="auto", devices=1, **options):
    options = {"monitor": "score", "save_top_k": -1, "save_last": True, "every_n_train_steps": tiny.EVERY} | options
    trainer = lightning.Trainer(
        default_root_dir=name,
        accelerator="cpu",
        strategy=strategy,
        devices=devices,
        max_steps=tiny.STEPS,
        callbacks=ModelCheckpoint(**options),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(tiny.TOKENS, batch_size=2))


def deepspeed(name, stage, **options):
    # Lightning refuses DeepSpeed without CUDA, but DeepSpeed itself does not.
    DeepSpeedStrategy.setup_environment = DDPStrategy.setup_environment
    deepspeed_strategy._validate_device_index_selection = lambda devices: None
    devices = [torch.device("cpu", rank) for rank in range(2)]  # DeepSpeed wants an index
    strategy = DeepSpeedStrategy(
        config=tiny.zero(stage), parallel_devices=devices, cluster_environment=LightningEnvironment()
    )
    fit(name, strategy, devices=2, **options)


def best_two(name):
    deepspeed(name, stage=3, dirpath=f"{name}/checkpoints", save_last=False, save_top_k=2)


def model_parallel(name):
    fit(name, ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1), devices=2, save_last="link")


SCORE = "The monitored score is scripted to be lowest at step 4."
PLAIN = {"imitated": [SCORE]}
ZERO = {"imitated": [SCORE, "DeepSpeedStrategy's two checks for CUDA devices are skipped."], "with": ["deepspeed"]}
SAMPLES = {
    "lightning": (0, fit, {"holds": "Every save, and last.ckpt as a copy", **PLAIN}),
    "lightning_weights_only": (0, partial(fit, save_weights_only=True), {"holds": "save_weights_only=True", **PLAIN}),
    "lightning_zero2": (2, partial(deepspeed, stage=2), {"holds": "ZeRO-2, and last.ckpt as a copy", **ZERO}),
    "lightning_zero3": (2, best_two, {"holds": "ZeRO-3, the best two, in a dirpath recorded as absolute", **ZERO}),
    "lightning_sharded": (2, model_parallel, {"holds": "ModelParallelStrategy, and last.ckpt as a link", **PLAIN}),
}
