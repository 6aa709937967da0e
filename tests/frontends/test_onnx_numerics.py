"""Operators whose numbers are easy to get slightly wrong, against float64 and ONNX Runtime."""

import numpy as np
import pytest
import torch
from networks import randn
from onnx_graphs import SLOW_ON_A_GPU, TARGETS, assert_outputs, checked, parsed

import fusetune


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("target", SLOW_ON_A_GPU)
@pytest.mark.parametrize(
    ("taps", "strides", "dilations", "pads", "groups", "weights_are"),
    [
        ([3, 3], [2, 2], [1, 1], [1, 1], 1, "constant"),
        ([3, 3], [1, 1], [1, 1], [1, 0], 1, "constant"),
        ([3], [4], [2], [0], 2, "constant"),
        ([3, 2], [2, 3], [1, 2], [2, 0], 2, "an input"),
        slow([5, 5], [2, 2], [1, 1], [2, 2], 1, "constant"),
        slow([3, 1], [2, 2], [3, 1], [4, 0], 16, "constant"),
        slow([2, 3, 2], [1, 2, 3], [2, 1, 1], [0, 1, 0], 1, "constant"),
        slow([3, 3], [2, 2], [1, 1], [0, 0], 1, "infinite"),
    ],
)
def test_a_transposed_convolution_keeps_an_infinity_in_its_window(
    taps, strides, dilations, pads, groups, weights_are, target
):
    x, w = randn(2, 16, *[12 if len(taps) < 3 else 4] * len(taps)), randn(16, 16 // groups, *taps)
    inputs, weights = ({"x": x, "w": w}, {}) if weights_are == "an input" else ({"x": x}, {"w": w})
    if weights_are == "infinite":
        w[0, 0, 0, 0] = np.inf
    extra = [stride - 1 for stride in strides]
    line = f"""Y = ConvTranspose<strides = {strides}, dilations = {dilations}, pads = {pads * 2},
        output_padding = {extra}, group = {groups}>(x, w)"""
    module = fusetune.build(parsed(line, inputs, weights), target=target, threads=1)
    x[(0, 1, *[2] * len(taps))], x[(1, 9, *[3] * len(taps))] = np.inf, np.nan
    reference = getattr(torch, f"conv_transpose{len(taps)}d")
    wide = (torch.tensor(each).double() for each in (x, w))
    expected = reference(*wide, None, strides, pads, extra, groups, dilations)
    assert_outputs(module, inputs, [expected.float().numpy()])


@pytest.mark.parametrize("target", TARGETS)
def test_elu_and_its_kin_are_accurate_near_zero(target):
    x = -np.float32([*np.geomspace(1e-30, 80, 60), np.inf, np.nan, -2])
    model = parsed("A = Elu(x) B = Selu(x) C = Celu<alpha = 0.3>(x)", {"x": x})
    outputs = fusetune.build(model, target=target, threads=1).run({"x": x})
    wide = torch.tensor(x).double()
    expected = torch.nn.functional.elu(wide), torch.selu(wide), torch.celu(wide, 0.3)
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6)


@pytest.mark.parametrize("target", SLOW_ON_A_GPU)
@pytest.mark.parametrize(
    ("length", "dtype"),
    [(15, "float64"), (1024, "float32"), slow(1042, "float32"), slow(48000, "float32")],
)
def test_fourier_transforms_of_short_long_and_prime_lengths(length, dtype, target):
    lines = "A = DFT<onesided = 1>(real) B = DFT<inverse = 1>(pairs)"
    inputs = {"real": randn(2, length, 1).astype(dtype), "pairs": randn(1, length, 2).astype(dtype)}
    module = fusetune.build(parsed(lines, inputs), target=target, threads=1)
    real, pairs = (each.astype(np.float64) for each in inputs.values())
    spectra = np.fft.rfft(real, axis=1), np.fft.ifft(pairs.view(complex), axis=1)
    expected = [np.ascontiguousarray(each).view(np.float64).astype(dtype) for each in spectra]
    assert_outputs(module, inputs, expected, 20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("target", TARGETS)
def test_spectrograms_folds_regions_and_determinants(target):
    lines = """
        SPECTRUM = STFT(wave, n5, window)
        MELS = MelWeightMatrix(n5, length, rate, lowest, highest)
        FOLDED = Col2Im<strides = [3, 1], dilations = [2, 2], pads = [1, 0, 2, 1]>(
            columns, size, block)
        MEANS = RoiAlign<output_height = 3, output_width = 2>(image, boxes, images)
        PEAKS = RoiAlign<mode = "max", sampling_ratio = 2, spatial_scale = 0.5,
            coordinate_transformation_mode = "output_half_pixel">(image, boxes, images)
        VOLUMES = Det(matrices)
    """
    inputs = {"wave": randn(2, 50, 1), "columns": randn(2, 20, 18), "image": randn(2, 6, 9, 11)}
    inputs["boxes"] = np.float32(
        [[1, 2, 8, 7], [-40, -30, 50, 60], [3, 3, 3.2, 3.1], [8, 6, 14, 12]]
    )
    inputs |= {"images": np.int64([0, 1, 1, 0]), "matrices": randn(3, 5, 5)}
    weights = {"window": randn(16), "size": [13, 7], "block": [5, 2], "length": 32, "rate": 8000}
    weights |= {"lowest": np.float32(20), "highest": np.float32(4000)}
    checked(parsed(lines, inputs, weights), inputs, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_deformable_convolution(target):
    line = """Y = DeformConv<group = 2, offset_group = 2, strides = [2, 1], dilations = [1, 2],
        pads = [1, 0, 0, 1]>(x, w, offsets, bias, mask)"""
    inputs = {"x": randn(2, 4, 6, 7), "offsets": randn(2, 24, 3, 6), "mask": randn(2, 12, 3, 6)}
    checked(
        parsed(line, inputs, {"w": randn(6, 2, 3, 2), "bias": randn(6)}, 19), inputs, target=target
    )
