"""A rank's place among the others, and the collectives of tensor parallelism."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

import shardbook
from shardbook.errors import CheckpointError

_Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Axis:
    """One kind of parallelism as a rank sees it: it is number ``rank`` of ``size``."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def part(self, whole: Tensor, dim: int = 0) -> Tensor:
        """Return this rank's equal part of ``whole``."""
        return whole.chunk(self.size, dim)[self.rank]

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of ``tensor`` over the axis, as a new tensor. Collective."""
        total = tensor.clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            dist.all_reduce(total, group=self.group)
        return total

    def sum_part(self, whole: Tensor) -> Tensor:
        """Return this rank's part of the sum of ``whole`` over the axis. Collective."""
        if self.size == 1:
            return whole
        if whole.is_cpu:  # gloo has no reduce_scatter in PyTorch 2.6
            return self.part(self.sum(whole)).clone()
        part = torch.empty_like(self.part(whole))
        dist.reduce_scatter(part, list(whole.chunk(self.size)), group=self.group)
        return part

    def gather(self, part: Tensor, dim: int = 0) -> Tensor:
        """Join the parts of all ranks. Collective."""
        if self.size == 1:
            return part
        parts = [torch.empty_like(part) for _ in range(self.size)]
        dist.all_gather(parts, part.contiguous(), group=self.group)
        return torch.cat(parts, dim)

    def send(self, tensor: Tensor, to: int) -> None:
        dist.send(tensor.contiguous(), group=self.group, group_dst=to)

    def receive(self, into: Tensor, source: int) -> Tensor:
        dist.recv(into, group=self.group, group_src=source)
        return into


@dataclass(frozen=True)
class ParallelLayout:
    """A rank's place in tensor (``tp``), pipeline (``pp``) and data (``dp``) parallelism.

    Each of the three has a ``rank``, a ``size`` and a process ``group``. ``ParallelLayout()`` is a process on its own.
    A layout is handed to whatever needs it, so one process can hold models with different layouts.
    """

    tp: Axis = Axis()
    pp: Axis = Axis()
    dp: Axis = Axis()

    @classmethod
    def create(cls, tp: int = 1, pp: int = 1) -> Self:
        """Arrange all ranks in Megatron's order, giving what TP and PP leave to DP. Collective."""
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        if min(tp, pp) < 1 or world_size % (tp * pp):
            raise CheckpointError(
                f"TP{tp} x PP{pp} does not fit a world of {world_size}: TP and PP must be positive, and their "
                "product must divide the number of ranks started by shardbook.launch or torchrun."
            )
        if world_size == 1:
            return cls()
        sizes = {"pp": pp, "dp": world_size // (tp * pp), "tp": tp}
        mesh = init_device_mesh(shardbook.device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        return cls(**{name: Axis(mesh.get_local_rank(name), sizes[name], mesh.get_group(name)) for name in sizes})

    def __str__(self) -> str:
        return f"TP{self.tp.size} x PP{self.pp.size} x DP{self.dp.size}"


class _Collective(torch.autograd.Function):
    """Does one thing to a tensor on the way forward, and another to its gradient on the way back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: _Step, backward: _Step) -> Tensor:
        ctx.backward_step = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_step(gradient), None, None


def shared(tensor: Tensor, tp: Axis) -> Tensor:
    """Hand one input to every tensor-parallel rank. Its gradient is the sum of theirs."""
    return _Collective.apply(tensor, lambda same: same, tp.sum)


def summed(partial: Tensor, tp: Axis) -> Tensor:
    """Add up the ranks' partial results. Each rank gets the whole gradient."""
    return _Collective.apply(partial, tp.sum, lambda same: same)


def gathered(part: Tensor, tp: Axis) -> Tensor:
    """Join the ranks' results along the last dimension. Each rank gets its own part of the gradient."""
    return _Collective.apply(part, lambda ours: tp.gather(ours, dim=-1), lambda whole: tp.part(whole, dim=-1))
