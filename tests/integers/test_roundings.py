"""Verification of quantised models is fair to roundings, and stops anything else."""

from dataclasses import replace

import numpy as np
import pytest
from onnx_graphs import by_onnx_runtime
from quantized_models import convnet, deep_mlp, quantized, random_inputs, relative_error

import fusetune
from fusetune.pipeline import stages
from fusetune.schedules.cpu.templates.integer_gemm import IntegerGemm


@pytest.mark.slow
def test_ten_seeds_of_a_deep_model_pass_though_roundings_spread():
    errors = []
    for seed in range(10):
        model = quantized(deep_mlp(seed), "dynamic" if seed % 2 else "QDQ", reduce_range=True)
        inputs = random_inputs(model, seed)
        output = fusetune.build(model, inputs, seed=seed, threads=1)(**inputs)
        errors.append(relative_error(output, *by_onnx_runtime(model, inputs)))
    # Compared only at their outputs, some would have failed.
    assert 1e-3 < max(errors) < 0.1


def tampered(monkeypatch, choose, change):
    """Change the constant that `choose` picks among the inputs of the integer products."""
    fuse = stages.fuse_traced

    def fused(*args):
        graph = fuse(*args)
        calls = [call for call in graph.calls if call.workload.family.is_integer]
        number = choose([[n for n in call.inputs if n in graph.constants] for call in calls], graph)
        wrong = np.asarray(change(graph.constants[number].copy()), graph.constants[number].dtype)
        return replace(graph, constants={**graph.constants, number: wrong})

    monkeypatch.setattr(stages, "fuse_traced", fused)


def zero_point(layer, which):
    def choose(constants, graph):
        return [n for n in constants[layer] if graph.constants[n].dtype == np.uint8][which]

    return choose


# Those of a layer's input, of its residual, and of its stored result.
@pytest.mark.parametrize(("layer", "which"), [(0, 0), (13, 0), (13, -2), (13, -1), (24, -1)])
def test_one_zero_point_that_is_off_by_one_stops_the_module(layer, which, monkeypatch):
    tampered(monkeypatch, zero_point(layer, which), lambda zero: zero + 1)
    with pytest.raises(fusetune.FusetuneError, match="no rounding of the right value"):
        fusetune.build(quantized(deep_mlp(0), "QDQ"), threads=1)


def test_one_channels_scale_that_is_off_by_a_hundredth_stops_the_module(monkeypatch):
    def change(scales):
        scales[5] *= 1.01
        return scales

    tampered(monkeypatch, lambda constants, graph: constants[12][2], change)
    with pytest.raises(fusetune.FusetuneError, match="no rounding of the right value"):
        fusetune.build(quantized(deep_mlp(0), "QDQ"), threads=1)


def test_a_wrong_border_stops_the_module(monkeypatch):
    stage = IntegerGemm._emit_staging
    monkeypatch.setattr(
        IntegerGemm, "_emit_staging", lambda self, x, zero: stage(self, x, zero + zero)
    )
    with pytest.raises(fusetune.FusetuneError, match="no rounding of the right value"):
        fusetune.build(quantized(convnet(), "QDQ"), threads=1)


def test_a_search_finds_no_fault_in_right_kernels(tmp_path):
    model = quantized(convnet(), "QDQ", "int8", per_channel=True)
    fusetune.tune(model, trials=12, threads=1, log="log.jsonl")
    lines = (tmp_path / "log.jsonl").read_text()
    assert "cpu.integer_conv" in lines and '"failure"' not in lines
