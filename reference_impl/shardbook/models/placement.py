"""Where each weight's state lies in the nameless buckets of Megatron's ``dp_reshardable`` optimizer format.

Each rank has a buffer for each of its pipeline stages, cut into buckets. It holds the rank's slices of the parameters
in the reverse of their `registration`, each from a multiple of 64. Whoever uses the map must hold the master weights
against the weights, which confirms it.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.geometry import Box
from shardbook.models import keys, registration
from shardbook.models.buckets import ALIGNMENT, BUCKET
from shardbook.models.masters import rounds_to, unlike_masters
from shardbook.models.optimizer import is_optimizer_state
from shardbook.models.record import Fields, Framework, Record, record_of
from shardbook.models.registration import Parameter, size
from shardbook.tensors import LazyTensor

_GROUP = re.compile(r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)")
_STANDARD_SPEC = re.compile(
    r"megatron\.(core|bridge)\..*\.((default|local|transformer_engine)_layer|get_gpt_(decoder_block|layer_\w+))_spec"
)
_PROBE = 256
#: A buffer's optimizer, by its place in the chain; its rank; and its number on that rank.
Buffer = tuple[int, int, int]
#: The names of each buffer's buckets, in order.
Buffers = dict[Buffer, list[str]]
#: A rank's part of one parameter: the weight's key, and the boxes that follow one another without a gap.
Slice = tuple[str, list[Box]]


class Place(NamedTuple):
    """The state of `box` of the weight `key` is flat in the tensors ``<bucket>.<kind>``, from `start` on."""

    key: str
    box: Box
    bucket: str
    start: int

    def state(self, tensors: Mapping[str, LazyTensor], kind: str = "param") -> LazyTensor:
        return tensors[f"{self.bucket}.{kind}"].narrow(0, self.start, self.box.numel).reshape(self.box.shape)

    def weight(self, tensors: Mapping[str, LazyTensor]) -> LazyTensor:
        return tensors[self.key].window(self.box)


def places(checkpoint: Checkpoint) -> list[Place]:
    """Every slice of a weight in the buckets. One that several ranks hold has a place for each."""
    record, tensors = record_of(checkpoint), checkpoint.tensors
    if record is None or "tensor_model_parallel_size" not in record.fields:
        raise CheckpointError("It has neither Megatron-LM's arguments nor a run_config.yaml to give its layout.")
    if reason := unlike_masters(checkpoint):
        raise CheckpointError(f"The run used {reason}, so its master weights cannot confirm which weight lies where.")
    if record.fields.get("overlap_param_gather_with_optimizer_step"):
        raise CheckpointError("With overlap_param_gather_with_optimizer_step, it has optimizers of an unknown layout.")
    weights = {name: tensor for name, tensor in tensors.items() if not is_optimizer_state(name)}
    buffers, uses_engine = _buffers(tensors), record.fields.get("transformer_impl") != "local"

    # A record does not always say truly which layer spec ran, so try the order of each.
    fitting: list[list[Place]] = []
    refusals = []
    for transformer_engine in (uses_engine, not uses_engine):
        try:
            every = registration.parameters(weights, record.fields, transformer_engine)
            fitting.append(list(_placed(every, record.fields, buffers, tensors)))
        except CheckpointError as error:
            refusals.append(error)
    if not fitting:
        raise refusals[0]
    if fitting[0] != fitting[-1]:
        first, second = fitting
        fitting = [a for a, b in ((first, second), (second, first)) if _seems_right(a, b, tensors)] or [first]
    if fitting[0] != fitting[-1] or not _has_standard_layers(record):
        _refuse_twins(fitting[0], tensors)
    return fitting[0]


def _seems_right(ours: list[Place], theirs: list[Place], tensors: Mapping[str, LazyTensor]) -> bool:
    """Look at the start of the largest weight that two orders put in different places."""
    place = max(set(ours) - set(theirs), key=lambda each: (each.box.numel, each))
    start = next(Box.whole(place.box.shape).blocks(_PROBE))
    return rounds_to(place.state(tensors).read_box(start), place.weight(tensors).read_box(start))


def misplaced(checkpoint: Checkpoint, key: str) -> CheckpointError:
    """The refusal for a master weight that does not confirm its place."""
    cause = "the weights were changed after the save, or its layers are not built as Megatron's GPTModel builds them"
    if "average" in checkpoint.notes:
        cause = "it is an average that has the master weights of its newest input"
    return CheckpointError(f"The master weights in the place of {key} do not round to that weight: {cause}.")


def _buffers(tensors: Mapping[str, LazyTensor]) -> Buffers:
    """The buckets, each of which has a flat tensor for the master weights and one as long for every other kind."""
    numbered, kinds = set(), set()
    for name in filter(is_optimizer_state, tensors):
        bucket = BUCKET.fullmatch(name)
        if not bucket or not (group := _GROUP.fullmatch(bucket["group"])):
            raise CheckpointError(f"{name} is optimizer state that is in no bucket.")
        stem, _, kind = name.rpartition(".")
        numbered.add(((int(group[1] or 0), int(group[2]), int(bucket["buffer"])), int(bucket["bucket"]), stem))
        kinds.add(kind)
    buffers: Buffers = {}
    for buffer, _, stem in sorted(numbered):
        parts = [tensors.get(f"{stem}.{kind}") for kind in ("param", *kinds)]
        if any(each is None or each.ndim != 1 or each.shape != getattr(parts[0], "shape", None) for each in parts):
            raise CheckpointError(
                f"{stem} should have flat tensors of one length for {some(sorted({'param', *kinds}))}."
            )
        if "uint8" in stem:
            raise CheckpointError(f"{stem} is for FP8 or FP4 parameters, which their master weights do not round to.")
        if not tensors[f"{stem}.param"].dtype.is_floating_point:
            raise CheckpointError(f"{stem} has a precision-aware optimizer's remainders in place of master weights.")
        buffers.setdefault(buffer, []).append(stem)
    return buffers


def _placed(
    every: list[Parameter], fields: Fields, buffers: Buffers, tensors: Mapping[str, LazyTensor]
) -> Iterator[Place]:
    unused = dict(buffers)
    for buffer, slices in _held(every, fields):
        if buffer not in unused:
            raise CheckpointError(f"By the recorded layout, a rank holds {slices[0][0]} in a buffer that is not there.")
        yield from _filled(slices, unused.pop(buffer), tensors)
    if unused:
        raise CheckpointError(f"The recorded layout has no weights for {some(next(iter(unused.values())), 1)}.")


def _held(every: list[Parameter], fields: Fields) -> Iterator[tuple[Buffer, list[Slice]]]:
    """Each buffer, with its slices in the order of registration."""
    tp, pp, ep = (size(fields, kind) for kind in ("tensor_model", "pipeline_model", "expert_model"))
    expert_tp = size(fields, "expert_tensor", tp)
    experts = 1 + max(each.expert or 0 for each in every)
    apart = ep > 1 or expert_tp != tp  # then the routed experts have an optimizer of their own
    counts: dict[tuple[int, int], int] = {}

    def buffer(
        chained: int, group: int, held: list[Parameter], rank: int, ranks: int
    ) -> Iterator[tuple[Buffer, list[Slice]]]:
        if held:
            counts[chained, group] = number = counts.get((chained, group), -1) + 1
            yield (chained, group, number), [(each.key, each.boxes(rank, ranks)) for each in held]

    for stage, held in enumerate(registration.stages(every, fields)):
        dense = [each for each in held if each.expert is None or not apart]
        for rank in range(tp if dense else 0):
            yield from buffer(0, rank + tp * (stage % pp), dense, rank, tp)
        for share in range(min(ep, experts) if apart else 0):
            local = [each for each in held if each.expert is not None and each.expert * ep // experts == share]
            for rank in range(expert_tp if local else 0):
                yield from buffer(1, rank + expert_tp * (share + ep * (stage % pp)), local, rank, expert_tp)


def _filled(slices: list[Slice], buckets: list[str], tensors: Mapping[str, LazyTensor]) -> Iterator[Place]:
    """Fill each bucket to its stored length, and then go on in the next. No parameter spans two."""
    pending = list(slices)
    for bucket in buckets:
        start, length = 0, tensors[f"{bucket}.param"].numel
        while start < length and pending and start + sum(box.numel for box in pending[-1][1]) <= length:
            key, boxes = pending.pop()
            for box in boxes:
                yield Place(key, box, bucket, start)
                start += box.numel
            start += -start % ALIGNMENT
        if start < length:
            break
    if pending or start < length:
        flaw = f"has no room for {pending[-1][0]}" if pending else "is longer than its weights"
        raise CheckpointError(
            f"{bucket} {flaw}. Some weights were frozen, or the run did not have the layout that it recorded."
        )


def _has_standard_layers(record: Record) -> bool:
    """Whether Megatron's own layer specs built the model, so that the order is known without looking at values."""
    if record.framework is Framework.MEGATRON_LM:
        return not record.fields.get("spec")
    spec = record.fields.get("transformer_layer_spec")
    return bool(_STANDARD_SPEC.fullmatch(str(spec.get("_target_") if isinstance(spec, Mapping) else spec)))


def _refuse_twins(found: list[Place], tensors: Mapping[str, LazyTensor]) -> None:
    """Equal weights in one buffer could change places, and their master weights would still round to them."""
    seen: dict[object, list[Place]] = {}
    for place in found:
        flat = place.weight(tensors).reshape([place.box.numel])
        buffer = place.bucket.rpartition(".")[0]
        alike = seen.setdefault((buffer, flat.numel, *flat[:_PROBE].tolist()), [])
        for other in alike:
            is_copy = (other.key, other.box) == (place.key, place.box)
            if not is_copy and keys.same_values(other.weight(tensors).reshape(flat.shape), flat):
                names = f"two parts of {place.key}" if other.key == place.key else f"{other.key} and {place.key}"
                raise CheckpointError(
                    f"The order of the parameters is not certain for this layer spec, and {names} are equal, "
                    "so their master weights cannot tell them apart. They may differ in a later checkpoint."
                )
        alike.append(place)
