"""A training loop for the small GPT that saves on one layout and resumes on another."""

import os
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import shardbook
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing.mapping import ShardedObject
from shardbook.errors import CheckpointError
from shardbook.training.config import GPTConfig
from shardbook.training.data import ToyLanguage
from shardbook.training.distributed_adam import DistributedAdam
from shardbook.training.gpt import GPT
from shardbook.training.layer_drop import ProgressiveLayerDrop
from shardbook.training.parallel import ParallelLayout


class Trainer:
    """Trains a :class:`GPT` on a :class:`ToyLanguage`, in one process or on all ranks of a job.

    The ranks that ``tp`` and ``pp`` leave over do data parallelism. ``batch_size`` counts samples over all ranks,
    so every layout computes the same steps, up to rounding and dropout. The constructor seeds PyTorch's random
    generators, and it and every method are collective.
    """

    def __init__(
        self,
        config: GPTConfig | None = None,
        *,
        tp: int = 1,
        pp: int = 1,
        batch_size: int = 12,
        lr: float = 3e-3,
        dtype: torch.dtype = torch.float32,
        layer_drop: ProgressiveLayerDrop | None = None,
        seed: int = 0,
    ) -> None:
        self.config = config or GPTConfig()
        self.layout = ParallelLayout.create(tp, pp)
        self.device, self.dtype, self.batch_size = shardbook.device(), dtype, batch_size
        self.model = GPT(self.config, self.layout, seed).to(self.device, dtype)
        self.optimizer = DistributedAdam(self.model, self.layout, lr)
        self.data = ToyLanguage(self.config.vocab_size, self.config.sequence_length, seed)
        self.step = self.consumed_samples = 0
        self.layer_drop = layer_drop
        if layer_drop:
            self.model.drop_layers(layer_drop)
        self._seed_dropout()

    def train(self, steps: int) -> list[float]:
        """Take ``steps`` optimizer steps and return the loss of each."""
        self.model.train()
        losses = []
        for _ in range(steps):
            if self.layer_drop:
                self.layer_drop.update_state(self.step)
            self.optimizer.zero_grad()
            losses.append(self._run_pipeline(self.consumed_samples, self.batch_size, training=True))
            self.model.sum_tied_gradients()
            self.optimizer.step()
            self.step += 1
            self.consumed_samples += self.batch_size
        return losses

    def evaluate(self, samples: int = 48) -> float:
        """Return the loss on samples that training never sees."""
        self.model.eval()
        with torch.no_grad():
            return self._run_pipeline(0, samples, training=False)

    def _run_pipeline(self, first_sample: int, samples: int, training: bool) -> float:
        """Run all micro-batches forward through the stages, then all backward (GPipe's schedule)."""
        pp, dp = self.layout.pp, self.layout.dp
        if samples < 1 or samples % dp.size:
            raise CheckpointError(f"DP{dp.size} cannot share {samples} samples; use a positive multiple of {dp.size}.")
        share = samples // dp.size
        batch = self.data.batch(first_sample + dp.rank * share, share, validation=not training)
        tokens, targets = (part.to(self.device) for part in batch)

        passes = []
        loss = torch.zeros((), device=self.device)
        for inputs, expected in zip(tokens.chunk(pp.size), targets.chunk(pp.size), strict=True):
            if not pp.is_first:
                hidden = torch.empty(*inputs.shape, self.config.hidden_size, dtype=self.dtype, device=self.device)
                inputs = pp.receive(hidden, pp.rank - 1).requires_grad_(training)
            outputs: Tensor = self.model(inputs)
            if pp.is_last:
                outputs = F.cross_entropy(outputs.flatten(0, 1).float(), expected.flatten()) * len(expected) / share
                loss += outputs.detach()
            else:
                pp.send(outputs.detach(), pp.rank + 1)
            passes.append((inputs, outputs))

        for inputs, outputs in passes if training else ():
            outputs.backward(None if pp.is_last else pp.receive(torch.empty_like(outputs), pp.rank + 1))
            if not pp.is_first:
                assert inputs.grad is not None
                pp.send(inputs.grad, pp.rank - 1)
        return dp.sum(pp.sum(loss)).item() / dp.size

    def sharded_state_dict(self) -> dict[str, Any]:
        """Describe everything that the run needs to continue. The same dict serves to save and to load."""
        tp, pp, dp = self.layout.tp, self.layout.pp, self.layout.dp
        model = self.model.sharded_state_dict()
        generators = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            generators["cuda"] = torch.cuda.get_rng_state(self.device)
        return {
            "model": model,
            "optimizer": self.optimizer.sharded_state_dict(model),
            "rng": ShardedObject("rng", generators, (pp.size, dp.size), (pp.rank, dp.rank), replica_id=tp.rank),
            "rng_grid": (pp.size, dp.size),
            "iteration": self.step,
            "data": {"seed": self.data.seed, "consumed_samples": self.consumed_samples},
            "layer_drop": self.layer_drop and self.layer_drop.state_dict(),
            "args": self.config.to_megatron_args(tp.size, pp.size),
            "content_metadata": {"distrib_optim_sharding_type": "fully_reshardable"},
        }

    def save(self, path: str | os.PathLike[str], **options: Any) -> Any:
        """Save the run. ``options`` go to ``dist_checkpointing.save``, and its result comes back."""
        return dist_checkpointing.save(self.sharded_state_dict(), path, **options)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Resume a run that :meth:`save` wrote on any layout, with its optimizer settings and layer-drop schedule."""
        common = self._read_common_state(path)
        if "rng_grid" not in common or "optimizer" not in common:
            raise CheckpointError(f"{path} is not a whole run saved by Trainer; start from it with load_weights().")
        wanted = self.sharded_state_dict()
        request = {"model": wanted["model"], "optimizer": {"param_state": wanted["optimizer"]["param_state"]}}
        if common["rng_grid"] == wanted["rng_grid"]:  # a random stream cannot be split or merged
            request["rng"] = wanted["rng"]
        state = dist_checkpointing.load(request, path)

        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.step, self.consumed_samples = state["iteration"], state["data"]["consumed_samples"]
        self.data = ToyLanguage(self.config.vocab_size, self.config.sequence_length, state["data"]["seed"])
        self._seed_dropout()
        if "rng" in state:
            torch.set_rng_state(state["rng"]["cpu"])
            if self.device.type == "cuda" and "cuda" in state["rng"]:
                torch.cuda.set_rng_state(state["rng"]["cuda"], self.device)
        if state["layer_drop"]:
            if not self.layer_drop:
                self.layer_drop = ProgressiveLayerDrop()
                self.model.drop_layers(self.layer_drop)
            self.layer_drop.load_state_dict(state["layer_drop"])

    def load_weights(self, path: str | os.PathLike[str], key_prefix: str = "") -> None:
        """Take only the weights of a checkpoint, ours or Megatron's, and start the optimizer afresh from them."""
        self._read_common_state(path)
        request = {"model": self.model.sharded_state_dict(key_prefix)}
        self.model.load_state_dict(dist_checkpointing.load(request, path)["model"])
        self.optimizer.reset()

    def _read_common_state(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Refuse another architecture: weights of the right shapes would load into it without complaint."""
        common = dist_checkpointing.load_common_state_dict(path)
        if isinstance(common.get("args"), Namespace):
            stored = asdict(GPTConfig.from_megatron_args(common["args"]))
            for name, ours in asdict(self.config).items():
                if name not in ("dropout", "sequence_length") and stored[name] != ours:
                    raise CheckpointError(
                        f"{path} holds a model with {name}={stored[name]!r}, but this one has {ours!r}; "
                        "build the trainer from GPTConfig.from_megatron_args(shardbook.open(path).common['args'])."
                    )
        return common

    def _seed_dropout(self) -> None:
        # Tensor-parallel ranks hold copies of the same activations, so they must draw the same masks.
        torch.manual_seed(hash((self.data.seed, self.step, self.layout.pp.rank, self.layout.dp.rank)))
