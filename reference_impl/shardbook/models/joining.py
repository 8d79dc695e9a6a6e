"""Join the state dicts of Megatron's model-parallel ranks into the one that a single GPU would hold.

Where the rules of `parallel` are silent and the ranks disagree, joining is refused.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Checkpoint, Parallel, Rank
from shardbook.errors import CheckpointError, DamagedCheckpointError, some
from shardbook.formats.rank_files import SAVE_DISTRIBUTED, expert_tp, stated_parallel, writers
from shardbook.formats.torchfile.state_dicts import is_weight, known_to_differ, tensors_and_objects
from shardbook.models.parallel import (
    LAYER,
    ON_EVERY_RANK,
    TIED_COPY,
    Entries,
    count_numbered,
    is_tied,
    renumbered,
    split_rule,
)
from shardbook.objects import Objects
from shardbook.tensors import LazyTensor

#: An expert's number: that of its module or, in Transformer Engine's grouped layers, the end of its weight's name.
_EXPERT = re.compile(r"\b(local_experts(?=\.\d+\.)|experts(?=\.linear_fc))\.(?:linear_fc\d\.(?:weight|bias))?(\d+)\b")
_ALL_EXPERTS = re.compile(r"(.*\.)experts\.weight([12])")
#: For each slice of a tensor, the copies of it that the ranks hold.
_Slices = dict[int, list[Any]]


def merged(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with whole tensors, and with global numbers for its layers and experts."""
    args = checkpoint.common.get("args")
    merger = _Merger(checkpoint.parallel, checkpoint.config or getattr(args, "__dict__", {}), checkpoint.location)
    tensors, objects = tensors_and_objects(merger.merge(checkpoint.ranks))
    objects = Objects(objects.entries | checkpoint.objects.entries)
    problems, details = (*merger.problems, *checkpoint.problems), checkpoint.details | merger.details
    return replace(checkpoint, tensors=tensors, objects=objects, ranks={}, problems=problems, details=details)


class _Merger:
    """Renumbers each rank's layers and experts, and joins the slices. `problems` lists copies that differ."""

    def __init__(self, parallel: Parallel, fields: Mapping[str, Any], source: object) -> None:
        self._parallel, self._fields, self._source = parallel, fields, source
        self.problems: list[str] = []
        self.details: dict[str, str] = {}

    def merge(self, states: Mapping[Rank, Sequence[Entries]]) -> Entries:
        """`states` gives each rank's model chunks: one, or several with virtual pipelining."""
        states = {rank: [self._ungrouped(chunk) for chunk in chunks] for rank, chunks in states.items()}
        chunks = len(states[Rank()])
        self._refuse_unsupported(states, chunks)
        held: dict[str, _Slices] = {}
        layers: dict[str, int] = {}
        # A virtual pipeline deals its stages out like cards: every rank's first chunk, then every rank's second.
        for chunk, pp in itertools.product(range(chunks), range(self._parallel.pp)):
            leader = states[Rank(0, pp, 0)][chunk]
            experts = count_numbered(_EXPERT, leader)
            for rank, expert_slice in writers(self._parallel, self._fields, pp):
                state = states[rank][chunk]
                if odd := sorted(state.keys() ^ leader.keys()):
                    raise DamagedCheckpointError(f"Only some ranks of stage {pp} in {self._source} hold {some(odd)}.")
                expert_offsets = {kind: rank.ep * count for kind, count in experts.items()}
                for name, value in state.items():
                    index = expert_slice if _EXPERT.search(name) else rank.tp
                    name = renumbered(_EXPERT, renumbered(LAYER, name, layers), expert_offsets)
                    held.setdefault(name, {}).setdefault(index, []).append(value)
            for stack, count in count_numbered(LAYER, leader).items():
                layers[stack] = layers.get(stack, 0) + count
        self._check_layer_count(layers)
        if self._parallel.pp > 1 and is_tied(self._fields):
            self._drop_tied_copy(held, last_stage=leader)
        first = {name: slices[0][0] for name, slices in held.items()}
        return {name: self._join(name, slices, first) for name, slices in held.items()}

    def _ungrouped(self, state: Entries) -> Entries:
        """With GroupedMLP's two tensors taken apart, under the names of the grouped layers that replaced it.

        Whatever shape they declare, their memory holds a rank's experts one after another, each one transposed.
        """
        entries = {}
        for name, value in state.items():
            match = _ALL_EXPERTS.fullmatch(name)
            router = state.get(f"{match[1]}router.weight") if match else None
            if not match or not isinstance(router, LazyTensor):
                entries[name] = value
                continue
            count, hidden = router.shape[0] // self._parallel.ep, router.shape[1]
            width = value.numel // (count * hidden)
            experts = value.reshape((count, hidden, width) if match[2] == "1" else (count, width, hidden))
            for expert in range(count):
                key = f"{match[1]}experts.linear_fc{match[2]}.weight{expert}"
                entries[key] = experts.select(0, expert).permute(1, 0)
            self.details["experts"] = "taken out of GroupedMLP's weight1 and weight2"
        return entries

    def _refuse_unsupported(self, states: Mapping[Rank, Sequence[Entries]], chunks: int) -> None:
        parallel, fields = self._parallel, self._fields
        if any(len(each) != chunks for each in states.values()):
            raise DamagedCheckpointError(f"The ranks of {self._source} hold different numbers of model chunks.")
        names = {name for each in states.values() for chunk in each for name in chunk if ".experts." in name}
        unnumbered = sorted(name for name in names if not _EXPERT.search(name) and not name.endswith("_extra_state"))
        virtual = fields.get("virtual_pipeline_model_parallel_size") or 1
        unsupported = {
            "a virtual pipeline whose chunks are not stored apart": parallel.pp > 1 and chunks == 1 and virtual != 1,
            f"experts fused in a way that is not known ({some(unnumbered, 1)})": unnumbered
            and expert_tp(parallel, fields) * parallel.ep > 1,
            "moe_extended_tp": names and fields.get("moe_extended_tp"),
            "weights sharded further than by TP (gtp_weight_remat_size)": any(
                fields.get(f"{kind}gtp_weight_remat_size") not in (None, 1) for kind in ("", "expert_")
            ),
            "interleaved gate and up rows": parallel.tp > 1
            and any(value for field, value in fields.items() if str(field).endswith("interleave_size")),
            "expert parallelism with no file for each expert rank": stated_parallel(fields).ep > parallel.ep,
        }
        for feature in filter(unsupported.get, unsupported):
            raise CheckpointError(
                f"{self._source} uses {feature}, so its per-rank files cannot be merged. {SAVE_DISTRIBUTED}"
            )

    def _check_layer_count(self, layers: Mapping[str, int]) -> None:
        stated = self._fields.get("num_layers")
        if self._parallel.pp > 1 and len(layers) == 1 and type(stated) is int and stated not in layers.values():
            raise DamagedCheckpointError(
                f"The stages of {self._source} hold {sum(layers.values())} layers, but num_layers is {stated}."
            )

    def _drop_tied_copy(self, held: dict[str, _Slices], last_stage: Entries) -> None:
        """The last stage needs the embedding too, and saves its own copy."""
        for copy in list(filter(TIED_COPY.search, held)):
            prefix = TIED_COPY.sub("", copy)
            names = (f"{prefix}{legacy}embedding.word_embeddings.weight" for legacy in ("", "language_model."))
            for name in filter(held.__contains__, names):
                if name in last_stage and self._fields.get("mtp_num_layers"):
                    # The prediction layers bring an embedding to that stage, and the logits are computed with that.
                    self.details[copy] = "left out: it is tied, so Megatron neither trained nor used it"
                elif any(known_to_differ(held[name][tp][0], held[copy][tp][0]) for tp in held[name]):
                    self.problems.append(f"{copy} should be a copy of {name}, but differs from it. Both are kept.")
                    continue
                del held[copy]

    def _join(self, name: str, slices: _Slices, of_first_rank: Entries) -> Any:
        parts, first = [slices[index] for index in sorted(slices)], slices[0][0]
        if not is_weight(name, first):
            return first
        rule = split_rule(name, of_first_rank, self._fields)
        known = bool(rule or ON_EVERY_RANK.search(name))
        for copies in parts if rule else [[copy for part in parts for copy in part]]:
            if any(known_to_differ(copies[0], copy, read=not known) for copy in copies[1:]):
                if not known or any(copy.shape != copies[0].shape for copy in copies):
                    raise CheckpointError(
                        f"The ranks of {self._source} hold different parts of {name!r}, and per-rank files do not "
                        "say how to join them. Only the tensors of Megatron's GPT models are known."
                    )
                self.problems.append(f"The ranks' copies of {name} differ. The first rank's is used.")
        if rule and any(part[0].shape != first.shape for part in parts):
            raise DamagedCheckpointError(f"The ranks of {self._source} hold unequal parts of {name!r}.")
        if rule is None or len(parts) == 1:
            return first
        merged = rule.merge([part[0] for part in parts], name)
        vars(merged)["boxes_by_rank"] = {tp: merged.boxes[tp :: len(parts)] for tp in range(len(parts))}
        return merged
