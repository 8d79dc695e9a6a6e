"""What a model family's table is made of. Each row serves both directions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import torch

from shardbook.geometry import Box
from shardbook.models.keys import OUTPUT, respelled
from shardbook.models.parts import Fusion, Length, Part, usual_part
from shardbook.models.settings import TIED, Settings, every_layer
from shardbook.tensors import Computed, LazyTensor, concatenate

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Field:
    """A field of Hugging Face's config.json, and the Megatron setting that means the same.

    Args:
        name: The name in config.json.
        setting: The name of the setting, or None if Megatron has none. Then only `default` can be converted,
            unless the field has a `write` and another field's `read` takes it into account.
        default: What transformers assumes when the field is absent.
        values: The setting's value for each value of the field, if they are spelled differently.
        read: Computes the setting from the whole config and the other settings, if it has to be computed.
        write: Computes the field from the settings, if it has to be computed.
    """

    name: str
    setting: str | None
    default: Any = None
    values: Mapping[Any, Any] | None = None
    _: KW_ONLY
    read: Callable[[Config, Settings], Any] | None = None
    write: Callable[[Settings], Any] | None = None


@dataclass(frozen=True)
class Weight:
    """A Megatron weight, and the Hugging Face weights that it is made of.

    Names may hold ``{layer}`` and ``{expert}``. The extra layers of multi-token prediction come after the decoder's,
    and ``{mtp}`` numbers them from 0. For the weights that most GPTs have, such as ``linear_qkv.weight``, the shape,
    the split and the fusion are known from the name, so a row may leave them out.

    Args:
        megatron: Megatron Core's name for it, with or without Transformer Engine.
        hf: One name; or gate and up, for ``linear_fc1``; or query, key and value, for ``linear_qkv``. One name for
            ``linear_qkv`` is a weight with all queries, then all keys, then all values. A name that ends in
            ``[{expert}]`` is a slice of one tensor that stacks all experts.
        transposed: Whether Hugging Face stores ``[in, out]``, where Megatron stores ``[out, in]``.
        only_if: A setting, or a function of the settings, without which the weight does not exist.
        shape: For each axis of Megatron's weight, the setting or the function of the settings that gives its length.
        split: The axis that tensor parallelism cuts, or None if every rank has the whole weight.
        fusion: How the rows of several Hugging Face weights are interleaved, or None if they follow one another.
        layers: A function of the settings that lists the layers which have the weight. By default all have it.
        alternating: Whether Hugging Face's one weight has a gate row and an up row in turn.
        float32: Whether the weight keeps its precision when the others are cast.
    """

    megatron: str
    hf: str | tuple[str, ...]
    transposed: bool = False
    only_if: str | Callable[[Settings], Any] | None = None
    _: KW_ONLY
    shape: tuple[Length, ...] | None = None
    split: int | None = None
    fusion: Fusion | None = None
    layers: Callable[[Settings], Iterable[int]] = every_layer
    alternating: bool = False
    float32: bool = False

    @property
    def hf_names(self) -> tuple[str, ...]:
        """`hf`, always as a tuple."""
        return (self.hf,) if isinstance(self.hf, str) else self.hf

    @cached_property
    def part(self) -> Part:
        """The shape, split and fusion: those that the row states, or else the usual ones."""
        usual = Part() if self.shape else usual_part(respelled(self.megatron))
        split = usual.split if self.split is None else self.split
        return Part(self.shape or usual.shape, split, self.fusion or usual.fusion)

    def places(self, settings: Settings) -> Iterator[dict[str, int]]:
        """The numbers to put into the names, once for each time that a model with these settings has the weight."""
        wanted = settings.get(self.only_if) if isinstance(self.only_if, str) else (self.only_if or bool)(settings)
        if not wanted or (self.megatron == OUTPUT and settings[TIED]):
            return
        is_in_layers = "{layer}" in self.megatron or "{mtp}" in self.megatron
        for layer in self.layers(settings) if is_in_layers else [-1]:
            for expert in range(settings["num_moe_experts"] or 0) if "{expert}" in self.megatron else [0]:
                yield {"layer": layer, "expert": expert, "mtp": layer - settings["num_layers"]}

    def fuse(self, parts: Sequence[LazyTensor], settings: Settings, name: str = "a weight") -> LazyTensor:
        """Make Megatron's tensor from Hugging Face's. They may also be the weights' moments, scales or LoRA factors."""
        parts, fusion = [_transposed(part) if self.transposed else part for part in parts], self.part.fusion
        if self.alternating:
            parts = [_every_other_row(parts[0], first) for first in (0, 1)]
        if fusion is None:
            return concatenate(parts, 0, name)
        return fusion.interleave(fusion.cut(parts[0], settings) if len(parts) == 1 else parts, settings, name)

    def unfuse(self, fused: LazyTensor, settings: Settings) -> list[LazyTensor]:
        """Undo `fuse`."""
        fusion = self.part.fusion
        parts = fusion.separate(fused, settings) if fusion else fused.split(0, len(self.hf_names))
        if len(self.hf_names) == 1:
            parts = [_rows_in_turn(fused.split(0, 2)) if self.alternating else concatenate(parts)]
        return [_transposed(part) if self.transposed else part for part in parts]


def _transposed(tensor: LazyTensor) -> LazyTensor:
    # Rows of the result are columns in the file. Reading sparsely skips what lies between them.
    view = tensor.permute(1, 0)
    return Computed(view.shape, view.dtype, lambda box: view.read_box(box, sparse=True), [tensor])


def _with_rows(box: Box, start: int, stop: int) -> Box:
    return Box((start, *box.offset[1:]), (stop - start, *box.shape[1:]))


def _every_other_row(tensor: LazyTensor, first: int) -> LazyTensor:
    def compute(box: Box) -> torch.Tensor:
        return tensor.read_box(_with_rows(box, 2 * box.offset[0], 2 * box.end[0]), sparse=True)[first::2]

    return Computed((tensor.shape[0] // 2, *tensor.shape[1:]), tensor.dtype, compute, [tensor])


def _rows_in_turn(pair: Sequence[LazyTensor]) -> LazyTensor:
    def compute(box: Box) -> torch.Tensor:
        halved = _with_rows(box, box.offset[0] // 2, (box.end[0] + 1) // 2)
        rows = torch.stack([each.read_box(halved, sparse=True) for each in pair], dim=1).flatten(0, 1)
        return rows[box.offset[0] % 2 :][: box.shape[0]]

    return Computed((2 * pair[0].shape[0], *pair[0].shape[1:]), pair[0].dtype, compute, pair)


@dataclass(frozen=True)
class Family:
    """Everything that converting one architecture needs to know.

    Args:
        name: What people call it.
        model_type: The ``model_type`` in config.json.
        architecture: The transformers class.
        fixed: The settings that all its models have, where they are not Megatron's defaults.
        fields: The settings that config.json states. Of two with the same name, the later counts.
        weights: Its weights.
        buffers: For tensors that are not weights, a regular expression for the name, and what they are.
        as_saved: A function that gives a state dict the names that ``save_pretrained`` would, if they differ.
        as_read: A function of a config that gives the fields which it spells in another way than `fields` does.
        built_by: A regular expression for the classes and layer specs by which NeMo and Megatron-Bridge build it.
        as_recorded: A function that rewrites the record of such a class, so that it states what the class does in
            code. It raises `ValueError` for a record that it does not understand.
        harmless: Fields of config.json that do not change what the model computes. Unknown fields are reported.
        token_ids: The bos, eos and pad ids that transformers assumes when config.json has none.
        copies: For weights that some files repeat, a regular expression for the copy's name, and the original's name.
        optional: Settings whose weights transformers does not save, so that a config may promise them in vain.
        refusals: A function of the settings that names those for which Megatron and transformers disagree.
        remarks: Likewise, for a disagreement so small that it is reported and not refused.
    """

    name: str
    model_type: str
    architecture: str
    fixed: Mapping[str, Any]
    fields: Sequence[Field]
    weights: Sequence[Weight]
    buffers: Mapping[str, str] = field(default_factory=dict)
    as_saved: Callable[[dict[str, LazyTensor]], dict[str, LazyTensor]] = dict
    _: KW_ONLY
    as_read: Callable[[Config], Config] = lambda config: {}
    built_by: str | None = None
    as_recorded: Callable[[Config], Config] = dict
    harmless: Sequence[str] = ()
    token_ids: tuple[int | None, int | None, int | None] = (None, None, None)
    copies: Mapping[str, str] = field(default_factory=dict)
    optional: Sequence[str] = ()
    refusals: Callable[[Settings], Iterable[str]] = lambda settings: ()
    remarks: Callable[[Settings], Iterable[str]] = lambda settings: ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", list({each.name: each for each in self.fields}.values()))

    def hf_name(self, megatron: str) -> str:
        """The first Hugging Face name in the row for this Megatron name."""
        return next((row.hf_names[0] for row in self.weights if row.megatron == megatron), "")
