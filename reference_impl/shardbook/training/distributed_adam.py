"""Adam with its state flattened and cut across the data-parallel ranks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardbook.dist_checkpointing.optimizer import make_sharded_optimizer_tensor
from shardbook.errors import CheckpointError
from shardbook.training.parallel import ParallelLayout


class DistributedAdam:
    """AdamW in which each data-parallel rank keeps and updates one slice of the state.

    A rank's parameters are flattened, joined, and cut into DP equal slices with no regard to where one parameter
    ends. ``state`` holds this rank's slice of the float32 master weights (``"param"``) and of both moments.
    Weight decay applies to matrices only. A parameter without a gradient has a gradient of zero, as in ZeRO.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: ParallelLayout | None = None,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.dp = (layout or ParallelLayout()).dp
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        is_matrix = [torch.full_like(weight, weight.ndim > 1) for weight in self.parameters.values()]
        self._decays = self.dp.part(self._flatten(is_matrix)).bool()
        self.reset()

    def reset(self) -> None:
        """Start afresh from the model's weights. Call it after changing them, or the next step undoes the change."""
        master = self.dp.part(self._flatten(list(self.parameters.values()))).clone()
        self.state = {"param": master, "exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
        self.steps = 0

    def zero_grad(self) -> None:
        """Forget the gradients."""
        for weight in self.parameters.values():
            weight.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Average the gradients over DP, update this rank's slice and share the new weights. Collective."""
        weights = list(self.parameters.values())
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        gradient = self.dp.sum_part(self._flatten(gradients)).div_(self.dp.size)

        self.steps += 1
        beta1, beta2 = self.betas
        mean = self.state["exp_avg"].lerp_(gradient, 1 - beta1)
        square = self.state["exp_avg_sq"].lerp_(gradient.square_(), 1 - beta2)
        spread = (square / (1 - beta2**self.steps)).sqrt_().add_(self.eps)
        master = self.state["param"]
        master.addcmul_(master, self._decays, value=-self.lr * self.weight_decay)
        master.addcdiv_(mean, spread, value=-self.lr / (1 - beta1**self.steps))

        sizes = [weight.numel() for weight in weights]
        for weight, flat in zip(weights, self.dp.gather(master)[: sum(sizes)].split(sizes), strict=True):
            weight.copy_(flat.view_as(weight))

    def sharded_state_dict(self, model_state: dict[str, Any], master_name: str = "param") -> dict[str, Any]:
        """Describe the state as flattened runs of the shards in ``model_state``, the model's sharded state dict.

        Each ``replica_id`` in it must be a tuple that ends with the DP rank, as in Megatron.

        The checkpoint is what Megatron calls ``fully_reshardable``. To load its older ``fully_sharded_model_space``,
        which has another name for the master weights, pass ``master_name="fp32_param"``.
        """
        stored_kinds = (master_name, "exp_avg", "exp_avg_sq")
        param_state: dict[str, dict[str, Any]] = {}
        for name, in_weight, in_slice in self._runs():
            weight = model_state[name]  # a ShardedTensor or a factory
            # DP ranks hold copies of the weight but different runs of its state, so their replica number goes.
            run = replace(weight, data=None, flattened_range=in_weight, replica_id=(*weight.replica_id[:-1], 0))
            param_state[name] = {
                kind: make_sharded_optimizer_tensor(run, flat[in_slice], f"optimizer.state.{stored}")
                for (kind, flat), stored in zip(self.state.items(), stored_kinds, strict=True)
            }
        return {
            "param_state": param_state,
            "param_state_sharding_type": "fully_reshardable",
            "optimizer": {"param_groups": [self._param_group(wd_mult) for wd_mult in (1.0, 0.0)]},
        }

    def load_state_dict(self, state: dict[str, Any], steps: int | None = None) -> None:
        """Take what ``dist_checkpointing.load`` returned for :meth:`sharded_state_dict`, settings included.

        ``steps`` is the number of steps taken, for checkpoints that do not record it, as Megatron 0.8's may not.
        """
        group = state["optimizer"]["param_groups"][0]
        steps = group.get("step") if steps is None else steps
        if steps is None:
            raise CheckpointError("Adam's step count is not in the checkpoint. Pass the run's iteration as steps=.")
        self.lr, self.betas, self.eps = group["lr"], group["betas"], group["eps"]
        self.weight_decay, self.steps = group["weight_decay"], int(steps)
        for name, _, in_slice in self._runs():
            for kind, flat in self.state.items():
                flat[in_slice] = state["param_state"][name][kind]

    def _param_group(self, wd_mult: float) -> dict[str, Any]:
        """The settings of the weights with decay, or without. Megatron finds a group by the fields after ``step``."""
        return {
            "lr": self.lr,
            "betas": self.betas,
            "eps": self.eps,
            "weight_decay": self.weight_decay * wd_mult,
            "step": self.steps,
            "wd_mult": wd_mult,
            "lr_mult": 1.0,
            "max_lr": self.lr,
            "min_lr": 0.0,
            "is_expert_parallel": False,
            "is_decoupled_lr": False,
        }

    def _flatten(self, tensors: list[Tensor]) -> Tensor:
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors]).float()
        return F.pad(flat, (0, -len(flat) % self.dp.size))

    def _runs(self) -> Iterator[tuple[str, slice, slice]]:
        """Yield each weight that reaches into this rank's slice, with the overlap as a range of either."""
        slice_size = len(self.state["param"])
        first = -self.dp.rank * slice_size  # where the weight starts, counted from the start of our slice
        for name, weight in self.parameters.items():
            start, stop = max(first, 0), min(first + weight.numel(), slice_size)
            if start < stop:
                yield name, slice(start - first, stop - first), slice(start, stop)
            first += weight.numel()
