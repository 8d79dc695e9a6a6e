"""One state dict for each model-parallel rank: finding the files, merging them, and splitting a model into them.

The files do not say how a tensor was cut, so the cuts come from the model tables. Where the tables are silent and
the ranks disagree, merging is refused.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardbook.errors import CheckpointError, DamagedCheckpointError, some
from shardbook.formats.torchfile.state_dicts import is_weight
from shardbook.models.megatron import is_gated, split_rule
from shardbook.storage.location import Location
from shardbook.tensors import LazyTensor, StoredTensor

Entries = dict[str, Any]

RANK_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?|tp_rank_(\d+)_pp_rank_(\d+)")
_LAYER = re.compile(r"\b(decoder|encoder)\.layers\.(\d+)(?=\.)")
_EXPERT = re.compile(r"\b(local_experts)\.(\d+)(?=\.)")
_EMBEDDING = re.compile(r"(.*?)(language_model\.)?embedding\.word_embeddings\.weight")
_TIED_COPY = re.compile(r"(?<!embedding\.)\b(output_layer|word_embeddings|word_embeddings_for_head)\.weight$")
_ON_EVERY_RANK = re.compile(r"norm|position_embeddings|\.router\.|inv_freq|(proj|fc2|dense|4h_to_h)\.bias$")


class Rank(NamedTuple):
    """A place in the grid of tensor, pipeline and expert parallelism."""

    tp: int = 0
    pp: int = 0
    ep: int = 0


class Layout(NamedTuple):
    """The size of that grid."""

    tp: int = 1
    pp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Layout":
        """The layout that a NeMo config or Megatron's arguments state."""
        sizes = [settings.get(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline", "expert")]
        return cls(*(size if type(size) is int and size > 0 else 1 for size in sizes))

    def ranks(self) -> Iterable[Rank]:
        return (Rank(tp, pp, ep) for tp in range(self.tp) for pp in range(self.pp) for ep in range(self.ep))

    def nemo_folder(self, rank: Rank) -> str:
        return f"tp_rank_{rank.tp:02d}_pp_rank_{rank.pp:03d}" if self.pp > 1 else f"mp_rank_{rank.tp:02d}"

    def megatron_folder(self, rank: Rank) -> str:
        return f"mp_rank_{rank.tp:02d}" + f"_{rank.pp:03d}" * (self.pp > 1) + f"_{rank.ep:03d}" * (self.ep > 1)

    def __str__(self) -> str:
        return f"TP{self.tp} x PP{self.pp}" + f" x EP{self.ep}" * (self.ep > 1)


def with_layout(config: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """A NeMo config that describes weights stored at `layout`."""
    cleared = {"virtual_pipeline_model_parallel_size": None, "expert_model_parallel_size": 1}
    sizes = {"tensor_model_parallel_size": layout.tp, "pipeline_model_parallel_size": layout.pp}
    return {**config, **sizes, **{field: value for field, value in cleared.items() if config.get(field)}}


def rank_folders(folder: Location) -> list[str]:
    return [name for name in folder.names() if RANK_FOLDER.fullmatch(name)]


def find_rank_files(
    folder: Location, file_name: str, settings: Mapping[str, Any], megatron: bool = False
) -> tuple[Layout, dict[Rank, Location]]:
    """Every rank's file. The grid is as large as the settings or the folders' names say, so a lost rank is noticed."""
    layout = Layout.of(settings)
    if not megatron:
        layout = layout._replace(ep=1)  # NeMo's folders have no expert rank
    stated = layout
    for name in rank_folders(folder):
        if (folder / name / file_name).is_file():
            numbers = [int(number) + 1 for number in re.findall(r"\d+", name)]
            if len(numbers) == 2 and stated.ep > 1 and stated.pp == 1:
                numbers.insert(1, 1)
            layout = Layout(*map(max, layout, Layout(*numbers)))
    files = {}
    for rank in layout.ranks():
        files[rank] = folder / (layout.megatron_folder if megatron else layout.nemo_folder)(rank) / file_name
        if not files[rank].is_file():
            raise DamagedCheckpointError(f"{files[rank]} is missing: a {layout} checkpoint needs every rank's file.")
    return layout, files


def is_tied(settings: Mapping[str, Any]) -> bool:
    """Whether the output layer is the embedding, as it is by default in NeMo and in Megatron."""
    untied = settings.get("untie_embeddings_and_output_weights", False)
    return bool(settings.get("share_embeddings_and_output_weights", not untied))


def _count(pattern: re.Pattern[str], names: Iterable[str]) -> dict[str, int]:
    """How many layers or experts the names number, for each kind of stack."""
    counts: dict[str, int] = {}
    for match in filter(None, map(pattern.search, names)):
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    return counts


def _renumbered(pattern: re.Pattern[str], name: str, offsets: Mapping[str, int]) -> str:
    match = pattern.search(name)
    if match is None:
        return name
    return f"{name[: match.start(2)]}{int(match[2]) + offsets.get(match[1], 0)}{name[match.end(2) :]}"


def _known_to_differ(first: LazyTensor, second: LazyTensor, read: bool = False) -> bool:
    """Compare by the stored CRCs, which costs nothing. Where there are none, compare the bytes only if `read`."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    if isinstance(first, StoredTensor) and isinstance(second, StoredTensor) and first.strides == second.strides:
        records = first.record, second.record
        if all(record.crc is not None and record.length == first.nbytes for record in records):
            return first.record.crc != second.record.crc
    pairs = zip(first.blocks(), second.blocks(), strict=True) if read else ()
    return not all(
        torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8)) for (_, a), (_, b) in pairs
    )


class Merger:
    """Joins the ranks' state dicts into the one that a single GPU would hold. `problems` lists copies that differ."""

    def __init__(self, layout: Layout, settings: Mapping[str, Any], source: object) -> None:
        self._layout, self._settings, self._source = layout, settings, source
        self.problems: list[str] = []

    def merge(self, states: Mapping[Rank, Sequence[Entries]]) -> Entries:
        """`states` gives each rank's model chunks: one, or several with virtual pipelining."""
        chunks = len(states[Rank()])
        self._refuse_unsupported(states, chunks)
        # By global name, then by tensor-parallel rank: the copies that stages and expert ranks hold.
        held: dict[str, list[list[Any]]] = {}
        layers: dict[str, int] = {}
        # A virtual pipeline deals its stages out like cards: every rank's first chunk, then every rank's second.
        for chunk, pp in itertools.product(range(chunks), range(self._layout.pp)):
            leader = states[Rank(0, pp, 0)][chunk]
            experts = _count(_EXPERT, leader)
            for tp, ep in itertools.product(range(self._layout.tp), range(self._layout.ep)):
                state = states[Rank(tp, pp, ep)][chunk]
                if odd := sorted(state.keys() ^ leader.keys()):
                    raise DamagedCheckpointError(f"Only some ranks of stage {pp} in {self._source} hold {some(odd)}.")
                expert_offsets = {kind: ep * count for kind, count in experts.items()}
                for name, value in state.items():
                    name = _renumbered(_EXPERT, _renumbered(_LAYER, name, layers), expert_offsets)
                    held.setdefault(name, [[] for _ in range(self._layout.tp)])[tp].append(value)
            for stack, count in _count(_LAYER, leader).items():
                layers[stack] = layers.get(stack, 0) + count
        self._check_layer_count(layers)
        if self._layout.pp > 1 and is_tied(self._settings):
            self._drop_tied_copy(held)
        return {name: self._join(name, parts) for name, parts in held.items()}

    def _refuse_unsupported(self, states: Mapping[Rank, Sequence[Entries]], chunks: int) -> None:
        layout, settings = self._layout, self._settings
        if any(len(each) != chunks for each in states.values()):
            raise DamagedCheckpointError(f"The ranks of {self._source} hold different numbers of model chunks.")
        expert_names = [name for each in states.values() for name in each[0] if ".experts." in name]
        expert_tp = settings.get("expert_tensor_parallel_size") or layout.tp
        virtual = settings.get("virtual_pipeline_model_parallel_size") or 1
        unsupported = {
            "a virtual pipeline whose chunks are not stored apart": layout.pp > 1 and chunks == 1 and virtual != 1,
            "experts fused for a grouped GEMM": layout.tp * layout.ep > 1
            and not all(map(_EXPERT.search, expert_names)),
            "experts with a tensor-parallel size of their own": expert_names
            and (expert_tp != layout.tp or settings.get("moe_extended_tp")),
            "interleaved gate and up rows": layout.tp > 1
            and any(value for field, value in settings.items() if str(field).endswith("interleave_size")),
            "expert parallelism with no file for each expert rank": Layout.of(settings).ep > layout.ep,
        }
        for feature in filter(unsupported.get, unsupported):
            raise CheckpointError(
                f"{self._source} uses {feature}, so its per-rank files cannot be merged. "
                "Have the trainer save it once as a distributed checkpoint."
            )

    def _check_layer_count(self, layers: Mapping[str, int]) -> None:
        stated = self._settings.get("num_layers")
        if self._layout.pp > 1 and len(layers) == 1 and type(stated) is int and stated not in layers.values():
            raise DamagedCheckpointError(
                f"The stages of {self._source} hold {sum(layers.values())} layers, but num_layers is {stated}."
            )

    def _drop_tied_copy(self, held: dict[str, list[list[Any]]]) -> None:
        """The last stage needs the embedding too, and saves its own copy."""
        for copy in list(filter(_TIED_COPY.search, held)):
            prefix = _TIED_COPY.sub("", copy)
            for name in filter(held.__contains__, _embedding_names(prefix)):
                if any(_known_to_differ(a[0], b[0]) for a, b in zip(held[name], held[copy], strict=True)):
                    self.problems.append(f"{copy} should be a copy of {name}, but differs from it. Both are kept.")
                else:
                    del held[copy]

    def _join(self, name: str, parts: list[list[Any]]) -> Any:
        first = parts[0][0]
        if not is_weight(name, first):
            return first
        rule = split_rule(name, is_gated(self._settings))
        known = bool(rule or _ON_EVERY_RANK.search(name))
        for copies in parts if rule else [[copy for part in parts for copy in part]]:
            if any(_known_to_differ(copies[0], copy, read=not known) for copy in copies[1:]):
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


def _embedding_names(prefix: str) -> list[str]:
    return [f"{prefix}{legacy}embedding.word_embeddings.weight" for legacy in ("", "language_model.")]


def split(entries: Entries, layout: Layout, settings: Mapping[str, Any]) -> dict[Rank, Entries]:
    """The inverse of `Merger.merge`, for tensor and pipeline parallelism. Every refusal comes before any reading."""
    layers = _count(_LAYER, entries)
    if layout.pp > 1 and (len(layers) != 1 or sum(layers.values()) % layout.pp):
        raise CheckpointError(
            f"Cannot split {sum(layers.values())} layers over {layout.pp} pipeline stages: the model needs one "
            "stack of layers, of which every stage takes as many."
        )
    if layout.pp > 1 and is_tied(settings) and not any(map(_TIED_COPY.search, entries)):
        for match in list(filter(None, map(_EMBEDDING.fullmatch, entries))):
            copy = f"{match[1]}{'word_embeddings' if match[2] else 'output_layer'}.weight"
            entries = {**entries, copy: entries[match[0]]}
    states: dict[Rank, Entries] = {rank: {} for rank in layout.ranks()}
    for name, value in entries.items():
        parts = _cut(name, value, layout.tp, is_gated(settings))
        for pp, local_name in _stages(name, layout.pp, sum(layers.values()) // layout.pp):
            for tp, part in enumerate(parts):
                states[Rank(tp, pp)][local_name] = part
    return states


def _cut(name: str, value: Any, tp: int, gated: bool) -> Sequence[Any]:
    if tp == 1 or not is_weight(name, value):
        return [value] * tp
    if rule := split_rule(name, gated):
        return rule.split(value, tp, name)
    if value.ndim > 1 and not _ON_EVERY_RANK.search(name):
        raise CheckpointError(f"Cannot split {name!r} over {tp} ranks: it is not a tensor of Megatron's GPT models.")
    return [value] * tp


def _stages(name: str, pp: int, layers_per_stage: int) -> list[tuple[int, str]]:
    """The stages that hold an entry, and its name in each."""
    if pp == 1:
        return [(0, name)]
    if match := _LAYER.search(name):
        stage = int(match[2]) // layers_per_stage
        return [(stage, _renumbered(_LAYER, name, {match[1]: -stage * layers_per_stage}))]
    if re.search(r"\bembedding\.", name):
        return [(0, name)]
    if re.search(r"final_(layer)?norm|output_layer", name) or _TIED_COPY.search(name):
        return [(pp - 1, name)]
    if "inv_freq" in name:
        return [(stage, name) for stage in range(pp)]
    raise CheckpointError(f"Cannot tell which pipeline stage holds {name!r}: it is not part of Megatron's GPT models.")
