"""Models that end in more than arithmetic run whole, from Python and from C."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from cuda_streams import Stream, upload
from deploy.test_bundle import build_example, run_example
from networks import TARGETS, Function, assert_close, in_float64, onnx_model, randn
from onnx.helper import make_node
from torch import nn

import fusetune


def from_torch(network, *shape):
    return network, lambda x: in_float64(network, [torch.tensor(x)]), shape


def classifier():
    def forward(conv, linear, x):
        return linear(conv(x).relu().mean((2, 3))).softmax(-1).topk(5)

    return from_torch(Function(forward, nn.Conv2d(3, 8, 3, 2), nn.Linear(8, 100)), 2, 3, 9, 9)


def spectrogram():
    def forward(window, bands, wave):
        spectrum = torch.stft(wave, 40, 16, window=window, return_complex=True)
        return (bands @ spectrum.abs().square() + 1e-3).log()

    return from_torch(Function(forward, torch.hann_window(40), torch.rand(6, 21)), 2, 200)


def detector():
    """Gives the numbers of the boxes that it keeps, and their corners as (batch, corner, box)."""
    nodes = [
        make_node("MatMul", ["x", "to_boxes"], ["boxes"]),
        make_node("MatMul", ["x", "to_scores"], ["logits"]),
        make_node("Sigmoid", ["logits"], ["by_box"]),
        make_node("Transpose", ["by_box"], ["scores"], perm=[0, 2, 1]),
        make_node("NonMaxSuppression", ["boxes", "scores", "most", "overlap", "least"], ["rows"]),
        make_node("Gather", ["rows", "two"], ["kept"], axis=1),
        make_node("Gather", ["boxes", "kept"], ["chosen"], axis=1),
        make_node("Transpose", ["chosen"], ["corners"], perm=[0, 2, 1]),
    ]
    weights = {"to_boxes": randn(6, 4, seed=7), "to_scores": randn(6, 3, seed=8)}
    numbers = {"most": [20], "two": 2, "overlap": np.float32([0.2]), "least": np.float32([0.8])}
    weights |= {name: np.asarray(each) for name, each in numbers.items()}
    model = onnx_model(nodes, {"x": [1, 100, 6]}, ["rows", "corners"], weights)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return model, lambda x: session.run(None, {"x": x}), (1, 100, 6)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("make", [classifier, spectrogram, detector])
def test_the_model_runs_from_python_and_from_c(capsys, make, target):
    model, reference, shape = make()
    module = fusetune.build(model, randn(*shape), target=target, output="model.so")
    build_example(capsys)
    # So faint an image has nothing to detect.
    for x in (randn(*shape, seed=1), randn(*shape, seed=2) / 16):
        finished = run_example([x], len(module.outputs))
        assert finished.returncode == 0, finished.stderr
        outputs = module.run({module.inputs[0].name: x}).values()
        for number, (actual, expected) in enumerate(zip(outputs, reference(x), strict=True)):
            from_c = np.frombuffer(Path(f"out{number}").read_bytes(), actual.dtype)
            assert_close(actual, expected)
            assert_close(from_c, expected.ravel())


@pytest.mark.gpu
def test_lengths_are_true_for_inputs_on_the_gpu_and_refused_in_a_capture():
    model, reference, shape = detector()
    module, x = fusetune.build(model, randn(*shape), target="cuda"), randn(*shape, seed=3)
    for actual, expected in zip(module(resident := upload(x)), reference(x), strict=True):
        assert expected.size and expected.shape not in [spec.shape for spec in module.outputs]
        assert_close(np.asarray(actual.numpy()), expected)
    with Stream().capture(), pytest.raises(fusetune.FusetuneError, match="length of an output"):
        module(resident)
