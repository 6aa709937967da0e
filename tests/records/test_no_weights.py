"""No weight's value reaches a record, and the literals of a model's code still do."""

import math
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from networks import assert_close, randn
from onnx_graphs import checked, parsed
from quantized_models import convnet, quantized
from torch import nn

import fusetune
from fusetune.pipeline import stages

SECRETS = 0.7318423, 0.4156291
X = {"x": randn(2, 6, 8)}


@pytest.fixture
def keys(monkeypatch):
    """Returns the workloads, as a log has them, of the builds since it was last called."""
    found, verifier = [], stages.Verifier

    def watched(request, backend, models, graphs):
        found.extend(call.workload.key for graph in graphs for call in graph.calls)
        return verifier(request, backend, models, graphs)

    def taken():
        own, found[:] = found[:], []
        assert own
        return own

    monkeypatch.setattr(stages, "Verifier", watched)
    return taken


def floats(keys):
    return {float(each) for each in re.findall(r"\d+\.\d+(?:e[-+]?\d+)?|\de-\d+", " ".join(keys))}


def assert_only_literals(keys, *literals):
    """Whatever is computed from a secret is not among so few numbers."""
    others = {x for x in floats(keys) if not np.isclose(x, [0, 1, *literals], 1e-6, 0).any()}
    assert not others


class Secretive(nn.Module):
    def __init__(self, compute, secret):
        super().__init__()
        self.compute, self.attribute = compute, torch.tensor(secret)
        self.w, self.prelu = nn.Parameter(torch.tensor(secret)), nn.PReLU(init=secret)
        self.row, self.listed = nn.Parameter(torch.full([8], secret)), [torch.tensor(secret)]
        self.register_buffer("buffer", torch.tensor([secret]))

    def forward(self, x):
        return self.compute(self, x)


def elementwise(m, x):
    return (
        m.prelu(x) * m.w.exp() + m.buffer / 2,
        x * m.attribute + m.row,
        x.masked_fill(x > m.w, m.w) * m.row.sum(),
        x.clamp(-m.w, m.w).abs() ** m.w,
        x * m.w.item(),
        x * m.listed[0] - m.listed[0].clone(),
    )


def layers(m, x):
    return (
        F.scaled_dot_product_attention(x * m.w, x, x, scale=1),
        (x @ x.mT / m.w + torch.full([6, 6], -math.inf).triu(1)).softmax(-1) @ x,
        x * (x.square().mean(-1, keepdim=True) + m.w).rsqrt(),
        (x * m.buffer).softmax(-1),
    )


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("compute", [elementwise, layers])
def test_a_torch_modules_scalars(compute, target, keys):
    model = Secretive(compute, SECRETS[0]).eval().requires_grad_(False)
    module = fusetune.build(model, X["x"], target=target)
    for actual, expected in zip(module(x := randn(2, 6, 8)), model(torch.tensor(x)), strict=True):
        assert_close(actual, expected.numpy())
    assert_only_literals(keys(), 8)
    attentions = [each for each in module.kernels if "attention" in each.template]
    assert len(attentions) == 2 * (compute is layers)


def sized(m, x):
    return x * (m.w / x.shape[1]) + (m.w * 1000).long() * x.shape[1] * (x > 0) / 1024


def test_weights_that_are_scaled_by_a_size_in_a_range(keys):
    model = Secretive(sized, SECRETS[0]).eval().requires_grad_(False)
    module = fusetune.build(model, input="x=2,n,8", dim={"n": "2..32"})
    for x in (randn(2, 2, 8), randn(2, 19, 8)):
        assert_close(module(x), model(torch.tensor(x)).numpy())
    assert_only_literals(keys(), 1024, *32 / np.arange(1, 33))


def test_a_log_serves_a_model_with_other_scalars():
    first, second = (Secretive(lambda m, x: m.prelu(x) * m.w, each).eval() for each in SECRETS)
    fusetune.tune(first, X["x"], trials=1, threads=1, log="log")
    assert_only_literals(re.findall('"workload":.*"device"', Path("log").read_text()))
    module = fusetune.build(second, X["x"], threads=1, log="log")
    assert {each.origin for each in module.kernels} == {"measured"}


def written(m, x):
    normal = x * (x.square().mean(-1, keepdim=True) + m.buffer).rsqrt()
    return normal * torch.tensor(0.3719) + 0.1234


@pytest.mark.parametrize("way", ["build", "compile"])
def test_literals_and_a_round_epsilon_stay_in_the_code(way, keys):
    model = Secretive(written, 1e-6).eval().requires_grad_(False)
    if way == "build":
        fusetune.build(model, X["x"])
    else:
        torch.compile(model, backend="fusetune")(torch.tensor(X["x"]))
    (key,) = keys()
    assert {1e-6, 0.3719, 0.1234} <= {round(x, 7) for x in floats([key])}


@pytest.mark.parametrize("stored_as", ["initializer", "node"])
def test_an_onnx_files_scalars(stored_as, keys):
    secret = np.float32(SECRETS[0])
    weights = {"w": secret, "slope": secret[None], "row": np.full(8, secret)}
    weights |= {"half": np.float32(0.5), "pads": np.int64([0, 0, 1, 0, 0, 1])}
    lines = """
        A = PRelu(x, slope) low = Neg(w) B = Clip(x, low, w) C = Pad(x, pads, w)
        total = ReduceSum(row) scaled = Mul(x, total) D = Mul(scaled, half)
        sums = CumSum(row, n0) first = Gather(sums, n3)
        shifted = Add(x, first) E = Sub(shifted, row)
    """
    model = parsed(lines, X, weights)
    if stored_as == "node":
        nodes = [
            onnx.helper.make_node("Constant", [], [w.name], value=w)
            for w in model.graph.initializer
        ]
        nodes += model.graph.node
        model.graph.CopyFrom(
            onnx.helper.make_graph(nodes, "test", model.graph.input, model.graph.output)
        )
    checked(model, X)
    assert_only_literals(own := keys(), 0.5)
    assert 0.5 in floats(own)


def test_scalars_that_onnx_runtimes_optimiser_folds_into_attributes(keys):
    lines = f"""
        A = ms.FusedMatMul<alpha = {SECRETS[0]}, transB = 1>(x, x)
        B = ms.QuickGelu<alpha = {SECRETS[0]}>(x)
        C = ms.FusedConv<activation = "Clip", activation_params = [0.0, {SECRETS[0]}]>(x, taps)
    """
    checked(parsed(lines, X, {"taps": randn(4, 6, 3)}), X)
    assert_only_literals(keys())


def test_a_relay_files_scalars(keys):
    text = "def @main(%x: Tensor[(4), float32]) { add(multiply(%x, 0.7318423f), 0.5f) }"
    Path("net.relay").write_text(f'#[version = "0.0.5"]\n{text}')
    assert_close(fusetune.build("net.relay")(x := randn(4)), x * SECRETS[0] + 0.5)
    assert_only_literals(own := keys(), 0.5)
    assert 0.5 in floats(own)


@pytest.mark.parametrize("options", [{}, {"no_fuse": "integers"}], ids=["integers", "floats"])
def test_quantisers_scales_and_zero_points(options, keys):
    weights = {"s": np.float32(0.031), "z": np.uint8(121), "t": np.float32(0.047), "o": np.uint8(7)}
    weights |= {
        "three": np.float32(3),
        "zeros": np.uint8(range(8)),
        "scales": np.full(8, weights["s"]),
    }
    lines = """
        q = QuantizeLinear(x, s, z) real = DequantizeLinear(q, s, z) A = GlobalAveragePool(real)
        tripled = Mul(real, three) B = QuantizeLinear(tripled, t, o)
        C = QuantizeLinear<axis = 2>(x, scales, zeros)
    """
    fusetune.build(parsed(lines, X, weights), **options)
    assert_only_literals(keys(), 3, 8, 255)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic", "calibrated"])
def test_a_whole_quantised_model(form, keys):
    if form == "calibrated":
        fusetune.build(convnet(), precision="int8", calibration=randn(3, 2, 3, 18, 18))
    else:
        fusetune.build(quantized(convnet(), form))
    assert_only_literals(keys(), 127, 128, 255, 1e38)
