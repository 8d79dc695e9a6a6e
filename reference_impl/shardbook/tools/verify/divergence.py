"""Tell the infinities of a run that diverged from those put there on purpose, as in a mask or a best loss so far."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from shardbook.models.optimizer import is_optimizer_state

_MOMENT = re.compile(r"exp_avg|momentum_buffer")
_PARAMETER = re.compile(r"(^|\.)(weight|bias)$")


@dataclass
class NonFinite:
    """The values of one chunk that are not finite."""

    first: list[int]
    has_nan: bool = False
    positive: int = 0
    negative: int = 0

    def add(self, values: torch.Tensor) -> None:
        negative = int((values.real == -math.inf).count_nonzero())
        self.has_nan |= bool(values.isnan().any())
        self.positive += int(values.isinf().count_nonzero()) - negative
        self.negative += negative


def judge(
    name: str, numel: int, chunks: Sequence[NonFinite], has_values: bool
) -> Literal["meant", "unclear", "diverged"]:
    """What the NaN and Inf of a whole tensor mean. `has_values` says whether any finite element is not zero."""
    is_trained_state = _MOMENT.search(name) or (is_optimizer_state(name) and "param_groups" not in name)
    if is_trained_state or any(chunk.has_nan for chunk in chunks):
        return "diverged"
    positive, negative = sum(chunk.positive for chunk in chunks), sum(chunk.negative for chunk in chunks)
    infinite = positive + negative
    masks_a_part = not positive and infinite < numel
    if masks_a_part and not has_values:
        return "meant"
    if _PARAMETER.search(name) and not masks_a_part:  # GPT-2 calls its mask `bias`
        return "diverged"
    if numel == 1:
        return "meant"
    # Overflow strikes here and there, and with either sign. A fill takes much of the tensor, and has one sign.
    is_fill = infinite == numel or max(positive, negative) == infinite >= max(2, numel / 4)
    return "unclear" if is_fill else "diverged"
