import pytest
import torch
from safetensors.torch import load_file

from corpus import cases
from shardbook.models.codes import CODE_RANGE, nearest_code, rounded, unpack_int4
from shardbook.models.tensorrt_llm import SCHEMES
from shardbook.tools.quantize.algorithms import plain_steps, quantize_matrix
from shardbook.tools.quantize.rounding import Feedback, round_with_feedback
from shardbook.tools.quantize.statistics import InputStatistics
from shardbook.tools.quantize.storage import Storage


@pytest.fixture
def layer():
    """A weight, calibration inputs and new inputs. The channels are correlated, and a few are loud."""
    generator = torch.Generator().manual_seed(0)
    weight, mixing, sources, noise = (
        torch.randn(shape, generator=generator) for shape in [(48, 320), (40, 320), (2, 16, 128, 40), (2, 16, 128, 320)]
    )
    calibration, new = (sources @ mixing + noise) * torch.where(torch.arange(320) % 50 == 0, 30.0, 1.0)
    return weight, calibration, new.flatten(0, 1)


def observed(inputs, correlations=True):
    statistics = InputStatistics(inputs.shape[0] * inputs.shape[1], correlations)
    for batch in inputs.split(5):
        statistics.add(batch)
    return statistics


def test_statistics_gathered_in_batches(layer):
    inputs = layer[1]
    rows, statistics = inputs.flatten(0, 1), observed(inputs)
    torch.testing.assert_close(statistics.gram(), rows.T @ rows / len(rows), atol=0.05, rtol=1e-4)
    torch.testing.assert_close(observed(inputs, False).energy, rows.square().mean(dim=0))
    assert torch.equal(statistics.peaks, inputs.abs().amax(dim=1))
    assert torch.equal(statistics.sample, rows[2::5])


def test_feedback_equals_the_textbook_update(layer):
    weight, inputs = layer[0].double(), layer[1].double()
    gram, steps = observed(inputs).gram(), plain_steps(weight, "int4", 320)
    found = round_with_feedback(weight, steps, "int4", Feedback.of(gram, 2048))

    inverse = torch.linalg.inv(gram + (0.01 + 1.5 * 320 / 2048) * gram.diagonal().diag())
    expected, remaining = torch.empty_like(weight), weight.clone()
    for column in gram.diagonal().argsort(descending=True):
        expected[:, column] = (remaining[:, column] / steps[:, 0]).round().clamp(-8, 7)
        shift = inverse[column] / inverse[column, column]
        remaining -= torch.outer(remaining[:, column] - expected[:, column] * steps[:, 0], shift)
        inverse -= torch.outer(inverse[:, column], shift)
    assert torch.equal(found, expected)


@pytest.mark.parametrize("algorithm", ["fp8", "int8_sq", "int4_awq", "int8_wo"])
def test_calibration_beats_plain_rounding_on_new_inputs(layer, algorithm):
    (weight, calibration, new), scheme = layer, SCHEMES[algorithm]

    def error(restored, input_step):
        inputs = rounded(new, input_step, scheme.inputs) if scheme.inputs else new
        return torch.dist(inputs @ restored.T, new @ weight.T)

    steps = plain_steps(weight, scheme.weights, 32)
    plain = rounded(weight, steps.repeat_interleave(320 // steps.shape[1], dim=1), scheme.weights)
    plain_error = error(plain, calibration.abs().max() / CODE_RANGE[scheme.inputs or "int8"][1])
    errors = []
    for correlations in (False, True):
        result = quantize_matrix(weight, observed(calibration, correlations), scheme, 32, Storage(torch.float16))
        errors.append(error(result.weight(), scheme.inputs and result.input_step / result.smoothing))
    assert errors[1] < errors[0] <= plain_error * (0.5 if scheme.smooths else 1.01)
    assert errors[1] < 0.85 * plain_error


@pytest.mark.parametrize("algorithm", ["fp8", "int8_sq", "int4_awq", "int8_wo"])
@pytest.mark.parametrize("silent", [slice(0, 1), slice(0, 300), slice(None)], ids=["one", "most", "all"])
def test_silent_channels_and_zero_rows(layer, algorithm, silent):
    weight, inputs = layer[0], layer[1][:1, :3]
    weight[0], weight[:, 5], inputs[..., silent] = 0, 0, 0
    result = quantize_matrix(weight, observed(inputs), SCHEMES[algorithm], 32, Storage(torch.float16))
    assert not result.weight()[0].any()
    assert (result.steps > 0).all() and (result.input_step is None or result.input_step > 0)
    # What was silent during calibration may speak later, so its weights must survive.
    assert torch.dist(result.weight(), weight) < 0.5 * weight.norm()


@pytest.mark.parametrize(
    "folder",
    [each for each in cases("nemo", "qnemo_[fi]*") if (each / "source_hf").exists() and (each / "checkpoint").exists()],
    ids=lambda folder: folder.name,
)
def test_with_modelopts_scales_the_codes_agree(folder):
    kind = next(scheme.weights for name, scheme in SCHEMES.items() if name in folder.name)
    stored, prefix = load_file(folder / "checkpoint" / "rank0.safetensors"), "transformer.layers.0.mlp.fc."
    theirs = unpack_int4(stored[prefix + "weight"]) if kind == "int4" else stored[prefix + "weight"]
    weight = load_file(folder / "source_hf" / "model.safetensors")["model.layers.0.mlp.gate_proj.weight"][: len(theirs)]
    steps = stored[prefix + "weights_scaling_factor"]
    steps = steps.repeat_interleave(weight.shape[1] // steps.shape[1], dim=1) if kind == "int4" else steps[:, None]
    ours = nearest_code(weight.float() / stored.get(prefix + "prequant_scaling_factor", 1) / steps, kind)
    one_step = theirs.float().abs() / 8 + 2**-9 if kind == "fp8" else 1
    assert ((ours - theirs.float()).abs() <= one_step).all()
    assert (ours == theirs.float()).float().mean() > 0.95
