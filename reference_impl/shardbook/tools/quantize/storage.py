"""Which factors and steps a file can hold. They are rounded first, so that the codes are chosen for the stored ones."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Storage:
    """What one matrix's smoothing factors and steps must fit."""

    #: The type of the tensor that holds the smoothing factors, and that of the steps.
    dtype: torch.dtype
    step_dtype: torch.dtype = torch.float32
    #: If the factors are folded into a norm, its gains.
    gains: torch.Tensor | None = None
    #: If they are folded into attention's values: the KV heads, and the attention heads that read each.
    heads: tuple[int, int] | None = None
    #: If the factors of the next matrix are folded into the steps of this one, those factors: [rows, 1].
    row_factors: torch.Tensor | float = 1.0

    def smoothing(self, wanted: torch.Tensor) -> torch.Tensor:
        if self.heads:
            by_head = wanted.view(*self.heads, -1)
            wanted = by_head.log().mean(dim=1, keepdim=True).exp().expand_as(by_head).flatten()
        if self.gains is None:
            return wanted.to(self.dtype).float()
        held = (wanted * self.gains).to(self.dtype).float() / self.gains
        return torch.where(held.isfinite() & (held > 0), held, 1.0)

    def weight_steps(self, wanted: torch.Tensor) -> torch.Tensor:
        return self.step(wanted * self.row_factors) / self.row_factors

    def step(self, wanted: torch.Tensor) -> torch.Tensor:
        """Round up, since a smaller step would clip, and float16 has few values as small as a step can be."""
        if self.step_dtype == torch.float32:
            return wanted
        nearest = wanted.to(self.step_dtype)
        return (nearest.view(torch.int16) + (nearest < wanted)).view(self.step_dtype).float()
