"""Choose the scales and the codes for the linear layers that share one input.

Rounding with step s adds noise of variance s^2 / 12. That lets every search below score a candidate from a few
statistics, without running the layer again.
"""

from typing import NamedTuple

import torch

from shardbook.models.codes import CODE_RANGE, nearest_code, rounded
from shardbook.models.tensorrt_llm import Scheme
from shardbook.tools.quantize.rounding import Feedback, round_with_feedback
from shardbook.tools.quantize.statistics import InputStatistics

_TINY = 1e-12
_STRENGTHS = (0.0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_HEADROOMS = (1.0, 1.2, 1.4, 1.7, 2.0)
_FP8_SHIFTS = 12
_CLIPS = (1.0, 0.94, 0.88, 0.82, 0.76, 0.7)
#: How much more new text is assumed to be clipped than a held-out window of the calibration text.
_NOVELTY = 3


class Quantized(NamedTuple):
    """A weight matrix as ``codes * steps * smoothing``, and the step for the layer's smoothed input."""

    codes: torch.Tensor
    #: [1, 1] for FP8, [rows, 1] for INT8, [rows, groups] for INT4.
    steps: torch.Tensor
    smoothing: torch.Tensor
    input_step: torch.Tensor | None

    def weight(self) -> torch.Tensor:
        return self.codes * _spread(self.steps, self.codes) * self.smoothing

    def chunk(self, count: int) -> list["Quantized"]:
        """Equal blocks of rows."""
        steps = self.steps.chunk(count) if len(self.steps) > 1 else [self.steps] * count
        return [
            self._replace(codes=codes, steps=each) for codes, each in zip(self.codes.chunk(count), steps, strict=True)
        ]


def quantize_matrix(
    weight: torch.Tensor, inputs: InputStatistics | None, scheme: Scheme, group_size: int, dtype: torch.dtype
) -> Quantized:
    """Quantize `weight`, [outputs, inputs]. Only weight-only INT8 can do without `inputs`."""
    smoothing = torch.ones_like(weight[0])
    feedback, cost, input_step = None, smoothing, None
    if inputs is not None:
        gram = inputs.gram()
        feedback = None if gram is None else Feedback.of(gram, inputs.tokens)
        # What a unit of squared error in a column's weights adds to the squared error of the output.
        cost = inputs.energy if feedback is None else feedback.unpredictable
        if scheme.weights == "int4":
            smoothing = _protect_channels(weight, cost, group_size, dtype)
        elif scheme.inputs == "int8":
            smoothing, input_step = _smooth_inputs(weight, cost, inputs, dtype)
        elif scheme.inputs == "fp8":
            input_step = _fp8_input_step(weight, inputs)

    smoothed = weight / smoothing
    steps = plain_steps(smoothed, scheme.weights, group_size)
    if scheme.weights == "int4":
        steps = _clip(smoothed, steps, cost * smoothing.square())
    if feedback is None:
        codes = nearest_code(smoothed / _spread(steps, weight), scheme.weights)
    else:
        codes = round_with_feedback(weight, _spread(steps, weight) * smoothing, scheme.weights, feedback)
    return Quantized(codes, steps, smoothing, input_step)


def plain_steps(weight: torch.Tensor, kind: str, group_size: int) -> torch.Tensor:
    """The steps that give the highest code to the largest weight: of the matrix, of each row, or of each group."""
    peaks = weight.abs().unflatten(1, (-1, group_size if kind == "int4" else weight.shape[1])).amax(dim=2)
    return (peaks.amax(dim=0, keepdim=True) if kind == "fp8" else peaks).clamp(min=_TINY) / CODE_RANGE[kind][1]


def _spread(steps: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return steps if steps.shape[1] == 1 else steps.repeat_interleave(weight.shape[1] // steps.shape[1], dim=1)


def _floored(sizes: torch.Tensor) -> torch.Tensor:
    """A channel that was silent may speak on other text, so it is given a typical size."""
    heard = sizes > 1e-9
    typical = sizes[heard].median().item() if heard.any() else 1.0
    return torch.where(heard, sizes.clamp(min=typical / 100), typical)


def _smoothings(weight_size: torch.Tensor, input_size: torch.Tensor, dtype: torch.dtype) -> list[torch.Tensor]:
    """Candidates that move a growing share of each input channel's size into its weights, as `dtype` stores them."""
    weight_size, input_size = _floored(weight_size), _floored(input_size)
    candidates = [weight_size ** (1 - strength) / input_size**strength for strength in _STRENGTHS]
    centred = [each / each.median() for each in candidates]
    return [each.clamp(1e-4, 1e2).to(dtype).float() for each in centred]  # within float16's normal numbers


def _weight_noise(
    magnitudes: torch.Tensor, smoothing: torch.Tensor, cost: torch.Tensor, group: int, kind: str
) -> float:
    steps = (magnitudes / smoothing).unflatten(1, (-1, group)).amax(dim=2) / CODE_RANGE[kind][1]
    return (steps.square().sum(dim=0) @ (cost * smoothing.square()).view(-1, group).sum(dim=1)).item() / 12


def _protect_channels(weight: torch.Tensor, cost: torch.Tensor, group_size: int, dtype: torch.dtype) -> torch.Tensor:
    """AWQ: enlarge the weights of the channels where errors cost most, so that their group's step is finer for them."""
    magnitudes = weight.abs()
    candidates = _smoothings(weight.square().mean(dim=0).sqrt(), cost.sqrt(), dtype)
    return min(candidates, key=lambda smoothing: _weight_noise(magnitudes, smoothing, cost, group_size, "int4"))


def _clip(weight: torch.Tensor, steps: torch.Tensor, cost: torch.Tensor) -> torch.Tensor:
    """For each group, the step with the least error. A finer one serves most weights and clips the largest."""
    groups, cost = weight.unflatten(1, (steps.shape[1], -1)), cost.view(steps.shape[1], -1)
    errors = [
        (rounded(groups, clip * steps[..., None], "int4").sub_(groups).square_().mul_(cost)).sum(2) for clip in _CLIPS
    ]
    return steps * steps.new_tensor(_CLIPS)[torch.stack(errors, dim=2).argmin(dim=2)]


def _smooth_inputs(
    weight: torch.Tensor, cost: torch.Tensor, inputs: InputStatistics, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """SmoothQuant: shrink the loud input channels, so that one step can serve them all. Gives that step too."""
    magnitudes, gain, peaks = weight.abs(), weight.square().sum(dim=0), inputs.peaks
    top_two = peaks.topk(min(2, len(peaks)), dim=0).values
    highest, runner_up = _floored(top_two[0]), _floored(top_two[-1])
    trials = []
    for strength, smoothing in zip(_STRENGTHS, _smoothings(magnitudes.amax(dim=0), highest, dtype), strict=True):
        weight_noise = _weight_noise(magnitudes, smoothing, cost, len(cost), "int8")
        for headroom in _HEADROOMS:
            step = headroom * (highest * smoothing).max() / 127
            reach = 127 * step / smoothing
            rounding = torch.minimum((reach / 127).square() / 12, inputs.energy)
            # Nothing seen here is clipped, but new text will be. To learn how much, treat each channel's peak as new:
            # compare it with the reach that the channel would have had without that window.
            excess = (highest - reach * (runner_up / highest) ** strength).relu()
            clipping = _NOVELTY * excess.square() / inputs.tokens
            trials.append((weight_noise + (gain @ (rounding + clipping)).item(), smoothing, step))
    return min(trials, key=lambda trial: trial[0])[1:]


def _fp8_input_step(weight: torch.Tensor, inputs: InputStatistics) -> torch.Tensor:
    """Some loud channels hardly vary, so shift FP8's grid, within one octave, until their values lie on it."""
    tight = inputs.peaks.max().clamp(min=_TINY) / CODE_RANGE["fp8"][1]
    sample, gain = inputs.sample, weight.square().sum(dim=0)
    loudness = (sample.square() @ gain).clamp(min=_TINY)  # each token counts alike, or one outlier would decide

    def error(step: torch.Tensor) -> float:
        return (((rounded(sample, step, "fp8") - sample).square() @ gain) / loudness).sum().item()

    return min((tight * 2 ** (shift / _FP8_SHIFTS) for shift in range(_FP8_SHIFTS)), key=error)
