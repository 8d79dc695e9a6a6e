"""The names and the config of the peft library's LoRA."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, parsing, some
from shardbook.models.adapters.lora import Lora, Target, Update, number, paired
from shardbook.models.keys import Tensors
from shardbook.models.ledger import Ledger
from shardbook.models.weights import MismatchError

_PREFIX = "base_model.model."
#: A raw state dict has the adapter's own name, usually ``default``, after the factor's.
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.(?!weight$|bias$)\w+)?(?:\.(weight|bias))?")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
#: Fields that, when they are set, make the adapter more than a sum of products that is added to the base.
_VARIANTS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "an activated LoRA, which acts only after certain tokens",
    "layer_replication": "a LoRA on repeated layers",
    "target_parameters": "a LoRA on bare parameters, such as fused experts",
    "trainable_token_indices": "a LoRA with trainable tokens",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "a block-diagonal LoRA",
    "arrow_config": "a routed mixture of LoRAs",
    "kasa_config": "KaSA",
    "megatron_config": "peft's own LoRA for Megatron layers, which saves one rank's part",
}
#: The ways to start the factors that leave the base's weights alone.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_READ = "peft_type r lora_alpha rank_pattern alpha_pattern use_rslora fan_in_fan_out lora_bias init_lora_weights"
#: They matter only in training, or say which tensors were saved, which the tensors show.
_HARMLESS = """
    astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying eva_config exclude_modules
    inference_mode layers_pattern layers_to_transform loftq_config lora_dropout lora_ga_config megatron_core
    modules_to_save modules_to_tie peft_version qalora_group_size revision runtime_config target_modules
    target_modules_to_tie task_type velora_config
"""


def essential(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value and name not in _HARMLESS.split()}


def decode(checkpoint: Checkpoint, ledger: Ledger) -> Lora:
    config = checkpoint.config
    _require_plain_lora(config, checkpoint.location)
    if unknown := [name for name in essential(config) if name not in _READ.split()]:
        ledger.note(f"The effect of these settings of the adapter is not known, so none was applied: {some(unknown)}.")
    groups: dict[str, Tensors] = {"A": {}, "B": {}, "bias": {}, "whole": {}}
    embeddings = set()
    for stored, tensor in checkpoint.tensors.items():
        name, plain = stored.removeprefix(_PREFIX), _WRAPPER.sub("", stored)
        if ".original_module." in name or (".modules_to_save." in name and plain in checkpoint.tensors):
            continue  # after a vocabulary has grown, peft also saves the untrained module, and the trained one twice
        if factor := _FACTOR.fullmatch(name):
            name, kind = factor[1], "bias" if factor.group(3, 4) == ("B", "bias") else factor[3]
            embeddings |= {name} if factor[2] else set()
        else:
            name, kind = _WRAPPER.sub("", name), "whole"
        if name in groups[kind]:
            raise CheckpointError(f"{stored} repeats another tensor of {checkpoint.location}. Save one adapter alone.")
        groups[kind][name] = tensor
    pairs, updates = paired(groups["A"], groups["B"]), dict[Target, Update]()
    if ignored := untargeted(checkpoint):
        raise CheckpointError(
            f"The adapter has factors for {some(ignored, 3)}, which its config does not target, so peft would ignore "
            "them. Add them to target_modules, or take them out of the adapter with --select."
        )
    rank_of, alpha_of = _by_module(config, "r", "rank_pattern"), _by_module(config, "lora_alpha", "alpha_pattern")
    for module, (down, up) in pairs.items():
        if (rank := rank_of(module)) != down.shape[0]:
            raise MismatchError(f"The adapter's config gives {module} the rank {rank}, but it has {down.shape[0]}.")
        scale = alpha_of(module) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        updates[f"{module}.weight", None] = Update(down, up, scale, True if module in embeddings else None)
    if alone := sorted(groups["bias"].keys() - pairs.keys()):
        raise MismatchError(f"The adapter has a bias and no factors for {some(alone)}.")
    shifts = {f"{name}.bias": (each, updates[f"{name}.weight", None].scale) for name, each in groups["bias"].items()}
    base = str(config.get("base_model_name_or_path") or "")
    return Lora(updates, groups["whole"], False, base, shifts)


def untargeted(checkpoint: Checkpoint) -> list[str]:
    """The modules that have factors, and that the config does not ask for. Somebody has narrowed it since the save."""

    def is_among(module: str, field: str) -> bool:
        names = checkpoint.config.get(field) or []
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, module))
        return f".{module}".endswith(tuple(f".{name}" for name in names))

    ties = checkpoint.config.get("ensure_weight_tying")
    factors = filter(None, (_FACTOR.fullmatch(name.removeprefix(_PREFIX)) for name in checkpoint.tensors))
    with parsing("The adapter's target_modules", "a list of names or a regular expression"):
        return [
            module
            for module in sorted({each[1] for each in factors} if checkpoint.config.get("target_modules") else ())
            if is_among(module, "exclude_modules")
            or not (is_among(module, "target_modules") or (ties and module.endswith(("lm_head", "embed_tokens"))))
        ]


def _require_plain_lora(config: Mapping[str, Any], source: object) -> None:
    kinds = [f"{kind} ({name})" for name, kind in _VARIANTS.items() if config.get(name)]
    if str(config["peft_type"]).upper() != "LORA":
        kinds = [f"of the type {config['peft_type']!r:.80}"]
    if kinds:
        raise CheckpointError(f"{source} is {kinds[0]}. Shardbook merges only plain LoRA.")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise CheckpointError(
            f"{source} has init_lora_weights={start!r:.80}, which may have changed the base before training. If your "
            "base is that changed model, set the field to true. Otherwise merge with peft, which repeats the change."
        )


def _by_module(config: Mapping[str, Any], field: str, exceptions: str) -> Callable[[str], float]:
    """A number that the first fitting pattern, a regular expression for the end of a module's name, may override."""
    with parsing(f"The adapter's {exceptions}", "a dict of regular expressions"):
        patterns = [(re.compile(rf"(.*\.)?({key})"), value) for key, value in (config.get(exceptions) or {}).items()]
    usual = config.get(field, 8)  # peft's default for both
    return lambda module: number(next((each for key, each in patterns if key.fullmatch(module)), usual), field)


def encode(lora: Lora) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the config of a LoRA that has Hugging Face's names."""
    if lora.whole:
        raise CheckpointError(
            f"The adapter also holds {some(lora.whole)} in full, which --to peft does not write. Merge it instead."
        )
    modules = {name.removesuffix(".weight"): update for (name, _), update in lora.updates.items()}
    tensors: Tensors = {}
    for module, update in modules.items():
        tensors |= {f"{_PREFIX}{module}.lora_A.weight": update.down, f"{_PREFIX}{module}.lora_B.weight": update.up}
    # transformers 5 fuses the experts. peft then finds them only by short names, and gives them the usual r and alpha.
    experts = dict.fromkeys(module for module in modules if ".experts." in module)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": lora.base or None,
        "target_modules": sorted({each.rpartition(".")[2] if each in experts else each for each in modules}),
        "fan_in_fan_out": any(each.transposed for each in modules.values()),
        "inference_mode": True,
    }
    ranks = {module: each.rank for module, each in modules.items()}
    alphas = {module: round(each.scale * each.rank, 9) for module, each in modules.items()}
    for field, exceptions, values in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        values = {module: int(value) if value == int(value) else value for module, value in values.items()}
        config[field] = Counter(values[module] for module in experts or modules).most_common(1)[0][0]
        config[exceptions] = {module: value for module, value in values.items() if value != config[field]}
    return tensors, config
