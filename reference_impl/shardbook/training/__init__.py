"""A small parallel GPT, its optimizer and trainer, and progressive layer dropping."""

from shardbook.training.config import GPTConfig
from shardbook.training.data import ToyLanguage
from shardbook.training.distributed_adam import DistributedAdam
from shardbook.training.gpt import GPT
from shardbook.training.layer_drop import ProgressiveLayerDrop, make_droppable
from shardbook.training.parallel import ParallelLayout
from shardbook.training.trainer import Trainer

__all__ = [
    "GPT",
    "DistributedAdam",
    "GPTConfig",
    "ParallelLayout",
    "ProgressiveLayerDrop",
    "ToyLanguage",
    "Trainer",
    "make_droppable",
]
