"""Which model a checkpoint holds, and how large it is, from its config alone."""

import contextlib
import math
import re
from dataclasses import dataclass

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.models import keys
from shardbook.models.dialects import trainer
from shardbook.models.hf_config import choose_family, find_family, settings_of
from shardbook.models.model import Request, carried_config
from shardbook.models.record import record_of
from shardbook.models.settings import Settings
from shardbook.models.table import Family


@dataclass(frozen=True)
class ModelSummary:
    """The model in an :class:`Inspection`."""

    family: str
    #: Tied weights count once, and the layers for multi-token prediction not at all. None if they cannot be counted.
    parameters: int | None = None
    #: Those that one token passes through: all but the experts that the router does not choose for it.
    active_parameters: int | None = None
    #: Whether both Megatron and transformers can compute it with the settings that it has.
    is_convertible: bool = True

    def __str__(self) -> str:
        if not self.is_convertible:
            return f"{self.family}, with a setting or a head that Megatron lacks"
        if self.parameters is None:
            return self.family
        active = f", {self.active_parameters:,} active for each token" * (self.active_parameters != self.parameters)
        return f"{self.family} with {self.parameters:,} parameters{active}"


def summary_of(checkpoint: Checkpoint) -> ModelSummary | None:
    """None unless a family's table describes the model."""
    if keys.is_gpt(checkpoint.tensors):
        with contextlib.suppress(CheckpointError):
            settings = trainer.described(checkpoint, Request())
            return _counted(choose_family(settings, carried_config(checkpoint), record_of(checkpoint)), settings)
    elif known := find_family(checkpoint.config):
        heads = checkpoint.config.get("architectures") or []
        if not re.search("For(?!CausalLM)", str(heads)):
            with contextlib.suppress(CheckpointError):
                if not list(known.refusals(settings := settings_of(checkpoint.config))):
                    return _counted(known, settings)
        return ModelSummary(known.name, is_convertible=False)
    return None


def _counted(family: Family, settings: Settings) -> ModelSummary:
    total = unused = 0
    for row in family.weights:
        if "{mtp}" not in row.megatron and (copies := sum(1 for _ in row.places(settings))):
            if (shape := row.part.shape_for(settings)) is None:
                return ModelSummary(family.name)
            total += (size := copies * math.prod(shape))
            if "{expert}" in row.megatron:
                unused += size - size // settings["num_moe_experts"] * settings["moe_router_topk"]
    return ModelSummary(family.name, total, total - unused)
