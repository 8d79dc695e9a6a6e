"""Rounding that makes up for its own errors.

When a weight is rounded, the layer's output moves by the error times one input channel. If that channel can be
predicted from others, their weights can cancel most of the move before they are rounded in turn. This is GPTQ, in
the form that needs one Cholesky factor and no inverse.
"""

from typing import NamedTuple

import torch

from shardbook.models.codes import nearest_code

_BLOCK_WIDTHS = (256, 32)


class Feedback(NamedTuple):
    """How much of each column's rounding error to add to the columns that are still to be rounded."""

    #: The columns, sorted by the size of their inputs. They are rounded from last to first.
    order: torch.Tensor
    #: ``shifts[i, j]`` is the share of the error of column ``order[i]`` that goes to column ``order[j]``, for j < i.
    shifts: torch.Tensor
    #: For each channel, the part of its mean square that the channels rounded after it cannot predict.
    unpredictable: torch.Tensor

    @classmethod
    def of(cls, gram: torch.Tensor, tokens: int) -> "Feedback":
        energy = gram.diagonal()
        order = energy.argsort()  # the largest channels are rounded first, while the others can still make up for them
        size = energy[order].clamp(min=energy.median().item() * 1e-4 + 1e-20).sqrt()
        correlation = gram[order][:, order].div_(size).div_(size[:, None])
        # With few tokens for each channel, part of every correlation is chance and would not hold on other text.
        correlation.diagonal().fill_(1.01 + 1.5 * len(gram) / tokens)
        factor = torch.linalg.cholesky(correlation).mul_(size[:, None])
        pivots = factor.diagonal().clone()
        return cls(order, factor.div_(pivots), pivots.square()[order.argsort()])


def round_with_feedback(weight: torch.Tensor, steps: torch.Tensor, kind: str, feedback: Feedback) -> torch.Tensor:
    """The codes for `weight`, given the step of each of its elements."""
    weights, steps = weight.T[feedback.order], steps.expand_as(weight).T[feedback.order]
    wanted, errors, codes = weights.clone(), weights.clone(), torch.empty_like(weights)

    def round_columns(start: int, stop: int, widths: tuple[int, ...]) -> None:
        # Errors reach distant columns a block at a time, which turns most of the work into large matrix products.
        if widths:
            for first in reversed(range(start, stop, widths[0])):
                last = min(stop, first + widths[0])
                round_columns(first, last, widths[1:])
                wanted[start:first].addmm_(feedback.shifts[first:last, start:first].T, errors[first:last])
            return
        for column in reversed(range(start, stop)):
            done = slice(column + 1, stop)
            target = wanted[column].addmv_(errors[done].T, feedback.shifts[done, column])
            codes[column] = code = nearest_code(target.div_(steps[column]), kind)
            errors[column].addcmul_(code, steps[column], value=-1)

    round_columns(0, len(weights), _BLOCK_WIDTHS)
    return codes[feedback.order.argsort()].T
