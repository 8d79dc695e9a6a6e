"""Runs under real NeMo: the model of the sample checkpoints, and what NeMo and Lightning make of each file given."""

import json
import sys
from pathlib import Path

import lightning
import torch
from nemo.core import ModelPT
from nemo.core.optim.lr_scheduler import prepare_lr_scheduler
from omegaconf import OmegaConf
from torch import nn


class TinyLM(ModelPT):
    def __init__(self, cfg, trainer=None):
        super().__init__(cfg, trainer)
        self.embed = nn.Embedding(cfg.vocab_size, cfg.hidden_size)
        self.conv = nn.Conv1d(cfg.hidden_size, cfg.hidden_size, 3)
        self.norm = nn.BatchNorm1d(cfg.hidden_size)
        self.head = nn.Linear(cfg.hidden_size, cfg.vocab_size)
        self.files = {
            field: Path(self.register_artifact(f"tokenizer.{field}", path)).read_bytes()
            for field, path in cfg.get("tokenizer", {}).items()
            if field in ("model", "vocab_file") and path
        }

    def training_step(self, *_):
        tokens = torch.arange(24).view(2, 12)
        return self.head(self.norm(self.conv(self.embed(tokens).mT)).mT).square().mean()

    def setup_training_data(self, config):
        pass

    def setup_validation_data(self, config):
        pass

    @classmethod
    def list_available_models(cls):
        return []


def described(model):
    return {"weights": model.state_dict(), "files": model.files, "config": OmegaConf.to_container(model.cfg)}


def restore(path):
    return described(TinyLM.restore_from(path, map_location="cpu"))


def resume(path):
    """Two more steps, with a learning rate that is not yet zero."""
    config = torch.load(path, weights_only=False)["hyper_parameters"]["cfg"]
    config.optim.sched.max_steps, config.tokenizer.model = 8, None
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(max_steps=8, accelerator="cpu", **quiet)
    model = TinyLM(config, trainer)
    trainer.fit(model, torch.utils.data.DataLoader(range(100)), ckpt_path=path)
    return {"weights": model.state_dict(), "optimizer": trainer.optimizers[0].state_dict()["state"]}


def load_from_checkpoint(path):
    return described(TinyLM.load_from_checkpoint(path))


def read_without_class(path):
    config = OmegaConf.to_container(ModelPT.restore_from(path, return_config=True))
    return {"config": config, "weights": ModelPT.extract_state_dict_from(path, f"{path}.extracted")}


def schedule(settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=settings.pop("peak"))
    steps, rates = settings.pop("steps"), []
    scheduler = prepare_lr_scheduler(optimizer, {"name": "CosineAnnealing", **settings})["scheduler"]
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    return rates


def attempt(action, argument):
    try:
        return globals()[action](argument)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main():
    """Takes a JSON object of ``name: [action, argument]``, and the file in which to save the results by name."""
    torch.save({name: attempt(*job) for name, job in json.loads(sys.argv[1]).items()}, sys.argv[2])
