"""LoRA as Megatron-Bridge, NeMo 2 and NeMo 1 save it: two factors beside each of Megatron's fused weights."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.formats.distributed.folder import RUN_CONFIG
from shardbook.formats.yaml_config import read_yaml
from shardbook.models import keys
from shardbook.models.adapters.lora import Lora, Target, Update, number, paired
from shardbook.models.dialects import megatron
from shardbook.models.hf_config import choose_family
from shardbook.models.keys import EMBEDDING, FACTOR, OUTPUT, Tensors
from shardbook.models.model import Request, with_gains_shifted
from shardbook.models.record import record_of
from shardbook.models.settings import ZERO_CENTRED, Settings
from shardbook.models.table import Family
from shardbook.models.weights import MismatchError, placed_rows, stored_name
from shardbook.tensors import LazyTensor

ADAPTER = re.compile(r"\.adapter(_layer)?\.")
#: Bridge's canonical LoRA has an adapter for each matrix of a fused weight. These are their places in a table's row.
_PARTS = {"q": 0, "k": 1, "v": 2, "gate": 0, "up": 1}
#: NeMo 2.3.2's canonical LoRA is left out: it adds Q, K and V in another order than its fused weight has them.
_CLASSES = re.compile(
    r"(megatron\.bridge|nemo\.collections\.llm)\.peft\.(lora\.)?LoRA|megatron\.bridge\..*\.CanonicalLoRA"
)


def _section(holder: object, name: str) -> Mapping[str, Any]:
    value = holder.get(name) if isinstance(holder, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def _run_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return read_yaml(checkpoint.artifacts[RUN_CONFIG]) if RUN_CONFIG in checkpoint.artifacts else {}


def settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The kind of adapter, its ``dim`` and its ``alpha``, each of which is None if the checkpoint does not say."""
    if nemo1 := _section(checkpoint.config, "peft"):
        fields = _section(nemo1, "lora_tuning")
        kind = f"{nemo1.get('peft_scheme')}{' with weight_tying' * bool(fields.get('weight_tying'))}"
        return {
            "kind": kind,
            "dim": fields.get("adapter_dim"),
            "alpha": fields.get("alpha") or fields.get("adapter_dim"),
        }
    fields = _section(checkpoint.config, "model_transform") or _section(_run_config(checkpoint), "peft")
    if fields.get("experts_shared_outer_loras"):
        fields = {**fields, "_target_": "LoRA with experts_shared_outer_loras"}
    return {"kind": fields.get("_target_"), "dim": fields.get("dim"), "alpha": fields.get("alpha")}


def decode(checkpoint: Checkpoint) -> Lora:
    kind, dim, alpha = settings_of(checkpoint).values()
    if kind is None:
        raise CheckpointError(
            f"The alpha of {checkpoint.location} is not known: neither a {RUN_CONFIG} nor a NeMo config describes the "
            "adapter. Give the whole folder or .nemo that the trainer saved."
        )
    if kind != "lora" and not _CLASSES.fullmatch(str(kind)):
        raise CheckpointError(f"{checkpoint.location} is of the type {kind!r:.120}. Shardbook merges only plain LoRA.")
    factors: dict[tuple[str, str | None], Tensors] = {}
    whole = {}
    for name, tensor in checkpoint.tensors.items():
        if (factor := FACTOR.fullmatch(keys.respelled(name))) and factor["part"] in (None, *_PARTS):
            factors.setdefault((factor["side"], factor["part"]), {})[_weight(factor["module"], tensor)] = tensor
        elif "_extra_state" not in name:
            whole[name] = tensor
    if unknown := list(filter(ADAPTER.search, whole)):
        raise CheckpointError(f"{checkpoint.location} holds {some(unknown, 3)}, which Shardbook cannot merge.")
    updates: dict[Target, Update] = {}
    for part in dict.fromkeys(part for _, part in factors) or [None]:
        for name, (down, up) in paired(
            *(keys.unstacked(factors.get((side, part), {})) for side in ("in", "out"))
        ).items():
            if down.ndim != 2 or (down.shape[0] != dim and ".experts." not in name):  # experts may get a lower rank
                raise MismatchError(f"The adapter's config has dim={dim!r:.80}, but a factor for {name} is {down}.")
            updates[name, _PARTS.get(str(part))] = Update(down, up, number(alpha, "alpha") / down.shape[0])
    base = checkpoint.config.get("hf_model_id") or ""
    return Lora(updates, keys.unstacked(whole), True, str(base))


def _weight(module: str, factor: LazyTensor) -> str:
    """The key of the weight that a factor belongs to."""
    axes = 2 + len(re.findall(r"\.(?:layers|local_experts)\.(?!\d)", module))
    if ".experts." in module and (".local_experts." not in module or factor.ndim != axes):
        raise CheckpointError(f"The adapter of {module} is shared by some experts, and does not say by which.")
    return f"{module}.weight"


def model_of(checkpoint: Checkpoint, request: Request) -> tuple[Family, Settings]:
    """The model that the adapter was trained on, by its own record."""
    settings = megatron.settings_of(checkpoint, request)
    return choose_family(settings, request.base_config(checkpoint), record_of(checkpoint)), settings


def under_hf_names(lora: Lora, family: Family, settings: Settings) -> Lora:
    """Where one weight becomes several, `up` is cut as that weight is, and each of its parts gets the same `down`."""
    rows = {each.megatron: each for each in placed_rows(family, settings)}
    if unknown := [name for name in (*(name for name, _ in lora.updates), *lora.whole) if name not in rows]:
        raise CheckpointError(f"The adapter changes {some(unknown)}, which this {family.name} does not have.")

    def unpadded(name: str, tensor: LazyTensor) -> LazyTensor:
        size = settings["vocab_size"] if name in (EMBEDDING, OUTPUT) else None
        return tensor.narrow(0, 0, min(size, tensor.shape[0])) if size else tensor

    updates: dict[Target, Update] = {}
    for (name, part), update in lora.updates.items():
        row, _, names = rows[name]
        if stored_name(names[0]) != names[0] or (part is not None and not part < len(names) > 1):
            raise CheckpointError(f"{family.name} has no matrix of its own for the adapter of {name}.")
        if part is None:
            ups = replace(row, transposed=False).unfuse(unpadded(name, update.up), settings)
        else:
            names, ups = [names[part]], [update.up]
        for hf_name, up in zip(names, ups, strict=True):
            updates[hf_name, None] = update._replace(up=up, transposed=row.transposed)
    whole: Tensors = {}
    shift = bool(settings[ZERO_CENTRED]) - bool(family.fixed.get(ZERO_CENTRED))
    for name, tensor in with_gains_shifted(lora.whole, shift).items():
        whole |= zip(rows[name].hf, rows[name].row.unfuse(unpadded(name, tensor), settings), strict=True)
    return replace(lora, updates=updates, whole=whole, has_megatron_names=False)
