"""Choose the steps and the codes for one weight matrix.

*Smoothing* multiplies each input channel by a factor and divides the weights that read it by the same factor. The
output stays the same, but the rounding error moves between the inputs and the weights. Rounding with step s adds noise
of variance s^2 / 12, so the searches below can score a candidate without running the layer again.
"""

from typing import NamedTuple

import torch

from shardbook.models.codes import CODE_RANGE, nearest_code, rounded
from shardbook.models.tensorrt_llm import Scheme
from shardbook.tools.quantize.rounding import Feedback, round_with_feedback
from shardbook.tools.quantize.statistics import InputStatistics
from shardbook.tools.quantize.storage import Storage

_TINY = 1e-12
#: The candidates that the searches try. A strength says how much of an input channel's size smoothing takes away.
_STRENGTHS = (0.0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_HEADROOMS = (1.0, 1.2, 1.4, 1.7, 2.0)  # the range of an INT8 input, over the largest value seen
_CLIPS = (1.0, 0.94, 0.88, 0.82, 0.76, 0.7)  # the range of an INT4 group, over its largest weight
_FP8_SHIFTS = 12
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

    def scaled(self, factors: torch.Tensor | float) -> "Quantized":
        """The matrix with its rows multiplied by `factors`, which changes no code."""
        return self._replace(steps=self.steps * factors)

    def split(self, sizes: list[int]) -> list["Quantized"]:
        """Cut the matrix into blocks of so many rows."""
        steps = self.steps.split(sizes) if len(self.steps) > 1 else [self.steps] * len(sizes)
        return [
            self._replace(codes=codes, steps=each) for codes, each in zip(self.codes.split(sizes), steps, strict=True)
        ]


def quantize_matrix(
    weight: torch.Tensor, inputs: InputStatistics | None, scheme: Scheme, group_size: int, storage: Storage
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
            smoothing = _protect_channels(weight, cost, group_size, storage)
        elif scheme.inputs == "int8":
            smoothing, input_step = _smooth_inputs(weight, cost, inputs, storage)
        elif scheme.inputs == "fp8":
            input_step = _fp8_input_step(weight, inputs, storage)

    smoothed = weight / smoothing
    steps = plain_steps(smoothed, scheme.weights, group_size)
    if scheme.weights == "int4":
        steps = _clip(smoothed, steps, cost * smoothing.square())
    steps = storage.weight_steps(steps)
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
    """Raise tiny sizes, since a channel that stayed near zero in calibration may be large on other text."""
    active = sizes > 1e-9
    typical = sizes[active].median().item() if active.any() else 1.0
    return torch.where(active, sizes.clamp(min=typical / 100), typical)


def _smoothings(weight_size: torch.Tensor, input_size: torch.Tensor, storage: Storage) -> list[torch.Tensor]:
    """The smoothing factors for each of `_STRENGTHS`, as they will be stored."""
    weight_size, input_size = _floored(weight_size), _floored(input_size)
    candidates = [weight_size ** (1 - strength) / input_size**strength for strength in _STRENGTHS]
    centred = [each / each.median() for each in candidates]
    return [storage.smoothing(each.clamp(1e-4, 1e2)) for each in centred]  # within float16's normal numbers


def _weight_noise(
    magnitudes: torch.Tensor, smoothing: torch.Tensor, cost: torch.Tensor, group: int, kind: str
) -> float:
    """The expected squared error of the output from rounding the smoothed weights, `group` of them to a step."""
    steps = (magnitudes / smoothing).unflatten(1, (-1, group)).amax(dim=2) / CODE_RANGE[kind][1]
    return (steps.square().sum(dim=0) @ (cost * smoothing.square()).view(-1, group).sum(dim=1)).item() / 12


def _protect_channels(weight: torch.Tensor, cost: torch.Tensor, group_size: int, storage: Storage) -> torch.Tensor:
    """AWQ: enlarge the weights of the channels where errors cost most, so that their group's step is finer for them."""
    magnitudes = weight.abs()
    candidates = _smoothings(weight.square().mean(dim=0).sqrt(), cost.sqrt(), storage)
    return min(candidates, key=lambda smoothing: _weight_noise(magnitudes, smoothing, cost, group_size, "int4"))


def _clip(weight: torch.Tensor, steps: torch.Tensor, cost: torch.Tensor) -> torch.Tensor:
    """Choose each group's step. A smaller one rounds most weights more finely, but clips the largest."""
    groups, cost = weight.unflatten(1, (steps.shape[1], -1)), cost.view(steps.shape[1], -1)
    errors = [
        (rounded(groups, clip * steps[..., None], "int4").sub_(groups).square_().mul_(cost)).sum(2) for clip in _CLIPS
    ]
    return steps * steps.new_tensor(_CLIPS)[torch.stack(errors, dim=2).argmin(dim=2)]


def _smooth_inputs(
    weight: torch.Tensor, cost: torch.Tensor, inputs: InputStatistics, storage: Storage
) -> tuple[torch.Tensor, torch.Tensor]:
    """SmoothQuant: shrink the large input channels, so that one step fits all. Returns the factors and that step."""
    magnitudes, gain, peaks = weight.abs(), weight.square().sum(dim=0), inputs.peaks
    top_two = peaks.topk(min(2, len(peaks)), dim=0).values
    highest, runner_up = _floored(top_two[0]), _floored(top_two[-1])
    trials = []
    for strength, smoothing in zip(_STRENGTHS, _smoothings(magnitudes.amax(dim=0), highest, storage), strict=True):
        weight_noise = _weight_noise(magnitudes, smoothing, cost, len(cost), "int8")
        for headroom in _HEADROOMS:
            step = storage.step(headroom * (highest * smoothing).max() / 127)
            reach = 127 * step / smoothing
            rounding = torch.minimum((reach / 127).square() / 12, inputs.energy)
            # No calibration value is clipped, but new text will be. To estimate by how much, compare each channel's
            # largest value with the range that the channel would have got without the window that holds that value.
            excess = (highest - reach * (runner_up / highest) ** strength).relu()
            clipping = _NOVELTY * excess.square() / inputs.tokens
            trials.append((weight_noise + (gain @ (rounding + clipping)).item(), smoothing, step))
    return min(trials, key=lambda trial: trial[0])[1:]


def _fp8_input_step(weight: torch.Tensor, inputs: InputStatistics, storage: Storage) -> torch.Tensor:
    """Try steps up to twice the smallest that fits. Large, nearly constant channels round well under only some."""
    tight = inputs.peaks.max().clamp(min=_TINY) / CODE_RANGE["fp8"][1]
    sample, gain = inputs.sample, weight.square().sum(dim=0)
    norms = (sample.square() @ gain).clamp(min=_TINY)  # each token counts alike, or one outlier would decide

    def error(step: torch.Tensor) -> float:
        return (((rounded(sample, step, "fp8") - sample).square() @ gain) / norms).sum().item()

    return min((storage.step(tight * 2 ** (shift / _FP8_SHIFTS)) for shift in range(_FP8_SHIFTS)), key=error)
