"""Random schedules of every CUDA template that takes a matmul whose columns are paired."""

import random

import pytest
import torch
from cuda_kernels import run_on_gpu
from networks import assert_close, fused
from transformer_layers import gated, rotary_attention

from fusetune.measure.cases import make_cases
from fusetune.schedules.registry import templates_for
from fusetune.system import driver

# name: (the network, its inputs' shapes, the precision)
CASES = {
    "gate": (lambda: gated(72, 37), [(5, 72)], "fp32"),
    "wide-gate": (lambda: gated(136, 88), [(45, 136)], "fp16"),
    "rotary": (lambda: rotary_attention(70, 6), [(1, 1, 70), (1, 6), (1, 6)], "fp32"),
    "wide-rotary": (lambda: rotary_attention(136, 24), [(2, 19, 136), (19, 24), (19, 24)], "fp16"),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [c if c in ("gate", "wide-rotary") else pytest.param(c, marks=pytest.mark.slow) for c in CASES],
)
def test_random_schedules_match_the_unfused_operators(case, request):
    (make, shapes, precision), rng = CASES[case], random.Random(case)
    graph = fused(make(), *map(torch.randn, shapes), precision=precision)
    workload = graph.calls[0].workload
    trial = make_cases(graph.functions[workload])[0]
    templates = templates_for(workload, driver.local_gpu(), None)
    assert workload.pairs and templates
    for template in templates:
        space = list(template.space)
        splits = [knobs for knobs in space if knobs.get("split", 1) > 1]
        for number in range(request.config.getoption("schedules")):
            knobs = rng.choice(splits if number % 2 and splits else space)
            print(template.name, knobs)
            (expected,), output = trial.expected, run_on_gpu(template, knobs, trial.inputs)
            tolerance = 5e-5 if precision == "fp32" else 3e-3
            assert_close(output.reshape(expected.shape), expected, tolerance)
