"""Whole modules with `--precision bf16` and `int16` on a CPU."""

import json

import numpy as np
import pytest
import torch
from networks import Function, fused
from quantized_models import error_of
from torch import nn

import fusetune
from fusetune.backends.targets import resolve_device
from fusetune.cli.main import main
from fusetune.schedules.registry import TEMPLATES, rounding_on
from fusetune.system import host

HOST = resolve_device(None, 2)
natively = pytest.mark.skipif(not HOST.has_bfloat16, reason="it needs avx512_bf16")


def network():
    def forward(stem, inner, head, x):
        return head(inner(stem(x).relu()).relu().flatten(2).mT).softmax(-1)

    return Function(forward, nn.Conv2d(3, 64, 3), nn.Conv2d(64, 96, 1), nn.Linear(96, 80))


def narrow_kernels(module):
    return sum("bf16" in each.template for each in module.kernels)


@natively
def test_a_tuned_module_is_near_its_model(tmp_path):
    model, x = network(), torch.randn(2, 3, 20, 20)
    module = fusetune.tune(model, x, precision="bf16", trials=12, log=tmp_path / "log.jsonl")
    assert narrow_kernels(module) >= 2
    assert 1e-5 < error_of(module, model, x) < 1e-2
    assert module.source_error == pytest.approx(error_of(module, model, x), rel=0.5)
    records = list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()))
    assert any("bf16" in each["template"] for each in records)
    assert all("seconds" in each["outcome"] for each in records)


@natively
def test_a_range_of_sizes():
    model = nn.Sequential(network()).eval()
    sizes = {"input": "input=batch,3,height,20", "dim": {"batch": "1..3", "height": "4..40"}}
    module = fusetune.build(model, precision="bf16", **sizes)
    assert narrow_kernels(module) >= 2
    for batch, height in ((1, 4), (3, 17), (2, 40)):
        assert 1e-5 < error_of(module, model, torch.randn(batch, 3, height, 20)) < 1e-2


@natively
@pytest.mark.parametrize("depth", [128, 129])
def test_a_nan_or_an_infinity_stays_in_its_own_row(depth):
    model, x = nn.Linear(depth, 128).eval(), torch.randn(64, depth)
    module = fusetune.build(model, x, precision="bf16")
    assert narrow_kernels(module) == 1
    # Rounding by addition alone would turn this NaN into a zero.
    x.view(torch.int32)[5, 0], x[9, -1] = 0x7FFFFFFF, torch.inf
    output, expected = module(x), model(x).detach()
    np.testing.assert_array_equal(output.isnan(), expected.isnan())
    np.testing.assert_array_equal(output.isinf(), expected.isinf())


@natively
def test_only_a_module_that_rounds_needs_the_instruction(monkeypatch, capsys):
    assert main(["build", "mlp", "--precision=bf16", "-o", "narrow.so"]) == 0
    assert "of the arithmetic is in 16 bits" in capsys.readouterr().out
    fusetune.build("mlp", output="wide.so")
    fusetune.build(Function(torch.tanh), torch.randn(9), precision="bf16", output="none.so")
    others = host.flags() - {"avx512_bf16"}
    monkeypatch.setattr(host, "flags", lambda: others)
    fusetune.load("wide.so"), fusetune.load("none.so")
    with pytest.raises(fusetune.FusetuneError, match="needs the avx512-bf16 instruction set"):
        fusetune.load("narrow.so")
    with pytest.raises(fusetune.FusetuneError, match="needs a processor with avx512-bf16"):
        fusetune.build("mlp", precision="bf16")


@natively
def test_a_nan_stays_out_of_the_next_window_where_channels_are_odd():
    model, x = nn.Conv2d(3, 64, 7, 2, 3).eval(), torch.randn(1, 3, 64, 64)
    module = fusetune.build(model, x, precision="bf16")
    assert narrow_kernels(module) == 1
    x[0, 0, 20, 30] = torch.nan
    np.testing.assert_array_equal(module(x).isnan(), model(x).isnan())


@natively
def test_only_a_tensor_that_all_its_readers_round_is_stored_narrow():
    def forward(first, second, third, x):
        residual = first(x)
        return third(second(residual).relu()) + residual

    model, x = Function(forward, *(nn.Linear(64, 64) for _ in range(3))), torch.randn(32, 64)
    graph = fused(model, x, precision="bf16", rounding=rounding_on(HOST))
    assert [each.workload.output.dtype for each in graph.calls] == [
        "float32",
        "bfloat16",
        "float32",
    ]
    assert error_of(fusetune.build(model, x, precision="bf16"), model, x) < 4e-3


@pytest.mark.parametrize(
    ("precision", "kind", "tolerance"),
    [pytest.param("bf16", "bf16", 5e-3, marks=natively), ("int16", "short", 5e-4)],
)
def test_attention_over_a_range(precision, kind, tolerance, monkeypatch):
    monkeypatch.setitem(
        TEMPLATES, "cpu", [t for t in TEMPLATES["cpu"] if t.name != "cpu.attention"]
    )
    layer = nn.Sequential(nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)).eval()
    module = fusetune.build(layer, precision=precision, input="input=1,n,128", dim="n=1..150")
    assert f"cpu.{kind}_attention" in {each.template for each in module.kernels}
    for tokens in (1, 33, 150):
        assert error_of(module, layer, torch.randn(1, tokens, 128)) < tolerance


@pytest.mark.parametrize("isa", ["cpu", "cpu:sse4"])
def test_int16_over_a_range_keeps_each_request_to_itself(isa, monkeypatch):
    wide = ("cpu.conv", "cpu.winograd", "cpu.matmul")
    monkeypatch.setitem(TEMPLATES, "cpu", [t for t in TEMPLATES["cpu"] if t.name not in wide])
    layers = nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.Linear(16, 24)
    model, sizes = nn.Sequential(*layers).eval(), {"batch": "1..3", "height": "4..40"}
    isa = isa if isa[4:] in host.instruction_sets() else "cpu"
    module = fusetune.build(
        model, precision="int16", input="input=batch,16,height,34", dim=sizes, target=isa
    )
    assert sum("short" in each.template for each in module.kernels) == 3
    for batch, height in ((1, 4), (2, 40)):
        assert 1e-6 < error_of(module, model, torch.randn(batch, 16, height, 34)) < 1e-3
    x = torch.randn(3, 16, 17, 34)
    x[0] *= 1e6
    x[1, 3, 5, 5] = torch.nan
    output, expected = module(x), model(x).detach()
    np.testing.assert_array_equal(output.isnan(), expected.isnan())
    np.testing.assert_allclose(output[2], expected[2], atol=1e-3)
