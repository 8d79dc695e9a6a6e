"""Fit a LoRA that has Hugging Face's names to one base: find each weight, and see how it is stored and tied."""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardbook.errors import CheckpointError
from shardbook.models.adapters.lora import Lora, Update
from shardbook.models.hf_config import find_family, with_defaults
from shardbook.models.keys import EMBEDDING, OUTPUT
from shardbook.models.transformers_classes import Expected, expected_weights
from shardbook.tensors import LazyTensor

#: What transformers calls the layers that, in some models, store their weights as [in, out].
_MAYBE_CONV1D = re.compile(r"\b(c_attn|q_attn|c_proj|c_fc)\.weight$")


class Base:
    """A base model as an adapter sees it. transformers is asked only what the names and the table leave open."""

    def __init__(self, weights: Mapping[str, LazyTensor], config: Mapping[str, Any], lora: Lora) -> None:
        self._weights, self._config, self._family = weights, config, find_family(config)
        self._old_prefix = self._new_prefix = ""
        names = (name for name, _ in lora.updates if re.search(r"\d", name))  # a head may lie outside the prefix
        if (name := next(names, None)) and name not in weights:
            top, _, inner = name.partition(".")
            ways = [("", each.removesuffix(name)) for each in weights if each.endswith(f".{name}")]
            ways += [(f"{top}.", "")] * (inner in weights)
            if len(ways) > 1:
                raise CheckpointError(f"The base has {name} more than once. Choose one model with --select.")
            self._old_prefix, self._new_prefix = ways[0] if ways else ("", "")

    @functools.cached_property
    def _classes(self) -> list[Expected]:
        return expected_weights(self._config)

    def find(self, name: str) -> str:
        """The stored name. One side may lack a prefix such as ``model.``, and transformers renames some as it loads."""
        for each in (name, self._new_prefix + name.removeprefix(self._old_prefix)):
            if each in self._weights:
                return each
        if self._family and name == self._family.hf_name(OUTPUT):  # it is tied, and so not stored
            return name
        return next((new for each in self._classes if (new := each.renamed.get(name)) in self._weights), name) or name

    def tied(self) -> dict[str, str]:
        """Each weight that the config ties to another, and that other."""
        if family := self._family:
            has_head = self._config.get("architectures") in (None, [family.architecture])
            is_tied = has_head and with_defaults(self._config).get("tie_word_embeddings")
            pairs = {family.hf_name(OUTPUT): family.hf_name(EMBEDDING)} if is_tied else {}
        else:
            pairs = self._classes[0].tied if self._classes else {}
        return {self.find(head): self.find(embedding) for head, embedding in pairs.items()}

    def fitted(self, lora: Lora) -> Lora:
        """The LoRA under the stored names, with each update turned as its weight is."""
        updates = {(self.find(name), part): update for (name, part), update in lora.updates.items()}
        return replace(
            lora,
            updates={key: each._replace(transposed=self._is_transposed(key[0], each)) for key, each in updates.items()},
            whole={self.find(name): each for name, each in lora.whole.items()},
            shifts={self.find(name): each for name, each in lora.shifts.items()},
        )

    def _is_transposed(self, name: str, update: Update) -> bool:
        """peft's ``fan_in_fan_out`` cannot tell: it is one flag for all layers, and peft itself overrules it."""
        if update.transposed is not None or not _MAYBE_CONV1D.search(name) or name not in self._weights:
            return bool(update.transposed)
        if update.up.shape[0] != update.down.shape[1]:
            return self._weights[name].shape[:1] == update.down.shape[1:]
        if self._family:
            return any(row.transposed for row in self._family.weights)
        if self._classes:
            return any(name in each.transposed for each in self._classes)
        raise CheckpointError(
            f"{name} is square, and only the kind of model tells its rows from its columns. Give the base's "
            "config.json with --config, and install transformers."
        )
