"""Training data that needs no download."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class ToyLanguage:
    """An endless, numbered set of token sequences with a rule to learn.

    Half of all tokens are a fixed function of the token before, 40% of the one before that, and the rest are noise.
    So a model needs attention to do well, and with 64 tokens its loss can fall from 4.16 to about 1.4.
    A sample depends only on its number, so every layout of ranks sees the same data.
    """

    vocab_size: int = 64
    sequence_length: int = 32
    seed: int = 0

    def batch(self, first: int, count: int, validation: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the tokens and next-token targets of ``count`` samples, from number ``first`` on."""
        rules = np.random.default_rng(self.seed)
        after_one, after_two = rules.permutation(self.vocab_size), rules.permutation(self.vocab_size)

        streams = [np.random.default_rng([self.seed, 1 + validation, number]) for number in range(first, first + count)]
        length = self.sequence_length + 1
        tokens = np.stack([stream.integers(self.vocab_size, size=length) for stream in streams])
        dice = np.stack([stream.random(length) for stream in streams])
        for at in range(2, length):
            by_rule = np.where(dice[:, at] < 0.5, after_one[tokens[:, at - 1]], after_two[tokens[:, at - 2]])
            tokens[:, at] = np.where(dice[:, at] < 0.9, by_rule, tokens[:, at])
        return torch.tensor(tokens[:, :-1]), torch.tensor(tokens[:, 1:])
