"""What calibration remembers about the input of a linear layer. Its size hardly depends on the length of the text."""

import torch

_SAMPLE_ROWS = 512
_GRAM_BLOCKS = 6


class InputStatistics:
    """Running sums over the batches of inputs, each [windows, tokens, channels], that are given to `add`."""

    def __init__(self, total_tokens: int, correlations: bool) -> None:
        self._stride = max(1, total_tokens // _SAMPLE_ROWS) | 1  # odd, so that samples fall on all positions
        self._correlations = correlations
        self._peaks: list[torch.Tensor] = []
        self._samples: list[torch.Tensor] = []
        self._sums: torch.Tensor | None = None
        self.tokens = 0

    def add(self, inputs: torch.Tensor) -> None:
        rows = inputs.flatten(0, 1)
        self._peaks.append(inputs.abs().amax(dim=1))
        self._samples.append(rows[(self._stride // 2 - self.tokens) % self._stride :: self._stride].clone())
        self.tokens += len(rows)
        channels = rows.shape[1]
        if self._sums is None:
            self._sums = rows.new_zeros((channels, channels) if self._correlations else (channels,))
        if not self._correlations:
            self._sums += rows.square().sum(dim=0)
            return
        # The matrix is symmetric, so the blocks above its diagonal are left out.
        width = max(64, channels // _GRAM_BLOCKS)
        for start in range(0, channels, width):
            stop = start + width
            self._sums[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])

    @property
    def peaks(self) -> torch.Tensor:
        """The largest magnitude of each channel in each window."""
        return torch.cat(self._peaks)

    @property
    def sample(self) -> torch.Tensor:
        """A few of the inputs, evenly spaced."""
        return torch.cat(self._samples)

    @property
    def energy(self) -> torch.Tensor:
        """The mean square of each channel."""
        assert self._sums is not None
        return (self._sums.diagonal() if self._correlations else self._sums) / self.tokens

    def gram(self) -> torch.Tensor | None:
        """The mean of the product of each pair of channels, if correlations were asked for."""
        if self._sums is None or not self._correlations:
            return None
        return self._sums.tril().add_(self._sums.tril(-1).T).div_(self.tokens)
