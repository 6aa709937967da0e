"""`--precision auto` gives each layer its own arithmetic, within a tolerance."""

import json
import warnings
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from networks import TARGETS, Function
from quantized_models import error_of, integer_kernels
from torch import nn

import fusetune
from fusetune.cli.main import main
from fusetune.core.precision import SHORTS
from fusetune.frontends.steering import Rounding
from fusetune.measure.compare import largest_error
from fusetune.measure.roundings import follow_roundings
from fusetune.mixing import choice, compensation, frontier
from fusetune.pipeline import stages
from fusetune.schedules.cpu.writer import Writer


@pytest.fixture
def even_times(monkeypatch):
    """Have each precision take the time of its bits, whatever this machine's processor is."""
    timed = stages._timed

    def seconds(workload):
        bits = 8 if workload.family.is_integer else 32 if workload.precision.name == "fp32" else 16
        return workload.flops * bits * (workload.family.has_weights or workload.family.is_product)

    def evenly(*arguments):
        graph, _ = timed(*arguments)
        return graph, {each: seconds(each) for each in graph.functions}

    monkeypatch.setattr(stages, "_timed", evenly)


def one_layer_matters(layer=nn.Linear):
    """The second branch adds a hundredth of the result."""

    def forward(loud, before, quiet, x):
        return loud(x) + quiet(before(x.tanh()).tanh()) / 100

    return Function(forward, *(layer(128, 128, bias=False) for _ in range(3)))


@pytest.mark.parametrize("target", TARGETS)
def test_the_error_is_spent_where_it_harms_least(target, even_times):
    network, x = one_layer_matters(), torch.randn(64, 128)
    module = fusetune.build(network, x, precision="auto", tolerance=2e-3, target=target)
    assert integer_kernels(module) == 2
    assert 1e-5 < module.source_error < 2e-3
    assert error_of(module, network, torch.randn_like(x)) < 1.2 * 2e-3


@pytest.mark.parametrize(("tolerance", "integers"), [(0.1, 3), (5e-6, 0)])
def test_both_ends_of_the_tolerance(tolerance, integers, even_times):
    network, x = one_layer_matters(), torch.randn(64, 128)
    module = fusetune.build(network, x, precision="auto", tolerance=tolerance, target="cpu")
    assert integer_kernels(module) == integers
    assert error_of(module, network, torch.randn_like(x)) < 1.2 * tolerance


@pytest.mark.parametrize("target", TARGETS)
def test_a_transformer_over_a_range(target, even_times):
    layer = nn.Sequential(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)).eval()
    options = {"input": "input=1,n,64", "dim": "n=2..40", "calibration": torch.randn(9, 1, 20, 64)}
    module = fusetune.build(layer, precision="auto", tolerance=3e-3, target=target, **options)
    for tokens in (5, 40):
        assert 1e-4 < error_of(module, layer, torch.randn(1, tokens, 64)) < 1.2 * 3e-3


def test_one_hard_sample_among_many_is_within_the_tolerance(even_times):
    """Only the quiet branch answers it."""

    def forward(loud, quiet, x):
        return loud(x.relu()) + quiet(x.tanh()) / 100

    network = Function(forward, *(nn.Linear(128, 128, bias=False) for _ in range(2)))
    samples = torch.randn(12, 64, 128)
    samples[2] = -samples[2].abs()
    options = {"calibration": samples, "tolerance": 1e-3, "target": "cpu"}
    module = fusetune.build(network, samples[0], precision="auto", **options)
    assert max(error_of(module, network, each) for each in samples) < 1e-3


def test_a_hopeful_simulation_is_caught_on_the_module(monkeypatch, even_times):
    monkeypatch.setattr(frontier, "largest_error", lambda *sides: largest_error(*sides) / 9)
    network, x = one_layer_matters(), torch.randn(64, 128)
    module = fusetune.build(network, x, precision="auto", tolerance=2e-3, target="cpu")
    assert max(module.source_error, error_of(module, network, x)) < 2e-3
    assert integer_kernels(module) == 2


def test_a_wrong_kernel_before_a_quantiser_is_refused(monkeypatch, even_times):
    """Only the quiet branch is wrong, so the outputs would never show it."""
    monkeypatch.setattr(Writer, "write", doubling_before_a_quantiser(Writer.write))
    network, samples = (
        one_layer_matters(partial(nn.Conv2d, kernel_size=1)),
        torch.randn(5, 1, 128, 8, 8),
    )
    with pytest.raises(fusetune.FusetuneError, match="the quantised tensor"):
        fusetune.build(
            network, samples[0], precision="auto", calibration=samples, tolerance=2e-3, target="cpu"
        )


@pytest.mark.parametrize(("wrong", "is_excused"), [(0, True), (1, False)])
def test_only_a_row_that_the_reference_is_unsure_of_may_be_far_off(wrong, is_excused):
    """The first row amplifies any change of the input."""
    x = np.random.default_rng(0).uniform(-90, 90, (200, 64)).astype("f")

    def steered(inputs, steer):
        exact = x + (inputs["x"] - x) * np.float32([[1e3], *[[1]] * 199])
        return [steer(Rounding("q", np.rint(exact).astype("int8"), exact))]

    stored = np.rint(x * np.where(np.arange(200)[:, None] == wrong, 0.5, 1)).astype("int8")
    model = SimpleNamespace(steered=steered, reference=SimpleNamespace(name="the reference"))
    with nullcontext() if is_excused else pytest.raises(fusetune.FusetuneError, match="tensor 'q'"):
        follow_roundings(model, {"x": x}, {"q": stored}, SHORTS.model_tolerance, SHORTS)


def doubling_before_a_quantiser(write):
    def wrong(writer, indices, value, lanes):
        quantises = any(step.op == "quantize" for step in writer.epilogue)
        write(writer, indices, value + value if quantises else value, lanes)

    return wrong


def test_a_tolerance_that_float32_cannot_keep_is_refused():
    network, x = nn.Linear(512, 64).eval(), torch.randn(64, 512)
    with pytest.raises(fusetune.FusetuneError, match="every layer in float32"):
        fusetune.build(network, x, precision="auto", tolerance=1e-12, target="cpu")


def test_the_summary_has_each_layer_and_other_tolerances(capsys, tmp_path, even_times):
    command = ["build", "mlp", "--precision=auto", "--target=cpu"]
    assert main([*command, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["quantization_error"] < 1e-2
    assert any("judged on random inputs" in each for each in summary["notes"])
    assert {each["arithmetic"] for each in summary["layers"]} - {"fp32"}
    tolerances, speedups = zip(*(each.values() for each in summary["tolerances"]), strict=True)
    assert tolerances == (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
    assert list(speedups) == sorted(speedups) and speedups[0] < speedups[-1]
    assert main(command) == 0
    text = capsys.readouterr().out
    assert all(name in text for each in summary["layers"] for name in each["layers"])


def test_auto_chooses_the_weights_itself():
    with pytest.raises(fusetune.FusetuneError, match="leave out --quantize int8"):
        fusetune.build("mlp", precision="auto", quantize="int8")


@pytest.mark.parametrize("groups", [1, 4])
def test_real_samples_let_the_weights_errors_cancel(groups, monkeypatch):
    """The inputs are whole numbers, which int8 holds, and are the same in every channel."""
    network = nn.Conv2d(64, 32, 3, groups=groups, bias=False).eval()
    samples = torch.randint(256, (21, 1, 1, 10, 10)).float().repeat(1, 1, 64, 1, 1)
    options = {"precision": "int8", "calibration": samples[1:], "tolerance": 1}
    fitted = error_of(fusetune.build(network, samples[1], **options), network, samples[0])
    monkeypatch.setattr(compensation.Moments, "rounded", lambda self, plain, factors: plain)
    plain = error_of(fusetune.build(network, samples[1], **options), network, samples[0])
    assert fitted < plain / 2


@pytest.mark.parametrize("target", TARGETS)
def test_int8_stores_a_large_table_in_bytes(target, tmp_path):
    network = nn.Sequential(nn.Embedding(20_000, 64), nn.Linear(64, 32)).eval()
    ids, path = torch.randint(20_000, (2, 30)), tmp_path / "module.so"
    module = fusetune.build(network, ids, precision="int8", target=target, output=path)
    assert path.stat().st_size < 0.4 * 4 * 20_000 * 64
    assert error_of(module, network, torch.randint(20_000, (2, 30))) < 2e-2


@pytest.mark.parametrize("target", TARGETS)
def test_a_layer_of_two_columns_takes_weights_in_bytes(target):
    """It is a program, which must widen them."""
    network, x = nn.Linear(300, 2).eval(), torch.randn(1, 300)
    module = fusetune.build(network, x, quantize="int8", target=target)
    error = (module(x) - network(x)).abs().max()
    assert 0 < error < 0.01


def test_rows_ranges_do_not_drift_from_the_reference_among_rounded_floats(monkeypatch):
    """Each block has one layer in 16 bits, and then one in int8 whose input has an outlier."""

    def forward(*arguments):
        *layers, x = arguments
        for first, second in zip(layers[::2], layers[1::2], strict=True):
            x = nn.functional.layer_norm(x + second(first(x)), [256])
        return x

    layers = [nn.Linear(256, 256) for _ in range(16)]
    for first, second in zip(layers[::2], layers[1::2], strict=True):
        first.weight.data[0] *= 8
        second.weight.data += 0.02 * torch.randn(256, 1)
    ways_of = choice._ways

    def in_turn(model, site, integers, goal):
        wanted = "int8" if int(site.name.split(".")[1]) % 2 else goal.floats[-1].name
        return (each for each in ways_of(model, site, integers, goal) if each.label == wanted)

    monkeypatch.setattr(choice, "_ways", in_turn)
    monkeypatch.setattr(
        choice,
        "timed",
        lambda model, graph, offers, _: {
            key: {"fp32": 1, **dict.fromkeys(offers.get(key, ()), 0)} for key in (*offers, None)
        },
    )
    network, x = Function(forward, *layers), torch.randn(64, 256)
    with warnings.catch_warnings(action="error", category=UserWarning):
        module = fusetune.build(network, x, precision="auto", tolerance=1, target="cpu")
    assert integer_kernels(module) == 8
