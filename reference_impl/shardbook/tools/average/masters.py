"""Set an optimizer's master weights to the averaged weights, which they would otherwise overwrite on resuming."""

from collections.abc import Mapping

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, DamagedCheckpointError
from shardbook.models import placement
from shardbook.models.masters import in_step, named_masters
from shardbook.models.optimizer import BUCKETS, optimizer_format
from shardbook.team import Team
from shardbook.tensors import LazyTensor, concatenate, finish_checks, resized

#: The key of a weight, some of its master weights, and the same part of the weight.
Pair = tuple[str, LazyTensor, LazyTensor]


def averaged_masters(
    newest: Checkpoint, means: Mapping[str, LazyTensor], block_bytes: int, team: Team
) -> tuple[dict[str, LazyTensor], str]:
    """The tensors to put in the place of the master weights or, if there are none, maybe why. Collective.

    They are replaced only if all of them round to the weights of `newest`, which shows that they are what they seem.
    """
    found = optimizer_format(newest)
    try:
        replaced, pairs = (_in_buckets if found and found.name == BUCKETS else _by_name)(newest, means)
    except DamagedCheckpointError:
        raise
    except CheckpointError as error:
        return {}, str(error)
    mine = team.share(pairs, lambda pair: pair[1].nbytes)
    wrong = next((pair for pair in mine if not in_step(*pair[1:], block_bytes)), None)
    if wrong:
        finish_checks(wrong[1:])  # if a flipped bit is the cause, say so
    if key := team.agree(wrong and wrong[0], lambda keys: min(filter(None, keys), default=None)):
        return {}, f"Those of {key} do not round to that weight in {newest.location}."
    return replaced, ""


def _by_name(newest: Checkpoint, means: Mapping[str, LazyTensor]) -> tuple[dict[str, LazyTensor], list[Pair]]:
    replaced, pairs = {}, []
    for name, key in named_masters(newest).items():
        if key is None or key not in means:
            raise CheckpointError(f"No weight has the name and the shape of {name}.")
        replaced[name] = means[key].to(newest.tensors[name].dtype)
        pairs.append((key, newest.tensors[name], newest.tensors[key]))
    return replaced, pairs


def _in_buckets(newest: Checkpoint, means: Mapping[str, LazyTensor]) -> tuple[dict[str, LazyTensor], list[Pair]]:
    tensors, places = newest.tensors, placement.places(newest)
    by_bucket: dict[str, list[placement.Place]] = {}
    for place in places:
        by_bucket.setdefault(f"{place.bucket}.param", []).append(place)
    replaced = {}
    for name, held in by_bucket.items():
        ends = [*(place.start for place in held[1:]), tensors[name].numel]
        parts = [
            resized(place.weight(means).reshape([place.box.numel]), 0, end - place.start)
            for place, end in zip(held, ends, strict=True)
        ]
        replaced[name] = concatenate([part.to(tensors[name].dtype) for part in parts], 0, name)
    return replaced, [(place.key, place.state(tensors), place.weight(tensors)) for place in places]
